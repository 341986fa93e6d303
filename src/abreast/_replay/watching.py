"""What the two dispatch modes of replay share: which operators do nothing, and what the others write."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from abreast._base.simulated import Simulated
from abreast._base.trees import tensors_in
from abreast._ops.operators import Call, Operator, aten
from abreast._torch import modes

_WITHOUT_EFFECT = (aten.record_stream, aten.is_pinned, aten.sym_size, aten.sym_stride, aten.sym_numel)


def touches_no_values(operator: Operator) -> bool:
    if operator.packet is aten.lift_fresh:
        return False
    return operator.is_view or operator.moves_no_data or operator.packet in _WITHOUT_EFFECT


def has_subclasses(types: Sequence[type]) -> bool:
    """Torch names the plain classes too when it detaches a tensor."""
    return any(kind not in (Tensor, nn.Parameter) for kind in types)


def written_by(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    if not operator.written and not operator.maybe_written:
        return []
    call = Call(operator, args, kwargs)
    names = operator.written | (operator.maybe_written if call.get("training", True) else set())
    return tensors_in(map(call.get, sorted(names)))


def spelled_out(mode: modes.OperatorMode, operator: Operator, types: Any, args: Any, kwargs: Any) -> Any:
    """Run a composite operator, as arrives whole in inference mode, so that the mode sees the operators within."""
    if Simulated.current is not None:
        return Simulated.current.pass_down(mode, operator.op, types, args, kwargs)
    assert operator.composite_kernel is not None
    with modes.operator_mode(mode):
        return operator.composite_kernel(*args, **kwargs)
