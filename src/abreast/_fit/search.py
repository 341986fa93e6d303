"""Many orders of a step fit in memory, and most waste time. This searches for the cheapest.

A candidate names the largest value that may be whole. Larger ones are hidden in passes, what is left is recomputed or
offloaded where it must be, and each pass gets the fewest chunks that fit beside what is held when it runs. A chunk is a
program too, so where even one row is too large, it is searched in the same way.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from abreast._fit.passes import Body, Margins, Pass, with_passes
from abreast._fit.recomputation import EVICTION_WEIGHTS, EvictionWeights, with_recomputation
from abreast._fit.regions import Finder
from abreast._fit.tasks import Schedule, TaskList, plainly

_MOST_THRESHOLDS = 4
_MOST_NESTING = 2
_SHARES_FOR_PASSES = 1 / 16, 1 / 4, 1 / 2  # of the room, where recomputation would otherwise fill it
_SHARE_KEPT_BETWEEN_PASSES = 1 / 16
_GOOD_ENOUGH = 1.03  # times the least that the program can cost
_AS_GOOD = 1.15  # times the cost that a way had where it was found
_MOST_EFFORT = 200_000  # tasks that are looked at, after which the best so far will do


class Way(NamedTuple):
    """How a schedule was found. A step that differs only in its lengths is likely to be served by the same."""

    offloads: bool
    threshold: int  # its rank
    share: float | None  # None with no recomputation
    weighting: EvictionWeights | None
    cost: float = 0  # over the least


class Chunks(NamedTuple):
    """Of one size."""

    rows: int
    repeats: int
    body: Body
    schedule: Schedule


def _seconds_of(chunks: list[Chunks]) -> float:
    return sum(each.repeats * each.schedule.seconds for each in chunks)


class Search:
    def __init__(self, program: TaskList, *, offloads: bool, nesting: int = 0) -> None:
        self._program, self._offloads, self._nesting = program, offloads, nesting
        self._effort = 0
        self.plain = plainly(program)
        self._inner: dict[tuple[Pass, int, Margins], Search] = {}

    def within(self, room: int, spare: int = 0, *, takes_any: bool = False) -> Schedule | None:
        """`spare` bytes are left free at the end, if they can be."""
        if self.plain.peak <= room and self.plain.held_at_end <= room - spare:
            return self.plain
        if sum(self._program.sizes[value] for value in self._program.required) > room:
            return None
        best, least = None, math.inf
        enough = math.inf if takes_any else _GOOD_ENOUGH * self._cost(self.plain)
        for offloads in (False, True)[: 1 + self._offloads]:
            for threshold, program in self._candidates(room):
                todo = program.ancestry(program.required, program.resident)
                # Checkpoints would lower this bound, but seldom by enough where passes hide everything.
                if (not program.checkpoints or not threshold) and program.seconds(todo) >= least:
                    continue
                for schedule in self._schedules(program, room, spare, offloads):
                    schedule.way = Way(offloads, threshold, *schedule.way)
                    if self._cost(schedule) < least and self._add_chunks(schedule, room, takes_any, least):
                        best, least = min((best, least), (schedule, self._cost(schedule)), key=lambda each: each[1])
                    if best is not None and (least <= enough or self._effort > _MOST_EFFORT):
                        return best
            if best is not None and least <= 2 * self._cost(self.plain):
                break
        return best

    def cost_of(self, schedule: Schedule) -> float:
        return self._cost(schedule) / max(self._cost(self.plain), 1e-12)

    def in_way(self, way: Way, room: int, spare: int) -> Schedule | None:
        if self.plain.peak <= room and self.plain.held_at_end <= room - spare:
            return self.plain
        for _, program in self._candidates(room, way.threshold):
            found = plainly(program) if way.share is None else self._played(program, room, spare, way)
            if found is not None and self._add_chunks(found, room, False) and found.peak <= room:
                found.is_plain = False
                return found if self.cost_of(found) <= _AS_GOOD * way.cost else None
        return None

    def _played(self, program: TaskList, room: int, spare: int, way: Way) -> Schedule | None:
        assert way.share is not None and way.weighting is not None
        self._effort += len(program.tasks)
        weighting = way.weighting._replace(offloads=way.offloads)
        if (found := with_recomputation(program, room, spare, weighting, int(room * way.share))) is not None:
            found.way = way.share, way.weighting
        return found

    def least_room(self, known_to_fail: int) -> int:
        """To within 5%."""
        low, high = max(known_to_fail, 1), self.plain.peak
        while high > 1.05 * low:
            middle = int(math.sqrt(low * high))
            low, high = (middle, high) if self.within(middle, takes_any=True) is None else (low, middle)
        return high

    def _cost(self, schedule: Schedule) -> float:
        """With that of recomputing what the script holds, since its backward will ask for that."""
        program = self._program
        return schedule.seconds + program.seconds(program.ancestry(program.hoped, schedule.kept))

    def _candidates(self, room: int, only: int | None = None) -> Iterator[tuple[int, TaskList]]:
        program, finder = self._program, Finder(self._program)
        sizes = sorted({program.sizes[value] for at in finder.relevant for value in program.tasks[at].makes})
        thresholds = sizes[-1:]
        for size in reversed(sizes):
            if size <= thresholds[-1] * 0.75 and size <= room // 2 and len(thresholds) < _MOST_THRESHOLDS:
                thresholds.append(size)
        seen, last = [], []
        for rank, largest in enumerate([0, *thresholds]):
            if only not in (None, rank):
                continue
            regions = finder.regions(largest, room // 16) if self._nesting < _MOST_NESTING else []
            if (members := [region.members.keys() for region in regions]) not in seen:
                seen.append(members)
                allowance = int(room * _SHARE_KEPT_BETWEEN_PASSES)
                divided = with_passes(program, finder, regions, largest, allowance) if regions else program
                # Passes that hide everything are long. If they also repeat one another, others are likely cheaper.
                if not rank and not divided.checkpoints.issubset(program.hoped):
                    last.append((rank, divided))
                else:
                    yield rank, divided
        if [] not in seen and only in (None, -1):
            yield -1, program
        yield from last

    def _schedules(self, program: TaskList, room: int, spare: int, offloads: bool) -> Iterator[Schedule]:
        plain = plainly(program)
        plain.is_plain = False
        fits = plain.peak <= room and plain.held_at_end <= room - spare
        if fits and not program.checkpoints:
            yield plain
            if plain.peak <= room // 2:
                return
        has_passes = any(isinstance(task.action, Pass) for task in program.tasks)
        for share in _SHARES_FOR_PASSES[: None if has_passes else 1]:
            weightings = EVICTION_WEIGHTS[: 1 if share > _SHARES_FOR_PASSES[1] or self._is_piecemeal else None]
            played = (self._played(program, room, spare, Way(offloads, 0, share, each)) for each in weightings)
            if (best := min(filter(None, played), key=lambda each: self._estimate(each, room), default=None)) is None:
                break
            yield best
        if fits and program.checkpoints:
            yield plain

    @functools.cached_property
    def _is_piecemeal(self) -> bool:
        """Whether this is a small piece of a forward, as BatchNorm asks for.

        `_cost` takes it that what is dropped is recomputed once. The weighting that does best by that keeps nothing
        early, so that backward starts from the input again and again.
        """
        program = self._program
        return program.seconds(program.ancestry(set(program.hoped) - set(program.required), ())) > self.plain.seconds

    def _estimate(self, schedule: Schedule, room: int) -> float:
        """Return about what a schedule will cost once its passes have their chunks."""
        passes = [(step.task.action, room - step.held) for step in schedule.steps if isinstance(step.task.action, Pass)]
        return self._cost(schedule) + sum(of.seconds_within(left) - of.seconds for of, left in passes)

    def _search(self, of: Pass, rows: int, margins: Margins | None = None) -> "Search":
        """With no margins, for a chunk in the middle."""
        key = of, rows, margins or of.margins((of.length - rows) // 2, rows)
        if key not in self._inner:
            program, nesting = of.body(*key[1:]).program, _MOST_NESTING if of.has_stencils else self._nesting + 1
            self._inner[key] = Search(program, offloads=self._offloads, nesting=nesting)
            self._effort += len(program.tasks)
        return self._inner[key]

    def _add_chunks(self, schedule: Schedule, room: int, takes_any: bool, most_seconds: float = math.inf) -> bool:
        peaks = [schedule.held_at_end]
        for at, step in enumerate(schedule.steps):
            of, scratch = step.task.action, step.task.scratch
            if isinstance(of, Pass):
                if not (chunks := self._chunks(of, room - step.held - of.scratch, takes_any)):
                    return False
                schedule.passes[at] = chunks
                schedule.seconds += _seconds_of(chunks) - of.seconds
                if schedule.seconds > most_seconds:
                    return False
                scratch = of.scratch + max(each.schedule.peak for each in chunks)
            peaks.append(step.held + scratch)
        schedule.peak = max(peaks)
        return True

    def _chunks(self, of: Pass, room: int, takes_any: bool) -> list[Chunks]:
        one, whole = self._search(of, 1).plain.peak, of.whole_peak
        rows = of.length if whole <= room else max(1 + (of.length - 1) * (room - one) // max(whole - one, 1), 1)
        while True:
            rows = -(-of.length // -(-of.length // rows))  # as many chunks, more evenly
            if rows == 1 or self._search(of, rows).plain.peak <= room:
                break
            rows -= 1
        options = [self._chunks_of(of, rows, room, takes_any)]
        if rows == 1 < of.length and not takes_any and options[0] and options[0][0].schedule.is_plain:
            options.append(self._chunks_of(of, 2, room, takes_any))  # fewer calls may be worth some recomputation
        return min(filter(None, options), key=_seconds_of, default=[])

    def _chunks_of(self, of: Pass, rows: int, room: int, takes_any: bool) -> list[Chunks]:
        found = []
        # The last must have a row of every value, so the one that is shorter comes first.
        edges = [0, *reversed(range(of.length, 0, -max(rows, of.shortfall + 1)))]
        starts = ((start, stop - start) for start, stop in itertools.pairwise(edges))
        for (each, margins), alike in itertools.groupby((each, of.margins(start, each)) for start, each in starts):
            if (schedule := self._search(of, each, margins).within(room, takes_any=takes_any)) is None:
                return []
            found.append(Chunks(each, len(list(alike)), of.body(each, margins), schedule))
        return found
