"""After an optimizer's step the followers need the new weights. There are two ways, and each optimizer gets its own.

If its operators can be repeated, they have taken the step too, as DDP's ranks do. That is verified now and then.
Otherwise gradients are summed on the lead alone, and the weights go out in buckets, ahead of their use.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeGuard
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast import _torch
from abreast._base.frames import user_line
from abreast._base.order import ORDER
from abreast._base.trees import tensors_in
from abreast._comm import copies
from abreast._comm.followers import Followers
from abreast._comm.mirrors import all_of, goes_inline
from abreast._split import gradients
from abreast._torch.holders import storage_id

_TRIES = 3  # steps in a row that may leave the weights stale, as the first after loading a checkpoint does
_FIRST_VERIFIED, _VERIFIED_EVERY = 2, 256
_ROUNDING = 1e-6  # of a weight's norm
_DRIFTED = (
    "by step {}, the other devices have been training with other weights than the script's. Something writes to the "
    "weights through a raw pointer that it has kept: ABREAST_CHECK_MIRRORS=1 finds the first line that this affects."
)


@dataclass
class _History:
    steps: int = 0
    stale_steps: int = 0
    had_mirrored_gradients: frozenset[int] = frozenset()  # the ids of weights, before a step that may be stale

    @property
    def is_repeated(self) -> bool:
        return self.stale_steps < _TRIES

    @property
    def is_check_due(self) -> bool:
        return self.steps.bit_count() == 1 or not self.steps % _VERIFIED_EVERY


class SteppedWeights:
    def __init__(self, followers: Followers) -> None:
        self._followers, self._mirrors = followers, followers.mirrors
        self._histories: WeakKeyDictionary[Optimizer, _History] = WeakKeyDictionary()
        followers.keep_gradients = True

    def before_step(self, optimizer: Optimizer) -> None:
        """A fused step that the followers do not repeat writes to the gradients, and so hides which they had."""
        history, stream = self._history_of(optimizer), self._followers.stream
        if stream.found_by_watch is not None:
            stream.keep_watch()  # which raises, since the gradients may be incomplete
        stream.relied_on = stream.started_on_cards
        if history.is_repeated and (history.steps < _FIRST_VERIFIED or history.stale_steps):
            weights = (each for group in optimizer.param_groups for each in group["params"])
            history.had_mirrored_gradients = frozenset(id(each) for each in weights if self._is_mirrored(each.grad))

    def after_step(self, optimizer: Optimizer, arrivals: Sequence[int]) -> None:
        """`arrivals` are the ids of the weights whose gradients were split, the last to be used first."""
        followers, weights = self._followers, [each for group in optimizer.param_groups for each in group["params"]]
        history = self._history_of(optimizer)
        history.steps += 1
        if followers.can_repeat and self._is_steady(history, weights):
            followers.keep_gradients = True
            return
        by_id = dict(zip(map(id, weights), weights, strict=True))
        used = [by_id[each] for each in reversed(arrivals) if each in by_id]
        with ORDER, _torch.beneath_autograd():
            if not followers.can_repeat:
                history.stale_steps = _TRIES
            elif history.is_repeated:
                self._review(optimizer, history, weights, used)
            followers.keep_gradients = any(each.is_repeated for each in self._histories.values())
            if history.is_repeated:
                return
            # A kernel may have written through a pointer that it kept.
            copies.forget([*weights, *_state_of(optimizer, weights)])
            if followers.manner is tuple and followers.stream.is_sound and followers.are_reachable:
                for bucket in _buckets(list(filter(_can_mirror, used))):
                    followers.send_ahead(bucket)

    def _history_of(self, optimizer: Optimizer) -> _History:
        return self._histories.get(optimizer) or self._histories.setdefault(optimizer, _History())

    def _is_steady(self, history: _History, weights: list[Tensor]) -> bool:
        """Whether the followers have repeated this step, as they did the last. One trained weight is enough to tell."""
        if history.is_check_due or history.stale_steps or not weights:
            return False
        start = history.steps % len(weights)
        return self._is_mirrored(next((each for each in weights[start:] if each.grad is not None), None))

    def _review(self, optimizer: Optimizer, history: _History, weights: list[Tensor], used: list[Tensor]) -> None:
        if history.is_check_due and not self._agree(mirrored := list(filter(self._is_mirrored, weights))):
            history.stale_steps = _TRIES
            if history.steps > _FIRST_VERIFIED and not self._agree_within_rounding(mirrored):
                copies.forget(weights)
                raise RuntimeError(f"{user_line()}: {_DRIFTED.format(history.steps)}")
            return
        # These reach their layer only in what is derived from them, as under weight norm, so no use would send them.
        direct = set(map(id, used))
        summed = history.had_mirrored_gradients | {id(each) for each in weights if self._is_mirrored(each.grad)}
        sources = [each for each in weights if id(each) in summed and id(each) not in direct]
        used = list(filter(_can_mirror, [*used, *sources]))
        stale = [each for each in used if not self._is_mirrored(each)]
        is_mostly_stale = 2 * sum(each.nbytes for each in stale) > sum(each.nbytes for each in used)
        history.stale_steps = history.stale_steps + 1 if is_mostly_stale else 0
        if history.stale_steps == 1 or history.steps <= _FIRST_VERIFIED:
            catch_up(self._followers, [*stale, *_state_of(optimizer, stale)])
        elif history.is_repeated:
            catch_up(self._followers, sources)

    def _is_mirrored(self, tensor: Tensor | None) -> bool:
        return _can_mirror(tensor) and self._mirrors.has_entire(tensor)

    def _agree(self, weights: list[Tensor]) -> bool:
        return not weights or bool(((digests := self._of_each_device(_digests, weights)) == digests[0]).all())

    def _agree_within_rounding(self, weights: list[Tensor]) -> bool:
        norms = self._of_each_device(_norms, weights).view(torch.float64)
        return torch.allclose(norms, norms[0], rtol=_ROUNDING, atol=0, equal_nan=True)

    def _of_each_device(
        self, measure: Callable[[int, Sequence[Tensor]], list[Tensor]], weights: list[Tensor]
    ) -> Tensor:
        """Return a row of bytes for each device, which it has computed from its own copies of the weights."""
        memories = list(map(all_of, weights))
        (own,), remote = measure(0, memories), self._followers.make(measure, memories)
        return self._followers.stacked(own, remote)


def catch_up(followers: Followers, tensors: Sequence[Tensor]) -> None:
    """Start sending, in buckets, those of these tensors that the followers lack."""
    lacking = [each for each in tensors if _can_mirror(each) and not followers.mirrors.has_entire(each)]
    for bucket in _buckets([each for each in lacking if not goes_inline(each)]):
        followers.send_ahead(bucket)


def _norms(device: int, memories: Sequence[Tensor]) -> list[Tensor]:
    norms = [each.abs().sum(dtype=torch.float64).to(memories[0].device) for each in memories]
    return [torch.stack(norms).view(torch.uint8)]


def _digests(device: int, memories: Sequence[Tensor]) -> list[Tensor]:
    words = [each.view(torch.uint8 if each.nbytes % 4 else torch.int32) for each in memories]
    sums = [each.sum(dtype=torch.int32).to(memories[0].device) for each in words]
    return [torch.stack(sums).view(torch.uint8)]


def _can_mirror(tensor: Tensor | None) -> TypeGuard[Tensor]:
    storage = None if tensor is None else _torch.plain_storage(tensor)
    return storage is not None and storage.nbytes() > 0 and copies.can_watch(storage)


def _state_of(optimizer: Optimizer, weights: Sequence[Tensor]) -> list[Tensor]:
    states = (optimizer.state.get(weight) for weight in weights)
    return tensors_in(value for state in states if isinstance(state, dict) for value in state.values())


def _buckets(weights: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket, nbytes = [], 0  # type: ignore[var-annotated]
    for weight in {storage_id(each.untyped_storage()): each for each in weights}.values():
        if bucket and (nbytes >= gradients.BUCKET_BYTES or weight.device != bucket[0].device):
            yield bucket
            bucket, nbytes = [], 0
        bucket.append(weight)
        nbytes += weight.untyped_storage().nbytes()
    if bucket:
        yield bucket
