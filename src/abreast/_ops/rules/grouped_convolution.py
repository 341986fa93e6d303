"""A convolution's groups are as independent as its examples, and may be examples.

A model that computes kernels for each example folds its batch into the channels, and so does `vmap`. A group has
other lengths in the input, the weight and the result, so these operators give the groups an axis of their own.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from abreast._ops.operators import Call, aten, own_operator
from abreast._ops.rules.notation import composition_for, rule

_OPTIONS = "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding"


@own_operator(f"(Tensor input, Tensor weight, Tensor? bias, {_OPTIONS}) -> Tensor")
def convolution_by_group(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    """The groups are the second axis of the input and of the result, and the first of the weight and the bias."""
    groups, flat_bias = len(weight), None if bias is None else bias.flatten()
    return aten.convolution(x.flatten(1, 2), weight.flatten(0, 1), flat_bias, *options, groups).unflatten(
        1, (groups, -1)
    )


@own_operator(
    f"(Tensor grad_output, Tensor input, Tensor weight, {_OPTIONS}, bool[] wanted) -> (Tensor, Tensor, Tensor)"
)
def convolution_by_group_backward(gradient: Tensor, x: Tensor, weight: Tensor, *others: Any) -> Any:
    """Return the gradients of the input, the weight and the bias, each with an axis of groups if it is wanted."""
    *options, wanted = others
    groups, gradient = len(weight), gradient.flatten(1, 2)
    flat = gradient, x.flatten(1, 2), weight.flatten(0, 1)
    results = aten.convolution_backward(*flat, [gradient.shape[1]], *options, groups, wanted)
    return tuple(
        result.unflatten(axis, (groups, -1)) if is_wanted else None
        for result, axis, is_wanted in zip(results, (1, 0, 0), wanted, strict=True)
    )


rule(convolution_by_group, "b g, g, g -> b g")
rule(convolution_by_group_backward, "b g, b g, g -> b g, g, g")


def _by_group(call: Call, axes: dict[str, int]) -> Sequence[Tensor | None] | None:
    """Give these arguments an axis of groups. None if there is one group, or if the operator is going to refuse."""
    tensors = [(call.get(name), axis) for name, axis in axes.items()]
    given = [(tensor, axis) for tensor, axis in tensors if tensor is not None]
    if call.groups < 2 or call.input.dim() != call.weight.dim():
        return None
    if any(tensor.dim() <= axis or not tensor.numel() or tensor.shape[axis] % call.groups for tensor, axis in given):
        return None
    return [None if tensor is None else tensor.unflatten(axis, (call.groups, -1)) for tensor, axis in tensors]


def _options(call: Call) -> tuple[Any, ...]:
    return call.stride, call.padding, call.dilation, call.transposed, call.output_padding


@composition_for(aten.convolution.default)
def with_axis_of_groups(call: Call) -> Any:
    if (tensors := _by_group(call, {"input": 1, "weight": 0, "bias": 0})) is None:
        return NotImplemented
    return convolution_by_group(*tensors, *_options(call)).flatten(1, 2)


@composition_for(aten.convolution_backward.default)
def backward_with_axis_of_groups(call: Call) -> Any:
    if (tensors := _by_group(call, {"grad_output": 1, "input": 1, "weight": 0})) is None:
        return NotImplemented
    results = convolution_by_group_backward(*tensors, *_options(call), call.output_mask)
    return tuple(
        None if each is None else each.flatten(axis, axis + 1) for each, axis in zip(results, (1, 0, 0), strict=True)
    )
