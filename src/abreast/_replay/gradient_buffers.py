"""A replayed backward leaves the weights' gradients in buffers that last, on every device, with their mirrors.

The script is handed these very buffers, so a gradient costs the host almost nothing. That is safe only if it has let go
of them by the next backward. A script that has once held on is given copies from then on.
"""

import enum
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.geometry import densified
from abreast._comm import copies
from abreast._comm.followers import Followers
from abreast._comm.groups import share_length
from abreast._comm.instructions import Remote
from abreast._replay.replayer import Fixed, fix
from abreast._replay.weights import Snapshot, entire_mirrors, picker
from abreast._split.shard.sharded_tensor import ShardedTensor, from_share
from abreast._torch.holders import Holders, storage_ids, storages_of

_numbers = itertools.count()
_gradient_of = operator.attrgetter("grad")


class Copying(enum.IntEnum):
    NEVER = 0
    UNLESS_ADDED = 1  # to a gradient that is there already, as in accumulation
    ALWAYS = 2


class _Lasting:
    """Memory for some weights' gradients, or for their shares. `followers` have theirs too, if they are given."""

    def __init__(self, weights: Sequence[Any], followers: Followers | None) -> None:
        self.wrappers = {
            at: functools.partial(from_share, each.split_storage.shards, window=densified(each.shape, each.stride()))
            for at, each in enumerate(weights)
            if isinstance(each, ShardedTensor)
        }
        forms = [(each.numel(), each.dtype, each.device, at in self.wrappers) for at, each in enumerate(weights)]
        count = 1 if followers is None else followers.count
        with _torch.as_kernels_run():
            self.tensors = [
                _blanks(0, [forms[at]], count)[0] if at in self.wrappers else torch.empty_like(each)
                for at, each in enumerate(weights)
            ]
        self._holders = Holders(self.tensors) if weights else None
        self._addresses = storage_ids(storages_of(self.tensors))
        self._followers = followers
        self.remotes: list[Remote] = []
        self.remote: Remote | None = None  # of the followers' `Fixed`
        if followers is not None:
            self.remotes = followers.run(_blanks, [list(map(list, forms)), count], len(forms))[0]
            self.remote = followers.make(fix, self.remotes, None)

    def are_free(self) -> bool:
        return self._holders is None or self._holders.have_let_go()

    def gradients(self, places: Sequence[int]) -> list[Tensor]:
        """New tensors over the memory that every device has just filled at these places."""
        self._adopt_mirrors(picker([at for at in places if at not in self.wrappers] if self.wrappers else places))
        with _torch.not_repeating():
            aliases = list(map(Tensor.detach, picker(places)(self.tensors)))
        if not self.wrappers:
            return aliases
        pairs = zip(places, aliases, strict=True)
        return [self.wrappers[at](each, self.remotes[at]) if at in self.wrappers else each for at, each in pairs]

    def _adopt_mirrors(self, pick: Callable[[Any], Any]) -> None:
        tensors = pick(self.tensors)
        if self._followers is None:
            return copies.forget(filter(_torch.is_unwritten, tensors))  # a graph's write leaves no mark
        mirrors = list(pick(self.remotes))
        if entire_mirrors(pick(self._addresses), self._followers) != mirrors:
            copies.forget(tensors)
            self._followers.mirrors.adopt(tensors, mirrors)
        elif unmarked := list(itertools.filterfalse(_torch.is_unwritten, tensors)):
            _torch.watch_writes(unmarked)


class GradientBuffers:
    """For one call at a time."""

    def __init__(self, weights: Sequence[Tensor], followers: Followers | None, copying: Copying) -> None:
        self.number = next(_numbers)
        self.copying = copying
        self._claim: Callable[[], object] = lambda: None
        has_shares = any(isinstance(each, ShardedTensor) for each in weights)
        self._followers = followers if followers is not None and (followers.keep_gradients or has_shares) else None
        self._filled = _Lasting(weights, self._followers)
        self._spare: _Lasting | None = None
        self.own = Fixed(self._filled.tensors)
        self.remote = self._filled.remote or (followers and followers.make(fix, [], None))
        self.are_mirrored = self._followers is not None

    @property
    def is_taken(self) -> bool:
        """Whether a call waits for its backward."""
        return self._claim() is not None

    def take(self, claim: object) -> None:
        self._claim = weakref.ref(claim)

    def are_free(self) -> bool:
        """Whether the script has let go of every gradient."""
        return self._filled.are_free()

    def is_share(self, place: int) -> bool:
        return place in self._filled.wrappers

    @contextmanager
    def keeping_values(self) -> Iterator[None]:
        """For trials, which write to the buffers. The script may not have cleared its gradients yet."""
        if self.are_free():
            yield
            return
        snapshot, followers = Snapshot(self._filled.tensors), self._followers
        theirs = followers and followers.make(_snapshot, self.remote)
        try:
            yield
        finally:
            snapshot.restore()
            if followers is not None and followers.stream.is_sound:
                followers.run(_restore, [theirs])

    def hand_out(self, weights: Sequence[Tensor], places: Sequence[int]) -> list[Tensor]:
        """Return the gradients that a backward has left at these places. `weights` has one for each buffer."""
        pick = picker(places)
        is_safe = self.copying is Copying.NEVER
        if self.copying is Copying.UNLESS_ADDED:
            leaves = [each for each in pick(weights) if each.is_leaf]
            is_safe = len(leaves) == len(places) and type(None) not in map(type, map(_gradient_of, leaves))
        if is_safe or not places:
            return self._filled.gradients(places)
        if self._spare is None or not self._spare.are_free():
            self._spare = _Lasting(weights, self._followers)
        with _torch.as_kernels_run():
            _copy(0, Fixed(self._spare.tensors), self.own, places)
        if self._followers is not None:
            self._followers.run(_copy, [self._spare.remote, self.remote, places], 0, self._spare.remotes)
        return self._spare.gradients(places)


def _blanks(device: int, forms: Sequence[Sequence[Any]], devices: int) -> list[Tensor]:
    blanks = []
    for length, dtype, home, is_share in forms:
        longest = share_length(length, devices)
        own = min(longest, max(length - device * longest, 0)) if is_share else length
        blanks.append(torch.empty(own, dtype=dtype, device=home))
    return blanks


def _snapshot(device: int, buffers: Fixed) -> list[Any]:
    return [Snapshot(buffers.tensors)]


def _restore(device: int, snapshot: Snapshot) -> list[Tensor]:
    snapshot.restore()
    return []


def _copy(device: int, targets: Fixed, sources: Fixed, places: Sequence[int]) -> list[Tensor]:
    pick = picker(places)
    _torch.copy_each(pick(targets.tensors), pick(sources.tensors))
    return []
