"""Stands in for Inductor. The script's graph is captured and differentiated with whole shapes, as on one device."""

import copy
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from torch import SymInt, fx, nn

from abreast import _torch
from abreast._comm.capture import Capture
from abreast._split.compile.rehearsal import Rehearsal
from abreast._split.compile.staged_graph import StagedGraph
from abreast._split.session import Session
from abreast._split.shard.sharded_tensor import ShardedParameter, ShardedTensor
from abreast._split.tensor import SplitTensor
from abreast._torch import compiling


def patches(session: Session) -> Iterator[AbstractContextManager[None]]:
    def backend_for(options: compiling.Options) -> Any:
        _never_trace_ourselves()
        return functools.partial(_backend, session, options)

    yield compiling.in_place_of_inductor(backend_for)
    yield traced_as_plain()


def patches_for_some(session_of: Callable[[Sequence[Any]], Session | None]) -> Iterator[AbstractContextManager[None]]:
    """`session_of` says who splits a graph with these inputs. Any other graph is left to the script's own backend."""

    def compiled(stock: Callable[[], Any], is_inductor: bool, graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        eager, session = copy.deepcopy(graph), session_of(inputs)
        if session is None:
            made = stock()
        elif is_inductor and session.devices.followers is not None:
            made = _backend(session, {}, graph, inputs)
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


def traced_as_plain() -> AbstractContextManager[None]:
    kinds = SplitTensor, ShardedTensor, ShardedParameter
    return compiling.traced_as_plain(kinds, lambda tensor: tensor.split_storage)


def _backend(session: Session, options: compiling.Options, graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    if any(isinstance(each, SymInt) for each in inputs):  # the script has marked an axis as dynamic
        return graph.forward
    return compiling.differentiate(graph, inputs, options, functools.partial(_SplitGraph, session))


class _SplitGraph:
    """Keeps a program for each way in which its inputs have been split."""

    def __init__(self, session: Session, graph: fx.GraphModule, options: compiling.Options, is_backward: bool) -> None:
        self._session = session
        self._graph = graph
        self._options = options
        self._is_backward = is_backward
        self._programs: dict[Hashable, StagedGraph] = {}

    def __call__(self, inputs: list[Any]) -> Any:
        if Capture.is_under_way:  # a program would cut its inputs
            return self._graph(*inputs)
        key = _torch.is_intercepting(), *map(_description, inputs)
        program = self._programs.get(key)
        if program is None or program.is_outdated:
            rehearsal = Rehearsal(self._session, self._graph, inputs, is_backward=self._is_backward)
            program = self._programs[key] = StagedGraph(self._session, rehearsal, self._options)
        return program.run(inputs)


def _description(value: Any) -> Hashable:
    """By value, since a layout that has dropped out of its cache must not cost a compilation."""
    if isinstance(value, SplitTensor):
        return value.split_layout.window, value.split_layout.held_as
    return isinstance(value, nn.Parameter)
