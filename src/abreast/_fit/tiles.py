"""One large example is worked through in tiles along its outermost axis. Each has a halo, whose results are dropped.

An operator can take part if its stencil maps a stretch of the input to the same stretch of the result. Those whose
results do not simply lie side by side are first spelled in others that do.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.geometry import resized
from abreast._ops.operators import Call, aten, own_operator
from abreast._ops.rules.norms import FOR_TILES
from abreast._ops.rules.notation import Axes, Composition, Labels, Table
from abreast._ops.rules.stencils import STENCILS, Family, Stencil

TILE = "tile"  # the label of that axis
MOST_EXAMPLES = 2  # with more, a chunk of examples serves better
_POOLS = {2: aten.max_pool2d_with_indices, 3: aten.max_pool3d_with_indices}
_POOL_BACKWARDS = {2: aten.max_pool2d_with_indices_backward, 3: aten.max_pool3d_with_indices_backward}
_WINDOW = "int[] kernel_size, int[] stride, int[] padding, int[] dilation, bool ceil_mode"


def _row_starts(x: Tensor, rows: int, stride: int) -> Tensor:
    """For each row of a pooling's result, the index at which its stretch of the input starts."""
    step = stride * prod(x.shape[3:])
    return torch.arange(0, rows * step, step, device=x.device).view(-1, *[1] * (x.dim() - 3))


@own_operator(f"(Tensor self, {_WINDOW}) -> (Tensor, Tensor)")
def max_pool_by_rows(self: Tensor, *window: Any) -> tuple[Tensor, Tensor]:
    """Its indices count from each row's own start, and so are the same in a tile."""
    result, indices = _POOLS[self.dim() - 2](self, *window)
    return result, indices.sub_(_row_starts(self, result.shape[2], (window[1] or window[0])[0]))


@own_operator(f"(Tensor grad_output, Tensor self, {_WINDOW}, Tensor indices) -> Tensor")
def max_pool_by_rows_backward(grad: Tensor, self: Tensor, *window: Any) -> Any:
    *window, indices = window  # type: ignore[assignment]
    indices = indices + _row_starts(self, grad.shape[2], (window[1] or window[0])[0])
    return _POOL_BACKWARDS[self.dim() - 2](grad, self, *window, indices.clamp_(0, prod(self.shape[2:]) - 1))


_FAMILIES: Table[Family] = Table({op: family for op, family in STENCILS.items() if "max_pool" not in str(op)})
_FAMILIES[max_pool_by_rows] = STENCILS[_POOLS[2]]._replace(rank=lambda call: call.self.dim() - 2)
_FAMILIES[max_pool_by_rows_backward] = _FAMILIES[max_pool_by_rows]._replace(gradient="grad_output")


def stencil_of(call: Call) -> Stencil | None:
    family, x = _FAMILIES.find(call.operator), call.first
    if family is None or x.dim() != family.rank(call) + 2 or len(x) > MOST_EXAMPLES:
        return None
    if call.operator.packet is aten.convolution_backward and (sum(call.output_mask) > 1 or call.output_mask[2]):
        return None
    stencil = family.along(call, 2 - x.dim())
    return stencil if stencil and stencil.inputs * stencil.growth == stencil.results * stencil.step else None


def with_tile_label(call: Call, axes: Axes | None) -> Axes:
    """For a call that has a stencil."""

    def labelled(term: Any) -> Labels:
        return [*[*term, None, None][:2], TILE]

    axes = axes or Axes({}, [()] * call.operator.result_count)
    maps = [name for name in call.operator.tensor_names if name in ("self", "input", "grad_output", "indices")]
    inputs = {**axes.inputs, **{name: labelled(axes.inputs.get(name, ())) for name in maps}}
    is_backward = call.operator.packet is aten.convolution_backward
    outputs = [labelled(axes.outputs[0]), ()] if is_backward else list(map(labelled, axes.outputs))
    sizes = {"output_size": [TILE], "input_size": labelled(axes.sizes.get("input_size", ()))}
    return Axes(inputs, outputs, {name: each for name, each in sizes.items() if call.get(name)}, axes.addends)


