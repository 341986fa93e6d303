"""`x[torch.arange(len(x)), labels]` can be split, but only the index's values show that it counts the rows.

Reading them would make the host wait for the card. So a tensor that `arange` made is remembered until it is written.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.order import ORDER
from abreast._base.simulated import seeing_cards
from abreast._comm import copies
from abreast._ops.operators import Call, aten, operator_of
from abreast._ops.rules.indexing import index_in_order, indexed_axes, put_in_order
from abreast._ops.rules.notation import composition_for
from abreast._split.tally import Reason, Why
from abreast._split.tensor import values
from abreast._torch.modes import no_function_modes

_RANGES = (aten.arange.default, aten.arange.start, aten.arange.start_step)


def range_handlers() -> dict[Any, Callable[..., Any]]:
    return {op: _noting(op) for op in _RANGES}


def _noting(op: Any) -> Callable[..., Any]:
    operator, run = operator_of(op), _torch.passing_on(op)

    def handle(*args: Any, **kwargs: Any) -> Any:
        with no_function_modes():  # they have had their turn, or C++ is the caller
            call, result = Call(operator, args, kwargs), run(*args, **kwargs)
        start, step = call.get("start", 0), call.get("step", 1)
        if type(result) is Tensor and type(start) is type(step) is int and (start, step) == (0, 1):
            seeing_cards(_remember)(result)
        return result

    return handle


def _remember(numbers: Tensor) -> None:
    if numbers.is_cuda and numbers.dtype is torch.int64 and not _torch.transforms_are_active():
        with ORDER:
            copies.kept(_remember, numbers, (), lambda: True)


def _counts_rows(index: Tensor) -> bool:
    is_from_start = type(index) is Tensor and index.is_contiguous() and not index.storage_offset()
    if is_from_start and index.dtype is torch.int64 and copies.is_kept(_remember, index, ()):
        return True
    return torch.equal(index.flatten(), torch.arange(index.numel(), device=index.device, dtype=index.dtype))


@composition_for([aten.index.Tensor, aten.index_put, aten.index_put_, aten._index_put_impl_])
def row_by_row(call: Call) -> Any:
    if (labels := indexed_axes(call)) is None or len(call.indices) > call.self.dim():
        return NotImplemented
    for axis in labels[1]:
        index, length = call.indices[axis], call.self.shape[axis]
        if length < 2 or index.numel() != length or length not in index.shape or index.is_meta:
            continue
        if not _counts_rows(values(index, Why(call.operator.name, Reason.INDEX))):
            continue
        indices = [None if each is None else each.to(call.self.device) for each in call.indices]  # as torch would
        if call.operator.packet is aten.index:
            return index_in_order(call.self, indices, axis)
        if call.values.dim() <= len(labels[2]):
            result = put_in_order(call.self, indices, call.values, call.accumulate, axis)
            return call.self.copy_(result) if call.operator.written else result
    return NotImplemented
