"""Calls for the rules that PyTorch's samples do not reach: a function, and the shapes of its arguments."""

import torch
import torch.nn.functional as F
from torch import nn

from abreast._ops.batch_norm_kernels import input_gradient, normalised

aten = torch.ops.aten


def _rows(x):
    return torch.arange(len(x), device=x.device)


def _columns(x):
    return _rows(x) % x.shape[1] - 1


def _assigned(x, values):
    x[_rows(x), _columns(x)] = values
    return x


def _assigned_columns(x, values):
    x[:, _rows(x)[:2]] = values
    return x


def _whole_numbers(x):
    return (x.detach() * 10).long()


def _sums(x):
    """Linear steps on a pending sum."""
    total, other = x.sum(0), x.cos().sum(0)
    total.mul_(3).div_(2).neg_().sub_(other).add_(1)
    joined = torch.cat([torch.stack([-total, other * 2 / 3]), (total - other).clone()[None]])
    return other.copy_(total), joined[1:].sum(0)[0], joined.mean(1).double(), joined.new_empty_strided([2], [1]).zero_()


def _pending_gradients(x, table):
    """The gradient of what is added to every row is a pending sum."""
    return (x + F.embedding(torch.arange(3, device=x.device), table)[1:][0]).sin()


def _layer(make, forward=lambda layer, x: layer(x), train=True):
    def call(x):
        torch.manual_seed(0)
        with torch.set_grad_enabled(train):
            return forward(make().to(x).train(train), x)

    return call


def _fast_attention(layer, x):
    return layer(x, x, x, key_padding_mask=(x[..., 0] > 0) & (torch.arange(x.shape[1], device=x.device) > 0))


def _small_integers(x, dtype):
    """Products of these are exact in any order."""
    return (x.detach().clamp(-2, 2) * 2).round().to(dtype)


def _experts(x, weights):
    tokens, ends = _small_integers(x, torch.float32), torch.tensor([1, 1, 5], dtype=torch.int32, device=x.device)
    result = aten._grouped_mm(tokens, _small_integers(weights, torch.float32), ends)
    return result, aten._grouped_mm(tokens.T, result, ends)


def _scaled(x, y):
    left, right, scale = (
        _small_integers(x, torch.float8_e4m3fn),
        _small_integers(y, torch.float8_e4m3fn).T,
        torch.ones((), device=x.device),
    )
    by_tensor = F.ScalingType.TensorWise
    return F.scaled_mm(left, right, scale * 2, by_tensor, scale / 4, by_tensor, output_dtype=torch.float32)


@torch.no_grad()
def _batch_norm_by_position(x, gradient):
    """The halves of BatchNorm that --fit runs in chunks."""
    mean, invstd, *sums = (
        torch.linspace(0.5, 2, 12, device=x.device).to(torch.promote_types(x.dtype, torch.float32)).chunk(4)
    )
    return normalised(x, None, None, mean, invstd), input_gradient(x, gradient, None, mean, invstd, torch.cat(sums), 20)


OWN_SAMPLES = {
    "batch norm by position": (_batch_norm_by_position, (5, 3, 4), (5, 3, 4)),
    "experts": (_experts, (5, 4), (3, 4, 8)),
    "scaled product": (_scaled, (5, 16), (16, 16)),
    "row by row": (lambda x: (x[_rows(x), _columns(x)], x[_rows(x)[:, None], _columns(x)[None, :2]]), (5, 4, 3)),
    "row by row, assigned": (_assigned, (5, 4, 3), (5, 3)),
    "columns assigned": (_assigned_columns, (5, 4), (5, 2)),
    "unsafe index": (lambda x: aten._unsafe_index(x, [None, _rows(x)[:2]]), (5, 4)),
    "unsafe put": (lambda x, y: aten._unsafe_index_put(x, [None, _rows(x)[:2]], y), (5, 4), (5, 2)),
    "put": (lambda x, y: aten._index_put_impl_(x, [_rows(x), _columns(x)], y), (5, 4), (5,)),
    "put columns": (lambda x, y: aten._index_put_impl_(x, [None, _rows(x)[:2]], y), (5, 4), (5, 2)),
    "nearest": (lambda x: [F.interpolate(x, 5, mode=mode) for mode in ("nearest", "nearest-exact")], (3, 2, 4)),
    "nearest, exactly": (lambda x: F.interpolate(x, 5, mode="nearest-exact"), (3, 2, 4, 4)),
    "huber": (F.huber_loss, (5, 4), (5, 4)),
    "sums": (_sums, (5, 4)),
    "pending gradients": (_pending_gradients, (5, 4), (3, 4)),
    "half sum": (lambda x: x.detach().half().sum(), (5, 4)),
    "draws": (lambda x: (torch.rand_like(x), torch.bernoulli(x.detach(), 0.3), x.detach().clone().random_(9)), (5, 4)),
    "masks": (lambda x: (F.dropout(x, 0.3), x.detach().clone()[:, :3].bernoulli_(0.3)), (5, 4)),
    "dropout of all": (lambda x: aten.native_dropout(x.detach(), 1.0, True), (5, 4)),
    "native dropout": (lambda x: (aten.native_dropout(x, 0.3, True), aten.native_dropout(x, 0.3, False)), (5, 4)),
    "like": (lambda x, y: (x.new_full([5, 2], 3), aten.copy(x, y), x.clone().zero_()), (5, 4), (5, 4)),
    "whole numbers": (
        lambda x, y: [f(_whole_numbers(x), _whole_numbers(y)) for f in (torch.gcd, torch.lcm)],
        (5,),
        (5,),
    ),
    "is in": (lambda x: [torch.isin(_whole_numbers(x), each) for each in (3, _rows(x))], (5, 4)),
    "checks": (lambda x: ((x > 0)._is_all_true(), (x > 0)._is_any_true()), (5, 4)),
    "distances": (lambda x, y: torch.cdist(x, y, compute_mode="use_mm_for_euclid_dist"), (2, 5, 4), (2, 3, 4)),
    "convolution": (
        lambda x, w: torch._convolution(x, w, None, [1], [0], [1], False, [0], 1, *[False] * 4),
        (5, 2, 4),
        (3, 2, 2),
    ),
    "antialiased": (lambda x: F.interpolate(x, 3, mode="bicubic", antialias=True), (3, 2, 5, 5)),
    "affine grid": (lambda x: F.affine_grid(x, [5, 1, 3, 3], align_corners=False), (5, 2, 3)),
    "pixel shuffle": (lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).sin(), 2), (3, 4, 2, 2)),
    "lstm": (_layer(lambda: nn.LSTM(4, 3, 2, bidirectional=True)), (3, 5, 4)),
    "fast attention": (
        _layer(lambda: nn.MultiheadAttention(4, 2, batch_first=True), _fast_attention, False),
        (5, 3, 4),
    ),
    "fast encoder": (_layer(lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), train=False), (5, 3, 4)),
}
