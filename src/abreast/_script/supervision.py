"""Watch the ranks, and end the job with its cause when one dies, stalls, fails alone or goes another way."""

import contextlib
import os
import signal
import sys
import time
from collections import defaultdict
from pathlib import Path
from subprocess import Popen
from typing import Any

from abreast._devices.fingerprints import CAUSES
from abreast._devices.ledger import ALWAYS, RUNNING, Field, Ledger, Note
from abreast._frames import Line, printable
from abreast._script.health import Effort, available_memory, is_output_blocked, is_stopped, memory_warning
from abreast._script.job import log_path
from abreast._script.relay import Relay, Verdict

_POLL_SECONDS = 0.025
_SECONDS_PER_EXAMINATION = 0.5
_SECONDS_STILL_WAITING = 1.5  # after a rank last said so
_SECONDS_TO_CATCH_UP = 10  # for the lead to reach an error that another rank has had
_SECONDS_TO_NOTICE = 5  # for the lead to notice that the job is called off
_BUSY_FACTOR = 20  # a rank that is at work may keep the others waiting this much longer than an idle one
_MOST_LOG_BYTES = 1 << 20
_CRASH_LINES = 20


class _Lag:
    """How long a rank has kept the others waiting, or been stopped. A job that is suspended as a whole has not."""

    def __init__(self) -> None:
        self.since: object = None
        self.seconds = self.idle_seconds = self.stopped_seconds = 0.0
        self._effort: Effort | None = None

    def grow(self, pid: int, seconds: float) -> None:
        self.seconds += seconds
        if self.seconds > 2 * _SECONDS_PER_EXAMINATION:  # reading every process's status is not free
            effort, earlier = Effort.of(pid), self._effort
            is_idle = earlier is not None and effort.was_idle_since(earlier, seconds)
            self._effort, self.idle_seconds = effort, (self.idle_seconds + seconds) * is_idle

    def is_stall(self, limit: float) -> bool:
        return self.idle_seconds > limit or self.seconds > _BUSY_FACTOR * limit