def in_onednn(call: Call, changes: dict[str, Any]) -> Any:
    """A convolution or its backward, by the CPU's kernel for large inputs. Only the input's layout asks for that."""
    x = changes.pop("input", call.input)  # so that a cropped copy is freed before the kernel runs
    if call.get("output_mask") == [True, False, False]:
        x = _torch.empty_in_onednn(x)
    else:  # `to_mkldnn` asks for a pointer to write through, for which all of a snapshot would be copied
        x = (x.clone() if _torch.is_unwritten(x) else x).to_mkldnn()
    result = call.again(**changes, input=x)
    return result.to_dense() if isinstance(result, Tensor) else result


def for_kernel_gradient(call: Call, margins: tuple[int, int], rows: int) -> dict[str, Any]:
    """The arguments of a tile's term of a weight's gradient. Its maps have `rows` units, and margins do not count."""
    coarse_name, fine_name = ("input", "grad_output") if call.transposed else ("grad_output", "input")
    coarse, fine = call.get(coarse_name), call.get(fine_name)
    unit = coarse.shape[2] // rows
    first, last = margins[0] * unit, coarse.shape[2] - margins[1] * unit - 1
    start = first * call.stride[0] - call.padding[0]
    stop = last * call.stride[0] - call.padding[0] + call.dilation[0] * (call.weight.shape[2] - 1) + 1
    amounts = [0, 0] * (fine.dim() - 3) + [-start, stop - fine.shape[2]]
    changes = {coarse_name: coarse[:, :, first : last + 1], fine_name: torch.constant_pad_nd(fine, amounts)}
    for name in ("padding", "output_padding"):
        changes[name] = resized(call.get(name) * ((fine.dim() - 2) // len(call.get(name))), 0, 0)
    return changes


def _convolution_backward(call: Call) -> Any:
    """A tile's halo is needed for the input's gradient, and must not count towards the others."""
    wanted, grad = call.output_mask, call.grad_output
    if sum(wanted) == 1 and not wanted[2]:
        return NotImplemented
    # The weight's comes first, so that the input's is not held beside its scratch.
    of_weight = call.again(output_mask=[False, True, False])[1] if wanted[1] else None
    return (
        call.again(input=torch.empty_like(call.input), output_mask=[True, False, False])[0] if wanted[0] else None,
        of_weight,
        grad.sum([0, *range(2, grad.dim())]) if wanted[2] else None,
    )


def _window(call: Call) -> list[Any]:
    return [call.kernel_size, call.stride, call.padding, call.dilation, call.ceil_mode]


def _pool(call: Call) -> Any:
    if call.self.dim() - 2 != STENCILS[call.operator.packet].rank(call):
        return NotImplemented
    result, indices = max_pool_by_rows(call.self, *_window(call))
    return result, indices + _row_starts(call.self, result.shape[2], (call.stride or call.kernel_size)[0])


def _pool_backward(call: Call) -> Any:
    if call.self.dim() - 2 != STENCILS[call.operator.packet].rank(call):
        return NotImplemented
    starts = _row_starts(call.self, call.indices.shape[2], (call.stride or call.kernel_size)[0])
    return max_pool_by_rows_backward(
        call.grad_output, torch.empty_like(call.self), *_window(call), call.indices - starts
    )


_SPELLINGS: Table[Composition] = Table({op: how for op, how in FOR_TILES.items() if "layer_norm" not in str(op)})
_SPELLINGS[aten.convolution_backward] = _convolution_backward
_SPELLINGS.add(list(_POOLS.values()), _pool)
_SPELLINGS.add(list(_POOL_BACKWARDS.values()), _pool_backward)


def spelled_for_tiles(call: Call, is_large: Callable[[int], bool]) -> Any:
    spelling = None if call.operator.has_out else _SPELLINGS.find(call.operator)
    if spelling is None:
        return NotImplemented
    maps = [each for each in call.given.values() if isinstance(each, Tensor)][:2]
    is_wanted = maps[0].dim() > 2 and len(maps[0]) <= MOST_EXAMPLES and is_large(max(each.nbytes for each in maps))
    return spelling(call) if is_wanted else NotImplemented
