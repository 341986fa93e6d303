"""What makes N ranks look like one process: one set of streams, and no sign of a launcher."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from abreast._errors import UsageError
from abreast._frames import user_line
from abreast._patching import patched

# A cluster may have set these for abreast's own process.
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_ERROR_FILE")


class _NoInput(io.RawIOBase):
    """Input reaches only the lead. An empty stream would let the others go on with other data."""

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 0

    def readinto(self, buffer: Any) -> NoReturn:
        raise UsageError(f"{user_line()} reads standard input, which ranks cannot share: use a file or an argument.")


@contextmanager
def lead_streams(rank: int, log: Path) -> Iterator[None]:
    """The other ranks' descriptors stay redirected, since a process still prints while it exits."""
    if rank == 0:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # the launcher may have to kill this process
        yield
        return
    for descriptor, path in enumerate([os.devnull, os.devnull, str(log)]):
        opened = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        os.dup2(opened, descriptor)
        os.close(opened)
    with patched(sys, stdin=io.TextIOWrapper(io.BufferedReader(_NoInput()))):
        yield


def _refuse_process_group(*args: object, **kwargs: object) -> NoReturn:
    raise UsageError(
        f"{user_line()} calls init_process_group, but `abreast run` takes a script for one process: "
        "turn off the script's distributed mode, or start it with torchrun."
    )


@contextmanager
def hidden_launcher() -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in _LAUNCHER_VARIABLES if name in os.environ}
    try:
        with (
            patched(dist, init_process_group=_refuse_process_group),
            patched(dist.distributed_c10d, init_process_group=_refuse_process_group),
        ):
            yield
    finally:
        os.environ.update(hidden)
