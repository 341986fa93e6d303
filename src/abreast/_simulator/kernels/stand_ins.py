"""Fused kernels have no arithmetic for the CPU, so a virtual card could choose them and never run them.

A stand-in computes a kernel's values with plain operators. Its results are then given the shapes, strides and types of
the real kernel's, so that a rule meets what it would on a card.
"""

import functools
import threading
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.trees import tensors_in
from abreast._ops.costs.shapes import Made, results_of
from abreast._ops.keys import key_of
from abreast._ops.operators import ON_CARDS, PRODUCTS, Call, Operator, aten, operator_of
from abreast._ops.rules.notation import Table
from abreast._torch import modes

# Each gives the first few results, with None for one that holds nothing. NotImplemented leaves the call to the CPU.
StandIn = Callable[[Call], Any]
STAND_INS: Table[StandIn] = Table()

# Most CPUs take 30 times as long for these as in float32, in which a card adds up their products too.
_SLOW_IN_FLOAT16 = {each.default for each in (*PRODUCTS, aten.convolution, aten.convolution_backward)}
_MOST_FORMS = 4096
_forms: dict[Hashable, Any] = {}


class _Drawing(threading.local):
    """The card on which the running operator draws."""

    threads: int
    take_offsets: Callable[[int], int]  # moves its generator, and returns a number for the seed and the first offset


drawing = _Drawing()


def uniform(place: int, shape: Sequence[int]) -> Tensor:
    """The numbers at a place that `take_offsets` has given, or at a later one."""
    generator = torch.Generator().manual_seed(zlib.crc32(place.to_bytes(8)))
    return torch.rand(shape, generator=generator, dtype=torch.float32)


def stand_in_for(*ops: Any) -> Callable[[StandIn], StandIn]:
    return lambda function: STAND_INS.add([op.default for op in ops], function)


def run_as_on_a_card(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if op in STAND_INS:
        return _run_stand_in(operator_of(op), args, kwargs)
    if op in ON_CARDS:
        return modes.in_operator_mode(_AsOnACard(), functools.partial(ON_CARDS[op], *args, **kwargs))
    if op in _SLOW_IN_FLOAT16 and all(each.dtype is torch.float16 for each in tensors_in(args)):
        results = _torch.kernel(op)(*_torch.tree_map_only(Tensor, wide, args), **kwargs)
        return _torch.tree_map_only(Tensor, Tensor.half, results)
    return _torch.kernel(op)(*args, **kwargs)


class _AsOnACard(modes.OperatorMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return run_as_on_a_card(op, args, kwargs or {})


def _run_stand_in(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if (values := STAND_INS[operator.op](Call(operator, args, kwargs))) is NotImplemented:
        return operator.kernel(*args, **kwargs)
    if operator.has_out:
        return kwargs["out"].resize_(values.shape).copy_(values)
    key = key_of(operator.op, args, kwargs, lambda tensor: (tensor.dtype, tensor.shape, tensor.stride()))
    if key not in _forms:
        if len(_forms) >= _MOST_FORMS:
            _forms.clear()
        _forms[key] = results_of(operator.op, args, kwargs)
    return _filled(_forms[key], values)


def _filled(form: Any, value: Any) -> Any:
    if type(form) in (tuple, list):
        values = [*(value or ()), *[None] * len(form)]
        return type(form)(map(_filled, form, values))
    if form is None or not hasattr(form, "layout"):
        return form
    dtype, shape, stride = form.layout
    result = torch.empty_strided(shape, stride, dtype=dtype).zero_()
    if callable(value):  # it fills in only a part
        value(result)
    elif value is not None and isinstance(form, Made):
        result.copy_(value.reshape(shape))
    return result


def wide(tensor: Any) -> Any:
    """Kernels compute in float32 or better."""
    return None if tensor is None else tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def require(is_met: bool, complaint: str) -> None:
    if not is_met:
        raise RuntimeError(complaint)


def _product_in_another_type(call: Call) -> Any:
    dtype = call.get("mat2", call.get("batch2")).dtype
    is_widened = call.out_dtype is torch.float32 and dtype.itemsize == 2
    require(call.get("mat1", call.get("batch1", call.self)).dtype is dtype, "input dtypes must be the same")
    require(is_widened or call.out_dtype is dtype, "out_dtype must be the same as input dtype or fp32 for fp16/bf16")
    given = {name: value for name, value in call.given.items() if name not in ("out_dtype", "out")}
    return call.operator.packet.default(**_torch.tree_map_only(Tensor, wide, given))


STAND_INS.add([op for each in PRODUCTS for op in (each.dtype, each.dtype_out)], _product_in_another_type)


def _last_axes(shape: Sequence[int]) -> list[int]:
    return list(range(-len(shape), 0))


@stand_in_for(aten._fused_rms_norm)
def _rms_norm(call: Call) -> Any:
    x = wide(call.input)
    eps = torch.finfo(x.dtype).eps if call.eps is None else call.eps
    rstd = (x.square().mean(_last_axes(call.normalized_shape), keepdim=True) + eps).rsqrt()
    return x * rstd * (1 if call.weight is None else call.weight), rstd


def rms_norm_gradients(gradient: Tensor, x: Tensor, shape: Sequence[int], rstd: Tensor, weight: Any) -> Any:
    normed, gradient = x * rstd, wide(gradient)
    scaled = gradient if weight is None else gradient * weight
    of_x = rstd * (scaled - normed * (scaled * normed).mean(_last_axes(shape), keepdim=True))
    return of_x, None if weight is None else (gradient * normed).sum_to_size(weight.shape)


@stand_in_for(aten._fused_rms_norm_backward)
def _rms_norm_backward(call: Call) -> Any:
    return rms_norm_gradients(call.grad_out, call.input, call.normalized_shape, call.rstd, call.weight)


@stand_in_for(aten._softmax, aten._log_softmax)
def _softmax(call: Call) -> Any:
    return call.again(self=call.self.float(), half_to_float=False) if call.half_to_float else NotImplemented


@stand_in_for(aten._softmax_backward_data, aten._log_softmax_backward_data)
def _softmax_backward(call: Call) -> Any:
    return NotImplemented if call.input_dtype is call.output.dtype else call.again(input_dtype=call.output.dtype)


@stand_in_for(aten.histc)
def _histogram(call: Call) -> Any:
    """Only a card counts integers, as a mixture of experts has it do."""
    return NotImplemented if call.self.is_floating_point() else call.again(self=call.self.double())


@stand_in_for(aten.convolution_backward)
def _convolution_backward(call: Call) -> Any:
    """On some CPUs, oneDNN's bfloat16 kernel reads uninitialised memory if a volume is thinner than its filter."""
    if call.input.dtype is not torch.bfloat16 or call.input.dim() != 5:
        return NotImplemented
    return call.again(**{name: wide(call.get(name)) for name in ("grad_output", "input", "weight")})
