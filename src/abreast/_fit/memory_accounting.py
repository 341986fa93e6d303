"""How much memory a device has for tensors, and how much of it they hold."""

import ctypes
import math
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast import _torch
from abreast._base.limits import free_memory, left_under_ulimits
from abreast._base.live_objects import live_objects
from abreast._base.simulated import Simulated
from abreast._comm.segments import expand_segments
from abreast._fit.optimizer_needs import OptimizerNeeds, needs_of
from abreast._fit.values import Value
from abreast._ops.costs.allocator import MIB
from abreast._ops.costs.card_models import Card
from abreast._split.shard.paged_shards import PagedShards

_USABLE_ON_CPU, _USABLE_ON_CARDS = 0.97, 0.94  # the rest is for scratch that we do not know of, and for gaps
_AFTER_RUNNING_OUT, _LEAST_USABLE = 0.85, 0.5
_GAP_BYTES = 40 * MIB  # at least, on a full card, since its allocator takes memory in blocks of half that
_CROWDED = 0.7  # of a card, beyond which its free memory may be in pieces too small to use
_CROWDED_ON_CPU = 0.25
_LIBRARY_BYTES, _THREAD_BYTES = 48 * MIB, 16 * MIB  # what kernels have yet to map for their own code and buffers
_SPARE_BESIDE_PAGES = 1 / 128
_SECONDS_PER_SECOND_LOOKING = 100
_M_MMAP_THRESHOLD = -3


class MemoryAccount:
    def __init__(self, device: torch.device, budget: int | None, ranks: int) -> None:
        """`ranks` share this machine's memory."""
        self.device, self._asked, self.ranks = device, budget, ranks
        planned = None if Simulated.current is None else Simulated.current.cards.card_planned
        self.is_traced = planned is not None
        self.card: Card = planned or _card_of(device)
        self.budget = 0
        self._share = _USABLE_ON_CPU if self.card.is_cpu else _USABLE_ON_CARDS
        self.process_bytes = 0  # beside its tensors, where the budget is large enough to count them
        self._most_usable = math.inf
        self._has_aim = True
        self._counts_gaps = False  # in the CPU's heap, since the limit is on the whole process
        self._found: dict[int, int] = {}  # the bytes at each address, of the tensors that a look found
        self._found_bytes = 0
        self._next_look = 0.0
        self._first_use = 0
        self._resident_at_look = 0
        self._is_due = True
        self.needs = OptimizerNeeds()  # for the weights that are plain
        self.paged: PagedShards | None = None
        self._most_needed = 0
        self.is_expandable = False

    @property
    def limit(self) -> int:
        return self._usable(self.budget)

    @property
    def aim(self) -> int:
        return self._usable(self.budget - self.process_bytes)

    def _usable(self, budget: int) -> int:
        return int(min(budget * self._share, self._most_usable))

    def budget_for(self, nbytes: int) -> int:
        return int(nbytes / self._share) + 1

    def ran_out(self) -> bool:
        """Leave more of the budget unused from now on. Returns False if that has been tried often enough."""
        self._share, self._most_needed = self._share * _AFTER_RUNNING_OUT, 0
        return self._share > _LEAST_USABLE

    def give_up_aim(self) -> None:
        self._has_aim, self.process_bytes = False, 0

    def look_again(self, *, surely: bool) -> None:
        """A look through Python's objects takes some tens of milliseconds."""
        self._is_due |= surely or time.monotonic() > self._next_look

    def in_use(self, holding: Iterable[Value]) -> int:
        """With the state that optimizers will make in their first step. Pages count for what those in passing take."""
        own = [(value, _torch.address_of(value.memory)) for value in holding if value.memory is not None]
        if self._is_due:
            self._look({address for value, address in own if value.node is not None}, own)
        if not self.card.is_cpu:
            for_pages = 0 if self.paged is None else self.paged.working_bytes - self.paged.count_on_card()
            return torch.cuda.memory_allocated(self.device) + for_pages + self.needs.future_state_bytes
        others = {at: value.nbytes for value, at in own if value.node is not None or at not in self._found}
        return self._found_bytes + sum(others.values()) + self.needs.future_state_bytes

    def growth(self) -> int:
        """Of the memory that is really in use, since the first time that this was asked. Graphs count too."""
        if self.is_traced:
            return 0
        now = psutil.Process().memory_info().rss if self.card.is_cpu else torch.cuda.memory_allocated(self.device)
        self._first_use = self._first_use or now
        return max(int(now - self._first_use - _LIBRARY_BYTES * self.card.is_cpu), 0)

    def unseen_bytes(self) -> int:
        """By how much the process has grown since a look last counted the CPU's tensors. Much calls for another."""
        if self.is_traced or not self.card.is_cpu or self._is_due:
            return 0
        grown = psutil.Process().memory_info().rss - self._resident_at_look
        self._is_due = abs(grown) > max(self.aim - self._found_bytes, self.aim / 8) / 2
        return 0 if self._is_due else max(int(grown), 0)

    def make_room(self, nbytes: int) -> None:
        """Before what is in use grows to this. Pages may then take all that no step has needed."""
        if self.paged is not None and nbytes > self._most_needed:
            self._most_needed = nbytes
            self.paged.resize(int(self.aim * (1 - _SPARE_BESIDE_PAGES)) - nbytes)

    def start_measuring(self) -> None:
        """Take all pages off the card, so that its next peak is what everything else needs."""
        assert self.paged is not None
        self.paged.resize(0)
        torch.cuda.reset_peak_memory_stats(self.device)

    def end_measuring(self) -> int:
        peak: int = torch.cuda.max_memory_allocated(self.device)
        needed, self._most_needed = max(peak, self._most_needed), 0
        self.make_room(needed)
        return peak

    def expect(self, plain_peak: int) -> None:
        """Have the allocator waste less, at some cost in time, if the peak is to be near the budget."""
        if self._counts_gaps and plain_peak > _CROWDED_ON_CPU * self.aim:
            self._counts_gaps = False
            return_freed_memory()
        elif not self.card.is_cpu and not self.is_expandable and plain_peak >= _CROWDED * self.budget:
            self.is_expandable = True
            expand_segments()

    def _look(self, computed: set[int], own: list[tuple[Value, int]]) -> None:
        started = time.monotonic()
        objects = live_objects(Tensor, Optimizer) if self.card.is_cpu else live_objects(Optimizer)
        optimizers = [each for each in objects if isinstance(each, Optimizer)]
        self.needs = needs_of(optimizers, self._plain_bytes, is_cpu=self.card.is_cpu)
        if self.card.is_cpu:
            tensors = [each for each in objects if isinstance(each, Tensor)]
            found = storages_of(tensors, is_traced=self.is_traced)
            self._found = {at: nbytes for at, nbytes in found.items() if at not in computed}
            self._found_bytes = sum(self._found.values())
            self._resident_at_look = psutil.Process().memory_info().rss
        held = self._found_bytes + sum(value.nbytes for value, address in own if address in computed)
        capacity = self._capacity(held)
        self.budget = int(min(self._asked or math.inf, capacity))
        if not self.card.is_cpu and (full := self.card.usable_bytes(self.ranks) if self.is_traced else capacity):
            self._most_usable = max(full - _GAP_BYTES, full / 2)
        self._is_due = False
        self._next_look = time.monotonic() + _SECONDS_PER_SECOND_LOOKING * (time.monotonic() - started)

    def _capacity(self, held: int) -> float:
        if self.is_traced:
            return float("inf") if self._asked else self.card.usable_bytes(self.ranks)
        if not self.card.is_cpu:
            free, total = torch.cuda.mem_get_info(self.device)
            if Simulated.current is not None:
                return float("inf") if self._asked else total
            allowed = torch.cuda.get_per_process_memory_fraction(self.device) * total
            return min(free + torch.cuda.memory_reserved(self.device), allowed)
        slack = library_bytes()
        left = [free_memory() / self.ranks, *left_under_ulimits()]
        capacity = max(min(left) + held - slack, 0)
        if self._asked and self._has_aim:
            others = max(psutil.Process().memory_info().rss - held, 0) + slack
            is_counted = counts_process(self._asked, others)
            self.process_bytes = max(min(self._asked, int(capacity)) - (self._asked - others), 0) * is_counted
        self._counts_gaps = len(left) > 1 or self.process_bytes > 0
        return capacity

    def _plain_bytes(self, weight: Tensor) -> int:
        is_plain = not _torch.has_own_dispatch(weight) and not weight.is_sparse
        return weight.nbytes if is_plain and weight.device == self.device else 0


