"""Puts the patches of `--shard` in place."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

import abreast._shard.dispatch  # noqa: F401
from abreast import _torch
from abreast._devices.ranks import Ranks
from abreast._patching import patched
from abreast._shard.checkpoints import loading_shares, saving_whole
from abreast._shard.scripted import scripts_saved_whole
from abreast._shard.storage import Shards
from abreast._shard.tensor import ShardedParameter, ShardedTensor
from abreast._shard.weights import Weights
from abreast._split.session import Session
from abreast._split.tally import Reason, Why
from abreast._torch.optimizers import fit_for_foreach


@contextmanager
def sharding(session: Session, ranks: Ranks) -> Iterator[None]:
    shards = Shards(session, ranks)
    save = saving_whole(shards, torch.save)

    def before_step(*_: object) -> None:
        if ranks.can_meet:
            shards.drop_copies()
            shards.uncut = shards.cut_free(shards.uncut, even_exposed=True)

    with (
        patched(nn.Parameter, __new__=staticmethod(Weights(shards).new_parameter)),
        patched(torch, save=save),
        patched(torch.serialization, save=save),
        patched(Optimizer, load_state_dict=loading_shares(shards, Optimizer.load_state_dict)),
        scripts_saved_whole(),
        patched(session, before_lead_alone=_gather_for_lead),
        fit_for_foreach(ShardedTensor, ShardedParameter),
        register_optimizer_step_pre_hook(before_step),
    ):
        yield


def _gather_for_lead(given: object, named: object, names: Collection[str]) -> None:
    """A `lead_only` function cannot gather, so what it is given or names stays whole until the next step."""
    reads_state = "state" in names or "state_dict" in names  # and not just the learning rate
    for each in (*_held_by(given, names, with_state=True), *_held_by(named, names, with_state=reads_state)):
        if isinstance(each, ShardedTensor):
            each.split_storage.expose(Why("abreast.lead_only", Reason.LEAVES_TORCH))


def _held_by(tree: object, names: Collection[str], *, with_state: bool) -> Iterable[object]:
    for leaf in _torch.tree_leaves(tree):
        if isinstance(leaf, nn.Module):
            yield from (each for weight in leaf.parameters() for each in (weight, weight.grad))
        elif isinstance(leaf, Optimizer):
            yield from _torch.tree_leaves(list(leaf.state.values())) if with_state else ()
        elif isinstance(leaf, torch.Tensor):
            yield leaf
        elif names:  # a trainer, say, whose method reads `self.model`
            attributes = [value for name, value in getattr(leaf, "__dict__", {}).items() if name in names]
            yield from _held_by(attributes, (), with_state="state" in names or "state_dict" in names)
