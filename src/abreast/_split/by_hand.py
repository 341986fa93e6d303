"""`abreast.split` and `abreast.whole`, for where the script knows better how a tensor should be held."""

import os

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.geometry import Cut
from abreast._split.cut_copy import cut_copy
from abreast._split.entry import is_traced
from abreast._split.plans.samples.recut import recut_both_ways
from abreast._split.session import Session
from abreast._split.tally import Reason, Why
from abreast._split.tensor import SplitTensor, can_be_split, is_split
from abreast._split.wrapper import WrapperTensor, is_ordinary, whole_copy


def split(tensor: Tensor, dim: int = 0) -> Tensor:
    """A copy that is divided among the devices along `dim`, through which gradients flow.

    For a batch that abreast does not find. Where nothing can be split, as under plain Python, the tensor is returned
    as it is.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"abreast.split takes a tensor, and was given a {type(tensor).__name__}.")
    length, axis = tensor.size(dim), dim % tensor.dim()
    session = tensor.split_layout.session if isinstance(tensor, SplitTensor) else Session.current
    if session is None or length < 2 or not _can_cut(session, tensor):
        return tensor
    if is_split(tensor) and tensor.split_layout.axis == axis:  # type: ignore[attr-defined]
        return tensor
    session.sites.has_met_batch |= length >= session.devices.count
    cut = Cut.even(length, session.devices.count, in_sample=axis > 0)
    with _torch.without_subclass_functions():
        copy: Tensor = (recut_both_ways if is_split(tensor) else cut_copy)(session, tensor, axis, cut)
    if type(tensor) not in (Tensor, SplitTensor, torch.nn.Parameter):
        copy = copy.as_subclass(type(tensor))
        vars(copy).update(vars(tensor))
    return copy


def _can_cut(session: Session, tensor: Tensor) -> bool:
    if session.devices.count == 1 or is_traced() or os.getpid() != session.process or not _torch.is_intercepting():
        return False
    if isinstance(tensor, WrapperTensor) and isinstance(tensor, torch.nn.Parameter):  # it is sharded
        return False
    is_plain = isinstance(tensor, WrapperTensor) or is_ordinary(tensor)
    is_usual = is_plain and (type(tensor) is torch.nn.Parameter or can_be_split(type(tensor)))
    return is_usual and bool(tensor.numel()) and not tensor.is_meta and session.devices.can_cut(tensor)


def whole(tensor: Tensor) -> Tensor:
    """A plain copy of a split tensor, through which gradients flow. A plain tensor is returned as it is.

    For code that reads a tensor's memory itself, such as a C++ extension.
    """
    return whole_copy(tensor, Why("abreast.whole", Reason.ASKED)) if isinstance(tensor, WrapperTensor) else tensor
