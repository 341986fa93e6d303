"""Operators that a pending sum can pass through, because they are linear in it.

Without these, a cast under autocast, a tied weight or a scaled loss would each wait for an all-reduce.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from abreast._ops.operators import Call, aten
from abreast._ops.rules.notation import Table, named
from abreast._ops.rules.reductions import mean_of, round_sum


class Linear(NamedTuple):
    """The result is linear in the `terms` together. Any other argument is a factor, and is needed whole."""

    terms: tuple[str, ...]
    casts_to: torch.dtype | None = None


# An entry is given the call and a test for pending sums, and returns None if this call is not linear in them.
LINEAR: Table[Callable[[Call, Callable[[object], bool]], Linear | None]] = Table()

LINEAR.add(
    named("neg clone new_empty_strided"),
    lambda call, _: Linear(("self",)) if call.get("dtype") in (None, call.self.dtype) and _stays(call) else None,
)
LINEAR.add([aten.sum, aten.mean], lambda call, _: Linear(("self",)) if call.dtype is None else None)
LINEAR.add(named("slice_backward select_backward embedding_dense_backward"), lambda call, _: Linear(("grad_output",)))
LINEAR.add([aten.cat, aten.stack], lambda call, _: Linear(("tensors",)) if _alike(call.tensors) else None)
LINEAR.add(mean_of, lambda call, _: Linear(("self",)))
LINEAR.add(round_sum, lambda call, _: Linear(("self",), call.dtype))


def _stays(call: Call) -> bool:
    return call.get("device") in (None, call.self.device) and call.get("layout") in (None, torch.strided)


def _alike(values: list[object]) -> bool:
    tensors = [value for value in values if isinstance(value, Tensor)]
    return len({(tensor.dtype, tensor.device) for tensor in tensors}) == 1 and complex not in map(type, values)


def _cast(call: Call, is_pending: Callable[[object], bool]) -> Linear | None:
    """Terms that are rounded one by one do not add up to the rounded sum."""
    dtype = call.dtype or call.self.dtype
    loses_nothing = dtype.is_floating_point and torch.promote_types(call.self.dtype, dtype) is dtype
    return Linear(("self",), dtype) if loses_nothing and _stays(call) else None


def _add(call: Call, is_pending: Callable[[object], bool]) -> Linear | None:
    """A sum that is broadcast is cheaper to add up first."""
    names = ("self", "src") if call.operator.packet is aten.copy_ else ("self", "other")
    terms = [call.get(name) for name in names]
    shapes = {term.shape for term in terms if isinstance(term, Tensor) and (term.dim() or is_pending(term))}
    return Linear(names) if _alike(terms) and len(shapes) == 1 else None


def _scale(call: Call, is_pending: Callable[[object], bool]) -> Linear | None:
    """A tensor might be infinite, or a divisor zero. Terms of both signs would then add up to nan in place of inf."""
    fits = is_pending(call.self) and isinstance(call.other, int | float) and call.get("rounding_mode") is None
    return Linear(("self",)) if fits else None


LINEAR.add(aten._to_copy, _cast)
LINEAR.add([*named("add sub"), aten.copy_], _add)
LINEAR.add(named("mul div"), _scale)
