"""A trace's allocations, replayed through a device's allocator."""

from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from abreast._ops.costs.allocator import Block, CachingAllocator, ExpandableAllocator, OutOfMemory, PlainAllocator
from abreast._ops.costs.card_models import Card
from abreast._tools.plan.tracing.trace import Trace

ROOMY = 0.75  # of the budget. A script that applies a remedy may leave other gaps in memory than its trace.
EXPANDABLE = "PYTORCH_ALLOC_CONF=expandable_segments:True"
_MOST_RESERVED = 1.5  # times what is allocated
_ROOMS = 1.1, 1.25, 1.5, 2


class Budget(NamedTuple):
    card: Card
    ranks: int = 1
    is_expandable: bool = False  # whether the allocator's segments are

    @property
    def nbytes(self) -> int:
        return self.card.usable_bytes(self.ranks)

    def allocator(self, limit: float) -> PlainAllocator:
        if self.card.is_cpu:
            return PlainAllocator(limit)
        return ExpandableAllocator(limit) if self.is_expandable else CachingAllocator(limit)


class Peak(NamedTuple):
    allocated: int
    reserved: int
    between_operators: int  # leaves out the scratch that kernels take
    at: int  # the index of the operation
    fits: bool
    runs_out_at: int | None = None  # the operation


def peak_of(trace: Trace, budget: Budget) -> Peak:
    """Where the run does not fit, the figures are those of a card with room to spare."""
    reached: list[int] = []
    try:
        return _replay(trace, budget.allocator(budget.nbytes), reached)
    except OutOfMemory:
        runs_out_at = len(reached)
    peak = _replay(trace, budget.allocator(float("inf")))
    # Tensors that keep growing leave every smaller block in the cache, which only a full card makes it give back.
    for room in _ROOMS if peak.reserved > _MOST_RESERVED * peak.allocated else ():
        with suppress(OutOfMemory):
            peak = _replay(trace, budget.allocator(room * max(peak.allocated, budget.nbytes)))
            break
    return peak._replace(fits=False, runs_out_at=runs_out_at)


def fits(trace: Trace, budget: Budget) -> bool:
    try:
        return _replay(trace, budget.allocator(budget.nbytes)).fits
    except OutOfMemory:
        return False


def highs_of(trace: Trace, budget: Budget) -> list[int]:
    """The most that is allocated during each operation."""
    highs: list[int] = []
    _replay(trace, budget.allocator(float("inf")), highs)
    return highs


def _replay(trace: Trace, allocator: PlainAllocator, highs: list[int] | None = None) -> Peak:
    born: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for storage in trace.storages:
        if storage.nbytes:
            born[storage.born].append((storage.nbytes, storage.dies))
    dying: dict[int, list[Block]] = defaultdict(list)
    emptied = set(trace.cache_emptied_at)
    most = most_reserved = most_between = peak_at = 0
    for at, operation in enumerate(trace.operations):
        for block in dying.pop(at, ()):
            allocator.free(block)
        if at in emptied:
            allocator.empty_cache()
        scratch = operation.call.scratch
        held = [allocator.allocate(nbytes) for nbytes in scratch.held]
        for nbytes, dies in born.get(at, ()):
            dying[dies].append(allocator.allocate(nbytes))
        highest = allocator.allocated
        for nbytes in scratch.passing:
            block = allocator.allocate(nbytes)
            highest = max(highest, allocator.allocated)
            most_reserved = max(most_reserved, allocator.reserved)
            allocator.free(block)
        most_reserved = max(most_reserved, allocator.reserved)
        for block in held:
            allocator.free(block)
        most_between = max(most_between, allocator.allocated)
        if highs is not None:
            highs.append(highest)
        if highest >= most:
            most, peak_at = highest, at
    return Peak(most, most_reserved, most_between, peak_at, True)
