"""The gradient of a split tensor's mean is made in parts.

Autograd spreads one number over the input's whole shape, and divides that. Left alone, the quotient would be a whole
tensor as large as all the logits, made on the first card and then copied to the others.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from abreast import _torch
from abreast._base.simulated import seeing_cards
from abreast._comm.capture import Capture
from abreast._ops.operators import aten
from abreast._split.cut_copy import cut_copy
from abreast._split.shortcuts import extension_for
from abreast._split.tensor import SplitTensor, is_split
from abreast._split.wrapper import is_ordinary

MEANS = (aten.div.Scalar, aten.mean.default, aten.mean.dim, aten.sum.default, aten.sum.dim_IntList)
_NOTE = "abreast.input_layout"


def _pass_by(op: Any, split: Any) -> None:
    """Calls like this one need not come here again."""
    session = split.split_layout.session
    if (helper := extension_for(session.devices)) is not None:
        helper.learn_entry(op, session, 0)


def _noting(op: Any) -> Callable[..., Any]:
    run = _torch.passing_on(op)

    def mean(x: Any, *args: Any, **kwargs: Any) -> Any:
        result = run(x, *args, **kwargs)
        if is_split(result):  # and so will its gradient be
            _pass_by(op, result)
        elif is_split(x) and result.grad_fn is not None:
            result.grad_fn.metadata[_NOTE] = x.split_layout
        return result

    return mean


def _summing(op: Any) -> Callable[..., Any]:
    """A sum's gradient is only a view. But if all else in the loss is whole too, so is every gradient after it."""
    run = _torch.passing_on(op)

    def total(x: Any, *args: Any, **kwargs: Any) -> Any:
        result = run(x, *args, **kwargs)
        if not is_split(x):
            return result
        if is_split(result) or not x.split_layout.in_sample:
            _pass_by(op, x)
        elif result.grad_fn is not None and not _torch.transforms_are_active():
            result.grad_fn.register_hook(seeing_cards(functools.partial(_cut_gradient, x.split_layout)))
        return result

    return total


def _cut_gradient(layout: Any, gradients: Sequence[Any], _: object) -> tuple[Tensor] | None:
    gradient = gradients[0]
    if gradient is None or is_split(gradient) or not _can_cut(gradient):
        return None
    return (cut_copy(layout.session, gradient, layout.axis, layout.cut),)


def _can_cut(x: Tensor) -> bool:
    is_free = not _torch.transforms_are_active() and not Capture.is_under_way
    return is_free and (isinstance(x, SplitTensor) or is_ordinary(x))


def _divide(x: Tensor, count: Any) -> Any:
    if is_split(x):
        _pass_by(aten.div.Scalar, x)
    node = _torch.running_node()
    layout = None if node is None else node.metadata.get(_NOTE)
    with _torch.not_intercepting():
        if layout is not None and not is_split(x) and x.shape == layout.window.size:
            x = cut_copy(layout.session, x, layout.axis, layout.cut) if _can_cut(x) else x
        return aten.div.Scalar(x, count)


def mean_handlers() -> dict[Any, Callable[..., Any]]:
    found = {aten.div.Scalar: _divide, **{op: _noting(op) for op in (aten.mean.default, aten.mean.dim)}}
    found |= {op: _summing(op) for op in (aten.sum.default, aten.sum.dim_IntList)}
    return {op: seeing_cards(handler) for op, handler in found.items()}
