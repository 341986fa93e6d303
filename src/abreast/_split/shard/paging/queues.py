"""An optimizer applies one operator to all weights, and then the next. Run so, each would carry all pages to the card.

So elementwise operators wait in queues, one for the pages that they connect. A queue then runs all of its operators on
one slice of its pages after another, with the script's own kernels, and each element crosses once in each direction.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from abreast._base.trees import leaves, mapped
from abreast._ops.operators import Operator, aten, bound
from abreast._split.shard.paging.host_link import Transfer
from abreast._split.shard.paging.pager import Page, Pager

_OVERWRITING = (aten.copy_, aten.zero_, aten.fill_, aten._foreach_copy_, aten._foreach_zero_)
_MOST_OPERATIONS = 256  # in one queue


class Operation(NamedTuple):
    """In its row, a tensor that is as long as the pages is sliced as they are."""

    operator: Operator
    row: list[Any]
    keywords: Sequence[str]
    writes: list[Page]
    makes: list[Page]
    writes_others: bool = False  # a tensor that is not paged

    @property
    def given(self) -> list[Page]:
        return [each for each in leaves(self.row) if isinstance(each, Page)]

    @property
    def reads(self) -> list[Page]:
        return [] if self.operator.reads_no_values else self.given[len(self.writes) * self._overwrites :]

    @property
    def _overwrites(self) -> bool:
        return self.operator.packet in _OVERWRITING


class Queue:
    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.pages: dict[Page, None] = {}

    @property
    def is_ready(self) -> bool:
        return all(page.fill is None for page in self.pages)

    def take(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.queue, self.pages[page] = self, None

    def drop_unwanted(self) -> None:
        """Forget operators whose results nobody can read any more, such as autocast's casts."""
        wanted, kept = {page for page in self.pages if page.holder() is not None}, []
        for each in reversed(self.operations):
            if each.writes_others or not wanted.isdisjoint([*each.writes, *each.makes]):
                kept.append(each)
                wanted.update(each.given)
        self.operations, pages, self.pages = kept[::-1], self.pages, {}
        for page in pages:
            page.queue = None
        self.take(page for each in self.operations for page in (*each.given, *each.makes))


def enqueue(pager: Pager, operation: Operation) -> Queue:
    queue = Queue()
    for other in dict.fromkeys(page.queue for page in operation.given if page.queue is not None):
        del pager.queues[other]
        queue.operations += other.operations
        queue.take(other.pages)
    queue.operations.append(operation)
    queue.take([*operation.given, *operation.makes])
    for page in (*operation.writes, *operation.makes):
        page.is_stale = True
    pager.queues[queue] = None
    if len(queue.operations) > _MOST_OPERATIONS:
        queue.drop_unwanted()
        if 2 * len(queue.operations) > _MOST_OPERATIONS:
            run_queues(pager, [queue])
    return queue


def run_queues(pager: Pager, queues: Sequence[Queue]) -> None:
    """Each slice is on its way to the card while the one before is worked on."""
    for page in [page for queue in queues for page in queue.pages]:
        if page.fill is not None:
            page.fill()  # which may run its queue
    runs = [_Run(pager, queue) for queue in queues if queue in pager.queues]
    try:
        waiting = None
        for arriving in (each for run in runs for each in run.slices()):
            if waiting is not None:
                waiting.run.compute(waiting)
            waiting = arriving
        if waiting is not None:
            waiting.run.compute(waiting)
    except BaseException as error:
        for page in (page for run in runs for page in run.unfinished):
            page.fill = functools.partial(_refuse, f"{type(error).__name__}: {error}")
        raise


def _refuse(cause: str) -> NoReturn:
    raise RuntimeError(f"this tensor was being updated in the host's memory, which failed part of the way: {cause}")


class _Slice(NamedTuple):
    run: "_Run"
    start: int
    stop: int
    tensors: dict[Page, Tensor]
    transfers: list[Transfer]


class _Run:
    def __init__(self, pager: Pager, queue: Queue) -> None:
        del pager.queues[queue]
        queue.drop_unwanted()
        self._pager, self._operations, self._pages = pager, queue.operations, list(queue.pages)
        self._homes: dict[Page, Tensor] = {}  # of the pages that are kept on the card, or will be
        self._made = {page for each in self._operations for page in each.makes}
        self._read: set[Page] = set()  # before they are overwritten
        written = set(self._made)
        for each in self._operations:
            self._read.update(page for page in each.reads if page not in written)
            written.update(each.writes)
        self.unfinished = [page for page in self._pages if page in written and page.holder() is not None]
        for page in self._pages:
            page.queue, page.is_stale = None, False

    def slices(self) -> Iterator[_Slice]:
        if not self._pages:
            return
        length, step = (
            self._pages[0].length,
            self._pager.slice_bytes // max(each.dtype.itemsize for each in self._pages),
        )
        for start in range(0, length, step):
            yield self._fetched(start, min(start + step, length))

    def _fetched(self, start: int, stop: int) -> _Slice:
        tensors, transfers = {}, []
        for page in self._pages:
            if not start and self._stays(page):
                self._homes[page] = self._pager.lend(page)
            if page in self._made:
                continue
            tensors[page] = self._homes[page][start:stop] if page in self._homes else page.blank(stop - start)
            if page.host is not None and page in self._read:
                transfers.append(self._pager.link.fetch(page.host, tensors[page], start))
        return _Slice(self, start, stop, tensors, transfers)

    def _stays(self, page: Page) -> bool:
        if page.memory is not None:
            return True
        is_worth_keeping = page.holder() is not None and (page in self._read or page in self.unfinished)
        return is_worth_keeping and self._pager.admits(page, min(page.nbytes, self._pager.slice_bytes))

    def compute(self, part: _Slice) -> None:
        pager, tensors, length = self._pager, part.tensors, self._pages[0].length
        for transfer in part.transfers:
            pager.link.finish(transfer)

        def sliced(value: Any) -> Any:
            if isinstance(value, Page):
                return tensors[value]
            return value[part.start : part.stop] if value.shape == (length,) else value

        for each in self._operations:
            result = bound(each.operator.kernel, mapped(each.row, (Page, Tensor), sliced), each.keywords)()
            tensors.update(zip(each.makes, leaves(result), strict=False))
        pager.link.finish_oldest(pager.slice_bytes * len(self._pages))
        sent = {}
        for page in self.unfinished:
            if page not in self._homes:
                sent[page] = pager.link.send(tensors[page], pager.host_copy_for(page), part.start)
            elif page in self._made:
                self._homes[page][part.start : part.stop].copy_(tensors[page])
        if part.stop < length:
            return
        for page, transfer in sent.items():
            pager.host_copy_for(page).written = transfer.done
        for page, home in self._homes.items():
            pager.keep(page, home)
        self._homes, self._operations, self._pages, self.unfinished = {}, [], [], []
        self._made = self._read = set()
