"""Replicas keep their own threads, whose state differs from the caller's, but only one runs at a time.

Threads that ran freely would show a race in some runs and not in others. Here the order is chosen, and repeats.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import CodeType
from typing import Any, NamedTuple, Protocol

from abreast._tools.check.replay.shared_objects import HostGenerators, Point, SharedObject

_SECONDS_OF_WAITING = 0.5  # after which a replica that gets no further is taken to wait for another
_SECONDS_AT_KNOWN_WAIT = 0.02  # the same, at a line where one has waited before

KnownWaits = set[tuple[CodeType | None, int] | None]  # the lines at which a replica has met a lock or a barrier


class Pause(NamedTuple):
    """A replica runs as far as this point, or to its end, and then the next one has its turn."""

    replica: int
    point: Point | None


class Runner(Protocol):
    is_in_call: bool  # into torch, which may take any time


class Turns:
    def __init__(
        self, runners: Sequence[Runner], pauses: Sequence[Pause], private: Sequence[SharedObject], waits: KnownWaits
    ) -> None:
        """After the `pauses`, the replicas run to their ends. Each has its own contents for what is `private`."""
        self.is_in_order = not pauses
        self._runners = runners
        order = dict.fromkeys([*(each.replica for each in pauses), *range(len(runners))])
        self._queue = [*pauses, *(Pause(replica, None) for replica in order)]
        self._private = [*private, HostGenerators()] if pauses else private
        self._at_first = self._read_private()
        self._saved: dict[int, list[Any]] = {}
        self._owner: int | None = None  # whose contents the private objects have
        self._waits = waits
        self._lines: dict[int, tuple[CodeType | None, int]] = {}  # where each replica is
        self._points = 0
        self._changed = threading.Condition()

    @contextmanager
    def taken_by(self, replica: int) -> Iterator[None]:
        with self._changed:
            self._wait(replica)
        try:
            yield
        finally:
            with self._changed:
                self._queue = [each for each in self._queue if each.replica != replica]
                self._changed.notify_all()

    def reach(self, replica: int, point: Point) -> None:
        """Return once it is this replica's turn to go on from `point`."""
        with self._changed:
            self._points += 1
            self._lines[replica] = line = point.code, point.line
            if line in self._waits:
                self._changed.notify_all()
            if self._queue[0] == (replica, point):
                del self._queue[0]
                self._changed.notify_all()
            self._wait(replica)

    def _wait(self, replica: int) -> None:
        while (running := self._queue[0].replica) != replica:
            points, was_in_call = self._points, self._runners[running].is_in_call
            line = self._lines.get(running)
            seconds = _SECONDS_AT_KNOWN_WAIT if line and line in self._waits else _SECONDS_OF_WAITING
            if self._changed.wait(seconds) or was_in_call or self._runners[running].is_in_call:
                continue
            if self._points == points and self._queue[0].replica == running:
                self._waits.add(line)
                self._queue.sort(key=lambda each: each.replica == running)
                self._points += 1
                self._changed.notify_all()
        if self._owner != replica:
            self._hand_over(replica)

    def _hand_over(self, replica: int) -> None:
        if self._owner is not None:
            self._saved[self._owner] = self._read_private()
            for each, contents in zip(self._private, self._saved.get(replica, self._at_first), strict=True):
                each.write(contents)
        self._owner = replica

    def _read_private(self) -> list[Any]:
        return [each.read() for each in self._private]
