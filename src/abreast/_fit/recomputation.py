"""Which values to drop and recompute, or to offload: a program is played through, and room is made when it runs out.

What goes first is what costs least to get back, for the bytes that it frees and the time until it is needed. Getting it
back takes every ancestor that is gone too, so the cost of a stretch of dropped values grows until one is worth keeping.

Each norm ends a pass, and if the next always started from the input, a deep network would take quadratic time. So a
pass may write a hidden value whole, as a checkpoint. Later passes read it while it is there, and else compute it again.
"""

import bisect
import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from abreast._fit.passes import Pass
from abreast._fit.tasks import BLANK, Move, Schedule, Task, TaskList

_HOST_BYTES_PER_SECOND = 1e10
# About the tasks from one pass to the next. If it counted as nearer, what it reads would outweigh all that it writes.
_DISTANCE_OF_RUNNING_PASS = 16


class EvictionWeights(NamedTuple):
    distance: float  # how much it counts that a value is needed late
    burden: float  # and that dropped values will be recomputed from it
    offloads: bool = False


EVICTION_WEIGHTS = EvictionWeights(1, 1), EvictionWeights(0, 1), EvictionWeights(1, 0)


class _NoRoom(Exception):
    pass


def with_recomputation(
    program: TaskList, room: int, spare: int, weighting: EvictionWeights, for_chunks: int
) -> Schedule | None:
    """None if it finds no order. `spare` bytes are left free at the end, if they can be.

    A pass gets at least `for_chunks` bytes for its chunks, unless it needs fewer.
    """
    try:
        return _Play(program, room, weighting, for_chunks).run(spare)
    except _NoRoom:
        return None


def _as_variant(task: Task, makes: Iterable[int], checkpoints: Iterable[int], is_fresh: bool) -> Task:
    of = task.action.variant(makes, checkpoints)
    return Task(of, of.reads, of.makes, of.seconds, of.scratch, is_fresh)


