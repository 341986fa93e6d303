"""The inputs of a call that stay where they are from call to call: weights and buffers.

A CUDA graph reads them at their addresses, and followers read their mirrors. Checking both must cost next to nothing for
each weight, so it is done in a few passes of builtins.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._comm import copies
from abreast._comm.followers import Followers
from abreast._comm.instructions import Remote
from abreast._replay.program import Unrecordable
from abreast._replay.replayer import fix
from abreast._torch.holders import storage_ids, storages_of

_MOST_MIRRORED_BYTES = 16 << 20  # of a buffer. A data set that a module holds must not go to every card.


def picker(places: Sequence[int]) -> Any:
    """A function that gives these items of a sequence, as a sequence."""
    return operator.itemgetter(*places) if len(places) > 1 else lambda items: [items[at] for at in places]


def whereabouts(tensors: Sequence[Tensor]) -> tuple[list[int], list[int]]:
    return list(map(_torch.address_of, tensors)), list(map(Tensor.storage_offset, tensors))  # type: ignore[arg-type]


class Weights:
    """It holds none of them, so that a model which the script drops is freed."""

    def __init__(
        self, inputs: Sequence[Any], places: Sequence[int], written: Sequence[int], followers: Followers | None
    ) -> None:
        """`places` and `written` count among the graph's inputs."""
        self.places = places
        self.passing_places = sorted(set(range(len(inputs))) - set(places))
        self.of, self.passing_of = picker(places), picker(self.passing_places)
        self.written = [places.index(at) for at in written]  # these and all below count among the weights
        self.written_of = picker(self.written)
        tensors = self.of(inputs)
        if any(type(each) not in (Tensor, nn.Parameter) or _torch.plain_storage(each) is None for each in tensors):
            raise Unrecordable("it has a weight of an unusual kind, or writes to a split input")
        self.home = next((each.device for each in tensors if each.is_cuda), torch.device("cpu"))
        self.trained = [at for at, each in enumerate(tensors) if each.requires_grad and torch.is_grad_enabled()]
        self.trained_of = picker(self.trained)
        trained = self.trained_of(tensors)
        self.trained_key = hash((*map(tuple, whereabouts(trained)), *((x.shape, x.stride(), x.dtype) for x in trained)))
        self.whereabouts = whereabouts(tensors)
        self.written_storages = set(storage_ids(storages_of(self.written_of(tensors))))

        self._followers = followers
        storages = storage_ids(storages_of(tensors))
        self._mirrored_of = picker(
            [
                at
                for at, tensor in enumerate(tensors)
                if followers is not None and storages[at] not in self.written_storages and self._is_shared(tensor)
            ]
        )
        self._mirrors: list[Any] | None = None
        self._fixed: Remote | None = None

    def _is_shared(self, tensor: Tensor) -> bool:
        """Whether followers read a mirror of it. Otherwise their programs are sent what they need in each replay."""
        nbytes = tensor.untyped_storage().nbytes()
        is_worth_it = isinstance(tensor, nn.Parameter) or nbytes <= _MOST_MIRRORED_BYTES
        return tensor.device == self.home and nbytes > 0 and is_worth_it

    def mirrored(self, tensors: Sequence[Tensor]) -> Remote | None:
        """Send what the followers lack. Returns what stands for their `Fixed`."""
        if (followers := self._followers) is None:
            return None
        shared, mirrors = self._mirrored_of(tensors), followers.mirrors
        is_unchanged = all(map(_torch.is_unwritten, shared)) and self._mirrors == entire_mirrors(shared, followers)
        if not is_unchanged or mirrors.are_checked:
            followers.open_cards(self.home)
            if (now := list(map(mirrors.entire, shared))) != self._mirrors:
                self._fixed, self._mirrors = followers.make(fix, now, self._fixed), now
        return self._fixed

    def keep_mirrors(self, tensors: Sequence[Tensor]) -> None:
        """After a program has run: some kernels ask to write what they only read."""
        if unmarked := list(itertools.filterfalse(_torch.is_unwritten, self._mirrored_of(tensors))):
            _torch.watch_writes(unmarked)

    def forget_written(self, tensors: Sequence[Tensor]) -> None:
        """A graph's write leaves no mark, and followers do not repeat it."""
        copies.forget(filter(_torch.is_unwritten, self.written_of(tensors)))

    def forget_other_copies(self, tensors: Sequence[Tensor]) -> None:
        """Before a recording, in which the followers may have nothing of these tensors but their `Fixed`."""
        if self._followers is not None:
            shared = self._mirrored_of(tensors)
            copies.forget(tensors)
            self._followers.mirrors.adopt(shared, self._mirrors or [])


def entire_mirrors(tensors: Sequence[Tensor], followers: Followers) -> list[Any]:
    """What each tensor's record has for a mirror, whether or not it has been written since."""
    records = map(copies.records.get, storage_ids(storages_of(tensors)), itertools.repeat({}))
    return list(map(dict.get, records, itertools.repeat(followers.mirrors)))


class Snapshot:
    """The values of the few weights that a forward writes, such as running statistics, in one copy for each type."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._places: dict[Any, list[int]] = {}
        for at, tensor in enumerate(tensors):
            self._places.setdefault((tensor.dtype, tensor.device), []).append(at)
        with _torch.as_kernels_run():
            self._copies = [
                _torch.joined_flat([tensors[at] for at in places])
                if places[1:]
                else tensors[places[0]].flatten().clone()
                for places in self._places.values()
            ]

    def values(self) -> list[Tensor]:
        """New tensors with the values as they were."""
        with _torch.as_kernels_run():
            return self._copied_into(list(map(torch.empty_like, self._tensors)))

    def restore(self) -> None:
        with _torch.as_kernels_run():
            self._copied_into(list(self._tensors))

    def _copied_into(self, targets: list[Tensor]) -> list[Tensor]:
        for places, copy in zip(self._places.values(), self._copies, strict=True):
            for at, piece in zip(places, copy.split([targets[at].numel() for at in places]), strict=True):
                targets[at].copy_(piece.view(targets[at].shape))
        return targets
