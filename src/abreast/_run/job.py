"""The lead, its followers and the tools must agree on what is run, and on which devices."""

import importlib.util
import shlex
import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from abreast._base.errors import UsageError
from abreast._base.frames import printable
from abreast._base.replay_choice import When
from abreast._fit.budget import Fit


@dataclass(frozen=True)
class Program:
    """What would follow `python` on a command line."""

    target: str
    arguments: tuple[str, ...] = ()
    is_module: bool = False
    torchrun: bool = False  # whether it gets the variables that torchrun gives a single rank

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


@dataclass(frozen=True)
class Job:
    program: Program
    counts: tuple[int, ...]  # of each node's devices
    cards: tuple[int, ...] = ()  # that of each device of this node, or none for devices on the CPU
    same_dropout: bool = False
    simulate: bool = False  # each device is a virtual card
    shard: bool = False  # each device holds a share of the weights, their gradients and the optimizer's state
    fit: Fit | None = None
    replay: When = "auto"
    budget: int | None = None  # of each device, where sharding is enough for it and nothing need be fitted

    @property
    def ranks(self) -> int:
        return sum(self.counts)

    @property
    def uses_nccl(self) -> bool:
        """NCCL refuses two processes on one card."""
        return self.ranks > 1 and (self.simulate or len(set(self.cards)) == len(self.cards) > 0)

    @property
    def description(self) -> str:
        cards = self.ranks if self.uses_nccl else len(set(self.cards))
        devices = "virtual GPUs" if self.simulate else f"{cards} GPU{'s' * (cards > 1)}" if cards else "the CPU"
        return f"{self.ranks} ranks on {devices}" + f", in {len(self.counts)} nodes" * (len(self.counts) > 1)
