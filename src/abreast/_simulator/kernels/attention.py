"""Stand-ins for flash, memory-efficient and cuDNN attention.

Like the real kernels, a backward has only the forward's log-sum-exp and seed, and works out the rest again. So it goes
wrong, as they would, if it is given another device's.
"""

import math
from typing import Any

import torch
from torch import Tensor

from abreast._ops.dropout_kernels import offsets_per_head
from abreast._ops.operators import Call, aten
from abreast._simulator.kernels.stand_ins import drawing, require, stand_in_for, uniform, wide

_FLASH = aten._scaled_dot_product_flash_attention
_EFFICIENT = aten._scaled_dot_product_efficient_attention
_CUDNN = aten._scaled_dot_product_cudnn_attention
_EFFICIENT_BACKWARD = aten._scaled_dot_product_efficient_attention_backward
_ALIGNMENT = 16  # bytes


def _inputs(call: Call) -> tuple[Tensor, Tensor, Tensor, float]:
    query, key, value = call.query, call.key, call.value
    require(all(each.stride(-1) == 1 for each in (query, key, value)), "attention needs a contiguous last dimension")
    require(len(query) == len(key) == len(value) > 0, "attention needs one batch size, which must be positive")
    key, value = (wide(each).repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    return wide(query), key, value, query.shape[-1] ** -0.5 if call.scale is None else call.scale


def _scores(call: Call, query: Tensor, key: Tensor, scale: float) -> Tensor:
    scores = query @ key.mT * scale
    if (mask := call.get("attn_bias")) is not None:
        if call.operator.packet in (_EFFICIENT, _EFFICIENT_BACKWARD):
            require(mask.shape == scores.shape, f"attn_bias has shape {list(mask.shape)}, not {list(scores.shape)}")
            steps = [step for length, step in zip(mask.shape[:-1], mask.stride(), strict=False) if length > 1]
            require(not any(step * mask.itemsize % _ALIGNMENT for step in steps), "attn_bias is not correctly aligned")
        scores += mask
    if call.is_causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    return scores


def _offsets_per_head(call: Call) -> int:
    forward = getattr(aten, call.operator.packet.__name__.removesuffix("_backward")).default
    return offsets_per_head(forward, call.query.shape[2], call.key.shape[2])


def _kept(call: Call, scores: Tensor, seed: Tensor) -> Any:
    """Dropout's factor for each score. cuDNN's numbering is not published, so here no offset leads to a later head."""
    if not (p := call.dropout_p):
        return 1
    first, step = int(seed.view(-1).view(torch.int64)[0].item()), _offsets_per_head(call)
    if "cudnn" in call.operator.name:
        draws = uniform(first, scores.shape)
    else:
        draws = torch.stack([uniform(first + at * step, scores.shape[2:]) for at in range(scores.shape[:2].numel())])
    return (draws.view(scores.shape) >= p) / (1 - p if p < 1 else 1)


@stand_in_for(_FLASH, _EFFICIENT, _CUDNN)
def _forward(call: Call) -> Any:
    query, key, value, scale = _inputs(call)
    scores = _scores(call, query, key, scale)
    total = scores.logsumexp(-1).nan_to_num(math.nan, math.inf, 0)  # a row that is all masked gives zeros
    seed = torch.tensor(
        drawing.take_offsets(query.shape[:2].numel() * _offsets_per_head(call)) if call.dropout_p else 0
    )
    output = ((scores - total[..., None]).exp() * _kept(call, scores, seed)) @ value

    def keep_total(result: Tensor) -> None:
        if result.numel():  # it may be padded, or not wanted
            result.flatten(2)[..., : total.shape[-1]] = total

    def keep_seed(result: Tensor) -> None:
        result.view(-1).view(torch.int64)[0] = seed

    return output, keep_total, *[None] * (0 if call.operator.packet is _EFFICIENT else 4), keep_seed


@stand_in_for(*(getattr(aten, f"{op.__name__}_backward") for op in (_FLASH, _EFFICIENT, _CUDNN)))
def _backward(call: Call) -> Any:
    (query, key, value, scale), gradient = _inputs(call), wide(call.first)
    scores = _scores(call, query, key, scale)
    weights = (scores - call.logsumexp.flatten(2)[..., : scores.shape[2], None]).exp()
    kept = _kept(call, scores, call.philox_seed)
    of_scores = weights * (gradient @ value.mT * kept - (gradient * call.out).sum(-1, keepdim=True))
    of_key, of_value = of_scores.mT @ query * scale, (weights * kept).mT @ gradient
    grouped = (each.unflatten(1, (call.key.shape[1], -1)).sum(2) for each in (of_key, of_value))
    return of_scores @ key * scale, *grouped, of_scores
