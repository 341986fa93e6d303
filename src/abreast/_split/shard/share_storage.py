"""The memory of a sharded tensor: one stretch of its elements on each device, in the order of their addresses."""

import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from abreast._base.order import ORDER
from abreast._comm.copies import script_may_point_at
from abreast._comm.followers import Followers
from abreast._comm.groups import share_length
from abreast._comm.instructions import Remote
from abreast._split.cuda_streams import follow
from abreast._split.shard.gathers import Bucket, Gathers, Wanted
from abreast._split.shard.no_followers import NoFollowers
from abreast._split.shard.paging.host_link import mapped_copy
from abreast._split.shard.paging.paged_tensor import PagedTensor, bring_up_to_date, paged, paging
from abreast._split.shard.paging.pager import Pager
from abreast._split.storage import Storage
from abreast._split.tally import Why
from abreast._torch.holders import is_only_holder

if TYPE_CHECKING:
    from abreast._split.session import Session

_MOST_SUCCESSORS = 8


class ShareStorage(Storage):
    """It is in one of two states.

    *Cut*: `parts` holds the lead's share, and `remote` stands for the others. A gather adds to `copies`, and
    the next soon pushes that out. A gradient's shares may still be `arriving`.
    *Uncut*: `memory` holds every element, because something else may read or write them there.
    """

    def __init__(self, shards: "Shards", length: int, dtype: torch.dtype) -> None:
        self.shards = shards
        self.session = shards.session
        self.length = length
        self.dtype = dtype
        self.parts = []
        self.remote = None
        self.stream = None
        self.memory: Tensor | None = None
        self.copies: dict[torch.dtype, Tensor | Bucket] = {}
        self.successors: dict[Hashable, Wanted] = {}  # which was gathered next, by what was before
        self.arriving: Callable[[], tuple[Tensor, Remote]] | None = None
        self.writes = 0
        self.cast_of: tuple[weakref.ref[ShareStorage], int] | None = None  # with its writes at the time
        self.saved: Tensor | None = None  # every element, in the host's memory, while `torch.save` runs
        self.uses = 0  # by operators, while uncut
        self.is_exposed = False  # somebody may hold a bare pointer to `memory`
        self.is_mapped = False  # and that lies in the host's memory, though it has an address on the card
        self.readers: dict[Hashable, Callable[[], None]] = {}  # to be called before it is next written

    def hold(self, share: Tensor, remote: Remote | None) -> None:
        """Take these as the lead's share and the followers', and page them where that is wanted."""
        if (pager := self.shards.pager) is not None and not isinstance(share, PagedTensor):
            share, remote = paged(pager, share), self.shards.followers.make(_paged, self.shards.their_pagers, remote)
        self.parts, self.remote = [share], remote

    def settle(self) -> None:
        if self.arriving is not None:
            self.hold(*self.arriving())
            self.arriving = None

    def share(self) -> Tensor:
        self.settle()
        return self.parts[0] if self.memory is None else self.shards.own_share(self.memory)

    def followers_shares(self) -> Remote | None:
        self.settle()
        return self.remote if self.memory is None else self.shards.deal(self.memory)

    def outdate(self) -> None:
        """Its shares are being written."""
        self.before_write()
        self.writes, self.cast_of = self.writes + 1, None
        self.copies.clear()

    def before_write(self, *, of_copy: bool = False) -> None:
        """Let whatever has put off reading it do so. With one device, a gathered copy may be the share itself."""
        while self.readers:
            self.readers.popitem()[1]()
        if of_copy and self.parts:
            bring_up_to_date(self.parts[0], for_writing=True)

    def followed_by(self, before: Wanted | None, dtype: torch.dtype, wanted: Wanted) -> None:
        if len(self.successors) >= _MOST_SUCCESSORS and (before, dtype) not in self.successors:
            del self.successors[next(iter(self.successors))]
        self.successors[before, dtype] = wanted

    def source(self) -> "ShareStorage":
        """What is gathered for it."""
        original = self.cast_of and self.cast_of[0]()
        is_current = original and self.cast_of and original.writes == self.cast_of[1] and original.memory is None
        return original if original and is_current else self

    def whole(self, why: Why) -> Tensor:
        with ORDER:
            if self.memory is not None:
                return self.memory
            whole = self.shards.gathers.whole(source := self.source(), self.dtype)
            follow(source.stream, whole)
            return whole

    def to_read(self, why: Why) -> Tensor:
        """`whole`, for a kernel that only reads it, and may read each element many times."""
        return self.whole(why).clone() if self.is_mapped else self.whole(why)

    def whole_was_written(self) -> None:
        if self.memory is None:
            whole = self.source().copies[self.dtype]
            assert isinstance(whole, Tensor)
            self.take_share_of(whole)

    def take_share_of(self, whole: Tensor) -> None:
        self.source().copies.pop(self.dtype, None)
        self.outdate()
        self.share().copy_(self.shards.own_share(whole))
        self.remote = self.shards.deal(whole)
        if isinstance(self.share(), PagedTensor):
            self.remote = self.shards.followers.make(_paged, self.shards.their_pagers, self.remote)
        self.shards.gathers.keep(self, whole)

    def expose(self, why: Why) -> Tensor:
        with ORDER:
            if self.memory is None:
                self.before_write(of_copy=True)
                whole = self.whole(why)
                self.source().copies.pop(self.dtype, None)
                self.outdate()
                # Libraries tell tied weights by their addresses, and so ask for those of a whole model at once.
                self.is_mapped = isinstance(self.parts[0], PagedTensor)
                whole = paging(mapped_copy)(whole) if self.is_mapped else whole
                self.memory, self.parts, self.remote = _alone(whole, self.length), [], None
            if not self.is_exposed:
                self.is_exposed = True
                self.shards.uncut.append(weakref.ref(self))
            return self.memory

    def adopt(self, first: Tensor) -> None:
        """Begin uncut, in the memory that starts where this plain tensor does."""
        self.memory = _alone(first, self.length)

    def before_use(self) -> None:
        """Try to cut: at once, and then ever more rarely."""
        self.settle()
        if self.memory is None or self.is_exposed or not self.shards.followers.are_reachable:
            return
        self.uses += 1
        if self.uses.bit_count() == 1:
            still_held = self.shards.cut_free([weakref.ref(self)])
            self.shards.uncut += still_held if self.uses == 1 else []

    def is_free(self, *, even_exposed: bool) -> bool:
        """Whether it may be cut. A library that saves or compares weights has done with their addresses by then."""
        if self.memory is None:
            return True
        is_alone = is_only_holder(self.memory) and not script_may_point_at(self.memory)
        return is_alone and (even_exposed or not self.is_exposed)

    def cut(self) -> None:
        if self.memory is not None:
            with torch.inference_mode(False):
                self.hold(self.share().clone(), self.followers_shares())
        self.memory, self.is_exposed, self.is_mapped = None, False, False