class Supervisor:
    """Judges the ranks of its own node. The first verdict of any node ends the job on all."""

    def __init__(
        self, processes: dict[int, Popen[Any]], ledger: Ledger, folder: Path, relay: Relay, limit: float
    ) -> None:
        self._processes = processes
        self._ledger = ledger
        self._folder = folder
        self._relay = relay
        self._limit = limit
        self._memory: float | None = available_memory()
        self._lags: dict[int, _Lag] = defaultdict(_Lag)
        self._now = self._examined = 0.0  # on a clock that stands still while this process is suspended
        self._ticked = time.monotonic()
        self._waits: dict[int, tuple[int, float]] = {}  # each rank's count, and when that last grew
        self._waiting: set[int] = set()
        self._first_seen: dict[object, float] = {}
        self._signals: list[tuple[int, float, int]] = []

    def signalled(self, number: int) -> None:
        if number in (signal.SIGINT, signal.SIGTERM) and self._limit < float("inf"):
            self._signals.append((number, self._now, self._interruptions()))

    def wait(self) -> int:
        """Returns the job's exit status. Ranks may then still be running."""
        while (verdict := self._relay.verdict or self._verdict()) is None:
            self._tick()
        self._relay.announce(verdict)
        if verdict.cause:
            sys.stderr.write(verdict.log if 0 in self._processes else "")
            _say(verdict.cause)
            self._call_off()
        return verdict.status

    def _tick(self) -> None:
        time.sleep(_POLL_SECONDS)
        seconds, self._ticked = min(time.monotonic() - self._ticked, 1), time.monotonic()
        self._now += seconds
        codes = {rank: code for rank, process in self._processes.items() if (code := process.poll()) is not None}
        self._relay.exchange(codes, seconds)

    def _has_lasted(self, event: object, seconds: float) -> bool:
        return self._now >= self._first_seen.setdefault(event, self._now) + seconds

    def _interruptions(self) -> int:
        return sum(self._ledger.get(rank, Field.INTERRUPTED) for rank in self._processes)

    def _call_off(self) -> None:
        """The lead holds all the weights, so its `finally` blocks can still save them."""
        before, lead, lag = self._ledger.get(0, Field.INTERRUPTED), self._processes.get(0), _Lag()
        for rank, process in self._processes.items():
            if rank or is_stopped(process.pid):
                process.kill()
        self._ledger.call_off()
        if lead is None:  # torchrun and Slurm end the lead as soon as any launcher has failed
            while 0 not in self._relay.codes and self._relay.lost(_SECONDS_TO_NOTICE) is None:
                self._tick()
            return
        self._signals.clear()
        while lead.poll() is None and not lag.is_stall(self._limit) and not self._signals:
            has_noticed = self._ledger.get(0, Field.INTERRUPTED) > before or 0 in self._ledger.endings()
            if not has_noticed and self._has_lasted("called off", _SECONDS_TO_NOTICE):
                return
            self._tick()
            if self._now > self._examined + _SECONDS_PER_EXAMINATION:
                lag.grow(lead.pid, self._now - self._examined)
                self._examined = self._now
                self._signals = [each for each in self._signals if each[0] == signal.SIGINT]

    def _verdict(self) -> Verdict | None:
        codes, ended = self._relay.codes, self._ledger.endings()
        if (lost := self._relay.lost(self._limit / 2)) is not None:
            return Verdict(1, f"{lost}, so the job was ended.")
        if ended.get(0, 0) > 0:
            # The lead has shown its own traceback. It is left to close its files.
            return Verdict(ended[0], self._cause_on_other_nodes(ended[0])) if 0 in codes else None
        if (notes := self._ledger.first_disagreement()) is not None and (verdict := self._parted(notes)) is not None:
            return verdict
        for rank in self._processes.keys() & codes.keys():
            if rank not in ended and (codes[rank] or self._is_behind(rank)) and (verdict := self._died(rank)):
                return verdict
        failed = [rank for rank in self._processes if ended.get(rank)]
        if failed and self._has_lasted("failure", _SECONDS_TO_CATCH_UP):
            return self._failed_alone(failed[0], ended[failed[0]])
        if self._now > self._examined + _SECONDS_PER_EXAMINATION and (verdict := self._examine(ended)) is not None:
            return verdict
        if 0 in codes and len(ended) == self._ledger.ranks and self._has_lasted("lead's exit", _SECONDS_TO_CATCH_UP):
            return Verdict(_as_status(codes[0]))  # nothing that the others still do can matter
        is_over = len(codes) == self._ledger.ranks and self._relay.network.node == 0
        return Verdict(_as_status(codes[0])) if is_over and self._all_ended_well(ended) else None

    def _all_ended_well(self, ended: dict[int, int]) -> bool:
        """If not, the node that knows why has a moment to say so."""
        is_well = all(rank in ended for rank in self._relay.codes) and not any(ended.values())
        return is_well or self._has_lasted("all exited", 2)

    def _cause_on_other_nodes(self, status: int) -> str:
        return "" if 0 in self._processes else f"the script ended with status {status}; node 0 shows its output."

    def _is_behind(self, rank: int) -> bool:
        """A script may end with `os._exit(0)`, which is a fault only if it does so on some ranks."""
        return max(map(self._ledger.latest, range(self._ledger.ranks))) > self._ledger.latest(rank)

    def _parted(self, notes: dict[int, Note]) -> Verdict | None:
        if failed := [rank for rank, note in notes.items() if note.status > 0]:
            is_ours = failed[0] in self._processes and failed[0] > 0
            return self._failed_alone(failed[0], notes[failed[0]].status) if is_ours else None
        if self._relay.network.has_nodes and not self._has_lasted("parting", 0.2):  # for the news of failed kernels
            return None
        lines = ["the ranks no longer compute the same thing, so the job was ended."]
        for rank, note in notes.items():
            lines.append(f"  rank {rank} {f'is at {_line(note.line)}' if note.status == RUNNING else _AT_END}")
        failures = {rank: self._relay.failure(rank) for rank in notes}
        if len(set(failures.values())) == 1:
            return Verdict(1, "\n".join([*lines, CAUSES]))
        for rank, text in failures.items():
            lines += [f"Only some ranks had an error, and the script went on. On rank {rank}, {text}"] * bool(text)
        return Verdict(1, "\n".join(lines))

    def _failed_alone(self, rank: int, status: int) -> Verdict:
        cause = f"only rank {rank} is known to have failed like this, so the job was ended."
        if 0 not in self._processes:
            sys.stderr.write(self._log(rank))
        return Verdict(status, cause, self._log(rank))

    def _died(self, rank: int) -> Verdict | None:
        code = self._relay.codes[rank]
        # The lead may be about to do the same, and to say why. And mismatched collectives can crash gloo.
        if rank and code != -signal.SIGKILL and not self._has_lasted(("death", rank), 1):
            return None
        log = "".join(self._log(rank).splitlines(keepends=True)[-_CRASH_LINES:])
        if code >= 0:
            return Verdict(
                code or 1, f"rank {rank} exited with status {code} before the script's end, so the job was ended.", log
            )
        hint = " The system does that when it runs out of memory." if code == -signal.SIGKILL else ""
        return Verdict(
            _as_status(code), f"rank {rank} was ended by signal {-code} ({signal.strsignal(-code)}).{hint}", log
        )

    def _examine(self, ended: dict[int, int]) -> Verdict | None:
        seconds, self._examined = self._now - self._examined, self._now
        alive = {rank: process.pid for rank, process in self._processes.items() if rank not in self._relay.codes}
        if self._memory is not None and (warning := memory_warning(alive.values(), self._memory)) is not None:
            self._memory = None
            _say(warning)
        for rank in range(self._ledger.ranks):
            if (count := self._ledger.get(rank, Field.WAITING)) != self._waits.get(rank, (0, 0))[0]:
                self._waits[rank] = count, self._now
        self._waiting = {rank for rank, (_, when) in self._waits.items() if self._now < when + _SECONDS_STILL_WAITING}
        for rank, pid in alive.items():
            self._trim_log(rank)
            if (verdict := self._stalled(rank, pid, seconds, has_ended=rank in ended)) is not None:
                return verdict
        self._signals = [each for each in self._signals if each[2] == self._interruptions()]
        for number, when, _ in self._signals:
            if self._now > when + self._limit:
                cause = (
                    f"signal {number} ({signal.strsignal(number)}) could not reach the script, so the job was ended."
                )
                return Verdict(128 + number, cause)
        return None

    def _stalled(self, rank: int, pid: int, seconds: float, *, has_ended: bool) -> Verdict | None:
        ledger, lag = self._ledger, self._lags[rank]
        is_awaited = self._is_behind(rank) or bool(self._waiting)
        excuse = ALWAYS if rank == 0 and is_output_blocked() else ledger.get(rank, Field.EXCUSED)
        is_free = not (has_ended or rank in self._waiting or excuse == ALWAYS)
        # A rank that is further on than another is itself waiting.
        is_last = ledger.latest(rank) == min(map(ledger.latest, range(ledger.ranks)))
        progress = ledger.latest(rank), ledger.get(rank, Field.TOLD)
        stopped = (lag.stopped_seconds + seconds) * is_stopped(pid)
        if is_awaited and is_free and is_last and lag.since == progress:
            lag.grow(pid, seconds)
        else:
            lag = self._lags[rank] = _Lag()
        lag.since, lag.stopped_seconds = progress, stopped
        place = f" near {_line(seen)}" if (seen := ledger.whereabouts(rank)) else ""
        if stopped > self._limit / 3:
            return Verdict(1, f"rank {rank} has stalled{place}: a signal has stopped it, so the job was ended.")
        if not (lag.idle_seconds > self._limit if excuse else lag.is_stall(self._limit)):
            return None
        return Verdict(
            1,
            f"rank {rank} has stalled{place}: the others have waited {lag.seconds:.0f} seconds for it, so the job was "
            "ended. If such waits are in order, raise ABREAST_STALL_SECONDS.",
        )

    def _log(self, rank: int) -> str:
        path = log_path(self._folder, rank)
        return path.read_text(errors="replace") if rank and path.exists() else ""

    def _trim_log(self, rank: int) -> None:
        """Only a log's end is ever shown, and a week of progress bars must not fill the disk."""
        with contextlib.suppress(FileNotFoundError):
            if log_path(self._folder, rank).stat().st_size > _MOST_LOG_BYTES:
                os.truncate(log_path(self._folder, rank), 0)


_AT_END = "reached the script's end"


def _as_status(code: int) -> int:
    return 128 - code if code < 0 else code


def _line(text: str) -> Line:
    file, _, number = text.rpartition(":")
    return Line(file, int(number) if number.isdecimal() else 0)


def _say(message: str) -> None:
    with contextlib.suppress(OSError):  # stderr may be on the disk that is full
        print("abreast:", "\n".join(map(printable, message.splitlines())), file=sys.stderr, flush=True)
