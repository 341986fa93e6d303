"""Checkpoints hold whole, plain tensors, and no card ever holds more than one of them."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast import _torch
from abreast._devices.ranks import CalledOff
from abreast._frames import user_line
from abreast._patching import patched
from abreast._shard.storage import Shards, ShareStorage
from abreast._shard.tensor import ShardedTensor, adopted, is_worth_sharding
from abreast._split.tally import Reason, Why
from abreast._split.tensor import tensors_within
from abreast._torch.holders import storage_id

_WHY = Why("torch.save", Reason.LEAVES_TORCH)
_NOT_SAVED = (
    "nothing was saved, because under --shard each rank holds a share, and not all came to this line. "
    "If one has failed, resume from an earlier checkpoint. If not, let every rank call torch.save: one of them writes."
)


def saving_whole(shards: Shards, stock: Callable[..., None]) -> Callable[..., None]:
    """Stands in for `torch.save`."""
    ranks = shards.ranks

    @functools.wraps(stock)
    def save(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        if not ranks.can_meet or shards.is_saving:
            return stock(obj, f, *args, **kwargs)
        storages = {each.split_storage: None for each in tensors_within(obj) if isinstance(each, ShardedTensor)}
        is_named = isinstance(f, str | os.PathLike) and not os.fspath(f).startswith("/dev/")
        may_write = not is_named or ranks.rank == ranks.network.local_ranks[0]
        with _on_host(shards, [each for each in storages if each.memory is None], keep=may_write):
            return stock(obj, f, *args, **kwargs)

    return save


@contextmanager
def _on_host(shards: Shards, storages: list[ShareStorage], *, keep: bool) -> Iterator[None]:
    homes: dict[int, str] = {}  # the file names the card, as one device's would
    stock_tag = torch.serialization.location_tag
    try:
        for storage in storages:
            whole = _gathered(storage)
            if keep:
                storage.saved = whole.cpu()
                homes[storage_id(storage.saved.untyped_storage())] = stock_tag(whole.untyped_storage())
            del whole
        shards.drop_copies()
        with (
            patched(shards, is_saving=True),
            patched(torch.serialization, location_tag=lambda each: homes.get(storage_id(each)) or stock_tag(each)),
        ):
            yield
    finally:
        for storage in storages:
            storage.saved = None


def _gathered(storage: ShareStorage) -> Tensor:
    try:
        return storage.whole(_WHY)
    except CalledOff:
        os.write(2, f"abreast: {user_line()}: {_NOT_SAVED}\n".encode(errors="replace"))
        raise


def loading_shares(shards: Shards, stock: Callable[..., None]) -> Callable[..., None]:
    """Stands in for `Optimizer.load_state_dict`, which would otherwise put all of the state on every card."""

    @functools.wraps(stock)
    def load_state_dict(optimizer: Optimizer, state_dict: Any) -> None:
        def adopt_state(_: Optimizer, given: Any) -> Any:
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            keys = [key for group in given["param_groups"] for key in group["params"]]
            state = dict(given["state"])
            for key, weight in zip(keys, weights, strict=False):
                if key in state and isinstance(weight, ShardedTensor):
                    state[key] = _torch.tree_map_only(Tensor, functools.partial(adopt, weight), state[key])
            return {**given, "state": state}

        def adopt(weight: Tensor, tensor: Tensor) -> Tensor:
            return adopted(shards, tensor) if is_worth_sharding(tensor) and tensor.shape == weight.shape else tensor

        if not shards.ranks.can_meet:
            return stock(optimizer, state_dict)
        with optimizer.register_load_state_dict_pre_hook(adopt_state):  # after the script's own hooks
            return stock(optimizer, state_dict)

    return load_state_dict