def _paged(device: int, pager: Pager, share: Tensor) -> list[Tensor]:
    return [paged(pager, share)]


def _alone(first: Tensor, length: int) -> Tensor:
    """A flat tensor that is no view, and so keeps no other tensor alive."""
    return first.new_empty(0).set_(first.untyped_storage(), int(first.storage_offset()), (length,), (1,))


class Shards:
    """What the sharded tensors of one job have in common."""

    def __init__(self, session: "Session", followers: Followers | NoFollowers) -> None:
        self.session = session
        self.followers = followers
        self.uncut: list[weakref.ref[ShareStorage]] = []  # to be tried again at each step
        self.gathers = Gathers(followers)
        self.pager: Pager | None = None  # set once shares may wait in the host's memory
        self.their_pagers: Remote | None = None

    @property
    def can_be_read_later(self) -> bool:
        """Whether a gather is no collective, so that `--fit` may put it off."""
        return self.session.devices.count == 1

    def own_share(self, whole: Tensor) -> Tensor:
        return whole[: share_length(len(whole), self.followers.count)]

    def deal(self, whole: Tensor) -> Remote:
        """Give each follower its share of a flat tensor."""
        count = self.followers.count
        length = share_length(len(whole), count)
        return self.followers.deal([whole[device * length : (device + 1) * length] for device in range(1, count)])

    def holding(self, share: Tensor, remote: Remote, length: int) -> ShareStorage:
        storage = ShareStorage(self, length, share.dtype)
        storage.hold(share, remote)
        return storage

    def cut_free(
        self, references: list[weakref.ref[ShareStorage]], *, even_exposed: bool = False
    ) -> list[weakref.ref[ShareStorage]]:
        """Cut those whose memory nothing else holds. Returns the others."""
        held = []
        for reference in references:
            if (storage := reference()) is not None and storage.is_free(even_exposed=even_exposed):
                storage.cut()
            elif storage is not None:
                held.append(reference)
        return held
