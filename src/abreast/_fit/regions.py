"""Runs of operators that treat rows alone, found by following one axis outward from a large value.

The axis may be the batch, or the queries of an attention: nothing here knows what it means. A value's rows are told by
its *period*, the bytes after which the axis starts again, as a split storage's are told by its bands.
"""

import functools
import heapq
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from abreast._base.geometry import Bands, Window, locate, resized
from abreast._fit.labels import MOST_SLICED, SLICED
from abreast._fit.tasks import Kernel, TaskList
from abreast._fit.tiles import TILE
from abreast._fit.work import View, Work
from abreast._ops.rules.notation import Held
from abreast._split.plans.choice import axis_of

_TINY = 16  # times smaller than what a region is to hide, such as a softmax's maxima


class Member(NamedTuple):
    """How one task takes part."""

    label: Hashable
    units: frozenset[int]  # the lengths of its tensors along its axis, in each period
    repeats: int
    operands: Sequence[int | None]  # the axis of each, or None if it is needed whole
    results: Sequence[int | None]  # None for a sum, or for what each chunk computes alike
    alike: Sequence[bool]
    reach: Fraction = Fraction(0)  # of the axis, by which it spoils a chunk's edges

    @property
    def sums(self) -> list[bool]:
        return [axis is None and not alike for axis, alike in zip(self.results, self.alike, strict=True)]


class Region:
    def __init__(self, program: TaskList) -> None:
        self._program = program
        self.members: dict[int, Member] = {}
        self.periods: dict[int, int] = {}  # of the values that its members make by rows
        self.length = 0  # the most chunks that it can be run in
        self.shortfall = 0  # the most rows that some value lacks of those, as `logits[:, :-1]` lacks one
        self._units: frozenset[int] = frozenset()
        self._row_bytes: dict[int, int] = {}
        self._alignments: dict[int, list[bool]] = {}

    def admit(self, at: int, label: Hashable, repeats: int) -> bool:
        task = self._program.tasks[at]
        work = task.action.work
        if (member := _member(work, label, repeats)) is None:
            return False
        units = self._units | member.units
        shortfall = max(units) - min(units)
        shortfall *= shortfall <= MOST_SLICED and min(units) > MOST_SLICED**2
        length = max(units) if shortfall else math.gcd(*units)
        if length < 2 or (not shortfall and (self.shortfall or label == SLICED)):
            return False
        periods, row_bytes = {}, {}
        for value, view, axis in zip(task.makes, work.results, member.results, strict=True):
            if axis is not None:
                periods[value] = period = period_of(view, axis, member)
                row_bytes[value] = view.window.stride[axis] * view.itemsize
                if not period or self._program.sizes[value] % period or _place(view, period) != (axis, repeats):
                    return False
        self.members[at] = member
        self.periods |= periods
        self._row_bytes |= row_bytes
        self.length, self.shortfall, self._units = length, shortfall, units
        return True

    def held(self, units: int, rows: int) -> int:
        """How many of an axis's units lie in a chunk of so many rows."""
        return rows - (self.length - units) if self.shortfall else units // self.length * rows

    def is_aligned(self, at: int, position: int) -> bool:
        """Whether a member needs only its own chunk of this operand."""
        task, member = self._program.tasks[at], self.members[at]
        value, view, axis = task.reads[position], task.action.work.views[position], member.operands[position]
        if (maker := self._program.makers.get(value)) not in self.members:
            return False
        if value not in self.periods:
            return self.members[maker].alike[self._program.tasks[maker].makes.index(value)] and axis is None
        if self.shortfall:
            if axis is None or view.window.stride[axis] * view.itemsize != self._row_bytes[value]:
                return False
            view = unsliced(view, self.periods[value])
        return _place(view, self.periods[value]) == (axis, member.repeats)

    def alignments(self, at: int) -> list[bool]:
        """Return `is_aligned` for each of a member's operands. It is cached, so the region must be fully grown."""
        if at not in self._alignments:
            self._alignments[at] = [self.is_aligned(at, each) for each in range(len(self._program.tasks[at].reads))]
        return self._alignments[at]

    def expel_misfits(self) -> None:
        """A chunk can write in place only to a chunk."""
        for at in sorted(self.members):
            task = self._program.tasks[at]
            is_sliced = task.writes_first and self.periods.get(task.reads[0]) != self.periods[task.makes[0]]
            if task.writes_first and task.reads[0] >= 0 and (is_sliced or not self.is_aligned(at, 0)):
                del self.members[at], self.periods[task.makes[0]]


