"""A graph that Inductor has captured with whole shapes, run operator by operator on split tensors.

That is what gets recorded, and what runs wherever a recording cannot.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from abreast import _torch
from abreast._comm.capture import Capture
from abreast._ops.operators import aten, operator_of
from abreast._ops.rules.entries import GRAPH_ENTRIES, is_weight
from abreast._replay.fusing import compiled_draw
from abreast._replay.gradient_store import GradientStore
from abreast._split.entry import count_work, cut_at
from abreast._split.session import Session
from abreast._split.tally import Reason
from abreast._split.tensor import is_split
from abreast._torch import inductor

_RESHAPES = (aten.view.default, aten._unsafe_view.default)


class WholeGraph(fx.Interpreter):
    """For one run of a forward, or of a backward."""

    def __init__(self, session: Session, module: fx.GraphModule, *, is_backward: bool) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._session, self._is_backward = session, is_backward
        self._splits = _torch.is_intercepting() and not Capture.is_under_way
        self._descent: dict[fx.Node, set[str]] = {}  # the kinds of input that each value was computed from
        self._unflattened: dict[fx.Node, Any] = {}  # the shape that each reshaped tensor had before

    def boxed_run(self, args_list: list[Any]) -> Any:
        for node, value in zip(self.graph.find_nodes(op="placeholder"), args_list, strict=True):
            self._descent[node] = {"weight" if is_weight(value) else "data"} if isinstance(value, Tensor) else set()
        return super().boxed_run(args_list)

    def run_node(self, node: fx.Node) -> Any:
        self._descent[node] = set().union(*map(self._descent.__getitem__, node.all_input_nodes))
        if node.op != "call_function":
            return super().run_node(node)

        target: Any = node.target
        given, kwargs = fx.map_arg((node.args, node.kwargs), self.env.__getitem__)  # type: ignore[misc]
        args: list[Any] = [list(each) if isinstance(each, list) else each for each in given]
        entry = GRAPH_ENTRIES.get(target)
        if target in _RESHAPES:
            self._unflattened[node] = args[0].shape
        if entry is None or not self._splits:
            result = _AS_IN_EAGER_MODE.get(target, target)(*args, **kwargs)
        else:
            if entry.weight is not None and not self._is_backward:
                args[entry.input] = self._cut(node, args[entry.input], args[entry.weight])
            with _torch.not_intercepting():  # which would cut positions too, where descent has told them from data
                result = target(*args, **kwargs)
            first = result[0] if isinstance(result, tuple) and result[0] is not None else result
            count_work(self._session, operator_of(target), entry, args, first, Reason.NO_WEIGHT)
        if self._is_backward and isinstance(result, Tensor) and [each.op for each in node.users] == ["output"]:
            # Autograd sees these gradients only when the whole graph ends, and they should travel before that.
            return (GradientStore.current or self._session.gradients.passes).early(result)
        return result

    def _cut(self, node: fx.Node, x: Tensor, weight: Tensor) -> Tensor:
        """Split an input where it meets what was computed from weights alone."""
        entry, sources = GRAPH_ENTRIES[node.target], list[Any](node.args)
        assert entry.weight is not None
        is_weighted = self._descent[sources[entry.weight]] == {"weight"}
        if not is_weighted or "data" not in self._descent[sources[entry.input]] or is_split(x) or not x.numel():
            return x
        # A product's input has been flattened, and the batch is one of the axes that it had before.
        shape = self._unflattened.get(sources[entry.input], x.shape)
        batch = x.reshape(shape) if shape[-1:] == x.shape[-1:] else x
        site = self._session.sites.named(str(node.target), weight.shape, entry.axes(batch) or (0,))
        if site.axis is None or site.axis >= batch.dim() or batch.shape[site.axis] < 2:
            return x
        if not self._session.devices.can_cut(x):
            return x
        return cut_at(self._session, site, batch, site.axis).reshape(x.shape)


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *options: Any) -> tuple[Any, ...]:
    mean, variance = mean.clone(), variance.clone()
    return *aten.native_batch_norm(x, weight, bias, mean, variance, *options), mean, variance


def _batch_norm_frozen(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *options: Any) -> Any:
    return aten.native_batch_norm(x, weight, bias, mean, variance, False, *options)


def _batch_norm_untracked(x: Tensor, weight: Any, bias: Any, *options: Any) -> Any:
    return aten.native_batch_norm(x, weight, bias, None, None, *options)


_AS_IN_EAGER_MODE: dict[Any, Callable[..., Any]] = {
    aten._native_batch_norm_legit_functional.default: _batch_norm,
    aten._native_batch_norm_legit_no_training.default: _batch_norm_frozen,
    aten._native_batch_norm_legit.no_stats: _batch_norm_untracked,
    aten.lift_fresh_copy.default: lambda constant: aten.lift_fresh(constant.clone()),
    **dict.fromkeys(_RESHAPES, aten.reshape.default),  # the trace's strides are a guess, which a kernel need not keep
    **inductor.own_operators_by(compiled_draw),
}
