"""Dynamo as a proof that a module's call is one pure graph, for as long as some guards hold.

No frame hook is installed, so the script's own `torch.compile` keeps its caches and its settings. A call that is not a
single graph is refused.
"""

import atexit
import builtins
import functools
import gc
import itertools
import sys
import traceback
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from torch import nn
from torch._dynamo import convert_frame, source

from abreast._base.frames import Line
from abreast._base.pure_graph import PureGraph
from abreast._torch.traced_graphs import NotOneGraph, ancestors_as_function, as_function, branch, peel_views
from abreast._torch.traced_python import Answers, Test, as_plain_python, innermost_line

_numbers = itertools.count()


def _call(module: Any, args: Any, kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


@atexit.register
def _clear_torchs_caches() -> None:
    """They hold the classes that were traced, and with those the script's globals, whose files would never close."""
    for each in gc.get_objects():
        if type(each) is functools._lru_cache_wrapper and str(each.__module__).startswith("torch."):
            each.cache_clear()


class Tracer:
    """Traces calls of like modules. A length that differs from an earlier call's is left open in the next trace."""

    def __init__(self) -> None:
        self._code = _call.__code__.replace(co_name=f"call_{next(_numbers)}")  # by which Dynamo remembers shapes

    def trace(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any], test: Test) -> "Trace":
        """Prove that this call is one graph, without making it. Raises NotOneGraph."""
        function = FunctionType(self._code, {"__builtins__": builtins, "__name__": __name__})
        answers: Answers = []
        try:
            with as_plain_python(test, answers):
                captured = convert_frame.fullgraph_capture(function, (module, args, kwargs))
                _drop_needless_guards(captured.graph_capture_output.output_graph.guards)
                guards = captured.graph_capture_output.build_guards(self._code).guard_manager
            if captured.backend_input is None:
                raise NotOneGraph("it runs no operator")
            return Trace(captured, function, guards, answers)
        except NotOneGraph:
            raise
        except Exception as error:
            if sys.flags.dev_mode:  # for whoever works on abreast
                traceback.print_exception(error)
            raise NotOneGraph(_reason_for(error), _line_of(error)) from None


class Trace(PureGraph):
    """One call's graph, the guards under which it is the call, and the code that applies the call's side effects."""

    def __init__(self, captured: Any, function: Any, guards: Any, answers: Answers) -> None:
        module = captured.backend_input.graph_module
        nodes = list(module.graph.nodes)
        placeholders = [node for node in nodes if node.op == "placeholder"]
        self._guards, self._answers = guards, answers
        self._graph_name, self._globals = captured.backend_input.backend_id, function.__globals__
        self._function = FunctionType(captured.graph_capture_output.bytecode, self._globals)
        self.operators = sum(node.op.startswith("call") for node in nodes)
        is_argument = [_is_argument(node._dynamo_source) for node in placeholders]

        branches = [node for node in nodes if node.target is branch]
        truths = [node.args[1] for node in branches]
        tested, read = ancestors_as_function([node.args[0] for node in branches])
        for node in branches:
            module.graph.erase_node(node)
        finish = peel_views(module.graph)
        super().__init__(as_function(module), finish, is_argument)
        self.tested, self.tested_inputs, self.truths = tested, list(map(placeholders.index, read)), truths

    def holds_for(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether the guards hold. The graph's `truths` must be tested too."""
        if not self._guards.check({"module": module, "args": args, "kwargs": kwargs}):
            return False
        return all(question() == answer for question, answer in self._answers)

    def run(self, graph: Callable[..., Sequence[Any]], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Make the call, with this function in place of its graph. If that raises, the call has had no effect."""
        self._globals[self._graph_name] = graph
        try:
            return self._function(module, args, kwargs)
        finally:
            self._globals[self._graph_name] = None


def _drop_needless_guards(guards: Any) -> None:
    """Which hooks take keywords changes only with the hooks themselves, and is a sixth of all that is guarded."""
    for guard in [each for each in guards if each.name.endswith("_hooks_with_kwargs")]:
        guards.inner.discard(guard)


def _is_argument(origin: Any) -> bool:
    return source.get_local_source_name(origin) in ("args", "kwargs")


def _reason_for(error: Exception) -> str:
    title = str(error).strip().partition("\n")[0][:100] or type(error).__name__
    return f"Dynamo cannot trace it ({title})"


def _line_of(error: Exception) -> Line | None:
    return innermost_line(getattr(error, "real_stack", None) or ())
