"""Each device pages its own shares. The lead turns that on for all of them, and says how much they may keep."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from abreast import _torch
from abreast._base.live_objects import live_objects
from abreast._base.order import ORDER
from abreast._base.simulated import seeing_cards
from abreast._comm.segments import expand_segments
from abreast._ops.operators import operator_of
from abreast._ops.rules.entries import ENTRIES
from abreast._split.entry import allow_unpacked_weights, make_weights_plain
from abreast._split.shard.gathers import COPIES_BYTES
from abreast._split.shard.paging.paged_tensor import paging, run_queued
from abreast._split.shard.paging.pager import SLICES_AT_ONCE, Pager
from abreast._split.shard.sharded_tensor import ShardedTensor
from abreast._split.shard.share_storage import Shards

_FIRST_SHARE = 3 / 4  # of the limit, which pages may take until a step has shown what else is needed


class PagedShards:
    def __init__(self, shards: Shards, card: torch.device, limit: int) -> None:
        """All tensors on a card may take `limit` bytes."""
        self.shards = shards
        self.trains = False
        self.step_bytes = 0  # that crossed to the lead's card or from it, in the latest step
        self.steps = 0  # of optimizers, or where nothing trains, calls of models
        self._moved_before = 0
        capacity = int(limit * _FIRST_SHARE) if shards.can_be_read_later else 0
        with ORDER:
            self.pager = shards.pager = Pager(card, limit, capacity)
            shards.their_pagers = shards.followers.make(_new_pager, torch.device("cuda"), limit, capacity)
            gathers = shards.gathers
            gathers.are_paged, gathers.keeps_copies, gathers.most_copies_bytes = True, False, self.pager.ahead_bytes
            for storage in {each.split_storage for each in live_objects(ShardedTensor)}:
                if storage.shards is shards and storage.parts:
                    storage.hold(storage.parts[0], storage.remote)

    @contextmanager
    def active(self) -> Iterator[None]:
        allow_unpacked_weights()
        with register_optimizer_step_post_hook(self.end_step), ExitStack() as stack:
            # Where work is split, the handlers that cut the inputs see to this.
            for op, entry in ENTRIES.items() if self.shards.can_be_read_later else ():
                if entry.is_recurrent:
                    stack.enter_context(_torch.intercepting_also(op, seeing_cards(partial(_with_plain_weights, op))))
            yield

    @property
    def host_bytes(self) -> int:
        return self.pager.host_bytes * self.shards.followers.count

    def count_on_card(self) -> int:
        """Return the bytes of the pages that are kept or on their way. Gathered copies are dropped."""
        self.shards.gathers.make_room()
        return self.pager.kept_bytes + self.pager.link.held_bytes

    @property
    def working_bytes(self) -> int:
        """What the pages that pass through may take at once."""
        pager = self.pager
        in_forward = max(pager.largest_bytes, min(pager.ahead_bytes, COPIES_BYTES)) + pager.ahead_bytes
        if not self.trains:
            return in_forward
        # Backward also has a gradient that is being taken over, and those that are leaving.
        return in_forward + pager.largest_bytes + max(pager.largest_bytes, pager.ahead_bytes)

    @property
    def step_working_bytes(self) -> int:
        """What an optimizer's step may take beyond that."""
        return max(SLICES_AT_ONCE * min(self.pager.slice_bytes, self.pager.largest_bytes) - self.working_bytes, 0)

    def resize(self, capacity: int) -> None:
        self._on_each(_resize, capacity)

    def _count_step(self) -> None:
        self.steps += 1
        moved = self.pager.link.moved_bytes
        self.step_bytes, self._moved_before = moved - self._moved_before, moved

    def end_inference(self) -> None:
        self._on_each(_drop_unwanted)
        if not self.trains:
            self._count_step()

    def end_step(self, *_: object) -> None:
        if self.shards.followers.are_reachable:
            self._on_each(_run_queued)
            self._count_step()

    def _on_each(self, routine: Any, *row: Any) -> None:
        with ORDER:
            given = [self.shards.their_pagers, *row]
            self.shards.followers.run(routine, given, then=lambda: routine(0, self.pager, *row))


def _with_plain_weights(op: Any, /, *args: Any) -> Any:
    """Torch reads the addresses of a recurrent layer's weights, before any subclass is asked."""
    make_weights_plain(operator_of(op), row := list(args))
    return _torch.passing_on(op)(*row)


def _new_pager(device: int, kind: torch.device, limit: int, capacity: int) -> list[Any]:
    expand_segments()
    return [Pager(torch.empty(0, device=kind).device, limit, capacity)]


def _resize(device: int, pager: Pager, capacity: int) -> list[Tensor]:
    paging(pager.resize)(capacity)
    return []


def _run_queued(device: int, pager: Pager) -> list[Tensor]:
    run_queued(pager)
    return []


def _drop_unwanted(device: int, pager: Pager) -> list[Tensor]:
    for queue in list(pager.queues):
        queue.drop_unwanted()
        if not queue.operations:
            del pager.queues[queue]
    return []
