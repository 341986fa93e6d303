"""Runs of one program that all have the same seeds, start from the real files, and leave nothing behind."""

import contextlib
import os
import pickle
import secrets
import signal
import sys
import tempfile
import threading
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from abreast._devices.network import Network
from abreast._errors import UsageError
from abreast._sandbox.landlock import confine_writes
from abreast._script.execution import end_with
from abreast._script.job import Job, Program
from abreast._script.launch import launch
from abreast._verify.probe import Probe
from abreast._verify.record import Record

_LINES_KEPT = 20
_BYTES_KEPT = 6000


class RunFailed(Exception):
    def __init__(self, status: int, last_output: str) -> None:
        self.status, self.last_output = status, last_output


@dataclass(frozen=True)
class Runs:
    program: Program
    steps: int
    cards: tuple[str, ...]
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)

    def job(self, ranks: int, probe: Probe | None = None, *, same_dropout: bool = True) -> Job:
        network = Network((ranks,), secret=self.secret)
        return Job(self.program, network, self.cards[:ranks], same_dropout=same_dropout, harness=probe)

    def run(self, ranks: int, *, nudge: int = 0, same_dropout: bool = True) -> list[Record]:
        with tempfile.TemporaryDirectory(prefix="abreast-", ignore_cleanup_errors=True) as name:
            probe, parent = Probe(Path(name).resolve(), self.steps, nudge), os.getpid()
            (probe.scratch / "output").touch()
            sys.stdout.flush()
            if (launcher := os.fork()) == 0:  # since confinement is for good
                _launch(self.job(ranks, probe, same_dropout=same_dropout), probe.scratch, parent)
            try:
                status = os.waitstatus_to_exitcode(os.waitpid(launcher, 0)[1])
            except BaseException:
                os.kill(launcher, signal.SIGKILL)
                raise
            finally:
                for group in probe.process_groups():  # with their workers and subprocesses
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(group, signal.SIGKILL)
            if status or not probe.records_path.exists():
                raise RunFailed(status, _last_lines(probe.scratch / "output"))
            records: list[Record] = pickle.loads(probe.records_path.read_bytes())
            return records


def _launch(job: Job, scratch: Path, parent: int) -> NoReturn:
    status = 1
    try:
        os.setsid()
        threading.Thread(target=end_with, args=[parent], name="abreast", daemon=True).start()
        for descriptor, path in enumerate([Path(os.devnull), scratch / "output", scratch / "output"]):
            os.dup2(os.open(path, os.O_RDWR | os.O_APPEND), descriptor)
        (scratch / "tmp").mkdir()
        os.environ["TMPDIR"] = tempfile.tempdir = str(scratch / "tmp")
        os.environ["TRITON_CACHE_DIR"] = str(scratch / "triton")  # a compiler writes there, past the overlay
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # compiled code draws other random numbers
        confine_writes([scratch, Path("/dev"), Path("/proc")])
        status = launch(job)
    except UsageError as error:
        os.write(2, f"abreast: {error}\n".encode(errors="replace"))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _last_lines(path: Path) -> str:
    with path.open("rb") as output:
        output.seek(max(0, output.seek(0, os.SEEK_END) - _BYTES_KEPT))
        return "\n".join(output.read().decode(errors="replace").splitlines()[-_LINES_KEPT:])
