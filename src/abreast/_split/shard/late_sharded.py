"""That weights do not fit may be learned only once the script holds them, in its modules, optimizers and own lists.

A live tensor cannot take the class of a sharded one, whose instances are larger. So it takes one of these, and stands
for a sharded tensor in every operator. It stays the same object, and whoever holds it need not be found.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from abreast import _torch
from abreast._base.geometry import Window
from abreast._base.order import ORDER
from abreast._base.simulated import seeing_cards
from abreast._base.trees import mapped, tensors_in
from abreast._ops.operators import bound, operator_of
from abreast._split.layout import Element, layout_of
from abreast._split.shard.sharded_tensor import ShardedParameter, ShardedTensor, adopted, as_sharded, is_worth_sharding
from abreast._split.shard.share_storage import Shards, ShareStorage
from abreast._split.subclasses import pass_for
from abreast._split.tally import Why
from abreast._split.tensor import wrap
from abreast._split.wrapper import WrapperTensor
from abreast._torch import deferring, holders, modes


class LateSharded(WrapperTensor):
    __slots__ = ()
    __module__ = "torch"

    @property
    def split_storage(self) -> ShareStorage:
        """It hangs on C++'s storage, since scripts copy a tensor's own attributes to other tensors."""
        return modes.storage_of(self).abreast_shares  # type: ignore[no-any-return]

    def as_sharded(self) -> ShardedTensor:
        storage = self.split_storage
        with _torch.inference_mode(self.is_inference()), _torch.with_function_modes():
            layout = layout_of(storage.session, Window.of(self), seeing_cards(Element.of)(self), "shares")
            return as_sharded(wrap(layout, storage, None, self)).requires_grad_(self.requires_grad)  # type: ignore[return-value]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(op, args, kwargs or {})

    def _plain_values(self, why: Why) -> Tensor:
        return self.as_sharded()._plain_values(why)

    def _plain_alias(self, why: Why) -> Tensor:
        return self.as_sharded()._plain_alias(why)

    def _assign(self, data: Tensor) -> None:
        (sharded := self.as_sharded()).requires_grad_(False)._assign(data)  # type: ignore[attr-defined]
        self._stand_for(sharded)

    def _stand_for(self, sharded: ShardedTensor) -> None:
        _torch.data_property.__set__(self, sharded)
        modes.storage_of(self).abreast_shares = sharded.split_storage

    def _twin(self) -> ShardedTensor:
        """The sharded tensor, with this one's attributes and gradient."""
        twin = self.as_sharded()
        if isinstance(self, nn.Parameter):
            twin.__class__ = ShardedParameter
        vars(twin).update(vars(self))
        twin.grad = self.grad
        return twin

    def _as_leaf(self, why: Why) -> Tensor:
        return self._twin()._as_leaf(why)

    def __copy__(self) -> Tensor:
        return self._twin().__copy__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._twin().__deepcopy__({} if isinstance(self, nn.Parameter) else memo)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._twin())

    def as_subclass(self, cls: Any) -> Any:
        return ShardedTensor.as_subclass(self, cls)  # type: ignore[arg-type]


class LateShardedParameter(LateSharded, nn.Parameter):
    __slots__ = ()
    __module__ = nn.Parameter.__module__
    cpu = Tensor.cpu


LateSharded._bare_class = LateSharded
LateSharded.__name__, LateShardedParameter.__name__ = "Tensor", "Parameter"
pass_for(Tensor, LateSharded, LateShardedParameter)


def _dispatch(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    operator, row = operator_of(op), [*args, *kwargs.values()]
    late = {id(each): each for each in tensors_in(row) if isinstance(each, LateSharded)}
    sharded = {key: each.as_sharded() for key, each in late.items()}
    result = bound(operator.kernel, mapped(row, LateSharded, lambda each: sharded[id(each)]), list(kwargs))()
    if not operator.written:
        return result
    for key, each in late.items() if operator.changes_shape or operator.has_out else ():
        each._stand_for(sharded[key])
    originals = {id(each): late[key] for key, each in sharded.items()}
    return mapped(result, ShardedTensor, lambda each: originals.get(id(each), each))


def can_be_sharded_late(tensor: Tensor) -> bool:
    """A graph that holds a tensor, or a view of it, would go on reading its old memory."""
    return is_worth_sharding(tensor) and tensor.is_leaf and _torch.view_base(tensor) is tensor and _is_unheld(tensor)


def _is_unheld(tensor: Tensor) -> bool:
    return holders.count_of_handles(tensor) == 1 and not tensor.is_inference()


def shard_in_place(shards: Shards, tensor: Tensor) -> None:
    """Make a plain tensor sharded. Its old memory is freed, unless some other tensor shares that."""
    with ORDER, _torch.inference_mode(False), deferring.as_in_a_kernel():
        sharded = adopted(shards, tensor)
        try:
            stand_for(tensor, sharded)
        except RuntimeError:  # C++ has a weak reference to it, as autocast's cache does
            return
        if sharded.is_cuda:  # any other is cut when it is moved there
            sharded.split_storage.before_use()


def stand_for(tensor: Tensor, sharded: ShardedTensor) -> None:
    """Make a plain tensor stand for a sharded one, which nothing else may use afterwards."""
    modes.storage_of(sharded).abreast_shares = sharded.split_storage
    kind = LateShardedParameter if isinstance(tensor, nn.Parameter) else LateSharded
    holders.replace_in_place(tensor, kind, wrap(sharded.split_layout, sharded.split_storage, None, sharded))
