"""What all views of one split tensor share: the parts, and the whole once something has needed it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._frames import user_line
from abreast._geometry import Bands, flat
from abreast._split.streams import follow, stream_of
from abreast._split.tally import Why

if TYPE_CHECKING:
    from abreast._split.session import Session
    from abreast._split.sites import Site

_SUMMED_AS = {
    torch.float16: torch.float32,  # parts can overflow, or round away, where their sum would not
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
    torch.bool: torch.int64,  # NCCL adds neither of these
    torch.int16: torch.int64,
}


def summed_as(dtype: torch.dtype) -> torch.dtype:
    return _SUMMED_AS.get(dtype, dtype)


class Storage(ABC):
    """`parts` has one dense tensor for each device that this process holds."""

    __slots__ = ("parts", "session", "stream")
    session: "Session"
    parts: list[Tensor]
    stream: Any  # on which the whole, or a sum's terms, were made

    @abstractmethod
    def whole(self, why: Why) -> Tensor:
        """All the elements, flat. A collective, unless they are already here."""

    def expose(self, why: Why) -> Tensor:
        """`whole`, for a holder who may read or write it at any later time."""
        return self.whole(why)

    def keep_whole(self, why: Why) -> None:
        """Gather now, for a reader that will not be able to."""
        self.whole(why)

    def whole_was_written(self) -> None:  # noqa: B027
        """Say that the result of `whole` has been changed in place."""


class RowStorage(Storage):
    """Each device holds some rows.

    The bands never change. A gather only adds a whole copy, which lasts until the parts are written. So an operator
    is split in the same way whatever was gathered before it, and a recomputation repeats its forward's dropout masks.
    """

    __slots__ = ("bands", "copy", "exposed", "origin")

    def __init__(self, session: "Session", parts: list[Tensor], bands: Bands, origin: "Site | None") -> None:
        self.session = session
        self.parts = parts
        self.bands = bands
        self.origin = origin
        self.copy: Tensor | None = None
        self.exposed = False  # the copy is the truth, and the parts may be stale

    def whole(self, why: Why) -> Tensor:
        if self.copy is None:
            devices = self.session.devices
            own = [flat(part).view(torch.uint8) for part in self.parts]
            periods = self.bands.periods
            widths = [self.bands.width(device) for device in range(devices.count)]
            pieces = devices.all_gather(own, [periods * width for width in widths])
            joined = torch.cat([piece.view(periods, width) for piece, width in zip(pieces, widths, strict=True)], 1)
            self.copy = joined.view(-1).view(self.parts[0].dtype)
            self.stream = stream_of(joined)
            self.session.tally.gathered(why, joined.numel())
            if self.origin is not None and why.reason.blames_axis:
                self.origin.gathered_bytes += joined.numel()
        follow(self.stream, self.copy)
        return self.copy

    def expose(self, why: Why) -> Tensor:
        whole = self.whole(why)
        self.exposed = True
        return whole

    def whole_was_written(self) -> None:
        assert self.copy is not None
        periods = self.copy.view(torch.uint8).view(-1, self.bands.period)
        for device, part in zip(self.session.devices.held, self.parts, strict=True):
            band = periods[:, self.bands.bounds[device] : self.bands.bounds[device + 1]]
            if band.numel():
                flat(part).view(torch.uint8).view(band.shape).copy_(band)


class SumStorage(Storage):
    """A pending sum: each device holds a full-size term. Once added up, it is simply whole."""

    __slots__ = ("dtype", "reduction", "total")

    def __init__(self, session: "Session", parts: list[Tensor], dtype: torch.dtype) -> None:
        self.session = session
        self.parts = parts  # of `dtype`, or of the wider type that it is summed as
        self.stream = stream_of(parts[0]) if parts else None
        self.dtype = dtype
        self.reduction: Reduction | None = None
        self.total: Tensor | None = None

    @property
    def is_open(self) -> bool:
        """Whether the terms can still be read and changed."""
        return self.total is None and self.reduction is None

    def widen(self) -> None:
        if self.dtype in _SUMMED_AS:
            self.parts = [part.to(summed_as(self.dtype)) for part in self.parts]

    def whole(self, why: Why) -> Tensor:
        if self.total is None:
            with _torch.beneath_autograd():  # terms made in inference mode are added in place outside it too
                (self.reduction or Reduction([self])).finish()
        assert self.total is not None
        follow(self.stream, self.total)
        return self.total


class Reduction:
    """One all-reduce, under way, of open sums that share a device and the type that they are summed as."""

    def __init__(self, sums: Sequence[SumStorage]) -> None:
        self._sums = sums
        wide = summed_as(sums[0].dtype)
        for storage in sums:
            follow(storage.stream, storage.parts[0])
        flats = [list(map(flat, terms)) for terms in zip(*(storage.parts for storage in sums), strict=True)]
        buffers = [_joined(terms, wide) for terms in flats]
        self._terms, self._buffer = flats[0], buffers[0]
        self._wait = sums[0].session.devices.all_reduce(buffers)
        for storage in sums:
            storage.reduction = self

    def finish(self) -> None:
        self._wait()
        if len(self._sums) == 1:
            totals = [self._buffer.to(self._sums[0].dtype)]
        else:
            # Each total gets memory of its own: a gradient that shared the buffer would keep it, and save it, whole.
            totals = [_as(term, storage.dtype) for term, storage in zip(self._terms, self._sums, strict=True)]
            _torch.copy_each(totals, self._buffer.split([total.numel() for total in totals]))
        for storage, total in zip(self._sums, totals, strict=True):
            storage.total, storage.reduction, storage.parts = total, None, []
            storage.stream = stream_of(total)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)  # even a needless `to` costs microseconds


def _joined(terms: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return _as(terms[0], dtype) if len(terms) == 1 else torch.cat([_as(term, dtype) for term in terms])


class PerDeviceStorage(Storage):
    """What a kernel keeps for its own backward, such as dropout seeds or a workspace. It has no whole form."""

    __slots__ = ()

    def __init__(self, session: "Session", parts: list[Tensor]) -> None:
        self.session = session
        self.parts = parts

    def whole(self, why: Why) -> Tensor:
        raise RuntimeError(
            f"{user_line()}: {why.operator} was given a fused kernel's seeds or workspace, which differ on each "
            "device and cannot be gathered. Saved-tensor hooks do this: apply them only to floating-point tensors."
        )