def library_bytes() -> int:
    return _LIBRARY_BYTES + _THREAD_BYTES * torch.get_num_threads()


def counts_process(budget: int, other_bytes: int) -> bool:
    """A budget that Python and torch would take most of can only be meant for tensors."""
    return other_bytes <= 0.75 * budget


def _card_of(device: torch.device) -> Card:
    if device.type == "cpu":
        return Card("CPU", 0, None, torch.get_num_threads())
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.name, properties.total_memory, (properties.major, properties.minor))


def storages_of(tensors: list[Tensor], *, is_traced: bool) -> dict[int, int]:
    """The CPU's allocator keeps no count, so its tensors are found among Python's objects."""
    found = {}
    with _torch.without_subclass_functions():
        # A view whose base has been written answers `is_leaf` by making its `grad_fn` anew, or by raising.
        bases = [each for each in tensors if each.requires_grad and _torch.view_base(each) is each]
        tensors += [each.grad for each in bases if each.is_leaf and each.grad is not None]
        for tensor in tensors:
            storage = None if torch.nn.parameter.is_lazy(tensor) else _torch.plain_storage(tensor)
            # What cannot be resized may be a mapped file, and counts only as a part of the process.
            if storage is not None and storage.device.type == "cpu" and (is_traced or storage.resizable()):
                found[_torch.address_of(tensor)] = storage.nbytes()
    return found


def return_freed_memory() -> None:
    """Left to itself, glibc keeps freed blocks of up to 32 MiB in a heap that cannot shrink past a live one."""
    if "MALLOC_MMAP_THRESHOLD_" in os.environ:  # the user's choice stands
        return
    with suppress(OSError, AttributeError):
        library: Any = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_THRESHOLD, MIB // 4)
