"""A region becomes passes: loops over chunks, each of which computes all that it can without waiting for a whole.

A mean loss lets forward and backward share one pass, as in gradient accumulation. A loss that pairs the rows, or a
BatchNorm, needs all of them first, and so a later pass recomputes what it takes from an earlier one.
"""

import dataclasses
import functools
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

import torch

from abreast._base.geometry import Cut, Window, is_dense, local_window, packed, resized
from abreast._fit.regions import Finder, Member, Region, unsliced
from abreast._fit.tasks import BLANK, Kernel, Task, TaskList, plainly, scratch_for
from abreast._fit.tiles import TILE
from abreast._fit.work import View, Work, describe, rates_of
from abreast._ops.operators import aten, operator_of
from abreast._split.layout import Element
from abreast._split.storage import summed_as

COPY = -1  # in place of a recorded call, for a copy that a pass needs
Margins = tuple[int, int]  # the rows of a chunk's halo, before it and after


class Output(NamedTuple):
    view: View
    nbytes: int
    period: int | None  # None for a sum, or for what each chunk computes alike
    is_sum: bool
    units: int  # in a period


class Emit(NamedTuple):
    """A chunk's share of one of its pass's results."""

    position: int


class Input(NamedTuple):
    value: int  # within the body
    position: int  # among what the pass reads
    view: View
    step: int  # the elements from one row of the pass to the next


class Body(NamedTuple):
    """What a pass does with one chunk."""

    program: TaskList
    inputs: list[Input]
    margins: Margins


