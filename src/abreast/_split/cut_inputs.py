"""On one device a layer saves its input itself for backward. Here it saves a split copy, which later writes pass by.

So each copy is compared with its original when a backward begins. A write that autograd would have refused is then
refused, and one through `.data` or NumPy reaches the gradient, as it would have.
"""

import functools
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.order import ORDER
from abreast._comm import copies
from abreast._torch.functions import writes_to


class _Original(NamedTuple):
    copy: weakref.ref[Tensor]
    tensor: Tensor
    version: int
    record: copies.Record  # empty where writes go unnoticed


class CutInputs:
    def __init__(self, *, notices_writes: bool) -> None:
        self._notices_writes = notices_writes
        self._originals: dict[int, _Original] = {}  # by the id of their copy

    def add(self, copy: Tensor, original: Tensor) -> None:
        """Saved-tensor hooks take what they are given at once, on one device too."""
        if (
            torch.is_grad_enabled()
            and _torch.plain_storage(original) is not None
            and not _torch.has_saved_tensor_hooks()
        ):
            with ORDER:
                reference = weakref.ref(copy, functools.partial(self._originals.pop, id(copy)))
                record = copies.watch([original])[0] if self._notices_writes else {}
                self._originals[id(copy)] = _Original(reference, original, writes_to(original), record)

    def catch_up(self) -> None:
        """Make each copy that a graph still holds what its original is now."""
        with ORDER, _torch.without_subclass_functions():
            for reference, original, version, record in list(self._originals.values()):
                if (copy := reference()) is None or copy.shape != original.shape:
                    continue
                if writes_to(original) != version:
                    torch.autograd.graph.increment_version(copy)
                elif not record or copies.record_of(original) is not record:
                    copy.data.copy_(original.data)
