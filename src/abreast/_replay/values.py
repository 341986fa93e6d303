"""How a call's tensors become the flat memory that programs work on, and how results become tensors again."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from abreast import _torch
from abreast._base.geometry import Window, conformed, reach_of
from abreast._comm.instructions import Remote
from abreast._comm.parcels import is_lazy, travels_as_it_lies
from abreast._replay.program import Unrecordable
from abreast._replay.recorder import memory_of
from abreast._split.axis_choice import Site
from abreast._split.cut_copy import copy_as
from abreast._split.layout import Layout
from abreast._split.session import Session
from abreast._split.storage import RowStorage, SumStorage
from abreast._split.tally import Reason, Why
from abreast._split.tensor import SplitTensor, values, wrap

_WHY = Why("a replayed call", Reason.MIXES_ROWS)
_ALIGNMENT = 32  # bytes. Dropout's kernel on a card draws otherwise for a tensor that starts elsewhere.


class Memories(NamedTuple):
    """Of some tensors: those in this process, and what stands for the followers' parts of the split ones."""

    own: list[Tensor]
    remotes: list[Remote]


def in_rows_or_plain(tensor: Tensor) -> Tensor:
    """A pending sum is added up. The result is outside autograd, unless it is the tensor itself."""
    if isinstance(tensor, SplitTensor) and (isinstance(tensor.split_storage, SumStorage) or not tensor.numel()):
        return values(tensor, _WHY)
    return tensor


def description_of(value: Any) -> Hashable:
    """All that a recording assumes of a passing input, beyond what Dynamo guards."""
    if not isinstance(value, Tensor):
        return value  # type: ignore[no-any-return]
    if isinstance(value, SplitTensor):
        return value.split_layout
    return value.shape, value.stride(), value.device, is_misaligned(value)


def is_misaligned(tensor: Tensor) -> bool:
    return (
        bool(tensor.storage_offset() * tensor.itemsize % _ALIGNMENT) and tensor.is_cuda and tensor.is_floating_point()
    )


def memories_of(tensors: Sequence[Tensor]) -> Memories:
    """Of tensors that are in rows, or plain."""
    own, remotes = [], []
    for tensor in tensors:
        if not isinstance(tensor, SplitTensor):
            own.append(memory_of(tensor))
            continue
        storage: Any = tensor.split_storage
        if storage.exposed:
            storage.whole_was_written()
        own += map(memory_of, storage.parts)
        remotes.append(storage.remote)
    return Memories(own, remotes)


class Form(NamedTuple):
    """How a tensor lies in its memories."""

    window: Window
    layout: Layout | None  # None for a plain tensor
    origin: Site | None = None

    @classmethod
    def of(cls, tensor: Tensor, session: Session) -> "Form":
        """Raises Unrecordable unless the tensor is plain, or in this session's rows."""
        if type(tensor) is SplitTensor:
            layout, storage = tensor.split_layout, tensor.split_storage
            if isinstance(storage, RowStorage) and layout.session is session and not layout.is_lazy:
                return cls(layout.window, layout, storage.origin)
        elif type(tensor) in (Tensor, nn.Parameter) and _torch.plain_storage(tensor) is not None:
            window = Window(tuple(tensor.shape), tensor.stride())
            if not (is_lazy(tensor) or tensor.is_quantized) and (
                not reach_of(window) or travels_as_it_lies(tensor, window)
            ):
                return cls(window, None)
        raise Unrecordable("it takes or returns a tensor of an unusual kind")

    def build(self, own: Iterator[Tensor], remotes: Iterator[Remote]) -> Tensor:
        """Make the tensor from its memories, which come next in these."""
        if (layout := self.layout) is None:
            return next(own).as_strided(self.window.size, self.window.stride)
        parts, bands = [next(own) for _ in layout.session.devices.held], layout.held_as
        return wrap(layout, RowStorage(layout.session, parts, next(remotes, None), bands, self.origin))  # type: ignore[arg-type]

    def conform(self, tensor: Tensor) -> Tensor:
        """The same values in this form, which is dense."""
        if self.layout is None:
            return conformed(values(tensor, _WHY).resolve_conj().resolve_neg(), self.window)
        now = getattr(tensor, "split_layout", None)
        fits = now is not None and not now.is_lazy and (now.window, now.held_as) == (self.window, self.layout.held_as)
        return tensor if fits else copy_as(self.layout, tensor, self.origin)
