"""Attention over a sequence that is cut along its length. This lies above autograd, and so serves every kernel.

With enough heads, each device takes some for the whole length, which balances causal work too. Otherwise it keeps its
queries, and is given all keys and values.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from abreast._base.containers import mapped
from abreast._base.geometry import Cut
from abreast._ops.operators import Call, Operator, aten, operator_of
from abreast._split.cut_copy import cut_copy
from abreast._split.plans.samples.recut import recut_both_ways
from abreast._split.tensor import is_in_sample, is_split

if TYPE_CHECKING:
    from abreast._split.session import Session

_ATTENTION = operator_of(aten.scaled_dot_product_attention.default)


def _keeping_cut(tensor: Any) -> Any:
    """A key's gradient is a sum over all queries. Each device is to get only its own rows of that."""
    if not (is_in_sample(tensor) and is_split(tensor) and tensor.requires_grad):
        return tensor
    layout = tensor.split_layout
    return recut_both_ways(layout.session, tensor, layout.axis, layout.cut)


def _product(session: "Session", operator: Operator, row: list[Any], kwargs: dict[str, Any]) -> Any:
    has_two = sum(map(is_in_sample, row[1] if operator.packet is aten.einsum else row)) > 1
    return operator.kernel(*(mapped(row, _keeping_cut) if has_two else row), **kwargs)


def _attention(session: "Session", operator: Operator, row: list[Any], kwargs: dict[str, Any]) -> Any:
    call, count = Call(operator, row, kwargs), session.devices.count
    query, key, value = inputs = row[:3]
    is_usual = all(each.dim() == 4 and len(each) == len(query) and each.numel() for each in inputs)
    is_by_windows = is_split(query) and query.split_layout.axis == 0
    if not is_usual or is_by_windows or query.shape[2] < count or key.shape[1] != value.shape[1]:
        return operator.kernel(*row, **kwargs)
    heads, shared = query.shape[1], query.shape[1] // key.shape[1]
    is_along = is_in_sample(query) and query.split_layout.axis == 2
    along = query.split_layout.cut if is_along else Cut.even(query.shape[2], count, True)
    is_grouped = heads == key.shape[1] or (call.enable_gqa and heads == shared * key.shape[1])
    is_even_enough = heads >= count and (not heads % count or heads >= 2 * count or call.is_causal)
    if is_grouped and is_even_enough and 2 * key.shape[2] >= query.shape[2]:
        cut = Cut.even(heads, count, True)
        if shared > 1:
            key, value = (each.unsqueeze(2).expand(-1, -1, shared, -1, -1).flatten(1, 2) for each in (key, value))
        by_heads = [recut_both_ways(session, each, 1, cut) for each in (query, key, value)]
        return recut_both_ways(session, operator.kernel(*by_heads, *row[3:], **kwargs), 2, along)
    mask, is_causal = call.attn_mask, call.is_causal
    runs_all_rows = call.dropout_p and query.is_cuda
    if is_causal and mask is None and not runs_all_rows:  # it would take each device's first query for the first of all
        positions = cut_copy(session, torch.arange(query.shape[2], device=query.device)[:, None], 0, along)
        mask, is_causal = positions >= torch.arange(key.shape[2], device=query.device), False
    query = recut_both_ways(session, query, 2, along)
    return operator.kernel(query, _keeping_cut(key), _keeping_cut(value), mask, call.dropout_p, is_causal, **kwargs)


def _multi_head(session: "Session", call: Call, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    projections = zip((query, key, value), call.qkv_weight.chunk(3), call.qkv_bias.chunk(3), strict=True)
    inputs = [functional.linear(*each).unflatten(-1, (heads, -1)).transpose(1, 2) for each in projections]
    mixed = _attention(session, _ATTENTION, inputs, {})
    return functional.linear(mixed.transpose(1, 2).flatten(2), call.proj_weight, call.proj_bias)


# What `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` run in eval mode is spelled as in training.


def _fast_multi_head(session: "Session", operator: Operator, row: list[Any], kwargs: dict[str, Any]) -> Any:
    call = Call(operator, row, kwargs)
    if call.mask is not None or call.need_weights:
        return operator.kernel(*row, **kwargs)
    return _multi_head(session, call, call.query, call.key, call.value, call.num_head), None


def _fast_encoder_layer(session: "Session", operator: Operator, row: list[Any], kwargs: dict[str, Any]) -> Any:
    call, x = Call(operator, row, kwargs), row[0]
    if call.mask is not None:
        return operator.kernel(*row, **kwargs)

    def attend(x: Tensor) -> Tensor:
        return _multi_head(session, call, x, x, x, call.num_heads)

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, call.ffn_weight_1, call.ffn_bias_1)
        return functional.linear(
            functional.gelu(hidden) if call.use_gelu else hidden.relu(), call.ffn_weight_2, call.ffn_bias_2
        )

    for at, block in ((1, attend), (2, feed_forward)):
        norm = [call.embed_dim], call.get(f"norm_weight_{at}"), call.get(f"norm_bias_{at}"), call.eps
        x = (
            x + block(functional.layer_norm(x, *norm))
            if call.norm_first
            else functional.layer_norm(x + block(x), *norm)
        )
    return x


WITHIN_SAMPLES: dict[Any, Callable[["Session", Operator, list[Any], dict[str, Any]], Any]] = {
    **dict.fromkeys([aten.matmul.default, aten.bmm.default, aten.baddbmm.default, aten.einsum.default], _product),
    _ATTENTION.op: _attention,
    aten._native_multi_head_attention.default: _fast_multi_head,
    aten._transformer_encoder_layer_fwd.default: _fast_encoder_layer,
}
