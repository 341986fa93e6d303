"""What each rank of a run does around the script."""

import hashlib
import itertools
import os
import pickle
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from torch.utils.data import get_worker_info

from abreast._devices.ranks import Ranks
from abreast._patching import patched
from abreast._script.execution import execute
from abreast._script.job import Program
from abreast._torch.modes import finish_importing
from abreast._unison.calls import Calls, standing_for
from abreast._verify.confinement import files_untouched
from abreast._verify.nudge import Nudge
from abreast._verify.recorder import Recorder
from abreast._verify.trackers import servers_untouched


@dataclass(frozen=True)
class Probe:
    scratch: Path
    steps: int
    nudge: int = 0  # in units of the last place

    @property
    def records_path(self) -> Path:
        return self.scratch / "records"

    def process_groups(self) -> list[int]:
        return [int(path.suffix[1:]) for path in self.scratch.glob("group.*")]

    @contextmanager
    def surroundings(self) -> Iterator[None]:
        (self.scratch / f"group.{os.getpid()}").touch()
        finish_importing()
        with files_untouched(self.scratch), servers_untouched(self.scratch), _repeatable_workers():
            yield

    def execute(self, program: Program, ranks: Ranks) -> None:
        def stop(*, has_ended: bool = False) -> NoReturn:
            """An exception could be caught, and would run the `finally` blocks that publish a finished model."""
            ranks.fingerprints.compare()
            assert Calls.current is not None
            with Calls.current.acting():
                records = recorder.records()
                records[-1].has_ended = has_ended
                if ranks.rank == 0:
                    self.records_path.write_bytes(pickle.dumps(records))
            os._exit(0 if ranks.finish(0) else 1)

        nudge = Nudge(self.nudge) if self.nudge else None
        recorder = Recorder(ranks, self.steps, stop, nudge)
        with recorder.installed(), nudge or nullcontext():
            try:
                execute(program)
            except SystemExit as ending:
                if ending.code or not ranks.is_own_process:
                    raise
        if ranks.is_own_process:
            stop(has_ended=True)


@contextmanager
def _repeatable_workers() -> Iterator[None]:
    """A job leaves its DataLoaders' workers the system's entropy, which would give each run other augmentations."""
    stock, draws = os.urandom, itertools.count()

    def urandom(size: int, /) -> bytes:
        # A worker's other threads draw whenever a batch is handed over, to authenticate the receiver.
        if (worker := get_worker_info()) is None or threading.current_thread() is not threading.main_thread():
            return stock(size)
        return hashlib.shake_256(f"{worker.seed} {next(draws)}".encode()).digest(size)

    replacement = standing_for(stock, urandom)
    with patched(os, urandom=replacement), patched(random, _urandom=replacement):
        yield
