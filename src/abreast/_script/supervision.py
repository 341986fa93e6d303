"""Watch the ranks, and end the job with its cause when one dies, fails alone or goes another way."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from subprocess import Popen, TimeoutExpired
from typing import Any

from abreast._devices.ledger import RUNNING, Ledger, Note
from abreast._devices.ranks import kernel_failure_path
from abreast._frames import Line, printable
from abreast._script.job import log_path

_POLL_SECONDS = 0.05
_SECONDS_TO_CATCH_UP = 10  # for the lead to reach an error that another rank has had
_MOST_LOG_BYTES = 1 << 20
_CRASH_LINES = 20


class Supervisor:
    def __init__(self, processes: Sequence[Popen[Any]], ledger: Ledger, folder: Path) -> None:
        self._processes = processes
        self._ledger = ledger
        self._folder = folder
        self._first_failure: float | None = None

    def wait(self) -> int:
        """Returns the job's exit status. Ranks may then still be running."""
        while (status := self._verdict()) is None:
            self._trim_logs()
            time.sleep(_POLL_SECONDS)
        return status

    def _verdict(self) -> int | None:
        codes = [process.poll() for process in self._processes]
        ended = self._ledger.endings()
        if ended.get(0, 0) > 0:
            # The lead has shown its own traceback. It is left to close its files.
            return None if codes[0] is None else ended[0]
        if (notes := self._ledger.first_disagreement()) is not None and (status := self._parted(notes)) is not None:
            return status
        for rank, code in enumerate(codes):
            if code is not None and rank not in ended and (code or self._others_wait_for(rank)):
                return self._died(rank, code)
        if failed := [rank for rank, status in ended.items() if status]:
            self._first_failure = self._first_failure or time.monotonic()
            if time.monotonic() > self._first_failure + _SECONDS_TO_CATCH_UP:
                return self._failed_alone(failed[0], ended[failed[0]])
        return None if None in codes else _as_status(codes[0] or 0)

    def _others_wait_for(self, rank: int) -> bool:
        """A script may end with `os._exit(0)`, which is a fault only if it does so on some ranks."""
        return max(map(self._ledger.latest, range(self._ledger.ranks))) > self._ledger.latest(rank)

    def _parted(self, notes: dict[int, Note]) -> int | None:
        if failed := [rank for rank, note in notes.items() if note.status > 0]:
            return None if failed[0] == 0 else self._failed_alone(failed[0], notes[failed[0]].status)
        lines = ["the ranks no longer compute the same thing, so the job was ended."]
        lines += [f"  rank {rank} {_place(note)}" for rank, note in notes.items()]
        failures = {rank: _text(kernel_failure_path(self._folder, rank)) for rank in notes}
        if len(set(failures.values())) > 1:
            lines += [
                f"Only some ranks had an error, and the script went on. On rank {rank}, {text}"
                for rank, text in failures.items()
                if text
            ]
        else:
            lines.append(
                "Something before these lines differs between processes: a generator with no seed, the clock, a "
                "process id, an input made with torch.empty, or a file that the script writes. Make it the same on all."
            )
        _say("\n".join(lines))
        return 1

    def _failed_alone(self, rank: int, status: int) -> int:
        sys.stderr.write(_text(log_path(self._folder, rank)))
        _say(f"only rank {rank} is known to have failed like this, so the job was ended.")
        return status

    def _died(self, rank: int, code: int) -> int:
        if rank and code > 0:  # the lead may be about to do the same, and to say why
            with contextlib.suppress(TimeoutExpired):
                if self._processes[0].wait(1) == code:
                    return code
        if rank:
            sys.stderr.writelines(_text(log_path(self._folder, rank)).splitlines(keepends=True)[-_CRASH_LINES:])
        if code >= 0:
            _say(f"rank {rank} exited with status {code} before the script's end, so the job was ended.")
        else:
            hint = " The system does that when it runs out of memory." if code == -signal.SIGKILL else ""
            _say(f"rank {rank} was ended by signal {-code} ({signal.strsignal(-code)}).{hint}")
        return _as_status(code) or 1

    def _trim_logs(self) -> None:
        """Only a log's end is ever shown, and a week of progress bars must not fill the disk."""
        for rank in range(1, len(self._processes)):
            with contextlib.suppress(FileNotFoundError):
                if log_path(self._folder, rank).stat().st_size > _MOST_LOG_BYTES:
                    os.truncate(log_path(self._folder, rank), 0)


def _as_status(code: int) -> int:
    return 128 - code if code < 0 else code


def _place(note: Note) -> str:
    if note.status != RUNNING:
        return "reached the script's end"
    file, _, number = note.line.rpartition(":")
    return f"is at {Line(file, int(number))}"


def _text(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""


def _say(message: str) -> None:
    print("abreast:", "\n".join(map(printable, message.splitlines())), file=sys.stderr, flush=True)
