"""While a backward is recorded: sum the weights' gradients as they arrive, and copy each into its buffer.

So in every replay the gradients travel during backward, and their terms are freed a few buckets later.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from abreast import _torch
from abreast._comm.instructions import Remote
from abreast._replay.gradient_buffers import GradientBuffers
from abreast._replay.replayer import Fixed
from abreast._split import gradients
from abreast._split.plans.sums import is_pending
from abreast._split.session import Session
from abreast._split.shard.sharded_tensor import ShardedTensor
from abreast._split.tally import Reason, Why
from abreast._split.tensor import SplitTensor, values

_WHY = Why("backward", Reason.GRADIENT)
_BUCKETS_UNDER_WAY = 2  # to wait for a later one would stall the card


class GradientStore:
    current: ClassVar["GradientStore | None"] = None

    def __init__(self, buffers: GradientBuffers, session: Session) -> None:
        self.filled: list[int] = []  # the places of the buffers that have been given a gradient
        self._buffers, self._followers, self._shares = buffers, session.devices.followers, session.gradients.shares
        self._sums = gradients.GradientSums(self)
        self._waiting: deque[tuple[int, Tensor]] = deque()
        self._waiting_bytes = 0

    def early(self, gradient: Tensor) -> Tensor:
        """Start on a gradient that a compiled graph hands over only when it ends. Returns what it should hand over."""
        return self._sums.add_early(gradient, self._shares) if is_pending(gradient) else gradient

    def arrived(self, place: int, weight: Tensor, gradient: Tensor | None) -> Tensor | None:
        """A hook on a weight. It returns the buffer, so that autograd keeps no other memory."""
        if gradient is None:
            return None
        if self._shares is not None and isinstance(weight, ShardedTensor):
            gradient = self._shares.at_once(weight, gradient)
        elif isinstance(gradient, SplitTensor):
            self._sums.add(gradient)
        self.filled.append(place)
        self._waiting.append((place, gradient))
        self._waiting_bytes += gradient.nbytes
        bucket = gradients.BUCKET_BYTES * (gradients.FACTOR_ON_CARDS if gradient.is_cuda else 1)
        under_way = 0 if self._followers is None else _BUCKETS_UNDER_WAY
        if self._waiting_bytes - self._waiting[0][1].nbytes > (under_way + 1) * bucket:
            self._store_until(under_way * bucket)
        return gradient if isinstance(weight, ShardedTensor) else self._buffers.own.tensors[place].detach()

    def finish(self) -> None:
        self._sums.start()
        self._store_until(-1)
        self.filled.sort()

    def taken_apart(
        self,
        total: Tensor,
        remote: Remote,
        lengths: Sequence[int],
        stream: object,
        anew: Callable[[], Sequence[Tensor]],
    ) -> Sequence[Tensor]:
        """A bucket's sum needs no copies here, since the script never sees it."""
        assert self._followers is not None
        self._followers.mirrors.adopt_results([total], [remote])
        return torch.split(total, list(lengths))

    def _store_until(self, waiting_bytes: int) -> None:
        places, own, theirs = [], [], []
        while self._waiting and self._waiting_bytes - self._waiting[0][1].nbytes > waiting_bytes:
            place, gradient = self._waiting.popleft()
            self._waiting_bytes -= gradient.nbytes
            places.append(place)
            is_share = self._buffers.is_share(place)
            storage: Any = getattr(gradient, "split_storage", None)
            own.append(storage.share() if is_share else values(gradient, _WHY))
            theirs.append(storage.followers_shares() if is_share else own[-1])
        if not places:
            return
        buffers = self._buffers.own.tensors
        strides = [None if self._buffers.is_share(at) else buffers[at].stride() for at in places]
        if self._followers is not None and self._buffers.are_mirrored:
            self._followers.run(_store, [self._buffers.remote, places, strides, theirs])
        with _torch.as_kernels_run():
            _store(0, self._buffers.own, places, strides, own)


def _store(
    device: int, buffers: Fixed, places: Sequence[int], strides: Sequence[Any], wholes: Sequence[Tensor]
) -> list[Tensor]:
    each = zip(map(buffers.tensors.__getitem__, places), strides, wholes, strict=True)
    targets = [buffer if stride is None else buffer.as_strided(whole.shape, stride) for buffer, stride, whole in each]
    # One unlike pair would cost the whole list its fused kernel.
    kinds: dict[object, list[tuple[Tensor, Tensor]]] = {}
    for target, whole in zip(targets, wholes, strict=True):
        kinds.setdefault((target.dtype, target.stride() == whole.stride()), []).append((target, whole))
    for pairs in kinds.values():
        _torch.copy_each(*map(list, zip(*pairs, strict=True)))
    return []
