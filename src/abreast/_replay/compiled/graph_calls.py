"""The calls of a graph that the script has compiled. Dynamo has guarded them already, by the script's own settings."""

import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx, nn

from abreast import _torch
from abreast._base.pure_graph import PureGraph
from abreast._base.replay_choice import When
from abreast._replay.calls import Calls
from abreast._replay.compiled.whole_graph import WholeGraph
from abreast._replay.replay import Replay
from abreast._replay.traced_calls import Declined, TracedCalls
from abreast._split.session import Session
from abreast._torch import compiling, inductor
from abreast._torch.holders import storages_of
from abreast._torch.traced_graphs import peel_views

_NAME = "torch.compile"
_MOST_FUSED = 8  # shapes of one graph, as many as torch would compile. Further ones keep eager mode's kernels.


class CompiledGraph(PureGraph):
    def __init__(
        self, session: Session, when: When, options: inductor.Options, module: fx.GraphModule, inputs: Sequence[Any]
    ) -> None:
        self._replay, self._when, self._options = Replay.of(session), when, dict(options)
        self._higher_order: list[str] = []
        is_argument = [not compiling.is_held_by_module(each) for each in inputs]
        finish = peel_views(module.graph)
        module.recompile()
        super().__init__(inductor.differentiate(module, inputs, options, self._half), finish, is_argument)

    def _half(self, module: fx.GraphModule, is_backward: bool) -> inductor.Boxed:
        targets = (node.target for node in module.graph.nodes)
        self._higher_order += [each.name() for each in targets if isinstance(each, _torch.HigherOrderOperator)]
        session = self._replay.session
        return lambda inputs: WholeGraph(session, module, is_backward=is_backward).boxed_run(inputs)

    def call(self, *inputs: Any) -> Sequence[Any]:
        if not self._replay.is_usual():
            return self.one_by_one(inputs)
        self._replay.make_way_if_run_out()
        # Layers that are compiled one by one share their graph, and each needs recordings of its own.
        weight = next((each for each in inputs if isinstance(each, nn.Parameter)), None)
        modes = self._replay.calls_kept_with(self if weight is None else storages_of([weight])[0])
        if (calls := modes.get(id(self))) is None:
            calls = modes[id(self)] = GraphCalls(self._replay, self, self._when, self._options)
            if self._higher_order:
                calls.refuse(f"it calls {self._higher_order[0]}")
        return calls.call(inputs)  # type: ignore[attr-defined,no-any-return]

    def one_by_one(self, inputs: Sequence[Any]) -> Sequence[Any]:
        results = self.graph(*inputs)
        return results if self.finish is None else self.finish(inputs, results)


class GraphCalls(Calls):
    """Its first shapes are recorded and fused at once, since the script has asked for that."""

    def __init__(self, replay: Replay, graph: CompiledGraph, when: When, options: inductor.Options) -> None:
        super().__init__(replay, _NAME, when)
        self._graph, self._options = graph, options
        self._traced = [TracedCalls(self, graph, is_rechecked=False)]
        self._fused = 0

    @property
    def fuses_with(self) -> inductor.Options | None:
        return self._options if self._fused < _MOST_FUSED else None

    def note_recording(self) -> None:
        super().note_recording()
        if not self._fused:
            gc.collect()  # Dynamo leaves the tensors of the first call in cycles
        self._fused += 1

    def call(self, inputs: Sequence[Any]) -> Sequence[Any]:
        one_by_one: Callable[[], Sequence[Any]] = functools.partial(self._graph.one_by_one, inputs)
        if self.is_refused:
            return one_by_one()
        (traced,) = self._traced
        try:
            return traced.in_place_of_graph(*inputs)
        except Declined as declined:
            way = declined.way
        results: Sequence[Any] = self.call_slowly(traced, way, inputs, one_by_one, inputs)
        if any(isinstance(inputs[at], nn.Parameter) for at in traced.written):  # a program would have to send them
            self.refuse("it writes to weights, which followers repeat operator by operator")
        return results
