"""BatchNorm where no row needs another's statistics. `_split/plans/batch_norm.py` pools those of a split batch."""

from torch import Tensor

from abreast._ops.batch_norm_kernels import input_gradient, normalised
from abreast._ops.operators import Call, aten
from abreast._ops.rules.notation import Axes, Held, Labels, Term, axes_except, rule_for


def _positions(x: Tensor) -> Labels:
    return axes_except(x.dim(), 1)


@rule_for([normalised, input_gradient])
def _by_position(call: Call) -> Axes:
    return Axes(dict.fromkeys(["x", "grad"], _positions(call.x)), [_positions(call.x)])


_BY_CHANNEL: dict[str, Term] = {"reserveSpace": Held.OWN}
_BY_CHANNEL |= dict.fromkeys(["input", "grad_out", "grad_output"], (None, "c"))


def _by_channel(call: Call) -> Axes | None:
    """InstanceNorm arrives as a BatchNorm whose channels are the examples."""
    if call.running_mean is not None:
        return None
    inputs: dict[str, Term] = {name: _BY_CHANNEL.get(name, ["c"]) for name in call.operator.tensor_names}
    return Axes(inputs, [[None, "c"], ["c"], ["c"], Held.OWN])


@rule_for([aten.native_batch_norm, aten.cudnn_batch_norm])
def forward_rule(call: Call) -> Axes | None:
    if not call.training:
        return Axes({"input": _positions(call.input)}, [_positions(call.input), Held.SAME])
    return _by_channel(call)


rule_for(aten.cudnn_batch_norm_backward)(_by_channel)


@rule_for(aten.native_batch_norm_backward)
def backward_rule(call: Call) -> Axes | None:
    if call.train:
        return _by_channel(call)
    return Axes(dict.fromkeys(["input", "grad_out"], _positions(call.input)), [_positions(call.input), ()])
