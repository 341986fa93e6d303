"""A loop of forwards is traced for a few rounds. This makes the last of those hold what the real last round would.

Each tensor of a round is matched with its like in the rounds before. One that grows from round to round is given its
final size, and one that every round leaves behind is multiplied by the rounds that were not traced.
"""

import bisect
import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from abreast._base.frames import Line
from abreast._ops.costs.layouts import KernelCall, Layout
from abreast._tools.plan.tracing.extrapolation import differences, extrapolated
from abreast._tools.plan.tracing.trace import Kind, Operation, Trace

SAMPLED_ROUNDS = 4  # enough to confirm a parabola
_STRETCHED_ROUNDS = 2  # so that the last one replaces tensors that are nearly as large as its own


@dataclass
class ForwardLoop:
    line: Line
    starts: list[int]  # the operation at which each traced round began, and at which the last one ended
    end: int
    counted_starts: list[int] = field(default_factory=list)  # of the rounds whose calls were skipped
    rounds_left: int = 0  # when it was cut short
    first_skipped_call: int | None = None
    growing_rounds: int | None = None  # how often the skipped calls' arguments grew, if they did
    still_grows: bool = True
    windows: dict[str, int] = field(default_factory=dict)  # the rounds after which a module's tensors stop growing
    is_complete: bool = True  # or it has more rounds than these
    varies: bool = False  # whether its inputs' shapes follow no rule
    has_unseen_inputs: bool = False

    @property
    def traced(self) -> int:
        return len(self.starts) - 1

    @property
    def untraced(self) -> int:
        return len(self.counted_starts) + self.rounds_left

    def with_untraced(self, rounds: int) -> "ForwardLoop":
        return dataclasses.replace(self, rounds_left=rounds - len(self.counted_starts))

    def growth_in(self, module: str) -> int:
        """For how many of the untraced rounds this module's tensors go on growing."""
        bound = self.untraced if self.still_grows or self.growing_rounds is None else self.growing_rounds
        return min(bound, self.untraced, self.windows.get(module, bound))


class Holdings(NamedTuple):
    """What a loop's rounds add to, as storages of its trace."""

    cache: frozenset[int]  # which the model reads again
    results: frozenset[int]  # which the script only keeps
    cache_per_round: int  # bytes
    results_per_round: int


def stretched(trace: Trace, loops: list[ForwardLoop], *, keeps_results: bool = True) -> tuple[Trace, list[Holdings]]:
    """Unless it `keeps_results`, the script is taken to let go of each round's when the round ends."""
    storages = [dataclasses.replace(each) for each in trace.storages]
    trace = dataclasses.replace(trace, operations=list(trace.operations), storages=storages)
    return trace, [_Stretch(trace, loop).apply(keeps_results=keeps_results) for loop in loops]


