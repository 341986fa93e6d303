"""A kernel that draws masks must draw, for a device's rows, what it would for those rows of the whole.

So every device starts from the state of the lead's generator. It then seeks to its own rows, or, where a kernel does
not allow that, runs it on all rows, with zeros in place of the others'.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from abreast._base.geometry import Cut, own_rows, resized, without_repeats
from abreast._comm.parcels import bytes_of
from abreast._comm.recording import TransferRecorder
from abreast._ops.dropout_kernels import drawing_ahead
from abreast._ops.generators import default_generator, restoring
from abreast._split.plans.operands import Operand
from abreast._split.plans.stand_ins import STAND_IN_ROWS, stand_in

T = TypeVar("T")
Kernel = Callable[[list[Any]], Any]


def generator_state(home: torch.device) -> bytes:
    if TransferRecorder.current is not None and home.type == "cpu":
        TransferRecorder.current.share_cpu_generator()
    state = default_generator(home).get_state()
    return bytes(state.tolist() if home.type == "cuda" else bytes_of(state))  # a card's is 16 bytes, the CPU's 5,000


def drawing_from(state: bytes, device: int, where: torch.device, draw: Callable[[], T]) -> T:
    """Only the first device moves the script's generator. The others may share it, and so leave it as it was."""
    if not device:
        return draw()
    with restoring(default_generator(where)) as generator:
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        return draw()


class SeekToRows(NamedTuple):
    """For a kernel that moves the generator by `offsets_per_row` for each row in turn."""

    cut: Cut
    offsets_per_row: int

    def run(self, device: int, where: torch.device, kernel: Kernel, row: list[Any]) -> Any:
        skipped, total = (rows * self.offsets_per_row for rows in (self.cut.bounds[device], self.cut.length))
        return drawing_ahead(where, skipped, total, functools.partial(kernel, row))


class AmongZeros(NamedTuple):
    """For any kernel that keeps its rows apart. Rows of zeros add nothing to the sums of a backward."""

    cut: Cut
    operands: Mapping[Operand, int]  # those that have rows, and along which axis
    results: Sequence[int | None]  # the axis of each result's rows. The last serves all further results.
    fill: int = 0  # for a kernel that refuses zeros

    def run(self, device: int, where: torch.device, kernel: Kernel, row: list[Any]) -> Any:
        row = list(row)
        for operand, axis in self.operands.items():
            operand.place.put(row, self._among_zeros(operand.place.get(row), operand, axis, device))
        if isinstance(results := kernel(row), Tensor):
            return self._own_rows(results, self.results[0], device)
        axes = [*self.results, *[self.results[-1]] * len(results)]
        return tuple(self._own_rows(result, axis, device) for result, axis in zip(results, axes, strict=False))

    def _among_zeros(self, part: Tensor, operand: Operand, axis: int, device: int) -> Tensor:
        if not operand.stride[axis]:
            return part.narrow(axis, 0, 1).expand(operand.shape)
        whole, (start, stop) = stand_in(part, operand, axis, self.cut.length, self.fill), self.cut.bounds[device:][:2]
        if stop > start:
            distinct = without_repeats(operand.shape, operand.stride)
            stretches = whole.as_strided(distinct, whole.stride()).unflatten(axis, (self.cut.repeats, -1))
            own = part.as_strided(resized(distinct, axis, part.shape[axis]), part.stride())
            stretches.narrow(axis + 1, start, stop - start).copy_(own.unflatten(axis, (self.cut.repeats, -1)))
        return whole

    def _own_rows(self, result: Any, axis: int | None, device: int) -> Any:
        if axis is None or not isinstance(result, Tensor) or result.shape[axis : axis + 1] != (self.cut.length,):
            return result
        if not self.cut.rows(device):
            return result.new_zeros(resized(result.shape, axis, STAND_IN_ROWS))
        return own_rows(result, axis, self.cut, device).clone()


Masks = SeekToRows | AmongZeros


def run_with_masks(masks: Masks, state: bytes, device: int, kernel: Kernel, row: list[Any]) -> Any:
    where = row[0].device
    return drawing_from(state, device, where, functools.partial(masks.run, device, where, kernel, row))
