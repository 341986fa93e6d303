"""A guess can keep a loop going for ever: `unique` keeps every element, and an error never falls below its tolerance.

A trace that goes round one line for too long names the guesses that may be the cause. The next trace lets those loops
end early, and the plan says so.
"""

import linecache
import sys
from collections import Counter, defaultdict
from typing import NamedTuple

from abreast._base.frames import Line, is_own, module_name, stack, user_line

ROUNDS = 16  # that such a loop is taken to have
_MOST_GUESSES = 250  # at one line between two calls of a model
_MOST_OPERATIONS = 5000  # likewise, after a length was guessed

Selection = tuple[Line, str]  # with its operator


class Culprits(NamedTuple):
    """The lines at which guesses give way, so that a loop ends."""

    lengths: frozenset[Selection] = frozenset()  # of what a loop goes through
    shrinking: frozenset[Selection] = frozenset()  # of what a loop uses up
    values: frozenset[Line] = frozenset()  # that a loop waits for

    @property
    def lines(self) -> list[Line]:
        return sorted({line for line, _ in self.lengths | self.shrinking} | self.values)


class GuessedLoops:
    def __init__(self) -> None:
        self.culprits = Culprits()
        self._lengths: dict[Selection, list[int]] = defaultdict(list)
        self._reads: Counter[Line] = Counter()
        self._operations: Counter[object] = Counter()

    def start_afresh(self) -> None:
        """The script has moved on, to another call of a model."""
        self._reads.clear()
        self._operations.clear()
        self._lengths = defaultdict(list, {line: each[-1:] for line, each in self._lengths.items()})

    def length(self, operator: str, most: int) -> int:
        """For a selection that has `most` to choose from."""
        earlier = self._lengths[selection := (user_line(), operator)]
        earlier.append(most)
        if selection in self.culprits.lengths:
            return min(most, ROUNDS)
        is_used_up = selection in self.culprits.shrinking and len(earlier) > 1 and most < earlier[-2]
        return most // 2 if is_used_up else most

    def gives_way(self, line: Line) -> int:
        """Note that a value is read. Return how often the usual guess has failed to end its loop, if it just has."""
        self._reads[line] += 1
        is_due = line in self.culprits.values and self._reads[line] % ROUNDS == 0 and not is_asserted()
        return self._reads[line] // ROUNDS * is_due

    def more_culprits(self, site: object) -> Culprits | None:
        """Note an operator. If the script seems stuck in a loop, return the guesses that should give way."""
        self._operations[site] += 1
        if self._operations[site] % _MOST_GUESSES or not (self._lengths or self._reads):
            return None
        known = self.culprits
        long = {key: each for key, each in self._lengths.items() if each[-1] > _MOST_GUESSES}
        repeated = {key for key, each in long.items() if len(each) > _MOST_GUESSES}
        shrinking = {key for key in repeated if long[key][-1] < long[key][-2] < long[key][-3]}
        lengths = [key for key, each in long.items() if len(each) <= ROUNDS and key not in known.lengths]
        values = {line for line, count in self._reads.items() if count > _MOST_OPERATIONS // 2}
        if shrinking - known.shrinking:
            return known._replace(shrinking=known.shrinking | shrinking)
        if lengths and (repeated or self._operations[site] >= _MOST_OPERATIONS):
            return known._replace(lengths=known.lengths | {lengths[-1]})
        return known._replace(values=known.values | values) if values - known.values else None


def is_asserted() -> bool:
    """Whether the line that is running is an `assert`, or an `if` that only raises."""
    frames = (each for each in stack(sys._getframe(1)) if not is_own(each.f_code.co_filename))
    frame = next((each for each in frames if module_name(each).partition(".")[0] != "torch"), None)
    if frame is None:
        return False
    line, following = (linecache.getline(frame.f_code.co_filename, frame.f_lineno + n).strip() for n in (0, 1))
    return line.startswith("assert") or (line.startswith("if") and (": raise" in line or following.startswith("raise")))
