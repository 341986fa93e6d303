"""The steps of BatchNorm between its collectives. On cards each is one of `nn.SyncBatchNorm`'s fused kernels.

Those exist for CUDA only, so each step also has a form in kernels that every device has. Statistics are in float32 or
better. What a device contributes to a collective is flat.
"""

import torch
from torch import Tensor

from abreast._ops.operators import aten, on_cards, own_operator


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.itemsize >= 4 else tensor.float()


def _dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous() or x.movedim(1, -1).is_contiguous() else x.contiguous()


def _taken_apart(each: Tensor) -> tuple[Tensor, ...]:
    """The means, spreads and counts in the devices' `moments`, which are the rows of `each`."""
    channels = each.shape[1] // 2
    return each.split_with_sizes([channels, channels, 1], 1)


def _update(running: Tensor, updated: Tensor, is_complete: Tensor) -> None:
    """A follower that has failed contributes zeros. The script hears of that only later, so the card must decide."""
    torch.where(is_complete, updated if updated.dtype is running.dtype else updated.to(running), running, out=running)


def _with_count(x: Tensor, mean: Tensor, spread: Tensor) -> Tensor:
    return torch.cat([mean, spread, mean.new_full([1], x.numel() // x.shape[1])])


@own_operator("(Tensor x, float eps) -> Tensor")
def moments(x: Tensor, eps: float) -> Tensor:
    """Each channel's mean, then each channel's variance, and then the number of positions."""
    # Running statistics of the wider type make the kernel keep that type for half-precision input.
    unused = (None, None) if x.itemsize >= 4 else x.new_zeros(2, x.shape[1], dtype=torch.float32).unbind()
    return _with_count(x, *torch.batch_norm_update_stats(x, unused[0], unused[1], 0.0))


@on_cards(moments)
def fused_moments(x: Tensor, eps: float) -> Tensor:
    """With the inverse standard deviation, in place of the variance."""
    return _with_count(x, *torch.batch_norm_stats(_dense(x), eps))


@own_operator("(Tensor each, Tensor(a!)? means, Tensor(b!)? variances, float momentum, float eps) -> (Tensor, Tensor)")
def pooled(
    each: Tensor, means: Tensor | None, variances: Tensor | None, momentum: float, eps: float
) -> tuple[Tensor, Tensor]:
    """The batch's mean and inverse standard deviation. It also updates the running means and variances.

    Variances are pooled about the common mean. Sums of squares would cancel where the mean is large.
    """
    own_means, own_variances, counts = _taken_apart(each)
    count = counts.sum(0)
    mean = (counts * own_means).sum(0).div_(count)
    squares = (own_means - mean).square_().add_(own_variances).mul_(counts).sum(0)
    if means is not None and variances is not None:
        for running, new in ((means, mean), (variances, squares / (count - 1))):
            _update(running, _wide(running).lerp(new, momentum), counts.all())
    return mean, squares.div_(count).add_(eps).rsqrt_()


@on_cards(pooled)
def fused_pooled(
    each: Tensor, means: Tensor | None, variances: Tensor | None, momentum: float, eps: float
) -> tuple[Tensor, Tensor]:
    own_means, own_invstds, counts = _taken_apart(each)
    # The kernel takes the counts in the running statistics' type, and half precision could not hold them.
    updated = [None if running is None else running.to(each.dtype, copy=True) for running in (means, variances)]
    result = torch.batch_norm_gather_stats_with_counts(
        each, own_means, own_invstds, updated[0], updated[1], momentum, eps, counts.squeeze(1)
    )
    if means is not None and variances is not None:
        is_complete = counts.all()
        for running, new in zip((means, variances), updated, strict=True):
            _update(running, new, is_complete)  # type: ignore[arg-type]
    return result


def _affine(x: Tensor, mean: Tensor, slope: Tensor, shift: Tensor | None) -> Tensor:
    return torch.native_batch_norm(x, slope, shift, mean, torch.ones_like(mean), False, 0.0, 0.0)[0]


@own_operator("(Tensor x, Tensor? weight, Tensor? bias, Tensor mean, Tensor invstd) -> Tensor")
def normalised(x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor) -> Tensor:
    return _affine(x, mean, invstd if weight is None else invstd * weight, None if bias is None else _wide(bias))


@on_cards(normalised)
def fused_normalised(x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor) -> Tensor:
    return torch.batch_norm_elemt(_dense(x), weight, bias, mean, invstd, 0.0)  # it makes no use of epsilon


@own_operator("(Tensor x, Tensor grad, Tensor? weight, Tensor mean, Tensor invstd) -> Tensor")
def gradient_sums(x: Tensor, grad: Tensor, weight: Tensor | None, mean: Tensor, invstd: Tensor) -> Tensor:
    """Of the gradient, and of its product with the input's distance from the mean."""
    ones = torch.ones_like(mean := _wide(mean))
    arguments = grad, x, ones, None, None, mean, ones, True, 0.0, [False, True, True]
    _, products, total = aten.native_batch_norm_backward.default(*arguments)
    return torch.cat([total, products])


@on_cards(gradient_sums)
def fused_gradient_sums(x: Tensor, grad: Tensor, weight: Tensor | None, mean: Tensor, invstd: Tensor) -> Tensor:
    sums = torch.batch_norm_backward_reduce(_dense(grad), _dense(x), mean, invstd, weight, True, False, False)
    return torch.cat(sums[:2])


@own_operator("(Tensor x, Tensor grad, Tensor? weight, Tensor mean, Tensor invstd, Tensor sums, int count) -> Tensor")
def input_gradient(
    x: Tensor, grad: Tensor, weight: Tensor | None, mean: Tensor, invstd: Tensor, sums: Tensor, count: int
) -> Tensor:
    invstd = _wide(invstd)
    scale = invstd if weight is None else invstd * weight
    shift, slope = (sums.view(2, -1) * scale).mul_(-1 / count).unbind()
    result = _affine(x, _wide(mean), slope.mul_(invstd).mul_(invstd), shift)
    return result.addcmul_(grad, scale.view(-1, *[1] * (x.dim() - 2)))


@on_cards(input_gradient)
def fused_input_gradient(
    x: Tensor, grad: Tensor, weight: Tensor | None, mean: Tensor, invstd: Tensor, sums: Tensor, count: int
) -> Tensor:
    counts, wide = x.new_full([1], count, dtype=torch.int32), None if weight is None else _wide(weight)
    total, products = sums.chunk(2)
    return torch.batch_norm_backward_elemt(_dense(grad), _dense(x), mean, invstd, wide, total, products, counts)
