"""A signal reaches the script at the same point on every rank, so that its handler or `finally` block can save.

The points are the end of an optimizer's step, a DataLoader's next batch, and a collective outside backward. The lead
asks each rank how far it has come, and names the first point that none has passed. If that takes too long, because
the script sleeps or waits for input, the signal is delivered wherever the ranks are.
"""

import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic, process_time
from types import FrameType
from typing import Any, NamedTuple

from torch.optim.optimizer import register_optimizer_step_post_hook

from abreast import _torch
from abreast._devices.ledger import Field
from abreast._frames import is_own
from abreast._patching import patched
from abreast._script.job import PASSED_ON
from abreast._unison.calls import Calls, standing_for

_TAKEN = (*PASSED_ON, signal.SIGALRM)
_NUDGE = signal.SIGURG  # ignored by default, and used by next to nothing
_SECONDS_AS_ONE = 1  # a scheduler signals every process of a job, and each launcher passes its own signal on
_LEAST_WAIT, _MOST_WAIT = 2, 20  # seconds for a point to come: if none is in sight, and at all
_LEAST_BUSY_SHARE = 0.1
_MOST_NUDGES_PUT_OFF = 4  # of a job that is called off; a collection that outlasts them hangs in a finalizer

Point = tuple[int, int]  # how many collectives came before it, and how many other points since the last


class Signalled(SystemExit):
    """Where Python would die at once, this lets `finally` blocks run."""


class _Caught(NamedTuple):
    number: int


class _Hold(NamedTuple):
    """From the lead: say how far you have come, and wait at the next point."""


class _Holding(NamedTuple):
    point: Point


class _Deliver(NamedTuple):
    number: int
    serial: int
    after: Point | None  # None for at once
    is_lead_waiting: bool = False  # for input, say, where the others are about to join it


