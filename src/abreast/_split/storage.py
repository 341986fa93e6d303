"""What all views of one split tensor share: the parts, and the whole once something has needed it."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.dtypes import summed_as
from abreast._base.frames import user_line
from abreast._base.geometry import Bands, flat
from abreast._base.order import ORDER
from abreast._split.cuda_streams import follow, stream_of
from abreast._split.tally import Why

if TYPE_CHECKING:
    from abreast._comm.instructions import Remote
    from abreast._split.axis_choice import Site
    from abreast._split.session import Session

_LEAST_NARROW = 1 << 16  # elements, from which half the bytes are worth a second collective


class Storage(ABC):
    """`parts` has one dense tensor for each device that this process holds, and `remote` stands for the others'."""

    __slots__ = ("__weakref__", "parts", "remote", "session", "stream")
    session: "Session"
    parts: list[Tensor]
    remote: "Remote | None"
    stream: Any  # on which the whole, or a sum's terms, were made

    @abstractmethod
    def whole(self, why: Why) -> Tensor:
        """All the elements, flat. A collective, unless they are already here."""

    def expose(self, why: Why) -> Tensor:
        """`whole`, for a holder who may read or write it at any later time."""
        return self.whole(why)

    def whole_was_written(self) -> None:  # noqa: B027
        """Say that the result of `whole` has been changed in place."""


class RowStorage(Storage):
    """Each device holds some rows.

    The bands never change. A gather only adds a whole copy, which lasts until the parts are written. So an operator
    is split in the same way whatever was gathered before it, and a recomputation saves what its forward did.
    """

    __slots__ = ("bands", "copy", "exposed", "origin")

    def __init__(
        self, session: "Session", parts: list[Tensor], remote: "Remote | None", bands: Bands, origin: "Site | None"
    ) -> None:
        self.session = session
        self.parts = parts
        self.remote = remote
        if remote is not None:
            session.note_remote(self)
        self.bands = bands
        self.origin = origin
        self.copy: Tensor | None = None
        self.exposed = False  # the copy is the truth, and the parts may be stale

    def whole(self, why: Why) -> Tensor:
        with ORDER:
            if (copy := self.copy) is None:
                copy = self.gather()
                self.session.tally.gathered(why, copy.nbytes)
                if self.origin is not None and why.reason.blames_axis:
                    self.origin.gathered_bytes += copy.nbytes
        follow(self.stream, copy)
        return copy

    def gather(self) -> Tensor:
        devices = self.session.devices
        own = [flat(part).view(torch.uint8) for part in self.parts]
        periods = self.bands.periods
        widths = [self.bands.width(device) for device in range(devices.count)]
        pieces = devices.all_gather(own, [periods * width for width in widths], self.remote)
        if isinstance(pieces, Tensor) and periods == 1:
            joined = pieces
        else:
            joined = torch.cat([piece.view(periods, width) for piece, width in zip(pieces, widths, strict=True)], 1)
        self.stream = stream_of(joined)
        self.copy = joined.view(-1).view(self.parts[0].dtype)
        return self.copy

    def expose(self, why: Why) -> Tensor:
        whole = self.whole(why)
        self.exposed = True
        return whole

    def whole_was_written(self) -> None:
        assert self.copy is not None
        periods = self.copy.view(torch.uint8).view(-1, self.bands.period)
        bands = [periods[:, start:stop] for start, stop in pairwise(self.bands.bounds)]
        devices = self.session.devices
        if devices.followers is not None and devices.are_reachable:
            devices.followers.run(_overwrite, [self.remote, devices.followers.deal(bands[1:])], 0, [self.remote])
        for device, part in zip(devices.held, self.parts, strict=True):
            _overwrite(device, part, bands[device])


class SumStorage(Storage):
    """A pending sum: each device holds a full-size term. Once added up, it is simply whole."""

    __slots__ = ("dtype", "reduction", "total")

    def __init__(
        self, session: "Session", parts: list[Tensor], dtype: torch.dtype, remote: "Remote | None" = None
    ) -> None:
        self.session = session
        self.remote = remote
        if remote is not None:
            session.note_remote(self)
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
        if (wide := summed_as(self.dtype)) is not self.parts[0].dtype:
            remote = self.session.devices.make(_widened, self.remote, wide)
            self.parts, self.remote = [part.to(wide) for part in self.parts], remote

    def whole(self, why: Why) -> Tensor:
        if self.total is None:
            with ORDER, _torch.beneath_autograd():  # terms made in inference mode are added in place outside it too
                if self.total is None:
                    (self.reduction or Reduction([self])).finish()
        assert self.total is not None
        follow(self.stream, self.total)
        return self.total


