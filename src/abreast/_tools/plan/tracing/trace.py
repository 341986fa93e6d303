"""What a run did to one device's memory: its operators in order, and the storages that they read, wrote and made.

Views are not operators here. Each argument is given by its layout and its place in a storage, which is enough to call
the operator again.
"""

import bisect
import enum
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from abreast._base.frames import Line
from abreast._ops.costs.layouts import KernelCall, Layout

NEVER = 2**62  # when a storage dies that outlives the trace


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
    CACHE = "cache"  # what the rounds of a loop of forwards add to, and the model reads again
    OTHER = "other"  # what the script put on the card before it began to train


class Site(NamedTuple):
    """Where work comes from. That of a backward operator is its forward's."""

    line: Line
    module: str


class Operation(NamedTuple):
    call: KernelCall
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

    def until(self, stop: int) -> "Trace":
        """Its first operations, with their storages."""
        storages = self.storages[: bisect.bisect_left(self.storages, stop, key=lambda each: each.born)]
        return replace(self, operations=self.operations[:stop], storages=storages)

    @property
    def flops(self) -> int:
        """Of the last step that computed any."""
        by_step: Counter[int] = Counter()
        for each in self.operations:
            by_step[each.step] += each.call.flops
        return by_step[max(+by_step, default=0)]
