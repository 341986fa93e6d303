"""The sharded tensor: a split tensor that holds a share of its elements, and is gathered only while it is in use."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from abreast._base.geometry import Window
from abreast._base.order import ORDER
from abreast._comm.instructions import Remote
from abreast._split.layout import Element, layout_of
from abreast._split.shard.share_storage import Shards, ShareStorage
from abreast._split.subclasses import pass_for, unblended
from abreast._split.tally import Reason, Why
from abreast._split.tensor import SplitTensor, exposed, rebind, values, wrap
from abreast._split.wrapper import ASSIGNING, whole_copy

T = TypeVar("T")

LEAST_ELEMENTS = 1 << 14  # a smaller weight is not worth a collective at each use

_unsharded_parameter = nn.Parameter.__new__


class ShardedTensor(SplitTensor):
    __slots__ = ()
    split_storage: ShareStorage

    __module__ = "torch"
    # `__torch_dispatch__` is set by the dispatch module, which needs this class.

    def _assign(self, data: Tensor) -> None:
        if not isinstance(data := sharded_form(data), ShardedTensor):
            data = adopted(
                self.split_storage.shards, exposed(data, ASSIGNING) if isinstance(data, SplitTensor) else data
            )
        rebind(self, data)

    def _as_leaf(self, why: Why) -> Tensor:
        layout, saved = self.split_layout, self.split_storage.saved
        plain = (values(self, why) if saved is None else layout.element.view(saved, layout.window)).detach()
        if isinstance(self, ShardedParameter):
            plain = _unsharded_parameter(nn.Parameter, plain, self.requires_grad)
        vars(plain).update(vars(self))
        return plain.requires_grad_(self.requires_grad)

    def as_subclass(self, cls: Any) -> Any:
        if unblended(cls) in (Tensor, SplitTensor):
            return torch.ops.aten.alias.default(self)
        return whole_copy(self, Why("Tensor.as_subclass", Reason.LEAVES_TORCH)).as_subclass(cls)

    def __copy__(self) -> Tensor:
        alias = nn.Parameter(self, False) if isinstance(self, ShardedParameter) else self.detach()
        vars(alias).update(vars(self))
        return alias.requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        storage = self.split_storage
        if not self.is_leaf or not storage.shards.followers.are_reachable:
            return super().__deepcopy__(memo)
        if id(storage) not in memo:  # the copies of two views are views of one copy
            with ORDER:
                remote = storage.shards.followers.make(_cloned, storage.followers_shares())
                memo[id(storage)] = storage.shards.holding(storage.share().clone(), remote, storage.length)
        twin = as_sharded(wrap(self.split_layout, memo[id(storage)])).requires_grad_(self.requires_grad)
        twin.grad = copy.deepcopy(self.grad, memo)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


class ShardedParameter(ShardedTensor, nn.Parameter):
    __slots__ = ()
    __module__ = nn.Parameter.__module__
    __deepcopy__ = nn.Parameter.__deepcopy__
    cpu = Tensor.cpu  # which gives the parameter itself

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._as_leaf(Why("print", Reason.LEAVES_TORCH)))


# Summaries and error messages print the names of classes.
ShardedTensor.__name__, ShardedParameter.__name__ = "Tensor", "Parameter"
pass_for(Tensor, ShardedTensor, ShardedParameter)


def _cloned(device: int, share: Tensor) -> list[Tensor]:
    return [share.clone()]


def as_sharded(tensor: SplitTensor) -> ShardedTensor:
    tensor.__class__ = ShardedTensor
    return tensor  # type: ignore[return-value]


def sharded_form(tensor: T) -> T | ShardedTensor:
    """The sharded tensor for which one that was sharded late stands, or else the argument itself."""
    return tensor.as_sharded() if hasattr(type(tensor), "as_sharded") else tensor  # type: ignore[attr-defined]


def is_worth_sharding(tensor: object) -> bool:
    if not isinstance(tensor, Tensor) or type(tensor) not in (Tensor, nn.Parameter):
        return False
    is_memory = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)
    return is_memory and tensor.is_floating_point() and tensor.numel() >= LEAST_ELEMENTS


def from_share(shards: Shards, share: Tensor, remote: Remote, window: Window) -> ShardedTensor:
    """The dense tensor of which the lead has this share."""
    layout = layout_of(shards.session, window, Element.of(share), "shares")
    return as_sharded(wrap(layout, shards.holding(share, remote, torch.Size(window.size).numel())))


def adopted(shards: Shards, plain: Tensor) -> ShardedTensor:
    """An alias of a plain tensor. It is cut once nothing else holds that memory, so no alias can ever go stale."""
    window = Window(tuple(plain.shape), plain.stride())
    span = plain.numel() and 1 + sum((length - 1) * step for length, step in zip(*window[:2], strict=True))
    storage = ShareStorage(shards, span, plain.dtype)
    storage.adopt(plain.detach())
    return as_sharded(wrap(layout_of(shards.session, window, Element.of(plain), "shares"), storage))
