"""What a run did to one device's memory: its operators in order, and the storages that they read, wrote and made.

Views are not operators here. Each argument is given by its layout and its place in a storage, which is enough to call
the operator again.
"""

import enum
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from abreast._frames import Line

NEVER = 2**62  # when a storage dies that outlives the trace


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Of a dense copy."""
        return self.numel * self.dtype.itemsize

    @property
    def extent(self) -> int:
        """The bytes from its first element to its last."""
        last = sum((length - 1) * step for length, step in zip(self.shape, self.stride, strict=True))
        return (last + 1) * self.dtype.itemsize if self.numel else 0

    def is_packed(self, order: tuple[int, ...] | None = None) -> bool:
        """Whether it is contiguous, with its axes taken in this order."""
        expected = 1
        for axis in reversed(order or range(len(self.shape))):
            if self.shape[axis] != 1 and self.stride[axis] != expected:
                return False
            expected *= self.shape[axis]
        return True

    @property
    def is_channels_last(self) -> bool:
        axes = len(self.shape)
        return axes in (4, 5) and self.is_packed((0, *range(2, axes), 1)) and not self.is_packed()


class Scratch(NamedTuple):
    """The bytes that a kernel takes and gives back."""

    held: tuple[int, ...] = ()  # from before its results are made until it ends
    passing: tuple[int, ...] = ()  # after its results are made, one at a time


@dataclass(eq=False, slots=True)
class Call:
    """An operator and the layouts of its arguments. Operations that agree in these share one."""

    operator: str  # such as "aten.mm.default"
    arguments: dict[str, Any]  # by name, with a Layout for each tensor
    results: tuple[Layout | None, ...]
    is_random: bool = False
    flops: int = 0  # of products, convolutions and attention
    scratch: Scratch = field(default_factory=Scratch)

    @property
    def name(self) -> str:
        return self.operator.split(".")[1]

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    @property
    def tensors(self) -> list[Layout]:
        return list(layouts_in(tuple(self.arguments.values())))


def layouts_in(value: Any) -> Iterator[Layout]:
    if isinstance(value, Layout):
        yield value
    elif isinstance(value, tuple):
        for each in value:
            yield from layouts_in(each)


class Phase(enum.StrEnum):
    FORWARD = "forward"  # and whatever else the script does between the other phases
    BACKWARD = "backward"
    RECOMPUTATION = "recomputation"
    OPTIMIZER = "optimizer"


class Kind(enum.StrEnum):
    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer_state"
    ACTIVATIONS = "activations"
    TEMPORARIES = "temporaries"
    OTHER = "other"  # what the script put on the card before it began to train


class Site(NamedTuple):
    """Where work comes from. That of a backward operator is its forward's."""

    line: Line
    module: str


class Operation(NamedTuple):
    call: Call
    reads: tuple[int | None, ...]  # the storage of each of `call.tensors`, or None for one on the host
    offsets: tuple[int, ...]  # and its offset there, in elements
    writes: tuple[int, ...]  # the storages that it changes in place
    makes: tuple[int | None, ...]  # the new storage of each of `call.results`
    site: Site
    phase: Phase
    step: int  # how many optimizer steps had ended


@dataclass(slots=True)
class Storage:
    nbytes: int
    layout: Layout  # of the tensor that it was made for
    site: Site
    born: int  # the index of the operation that it was made by, or before
    dies: int = NEVER  # the index of the first operation that runs without it
    kind: Kind = Kind.TEMPORARIES


class Module(NamedTuple):
    name: str  # with its outermost module's class first, as in "UNet.down.0"
    class_name: str
    is_leaf: bool


@dataclass
class Trace:
    operations: list[Operation]
    storages: list[Storage]
    modules: dict[str, Module] = field(default_factory=dict)  # those that were called
    cache_emptied_at: tuple[int, ...] = ()

    @property
    def flops(self) -> int:
        """Of the last step that computed any."""
        by_step: Counter[int] = Counter()
        for each in self.operations:
            by_step[each.step] += each.call.flops
        return by_step[max(+by_step, default=0)]
