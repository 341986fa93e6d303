"""The lead does what must be done once, or can come out two ways, and the other ranks take its outcome.

Unlike collectives, decisions need not match: libraries read the clock and the disk as they please, and a script may
ask `is_lead()`. So each has a key, and holds only until the next collective. A rank that has reached that collective
is not waited for, and one whose key the lead never used is told so.
"""

import pickle
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from abreast._devices.ledger import Field, Ledger
from abreast._devices.links import Link, await_traffic

T = TypeVar("T")

_POLL_SECONDS = 0.002
_MOST_UNSENT = 1 << 22


class _Outcome(NamedTuple):
    stretch: int  # how many collectives came before
    key: Hashable
    pickled: bytes


class _RollCall(NamedTuple):
    stretch: int
    key: Hashable
    number: int


class _Answer(NamedTuple):
    number: int
    offers: tuple[Any, ...]  # one, or none from a rank that waits for something else


class Decisions:
    def __init__(self, rank: int, links: dict[int, Link], ledger: Ledger) -> None:
        self.links = links
        self.is_busy = False  # whether the main thread is in here, where an exception would leave a mess
        self.interruption: BaseException | None = None  # raised on every rank by a signal, so not the lead's to pass on
        self.lead_has_own_work = False  # whether it may do, at any line, what the others do not
        self.while_waiting: Callable[[], None] = lambda: None
        self.on_other_message: Callable[[int, Any], None] = lambda rank, message: None
        self._rank = rank
        self._ledger = ledger
        self._receiving = threading.Lock()
        self._count = 0  # of the outcomes sent or received
        self._outcomes: dict[int, dict[Hashable, deque[bytes]]] = defaultdict(lambda: defaultdict(deque))
        self._roll_calls: deque[_RollCall] = deque()
        self._roll_number = 0
        self._answers: dict[int, _Answer] = {}

    def decide(self, key: Hashable, action: Callable[[], T], otherwise: Callable[[], T]) -> T:
        """The lead's result or exception. The lead waits for nobody."""
        return self._follow(key, (), otherwise) if self._rank else self._lead(key, action)

    def meet(self, key: Hashable, action: Callable[[list[Any]], T], otherwise: Callable[[], T], offer: Any = None) -> T:
        """The same, but the lead acts only once the others have come, and is given the offers of those that did."""
        if self._rank:
            return self._follow(key, (offer,), otherwise)
        offers = [offer, *self._call_roll(key)]
        return self._lead(key, lambda: action(offers))

    def pump(self) -> None:
        """Take in what has arrived. Another thread calls this too, so that no sender stays blocked."""
        with self._receiving:
            for rank, link in self.links.items():
                link.flush()
                for message in link.receive():
                    self._file(rank, message)
            now = self._ledger.latest(self._rank)
            for stretch in [stretch for stretch in list(self._outcomes) if stretch < now]:
                del self._outcomes[stretch]

    def wait_until(self, condition: Callable[[], object]) -> None:
        was_busy, self.is_busy = self.is_busy, True
        try:
            while True:
                self.pump()
                if condition():
                    return
                self.while_waiting()
                self._ledger.bump(self._rank, Field.WAITING)
                await_traffic(self.links.values(), _POLL_SECONDS)
        finally:
            self.is_busy = was_busy

    def send(self, message: object) -> None:
        """From the lead to all the others, or from one of those to the lead."""
        for link in self.links.values():
            link.send(message)

    def _file(self, rank: int, message: object) -> None:
        if isinstance(message, _Outcome):
            self._outcomes[message.stretch][message.key].append(message.pickled)
            self._count += 1
        elif isinstance(message, _RollCall):
            if message.stretch >= self._ledger.latest(self._rank):
                self._roll_calls.append(message)
        elif isinstance(message, _Answer):
            self._answers[rank] = message
        else:
            self.on_other_message(rank, message)

    def _lead(self, key: Hashable, action: Callable[[], T]) -> T:
        try:
            result = action()
        except (Exception, SystemExit) as error:
            if error is not self.interruption:
                self._tell(key, _pickled_error(error))
            raise
        self._tell(key, pickle.dumps((result, None), pickle.HIGHEST_PROTOCOL))
        return result

    def _tell(self, key: Hashable, pickled: bytes) -> None:
        if self._ledger.is_called_off:
            return
        self._send_safely(_Outcome(self._ledger.latest(0), key, pickled))
        if any(len(link.unsent) > _MOST_UNSENT for link in self.links.values()):
            self.wait_until(lambda: not any(link.unsent for link in self.links.values()))
        elif any(link.unsent for link in self.links.values()):
            self.pump()

    def _send_safely(self, message: _Outcome | _RollCall) -> None:
        was_busy, self.is_busy = self.is_busy, True
        self.send(message)
        if isinstance(message, _Outcome):
            self._count += 1
            self._ledger.put(0, Field.TOLD, self._count)
        self.is_busy = was_busy

    def _call_roll(self, key: Hashable) -> list[Any]:
        self._roll_number += 1
        call = _RollCall(self._ledger.latest(0), key, self._roll_number)

        def has_answered(rank: int) -> bool:
            return rank in self._answers and self._answers[rank].number >= call.number

        def is_accounted_for(rank: int) -> bool:
            return has_answered(rank) or self._ledger.latest(rank) > call.stretch

        self._send_safely(call)
        self.wait_until(lambda: self._ledger.is_called_off or all(map(is_accounted_for, self.links)))
        return [offer for rank in filter(has_answered, sorted(self.links)) for offer in self._answers[rank].offers]

    def _follow(self, key: Hashable, offers: tuple[Any, ...], otherwise: Callable[[], T]) -> T:
        stretch = self._ledger.latest(self._rank)
        found: list[bytes] = []

        def is_settled() -> bool:
            has_passed = self._ledger.latest(0) > stretch and self._count >= self._ledger.get(0, Field.TOLD)
            with self._receiving:  # a roll call must not be seen before the outcomes that were sent before it
                if waiting := self._outcomes[stretch].get(key):
                    found.append(waiting.popleft())
                    if not waiting:
                        del self._outcomes[stretch][key]
                    return True
                while self._roll_calls and self._roll_calls[0].stretch <= stretch:
                    # Either this rank asks what the lead never did, or the lead does what this rank never will.
                    if not offers and not self.lead_has_own_work and self._roll_calls[0].stretch == stretch:
                        return True
                    call = self._roll_calls.popleft()
                    self.send(_Answer(call.number, offers if (call.stretch, call.key) == (stretch, key) else ()))
            return has_passed

        self.wait_until(is_settled)
        self._ledger.put(self._rank, Field.TOLD, self._count)
        if not found:
            self.pump()
            self.while_waiting()  # a signal may have taken the lead elsewhere, and must then take this rank too
            return otherwise()
        result, error = pickle.loads(found[0])
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]


def _pickled_error(error: BaseException) -> bytes:
    """The error, or failing that one of the nearest class that can travel, so that the same `except` catches it."""
    for kind in (None, *type(error).__mro__):
        try:
            pickled = pickle.dumps((None, error if kind is None else kind(str(error))))
            pickle.loads(pickled)
        except Exception:
            continue
        return pickled
    raise AssertionError("BaseException can always be pickled")