class _Stretch:
    def __init__(self, trace: Trace, loop: ForwardLoop) -> None:
        self._operations, self._storages, self._loop = trace.operations, trace.storages, loop
        self._edges = loop.starts[-1 - SAMPLED_ROUNDS :]
        rounds = [dict(self._numbered(start, stop)) for start, stop in pairwise(self._edges)]
        # Each operation of the last round that every round has, with its like in the others.
        self._alike = [[each[key] for each in rounds] for key in rounds[-1] if all(key in each for each in rounds)]

    def _numbered(self, start: int, stop: int) -> Iterator[tuple[Hashable, int]]:
        seen: Counter[Hashable] = Counter()
        for at in range(start, stop):
            seen[key := _origin(self._operations[at])] += 1
            yield (key, seen[key]), at

    def _series(self) -> Iterator[list[int]]:
        """Storages that are alike, one from each round."""
        for operations in self._alike:
            for made in zip(*(self._operations[at].makes for at in operations), strict=False):
                if None not in made:
                    yield [index for index in made if index is not None]

    def apply(self, *, keeps_results: bool) -> Holdings:
        storages, feeds_model = self._storages, self._feeding_the_model()
        cache = self._filled_in_place(feeds_model)
        results: set[int] = set()
        added: Counter[bool] = Counter()  # to the cache, or not
        for series in self._series():
            is_kept = all(storages[index].dies > self._edges[-1] for index in series[:2])
            is_handed_on = storages[series[1]].dies > self._edges[2]
            slope = self._slope(series)
            is_cache = series[0 if is_kept else 2] in feeds_model  # a round's input is made in the round before
            if is_kept and self._rounds_kept(series) is None:
                (cache if is_cache else results).update(self._all_like(series, until=self._edges[-1]))
                added[is_cache] += storages[series[-1]].nbytes
            elif is_handed_on and slope and (is_cache or self._are_copies(series)):
                (cache if is_cache else results).update(series)
                added[is_cache] += slope
            if series[1] in results and not keeps_results:
                self._let_go(series)
            elif is_kept:
                self._multiply(series)
            elif slope:
                self._grow(series, slope, is_handed_on=is_handed_on)
        if self._loop.untraced and not self._loop.varies:
            for operations in self._alike:
                self._grow_calls(operations)
        self._join_all(results)
        self._label(cache)
        return Holdings(frozenset(cache), frozenset(results), added[True], added[False])

    def _are_copies(self, series: list[int]) -> bool:
        """Whether each is made from the one before, as by `seen = torch.cat([seen, new])`."""
        return all(old in self._operations[self._storages[new].born].reads for old, new in pairwise(series))

    def _rounds_kept(self, series: list[int]) -> int | None:
        """For how many a storage stays, if it is let go within the loop, as by a queue or a list that is emptied."""
        starts, dies = self._loop.counted_starts, self._storages[series[0]].dies
        return SAMPLED_ROUNDS + bisect.bisect_left(starts, dies) if starts and dies <= starts[-1] else None

    def _slope(self, series: list[int]) -> int:
        """The bytes by which a round's storage exceeds its like in the round before, or 0 if it does not grow."""
        sizes = [self._storages[index].nbytes for index in series]
        if self._loop.varies:
            is_extended = self._are_copies(series) and min(differences(sizes)) > 0
            return (sizes[-1] - sizes[0]) // (len(sizes) - 1) * is_extended
        return int(extrapolated(sizes, 1)) - sizes[-1]

    def _grow(self, series: list[int], slope: int, *, is_handed_on: bool) -> None:
        records, loop = [self._storages[index] for index in series], self._loop
        sizes, layouts = [each.nbytes for each in records], [each.layout for each in records]
        growth = loop.growth_in(records[-1].site.module)
        for back in range(_STRETCHED_ROUNDS * (growth > 0)):
            record, rounds = records[-1 - back], growth - back
            record.nbytes = max(extrapolated(sizes, rounds), sizes[-1] + slope * rounds)
            record.layout = extrapolated(layouts, rounds)
        if is_handed_on and records[-1].site.module and loop.counted_starts:
            records[-1].dies = max(records[-1].dies, loop.counted_starts[-1])  # what replaced it there took no memory

    def _grow_calls(self, operations: list[int]) -> None:
        calls = [self._operations[at].call for at in operations]
        if all(each is calls[0] for each in calls):
            return
        growth = self._loop.growth_in(self._operations[operations[-1]].site.module)
        for back in range(_STRETCHED_ROUNDS * (growth > 0)):
            at = operations[-1 - back]
            self._operations[at] = self._operations[at]._replace(call=_later_call(calls, growth - back))

    def _multiply(self, series: list[int]) -> None:
        """Let one round's storage stand for those of the untraced rounds too."""
        loop, records = self._loop, [self._storages[index] for index in series]
        record, sizes, rounds = records[1], [each.nbytes for each in records], loop.untraced
        if (most := self._rounds_kept(series)) is not None:
            rounds = min(rounds, most - loop.traced)
        if rounds <= 0:
            return
        growth = loop.growth_in(record.site.module) * (not loop.varies)
        first, middle, last = (extrapolated(sizes, min(each, growth)) for each in (0, rounds // 2, rounds))
        mean = sum(sizes) // len(sizes) if loop.varies else (first + 4 * middle + last) // 6  # by Simpson's rule
        record.nbytes += rounds * mean
        layout = record.layout
        record.layout = Layout(layout.dtype, (rounds + 1, *layout.shape), (layout.numel, *layout.stride))
        if loop.counted_starts and not record.site.module:  # or the counted rounds' would be there twice
            origin = _origin(self._operations[record.born])
            for index in self._made_like(origin, loop.starts[-1], loop.end):
                self._storages[index].nbytes = 0

    def _let_go(self, series: list[int]) -> None:
        for index in self._all_like(series, until=0):
            record, starts = self._storages[index], self._loop.starts
            record.dies = min(record.dies, starts[bisect.bisect_right(starts, record.born)])

    def _all_like(self, series: list[int], until: int) -> list[int]:
        """Those of all traced rounds that are still there at an operation."""
        origin, starts = _origin(self._operations[self._storages[series[0]].born]), self._loop.starts
        return [index for index in self._made_like(origin, starts[0], starts[-1]) if self._storages[index].dies > until]

    def _made_like(self, origin: Hashable, start: int, stop: int) -> list[int]:
        alike = (each for each in self._operations[start:stop] if _origin(each) == origin)
        return [index for each in alike for index in each.makes if index is not None]

    def _join_all(self, results: set[int]) -> None:
        """What is made of all rounds' results, as by `torch.cat`, has seen only those that ran."""
        loop = self._loop
        share = (loop.traced + loop.untraced) / (loop.traced + len(loop.counted_starts))
        for operation in self._operations[loop.starts[-1] :] if results and share > 1 else ():
            if len(results.intersection(operation.reads)) >= SAMPLED_ROUNDS:
                for index in filter(None, operation.makes):
                    self._storages[index].nbytes = int(self._storages[index].nbytes * share)

    def _feeding_the_model(self) -> set[int | None]:
        """The storages from which a product, a convolution or an attention of the last two rounds descends."""
        needed: set[int | None] = set()
        for operation in reversed(self._operations[self._edges[2] : self._edges[4]]):
            if operation.call.flops or not needed.isdisjoint({*operation.makes, *operation.writes} - {None}):
                needed.update(operation.reads)
        return needed

    def _filled_in_place(self, feeds_model: set[int | None]) -> set[int]:
        """A cache that has its full length from the start."""
        return {
            index
            for operations in self._alike
            for index in self._operations[operations[-1]].writes
            if index in feeds_model and self._storages[index].born < self._edges[0]
        }

    def _label(self, cache: set[int]) -> None:
        """With the smaller copies that they were made from, back to the prompt's."""
        storages, starts, labelled = self._storages, self._loop.starts, set(cache)
        for at in reversed(range(starts[0], starts[-1]) if cache else ()):
            if not labelled.isdisjoint((operation := self._operations[at]).makes):
                start = starts[bisect.bisect_right(starts, at) - 1]
                earlier = (index for index in operation.reads if index is not None and storages[index].born < start)
                labelled.update(index for index in earlier if storages[index].dies <= starts[-1])
        for index in labelled:
            storages[index].kind = Kind.CACHE


def _origin(operation: Operation) -> Hashable:
    return operation.site, operation.call.operator


def _later_call(calls: list[KernelCall], rounds: int) -> KernelCall:
    last = calls[-1]
    arguments = {name: extrapolated([each[name] for each in calls], rounds) for name in last.arguments}
    results, flops, scratch = extrapolated([(each.results, each.flops, each.scratch) for each in calls], rounds)
    return KernelCall(last.operator, arguments, results, last.is_random, flops, scratch)