class Buckets(Protocol):
    def taken_apart(
        self,
        total: Tensor,
        remote: "Remote",
        lengths: Sequence[int],
        stream: object,
        anew: Callable[[], Sequence[Tensor]],
    ) -> Sequence[Tensor]:
        """Return a tensor for each length of a sum that every device has. `anew` would make them in new memory."""


class Reduction:
    """One all-reduce, under way, of open sums that share a device, a type, and the type of their terms."""

    def __init__(
        self, sums: Sequence[SumStorage], *, of_gradients: bool = False, buckets: Buckets | None = None
    ) -> None:
        self._buckets = buckets
        self._sums = list(map(weakref.ref, sums))  # gradients that the script drops after an error must be freed
        first = sums[0].parts[0]
        self._devices, self._dtype, self._home = sums[0].session.devices, sums[0].dtype, first.device
        current = stream_of(first)
        for storage in sums:
            if storage.stream is not current:
                follow(storage.stream, storage.parts[0])
        of_each_device = list(zip(*[storage.parts for storage in sums], strict=True))
        self._lengths = list(map(Tensor.numel, of_each_device[0]))
        stays_narrow = self._devices.followers and first.is_floating_point() and sum(self._lengths) >= _LEAST_NARROW
        sent_as = first.dtype if stays_narrow else summed_as(first.dtype)
        remote = self._devices.make(_buffer, [storage.remote for storage in sums], sent_as)
        buffers = [_buffer(0, terms, sent_as)[0] for terms in of_each_device]
        self._total = self._devices.all_reduce(buffers, remote, of_gradients=of_gradients)
        for storage in sums:
            storage.reduction, storage.remote, storage.parts = self, None, []  # the buffer has their terms
        self._devices.start(self._total)

    def finish(self) -> None:
        summed = self._total()

        def anew() -> Sequence[Tensor]:
            return self._devices.apart(self._total, summed, self._home, _totals, self._lengths, self._dtype)

        # A total that is alone needs no copy, and one that NCCL has padded needs more than that.
        form = len(summed), summed.dtype, summed.device
        fits = len(self._lengths) > 1 and form == (sum(self._lengths), self._dtype, self._home)
        if self._buckets is not None and fits and (remote := self._devices.remote_of(self._total)) is not None:
            totals = self._buckets.taken_apart(summed, remote, self._lengths, stream_of(summed), anew)
        else:
            totals = anew()
        stream = stream_of(totals[0])
        for reference, total in zip(self._sums, totals, strict=True):
            if (storage := reference()) is not None:
                storage.stream, storage.total, storage.reduction = stream, total, None


def _totals(device: int, buffer: Tensor, lengths: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
    if lengths == [buffer.numel()]:
        return [_as(buffer, dtype)]
    # Each total gets memory of its own: a gradient that shared the buffer would keep it, and save it, whole.
    totals = [buffer.new_empty(length, dtype=dtype) for length in lengths]
    _torch.copy_each(totals, buffer[: sum(lengths)].split(lengths))
    return totals


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)  # even a needless `to` costs microseconds


def _buffer(device: int, terms: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The terms one after the other, each in the order of its memory. A single one is not copied."""
    if len(terms) == 1:
        return [_as(flat(terms[0]), dtype)]
    return [_as(_torch.joined_flat([term if term.is_contiguous() else flat(term) for term in terms]), dtype)]


def _widened(device: int, term: Tensor, dtype: torch.dtype) -> list[Tensor]:
    return [term.to(dtype)]


def _overwrite(device: int, part: Tensor, band: Tensor) -> list[Tensor]:
    if band.numel():
        flat(part).view(torch.uint8).view(band.shape).copy_(band)
    return []


class PerDeviceStorage(Storage):
    """What a kernel keeps for its own backward, such as dropout's seeds or a workspace."""

    __slots__ = ()

    def __init__(self, session: "Session", parts: list[Tensor], remote: "Remote | None") -> None:
        self.session = session
        self.remote = remote
        self.parts = parts

    def whole(self, why: Why) -> Tensor:
        """Only seeds have a whole form: the first device's rows come first, so its seeds are those of one device."""
        if (first := self.parts[0]).dtype in (torch.int64, torch.uint64):
            return flat(first)
        raise RuntimeError(
            f"{user_line()}: {why.operator} was given a fused kernel's workspace, which differs on each device and "
            "cannot be gathered. Saved-tensor hooks do this: have them leave this layer out."
        )
