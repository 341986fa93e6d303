"""A layer needs its weight whole, and should not have to wait for that.

So weights are gathered in buckets, ahead of their use, in the order in which they were last asked for.
"""

import math
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from abreast import _torch
from abreast._comm.followers import Followers
from abreast._comm.groups import padded, share_length
from abreast._split import gradients
from abreast._split.cuda_streams import follow, stream_of
from abreast._split.shard.no_followers import NoFollowers
from abreast._split.shard.paging.paged_tensor import on_card, prefetch

if TYPE_CHECKING:
    from abreast._split.shard.share_storage import ShareStorage

COPIES_BYTES = 4 << 20  # of gathered copies that are kept besides the newest, for weights that a loop comes back to
_ALIGNMENT = 16  # of a share in a bucket, in bytes
_MOST_PAGES_AHEAD = 32


def is_fitted(followers: Followers | NoFollowers) -> bool:
    """Whether `--fit` is counting what the devices hold."""
    return isinstance(followers, NoFollowers) or followers.manner is not tuple


class Wanted(NamedTuple):
    """A storage in some type. Autocast's casts are made anew in each step, and so are known by their weight."""

    storage: "weakref.ref[ShareStorage]"
    dtype: torch.dtype
    nbytes: int


_Form = tuple[int, torch.dtype, int]  # of a member: its length, its type, and the elements kept for each device's share


class Bucket:
    """One collective, under way."""

    def __init__(self, followers: Followers, members: Sequence[tuple["ShareStorage", torch.dtype]]) -> None:
        self._followers, self._members = followers, [(weakref.ref(storage), dtype) for storage, dtype in members]
        self._forms = [_form(storage.length, dtype, followers.count) for storage, dtype in members]
        (own,) = _packed(0, [storage.share() for storage, _ in members], self._forms)
        remote = followers.make(_packed, [storage.remote for storage, _ in members], self._forms)
        self._home, self._stream = own.device, stream_of(own)
        self._joining = followers.join_shares(own, remote, len(own))

    def arrive(self) -> None:
        """Each member that has not been written meanwhile gets its copy."""
        followers, joined = self._followers, self._joining()
        follow(self._stream, joined)
        wholes = followers.apart(self._joining, joined, self._home, _unpacked, self._forms, followers.count)
        for (reference, dtype), whole in zip(self._members, wholes, strict=True):
            if (storage := reference()) is not None and storage.copies.get(dtype) is self:
                storage.copies[dtype], storage.stream = whole, stream_of(whole)


def _form(length: int, dtype: torch.dtype, devices: int) -> _Form:
    step = _ALIGNMENT // dtype.itemsize
    return length, dtype, share_length(share_length(length, devices), step) * step


def _packed(device: int, shares: Sequence[Tensor], forms: Sequence[_Form]) -> list[Tensor]:
    """A copy, so that the shares can be written while it travels."""
    pairs = zip(shares, forms, strict=True)
    return [torch.cat([padded(on_card(share).to(dtype), room).view(torch.uint8) for share, (_, dtype, room) in pairs])]


def _unpacked(device: int, joined: Tensor, forms: Sequence[_Form], devices: int) -> list[Tensor]:
    wholes = []
    columns = joined.view(devices, -1).split([room * dtype.itemsize for _, dtype, room in forms], 1)
    for column, (length, dtype, _) in zip(columns, forms, strict=True):
        whole = column.view(dtype)[:, : share_length(length, devices)].reshape(-1)
        wholes.append(whole if whole.untyped_storage().nbytes() == length * dtype.itemsize else whole[:length].clone())
    return wholes


def _prefetch(device: int, shares: Sequence[Tensor]) -> list[Tensor]:
    prefetch(shares)
    return []


