"""The lead's end of the stream. It must never wait for ever: a follower that has died or stalled becomes an error."""

import builtins
import contextlib
import datetime
import functools
import itertools
import marshal
import operator
import weakref
from collections import deque
from collections.abc import Callable
from time import monotonic, sleep
from typing import Any, NoReturn

import torch

from abreast._base.frames import printable, user_line
from abreast._comm import copies
from abreast._comm import instructions as code
from abreast._comm.crew import STALL_VARIABLE, Crew, stall_seconds
from abreast._comm.groups import Groups, Start
from abreast._comm.instructions import Fault, Pulse, Remote
from abreast._comm.machine_advice import with_fix
from abreast._comm.ring import MOST_BYTES, doze, spinning
from abreast._torch import outside_dispatch_modes
from abreast._torch.cuda_runtime import current_stream

BUSY_STALLS = 20  # a follower that computes is given this many times as long
_GLANCE_SECONDS, _PULSE_SECONDS = 0.05, 0.5
_SECONDS_TO_FIND_A_CAUSE, _SECONDS_TO_END = 3, 3
_WEIGHTS_ARE_SOUND = "Split tensors are lost, and whole ones, such as weights, can be saved."
_WEIGHTS_ARE_SPOILED = (
    "The card had queued a step with sums that never arrived, so the model is spoiled and cannot be saved: "
    "resume from the last checkpoint."
)


class FollowerLost(RuntimeError):
    """A follower has died or stalled, and its parts are gone. The message says whether weights can be saved."""


