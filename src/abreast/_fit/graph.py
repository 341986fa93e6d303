"""One device's recorded calls, and running those that something needs."""

import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.live_bytes import LiveBytes
from abreast._base.order import ORDER
from abreast._base.simulated import seeing_cards
from abreast._fit.memory_accounting import MemoryAccount
from abreast._fit.schedule_execution import execute
from abreast._fit.search import Search, Way
from abreast._fit.sharded_roots import ShardedRoots
from abreast._fit.step_tally import StepTally
from abreast._fit.tasks import BLANK, Kernel, Schedule, Task, TaskList, plainly, scratch_for
from abreast._fit.values import Cell, Node, Value, can_snapshot, is_lendable, snapshot
from abreast._fit.work import Work
from abreast._split.shard.sharded_tensor import ShardedTensor
from abreast._torch import deferring, modes

_MOST_SCHEDULES = 512
_MOST_WAYS = 3
_SLOW_TO_SEARCH = 1000  # recorded calls
_MORE_ROOM = 1.1  # times what a schedule was made for, at which a cheaper one is looked for
_SPARE = 1 / 32  # of the room, for what the script allocates by itself


class NoRoom(Exception):
    def __init__(self, search: Search, room: int, held: int) -> None:
        self.search, self.room, self.held = search, room, held


class _Numbered:
    """The nodes that lead to some values, as a program."""

    def __init__(self, required: Sequence[Value], live: Sequence[Value], *, stops_at_memory: bool) -> None:
        found: set[Node] = set()
        waiting: list[Value | None] = [*required, *live]
        frontier: dict[Value, None] = {}
        while waiting:
            value = waiting.pop()
            if value is None or value.node is None or value.node in found:
                continue
            if value.memory is None or not stops_at_memory:
                found.add(value.node)
                waiting += value.node.reads
            else:
                frontier[value] = None
        self.nodes = sorted(found, key=lambda node: node.serial)
        self.values: list[Value | None] = []
        numbers: dict[Value | None, int] = {None: BLANK}
        sizes: list[int] = []
        tasks = []

        def number(value: Value | None, nbytes: int) -> int:
            if value is not None:
                numbers[value] = len(sizes)
            self.values.append(value)
            sizes.append(nbytes)
            return len(sizes) - 1

        for value in frontier:
            if value.node not in found:
                tasks.append(Task(None, (), [number(value, value.nbytes)], 0, is_fresh=False))
        for at, node in enumerate(self.nodes):
            reads = tuple(numbers[value] if value in numbers else number(value, 0) for value in node.reads)
            made = [each() for each in node.makes]
            makes = [
                number(value if value and value.node else None, n) for value, n in zip(made, node.sizes, strict=True)
            ]
            work = node.work
            kernel = Kernel(work, at, node.has_effects)
            tasks.append(
                Task(kernel, reads, makes, work.seconds, scratch_for(work, reads), node.is_fresh, work.writes_first)
            )
        own = {value: at for task in tasks for at in task.makes if (value := self.values[at]) is not None}
        self.program = TaskList(
            tasks,
            sizes,
            sorted({own[value] for value in required if value in own}),
            frozenset(at for value, at in own.items() if value.memory is not None),
            sorted({own[value] for value in live if value in own}),
        )

    @property
    def resident_bytes(self) -> int:
        return sum(self.program.sizes[value] for value in self.program.resident)

    @property
    def key(self) -> Hashable:
        program = self.program
        tasks = tuple((task.action, task.reads, task.is_fresh) for task in program.tasks)
        return tasks, tuple(program.sizes), tuple(program.required), program.resident, tuple(program.hoped)

    @property
    def structure(self) -> int:
        """What stays the same when only lengths change."""
        return hash(tuple(node.work.operator for node in self.nodes))


