"""The private side of `DataLoader`: an iterator that starts only some of its workers."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch.multiprocessing
from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils import signal_handling, worker

from abreast._patching import patched


class Sharing(Protocol):
    """How one iterator's batches get from the rank whose worker made them to all ranks."""

    def owns(self, worker: int) -> bool: ...

    def starting(self) -> AbstractContextManager[object]:
        """The context in which a worker's process is started."""

    def in_worker(self) -> Callable[[], None] | None:
        """What a forked worker calls first."""

    def is_possible(self) -> bool:
        """Whether this thread can take part."""

    def share(self, worker: int, indices: object, take: Callable[[], Any]) -> Any:
        """A batch on every rank. Only the owner of the worker may call `take`."""


class _Absent:
    """Another rank's worker, or its queue. It keeps what would be needed to start it here after all."""

    pid = 0x7FFFFFFF  # no process has it
    daemon = True

    def __init__(self, **description: Any) -> None:
        self.description = description
        self.tasks: list[Any] | None = []
        self._is_alive = True

    def put(self, task: object) -> None:
        if self.tasks is not None:
            self.tasks.append(task)

    def is_alive(self) -> bool:
        return self._is_alive

    def join(self, timeout: float | None = None) -> None:
        self._is_alive = False

    def start(self) -> None:
        pass

    cancel_join_thread = close = terminate = start


class _Context:
    """The iterator asks for its queue of results, and then for each worker's queue and process."""

    def __init__(self, real: Any, sharing: Sharing) -> None:
        self.real = real
        self._sharing = sharing
        self._worker = -2
        self.Event = real.Event

    def Queue(self) -> Any:
        self._worker += 1
        return self.real.Queue() if self._worker < 0 or self._sharing.owns(self._worker) else _Absent()

    def Process(self, *, target: Any, args: Any) -> Any:
        if not self._sharing.owns(self._worker):
            return _Absent(target=target, args=args)
        if self.real.get_start_method() == "fork" and (first := self._sharing.in_worker()) is not None:
            target = functools.partial(_in_turn, first, target)
        return self.real.Process(target=target, args=args)


def _in_turn(first: Callable[[], None], target: Callable[..., None], *args: Any) -> None:
    first()
    target(*args)


def _forget_thread_pools() -> None:
    """A process forked from a pool's thread would try to join that thread, itself, when it exits."""
    threading._threading_atexits.clear()  # type: ignore[attr-defined]


class _Loader:
    """A loader, but for some attributes."""

    def __init__(self, loader: DataLoader[Any], **attributes: Any) -> None:
        self._loader = loader
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class _SharedIterator(dataloader._MultiProcessingDataLoaderIter):
    """Every rank runs the sampler and keeps stock's books. Results reach those books in order, so they stay equal."""

    def __init__(self, loader: DataLoader[Any], sharing: Sharing) -> None:
        self._sharing: Sharing | None = sharing
        self._context = _Context(loader.multiprocessing_context or torch.multiprocessing, sharing)
        self._early: dict[int, Any] = {}
        self._indices: dict[int, object] = {}
        self._unheard: int | None = None  # while a new epoch begins: the absent workers that stock waits to hear from
        self._has_shared = False
        with sharing.starting():
            super().__init__(_Loader(loader, multiprocessing_context=self._context, pin_memory=False))

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._early.clear()
        self._indices.clear()
        self._unheard = sum(isinstance(each, _Absent) for each in self._workers)
        try:
            super()._reset(loader, first_iter)
        finally:
            self._unheard = None

    def _next_index(self) -> Any:
        self._indices[self._send_idx] = indices = super()._next_index()
        return indices

    def _get_data(self) -> Any:
        if self._unheard:
            self._unheard -= 1
            return worker._ResumeIteration(None), None
        if self._sharing is not None and self._unheard is None and not self._has_shared:
            self._decide(self._sharing)
        if self._sharing is None or self._unheard is not None:
            self._indices.clear()
            return super()._get_data()
        wanted = self._rcvd_idx

        def take() -> Any:
            while wanted not in self._early:
                self._early.update([super(_SharedIterator, self)._get_data()])
            return self._early[wanted]

        batch = self._sharing.share(self._task_info[wanted][0], self._indices.pop(wanted, None), take)
        self._early.pop(wanted, None)
        return wanted, batch

    def _decide(self, sharing: Sharing) -> None:
        """A script may read its loader in a thread that prefetches. Each rank then starts every worker."""
        self._has_shared = sharing.is_possible()
        for number, absent in enumerate(self._workers):
            if not isinstance(absent, _Absent):
                continue
            stand_in: Any = self._index_queues[number]
            if not self._has_shared:
                queue = self._index_queues[number] = self._context.real.Queue()
                queue.cancel_join_thread()
                args = [queue if each is stand_in else each for each in absent.description["args"]]
                target = functools.partial(_in_turn, _forget_thread_pools, worker._worker_loop)
                self._workers[number] = self._context.real.Process(target=target, args=args, daemon=True)
                self._workers[number].start()
                for task in stand_in.tasks:
                    queue.put(task)
            stand_in.tasks = None
        if not self._has_shared:
            self._sharing = None
            signal_handling._remove_worker_pids(id(self))
            signal_handling._set_worker_pids(id(self), tuple(each.pid or 0 for each in self._workers))


@contextmanager
def sharing_workers(
    sharing_for: Callable[[DataLoader[Any]], Sharing | None], before_batch: Callable[[], None]
) -> Iterator[None]:
    stock_iterator, stock_next = DataLoader._get_iterator, dataloader._BaseDataLoaderIter.__next__

    def get_iterator(loader: DataLoader[Any]) -> Any:
        if not loader.num_workers or (sharing := sharing_for(loader)) is None:
            return stock_iterator(loader)
        return _SharedIterator(loader, sharing)

    def next_batch(iterator: Any) -> Any:
        before_batch()
        return stock_next(iterator)

    with patched(DataLoader, _get_iterator=get_iterator), patched(dataloader._BaseDataLoaderIter, __next__=next_batch):
        yield
