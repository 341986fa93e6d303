"""The split tensor: it has the whole shape and strides, and its storage holds only this process's parts."""

import contextlib
import os
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.finalizers import outlive_finalizers
from abreast._base.geometry import Window, blank_like
from abreast._split.layout import Element, Layout, PerDevice, layout_of
from abreast._split.storage import PerDeviceStorage, RowStorage, Storage, SumStorage
from abreast._split.subclasses import blend, unblended
from abreast._split.tally import Why
from abreast._split.wrapper import WrapperTensor

if TYPE_CHECKING:
    from abreast._split.session import Session


class SplitTensor(WrapperTensor):
    __slots__ = ("split_layout", "split_parts", "split_storage")
    split_layout: Layout
    split_storage: Storage
    split_parts: list[Tensor] | None  # this view of each part, once an operator has needed it

    __module__ = "torch"
    # `__torch_dispatch__` is set by the dispatch module, which needs this class.

    def _plain_values(self, why: Why) -> Tensor:
        return values(self, why)

    def _plain_alias(self, why: Why) -> Tensor:
        return exposed(self, why)

    def _assign(self, data: Tensor) -> None:
        if isinstance(data, SplitTensor):
            rebind(self, data)
        else:
            rebind_to_plain(self, data.detach())

    def as_subclass(self, cls: Any) -> Any:
        is_unchanged = type(self) is SplitTensor and unblended(cls) in (Tensor, SplitTensor)
        return self if is_unchanged else super().as_subclass(cls)

    def cpu(self, *args: Any, **kwargs: Any) -> Any:
        is_workspace = isinstance(self.split_storage, PerDeviceStorage)  # which has no whole form
        return (Tensor.cpu if is_workspace else WrapperTensor.cpu)(self, *args, **kwargs)

    def __coerce_same_metadata_as_tangent__(self, *expected: object) -> "SplitTensor":
        """A compiled graph's backward asks this of a gradient that is not plain."""
        return self

    def record_stream(self, s: Any) -> None:
        for part in self.split_storage.parts:
            part.record_stream(s)


SplitTensor._bare_class = SplitTensor


def wrap(
    layout: Layout, storage: Storage, parts: list[Tensor] | None = None, base: Tensor | None = None
) -> SplitTensor:
    tensor: SplitTensor = _torch.make_wrapper(SplitTensor, *layout.arguments)
    if base is None:
        _torch.forbid_data_pointer(tensor)  # an error, in place of a null pointer
        outlive_finalizers(storage)
    else:
        _torch.share_storage(tensor, base)  # C++ asks whether two tensors are aliases
    tensor.split_layout = layout
    tensor.split_storage = storage
    tensor.split_parts = parts
    if layout.is_lazy:
        _torch.set_lazy_bits(tensor, layout.element.conjugate, layout.element.negative)
    return tensor


def kept(session: "Session", held_as: PerDevice, results: Sequence[Tensor], remote: Any) -> Tensor:
    """What each device's kernel keeps for its backward."""
    first = results[0]
    layout = layout_of(session, Window.of(first), Element.of(first), held_as)
    return wrap(layout, PerDeviceStorage(session, list(results), remote))


def is_split(tensor: object) -> bool:
    """Whether one axis of this tensor is divided among the devices."""
    return isinstance(tensor, SplitTensor) and tensor.split_layout.axis is not None


def is_in_sample(tensor: object) -> bool:
    """Whether its storage is cut through examples."""
    return isinstance(tensor, SplitTensor) and tensor.split_layout.in_sample


def can_be_split(kind: Any) -> bool:
    """Whether a split tensor can pass for one of this class."""
    return issubclass(kind, SplitTensor) or kind is Tensor or blend(kind, SplitTensor) is not None


def parts_of(tensor: SplitTensor) -> list[Tensor]:
    """This process's rows of a tensor that `is_split`."""
    storage: RowStorage = tensor.split_storage  # type: ignore[assignment]
    if storage.exposed:
        storage.whole_was_written()
    parts = tensor.split_parts
    if parts is None:
        layout = tensor.split_layout
        parts = tensor.split_parts = list(map(layout.element.view, storage.parts, layout.windows))
    return parts


def values(tensor: Tensor, why: Why) -> Tensor:
    """A plain tensor with the whole values, outside autograd. To write to it, see `Storage.whole_was_written`."""
    if not isinstance(tensor, SplitTensor):
        return tensor
    layout = tensor.split_layout
    if 0 in layout.window.size:
        return blank_like(tensor)
    return layout.element.view(tensor.split_storage.whole(why), layout.window)


def exposed(tensor: SplitTensor, why: Why) -> Tensor:
    """A plain tensor, outside autograd, that shares its memory with this one from now on."""
    layout = tensor.split_layout
    return layout.element.view(tensor.split_storage.expose(why), layout.window).detach()


def gather_within(pickled: object, why: Why) -> None:
    """Gather every tensor that pickling would meet, before a pickler has opened its file."""
    for tensor in tensors_within(pickled):
        if isinstance(tensor, SplitTensor) and tensor.numel():
            tensor.split_storage.whole(why)


def tensors_within(pickled: object) -> list[Tensor]:
    found: list[Tensor] = []

    class Finder(pickle.Pickler):
        def persistent_id(self, obj: object) -> int | None:
            if isinstance(obj, Tensor):
                found.append(obj)
            return 0 if isinstance(obj, Tensor) or torch.is_storage(obj) else None

    with contextlib.suppress(Exception), Path(os.devnull).open("wb") as nowhere:  # the real pickler will raise it again
        Finder(nowhere, pickle.HIGHEST_PROTOCOL).dump(pickled)
    return found


def rebind(tensor: SplitTensor, other: SplitTensor) -> None:
    """Give `tensor` the shape and storage of `other`."""
    _torch.data_property.__set__(tensor, other)
    tensor.split_layout = other.split_layout
    tensor.split_storage = other.split_storage
    tensor.split_parts = other.split_parts


def rebind_to_plain(tensor: SplitTensor, plain: Tensor) -> None:
    """Make `tensor` whole, with the shape and memory of `plain`."""
    session = tensor.split_layout.session
    storage = SumStorage(session, [], plain.dtype)
    storage.total = plain.new_empty(0).set_(plain.untyped_storage())
    rebind(tensor, wrap(layout_of(session, Window.of(plain), Element.of(plain), None), storage))