def period_of(view: View, axis: int, member: Member) -> int:
    return view.window.stride[axis] * view.window.size[axis] // member.repeats * view.itemsize


@functools.lru_cache(maxsize=1 << 14)
def unsliced(view: View, period: int) -> View:
    """With the few rows that a slice has taken off the axis that runs through the period."""
    size, stride, offset = view.window
    elements = period // view.itemsize
    inner = [axis for axis, step in enumerate(stride) if size[axis] > 1 and step % elements]
    axis = max(inner, key=stride.__getitem__, default=None)
    if axis is None or elements % stride[axis]:
        return view
    rows, first = elements // stride[axis], offset % elements // stride[axis]
    if not 0 < rows - size[axis] <= MOST_SLICED or first + size[axis] > rows:
        return view
    return view._replace(window=Window(resized(size, axis, rows), stride, offset - first * stride[axis]))


@functools.lru_cache(maxsize=1 << 14)
def _place(view: View, period: int) -> tuple[int, int] | None:
    """The axis that runs through the period, and how many times it does."""
    found = locate(view.window, view.itemsize, Bands((0, period), 1))
    return None if found is None else (found[0], found[1].repeats)


@functools.lru_cache(maxsize=1 << 12)
def _member(work: Work, label: Hashable, repeats: int) -> Member | None:
    labelling = work.labelling
    assert labelling is not None
    axes = [axis_of(term, label) for term in (*labelling.operands, *labelling.results)]
    views = [*work.views, *work.results]
    # `cat` passes over a tensor of shape [0].
    axes = [None if view.window.size == (0,) else axis for axis, view in zip(axes, views, strict=True)]
    if any(axis is not None and axis >= len(view.window.size) for axis, view in zip(axes, views, strict=True)):
        return None
    lengths = [1 if axis is None else view.window.size[axis] for axis, view in zip(axes, views, strict=True)]
    length, count = max(lengths), len(work.views)
    if label in (TILE, SLICED):
        units = frozenset(each for each, axis in zip(lengths, axes, strict=True) if axis is not None)
        reach = labelling.reach or 0 if label == TILE else length - min(units)
        member = Member(
            label, units, 1, axes[:count], axes[count:], [False] * len(work.results), Fraction(reach, length)
        )
        return member if repeats == 1 else None
    if length % repeats or any(each not in (1, length) for each in lengths):
        return None
    for name, labels in labelling.sizes.items():
        size, axis = work.arguments[name], axis_of(labels, label)
        if axis is not None and (size if isinstance(size, int) else size[axis]) != length:
            return None
    alike = [isinstance(term, Held) for term in labelling.results]
    for axis, each, is_alike in zip(axes[count:], lengths[count:], alike, strict=True):
        is_sum = axis is None and not is_alike
        if (is_sum and (work.writes_first or not labelling.can_sum)) or (axis is not None and each != length):
            return None
    axes = [axis if each == length else None for axis, each in zip(axes, lengths, strict=True)]
    return Member(label, frozenset([length // repeats]), repeats, axes[:count], axes[count:], alike)


class Finder:
    """Of regions among the tasks that lead to what is required."""

    def __init__(self, program: TaskList) -> None:
        self._program = program
        self.relevant = program.ancestry(program.required, ())
        self.readers: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        self._free: set[int] = set()
        for at in self.relevant:
            for position, value in enumerate(program.tasks[at].reads):
                self.readers[value].append((at, position))

    def regions(self, largest: int, most_scratch: int) -> list[Region]:
        """Those that hide values of more than `largest` bytes, and lone tasks whose kernels take too much scratch."""
        tasks, sizes = self._program.tasks, self._program.sizes
        self._free = {at for at in self.relevant if _is_divisible(tasks[at].action)}
        found = []
        for at in sorted(self._free, key=lambda at: -max(sizes[value] for value in tasks[at].makes)):
            is_large = any(sizes[value] > largest for value in tasks[at].makes)
            if at in self._free and (is_large or tasks[at].scratch > most_scratch):
                options = [self._grown(at, label, largest if is_large else math.inf) for label in self._labels(at)]
                best = min(filter(None, options), key=lambda region: -self._hidden(region, largest), default=None)
                if best is not None and (self._hidden(best, largest) > 0 or tasks[at].scratch > most_scratch):
                    self._free -= best.members.keys()
                    found.append(best)
                elif best is not None and not largest:
                    self._free -= best.members.keys()
        return found

    def _labels(self, at: int) -> Iterator[Hashable]:
        """The outermost in memory first."""
        task = self._program.tasks[at]
        work, sizes = task.action.work, [self._program.sizes[value] for value in task.makes]
        pairs = [(work.results[at], work.labelling.results[at]) for at in [sizes.index(max(sizes))]]
        pairs += zip(work.views[:1], work.labelling.operands, strict=False)
        seen: set[Hashable] = {None}
        for view, term in pairs:
            labels = [] if isinstance(term, Held) else zip(view.window.stride, view.window.size, term, strict=False)
            for _, length, label in sorted(labels, key=lambda each: -each[0]):
                if length > 1 and label not in seen:
                    seen.add(label)
                    yield label

    def _hidden(self, region: Region, largest: int) -> int:
        """The bytes of large values that need never be whole."""
        return sum(
            self._program.sizes[value]
            for value in region.periods
            if self._program.sizes[value] > largest
            and all(at in region.members and region.is_aligned(at, position) for at, position in self.readers[value])
        )

    def _grown(self, seed: int, label: Hashable, largest: float) -> Region | None:
        program, region = self._program, Region(self._program)
        tasks, sizes = program.tasks, program.sizes
        if not region.admit(seed, label, 1):
            return None
        waiting: list[tuple[int, int, int]] = []
        seen: set[int] = set()

        def spread_from(at: int) -> None:
            task, member = tasks[at], region.members[at]
            for value, view, axis in zip(task.reads, task.action.work.views, member.operands, strict=True):
                if axis is not None and value in program.makers and view.window.stride[axis] and sizes[value] > largest:
                    # The view may be a slice, which lacks a few rows of the period.
                    period, row = period_of(view, axis, member), view.window.stride[axis] * view.itemsize
                    periods = (period + lacking * row for lacking in range(MOST_SLICED + 1))
                    period = next((each for each in periods if not sizes[value] % each), period)
                    heapq.heappush(waiting, (-sizes[value], value, period))
            for value in task.makes:
                if value in region.periods and not largest / _TINY < sizes[value] <= largest < math.inf:
                    heapq.heappush(waiting, (-sizes[value], value, region.periods[value]))

        def offer(at: int, view: View, term: object, period: int) -> None:
            place = _place(unsliced(view, period), period)
            if place is None or isinstance(term, Held):
                return
            assert isinstance(term, Sequence)
            if place[0] < len(term) and term[place[0]] is not None and region.admit(at, term[place[0]], place[1]):
                spread_from(at)

        if largest < math.inf:
            spread_from(seed)
        while waiting:
            _, value, period = heapq.heappop(waiting)
            if value in seen:
                continue
            maker = program.makers[value]
            if maker in self._free and maker not in region.members:
                work, position = tasks[maker].action.work, tasks[maker].makes.index(value)
                offer(maker, work.results[position], work.labelling.results[position], period)
            if value not in region.periods:
                continue
            seen.add(value)
            for at, position in self.readers[value]:
                is_drawn_in = sizes[value] > largest or all(sizes[each] <= largest / _TINY for each in tasks[at].makes)
                if is_drawn_in and at in self._free and at not in region.members:
                    work = tasks[at].action.work
                    offer(at, work.views[position], work.labelling.operands[position], region.periods[value])
        region.expel_misfits()
        return region


def _is_divisible(action: object) -> bool:
    return isinstance(action, Kernel) and not action.is_whole and action.work.labelling is not None
