"""Each device takes its share of a gradient as it arrives, which frees its full-size term. Backward goes on meanwhile.

Where memory allows, weights stay gathered and terms add up over a step's backward passes, so each travels once.
"""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from abreast import _torch
from abreast._base.geometry import Window, densified, flat
from abreast._base.order import ORDER
from abreast._base.patching import patched
from abreast._comm.followers import Followers
from abreast._comm.instructions import Remote
from abreast._comm.transfers import own_share
from abreast._split import gradients
from abreast._split.cuda_streams import follow, stream_of
from abreast._split.layout import Element, layout_of
from abreast._split.plans.routines import Term
from abreast._split.plans.sums import is_pending
from abreast._split.shard.elementwise import lies_like
from abreast._split.shard.gathers import is_fitted
from abreast._split.shard.no_followers import NoFollowers
from abreast._split.shard.sharded_tensor import LEAST_ELEMENTS, ShardedTensor, as_sharded, from_share
from abreast._split.shard.share_storage import Shards, ShareStorage
from abreast._split.tally import Reason, Why
from abreast._split.tensor import SplitTensor, values, wrap
from abreast._split.wrapper import is_ordinary


class GradientShares:
    def __init__(self, shards: Shards) -> None:
        self._shards, self._followers = shards, shards.followers
        self._arriving: deque[tuple[weakref.ref[ShareStorage], int]] = deque()
        self._backward = -1

    def of(self, weight: Tensor, gradient: Tensor) -> Tensor | None:
        """For the weight's hook. None leaves the gradient as it is."""
        if isinstance(gradient, ShardedTensor) or gradient.requires_grad or not self._followers.are_reachable:
            return None
        if not (isinstance(gradient, SplitTensor) or is_ordinary(gradient)):
            return None
        can_wait = self._shards.gathers.keeps_copies and not self._shards.session.gradients.passes.is_last_pass
        if is_pending(gradient) and (is_pending(weight.grad) or (can_wait and weight.grad is None)):
            return None  # `take_from` will see to it
        return self._shares_of(gradient, densified(weight.shape, weight.stride()))

    def take_from(self, weight: Tensor) -> None:
        """Once a step's last pass has added to its gradient."""
        if (gradient := weight.grad) is not None and is_pending(gradient) and not gradient.requires_grad:
            weight.grad = self._shares_of(gradient, densified(weight.shape, weight.stride()))

    def early(self, gradient: Tensor) -> Tensor | None:
        """For a pending sum that is likely to become a sharded weight's gradient."""
        is_large = gradient.numel() >= LEAST_ELEMENTS
        return self._shares_of(gradient, densified(gradient.shape, gradient.stride())) if is_large else None

    def at_once(self, weight: Tensor, gradient: Tensor) -> Tensor:
        """Start on the shares of a weight's gradient, whatever passes may follow."""
        window = densified(weight.shape, weight.stride())
        is_shared = isinstance(gradient, ShardedTensor) and gradient.split_layout.window == window
        return gradient if is_shared else self._shares_of(gradient, window)

    @contextmanager
    def apart(self, weights: Sequence[Tensor]) -> Iterator[None]:
        """For a call that is recorded: it finds no gathered copy, leaves none, and gathers only these weights ahead."""
        gathers = self._shards.gathers
        gathers.start_over()
        try:
            with patched(gathers, only={each.split_storage for each in weights if isinstance(each, ShardedTensor)}):
                yield
        finally:
            gathers.start_over()

    def _shares_of(self, gradient: Tensor, window: Window) -> Tensor:
        shards = self._shards
        with ORDER:
            shards.gathers.make_room()
            if not is_pending(gradient) or isinstance(followers := self._followers, NoFollowers):
                whole = _in_order(values(gradient, Why("backward", Reason.GRADIENT)), window)
                return from_share(shards, shards.own_share(whole).clone(), shards.deal(whole), window)
            storage = self._start(followers, gradient, window)  # type: ignore[arg-type]
            is_in_backward = _torch.backward_id() >= 0
            if is_in_backward and self._backward != _torch.backward_id():
                self._backward = _torch.backward_id()
                _torch.at_end_of_backward(self._settle)
            # `--fit` has counted on there being no term under way.
            self._settle(gradients.BUCKET_BYTES if is_in_backward and not is_fitted(followers) else 0)
        return as_sharded(wrap(layout_of(shards.session, window, Element.of(gradient), "shares"), storage))

    def _start(self, followers: Followers, gradient: SplitTensor, window: Window) -> ShareStorage:
        terms, form = gradient.split_storage, (Term(gradient.split_layout.window), window)
        follow(terms.stream, terms.parts[0])
        (own,) = _flat_term(0, terms.parts[0], *form)
        sharing = followers.share_sum(own, followers.make(_flat_term, terms.remote, *form))
        sharing.check()  # a backward that fails must leave only gradients that can be read
        home, stream, wanted = own.device, stream_of(own), (len(own), gradient.dtype)

        def arrive() -> tuple[Tensor, Remote]:
            follow(stream, rows := sharing())
            with _torch.beneath_autograd(), _torch.inference_mode(False):
                return own_share(0, rows, *wanted)[0].to(home), followers.make(own_share, sharing.remote, *wanted)

        storage = ShareStorage(self._shards, *wanted)
        storage.arriving = arrive
        self._arriving.append((weakref.ref(storage), own.nbytes))
        return storage

    def _settle(self, later_bytes: int = 0) -> None:
        """Wait for each that later ones of so many bytes have followed."""
        with ORDER:
            while self._arriving and sum(nbytes for _, nbytes in list(self._arriving)[1:]) >= later_bytes:
                if (storage := self._arriving.popleft()[0]()) is not None:
                    storage.settle()


def _in_order(tensor: Tensor, window: Window) -> Tensor:
    """Flat, in the order of the weight's memory."""
    return flat(tensor if lies_like(tensor, window) else tensor.new_empty_strided(*window[:2]).copy_(tensor))


def _flat_term(device: int, part: Tensor, term: Term, window: Window) -> list[Tensor]:
    return [_in_order(term.of_part(part, device), window)]
