"""The calls of one module, in one mode: the traces that hold for them, and when another is made."""

import functools
import gc
import os
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._base.frames import Line
from abreast._base.replay_choice import When
from abreast._base.simulated import Simulated
from abreast._replay.calls import Calls
from abreast._replay.draws import keeping_generators
from abreast._replay.fingerprint import Fingerprinting
from abreast._replay.traced_calls import Declined, TracedCalls, Way
from abreast._torch import modes
from abreast._torch.calling import call_as_written

if TYPE_CHECKING:
    from abreast._replay.replay import Replay
    from abreast._torch.tracing import Trace

_MOST_TRACES = 8
_FEW_SHAPES = 8
_LEAST_OPERATORS = 4  # below which a replay costs more than it saves
_SECONDS_TO_TRACE, _SECONDS_FOR_SUBMODULE = 2.0, 0.015
_SECONDS_WORTH_A_WORD = 5


class Family:
    """Modules that are built alike, such as a model's layers, share their traces. Dynamo's guards tell which hold."""

    def __init__(self) -> None:
        self.traces: list[Trace] = []
        self.tracer: Any = None
        self.refusal: tuple[str, Line | None] | None = None


class ModuleCalls(Calls):
    """Once it is refused, its children are replayed in its place."""

    def __init__(self, replay: "Replay", module: nn.Module, family: Family, when: When) -> None:
        super().__init__(replay, type(module).__name__, when)
        if replay.session.devices.count == 1:
            self.work_if_uncounted = sum(each.numel() for each in _made_parameters(module))
        self._family = family
        self._seconds_to_trace = _SECONDS_TO_TRACE + _SECONDS_FOR_SUBMODULE * sum(1 for _ in module.modules())
        self._own_traces = 0
        self._latest_shapes: deque[Hashable] = deque(maxlen=4 * _FEW_SHAPES)  # of the calls that were not replayed

    @property
    def has_few_shapes(self) -> bool:
        return len(set(self._latest_shapes)) <= _FEW_SHAPES

    def call(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        as_written = functools.partial(call_as_written(module), *args, **kwargs)
        if self.is_refused:
            return self.replay.by_children(as_written)
        start, way, inputs, traced = time.perf_counter(), Way.OTHER_TRACE, (), None
        for traced in self._holding(module, args, kwargs):
            self.guard_seconds = time.perf_counter() - start if traced.replays else 0
            try:
                return traced.trace.run(traced.in_place_of_graph, module, args, kwargs)
            except Declined as declined:
                way, inputs = declined.way, declined.inputs  # type: ignore[assignment]
            if way is not Way.OTHER_TRACE:
                break
        if self.is_refused:
            return self.replay.by_children(as_written)
        self._latest_shapes.append(tuple(each.shape for each in _torch.tree_leaves((args, kwargs)) if _has_shape(each)))
        return self.call_slowly(traced, way, inputs, as_written, module.parameters())

    def _holding(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Yield the traces whose guards hold: its own, its family's, and then a new one."""
        for traced in list(self._traced):
            if _holds(traced.trace, module, args, kwargs):
                if traced is not self._traced[0]:
                    self._traced.sort(key=lambda each: each is not traced)
                yield traced
        known = {id(each.trace) for each in self._traced}
        for trace in self._family.traces[-_MOST_TRACES:]:
            if id(trace) not in known and _holds(trace, module, args, kwargs):
                yield self._adopt(trace)
        if self._may_trace(module) and (new := self._trace(module, args, kwargs)) is not None:
            yield self._adopt(new)

    def _adopt(self, trace: "Trace") -> TracedCalls:
        self._traced.insert(0, TracedCalls(self, trace, is_rechecked=True))
        return self._traced[0]

    def _may_trace(self, module: nn.Module) -> bool:
        if self._own_traces >= _MOST_TRACES:
            reason = "something that its Python reads keeps changing"
            if any(each.replays > _MOST_TRACES for each in self._traced):
                self.explain(reason)
            else:
                self.refuse(reason)
            return False
        if self._family.refusal is not None and not self._traced:
            self.refuse(*self._family.refusal)
            return False
        if len(self._latest_shapes) < 2 * _FEW_SHAPES and not self.budget.is_unlimited:
            return False  # a few slow calls say nothing of the run's length, or of its shapes
        if not self.budget.allows(self._seconds_to_trace, pays_soon=self._own_traces < 2 and self.has_few_shapes):
            return False
        return not any(map(nn.parameter.is_lazy, module.parameters()))  # Dynamo would make them, out of turn

    def _trace(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> "Trace | None":
        self._own_traces += 1
        self.replay.session.tally.first_recordings += not self.has_recorded
        if self._seconds_to_trace >= _SECONDS_WORTH_A_WORD and not self.budget.is_unlimited:
            with suppress(OSError):
                os.write(2, f"abreast: tracing {self.name} for replay, which takes some seconds\n".encode())
        with self.budget.spending(), ExitStack() as afterwards:
            afterwards.callback(gc.collect)  # Dynamo leaves the call's tensors in cycles
            modes.finish_importing()  # Dynamo first, since its import sets off some of these
            from abreast._split.traced_as_plain import traced_as_plain
            from abreast._torch.traced_graphs import NotOneGraph
            from abreast._torch.tracing import Tracer

            self._family.tracer = self._family.tracer or Tracer()
            test = functools.partial(_truths, modes.present_modes())
            try:
                with traced_as_plain(), _cards_hidden(next(module.parameters())):
                    trace: Trace = self._family.tracer.trace(module, args, kwargs, test)
                if trace.operators < _LEAST_OPERATORS and not self.budget.is_unlimited:
                    raise NotOneGraph("it has too few operators to gain")
            except NotOneGraph as why:
                if any(each.replays for each in self._traced):
                    self._own_traces += 1
                    self.explain(str(why), why.line)
                else:
                    self._family.refusal = str(why), why.line
                    self.refuse(str(why), why.line)
                return None
        self._family.traces.append(trace)
        return trace


def _cards_hidden(weight: Tensor | None = None) -> AbstractContextManager[None]:
    return nullcontext() if Simulated.current is None else Simulated.current.tracing(weight)


def _holds(trace: "Trace", module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    with _cards_hidden():
        return trace.holds_for(module, args, kwargs)


def _has_shape(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_nested


def _made_parameters(module: nn.Module) -> list[Tensor]:
    return [each for each in module.parameters() if not nn.parameter.is_lazy(each)]


def _truths(within_modes: Callable[[], Any], graph: Any, inputs: Sequence[Any]) -> list[bool]:
    """Test tensors for Dynamo. One that was drawn at random cannot be tested ahead of the call."""
    from abreast._torch.traced_graphs import NotOneGraph

    home = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else torch.device("cpu")
    watching = Fingerprinting(inputs, None)
    with within_modes(), keeping_generators(home), watching.active():
        truths = list(map(bool, graph(*(each.clone() if isinstance(each, Tensor) else each for each in inputs))))
    if watching.fingerprint(None).draws:
        raise NotOneGraph("it branches on a random draw")
    return truths
