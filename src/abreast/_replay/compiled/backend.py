"""Stands in for Inductor. The script's graph is captured and differentiated with whole shapes, as on one device."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from torch import fx

from abreast._base.replay_choice import When
from abreast._split.session import Session
from abreast._split.traced_as_plain import traced_as_plain
from abreast._torch import compiling


def patches(session: Session, when: When) -> Iterator[AbstractContextManager[None]]:
    def backend_for(options: Any) -> Any:
        _never_trace_ourselves()
        return functools.partial(_backend, session, when, options)

    yield compiling.in_place_of_inductor(backend_for)
    yield traced_as_plain()


def patches_for_some(session_of: Callable[[Sequence[Any]], Session | None]) -> Iterator[AbstractContextManager[None]]:
    """`session_of` says who splits a graph with these inputs. Any other graph is left to the script's own backend."""

    def compiled(stock: Callable[[], Any], is_inductor: bool, graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        eager, session = copy.deepcopy(graph), session_of(inputs)
        if session is None:
            made = stock()
        elif is_inductor and session.devices.followers is not None:
            made = _backend(session, "auto", {}, graph, inputs)
        else:
            return eager.forward
        # Dynamo gives the same graph to another model of the same class.
        return lambda *given: (made if session_of(given) is session else eager.forward)(*given)

    _never_trace_ourselves()
    yield compiling.around_backends(compiled)
    yield traced_as_plain()


def _never_trace_ourselves() -> None:
    package = Path(__file__).parents[2]
    compiling.never_trace(package, nor_what_it_calls=package / "_split")


def _backend(session: Session, when: When, options: Any, graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    from abreast._replay.compiled.graph_calls import CompiledGraph  # which imports Inductor, in some seconds

    return CompiledGraph(session, when, options, graph, inputs).call
