"""Operators that reduce some axes."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from abreast._ops.operators import Call, aten, own_operator
from abreast._ops.rules.notation import RULES, Axes, composition_for, named, rule_for

HALF_PRECISION = (torch.float16, torch.bfloat16)


def reduced_dims(call: Call) -> list[int]:
    dims, ndim = call.get("dim"), call.self.dim()
    if dims is None or (dims == [] and call.operator.packet not in (aten.any, aten.all)):
        return list(range(ndim))
    return [dim % max(ndim, 1) for dim in ([dims] if isinstance(dims, int) else dims)]


def reduction(call: Call, *, across: bool = False, combine: Callable[[Tensor], Tensor] | None = None) -> Axes:
    """With `across`, the reduced axes can be split too."""
    dims, axes = reduced_dims(call), range(call.self.dim())
    inputs = [axis if across or axis not in dims else None for axis in axes]
    outputs = [None if axis in dims else axis for axis in axes if call.get("keepdim") or axis not in dims]
    return Axes({"self": inputs}, [outputs], combine=combine)


RULES.add(named("mean var std var_mean std_mean argmax argmin aminmax kthvalue mode median nanmedian"), reduction)


def _in_two_stages(ops: list[Any], second: Callable[[Tensor, int], Tensor]) -> None:
    RULES.add(ops, lambda call: reduction(call, across=True, combine=lambda results: second(results, 0)))


RULES.add([aten.max.dim, aten.min.dim], reduction)
_in_two_stages([aten.amax, aten.max.default], torch.amax)
_in_two_stages([aten.amin, aten.min.default], torch.amin)
_in_two_stages([aten.any, aten._is_any_true], torch.any)
_in_two_stages([aten.all, aten._is_all_true], torch.all)
RULES.add([aten.prod, aten.logsumexp, aten.linalg_vector_norm, aten.norm], reduction)
RULES.add(aten.count_nonzero, lambda call: reduction(call, across=True))


def _result_dtype(call: Call) -> torch.dtype:
    return call.get("dtype") or call.self.dtype  # type: ignore[no-any-return]


@rule_for([aten.sum, aten.nansum])
def total(call: Call) -> Axes:
    return reduction(call, across=_result_dtype(call) not in HALF_PRECISION)


@own_operator("(Tensor self, ScalarType dtype) -> Tensor")
def round_sum(self: Tensor, dtype: torch.dtype) -> Tensor:
    """A cast that leaves a pending sum's terms in the wider type until they have been added."""
    return self.to(dtype, copy=True)


@own_operator("(Tensor self, Tensor count) -> Tensor")
def mean_of(self: Tensor, count: Tensor) -> Tensor:
    """A division that leaves a sum pending. Where the count is zero so is every term, and each gives nan."""
    return self / count


def _wide_sum(call: Call, divisor: int = 1) -> Tensor:
    dtype = _result_dtype(call)
    wide = torch.float32 if dtype in HALF_PRECISION else dtype
    result: Tensor = call.self.to(dtype).sum(reduced_dims(call), bool(call.get("keepdim")), dtype=wide)
    result = result if divisor == 1 else result / divisor
    return result if wide is dtype else round_sum(result, dtype)


def _count(call: Call) -> int:
    return prod(call.self.shape[dim] for dim in reduced_dims(call))


def _is_valid(call: Call) -> bool:
    """Whether the real operator accepts this call. If it does not, it had better be the one to say so."""
    dims, ndim = call.get("dim"), call.self.dim()
    dims = [dims] if isinstance(dims, int) else dims or []
    inexact = call.self.is_floating_point() and _result_dtype(call).is_floating_point
    return inexact and all(-ndim <= dim < ndim for dim in dims) and len({dim % ndim for dim in dims}) == len(dims)


@composition_for(aten.sum)
def half_sum(call: Call) -> Any:
    return _wide_sum(call) if _is_valid(call) else NotImplemented


@composition_for(aten.mean)
def mean(call: Call) -> Any:
    return _wide_sum(call, _count(call)) if _is_valid(call) else NotImplemented


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_PRECISION else tensor


@composition_for([aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction])
def spread(call: Call) -> Any:
    if not _is_valid(call) or (freedom := _count(call) - (1 if call.correction is None else call.correction)) <= 0:
        return NotImplemented
    x, dims = widened(call.self), reduced_dims(call)
    centre = x.mean(dims, keepdim=True)
    result = (x - centre).square().sum(dims, call.keepdim) / freedom
    result = (result.sqrt() if call.operator.packet in (aten.std, aten.std_mean) else result).to(call.self.dtype)
    if call.operator.packet in (aten.var, aten.std):
        return result
    return result, centre.view(result.shape).to(call.self.dtype)


@composition_for(aten.linalg_vector_norm)
def norm(call: Call) -> Any:
    if not _is_valid(call) or call.dtype is not None or call.ord not in (1, 2, float("inf")):
        return NotImplemented
    x, dims = widened(call.self), reduced_dims(call)
    if call.ord == 2:
        return x.square().sum(dims, call.keepdim).sqrt().to(call.self.dtype)
    return (torch.sum if call.ord == 1 else torch.amax)(x.abs(), dims, call.keepdim).to(call.self.dtype)