class Signals:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._ranks = calls.ranks
        self._decisions = calls.ranks.decisions
        self._stock = signal.signal
        self._handlers: dict[int, Any] = {}  # the script's
        self._main = threading.get_ident()
        self._point: Point = (0, 0)
        self._is_holding = False
        self._due: _Deliver | None = None
        self._delivered = 0  # the serial number of the last delivery
        self._caught: deque[int] = deque()
        self._nudge_from = 0.0
        self._nudges_put_off = 0
        # The lead's part:
        self._last_caught: dict[int, float] = {}
        self._queue: deque[int] = deque()
        self._reports: dict[int, Point] | None = None
        self._ordered: _Deliver | None = None
        self._asked = self._computed = 0.0  # when it asked, and its processor time then

    # In the main thread

    def at_point(self, *, is_collective: bool = False) -> None:
        if not self._calls.is_in_step or _torch.backward_id() >= 0:
            return
        stretch = self._ranks.ledger.latest(self._ranks.rank)
        passed = self._point[1] if self._point[0] == stretch else 0
        self._point = (stretch + 1, 0) if is_collective else (stretch, passed + 1)
        if self._is_holding:
            self._decisions.wait_until(lambda: not self._is_holding)
        if (due := self._due) is not None and (due.after is None or self._point > due.after):
            self._deliver(due)

    def _while_waiting(self) -> None:
        if self._ranks.ledger.is_called_off and not self._ranks.has_left:
            self._ranks.leave()
        if (due := self._due) is not None and due.after is None:
            self._deliver(due)

    def _catch(self, number: int, frame: FrameType | None) -> None:
        if self._handlers.get(number) is signal.SIG_IGN:  # the launcher ends a job that seems not to get its signal
            self._ranks.ledger.bump(self._ranks.rank, Field.INTERRUPTED)
        else:
            self._caught.append(number)

    def _nudged(self, number: int, frame: FrameType | None) -> None:
        if not self._ranks.is_own_process:
            return
        if self._calls.is_collecting:  # Python drops what a finalizer raises
            self._nudges_put_off += self._ranks.ledger.is_called_off
            if self._nudges_put_off <= _MOST_NUDGES_PUT_OFF:
                return
        is_engaged = self._decisions.is_busy or self._ranks.is_in_collective or _torch.backward_id() >= 0
        if self._ranks.ledger.is_called_off or not is_engaged:
            self._while_waiting()

    def _deliver(self, due: _Deliver) -> None:
        self._due, self._delivered = None, due.serial
        self._ranks.ledger.bump(self._ranks.rank, Field.INTERRUPTED)
        handler = self._handlers[due.number]
        try:
            if callable(handler):
                self._calls.afresh(handler, signal.Signals(due.number), _scripts_frame())
            elif handler is not signal.SIG_IGN:
                raise Signalled(128 + due.number)
        except BaseException as error:
            self._decisions.interruption = error
            if due.after is None:
                self._ranks.digest = 0  # each rank has run another number of operators
            raise

    # In the threads that keep watch

    def nudge_if_called_off(self) -> None:
        if self._ranks.ledger.is_called_off and not self._ranks.has_left:
            signal.pthread_kill(self._main, _NUDGE)

    def tend(self) -> None:
        while self._caught:
            if self._calls.is_lead:
                self._on_message(0, _Caught(self._caught.popleft()))
            else:
                self._decisions.send(_Caught(self._caught.popleft()))
        if self._calls.is_lead:
            self._direct()
        if (due := self._due) is not None and due.after is None and monotonic() > self._nudge_from:
            signal.pthread_kill(self._main, _NUDGE)

    def _direct(self) -> None:
        ordered = self._ordered
        if ordered is not None and self._delivered >= ordered.serial:
            self._ordered = ordered = None
        if ordered is not None:
            if ordered.after is not None and self._is_overdue(ordered.number):
                self._order(ordered._replace(after=None, is_lead_waiting=self._calls.is_at_length))
        elif self._reports is None and self._queue:
            self._reports = {}
            self._asked, self._computed = monotonic(), process_time()
            self._is_holding = True
            self._reports[0] = self._point
            self._decisions.send(_Hold())
        elif self._reports is not None and (len(self._reports) == self._ranks.count or self._waited > _MOST_WAIT):
            after = max(self._reports.values()) if len(self._reports) == self._ranks.count else None
            self._reports = None
            self._order(_Deliver(self._queue.popleft(), self._delivered + 1, after))

    @property
    def _waited(self) -> float:
        return monotonic() - self._asked

    def _is_overdue(self, number: int) -> bool:
        is_idle = process_time() - self._computed < _LEAST_BUSY_SHARE * self._waited
        is_training = self._ranks.digest and not is_idle
        is_point_in_sight = is_training or self._ranks.is_in_collective or self._decisions.is_busy
        # Somebody who presses Ctrl-C again has waited long enough.
        is_urgent = self._calls.is_at_length or number in self._queue
        return is_urgent or self._waited > (_MOST_WAIT if is_point_in_sight else _LEAST_WAIT)

    def _order(self, delivery: _Deliver) -> None:
        self._ordered = delivery
        self._decisions.send(delivery)
        self._on_message(0, delivery)

    def _on_message(self, rank: int, message: object) -> None:
        if isinstance(message, _Caught):
            if monotonic() > self._last_caught.get(message.number, -_SECONDS_AS_ONE) + _SECONDS_AS_ONE:
                self._last_caught[message.number] = monotonic()
                self._queue.append(message.number)
        elif isinstance(message, _Hold):
            self._is_holding = True  # first, so that the point cannot be passed unseen
            self._decisions.send(_Holding(self._point))
        elif isinstance(message, _Holding) and (reports := self._reports) is not None:
            reports[rank] = message.point
        elif isinstance(message, _Deliver):
            if message.serial > self._delivered:
                self._nudge_from = monotonic() + _LEAST_WAIT * (message.is_lead_waiting and not self._calls.is_lead)
                self._due = message
            self._is_holding = False

    # What the script calls

    def _signal(self, number: int, handler: Any) -> Any:
        if number not in self._handlers:
            return self._stock(number, handler)
        if not callable(handler) and handler not in (signal.SIG_DFL, signal.SIG_IGN):
            return self._stock(number, handler)  # raises
        self._stock(number, self._catch)  # raises in other threads
        before, self._handlers[number] = (
            self._handlers[number],
            handler if callable(handler) else signal.Handlers(handler),
        )
        return before

    def _hand_back(self) -> None:
        handlers, self._handlers = self._handlers, {}
        for number, handler in handlers.items():
            self._stock(number, handler)

    @contextmanager
    def installed(self) -> Iterator[None]:
        stock_get = signal.getsignal

        def getsignal(number: int) -> Any:
            return self._handlers[number] if number in self._handlers else stock_get(number)

        self._handlers = {number: stock_get(number) for number in _TAKEN}
        for number, handler in self._handlers.items():
            if handler is not signal.SIG_IGN:  # as under nohup, which subprocesses inherit
                self._stock(number, self._catch)
        before = self._stock(_NUDGE, self._nudged)
        os.register_at_fork(after_in_child=self._hand_back)
        self._decisions.on_other_message = self._on_message
        self._decisions.while_waiting = self._while_waiting
        self._ranks.before_collective = lambda: self.at_point(is_collective=True)
        try:
            with (
                patched(
                    signal, signal=standing_for(self._stock, lambda *args: self._signal(*args)), getsignal=getsignal
                ),
                register_optimizer_step_post_hook(lambda *_: self.at_point()),
            ):
                yield
        finally:
            self._stock(_NUDGE, before)
            self._hand_back()


def _scripts_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and is_own(frame.f_code.co_filename):
        frame = frame.f_back
    return frame
