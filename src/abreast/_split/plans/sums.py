"""Linear operators on pending sums: each device applies the operator to its own term, and nobody waits."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast._geometry import Window, blank_like, is_dense
from abreast._rules.linear import LINEAR, Linear
from abreast._rules.operators import Call, aten
from abreast._split.layout import Element, layout_of
from abreast._split.plans.operands import Place, Plan, Signature
from abreast._split.storage import SumStorage, summed_as
from abreast._split.tally import Reason, Why
from abreast._split.tensor import SplitTensor, values, wrap


def is_pending(value: object) -> bool:
    """Whether this is a floating-point sum whose terms can still be read."""
    if not isinstance(value, SplitTensor) or not isinstance(storage := value.split_storage, SumStorage):
        return False
    readable = value.dtype is storage.dtype and not value.split_layout.is_lazy
    return storage.is_open and readable and value.is_floating_point()


def sum_plan(signature: Signature, call: Call, row: Sequence[Any], otherwise: Plan) -> Plan:
    entry = LINEAR.find(signature.operator)
    linear = None if entry is None or signature.operator.has_out else entry(call, is_pending)
    if linear is None:
        return otherwise
    terms = [operand for operand in signature.operands if operand.name in linear.terms]
    pending = [operand for operand in terms if is_pending(operand.place.get(row))]
    if not pending or not signature.operator.written <= {operand.name for operand in pending}:
        return otherwise
    return _SumPlan(signature, linear, [operand.place for operand in pending], row, otherwise)


class _SumPlan:
    def __init__(
        self, signature: Signature, linear: Linear, pending: list[Place], row: Sequence[Any], otherwise: Plan
    ) -> None:
        self._signature = signature
        self._otherwise = otherwise
        self._why = Why(signature.operator.name, Reason.MIXES_ROWS)
        self._pending = pending
        self._dtype: torch.dtype = linear.casts_to or pending[0].get(row).dtype
        self._casts = linear.casts_to is not None
        others = [operand for operand in signature.operands if operand.place not in pending]
        numbers = [name for name, value in zip(signature.names, row, strict=True) if isinstance(value, int | float)]
        self._factors = [operand.place for operand in others if operand.name not in linear.terms]
        self._whole_terms = [operand.place for operand in others if operand.name in linear.terms]
        self._whole_terms += [signature.place_of(name) for name in numbers if name in linear.terms]
        self._scalars = [signature.place_of(name) for name in numbers if name in ("other", "alpha")]
        self._device = signature.place_of("device") if "device" in signature.names else None
        self._divides = signature.operator.packet in (aten.div, aten.div_)

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        given = [*args, *kwargs.values()]
        # Scaled to infinity one by one, terms of both signs would add up to nan.
        if any(not math.isfinite(p.get(given)) or (self._divides and p.get(given) == 0) for p in self._scalars):
            return self._otherwise(args, kwargs)
        for place in self._factors + self._whole_terms:
            place.put(given, values(place.get(given), self._why))
        storages = [place.get(given).split_storage for place in self._pending]
        if not all(storage.is_open for storage in storages):  # a factor was a view of a term: `loss * loss`
            return self._otherwise(args, kwargs)
        if not self._casts:
            for storage in storages:
                storage.widen()
        session = self._signature.session
        terms = [self._signature.run(self._local(given, *each)) for each in enumerate(session.devices.held)]
        if self._signature.operator.written:
            return args[0]
        if not is_dense(terms[0].shape, terms[0].stride()):
            return self._otherwise(args, kwargs)
        window = Window(tuple(terms[0].shape), terms[0].stride())
        layout = layout_of(session, window, Element(self._dtype, terms[0].device), None)
        return wrap(layout, SumStorage(session, terms, self._dtype))

    def _local(self, given: Sequence[Any], slot: int, device: int) -> list[Any]:
        row, wide, devices = list(given), summed_as(self._dtype), self._signature.session.devices
        for place in self._pending:
            tensor = place.get(given)
            term, window = tensor.split_storage.parts[slot], tensor.split_layout.window
            place.put(row, term.as_strided(window.size, window.stride, term.storage_offset() + window.offset))
        for place in self._factors:
            place.put(row, devices.bring(place.get(given), self._signature.home, slot))
        if self._device is not None and (home := self._device.get(given)) is not None:
            self._device.put(row, devices.place(home, slot))
        for place in self._whole_terms:  # they must be counted once
            whole = place.get(given)
            if isinstance(whole, Tensor):
                place.put(
                    row, (blank_like(whole, devices.place(whole.device, slot)).zero_() if device else whole).to(wide)
                )
            elif device:
                place.put(row, 0)
        return [wide if isinstance(value, torch.dtype) else value for value in row]
