"""Operators whose results have a shape that depends on values, when those are unknown. The most is assumed."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast._ops.costs.shapes import Made, layout_of, mapped, results_of
from abreast._tools.plan.tracing.hollow_tensors import is_unknown
from abreast._torch.modes import storage_of

aten = torch.ops.aten
Guess = Callable[[int], int]  # from the most that could be selected, to how many are


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _count(mask: Tensor, guess: Guess) -> int:
    return guess(mask.numel()) if is_unknown(storage_of(mask)) else int(mask.count_nonzero())


def _made(dtype: torch.dtype, *shape: int) -> Made:
    layout = layout_of(torch.empty(shape, dtype=dtype, device="meta"))
    return Made(layout, layout.nbytes)


def selected(op: Any, args: Sequence[Any], guess: Guess) -> Any:
    """As `results_of`, or None for an operator that has to be tried on `stand_ins`."""
    if op is aten.nonzero.default:
        return _made(torch.int64, _count(args[0], guess), args[0].dim())
    if op is aten.masked_select.default:
        elements = math.prod(torch.broadcast_shapes(args[0].shape, args[1].shape))
        return _made(args[0].dtype, _count(args[1], guess) * elements // max(args[1].numel(), 1))
    if op is aten.index.Tensor:
        indices: list[Tensor | None] = []
        for each in args[1]:
            if is_mask(each):
                indices += [torch.empty(_count(each, guess), dtype=torch.int64, device="meta")] * each.dim()
            else:
                indices.append(each)
        return results_of(op, [args[0], indices], {})
    return None


def _distinct(shape: Sequence[int], count: int) -> Tensor:
    """A sorted tensor with so many different values."""
    elements = math.prod(shape)
    return (torch.arange(elements) * max(count, 1) // max(elements, 1)).view(tuple(shape))


def stand_ins(op: Any, args: Sequence[Any], guess: Guess) -> Any:
    """Real arguments for an operator that has to be run. Unknown floats are zeros already."""

    def stand_in(tensor: Tensor) -> Tensor:
        if not is_unknown(storage_of(tensor)) or tensor.layout is not torch.strided:
            return tensor
        if "unique" in op.name():
            return _distinct(tensor.shape, guess(tensor.numel())).to(tensor.dtype)
        return tensor if tensor.is_floating_point() else torch.ones(tensor.shape, dtype=tensor.dtype)

    return mapped(tuple(args), Tensor, stand_in)
