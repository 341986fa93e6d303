"""A guess can keep a loop going for ever: `unique` keeps every element, and an error never falls below its tolerance.

A trace that goes round one line for too long names the guesses that may be the cause. The next trace lets those loops
end early, and the plan says so.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from abreast._base.frames import Line, user_line
from abreast._tools.plan.tracing.running_line import is_asserted, is_in_while

ROUNDS = 16  # that such a loop is taken to have
_MANY = 250  # guesses at one line, or elements of a guessed length
_SUSPICIOUS = 5000  # operators and reads at one line, in one step
_ENDLESS = 60_000  # likewise, in one call of a model or between two

Selection = tuple[Line, str]  # with its operator


class Culprits(NamedTuple):
    """The guesses that give way, so that a loop ends."""

    lengths: Mapping[Hashable, Selection] = {}  # of what a loop goes through, by the place that it repeated
    innocent: frozenset[Selection] = frozenset()  # which were among those, and ended no loop
    shrinking: frozenset[Selection] = frozenset()  # of what a loop uses up
    values: frozenset[Line] = frozenset()  # that a loop waits for

    @property
    def lines(self) -> list[Line]:
        return sorted({line for line, _ in (*self.lengths.values(), *self.shrinking)} | self.values)


class GuessedLoops:
    def __init__(self) -> None:
        self.culprits = Culprits()
        self.when_suspicious: Callable[[Culprits], None] = lambda culprits: None
        self.when_endless: Callable[[], None] = lambda: None
        self._lengths: dict[Selection, list[int]] = defaultdict(list)
        self._reads: Counter[Line] = Counter()
        self._in_step: Counter[Hashable] = Counter()
        self._in_call: Counter[Hashable] = Counter()

    def begin_call(self) -> None:
        self._reads.clear()
        self._in_call.clear()

    def begin_step(self) -> None:
        self.begin_call()
        self._lengths.clear()
        self._in_step.clear()

    def length(self, operator: str, most: int) -> int:
        """For a selection that has `most` to choose from."""
        earlier = self._lengths[selection := (user_line(), operator)]
        earlier.append(most)
        if selection in self.culprits.lengths.values():
            return min(most, ROUNDS)
        is_used_up = selection in self.culprits.shrinking and len(earlier) > 1 and most < earlier[-2]
        return most // 2 if is_used_up else most

    def failures(self, line: Line) -> int:
        """Note that a value is read. If the guess should give way now, return how often that has been so."""
        self._reads[line] += 1
        if self._reads[line] == _SUSPICIOUS // 2 and line not in self.culprits.values and is_in_while():
            self.when_suspicious(self.culprits._replace(values=self.culprits.values | {line}))
        self.count(line)
        is_due = line in self.culprits.values and self._reads[line] % ROUNDS == 0 and not is_asserted()
        return self._reads[line] // ROUNDS * is_due

    def count(self, place: Hashable) -> None:
        """Note an operator or a read."""
        self._in_step[place] += 1
        self._in_call[place] += 1
        if self._in_step[place] == _SUSPICIOUS and (culprits := self._suspects(place)) != self.culprits:
            self.when_suspicious(culprits)
        if self._in_call[place] == _ENDLESS:
            self.when_endless()

    def _suspects(self, place: Hashable) -> Culprits:
        known, long = self.culprits, {key: each for key, each in self._lengths.items() if each[-1] > _MANY}
        shrinking = {key for key, each in long.items() if len(each) > ROUNDS and each[-1] < each[-2] < each[-3]}
        if shrinking - known.shrinking:
            return known._replace(shrinking=known.shrinking | shrinking)
        lengths = dict(known.lengths)
        innocent = known.innocent | ({lengths.pop(place)} if place in lengths else set())
        tried = innocent | set(lengths.values())
        if untried := [key for key, each in long.items() if len(each) <= ROUNDS and key not in tried]:
            lengths[place] = untried[-1]
        return known._replace(lengths=lengths, innocent=innocent)