class Stream:
    """Hold `ORDER` to use it."""

    def __init__(self, crew: Crew) -> None:
        self.crew = crew
        self.groups: Groups | None = None
        self.devices = [device for member in crew.members for device in member.devices]
        self.stall_seconds = stall_seconds()
        self.lost: str | None = None  # why the followers can no longer be used
        self.cause = ""  # the first sentence of that
        self.exchanges: dict[int, weakref.ref[Exchange]] = {}
        self.forgiven_until = 0
        self.unread_roll_calls: deque[tuple[Exchange, Callable[[], None]]] = deque()  # each with what undoes later work
        self.found_by_watch: str | None = None  # a cause that the script has yet to be told
        self.unfinished: list[Any] = []  # gloo's collectives
        self.card: torch.device | None = None  # the lead's own, once one is in use
        self.started_on_cards = 0
        # For each of NCCL's that the card waits for: its number, and an event behind it. A work would keep its tensors.
        self.awaited_on_cards: deque[tuple[int, Any]] = deque()
        self.relied_on = 0  # how many of those had started when weights or statistics were last written
        self.has_spoiled_weights = False
        self.numbers = itertools.count(1)
        self._writer = crew.instructions
        self._writer.while_waiting = self.keep_watch
        self.held: dict[weakref.ref[Remote], int] = {}
        self.dropped: list[weakref.ref[Remote]] = []
        self._pulses: dict[int, Pulse] = {}
        self._watch = _Watch()

    @property
    def is_sound(self) -> bool:
        return self.lost is None and self.found_by_watch is None

    def remote(self) -> Remote:
        remote = Remote(next(self.numbers))
        # This runs in any thread and between any two lines, so it only queues. In Python, it could swallow a Ctrl-C.
        self.held[weakref.ref(remote, self.dropped.append)] = remote.number
        return remote

    def put(self, *instruction: Any, payload: Any = b"", then: Callable[[], Any] = tuple) -> Any:
        if self.lost is not None or self.found_by_watch is not None:
            self.keep_watch()
        dropped = []
        while self.dropped:
            dropped.append(self.held.pop(self.dropped.pop(), 0))
        message = marshal.dumps((dropped, *instruction))
        if len(message) > MOST_BYTES:
            long = self.put_bytes(message)
            message = marshal.dumps(((), code.LONG, long.number))
        return self._writer.put(message, payload, then)

    def put_bytes(self, data: bytes) -> Remote:
        remote = self.remote()
        for start in range(0, len(data), MOST_BYTES):
            self.put(code.BYTES, remote.number, payload=memoryview(data)[start : start + MOST_BYTES])
        return remote

    def forgive(self, *, has_lead_failed: bool = False) -> None:
        """The script is about to hear of one error. Those of the same step must not make it skip a later one."""
        if self.is_sound:
            self.forgiven_until = next(self.numbers)
            self.unread_roll_calls.clear()
            self.put(code.FORGIVE, has_lead_failed)
            copies.forget_all()  # a follower may have had no room for a mirror

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        self._writer.wake()
        for _ in spinning():
            self._read_replies()
            if is_done():
                return
        self._read_replies()
        while not is_done():
            self.keep_watch()
            if not is_done():
                doze(self.crew.replies, _GLANCE_SECONDS)
                self._read_replies()

    def wait_for(self, started: list[Any], is_on_streams: bool) -> None:
        """For a collective that `enter` has started."""
        work, number = started
        self._writer.wake()
        while not is_on_streams and not work.is_completed():  # gloo would wait for ever on a link that is cut
            with contextlib.suppress(RuntimeError):
                work.wait(datetime.timedelta(seconds=_GLANCE_SECONDS))
            if not work.is_completed():
                self.keep_watch()
        try:
            if work is not None:  # or it runs on the current stream
                work.wait()
        except RuntimeError as error:
            failure = str(error)
        else:
            if is_on_streams:
                self.watch_card(number)
            if self.unfinished:
                self.unfinished[:] = [each for each in self.unfinished if not each.is_completed()]
            return
        self.collective_failed(failure)

    def watch_card(self, number: int) -> None:
        """Have the watch notice if the lead's card never gets past the collective of this number."""
        if self.card is not None:
            self.awaited_on_cards.append((number, current_stream(self.card.index).record_event()))

    def collective_failed(self, failure: str) -> NoReturn:
        deadline = monotonic() + _SECONDS_TO_FIND_A_CAUSE
        while monotonic() < deadline:
            self.keep_watch()
            sleep(_GLANCE_SECONDS)
        self._lose(with_fix("a collective failed", failure))

    def keep_watch(self) -> None:
        """For whoever waits, many times a second."""
        if self.lost is not None:
            raise FollowerLost(f"{user_line()}: {self.lost}")
        deaths = self.crew.deaths()
        self._read_replies()  # its last words may say more than its status
        if cause := self.found_by_watch or next(iter(deaths), None):
            self._lose(cause)
        self._writer.wake()
        if not self._watch.is_due(self._writer.written):
            return
        self._pulses |= self.crew.pulses()
        idle, stuck = self._watch.seconds_without_progress(dict(self._pulses))
        if idle > self.stall_seconds or stuck > BUSY_STALLS * self.stall_seconds:
            self._lose(self._stall(max(idle, stuck)))

    def _stall(self, seconds: float) -> str:
        def progress(device: int) -> tuple[bool, int]:
            pulse = self._pulses.get(device, Pulse(0, 0, False))
            return not pulse.is_stopped, pulse.place

        device = min(self.devices, key=progress)  # the others may only be waiting for it
        how = "has finished no operator" if progress(device)[0] else "has been stopped by a signal"
        return (
            f"follower {device} has stalled: it {how} for {seconds:.0f} seconds. "
            f"If that is to be expected, raise {STALL_VARIABLE}"
        )

    def _read_replies(self) -> None:
        for reader in self.crew.replies:
            while True:
                place = reader.place
                if (frame := reader.peek()) is None:
                    break
                kind, *reply = marshal.loads(frame[0])
                if kind == code.ANSWER and (awaited := self.exchanges.get(reply[0])) and (exchange := awaited()):
                    exchange.answers[reply[1]] = reply[2] and Fault(*reply[2]), reply[3], bytearray(frame[1])
                elif kind == code.PULSE:
                    self._pulses |= {device: Pulse(*pulse) for device, pulse in reply[0].items()}
                elif kind == code.LOST:
                    self._lose(printable(reply[0]))
                reader.advance(place, frame)

    def give_up(self, cause: str) -> None:
        if self.lost is None:
            self.cause = cause.rstrip(".")
            self.lost = f"{self.cause}. {_WEIGHTS_ARE_SOUND}"
            self.crew.end(0)
            if self.found_by_watch is None:
                self.free_card()
            self.lost = f"{self.cause}. {_WEIGHTS_ARE_SPOILED if self.has_spoiled_weights else _WEIGHTS_ARE_SOUND}"

    def free_card(self) -> None:
        """Abort the collectives that the lead's card waits for. Whatever is queued behind them then runs on garbage."""
        with contextlib.suppress(RuntimeError):  # the card itself has failed
            unfinished = (number for number, event in list(self.awaited_on_cards) if not event.query())
            self.has_spoiled_weights = next(unfinished, self.relied_on) < self.relied_on
        if self.groups is not None:
            self.groups.abort_cards()

    def _lose(self, cause: str) -> NoReturn:
        self.give_up(cause)
        raise FollowerLost(f"{user_line()}: {self.lost}") from None

    def end(self, status: int) -> None:
        if self.lost is None:
            with contextlib.suppress(FollowerLost, KeyboardInterrupt):
                self._writer.put(code.END, bytes([status]))
                self._writer.wake()
        is_whole = self.is_sound
        self.lost = self.lost or "the script has ended, and so have its followers."
        groups, self.groups = self.groups, None
        if groups is not None and is_whole:
            groups.close_cards()  # which waits for the followers to do the same
        self.crew.end(_SECONDS_TO_END * is_whole)
        self.crew.close()
        deadline = monotonic() + 1
        while not (are_done := all(work.is_completed() for work in self.unfinished)) and monotonic() < deadline:
            sleep(0.01)
        if groups is not None:
            groups.close() if are_done and (is_whole or not groups.nccl) else groups.abandon()


