"""On one device a layer saves its input itself for backward. Here it saves a split copy, which later writes pass by.

So each copy is compared with its original when a backward begins. A write that autograd would have refused is then
refused, and one through `.data` or NumPy reaches the gradient, as it would have.
"""

import functools
import sys
import weakref
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.order import ORDER
from abreast._base.patching import patched
from abreast._comm import copies
from abreast._comm.capture import Capture
from abreast._torch.functions import writes_to


class _Original(NamedTuple):
    copy: weakref.ref[Any]
    tensor: Tensor
    version: int
    record: copies.Record  # empty where writes go unnoticed


_originals: dict[int, _Original] = {}  # by the id of their copy


def note_original(copy: Any, original: Tensor) -> None:
    """Remember what a copy was cut from, unless hooks save it: they take its values at once, on one device too."""
    if torch.is_grad_enabled() and _torch.plain_storage(original) is not None and not _torch.has_saved_tensor_hooks():
        with ORDER:
            reference = weakref.ref(copy, functools.partial(_originals.pop, id(copy)))
            record = copies.watch([original])[0] if copy.split_layout.session.devices.copies_wholes else {}
            _originals[id(copy)] = _Original(reference, original, writes_to(original), record)


def saved_originals() -> list[Tensor]:
    """The tensors whose copies some graph has saved."""
    return [each.tensor for each in _originals.values()]


def originals_apart() -> AbstractContextManager[None]:
    """For a call that is recorded, whose backward must not update the copies of another graph."""
    return patched(sys.modules[__name__], _originals={})


def forget_originals() -> None:
    _originals.clear()


def update_copies() -> None:
    """Make each copy that a graph still holds what its original is now."""
    if Capture.is_under_way or _torch.is_faking():
        return
    with ORDER, _torch.without_subclass_functions(), _torch.outside_torch_func():
        for reference, original, version, record in list(_originals.values()):
            if (copy := reference()) is None or copy.shape != original.shape or not _can_be_written(copy):
                continue
            if writes_to(original) != version:
                torch.autograd.graph.increment_version(copy)
            elif not _is_unwritten(original, record, copy.split_layout.session.batches):
                copy.data.copy_(original.data)


def _is_unwritten(original: Tensor, record: copies.Record, batches: Any) -> bool:
    if record:
        return copies.record_of(original) is record
    return batches is not None and bool(batches.is_unwritten(original))


def _can_be_written(copy: Any) -> bool:
    """A graph may have outlived its followers, and must not fail the backward of another."""
    followers = copy.split_layout.session.devices.followers
    return followers is None or (followers.are_reachable and followers.stream.is_sound)