class Gathers:
    def __init__(self, followers: Followers | NoFollowers) -> None:
        self.are_paged = False  # the shares, so that the host's link is what a layer would wait for
        self.most_copies_bytes = math.inf
        self.keeps_copies = False  # until they are written, where there is room for all
        self.wanted_bytes = 0  # by all the gathers of this step
        self.only: set[ShareStorage] | None = None  # if set, no others are gathered ahead
        self._followers = followers
        self._used: deque[Wanted] = deque()
        self._ahead: dict[Wanted, None] = {}  # and not yet asked for
        self._latest: tuple[Wanted | None, Wanted | None] = None, None

    def whole(self, storage: "ShareStorage", dtype: torch.dtype) -> Tensor:
        wanted = Wanted(weakref.ref(storage), dtype, storage.length * dtype.itemsize)
        is_next = self._note(wanted)
        # In a forked child, what would work only while a copy happens to last must never work.
        is_missing = dtype not in storage.copies or not self._followers.are_reachable
        if is_missing or wanted in self._ahead:
            self._ahead.pop(wanted, None)
            self.make_room(wanted.nbytes)
            self._used.append(wanted)
            self.wanted_bytes += wanted.nbytes
        if is_missing:
            self._forget(self._ahead)  # the order has changed
            self._start([wanted])
        if is_next and self.are_paged:
            self._fetch_ahead()
        elif is_next and not is_fitted(self._followers):  # `--fit` has counted on there being one copy
            self._look_ahead()
        if isinstance(found := storage.copies[dtype], Bucket):
            found.arrive()
        whole = storage.copies[dtype]
        assert isinstance(whole, Tensor)
        return whole

    def keep(self, storage: "ShareStorage", whole: Tensor) -> None:
        storage.copies[storage.dtype], storage.stream = whole, stream_of(whole)
        self.make_room(whole.nbytes, but=storage)
        self._used.append(Wanted(weakref.ref(storage), storage.dtype, whole.nbytes))

    def make_room(self, nbytes: int = COPIES_BYTES, but: "ShareStorage | None" = None) -> None:
        kept = 0 if self.keeps_copies else sum(each.nbytes for each in self._used)
        while kept and kept + nbytes > min(COPIES_BYTES, self.most_copies_bytes):
            oldest = self._used.popleft()
            kept -= oldest.nbytes
            if (storage := oldest.storage()) is not None and storage is not but:
                storage.copies.pop(oldest.dtype, None)

    def start_over(self) -> None:
        """Before the weights are written, or after they have all been read."""
        self._forget(self._used)
        self._forget(self._ahead)
        self._latest, self.wanted_bytes = (None, None), 0

    def _note(self, wanted: Wanted) -> bool:
        """A tied weight is followed by different ones, so the last two say what comes next."""
        before, latest = self._latest
        if wanted == latest:
            return False
        if latest is not None and (storage := latest.storage()) is not None:
            storage.followed_by(before, latest.dtype, wanted)
        self._latest = latest, wanted
        return True

    def _expected(self) -> Iterator[tuple[Wanted, "ShareStorage"]]:
        before, latest = self._latest
        seen: set[tuple[Wanted | None, Wanted]] = set()
        while latest is not None and (before, latest) not in seen and (storage := latest.storage()) is not None:
            if seen and self.only is not None and storage not in self.only:
                return
            if seen and storage.memory is None:
                yield latest, storage
            seen.add((before, latest))
            before, latest = latest, storage.successors.get((before, latest.dtype))

    def _fetch_ahead(self) -> None:
        storages = [storage for _, storage in islice(self._expected(), _MOST_PAGES_AHEAD) if storage.arriving is None]
        shares = [storage.share() for storage in storages]
        self._followers.run(_prefetch, [[storage.remote for storage in storages]], then=lambda: prefetch(shares))

    def _look_ahead(self) -> None:
        bucket: dict[Wanted, None] = {}
        reach = 0
        for wanted, storage in self._expected():
            if wanted.dtype not in storage.copies:
                bucket[wanted] = None
            reach += wanted.nbytes
            if sum(each.nbytes for each in bucket) >= gradients.BUCKET_BYTES:
                self._start(list(bucket), is_ahead=True)
                bucket = {}
            if not bucket and reach >= 2 * gradients.BUCKET_BYTES:
                return
        if bucket:
            self._start(list(bucket), is_ahead=True)

    def _start(self, wanted: Sequence[Wanted], *, is_ahead: bool = False) -> None:
        alive = [(storage, each.dtype) for each in wanted if (storage := each.storage()) is not None]
        if isinstance(self._followers, NoFollowers):
            for storage, dtype in alive:
                with _torch.beneath_autograd():
                    storage.copies[dtype] = whole = on_card(storage.share()).to(dtype)
                storage.stream = stream_of(whole)
            return
        for device in dict.fromkeys(storage.share().device for storage, _ in alive):
            members = [(storage, dtype) for storage, dtype in alive if storage.share().device == device]
            with _torch.beneath_autograd():
                bucket = Bucket(self._followers, members)
            for storage, dtype in members:
                storage.copies[dtype] = bucket
        self._ahead.update(dict.fromkeys(wanted if is_ahead else ()))

    @staticmethod
    def _forget(copies: deque[Wanted] | dict[Wanted, None]) -> None:
        for wanted in copies:
            if (storage := wanted.storage()) is not None:
                storage.copies.pop(wanted.dtype, None)
        copies.clear()
