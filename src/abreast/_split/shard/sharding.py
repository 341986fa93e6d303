"""A script makes, saves and loads its weights without knowing of shares. These patches step in at each."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

import abreast._split.shard.share_dispatch  # noqa: F401
from abreast._base.order import ORDER
from abreast._base.patching import patched, wrapped
from abreast._comm.followers import Followers
from abreast._split.session import Session
from abreast._split.shard.checkpoints import loading_shares, saving_whole
from abreast._split.shard.gathers import is_fitted
from abreast._split.shard.gradient_shares import GradientShares
from abreast._split.shard.late_sharded import LateSharded, LateShardedParameter
from abreast._split.shard.no_followers import NoFollowers
from abreast._split.shard.scripted import scripts_saved_whole
from abreast._split.shard.sharded_tensor import ShardedParameter, ShardedTensor
from abreast._split.shard.share_storage import Shards
from abreast._split.shard.weights import Weights
from abreast._torch.optimizers import fit_for_foreach


@contextmanager
def sharding(
    session: Session, followers: Followers | NoFollowers, is_wanted: Callable[[Tensor], bool] = lambda data: True
) -> Iterator[Shards]:
    """A new Parameter is sharded if it is large and its data `is_wanted`."""
    shards = Shards(session, followers)
    gathers = shards.gathers
    weights, saving = Weights(shards, is_wanted), functools.partial(saving_whole, shards)

    def before_step(*_: object) -> None:
        if followers.are_reachable:
            with ORDER:
                card = None if isinstance(followers, NoFollowers) or is_fitted(followers) else followers.stream.card
                if card is not None and (needed := 2 * gathers.wanted_bytes):  # the gradients' terms take as much
                    gathers.keeps_copies = _has_room_for(needed, card, is_using_it=gathers.keeps_copies)
                gathers.start_over()
                shards.uncut = shards.cut_free(shards.uncut, even_exposed=True)

    with (
        wrapped(nn.Parameter, __new__=lambda stock: staticmethod(functools.partial(weights.new_parameter, stock))),
        wrapped(torch, save=saving),
        wrapped(torch.serialization, save=saving),
        wrapped(Optimizer, load_state_dict=functools.partial(loading_shares, shards)),
        patched(session.gradients, shares=GradientShares(shards)),
        scripts_saved_whole(),
        fit_for_foreach(ShardedTensor, ShardedParameter, LateSharded, LateShardedParameter),
        patched(session, shards=shards),
        register_optimizer_step_pre_hook(before_step),
    ):
        yield shards


def _has_room_for(nbytes: int, card: torch.device, *, is_using_it: bool) -> bool:
    """Going by the peak so far, and with enough to spare for a longer batch."""
    free, total = torch.cuda.mem_get_info(card)
    spare = free + torch.cuda.memory_reserved(card) - torch.cuda.max_memory_reserved(card)
    return spare > total // 8 if is_using_it else spare - nbytes > total // 4
