"""Runs of one program that all have the same seeds, start from the real files, and leave nothing behind."""

import os
import secrets
from dataclasses import dataclass, field, replace
from pathlib import Path

from abreast._base.replay_choice import When
from abreast._comm.mirrors import CHECK_VARIABLE
from abreast._fit.budget import Fit
from abreast._run.child import Child, scratch_folder
from abreast._run.job import Job, Program
from abreast._tools.verify.probe import Probe
from abreast._tools.verify.record import Record


class RunFailed(Exception):
    def __init__(self, status: int, last_output: str) -> None:
        self.status, self.last_output = status, last_output


@dataclass(frozen=True)
class Runs:
    program: Program
    steps: int
    cards: tuple[int, ...]
    shard: bool = False  # these two are for several devices alone
    fit: Fit | None = None
    replay: When = "never"  # "auto" replays the last steps, and times the others
    simulate: bool = False
    seed: int = field(default_factory=lambda: secrets.randbits(32))

    def job(self, ranks: int) -> Job:
        job = Job(self.program, (ranks,), self.cards[:ranks], simulate=self.simulate, replay="never")
        return job if ranks == 1 else replace(job, shard=self.shard, fit=self.fit, replay=self.replay)

    def run(self, ranks: int, *, nudge: int = 0, tests_kernels: bool = False) -> list[Record]:
        with scratch_folder() as scratch:
            probe = Probe(scratch, self.job(ranks), self.seed, self.steps, nudge, tests_kernels)
            (scratch / "tmp").mkdir()
            records, status, output = Child(scratch).spawn(probe.run, self._environment(scratch)).outcome()
        if records is None:
            raise RunFailed(status if status >= 0 else 128 - status, output)
        return list(records)

    def _environment(self, scratch: Path) -> dict[str, str]:
        hash_seed = os.environ.get("PYTHONHASHSEED", "")
        return {
            **os.environ,
            "PYTHONHASHSEED": hash_seed if hash_seed.isdigit() else str(self.seed),  # sets must have one order
            "TMPDIR": str(scratch / "tmp"),
            "TRITON_CACHE_DIR": str(scratch / "triton"),  # a compiler writes there, past the overlay
            "PYTHONDONTWRITEBYTECODE": "1",
            "TORCHDYNAMO_DISABLE": "1",  # compiled code draws other random numbers
            CHECK_VARIABLE: "1",
        }
