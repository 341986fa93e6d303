"""Losses. A mean is over the whole batch, so it is a sum over the devices, scaled."""

from typing import Any

import torch
from torch import Tensor

from abreast._ops.operators import Call, aten
from abreast._ops.rules.notation import Axes, composition_for, named, rule_for, spelled
from abreast._ops.rules.pointwise import pointwise
from abreast._ops.rules.reductions import HALF_PRECISION, mean_of, widened

NONE, MEAN, SUM = 0, 1, 2

_LOSSES = named(
    "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits"
)
_BACKWARDS = [
    getattr(aten, f"{name}_backward")
    for name in ("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy")
]


@rule_for(_LOSSES)
def per_element(call: Call) -> Axes | None:
    return pointwise(call) if call.reduction == NONE else None


@composition_for(_LOSSES)
def reduced(call: Call) -> Any:
    if call.reduction == NONE:
        return NotImplemented
    losses = call.again(reduction=NONE)
    return losses.mean() if call.reduction == MEAN else losses.sum()


@rule_for(_BACKWARDS)
def per_element_backward(call: Call) -> Axes | None:
    return None if call.reduction == MEAN else pointwise(call)


@composition_for(_BACKWARDS)
def mean_backward(call: Call) -> Any:
    if call.reduction != MEAN or call.self.shape != call.target.shape:
        return NotImplemented
    count = call.self.numel()
    if call.self.dtype in HALF_PRECISION:  # in which 1 / count may underflow
        wide = {name: widened(call.get(name)) for name in call.operator.tensor_names if call.get(name) is not None}
        return call.again(**wide).to(call.self.dtype)
    return call.again(grad_output=call.grad_output / count, reduction=SUM)


def _positions(call: Call) -> tuple[str, str]:
    return ("b _ h w", "b h w") if call.self.dim() == 4 else ("b", "b")


@rule_for([aten.nll_loss_forward, aten.nll_loss2d_forward])
def likelihood(call: Call) -> Axes | None:
    scores, targets = _positions(call)
    is_split = call.reduction == NONE and call.self.dim() > 1
    return spelled(call, f"{scores}, {targets} -> {targets}, same") if is_split else None


@composition_for([aten.nll_loss_forward, aten.nll_loss2d_forward])
def reduced_likelihood(call: Call) -> Any:
    if call.reduction == NONE or call.self.dim() < 2:
        return NotImplemented
    total = widened(call.again(reduction=NONE)[0]).sum()
    # Whole targets give the count with no collective, and then the loss itself can stay a pending sum.
    counted = call.target != call.ignore_index
    if call.weight is None:
        count = counted.sum(dtype=total.dtype)
    else:
        count = (widened(call.weight)[call.target.long() * counted] * counted).sum()
    loss = mean_of(total, count) if call.reduction == MEAN else total
    return loss.to(call.self.dtype), count.to(call.self.dtype)


@rule_for([aten.nll_loss_backward, aten.nll_loss2d_backward])
def likelihood_backward(call: Call) -> Axes | None:
    scores, targets = _positions(call)
    notation = f"{targets if call.reduction == NONE else '_'}, {scores}, {targets} -> {scores}"
    return spelled(call, notation) if call.self.dim() > 1 else None


def ctc_with_listed_lengths(scores: Tensor, targets: Tensor, heard: Tensor, spoken: Tensor, *options: Any) -> Any:
    """As torch spells `ctc_loss` for plain tensors. For any others it needs the lengths on the scores' device."""
    if not all(each.dtype in (torch.int32, torch.int64) for each in (heard, spoken)):
        return NotImplemented
    return aten.ctc_loss.IntList(scores, targets, heard.flatten().tolist(), spoken.flatten().tolist(), *options)
