"""`x[mask]` and its backward. No rule can describe them, because the mask's values decide how the selection is cut.

Each device keeps the rows that it had, so a loss over `logits[labels != -100]` gathers at most the mask.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from abreast._geometry import Cut, Window, own_rows, packed
from abreast._rules.operators import Call, aten
from abreast._split.layout import Element, cut_layout
from abreast._split.plans.operands import Plan, Signature
from abreast._split.plans.results import conformed
from abreast._split.storage import RowStorage
from abreast._split.tally import Reason, Why
from abreast._split.tensor import SplitTensor, parts_of, values, wrap

# By rows and devices, how the last source of a selection was cut. Backward is given only zeros of its shape.
_source_cuts: dict[tuple[int, int], Cut] = {}


def mask_plan(signature: Signature, call: Call, otherwise: Plan) -> Plan:
    op = signature.operator.op
    if op not in (aten.index.Tensor, aten.index_put.default) or not _picks_rows(call.self, call.indices):
        return otherwise
    plans = _Masked(signature, otherwise)
    if op is aten.index.Tensor:
        return plans.select if _cut_of_rows(call.self) else otherwise
    are_rows = call.values.shape[1:] == call.self.shape[call.indices[0].dim() :] and _cut_of_rows(call.values)
    is_like = (call.values.dtype, call.values.device) == (call.self.dtype, call.self.device)
    return plans.put if are_rows and is_like and call.self.is_contiguous() else otherwise


def _picks_rows(source: Tensor, indices: Sequence[Tensor | None]) -> bool:
    """Whether one mask picks from the leading axes, and so gives a contiguous result that is larger than the mask."""
    if len(indices) != 1 or (mask := indices[0]) is None or mask.dtype is not torch.bool or mask.is_meta:
        return False
    if not 0 < mask.dim() < source.dim() or source.shape[: mask.dim()] != mask.shape or min(source.shape) < 2:
        return False
    is_in_order = list(source.stride()) == sorted({*source.stride()} - {0}, reverse=True)
    return is_in_order and (mask.device == source.device or mask.is_cpu)


def _cut_of_rows(tensor: Tensor) -> Cut | None:
    layout = tensor.split_layout if isinstance(tensor, SplitTensor) else None
    return layout.cut if layout and layout.axis == 0 and layout.cut and layout.cut.repeats == 1 else None


def _cut_of_selection(mask: Tensor, cut: Cut) -> Cut:
    # Counted by a shape, which `abreast plan` can foresee even where it does not know the mask.
    counts = (len(mask[start:stop].nonzero()) for start, stop in pairwise(cut.bounds))
    return Cut((0, *accumulate(counts)))


class _Masked:
    def __init__(self, signature: Signature, otherwise: Plan) -> None:
        self._signature = signature
        self._devices = signature.session.devices
        self._otherwise = otherwise
        self._why = Why(signature.operator.name, Reason.MASK)

    def select(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        source, mask = args[0], values(args[1][0], self._why)
        cut = source.split_layout.cut
        selected = _cut_of_selection(mask, cut)
        if selected.length < 2:
            return self._otherwise(args, kwargs)
        _source_cuts[cut.length, self._devices.count] = cut
        parts, size = parts_of(source), (selected.length, *source.shape[mask.dim() :])
        return self._joined(source, size, selected, lambda slot: [parts[slot], [self._rows(mask, cut, slot)]])

    def put(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        target, (mask,), rows, *accumulate = args
        mask = values(mask, self._why)
        cut = _cut_of_rows(target) or _source_cuts.get((len(target), self._devices.count))
        if cut is None or _cut_of_selection(mask, cut) != rows.split_layout.cut:
            return self._otherwise(args, kwargs)
        if _cut_of_rows(target):
            targets = parts_of(target)
        else:
            targets = [self._rows(values(target, self._why), cut, slot) for slot in range(len(self._devices.held))]
        parts = parts_of(rows)
        return self._joined(
            rows,
            target.shape,
            cut,
            lambda slot: [targets[slot], [self._rows(mask, cut, slot)], parts[slot], *accumulate],
        )

    def _rows(self, whole: Tensor, cut: Cut, slot: int) -> Tensor:
        return self._devices.bring(own_rows(whole, 0, cut, self._devices.held[slot]), self._signature.home, slot)

    def _joined(self, like: Any, size: Sequence[int], cut: Cut, arguments: Callable[[int], list[Any]]) -> Tensor:
        session, operator = self._signature.session, self._signature.operator
        window = Window(tuple(size), packed(size, range(len(size), 0, -1)))
        layout = cut_layout(session, window, Element(like.dtype, like.device), 0, cut)
        self._devices.digest += hash(cut) % (1 << 32)  # ranks whose masks differ have parted
        try:
            parts = [conformed(operator.kernel(*arguments(slot)), each) for slot, each in enumerate(layout.windows)]
        except Exception as error:
            self._devices.kernel_failed(operator.name, error)
            raise
        bands: Any = layout.held_as
        return wrap(layout, RowStorage(session, parts, bands, like.split_storage.origin), parts)
