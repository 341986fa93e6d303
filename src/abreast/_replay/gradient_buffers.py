"""A replayed backward leaves the weights' gradients in buffers that last, on every device, with their mirrors.

The script is handed these very buffers, so a gradient costs the host almost nothing. That is safe only if it has let go
of them by the next backward. A script that has once held on is given copies from then on.
"""

import enum
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._comm import copies
from abreast._comm.followers import Followers
from abreast._comm.instructions import Remote
from abreast._replay.replayer import Fixed, fix
from abreast._replay.weights import Snapshot, entire_mirrors, picker
from abreast._torch.holders import Holders

_numbers = itertools.count()
_gradient_of = operator.attrgetter("grad")


class Copying(enum.IntEnum):
    NEVER = 0
    UNLESS_ADDED = 1  # to a gradient that is there already, as in accumulation
    ALWAYS = 2


class _Lasting:
    """Tensors like some weights. `mirrors` are those of `followers`, if they are to have any."""

    def __init__(self, weights: Sequence[Tensor], followers: Followers | None) -> None:
        with _torch.as_kernels_run():
            self.tensors = list(map(torch.empty_like, weights))
        self._holders = Holders(self.tensors) if weights else None
        self._followers = followers
        self.mirrors: list[Remote] = []
        self.remote: Remote | None = None
        if followers is not None:
            forms = [(each.numel(), each.dtype, each.device) for each in weights]
            self.mirrors = followers.run(_blanks, [forms], len(forms))[0]
            self.remote = followers.make(fix, self.mirrors, None)

    def are_free(self) -> bool:
        return self._holders is None or self._holders.have_let_go()

    def aliases(self, pick: Callable[[Any], Any]) -> list[Tensor]:
        """Of some that every device has just filled."""
        tensors = pick(self.tensors)
        self._adopt_mirrors(pick)
        with _torch.not_repeating():
            return list(map(Tensor.detach, tensors))

    def _adopt_mirrors(self, pick: Callable[[Any], Any]) -> None:
        tensors = pick(self.tensors)
        if self._followers is None:
            return copies.forget(filter(_torch.is_unwritten, tensors))  # a graph's write leaves no mark
        mirrors = list(pick(self.mirrors))
        if entire_mirrors(tensors, self._followers) != mirrors:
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
        self._followers = followers if followers is not None and followers.keep_gradients else None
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

    @contextmanager
    def keeping_values(self) -> Iterator[None]:
        """For trials, which write to the buffers. The script may not have cleared its gradients yet."""
        snapshot = Snapshot(() if self.are_free() else self._filled.tensors)
        try:
            yield
        finally:
            snapshot.restore()
            copies.forget(self._filled.tensors)

    def hand_out(self, weights: Sequence[Tensor], places: Sequence[int]) -> list[Tensor]:
        """Return the gradients that a backward has left at these places. `weights` has one for each buffer."""
        pick = picker(places)
        is_safe = self.copying is Copying.NEVER
        if self.copying is Copying.UNLESS_ADDED:
            leaves = [each for each in pick(weights) if each.is_leaf]
            is_safe = len(leaves) == len(places) and type(None) not in map(type, map(_gradient_of, leaves))
        if is_safe or not places:
            return self._filled.aliases(pick)
        if self._spare is None or not self._spare.are_free():
            self._spare = _Lasting(weights, self._followers)
        with _torch.as_kernels_run():
            _copy(0, Fixed(self._spare.tensors), self.own, places)
        if self._followers is not None:
            self._followers.run(_copy, [self._spare.remote, self.remote, places], 0, self._spare.mirrors)
        return self._spare.aliases(pick)


def _blanks(device: int, forms: Sequence[tuple[int, torch.dtype, torch.device]]) -> list[Tensor]:
    return [torch.empty(length, dtype=dtype, device=home) for length, dtype, home in forms]


def _copy(device: int, targets: Fixed, sources: Fixed, places: Sequence[int]) -> list[Tensor]:
    pick = picker(places)
    _torch.copy_each(pick(targets.tensors), pick(sources.tensors))
    return []
