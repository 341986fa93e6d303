"""What the search works on: tasks that read and make numbered values, and an order in which to run them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from abreast._fit.work import Work

BLANK = -1  # stands for memory that nothing has written


class Kernel(NamedTuple):
    work: Work
    node: int  # which recorded call has its other arguments
    is_whole: bool = False  # its first run has effects, so it cannot be divided


def scratch_for(work: Work, reads: Sequence[int]) -> int:
    """An argument that is read only for its shape still takes memory."""
    pairs = list(zip(reads, work.views, strict=True))[work.writes_first :]
    return work.scratch + sum(view.layout.extent for value, view in pairs if value == BLANK)


class Move(NamedTuple):
    """A value's copy to the host, or back."""

    to_host: bool
    nbytes: int


@dataclass(eq=False, slots=True)
class Task:
    action: Any  # a Kernel or a Move, or a pass's Pass or Emit
    reads: Sequence[int]
    makes: Sequence[int]
    seconds: float
    scratch: int = 0
    is_fresh: bool = True  # it has never run. Others run only to recompute.
    writes_first: bool = False  # it takes over the memory of what it reads first, or else a copy
    reusable: Sequence[int] = ()  # the positions of the operands over which its result may be written


@dataclass
class TaskList:
    tasks: list[Task]  # each after those that it reads from
    sizes: list[int]  # of each value, and 0 for one that is given from outside
    required: Sequence[int]  # the values that must be there at the end
    resident: frozenset[int] = frozenset()  # those that are there at the start, and can be recomputed
    hoped: Sequence[int] = ()  # those that the script holds, and so may need later
    hidden: dict[int, list[int]] = field(default_factory=dict)  # values within passes, and those made from each
    checkpoints: frozenset[int] = frozenset()  # hidden values that one pass may write whole, for later ones to read
    makers: dict[int, int] = field(default_factory=dict)  # a value's task

    def __post_init__(self) -> None:
        self.makers = {value: at for at, task in enumerate(self.tasks) for value in task.makes}

    def ancestry(self, values: Iterable[int], present: Any) -> list[int]:
        """The tasks that it takes to make `values` from those that are `present`, in order."""
        found: set[int] = set()
        waiting, makers, tasks = list(values), self.makers, self.tasks
        while waiting:
            value = waiting.pop()
            if value not in present and (at := makers.get(value)) is not None and at not in found:
                found.add(at)
                waiting += tasks[at].reads
        return sorted(found)

    def seconds(self, tasks: Iterable[int]) -> float:
        return sum(self.tasks[at].seconds for at in tasks)


class Step(NamedTuple):
    task: Task
    frees: list[int]  # afterwards
    held: int  # bytes while it runs, without its scratch
    overwrites: int | None  # the position of the operand whose memory its result takes over


class Schedule:
    """Tasks in order. Each value is freed after its last reader, unless it is among those `kept` at the end."""

    def __init__(
        self, program: TaskList, order: Sequence[Task], kept: Iterable[int], sizes: Sequence[int] = ()
    ) -> None:
        self.sizes = sizes = sizes or program.sizes
        self.kept = frozenset(kept)
        self.steps: list[Step] = []
        alive = set(self.kept)
        held = sum(sizes[value] for value in alive)
        self.held_at_end = held
        for task in reversed(order):
            unused = [value for value in task.makes if value not in alive]
            last = [value for value in dict.fromkeys(task.reads) if value not in alive and value != BLANK]
            positions = (0,) if task.writes_first else task.reusable
            taken = next((at for at in positions if task.reads[at] in last and task.reads[at] in program.makers), None)
            held += sum(sizes[value] for value in (*unused, *last))
            self.steps.append(
                Step(task, unused + last, held - (0 if taken is None else sizes[task.reads[taken]]), taken)
            )
            held -= sum(sizes[value] for value in task.makes)
            alive.difference_update(task.makes)
            alive.update(last)
        self.steps.reverse()
        self.dropped = program.resident - alive  # before the first step
        self.passes: dict[int, Any] = {}  # the chunks of the steps that are passes
        self.peak = max((step.held + step.task.scratch for step in self.steps), default=self.held_at_end)
        self.seconds = sum(task.seconds for task in order)
        self.is_plain = False
        self.way: Any = None, None  # how the search has found it


def plainly(program: TaskList) -> Schedule:
    """As the script would have run."""
    order = [program.tasks[at] for at in program.ancestry(program.required, program.resident)]
    present = program.resident.union(*(task.makes for task in order))
    sources = [value for at in program.ancestry(program.hoped, present) for value in program.tasks[at].reads]
    schedule = Schedule(program, order, present.intersection([*program.required, *program.hoped, *sources]))
    schedule.is_plain = True
    return schedule
