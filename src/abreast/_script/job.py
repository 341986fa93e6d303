"""What the launcher tells its ranks."""

import hashlib
import importlib.util
import pickle
import shlex
import signal
import sys
import zlib
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from abreast._errors import UsageError
from abreast._fit.budget import Fit
from abreast._frames import printable

if TYPE_CHECKING:
    from abreast._devices.network import Network
    from abreast._devices.ranks import Ranks

PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class Program:
    """What would follow `python` on a command line."""

    target: str
    arguments: tuple[str, ...] = ()
    is_module: bool = False

    @property
    def command(self) -> str:
        return shlex.join(["-m"] * self.is_module + [self.target, *self.arguments])

    def check(self) -> None:
        shown = printable(self.target)
        if self.is_module:
            package = self.target.partition(".")[0]
            if not package or not (
                PathFinder.find_spec(package, [str(Path.cwd())]) or importlib.util.find_spec(package)
            ):
                raise UsageError(f"{sys.executable} has no module named '{shown}': check the name, or install it.")
        elif Path(self.target).is_dir():
            raise UsageError(f"'{shown}' is a folder: name the script in it, or run a package with -m.")
        elif not Path(self.target).is_file():
            raise UsageError(f"there is no file '{shown}': give the script's path as you would give it to python.")


class Harness(Protocol):
    """Runs a rank's program for a command that studies it."""

    def surroundings(self) -> AbstractContextManager[object]:
        """Patches that lie beneath the rank's own, which take them for the real system."""

    def execute(self, program: Program, ranks: "Ranks") -> None: ...


@dataclass(frozen=True)
class Job:
    program: Program
    network: "Network"
    cards: tuple[str, ...] = ()  # the CUDA_VISIBLE_DEVICES of each rank of this node, or none for ranks on the CPU
    same_dropout: bool = False
    simulate: bool = False  # each rank has one virtual card, and no real one
    harness: Harness | None = None
    shard: bool = False  # each rank holds a share of the weights, their gradients and the optimizer's state
    fit: Fit | None = None

    @property
    def ranks(self) -> int:
        return self.network.ranks

    @property
    def seed(self) -> int:
        """For a script that sets none."""
        return zlib.crc32(hashlib.sha256(self.network.secret).digest())

    @property
    def uses_nccl(self) -> bool:
        """NCCL refuses two ranks on one card."""
        return self.ranks > 1 and len(set(self.cards)) == len(self.cards) > 0

    @property
    def compiles_split(self) -> bool:
        return self.ranks > 1 and not (self.shard or self.simulate or self.harness)

    @property
    def description(self) -> str:
        cards = self.ranks if self.uses_nccl else len(set(self.cards))
        devices = "virtual GPUs" if self.simulate else f"{cards} GPU{'s' * (cards > 1)}" if cards else "the CPU"
        return f"{self.ranks} ranks on {devices}" + f", in {len(self.network.counts)} nodes" * self.network.has_nodes

    def save(self, folder: Path) -> None:
        (folder / "job").write_bytes(pickle.dumps(self))

    @staticmethod
    def load(folder: Path) -> "Job":
        job: Job = pickle.loads((folder / "job").read_bytes())
        return job


def out_of_memory_path(folder: Path) -> Path:
    """It is there if a rank ended for want of memory."""
    return folder / "out-of-memory"


def log_path(folder: Path, rank: int) -> Path:
    """The stderr of a rank other than the lead."""
    return folder / f"stderr-{rank}"
