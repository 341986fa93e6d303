"""A container, a scheduler or `ulimit` may allow this process far less than the machine has."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CONTROL_GROUPS = Path("/sys/fs/cgroup")


def _limited_groups(limit: str) -> Iterator[tuple[Path, list[int]]]:
    """This process's control group and those above it, where this limit is set."""
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip().lstrip("/"))
        for folder in (_CONTROL_GROUPS / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # "max" is no number
                yield folder, [int(word) for word in (folder / limit).read_text().split()]


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *(math.ceil(quota / period) for _, (quota, period) in _limited_groups("cpu.max"))])


def free_memory() -> int:
    free: int = psutil.virtual_memory().available
    for folder, (most,) in _limited_groups("memory.max"):
        used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        free = min(free, most - int(used["anon"]) - int(used["shmem"]))
    return free


def left_under_ulimits() -> list[int]:
    """In bytes, for each limit on memory that is set."""
    if not hasattr(psutil, "RLIMIT_DATA"):  # other systems enforce none
        return []
    process = psutil.Process()
    used = {psutil.RLIMIT_DATA: process.memory_info().data, psutil.RLIMIT_AS: process.memory_info().vms}
    return [most - nbytes for kind, nbytes in used.items() if (most := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY]


def peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":  # where `getrusage` would also count the process that has started this one
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
