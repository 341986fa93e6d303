"""What the launcher tells its ranks."""

import importlib.util
import pickle
import secrets
import sys
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path

from abreast._errors import UsageError
from abreast._frames import printable


@dataclass(frozen=True)
class Program:
    """What would follow `python` on a command line."""

    target: str
    arguments: tuple[str, ...] = ()
    is_module: bool = False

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


@dataclass(frozen=True)
class Job:
    program: Program
    ranks: int
    cards: tuple[str, ...] = ()  # each rank's CUDA_VISIBLE_DEVICES, or none at all for ranks on the CPU
    same_dropout: bool = False
    simulate: bool = False  # each rank has one virtual card, and no real one
    seed: int = field(default_factory=lambda: secrets.randbits(32))  # for a script that sets none

    @property
    def uses_nccl(self) -> bool:
        """NCCL refuses two ranks on one card."""
        return len(set(self.cards)) == self.ranks > 1

    @property
    def description(self) -> str:
        if self.simulate:
            return f"{self.ranks} ranks on virtual GPUs"
        cards = len(set(self.cards))
        return f"{self.ranks} ranks on {f'{cards} GPU' + 's' * (cards > 1) if cards else 'the CPU'}"

    def save(self, folder: Path) -> None:
        (folder / "job").write_bytes(pickle.dumps(self))

    @staticmethod
    def load(folder: Path) -> "Job":
        job: Job = pickle.loads((folder / "job").read_bytes())
        return job


def log_path(folder: Path, rank: int) -> Path:
    """The stderr of a rank other than the lead."""
    return folder / f"stderr-{rank}"
