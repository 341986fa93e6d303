"""Which pages stay on a card.

A step goes through its weights in a cycle, so a cache that dropped the oldest would keep none until its next use. Here
a page that has got a place keeps it, and all others pass through.
"""

import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from abreast._base.live_bytes import LiveBytes
from abreast._split.cuda_streams import follow, stream_of
from abreast._split.shard.paging.host_link import HostCopy, HostLink, Transfer

if TYPE_CHECKING:
    from abreast._split.shard.paging.queues import Queue

_MISSES_TO_DISPLACE = 5  # in which a kept page was not used. A step uses a weight up to four times, and its state once.
_SHARE_AHEAD, _MOST_BYTES_AHEAD = 1 / 32, 1 << 30  # of the limit, for pages that are fetched ahead
_SHARE_OF_SLICE, _MOST_BYTES_OF_SLICE = 1 / 128, 64 << 20
SLICES_AT_ONCE = 16  # of Adam's: four tensors arrive, four and a temporary are worked on, and three leave


class Page:
    """A flat tensor's elements, which are in `memory` or in `host`, or nowhere until they are first written."""

    def __init__(self, pager: "Pager", length: int, dtype: torch.dtype) -> None:
        self.pager, self.length, self.dtype = pager, length, dtype
        self.nbytes = length * dtype.itemsize
        self.memory: Tensor | None = None
        self.stream: Any = None  # on which that was last written
        self.host: HostCopy | None = None
        self.queue: Queue | None = None  # of the operators that have yet to read or write it
        self.is_stale = False  # one of those writes it
        self.fill: Callable[[], None] | None = None  # if set, this must be called before its elements are there
        self.holder: Callable[[], object] = lambda: None  # a weak reference to its tensor
        self.used_at = 0
        self.missed_at: deque[int] = deque(maxlen=_MISSES_TO_DISPLACE)

    def blank(self, length: int | None = None) -> Tensor:
        return torch.empty(self.length if length is None else length, dtype=self.dtype, device=self.pager.card)