class _Play:
    def __init__(self, program: TaskList, room: int, weighting: EvictionWeights, for_chunks: int) -> None:
        self._program, self._room, self._weighting = program, room, weighting
        self._for_chunks = for_chunks
        self._sizes = list(program.sizes)
        self._present = set(program.resident)
        self._held = sum(self._sizes[value] for value in self._present)
        self._required = set(program.required)
        self._fetches: dict[int, Task] = {}  # for the values that have a copy on the host
        self._uses: defaultdict[int, list[int]] = defaultdict(list)  # the times, in order
        self._used_at: defaultdict[int, list[int]] = defaultdict(list)
        self._burdens: defaultdict[int, list[tuple[int, float]]] = defaultdict(list)
        self._planned: dict[int, int] = {}  # when a task is next due to recompute
        self._waiting: Counter[int] = Counter()  # reads by the tasks that are about to run
        self._candidates: list[tuple[float, int]] = []
        self._changed = set(self._present)
        self._order: list[Task] = []
        self._now = -1
        self._offered: set[int] = set()  # checkpoints that the pass about to run may write, and that count as present
        self._running: Pass | None = None

    def run(self, spare: int) -> Schedule:
        program, tasks = self._program, self._program.tasks
        todo = [at for at in program.ancestry(program.required, program.resident) if tasks[at].is_fresh]
        end = len(todo)
        for time, at in enumerate(todo):
            self._planned[at] = time
        wants = [*(tasks[at].reads for at in todo), program.required]
        for time, values in enumerate(wants):
            for value in values:
                self._want(value, time)
        # Backward will need the latest values first.
        for later, value in enumerate(sorted(program.hoped, key=lambda value: -program.makers[value]), start=1):
            self._want(value, end + later)
        self._free_unwanted(list(self._present))
        for self._now, values in enumerate(wants):
            self._run_chain(values, tasks[todo[self._now]] if self._now < end else None)
            self._free_unwanted(self._used_at.pop(self._now, ()))
        for value in filter(self._is_unwanted, self._present & program.checkpoints):
            self._drop(value)
        while self._held > self._room - spare and self._evict():
            pass
        return Schedule(program, self._without_unread(), self._present & program.makers.keys(), self._sizes)

    def _without_unread(self) -> list[Task]:
        """Return the order, with no pass writing a checkpoint that is dropped before anything has read it."""
        order, read = [], set(self._present)
        for task in reversed(self._order):
            if unread := self._program.checkpoints.intersection(task.makes) - read:
                task = _as_variant(task, set(task.makes) - unread, (), task.is_fresh)
            read.difference_update(task.makes)
            read.update(task.reads)
            order.append(task)
        return order[::-1]

    def _want(self, value: int, time: int, burden: float = 0) -> None:
        """Keep it until then, or if it is gone, what it will be recomputed from."""
        waiting = [value]
        while waiting:
            value = waiting.pop()
            if (at := self._program.makers.get(value)) is None:
                continue
            bisect.insort(self._uses[value], time)
            self._used_at[time].append(value)
            if value in self._present:
                self._burdens[value].append((time, burden))
            elif value not in self._fetches and not self._now < self._planned.get(at, -1) <= time:
                self._planned[at] = time
                waiting += self._program.tasks[at].reads

    def _next_use(self, value: int) -> int | None:
        uses = self._uses[value]
        at = bisect.bisect_right(uses, self._now)
        return uses[at] if at < len(uses) else None

    def _missing(self, values: Iterable[int]) -> list[Task]:
        """The tasks that bring these back, in order."""
        program, present, fetches = self._program, self._present, self._fetches
        if not fetches:
            return [program.tasks[at] for at in program.ancestry(values, present)]
        chain, fetched = [], set(present)
        for task in [*(program.tasks[at] for at in program.ancestry(values, present | fetches.keys())), None]:
            for value in values if task is None else task.reads:
                if value in fetches and value not in fetched:
                    fetched.add(value)
                    chain.append(fetches[value])
            chain += [task] if task else []
        return chain

    def _run_chain(self, values: Iterable[int], last: Task | None) -> None:
        chain = self._missing(values) + ([last] if last else [])
        waiting, sizes = self._waiting, self._sizes
        for task in chain:
            waiting.update(task.reads)
        for planned in chain:
            is_pass = isinstance(planned.action, Pass)
            task = self._room_for_pass(planned, is_first=planned is last) if is_pass else self._room_for(planned)
            self._order.append(task)
            self._held += sum(sizes[value] for value in task.makes if value not in self._present)
            self._present.update(task.makes)
            waiting.subtract(planned.reads)
            self._changed.update(planned.reads, task.makes)
            self._free_unwanted([*planned.reads, *task.makes])

    def _room_for(self, task: Task) -> Task:
        needed = task.scratch + sum(self._sizes[value] for value in task.makes if value not in self._present)
        first = task.reads[0] if task.writes_first else BLANK
        if first in self._present and self._waiting[first] == 1 and self._is_unwanted(first):
            needed -= self._sizes[first]
        while self._held + needed > self._room:
            if not self._evict(but=task.makes):
                raise _NoRoom
        return task

    def _room_for_pass(self, task: Task, *, is_first: bool) -> Task:
        """Return the pass as it is to run. All that it could write competes for room with what is there already."""
        present, checkpoints, sizes = self._present, self._program.checkpoints, self._sizes
        missing = [v for v in task.makes if v not in present and (self._waiting[v] or not self._is_unwanted(v))]
        makes = task.makes if is_first or not missing else missing

        def variant(without: int = BLANK) -> Pass:
            of: Pass = task.action.variant(makes, (present & checkpoints) - self._offered - {without})
            return of

        self._running = of = variant()
        self._offered = of.shared.intersection(checkpoints) - present
        present |= self._offered
        self._held += sum(sizes[value] for value in self._offered)
        self._changed |= present & checkpoints
        for offered in sorted(self._offered, reverse=True):
            if self._loss(offered) <= of.seconds_to_emit(sizes[offered]):
                self._drop(offered)
        room = self._room - sum(sizes[value] for value in makes if value not in present)
        while (left := room - self._held) < of.scratch + of.whole_peak:
            is_needed = left < of.scratch + min(of.whole_peak, self._for_chunks)
            if (value := self._cheapest(but=makes)) is None:
                if is_needed:
                    raise _NoRoom
                break
            other = variant(without=value)
            gain = of.seconds_within(left) - other.seconds_within(left + sizes[value])  # from longer chunks
            if not is_needed and gain <= self._loss(value):
                self._changed.add(value)
                break
            self._drop(value)
            self._running = of = other
        written, self._offered, self._running = self._offered & present, set(), None
        self._changed |= present & checkpoints  # those that it has read are worth less now
        return _as_variant(task, [*makes, *written], (present & checkpoints) - written, is_first)

    def _is_unwanted(self, value: int) -> bool:
        return value not in self._required and self._next_use(value) is None

    def _free_unwanted(self, values: Iterable[int]) -> None:
        for value in values:
            if value in self._program.checkpoints:  # no pass has to read one, so it stays until its room is needed
                continue
            if value in self._present and not self._waiting[value] and self._is_unwanted(value):
                self._present.remove(value)
                self._held -= self._sizes[value]

    def _ways_back(self, value: int) -> tuple[float, float]:
        """The seconds that it would take to recompute the value, and to offload and fetch it."""
        moving = self._sizes[value] / _HOST_BYTES_PER_SECOND
        if value in self._fetches:
            return float("inf"), moving
        task = self._program.tasks[self._program.makers[value]]
        recomputing = task.seconds + sum(each.seconds for each in self._missing(task.reads))
        return recomputing, 2 * moving if self._weighting.offloads else float("inf")

    def _checkpoint_loss(self, value: int, distance: float) -> float:
        """Return the seconds that later passes would take to compute a checkpoint, with those far off counting less."""
        program, present = self._program, self._present
        reached, waiting = set(), list(program.hidden[value])
        while waiting:
            if (each := waiting.pop()) not in reached:
                reached.add(each)
                waiting += () if each in present else program.hidden.get(each, ())
        passes = {program.makers[each] for each in reached if each not in program.hidden}
        times = [*(self._planned.get(at, -1) for at in passes), self._next_use(value) or -1]
        uses = sum((time - self._now) ** -distance for time in times if time > self._now)
        return uses and uses * self._ways_back(value)[0]

    def _loss(self, value: int) -> float:
        """Return the seconds that dropping a value would add later."""
        if value in self._program.checkpoints:
            return self._checkpoint_loss(value, 0)
        return min(self._ways_back(value))

    def _score(self, value: int) -> float:
        if value in self._program.checkpoints:
            loss = self._checkpoint_loss(value, self._weighting.distance)
            if self._running and value in self._running.reads:
                again = self._program.ancestry([value], self._present - self._offered - {value})
                loss += self._program.seconds(again) / _DISTANCE_OF_RUNNING_PASS**self._weighting.distance
            return float(loss / self._sizes[value])
        burden = sum(seconds for time, seconds in self._burdens[value] if time > self._now)
        distance = (self._next_use(value) or self._now + 1) - self._now
        seconds = min(self._ways_back(value)) + self._weighting.burden * burden
        return float(seconds / self._sizes[value] / distance**self._weighting.distance)

    def _evict(self, but: Iterable[int] = ()) -> bool:
        if (value := self._cheapest(but)) is not None:
            self._drop(value)
        return value is not None

    def _cheapest(self, but: Iterable[int]) -> int | None:
        """Scores mostly rise as the play goes on, so only the lowest has to be brought up to date."""
        candidates = self._candidates
        for value in self._changed & self._present:
            heapq.heappush(candidates, (0, value))
        self._changed = set()
        while candidates:
            _, value = heapq.heappop(candidates)
            if value not in self._present or value in self._required or not self._sizes[value]:
                continue
            if self._waiting[value] or value in but:  # it returns once it has been used
                continue
            score = self._score(value)
            if candidates and score > candidates[0][0]:
                heapq.heappush(candidates, (score, value))
                continue
            return value
        return None

    def _drop(self, value: int) -> None:
        self._present.remove(value)
        self._held -= (nbytes := self._sizes[value])
        if value in self._fetches or (time := self._next_use(value)) is None:
            return
        recomputing, moving = self._ways_back(value)
        if moving < recomputing and value not in self._program.checkpoints:
            self._sizes.append(0)
            copy = len(self._sizes) - 1
            self._order.append(Task(Move(True, nbytes), [value], [copy], moving / 2))
            self._fetches[value] = Task(Move(False, nbytes), [copy], [value], moving / 2)
            return
        at = self._program.makers[value]
        self._planned[at] = time
        for source in self._program.tasks[at].reads:
            self._want(source, time, recomputing)
