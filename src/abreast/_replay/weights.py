"""The inputs of a call that stay where they are from call to call: weights and buffers.

A CUDA graph reads them at their addresses, and followers read their mirrors. To check both must cost next to nothing
for each weight, so it takes a few passes of builtins.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from abreast import _torch
from abreast._comm import copies
from abreast._comm.followers import Followers
from abreast._comm.instructions import Remote
from abreast._replay.program import Unrecordable
from abreast._replay.replayer import fix
from abreast._split.shard.sharded_tensor import ShardedTensor
from abreast._split.stepped_weights import catch_up
from abreast._torch.holders import storage_ids, storages_of

_MOST_MIRRORED_BYTES = 16 << 20  # of a buffer. A data set that a module holds must not go to every card.


def picker(places: Sequence[int]) -> Any:
    """A function that gives these items of a sequence, as a sequence."""
    return operator.itemgetter(*places) if len(places) > 1 else lambda items: [items[at] for at in places]


def whereabouts(tensors: Sequence[Tensor]) -> tuple[list[int], list[int]]:
    return list(map(_torch.address_of, tensors)), list(map(Tensor.storage_offset, tensors))  # type: ignore[arg-type]


def are_cut(inputs: Sequence[Any]) -> bool:
    """Under `--shard`: whether no weight is whole for now, as it is while anything else holds its memory."""
    return all(each.split_storage.memory is None for each in inputs if isinstance(each, ShardedTensor))


class Weights:
    """It holds none of them, so that a model which the script drops is freed.

    Programs are given their *memories*: each weight itself, or this device's share if it is sharded.
    """

    def __init__(
        self, inputs: Sequence[Any], places: Sequence[int], written: Sequence[int], followers: Followers | None
    ) -> None:
        """`places` and `written` count among the graph's inputs. The attributes `written` and `trained` count among
        the weights."""
        self.places = places
        self.passing_places = sorted(set(range(len(inputs))) - set(places))
        self.of, self.passing_of = picker(places), picker(self.passing_places)
        self.written = [places.index(at) for at in written]
        self.written_of = picker(self.written)
        tensors = self.of(inputs)
        self._sharded = [at for at, each in enumerate(tensors) if isinstance(each, ShardedTensor)]
        memories = self.memories_of(inputs)
        is_plain = all(type(x) in (Tensor, nn.Parameter) and _torch.plain_storage(x) is not None for x in memories)
        if not is_plain or not set(self._sharded).isdisjoint(self.written):
            raise Unrecordable("it has a weight of an unusual kind, or writes to a split tensor")
        on_cards = (each.device for each in (*tensors, *inputs) if isinstance(each, Tensor) and each.is_cuda)
        self.home = next(on_cards, torch.device("cpu"))
        self.whereabouts = whereabouts(memories)
        self._written_groups = _alike(self.written_of(memories))
        self.written_storages = set(storage_ids(storages_of(self.written_of(memories))))

        self.trained = [at for at, each in enumerate(tensors) if each.requires_grad and torch.is_grad_enabled()]
        self.trained_of = picker(self.trained)
        forms = ((each.shape, each.stride(), each.dtype) for each in self.trained_of(tensors))
        self.trained_key = hash((*map(tuple, whereabouts(self.trained_of(memories))), *forms))

        self._followers = followers
        storages = storage_ids(storages_of(memories))
        unwritten = (at for at, storage in enumerate(storages) if storage not in self.written_storages)
        self._mirrored_of = picker([at for at in unwritten if followers is not None and self._is_mirrored(tensors[at])])
        self._mirrors: list[Any] | None = None
        self._shares: list[Remote] = []
        self._fixed: Remote | None = None

    def _is_mirrored(self, tensor: Tensor) -> bool:
        """Whether followers read a mirror of it. Otherwise their programs are sent what they need in each replay."""
        if isinstance(tensor, ShardedTensor):
            return False
        nbytes = tensor.untyped_storage().nbytes()
        is_worth_it = isinstance(tensor, nn.Parameter) or nbytes <= _MOST_MIRRORED_BYTES
        return tensor.device == self.home and nbytes > 0 and is_worth_it

    def memories_of(self, inputs: Sequence[Any]) -> Sequence[Tensor]:
        tensors: Sequence[Any] = self.of(inputs)
        if not self._sharded:
            return tensors
        memories = list(tensors)
        for at in self._sharded:
            memories[at] = tensors[at].split_storage.share()
        return memories

    def on_followers(self, inputs: Sequence[Any], storages: Sequence[UntypedStorage]) -> Remote | None:
        """Send what the followers lack. `storages` are the memories'. Returns what stands for their `Fixed`."""
        if (followers := self._followers) is None:
            return None
        tensors = self.of(inputs)
        wholes, mirrors = self._mirrored_of(tensors), self._mirrors
        shares = [tensors[at].split_storage.remote for at in self._sharded]
        addresses = storage_ids(self._mirrored_of(storages))
        is_unchanged = all(map(_torch.is_unwritten, wholes)) and mirrors == entire_mirrors(addresses, followers)
        if not is_unchanged or followers.mirrors.are_checked:
            followers.open_cards(self.home)
            with _torch.beneath_autograd():
                catch_up(followers, wholes)
            mirrors = list(map(followers.mirrors.entire, wholes))
        if mirrors != self._mirrors or shares != self._shares:
            self._fixed = followers.make(fix, [*mirrors, *shares], self._fixed)  # type: ignore[misc]
            self._mirrors, self._shares = mirrors, shares
        return self._fixed

    def snapshot(self, memories: Sequence[Tensor]) -> "Snapshot":
        return Snapshot(self.written_of(memories), self._written_groups)

    def keep_mirrors(self, memories: Sequence[Tensor]) -> None:
        """After a program has run: some kernels ask to write what they only read."""
        if unmarked := list(itertools.filterfalse(_torch.is_unwritten, self._mirrored_of(memories))):
            _torch.watch_writes(unmarked)

    def forget_written(self, memories: Sequence[Tensor]) -> None:
        """A graph's write leaves no mark, and followers do not repeat it."""
        copies.forget(filter(_torch.is_unwritten, self.written_of(memories)))

    def forget_other_copies(self, memories: Sequence[Tensor]) -> None:
        """Before a recording, in which the followers may have nothing of these tensors but their `Fixed`."""
        if self._followers is not None:
            copies.forget(memories)
            self._followers.mirrors.adopt(self._mirrored_of(memories), self._mirrors or [])