class _Watch:
    """Counts only the time that the lead has spent waiting, so that Ctrl-Z and a debugger are no stall."""

    def __init__(self) -> None:
        self._written, self._last = -1, 0.0
        self._pulses: dict[int, Pulse] = {}
        self._idle = self._stuck = 0.0

    def is_due(self, written: int) -> bool:
        now = monotonic()
        if written != self._written:
            self._written, self._last, self._idle, self._stuck = written, now, 0.0, 0.0
        return now > self._last + _PULSE_SECONDS

    def seconds_without_progress(self, pulses: dict[int, Pulse]) -> tuple[float, float]:
        """In which no follower has done anything, and in which none has finished an instruction."""
        now, before = monotonic(), self._pulses
        seconds, self._last, self._pulses = min(now - self._last, 2 * _PULSE_SECONDS), now, pulses
        self._idle = self._idle + seconds if pulses == before else 0.0
        are_in_place = all(device in before and pulse.place == before[device].place for device, pulse in pulses.items())
        self._stuck = self._stuck + seconds if are_in_place else 0.0
        return self._idle, self._stuck


class Exchange:
    """An instruction that every follower answers, and the lead's own share of its collective, if it has one.

    It can be started and waited for any number of times, so an interrupt loses nothing.
    """

    def __init__(
        self, stream: Stream, *instruction: Any, start: Start | None = None, is_on_streams: bool = False
    ) -> None:
        """A `Remote` among the arguments is held until the followers have been told."""
        self.answers: dict[int, tuple[Fault | None, bool, bytearray]] = {}  # the fault, if it spoils this, a payload
        self._stream, self._instruction, self._start = stream, instruction, start
        self._is_on_streams = is_on_streams
        self._number = next(stream.numbers)
        self._started: list[Any] = []
        # A WeakValueDictionary's callback is written in Python, and so could swallow a Ctrl-C.
        stream.exchanges[self._number] = weakref.ref(self, functools.partial(stream.exchanges.pop, self._number))

    def start(self) -> None:
        if not self._started:
            kind, *arguments = (each.number if type(each) is Remote else each for each in self._instruction)
            enter(
                self._stream, (kind, self._number, *arguments), self._start or tuple, self._started, self._is_on_streams
            )
            self._instruction = ()

    def spoiled_by(self) -> Fault | None:
        """Wait for the answers alone, and raise nothing that they hold."""
        self.start()
        if not self._is_answered():
            self._stream.wait_until(self._is_answered)
        return next((fault for _, (fault, spoils, _) in sorted(self.answers.items()) if spoils), None)

    def _is_answered(self) -> bool:
        return len(self.answers) == len(self._stream.devices)

    def wait(self) -> list[bytearray]:
        """Returns each follower's payload."""
        self.spoiled_by()
        if self._start is not None:
            self._stream.wait_for(self._started, self._is_on_streams)
        return self.payloads()

    def payloads(self) -> list[bytearray]:
        """Wait for the answers alone, and raise any error that they hold."""
        stream, fault = self._stream, self.spoiled_by()
        answers = [answer for _, answer in sorted(self.answers.items())]
        # Answers come in order, so the errors of these are older.
        while stream.unread_roll_calls and stream.unread_roll_calls[0][0]._is_answered():
            roll_call, undo = stream.unread_roll_calls.popleft()
            if earlier := next((each for _, (each, _, _) in sorted(roll_call.answers.items()) if each), None):
                fault = earlier
                undo()
        if fault is None and self._number > stream.forgiven_until:
            fault = next((fault for fault, _, _ in answers if fault is not None), None)
        if fault is not None:
            stream.forgive()
            raise _error_of(fault)
        return [payload for _, _, payload in answers]


def enter(stream: Stream, instruction: tuple[Any, ...], start: Start, started: list[Any], is_on_streams: bool) -> None:
    """Announce a collective and start it, with no room for an interrupt between the two.

    `started` gets its work, and its number among those on cards.
    """
    failure = None
    with outside_dispatch_modes():  # gloo's threads would inherit those of virtual GPUs
        to_start = iter([start])
        entering = itertools.chain(map(operator.call, to_start), [stream.started_on_cards])
        try:
            stream.put(*instruction, then=functools.partial(started.extend, entering))
        except RuntimeError as error:
            if started or operator.length_hint(to_start):  # it did not come from the collective
                raise
            failure = str(error)
    if failure is not None:
        stream.collective_failed(failure)
    if is_on_streams:
        stream.started_on_cards += 1
    elif start is not tuple:
        stream.unfinished.append(started[0])


def _error_of(fault: Fault) -> BaseException:
    for home in (builtins, torch, torch.linalg):
        if isinstance(kind := getattr(home, fault.kind, None), type) and issubclass(kind, Exception):
            with contextlib.suppress(TypeError):  # it takes more than a text
                return kind(fault.text)
    return RuntimeError(fault.text)