class Graph:
    """Any thread may use it, while it holds `ORDER`."""

    def __init__(self, room: MemoryAccount) -> None:
        self.room = room
        self.device = room.device
        self.tally = StepTally()
        self.cells = LiveBytes[Cell]()  # that are not settled
        self._holding: weakref.WeakSet[Value] = weakref.WeakSet()  # some memory
        self._roots: weakref.WeakValueDictionary[int, Value] = weakref.WeakValueDictionary()  # by address
        self._lent: weakref.WeakSet[Value] = weakref.WeakSet()  # that lie in a weight's own memory
        self._sharded = ShardedRoots()
        self._failed: weakref.WeakSet[Node] = weakref.WeakSet()
        self._schedules: OrderedDict[Hashable, tuple[Schedule, int, int]] = OrderedDict()
        self._ways: dict[int, list[Way]] = {}

    def searching(self) -> None:
        """Called before a search that may take seconds."""

    def cell(self, nbytes: int, value: Value | None) -> Cell:
        cell = Cell(self, nbytes, value)
        self.cells.add(cell, nbytes)
        self.tally.most_deferred = max(self.tally.most_deferred, self.cells.nbytes)
        return cell

    def holding(self, memory: Tensor) -> Value:
        value = Value(None, modes.storage_of(memory).nbytes(), memory)
        self._holding.add(value)
        return value

    def taking_over(self, value: Value, equal: Value) -> Value:
        """Give a value the memory of another, as if its own call had run."""
        if value.node is not None and equal.memory is not None:
            value.memory, value.node.runs, equal.memory = equal.memory, 1, None
            self._holding.remove(equal)
            self._holding.add(value)
        return value

    def can_read_later(self, tensor: Tensor) -> bool:
        return self.room.is_traced or not tensor.numel() or can_snapshot(tensor) or is_lendable(tensor)

    def root(self, tensor: Tensor) -> Value:
        """What a plain or sharded tensor's storage holds now."""
        if isinstance(tensor, ShardedTensor):
            return self._sharded.root(tensor)
        if self.room.is_traced or not can_snapshot(tensor):
            value = self.holding(tensor.as_strided((0,), (1,), 0))
            if not self.room.is_traced:
                value.lender = tensor, deferring.version_of(tensor)
                self._lent.add(value)
            return value
        # A write moves the writer, so a snapshot's address always holds the same. But some kernels ask to write to
        # what they only read, and that moves the snapshot.
        known = self._roots.get(address := _torch.address_of(tensor))
        if known is None or known.memory is None or _torch.address_of(known.memory) != address:
            known = self._roots[address] = self.holding(snapshot(tensor).as_strided((0,), (1,), 0))
        return known

    def live_values(self) -> list[Value]:
        """Return the recorded values that the script holds. One that cannot be computed waits until it is read."""
        live = [cell.value for cell in self.cells.listed() if cell.value is not None and cell.value.node is not None]
        overwritten = {value for value in self._lent if value.is_overwritten}
        if not self._failed and not overwritten:
            return live
        spoiled = set(self._failed)
        for node in _Numbered((), live, stops_at_memory=True).nodes:
            missing = (value.node for value in node.reads if value is not None and value.memory is None)
            if not overwritten.isdisjoint(node.reads) or not spoiled.isdisjoint(missing):
                spoiled.add(node)
        return [value for value in live if value.memory is not None or value.node not in spoiled]

    def held_bytes(self) -> int:
        return self.room.in_use(self._holding)

    def held_now(self) -> int:
        """Unlike `held_bytes`, with what the script has made since its tensors were last counted."""
        unseen = self.room.unseen_bytes()  # first, since it may ask for a new count
        return self.held_bytes() + unseen

    def is_large(self, nbytes: int) -> bool:
        if not self.room.budget:
            self.held_bytes()
        return nbytes > self.room.aim * _SPARE

    def root_bytes(self) -> int:
        sizes = {
            _torch.address_of(each.memory): each.nbytes for each in self._roots.values() if each.memory is not None
        }
        return sum(sizes.values()) + self._sharded.nbytes

    def compute(self, required: Sequence[Value], spare: int = 0) -> None:
        """Raises NoRoom. `spare` bytes are left free afterwards, if they can be."""
        with ORDER, deferring.as_in_a_kernel():
            while True:
                try:
                    return seeing_cards(self._compute)(required, spare)  # type: ignore[no-any-return]
                except torch.OutOfMemoryError:  # a kernel has taken scratch that we do not know of
                    if not self.room.ran_out():
                        raise
                self.tally.is_plain = False  # what the schedule had made is gone

    def _compute(self, required: Sequence[Value], spare: int) -> None:
        live = self.live_values()
        # While nothing has been dropped, the calls that have yet to run are all that matter.
        for stops_at_memory in (True, False)[not self.tally.is_plain :]:
            numbered = _Numbered(required, live, stops_at_memory=stops_at_memory)
            self._drop_all_but(numbered.values)
            fixed, spare = self.held_bytes() - numbered.resident_bytes, max(spare, int(self.room.aim * _SPARE))
            if stops_at_memory:
                plain_peak = (schedule := plainly(numbered.program)).peak
                if fixed + max(schedule.peak, schedule.held_at_end + spare) <= self.room.aim:
                    break
        else:
            schedule, plain_peak = self._schedule(numbered, fixed, spare)
        self.tally.add(schedule, fixed, plain_peak)
        self.room.expect(fixed + plain_peak)
        self.room.make_room(fixed + schedule.peak)
        self._run(numbered, schedule)

    def _drop_all_but(self, values: Iterable[Value | None]) -> None:
        for value in set(self._holding).difference(values):
            if value.node is not None:
                value.memory = None
                self._holding.remove(value)

    def _schedule(self, numbered: _Numbered, fixed: int, spare: int) -> tuple[Schedule, int]:
        key, room = numbered.key, self.room.aim - fixed
        if key in self._schedules:
            schedule, planned_for, plain_peak = self._schedules[key]
            if schedule.peak <= room <= planned_for * _MORE_ROOM:
                self._schedules.move_to_end(key)
                return schedule, plain_peak
        search = Search(numbered.program, offloads=not self.room.card.is_cpu)
        structure = numbered.structure
        found = next(filter(None, (search.in_way(way, room, spare) for way in self._ways.get(structure, ()))), None)
        if found is None:
            if len(numbered.nodes) >= _SLOW_TO_SEARCH and search.plain.peak > room:
                self.searching()
            if (found := search.within(room, spare)) is not None and isinstance(found.way, Way):
                way = found.way._replace(cost=search.cost_of(found))
                self._ways[structure] = [way, *self._ways.get(structure, ())][:_MOST_WAYS]
        if found is None and self.room.aim < self.room.limit:
            self.room.give_up_aim()
            found = search.within(room := self.room.aim - fixed, spare)
        if found is None:
            raise NoRoom(search, room, fixed)
        self._schedules[key] = found, room, search.plain.peak
        if len(self._schedules) > _MOST_SCHEDULES:
            self._schedules.popitem(last=False)
        return found, search.plain.peak

    def _run(self, numbered: _Numbered, schedule: Schedule) -> None:
        values, nodes, program = numbered.values, numbered.nodes, numbered.program
        memory = {at: value.memory for at, value in enumerate(values) if value is not None and value.memory is not None}
        for at in program.resident:
            value = values[at]
            assert value is not None
            value.memory = None
            self._holding.remove(value)

        def run(at: int, work: Work, given: list[Tensor]) -> list[Tensor]:
            self.tally.ran(nodes[at], work)
            try:
                return nodes[at].run(work, given)
            except torch.OutOfMemoryError:
                raise
            except Exception:
                self._failed.add(nodes[at])
                raise

        execute(schedule, memory, run)
        for at in schedule.kept:
            if (value := values[at]) is not None:
                value.memory = memory[at]
                self._holding.add(value)
        for at in program.required:
            # No gradient is recomputed, and the calls that led to one can then be forgotten.
            if (value := values[at]) is not None and value.node is not None and value.node.is_gradient:
                value.node = None

    def settle(self, cell: Cell) -> None:
        """Make a cell whose value is there into ordinary memory, which anyone may write."""
        memory = self.blank(cell.nbytes) if cell.value is None else cell.value.memory
        assert memory is not None
        before = None if cell.value is None else weakref.ref(cell.value)
        cell.value, cell.is_settled = self.holding(memory), True
        self.cells.discard(cell)
        if before is None or (value := before()) is None or self.room.is_traced:
            return
        if value.node is None:  # recorded calls still read it
            value.memory = snapshot(memory) if can_snapshot(memory) else torch.clone(memory)
        else:
            value.memory = None
            self._holding.remove(value)

    def blank(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)
