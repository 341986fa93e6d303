"""A stand-in for dropout's fused kernel. As on a card, a draw follows from the element's place and the offset."""

from typing import Any

import torch

from abreast._base.geometry import flat, is_dense
from abreast._ops.dropout_kernels import OFFSET_STEP
from abreast._ops.operators import Call, aten
from abreast._simulator.kernels.stand_ins import drawing, stand_in_for, uniform, wide


@stand_in_for(aten.native_dropout)
def _dropout(call: Call) -> Any:
    x = call.input
    if call.train is False or not 0 < call.p < 1 or not x.numel():
        return NotImplemented
    in_order = torch.empty_like(x, dtype=torch.bool) if is_dense(x.shape, x.stride()) else x.new_empty(x.shape).bool()
    rounds = flat(in_order).split(OFFSET_STEP * drawing.threads)
    first = drawing.take_offsets(OFFSET_STEP * len(rounds))
    for at, kept in enumerate(rounds):
        kept.copy_(uniform(first + OFFSET_STEP * at, kept.shape) >= call.p)
    return wide(x) * in_order * (1 / (1 - call.p)), in_order
