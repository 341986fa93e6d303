"""Checkpoints hold whole, plain tensors, and no card ever holds more than one of them."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast import _torch
from abreast._base.order import ORDER
from abreast._base.patching import patched
from abreast._split.leaving import SAVING
from abreast._split.shard.sharded_tensor import ShardedTensor, adopted, is_worth_sharding, sharded_form
from abreast._split.shard.share_storage import Shards, ShareStorage
from abreast._split.tensor import SplitTensor, tensors_within
from abreast._torch.holders import storage_id

_SAVING_LOCK = threading.RLock()


def saving_whole(shards: Shards, stock: Callable[..., None]) -> Callable[..., None]:
    """Stands in for `torch.save`. All is gathered before the file is opened, so a failure leaves the earlier one."""

    @functools.wraps(stock)
    def save(obj: object, *args: Any, **kwargs: Any) -> None:
        tensors = map(sharded_form, tensors_within(obj))
        storages = {each.split_storage: None for each in tensors if isinstance(each, SplitTensor)}
        for storage in storages:
            if not isinstance(storage, ShareStorage):
                storage.whole(SAVING)
        cut = (each for each in storages if isinstance(each, ShareStorage) and each.memory is None)
        with _SAVING_LOCK, _on_host(shards, [each for each in cut if each.saved is None]):
            return stock(obj, *args, **kwargs)

    return save


@contextmanager
def _on_host(shards: Shards, storages: list[ShareStorage]) -> Iterator[None]:
    homes: dict[int, str] = {}  # the file names the card, as one device's would
    stock_tag = torch.serialization.location_tag
    try:
        with ORDER, patched(shards.gathers, keeps_copies=False):
            for storage in storages:
                whole = storage.whole(SAVING)
                storage.saved = whole.cpu()
                homes[storage_id(storage.saved.untyped_storage())] = stock_tag(whole.untyped_storage())
                del whole
            shards.gathers.start_over()
        with patched(torch.serialization, location_tag=lambda each: homes.get(storage_id(each)) or stock_tag(each)):
            yield
    finally:
        for storage in storages:
            storage.saved = None


def loading_shares(shards: Shards, stock: Callable[..., None]) -> Callable[..., None]:
    """Stands in for `Optimizer.load_state_dict`, which would otherwise put all of the state on every card."""

    @functools.wraps(stock)
    def load_state_dict(optimizer: Optimizer, state_dict: Any) -> None:
        def adopt_state(_: Optimizer, given: Any) -> Any:
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            keys = [key for group in given["param_groups"] for key in group["params"]]
            state = dict(given["state"])
            for key, weight in zip(keys, weights, strict=False):
                if key in state and isinstance(sharded_form(weight), ShardedTensor):
                    state[key] = _torch.tree_map_only(Tensor, functools.partial(adopt, weight), state[key])
            return {**given, "state": state}

        def adopt(weight: Tensor, tensor: Tensor) -> Tensor:
            return adopted(shards, tensor) if is_worth_sharding(tensor) and tensor.shape == weight.shape else tensor

        if not shards.followers.are_reachable:
            return stock(optimizer, state_dict)
        with optimizer.register_load_state_dict_pre_hook(adopt_state):  # after the script's own hooks
            return stock(optimizer, state_dict)

    return load_state_dict
