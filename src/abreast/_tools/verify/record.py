"""Runs are made in processes of their own, so all that is compared must be kept in a small record."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from numpy.typing import NDArray


class Kind(Enum):
    LOSS = "loss"
    GRADIENT = "gradients"
    OUTPUT = "outputs"


class Part(Enum):
    KERNELS = "kernels on split tensors"
    COMMUNICATION = "communication, and waiting for followers"
    LOADING = "loading"
    OURS = "abreast's Python"
    OPTIMIZER = "the optimizer"
    REST = "the script's Python, autograd and whole operators"


class Sketch(NamedTuple):
    """A tensor in a few numbers. The distance between two sketches estimates that between their tensors."""

    sums: NDArray[Any]
    shape: tuple[int, ...]
    not_finite: int  # how many elements, which count as zeros in `sums`
    value: float | None  # of a single number


class Place(NamedTuple):
    """The same in every run of a script."""

    step: int
    kind: Kind
    event: int  # which backward pass, update or call of this kind
    position: int


class Reading(NamedTuple):
    name: str
    line: str
    sketch: Sketch


class Lap(NamedTuple):
    seconds: float
    parts: dict[Part, float] | None
    is_disturbed: bool  # by waiting for the card around every kernel


class Precision(NamedTuple):
    last_bit: float  # relative to 1
    name: str


class KernelTest(NamedTuple):
    """Of someone else's kernel, which ran whole for want of a rule."""

    name: str
    line: str
    rule: str | None  # the statement to add
    obstacle: str  # if there is none


@dataclass
class Record:
    name: str = ""  # of the model, where one program tries several
    readings: dict[Place, Reading] = field(default_factory=dict)
    laps: list[Lap] = field(default_factory=list)
    precision: Precision | None = None  # the coarsest that a nudged run met
    split_share: float = 0.0
    explanation: str = ""
    workers: int | None = None  # of the DataLoader that was waited for longest
    is_compiled: bool = False
    was_fitted: bool = False  # whether --fit had to do anything
    has_unknown_kernels: bool = False
    kernel_tests: list[KernelTest] = field(default_factory=list)
    has_ended: bool = False  # by itself, before it was stopped

    @property
    def steps(self) -> int:
        return max((place.step for place in self.readings), default=0)
