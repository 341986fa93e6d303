"""Remedies applied to a script while it is traced, as the user would apply them."""

import functools
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from abreast._base.patching import wrapped
from abreast._tools.plan.tracing.training_phases import Forward, Training


def checkpoint_blocks(names: Collection[str], training: Training) -> None:
    left = set(names)

    def wrap(model: nn.Module, forward: Forward) -> Forward:
        for name, module in training.models if left else ():
            if name in left:
                left.remove(name)
                module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
        return forward

    training.wrappers.append(wrap)


def checkpoint_by_switch(method: str, training: Training) -> None:
    switched: set[int] = set()

    def wrap(model: nn.Module, forward: Forward) -> Forward:
        if hasattr(model, method) and id(model) not in switched:
            switched.add(id(model))
            getattr(model, method)()
        return forward

    training.wrappers.append(wrap)


def segments_for(layers: int) -> int:
    return max(round(math.sqrt(layers)), 2)


def checkpoint_segments(training: Training) -> None:

    def wrap(model: nn.Module, forward: Forward) -> Forward:
        if type(model) is not nn.Sequential or len(model) < 2:
            return forward
        return functools.partial(checkpoint_sequential, model, segments_for(len(model)), use_reentrant=False)

    training.wrappers.append(wrap)


def autocast(dtype: torch.dtype, training: Training) -> None:
    """From the model's call until backward, so that the loss is covered too.

    The switches are set directly, since the script may enter and leave a disabled region of its own meanwhile.
    """
    is_on = False

    def wrap(model: nn.Module, forward: Forward) -> Forward:
        nonlocal is_on
        if not is_on:
            torch.autocast_increment_nesting()
        is_on = True
        _switch(True, dtype)
        return forward

    def leave() -> None:
        nonlocal is_on
        if is_on:
            torch.autocast_decrement_nesting()
            torch.clear_autocast_cache()
        is_on = False
        _switch(False, dtype)

    training.wrappers.append(wrap)
    training.before_backward.append(leave)


def without_gradients(training: Training) -> None:
    training.wrappers.append(lambda model, forward: torch.no_grad()(forward))


def _switch(is_on: bool, dtype: Any) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_autocast_dtype(device, dtype)
    torch.set_autocast_enabled(device, is_on)


@contextmanager
def without_attention_weights() -> Iterator[Callable[[object], None]]:
    def wrap(stock: Forward) -> Forward:
        def attend(*args: Any, **kwargs: Any) -> Any:
            return stock(*args, **{**kwargs, "need_weights": False})

        return attend

    with wrapped(nn.functional, multi_head_attention_forward=wrap):
        yield lambda error: None
