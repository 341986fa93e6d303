"""Under autocast, torch casts a recurrent layer's weights into a new buffer for cuDNN in every call.

Sending that buffer would move all the weights for each token of a decoder. So followers fill their own.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from abreast._base.geometry import Window
from abreast._split.plans.operands import Plan

if TYPE_CHECKING:
    from abreast._split.session import Session


def casting_on_followers(session: "Session", plan: Plan, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Wraps the plan of `_cudnn_rnn`."""
    (_, casts, _, buffer), weights, followers = args[:4], session.thread.recurrent_weights, session.devices.followers
    if followers is not None and followers.can_repeat and _are_cast_into(buffer, casts, weights):
        remote = followers.make(_filled, weights, list(map(Window.of, casts)), len(buffer), buffer.dtype)
        followers.mirrors.adopt_results([buffer], [remote])
    return plan(args, kwargs)


def _are_cast_into(buffer: Tensor, casts: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    return len(casts) == len(weights) and all(
        weight.dtype is torch.float32
        and (cast.numel(), cast.device, cast.dtype) == (weight.numel(), weight.device, buffer.dtype)
        and cast.untyped_storage() is buffer.untyped_storage()
        for cast, weight in zip(casts, weights, strict=True)
    )


def _filled(
    device: int, weights: Sequence[Tensor], places: Sequence[Window], length: int, dtype: torch.dtype
) -> list[Tensor]:
    buffer = weights[0].new_zeros(length, dtype=dtype)
    for weight, place in zip(weights, places, strict=True):
        buffer.as_strided(*place).copy_(weight.detach().reshape(place.size))
    return [buffer]
