"""What Linux says about the ranks' processes. Elsewhere they always seem busy, and memory seems plentiful."""

import contextlib
import math
import os
import select
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from abreast._errors import UsageError
from abreast._frames import printable

_STALL_VARIABLE = "ABREAST_STALL_SECONDS"
_STALL_SECONDS = 30
_LEAST_BUSY_SHARE = 0.1  # of a core; a rank that only waits takes far less
_LEAST_BUSY_BYTES = 1 << 20  # read or written in a second
_MOST_MEMORY_SHARE = 0.5
_PROC = Path("/proc")


def stall_seconds() -> float:
    given = os.environ.get(_STALL_VARIABLE) or str(_STALL_SECONDS)
    with contextlib.suppress(ValueError):
        if float(given) >= 0:
            return float(given) or math.inf
    raise UsageError(f"{_STALL_VARIABLE}={printable(given)} is not a number of seconds: give one, or 0 for no limit.")


def _status(pid: int | str) -> list[str]:
    """From the state on."""
    with contextlib.suppress(OSError):
        return (_PROC / str(pid) / "stat").read_text(errors="replace").rpartition(")")[2].split()
    return []


def is_stopped(pid: int) -> bool:
    return _status(pid)[:1] == ["T"]


class Effort(NamedTuple):
    """What a rank and its children have done so far."""

    seconds: float
    nbytes: int
    is_held: bool  # by a disk or a debugger

    @classmethod
    def of(cls, group: int) -> "Effort":
        ticks, nbytes, states = 0, 0, set()
        for folder in _PROC.glob("[0-9]*"):
            if (status := _status(folder.name)) and int(status[2]) == group:
                ticks += sum(map(int, status[11:15]))
                states.add(status[0])
                with contextlib.suppress(OSError):
                    nbytes += sum(int(line.split()[1]) for line in (folder / "io").read_text().splitlines()[:2])
        return cls(ticks / os.sysconf("SC_CLK_TCK"), nbytes, not states or bool(states & {"D", "t"}))

    def was_idle_since(self, earlier: "Effort", seconds: float) -> bool:
        computed = abs(self.seconds - earlier.seconds) > _LEAST_BUSY_SHARE * seconds
        return not (self.is_held or computed or abs(self.nbytes - earlier.nbytes) > _LEAST_BUSY_BYTES * seconds)


def _kibibytes(path: Path, name: str) -> int | None:
    with contextlib.suppress(OSError, StopIteration):
        return next(int(line.split()[1]) for line in path.read_text().splitlines() if line.startswith(name)) << 10
    return None


def available_memory() -> float:
    """The machine's, or less under the limit of a container or a Slurm job."""
    limits: list[float] = [_kibibytes(_PROC / "meminfo", "MemAvailable") or math.inf]
    with contextlib.suppress(OSError):
        for line in (_PROC / "self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            root, file = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            for group in (Path(name), *Path(name).parents) if controllers in ("", "memory") else ():
                with contextlib.suppress(OSError, ValueError):  # "max" is no limit
                    limits.append(int(Path(f"/sys/fs/cgroup/{root}{group}/{file}").read_text()))
    return min(limits)


def memory_warning(pids: Iterable[int], available: float) -> str | None:
    held = [_kibibytes(_PROC / str(pid) / "status", "RssAnon") or 0 for pid in pids]
    if len(held) < 2 or len(held) * max(held) < _MOST_MEMORY_SHARE * available:
        return None
    return (
        f"each rank holds its own copy of what the script loads: {len(held)} × {max(held) / 2**30:.1f} GiB so far, of "
        f"the {available / 2**30:.1f} GiB that this machine has for them. If that grows, the system will kill a rank. "
        'Map the data from a file, as numpy.load(path, mmap_mode="r") does, or use fewer ranks.'
    )


def is_output_blocked() -> bool:
    """A pager or a paused terminal holds up the lead, whose output goes where this process's does."""
    with contextlib.suppress(OSError):
        return len(select.select([], [1, 2], [], 0)[1]) < 2
    return False