def entire_mirrors(addresses: Sequence[int], followers: Followers) -> list[Any]:
    """What the record of each of these storages has for a mirror, whether or not it has been written since."""
    records = map(copies.records.get, addresses, itertools.repeat({}))
    return list(map(dict.get, records, itertools.repeat(followers.mirrors)))


def _alike(tensors: Sequence[Tensor]) -> list[list[int]]:
    """The places of the tensors of each type and device."""
    groups: dict[Any, list[int]] = {}
    for at, tensor in enumerate(tensors):
        groups.setdefault((tensor.dtype, tensor.device), []).append(at)
    return list(groups.values())


class Snapshot:
    """The values of the few weights that a forward writes, such as running statistics, in one copy for each type."""

    def __init__(self, tensors: Sequence[Tensor], groups: list[list[int]] | None = None) -> None:
        self._tensors, self._groups = tensors, groups or _alike(tensors)
        with _torch.as_kernels_run():
            self._copies = [
                _torch.joined_flat(picker(places)(tensors)) if places[1:] else tensors[places[0]].flatten().clone()
                for places in self._groups
            ]

    def values(self) -> list[Tensor]:
        """New tensors with the values as they were."""
        with _torch.as_kernels_run():
            return self._copied_into(list(map(torch.empty_like, self._tensors)))

    def restore(self) -> None:
        with _torch.as_kernels_run():
            self._copied_into(list(self._tensors))

    def _copied_into(self, targets: list[Tensor]) -> list[Tensor]:
        for places, copy in zip(self._groups, self._copies, strict=True):
            for at, piece in zip(places, copy.split([targets[at].numel() for at in places]), strict=True):
                targets[at].copy_(piece.view(targets[at].shape))
        return targets