class Pass:
    def __init__(self, program: TaskList, region: Region, makes: Sequence[int], given: frozenset[int]) -> None:
        """It runs as much of the region as it takes to make some values from those that are `given` whole."""
        self._program, self._region, self._given = program, region, given
        self.length, self.shortfall = region.length, region.shortfall
        self.makes = makes
        self._members, self.shared = _ancestry(program, region, makes, given)
        self.reads: list[int] = list(
            dict.fromkeys(
                value
                for at in self._members
                for position, value in enumerate(program.tasks[at].reads)
                if value != BLANK and not self._is_inner(at, position)
            )
        )
        self.outputs = list(map(self._output, makes))
        self.seconds = program.seconds(self._members)
        self.rates = rates_of(program.tasks[self._members[0]].action.work.card)
        # Half-precision sums are added up in a wider type.
        self.scratch = sum(
            each.nbytes * summed_as(each.view.element.dtype).itemsize // each.view.itemsize
            for each in self.outputs
            if each.is_sum and summed_as(each.view.element.dtype) is not each.view.element.dtype
        )
        self._bodies: dict[tuple[int, Margins], Body] = {}
        self._variants: dict[tuple[frozenset[int], frozenset[int]], Pass] = {}

    def variant(self, makes: Iterable[int], checkpoints: Iterable[int]) -> "Pass":
        """Return the pass that makes other values, and reads these checkpoints in place of computing them."""
        key = makes, checkpoints = frozenset(makes), frozenset(self.shared.intersection(checkpoints))
        if not checkpoints and makes == set(self.makes):
            return self
        if key not in self._variants:
            self._variants[key] = Pass(self._program, self._region, sorted(makes), self._given | checkpoints)
        return self._variants[key]

    def seconds_within(self, room: int) -> float:
        """Estimate its time in the longest chunks that fit. Short ones take more calls, and are mostly halo."""
        if (fitting := self.length * max(room - self.scratch, 1) / max(self.whole_peak, 1)) >= self.length:
            return self.seconds
        rows = max(fitting - 2 * self.halo, 1)
        spread = (rows + 2 * self.halo) / rows
        spread *= max((1 + 2 * self.halo) / fitting, 1) ** 2 if self.halo else 1  # even one row would have to recompute
        return self.seconds * spread + self.length / rows * len(self._members) / self.rates.operators

    @functools.cached_property
    def whole_peak(self) -> int:
        """The bytes that it would take to run all rows as one chunk."""
        return plainly(self.body(self.length, (0, 0)).program).peak

    def seconds_to_emit(self, nbytes: int) -> float:
        return 1 / self.rates.operators + 3 * nbytes / self.rates.bytes

    @functools.cached_property
    def is_attention(self) -> bool:
        names = {self._program.tasks[at].action.work.operator.packet for at in self._members}
        return (
            not names.isdisjoint([aten.bmm, aten.baddbmm, aten.mm])
            and not names.isdisjoint([aten._softmax, aten._safe_softmax, aten._softmax_backward_data, aten.exp])
            and names.isdisjoint([aten.convolution, aten.addmm, aten.native_layer_norm, aten.embedding])
        )

    @functools.cached_property
    def has_stencils(self) -> bool:
        members = self._region.members
        return any(members[at].label == TILE and members[at].reach for at in self._members)

    @functools.cached_property
    def halo(self) -> int:
        """The rows at a chunk's edge in which its stencils have spoiled a result."""
        spoiled: dict[int, Fraction] = {}
        for at in self._members if any(self._region.members[at].reach for at in self._members) else ():
            task, member = self._program.tasks[at], self._region.members[at]
            inner = [spoiled[value] for position, value in enumerate(task.reads) if self._is_inner(at, position)]
            share = max(inner, default=0) + member.reach
            for value, view, axis in zip(task.makes, task.action.work.results, member.results, strict=True):
                rows = self.length if axis is None else view.window.size[axis] // member.repeats
                spoiled[value] = Fraction(math.ceil(share * rows), rows)
        return math.ceil(max(spoiled.get(value, 0) for value in self.makes) * self.length) + self.shortfall

    def margins(self, start: int, rows: int) -> Margins:
        return min(self.halo, start), min(self.halo, self.length - start - rows)

    def _is_inner(self, at: int, position: int) -> bool:
        return self._program.tasks[at].reads[position] in self.shared and self._region.alignments(at)[position]

    def _output(self, value: int) -> Output:
        maker = self._program.makers[value]
        task, period = self._program.tasks[maker], self._region.periods.get(value)
        position = task.makes.index(value)
        is_sum = period is None and not self._region.members[maker].alike[position]
        view, member = task.action.work.results[position], self._region.members[maker]
        units = 0 if (axis := member.results[position]) is None else view.window.size[axis] // member.repeats
        return Output(view, self._program.sizes[value], period, is_sum, units)

    def held(self, units: int, rows: int) -> int:
        return self._region.held(units, rows)

    def own_units(self, units: int, rows: int, margins: Margins) -> range:
        """Those of a chunk's that are not its halo."""
        unit = max(units // self.length, 1)
        return range(unit * margins[0], min(unit * (margins[0] + rows), self.held(units, rows + sum(margins))))

    def body(self, rows: int, margins: Margins) -> Body:
        if (rows, margins) not in self._bodies:
            self._bodies[rows, margins] = _BodyBuilder(self, rows, margins).body
        return self._bodies[rows, margins]


def _ancestry(
    program: TaskList, region: Region, makes: Sequence[int], given: frozenset[int]
) -> tuple[list[int], set[int]]:
    """Return the members of a pass, and the values that they make and that it reads by chunks."""
    members, shared = {program.makers[value] for value in makes}, set()
    waiting = list(members)
    while waiting:
        task = program.tasks[at := waiting.pop()]
        for position, (value, is_aligned) in enumerate(zip(task.reads, region.alignments(at), strict=True)):
            if is_aligned and (value not in given or (task.writes_first and not position)):
                shared.add(value)
                if (maker := program.makers[value]) not in members:
                    members.add(maker)
                    waiting.append(maker)
    return sorted(members), shared


class _BodyBuilder:
    def __init__(self, of: Pass, rows: int, margins: Margins) -> None:
        self._pass, self._own_rows, self._margins, self._rows = of, rows, margins, rows + sum(margins)
        self._program, self._region = of._program, of._region
        self._tasks: list[Task] = []
        self._sizes: list[int] = []
        self._inputs: dict[tuple[int, int, torch.dtype], Input] = {}
        self._inner: dict[int, int] = {}
        self._positions = {value: position for position, value in enumerate(of.reads)}
        self._outputs = {value: position for position, value in enumerate(of.makes)}
        self._emitted: list[int] = []
        for at in of._members:
            sums = self._region.members[at].sums
            if not any(margins) or not any(sums):
                self._add(at, [True] * len(sums))
                continue
            if not all(sums):
                self._add(at, [not each for each in sums])
            if any(
                is_sum and value in self._outputs
                for is_sum, value in zip(sums, self._program.tasks[at].makes, strict=True)
            ):
                self._add(at, sums, is_centred=True)  # a sum must not count the halo
        self.body = Body(TaskList(self._tasks, self._sizes, self._emitted), list(self._inputs.values()), margins)

    def _value(self, nbytes: int) -> int:
        self._sizes.append(nbytes)
        return len(self._sizes) - 1

    def _local(self, view: View, axis: int | None, member: Member, period: int | None = None) -> View:
        """In memory that has only the chunk. With the value's period, the view may be a slice."""
        if axis is None:
            return view
        whole = (unsliced(view, period) if period and self._pass.shortfall else view).window
        units = whole.size[axis] // member.repeats
        size, stride, offset = local_window(
            whole, axis, Cut((0, self._pass.held(units, self._rows), units), member.repeats), 0
        )
        size = resized(size, axis, size[axis] - whole.size[axis] + view.window.size[axis])
        return view._replace(window=Window(size, stride, offset + view.window.offset - whole.offset))

    def _taken(self, view: View, axis: int, member: Member, is_cropped: bool) -> range:
        """The units, in each stretch of the chunk, that a member works on."""
        units = view.window.size[axis] // member.repeats
        if is_cropped:
            return self._pass.own_units(units, self._own_rows, self._margins)
        return range(self._pass.held(units, self._rows))

    def _outer(self, value: int, view: View, axis: int | None, member: Member) -> int:
        """A whole value, from the chunk's start on."""
        step = (
            0
            if axis is None
            else view.window.stride[axis] * max(view.window.size[axis] // member.repeats // self._pass.length, 1)
        )
        key = value, step, view.element.dtype
        if key not in self._inputs:
            self._inputs[key] = Input(self._value(0), self._positions[value], view, step)
        return self._inputs[key].value

    def _narrowed(
        self, source: int, view: View, axis: int, member: Member, taken: range, work: Work
    ) -> tuple[int, View]:
        size, stride, offset = view.window
        units = size[axis] // member.repeats
        rows, offset = len(taken), offset + taken.start * stride[axis]
        own = resized(size, axis, member.repeats * rows)
        # Some kernels take a dense argument for granted, and rows in several stretches have no one stride.
        has_new_gaps = is_dense(size, stride) and not is_dense(own, stride) and not work.takes_any_strides
        if not stride[axis] or (member.repeats == 1 and not has_new_gaps):
            return source, view._replace(window=Window(own, stride, offset))
        dense, stretches = packed(own, stride), (*size[:axis], member.repeats, rows, *size[axis + 1 :])
        copied = view._replace(window=Window(stretches, (*stride[:axis], stride[axis] * units, *stride[axis:]), offset))
        copy = View(Element(*view.element[:2]), Window(stretches, (*dense[:axis], dense[axis] * rows, *dense[axis:])))
        copying, made = _copying(copy, copied, work), self._value(copy.layout.nbytes)
        self._tasks.append(Task(Kernel(copying, COPY), [BLANK, source], [made], copying.seconds, writes_first=True))
        return made, copy._replace(window=Window(own, dense))

    def _add(self, at: int, is_wanted: Sequence[bool], *, is_centred: bool = False) -> None:
        task, member, of = self._program.tasks[at], self._region.members[at], self._pass
        work, is_stencil = task.action.work, member.label == TILE
        is_cropped = is_centred and not is_stencil
        reads, views = [], []
        for position, (value, view, axis) in enumerate(zip(task.reads, work.views, member.operands, strict=True)):
            taken = range(0) if axis is None else self._taken(view, axis, member, is_cropped)
            if value == BLANK and position == 0 and task.writes_first:
                view = self._local(view, axis, member)
            elif value == BLANK:
                size = (
                    view.window.size if axis is None else resized(view.window.size, axis, member.repeats * len(taken))
                )
                view = view._replace(window=Window(size, packed(size, view.window.stride)))
            elif of._is_inner(at, position):
                value, view = self._inner[value], self._local(view, axis, member, self._region.periods.get(value))
                if is_cropped and axis is not None:
                    value, view = self._narrowed(value, view, axis, member, taken, work)
            else:
                value = self._outer(value, view, axis, member)
                if axis is not None:
                    value, view = self._narrowed(value, view, axis, member, taken, work)
            reads.append(value)
            views.append(view)
        results, makes = [], []
        for value, view, axis in zip(task.makes, work.results, member.results, strict=True):
            nbytes = self._program.sizes[value]
            if axis is not None:
                units, own = view.window.size[axis] // member.repeats, len(self._taken(view, axis, member, is_cropped))
                view = view._replace(window=local_window(view.window, axis, Cut((0, own, units), member.repeats), 0))
                nbytes = nbytes // units * own
            results.append(view)
            makes.append(self._value(nbytes))
        is_mean = work.labelling.is_mean_backward or (work.labelling.is_mean and member.results[0] is None)
        chunk = work.chunk(tuple(views), tuple(results), member.label, is_mean)
        if is_centred and is_stencil:
            chunk = dataclasses.replace(chunk, margins=(self._margins, self._rows), labelling=None)
        added = Task(Kernel(chunk, task.action.node), reads, makes, chunk.seconds, scratch_for(chunk, reads))
        added.writes_first = task.writes_first
        # What each chunk computes alike is emitted with no copy, so only rows are overwritten.
        added.reusable = [
            position
            for position in chunk.reusable(reads)
            if member.operands[position] is not None and self._sizes[reads[position]] == self._sizes[makes[0]]
        ]
        self._tasks.append(added)
        for value, made in itertools.compress(zip(task.makes, makes, strict=True), is_wanted):
            self._inner[value] = made
            if value in self._outputs:
                self._emitted.append(self._value(0))
                seconds = of.seconds_to_emit(self._sizes[made])
                self._tasks.append(Task(Emit(self._outputs[value]), [made], self._emitted[-1:], seconds))


def _copying(to: View, source: View, like: Work) -> Work:
    stand_in = torch.empty((), dtype=to.element.dtype, device="meta")
    work = describe(operator_of(aten.copy_.default), [stand_in, stand_in.clone()], {}, to.element.device, like.card)
    assert work is not None
    return dataclasses.replace(work, views=[to, source], results=[to])


def with_passes(program: TaskList, finder: Finder, regions: Sequence[Region], largest: int, allowance: int) -> TaskList:
    """Values that a later pass needs are kept if they have at most `largest` bytes, or within `allowance` in all."""
    tasks, sizes = program.tasks, program.sizes
    home = {at: region for region in regions for at in region.members}
    depths: dict[int, int] = {}
    whole = set(program.required)
    later: set[int] = set()
    for at in finder.relevant:
        sources = [(position, value, program.makers.get(value)) for position, value in enumerate(tasks[at].reads)]
        aligned = {position for position, _, _ in sources if at in home and home[at].alignments(at)[position]}
        waits = [
            (position not in aligned and maker in home, maker) for position, _, maker in sources if maker is not None
        ]
        depths[at] = max((depths[maker] + wait for wait, maker in waits), default=0)
        for position, value, maker in sources:
            if position not in aligned:
                whole.add(value)
            elif maker is not None and depths[maker] < depths[at]:
                later.add(value)
    kept = set(whole)
    for value in sorted(later.union(program.hoped) - whole, key=sizes.__getitem__):
        if program.makers[value] in home and (sizes[value] <= largest or (allowance := allowance - sizes[value]) >= 0):
            kept.add(value)

    results: defaultdict[tuple[Region, int], list[int]] = defaultdict(list)
    for at in sorted(home, key=lambda at: (depths[at], at)):
        results[home[at], depths[at]] += [value for value in tasks[at].makes if value in kept]
    passes, given = [], frozenset[int]()
    for (region, _), makes in results.items():
        if makes:
            made, is_fresh = Pass(program, region, makes, given), any(tasks[program.makers[v]].is_fresh for v in makes)
            passes.append(Task(made, made.reads, makes, made.seconds, made.scratch, is_fresh))
            given = given.union(makes)
    hidden: dict[int, list[int]] = {value: [] for at in home for value in tasks[at].makes if value not in kept}
    for value, onward in hidden.items():
        for at, _ in finder.readers[value]:
            onward += tasks[at].makes
    # A BatchNorm's passes run before the later ones are recorded, and the script holds what those will read.
    tiled = {region for at, region in home.items() if region.members[at].label == TILE}
    later.update(value for value in program.hoped if home.get(program.makers[value]) in tiled)
    checkpoints = frozenset(later.union(program.resident).intersection(hidden))
    return dataclasses.replace(program, tasks=_in_order(program, home, passes), hidden=hidden, checkpoints=checkpoints)


def _in_order(program: TaskList, home: dict[int, Region], passes: list[Task]) -> list[Task]:
    """As near to the script's order as can be. The tasks within passes stay only to say what hidden values cost."""
    taken = {value for task in passes for value in task.makes}
    ranked = [(program.makers[task.makes[-1]], task) for task in passes]
    for at, task in enumerate(program.tasks):
        if at not in home:
            ranked.append((at, task))
        elif makes := [value for value in task.makes if value not in taken]:
            ranked.append((at, Task(None, task.reads, makes, task.seconds, is_fresh=False)))
    makers = {value: at for at, (_, task) in enumerate(ranked) for value in task.makes}
    followers = defaultdict(list)
    blockers = []
    for at, (_, task) in enumerate(ranked):
        sources = {makers[value] for value in task.reads if value in makers}
        blockers.append(len(sources))
        for source in sources:
            followers[source].append(at)
    ready = sorted((rank, at) for at, (rank, _) in enumerate(ranked) if not blockers[at])
    order = []
    while ready:
        _, at = heapq.heappop(ready)
        order.append(ranked[at][1])
        for follower in followers[at]:
            blockers[follower] -= 1
            if not blockers[follower]:
                heapq.heappush(ready, (ranked[follower][0], follower))
    return order
