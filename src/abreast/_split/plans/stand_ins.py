"""A device may have no rows, or too few for a kernel to show what its results are like. It then runs on stand-ins."""

from torch import Tensor

from abreast._base.geometry import is_dense, packed, resized, stretched, without_repeats
from abreast._split.plans.operands import Operand

# With fewer rows, kernels broadcast, choose other strides or refuse to run.
STAND_IN_ROWS = 2


def stand_in(like: Tensor, operand: Operand, axis: int, length: int, fill: int) -> Tensor:
    """Return a tensor that lies in memory as the operand does, with another length along one axis."""
    size = resized(operand.shape, axis, length)
    if is_dense(operand.shape, operand.stride) and 0 not in size:
        blank = like.new_empty_strided(size, stretched(operand.shape, operand.stride, axis, length).stride)
    else:
        compact = without_repeats(size, operand.stride)
        keeps_gaps = operand.stride[axis] in (0, max(operand.stride))  # fused attention needs its mask's padding
        blank = like.new_empty_strided(compact, operand.stride if keeps_gaps else packed(compact, operand.stride))
    blank.fill_(fill)
    return blank if blank.shape == size else blank.expand(size)
