"""A follower has no split tensors and makes no plans. For each plan it is sent one of these, which says what to do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.geometry import (
    Cut,
    Window,
    conformed,
    conventional,
    is_dense,
    local_window,
    own_rows,
    resized,
)
from abreast._base.trees import leaves
from abreast._ops.operators import bound
from abreast._split.layout import Element, Layout
from abreast._split.plans.draws import Masks, run_with_masks
from abreast._split.plans.operands import Operand, Place
from abreast._split.plans.stand_ins import STAND_IN_ROWS, stand_in

# From a value and a device's number, to what that device uses or keeps in its place.
Step = Callable[[Any, int], Any]


class Rows:
    """A split tensor's rows, as they lie in any device's part."""

    def __init__(self, layout: Layout) -> None:
        assert layout.axis is not None and layout.cut is not None
        devices = range(layout.session.devices.count)
        self._element = layout.element
        self._windows = [local_window(layout.window, layout.axis, layout.cut, device) for device in devices]

    def of_part(self, part: Tensor, device: int) -> Tensor:
        return self._element.view(part, self._windows[device])

    def as_part(self, result: Tensor, device: int) -> Tensor:
        window = self._windows[device]
        return conformed(result.new_empty(window.size) if 0 in window.size else result, window)


class Term(NamedTuple):
    """A device's term of a pending sum."""

    window: Window
    idle: Sequence[int] = ()  # the devices that had only stand-ins

    def of_part(self, part: Tensor, device: int) -> Tensor:
        size, stride, offset = self.window
        return part.as_strided(size, stride, part.storage_offset() + offset)

    def as_part(self, result: Tensor, device: int) -> Tensor:
        term = conformed(result, self.window)
        return term.zero_() if device in self.idle else term


class Blank(NamedTuple):
    """A tensor whose values need not travel: they are not read, or only the lead may count them."""

    element: Element
    size: Sequence[int]
    stride: Sequence[int]

    def empty(self, _: object, device: int) -> Tensor:
        return torch.empty_strided(self.size, self.stride, dtype=self.element.dtype, device=self.element.device)

    def zeros(self, _: object, device: int) -> Tensor:
        return self.empty(None, device).zero_()


def as_it_is(value: Any, device: int) -> Any:
    return value


def cut_rows(axis: int, cut: Cut, whole: Tensor, device: int) -> Tensor:
    rows = own_rows(whole, axis, cut, device)
    # Kernels choose their results' strides by whether their arguments are dense.
    has_new_gaps = axis and is_dense(whole.shape, whole.stride()) and not is_dense(rows.shape, rows.stride())
    return rows.clone() if has_new_gaps else rows


def own_length(axis: int, cut: Cut, size: int | Sequence[int], device: int) -> int | Sequence[int]:
    return _with_length(size, axis, cut.rows(device))


def _with_length(size: int | Sequence[int], axis: int, length: int) -> int | Sequence[int]:
    return length if isinstance(size, int) else resized(size, axis, length)


class CutArguments(NamedTuple):
    """The tensors and sizes of a call that have a device's number of rows, and along which axis."""

    cut: Cut
    operands: Mapping[Operand, int]
    sizes: Sequence[tuple[Place, int]]

    def fit_for_kernels(self, row: list[Any], device: int) -> list[Any]:
        if (rows := self.cut.rows(device)) == 1:
            # One row can pass for channels-last by one of torch's tests and not by another. The CPU's BatchNorm
            # backward then gives wrong values.
            for operand in self.operands:
                operand.place.put(row, conventional(operand.place.get(row)))
        # A device with no rows computes on stand-ins, so that it has results of every kind, and these are dropped.
        return row if rows else self.stand_ins(row, STAND_IN_ROWS)

    def stand_ins(self, row: list[Any], length: int) -> list[Any]:
        row = list(row)
        for operand, axis in self.operands.items():
            like = operand.place.get(row)
            # Ones are safe to divide by, and zeros are safe as indices.
            operand.place.put(row, stand_in(like, operand, axis, length, like.is_floating_point() or like.is_complex()))
        for place, axis in self.sizes:
            place.put(row, _with_length(place.get(row), axis, length))
        return row


@dataclass(eq=False)
class OperatorRoutine:
    """One call of an operator."""

    name: str
    op: Any  # None if its function comes with each call
    keywords: Sequence[str]
    takes: Sequence[tuple[Place, Step]]
    keeps: Sequence[Step | None]  # for each result
    cut_arguments: CutArguments | None = None  # where some device has fewer than two rows
    masks: Masks | None = None  # for a kernel with dropout in it

    def __call__(self, device: int, row: list[Any], state: bytes = b"", function: Any = None) -> list[Tensor]:
        for place, take in self.takes:
            place.put(row, take(place.get(row), device))
        if self.cut_arguments is not None:
            row = self.cut_arguments.fit_for_kernels(row, device)

        def kernel(row: list[Any]) -> Any:
            return bound(function or _torch.kernel(self.op), row, self.keywords)()

        result = kernel(row) if self.masks is None else run_with_masks(self.masks, state, device, kernel, row)
        return [keep(each, device) for keep, each in zip(self.keeps, leaves(result), strict=False) if keep is not None]
