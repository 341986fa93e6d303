"""Each of a DataLoader's workers lives on one rank, so each example is decoded once, as one process would decode it."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager
from time import monotonic
from typing import Any

import torch
from torch.utils.data import DataLoader

from abreast._frames import Line, user_line
from abreast._split.session import Session
from abreast._torch.loading import sharing_workers
from abreast._unison.batches import share_batch
from abreast._unison.calls import Calls

_SECONDS_WORTH_A_WORD = 10
_SHARE_WORTH_A_WORD = 0.25


def _end_when_parent_asks() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)


class Loading:
    def __init__(
        self,
        calls: Calls,
        session: Session,
        starting: Callable[[], AbstractContextManager[object]],
        after_fork: Callable[[], None],
    ) -> None:
        self.calls = calls
        self.session = session
        self.starting = starting
        self.awaits_worker_at: Line | None = None  # a handler or a finalizer that runs meanwhile is at another line
        self._after_fork = after_fork
        self._first_wait: float | None = None
        self._waited = 0.0
        self._has_spoken = not calls.is_lead

    def in_worker(self) -> None:
        # A terminal or a scheduler signals every process, and the ranks may need another batch before all can stop.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if hasattr(signal, "sigwaitinfo"):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(target=_end_when_parent_asks, daemon=True).start()
        self._after_fork()

    def note_wait(self, started: float, workers: int) -> None:
        if self._first_wait is None:  # which includes the start of the workers
            self._first_wait = monotonic()
            return
        self._waited += monotonic() - started
        share = self._waited / (monotonic() - self._first_wait)
        if not self._has_spoken and self._waited > _SECONDS_WORTH_A_WORD and share > _SHARE_WORTH_A_WORD:
            self._has_spoken = True
            message = (
                f"abreast: {user_line()}: {self.calls.ranks.count} ranks have spent {share:.0%} of their time waiting "
                f"for a DataLoader whose {workers} worker{'s' * (workers > 1)} they share. Raise its num_workers.\n"
            )
            os.write(2, message.encode(errors="replace"))

    @contextmanager
    def installed(self, before_batch: Callable[[], None]) -> Iterator[None]:
        def sharing_for(loader: DataLoader[Any]) -> _Sharing | None:
            return _Sharing(self, loader) if self.calls.ranks.count > 1 and self.calls.is_in_step else None

        with sharing_workers(sharing_for, before_batch):
            yield


class _Sharing:
    def __init__(self, loading: Loading, loader: DataLoader[Any]) -> None:
        self._loading = loading
        self._ranks = loading.calls.ranks
        self._workers = loader.num_workers
        self._is_batched = loader.batch_sampler is not None
        self._pins = loader.pin_memory and torch.cuda.is_available()
        self.starting = loading.starting

    def _owner(self, worker: int) -> int:
        """Neighbours are spread out, so that a few workers use every node."""
        return (
            worker * self._ranks.count // self._workers
            if self._workers < self._ranks.count
            else worker % self._ranks.count
        )

    def owns(self, worker: int) -> bool:
        return self._owner(worker) == self._ranks.rank

    def in_worker(self) -> Callable[[], None]:
        return self._loading.in_worker

    def is_possible(self) -> bool:
        return self._loading.calls.is_in_step

    def share(self, worker: int, indices: object, take: Callable[[], Any]) -> Any:
        if not self._ranks.can_meet:
            raise RuntimeError(
                f"{user_line()}: this DataLoader's workers are spread over the ranks, so neither another thread nor a "
                "lead_only function can go on with it. Give that a DataLoader of its own."
            )
        started, batch = monotonic(), None
        if self.owns(worker):
            self._loading.awaits_worker_at = user_line()
            try:
                batch = take()
            finally:
                self._loading.awaits_worker_at = None
        examples = len(indices) if self._is_batched and isinstance(indices, Sized) else None
        batch = share_batch(self._loading.session, batch, self._owner(worker), examples, pin=self._pins)
        self._loading.note_wait(started, self._workers)
        return batch
