"""Where sharding starts: a large Parameter is sharded from the moment it is made, and so are its gradients."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._base.order import ORDER
from abreast._split.shard.late_sharded import LateShardedParameter
from abreast._split.shard.sharded_tensor import (
    ShardedParameter,
    ShardedTensor,
    adopted,
    is_worth_sharding,
    sharded_form,
)
from abreast._split.shard.share_storage import Shards, ShareStorage
from abreast._split.tally import Reason, Why
from abreast._split.tensor import exposed, wrap
from abreast._torch.holders import always_hook, clear_hooks


class Weights:
    def __init__(self, shards: Shards, is_wanted: Callable[[Tensor], bool]) -> None:
        self._shards, self._is_wanted = shards, is_wanted
        self._newest: list[weakref.ref[ShareStorage]] = []

    def new_parameter(self, stock: Any, cls: Any, /, data: Any = None, requires_grad: bool = True) -> Any:
        """Stands in for `Parameter.__new__`. A Parameter's class cannot be changed once a graph may hold it."""
        cls, data = nn.Parameter if cls in (ShardedParameter, LateShardedParameter) else cls, sharded_form(data)
        if isinstance(data, ShardedTensor) and cls is not nn.Parameter:
            data = exposed(data, Why(cls.__name__, Reason.LEAVES_TORCH))
        elif cls is nn.Parameter and is_worth_sharding(data) and self._is_wanted(data) and self._can_shard():
            data = adopted(self._shards, data)
            if not self._newest:
                self._shards.followers.description += ", with sharded weights"
            # Its maker may never run an operator on it, and holds its memory for now.
            with ORDER:
                self._shards.cut_free(self._newest)
            self._newest = [weakref.ref(data.split_storage)]
        if not isinstance(data, ShardedTensor):
            return stock(cls, data, requires_grad)
        weight = wrap(data.split_layout, data.split_storage, None, data)
        weight.__class__ = ShardedParameter
        clear_hooks(weight)
        return weight.requires_grad_(requires_grad)

    def _can_shard(self) -> bool:
        return (
            self._shards.followers.are_reachable
            and not torch.is_inference_mode_enabled()
            and not torch.jit.is_tracing()
        )


def _on_gradient(gradient: Tensor | None) -> Tensor | None:
    """It holds no reference to its weight, since `swap_tensors` refuses even a weak one."""
    weight = getattr(_torch.running_node(), "variable", None)
    if not isinstance(weight, ShardedParameter | LateShardedParameter) or gradient is None:
        return None
    shares = weight.split_storage.session.gradients.shares
    return None if shares is None else shares.of(weight, gradient)


always_hook(ShardedParameter, _on_gradient)
always_hook(LateShardedParameter, _on_gradient)