class Pager:
    def __init__(self, card: torch.device, limit: int, capacity: int) -> None:
        """All tensors on the card may take `limit` bytes, and the pages that are kept there `capacity`."""
        self.card, self.limit, self.capacity = card, limit, capacity
        self.link = HostLink(card)
        self.ahead_bytes = min(int(limit * _SHARE_AHEAD), _MOST_BYTES_AHEAD)
        self.slice_bytes = min(1 << max(int(limit * _SHARE_OF_SLICE).bit_length() - 1, 10), _MOST_BYTES_OF_SLICE)
        self.largest_bytes = self.most_host_bytes = 0
        self.coming_bytes = 0  # of all pages, once the model that is being moved to the card has arrived
        self.queues: dict[Queue, None] = {}  # that have yet to run
        self.before_host_grows: Callable[[int], None] = lambda nbytes: None
        self._kept, self._away = LiveBytes[Page](), LiveBytes[Page]()
        self._incoming: weakref.WeakKeyDictionary[Page, Transfer] = weakref.WeakKeyDictionary()
        self._lent: weakref.WeakSet[Page] = weakref.WeakSet()
        self._clock = self._all_used_since = 0
        self._credit = 0.0

    @property
    def kept_bytes(self) -> int:
        return self._kept.nbytes

    @property
    def host_bytes(self) -> int:
        return self._away.nbytes

    @property
    def _incoming_bytes(self) -> int:
        return sum(page.nbytes for page in self._incoming)

    def resize(self, capacity: int) -> None:
        self.capacity = max(capacity, 0)
        kept = self._kept.listed() if self.kept_bytes > self.capacity else []
        while kept and self.kept_bytes > self.capacity:
            self._evict(kept.pop())

    def store(self, page: Page, memory: Tensor) -> None:
        """Make a card's tensor the page's elements. Nobody may write to it afterwards."""
        self._clear(page)
        if self.admits(page, 0):
            self.keep(page, memory)
        else:
            self._send(page, memory)

    def on_card(self, page: Page) -> Tensor:
        """Return the page's elements, to be read at once."""
        if page.memory is not None:
            self._note_use(page)
            follow(page.stream, page.memory)
            return page.memory
        transfer = self._incoming.pop(page, None)
        is_kept = self.admits(page, 0 if transfer else page.nbytes)
        if page.host is None:
            memory = page.blank()
        else:
            self.link.finish(transfer := transfer or self.link.fetch(page.host, page.blank()))
            follow(transfer.computing, memory := transfer.on_card)
        if is_kept:
            self.keep(page, memory)
        return memory

    def prefetch(self, pages: list[Page]) -> None:
        """Start on the first of these that are in the host's memory. Others that were fetched ahead are dropped."""
        wanted, room = [], self.ahead_bytes
        for page in pages:
            if page.host is not None and not page.is_stale and page not in wanted:
                if (room := room - page.nbytes) < 0:
                    break
                wanted.append(page)
        for page in [each for each in self._incoming if each not in wanted]:
            self.link.finish(self._incoming.pop(page))
        for page in wanted:
            if page not in self._incoming and page.host is not None:
                self._incoming[page] = self.link.fetch(page.host, page.blank())

    def _note_use(self, page: Page) -> None:
        self._clock = page.used_at = self._clock + 1

    def admits(self, page: Page, allocating: int) -> bool:
        """Whether a page that is not kept on the card may be from now on. Room is made for `allocating` bytes."""
        self._note_use(page)
        self.largest_bytes = max(self.largest_bytes, page.nbytes)
        if (excess := torch.cuda.memory_allocated(self.card) + allocating - self.limit) > 0 and self.kept_bytes:
            self.resize(min(self.capacity, self.kept_bytes - excess))
        page.missed_at.append(self._clock)
        if len(page.missed_at) == _MISSES_TO_DISPLACE and self.kept_bytes + page.nbytes > self.capacity:
            self._displace_unused(page.missed_at[0], page.nbytes)
            return self.kept_bytes + page.nbytes <= self.capacity
        if self.kept_bytes + page.nbytes > self.capacity:
            return False
        if page.host is None and not self.coming_bytes:
            return True
        # Those that are kept should be spread among the others, whose copies can then run beside their kernels.
        self._credit += page.nbytes * min(self.capacity / max(self.kept_bytes + self.host_bytes, self.coming_bytes), 1)
        is_due = self._credit > 0
        self._credit -= page.nbytes * is_due
        return is_due

    def keep(self, page: Page, memory: Tensor) -> None:
        self._clear(page)
        page.memory, page.stream = memory, stream_of(memory)
        self._kept.add(page, page.nbytes)

    def lend(self, page: Page) -> Tensor:
        """Return the memory in which a page is to stay on the card. It cannot be evicted until `keep` is given that."""
        self._note_use(page)
        self._lent.add(page)
        if page.memory is None:
            self._kept.add(page, page.nbytes)
            return page.blank()
        follow(page.stream, page.memory)
        return page.memory

    def host_copy_for(self, page: Page) -> HostCopy:
        """Return the copy to which a page that is not kept is to be written."""
        self._drop_incoming(page)
        if page.host is None:
            if (needed := self.host_bytes + page.nbytes) > self.most_host_bytes:
                self.before_host_grows(needed - self.most_host_bytes)
                self.most_host_bytes = needed
            page.host = HostCopy(page.length, page.dtype)
            self._away.add(page, page.nbytes)
        return page.host

    def _drop_incoming(self, page: Page) -> None:
        if (transfer := self._incoming.pop(page, None)) is not None:
            self.link.finish(transfer)

    def _displace_unused(self, since: int, nbytes: int) -> None:
        """A model that the script has done with must give its place to the next."""
        if since <= self._all_used_since:
            return
        for page in self._kept.listed():
            if page.used_at < since and self.kept_bytes + nbytes > self.capacity:
                self._evict(page)
        self._all_used_since = min((page.used_at for page in self._kept.listed()), default=self._clock)

    def _evict(self, page: Page) -> None:
        if page.memory is None or page in self._lent:
            return
        follow(page.stream, memory := page.memory)
        self._send(page, memory)
        self._kept.discard(page)
        page.memory = None
        self.link.finish_oldest(0)

    def _send(self, page: Page, memory: Tensor) -> None:
        self.link.finish_oldest(self._incoming_bytes + max(self.ahead_bytes - page.nbytes, 0))
        host = self.host_copy_for(page)
        host.written = self.link.send(memory, host).done

    def _clear(self, page: Page) -> None:
        self._drop_incoming(page)
        self._lent.discard(page)
        self._kept.discard(page)
        self._away.discard(page)
        page.memory = page.host = None
