"""Validation, sampling and unfreezing come after thousands of steps. A trace reaches them by shortening the loops.

A loader gives only its first batches. A counter takes its first values, its last, and those that it is compared with.
What happens once in a period happens early.
"""

import builtins
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader

from abreast._base.patching import patched, wrapped
from abreast._tools.plan.tracing.framework_periods import early_evaluation
from abreast._tools.plan.tracing.largest_example import IndexedData, largest_among
from abreast._tools.plan.tracing.loop_hooks import SHORTENER
from abreast._torch import loaders

ROUNDS = 5  # enough to tell what a loop keeps from what it replaces
_MOST_LANDMARKS = 4
_EARLY_ROUND = 3  # the optimizer has its state by then

Lazy = Callable[[], Any]


@dataclass(eq=False)
class Loop:
    length: int | None  # in the real run
    outer: "Loop | None"
    starts: list[int] = field(default_factory=list)  # the operation at which each round began
    end: int | None = None


def _numbers(landmarks: Iterable[Lazy]) -> list[int]:
    marks: list[int] = []
    for landmark in landmarks:
        with suppress(Exception):
            marks += [mark] if type(mark := landmark()) is int else []
    return marks


def _near(landmarks: Iterable[Lazy]) -> list[int]:
    marks = list(dict.fromkeys(_numbers(landmarks)))[:_MOST_LANDMARKS]
    return [mark + step for mark in marks for step in (-1, 0, 1)]


class Shortener:
    def __init__(self, now: Callable[[], int]) -> None:
        self.loops: list[Loop] = []
        self.has_shortened_varied_list = False  # to its first members and its largest
        self._indexed, self._has_skipped_data = IndexedData(), False
        self._unfinished = 0  # of the loops over something other than numbers
        self._now = now
        self._of_iterators: WeakKeyDictionary[Any, Loop] = WeakKeyDictionary()
        self._running: list[Loop] = []
        self._visits: Counter[int] = Counter()
        self._has_while = self._has_leapt = False

    @property
    def has_shortened(self) -> bool:
        return self._has_leapt or any((each.length or 0) > len(each.starts) for each in self.loops)

    def has_missed_data(self, *, uses_loader: bool) -> bool:
        """Whether examples were left out that come from no loader."""
        return self._has_skipped_data or (self._unfinished > 0 and not uses_loader)

    def _loop(self, length: int | None) -> Loop:
        self.loops.append(Loop(length, self._running[-1] if self._running else None))
        return self.loops[-1]

    def values(self, site: int, given: Iterable[Any], *landmarks: Lazy) -> Iterator[Any]:
        values, length = getattr(given, "iterable", given), None  # as a progress bar has them
        if isinstance(values, range):
            near = (each for each in _near(landmarks) if each in values)
            indexed = self._indexed.largest_in(landmarks)
            holding = (at - (at - values.start) % values.step for at in indexed or ())
            given = sorted(
                {*values[:ROUNDS], *values[-1:], *near, *filter(values.__contains__, holding)}, key=values.index
            )
            self._has_skipped_data |= indexed is not None and len(given) < len(values)
        elif isinstance(values, list | tuple) and len(values) > ROUNDS and (largest := largest_among(values)):
            given = [values[at] for at in sorted({*range(ROUNDS), *largest})]
            self.has_shortened_varied_list = True
        if isinstance(values, Sized) and not isinstance(values, DataLoader):
            with suppress(TypeError, OverflowError):
                length = len(values)
        elif isinstance(values, DataLoader | enumerate):
            with self._going_through_data():
                yield from given  # a loader counts its own rounds
            return
        self._running.append(loop := self._loop(length))
        try:
            with nullcontext() if isinstance(values, range | itertools.count) else self._going_through_data():
                for value in given:
                    loop.starts.append(self._now())
                    yield value
        finally:
            loop.end = self._now()
            self._running.remove(loop)

    @contextmanager
    def _going_through_data(self) -> Iterator[None]:
        self._unfinished += 1
        try:
            yield
        finally:
            self._unfinished -= 1

    def condition(self, site: int, holds: object) -> object:
        """Of a `while` that trains."""
        self._has_while = True
        return holds

    def increment(self, site: int, one: int, counter: Lazy, *landmarks: Lazy) -> int:
        """After its first rounds, a counter leaps to the next landmark that the real run would reach."""
        self._visits[site] += 1
        first_leap = ROUNDS if self._has_while else _EARLY_ROUND - 1  # a leap may end a `while`
        if self._visits[site] < first_leap or type(now := counter()) is not int:
            return one
        reach = self._real_rounds()
        leap = min((each - now for each in _near(landmarks) if now < each <= reach), default=one)
        self._has_leapt |= leap > one
        return leap

    def remainder(self, site: int, value: Any, period: Lazy, awaited: Lazy = int) -> Any:
        """Early on it is the one that the script waits for, if the real run lasts as long as a period."""
        self._visits[site] += 1
        is_due = self._visits[site] == _EARLY_ROUND and type(value) is int
        if not is_due or len(numbers := _numbers([period, awaited])) < 2:
            return value
        length, wanted = numbers
        return wanted if 0 <= wanted < length <= self._real_rounds() else value

    def _real_rounds(self) -> float:
        """Of the loops that are under way, all told."""
        lengths = [loop.length or math.inf for loop in self.loops if loop.end is None and loop.starts]
        return math.inf if self._has_while else math.prod(lengths)

    def _next_batch(self, stock: Callable[[Any], Any], iterator: Any) -> Any:
        if (loop := self._of_iterators.get(iterator)) is None or loop.end is not None:
            loop = self._of_iterators[iterator] = self._loop(loaders.batches_in_epoch(iterator))
        try:
            if len(loop.starts) == ROUNDS and loop.length is not None and self._may_end_epoch(loop):
                raise StopIteration
            batch = stock(iterator)
        except StopIteration:
            loop.end = self._now()
            raise
        loop.starts.append(self._now())
        return batch

    def _may_end_epoch(self, loop: Loop) -> bool:
        """A loop that calls `next` by itself may not expect the end."""
        return not self._running or self._running[-1].starts[-1] <= loop.starts[0]

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            patched(builtins, **{SHORTENER: self}),
            early_evaluation(ROUNDS),
            wrapped(loaders.LoaderIterator, __next__=lambda stock: lambda iterator: self._next_batch(stock, iterator)),
            wrapped(DataLoader, __len__=lambda stock: lambda loader: min(stock(loader), ROUNDS)),
        ):
            yield
