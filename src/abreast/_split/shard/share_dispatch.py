"""What an operator does with sharded tensors. In order: a view, work on shares, a reduction, or a gather."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.geometry import Cut, Window, blank_like, is_dense
from abreast._base.order import ORDER
from abreast._base.trees import tensors_in
from abreast._comm.capture import Capture
from abreast._comm.groups import share_length
from abreast._ops.operators import Call, Operator, aten, operator_of
from abreast._ops.rules.notation import named
from abreast._ops.rules.pointwise import READS_NO_VALUES
from abreast._ops.rules.reductions import reduced_dims
from abreast._split.cuda_graphs import is_captured, run_captured
from abreast._split.dispatch import plan_for
from abreast._split.layout import Element, cut_layout
from abreast._split.plans.views import reshape_in_place
from abreast._split.shard.elementwise import Misfit, fills_storage, on_lists_of_shares, on_shares
from abreast._split.shard.elementwise_operators import is_elementwise, is_elementwise_on_lists, item_of
from abreast._split.shard.norms import norms_of_each
from abreast._split.shard.sharded_tensor import ShardedTensor, adopted, as_sharded, from_share
from abreast._split.shard.share_storage import Shards, ShareStorage
from abreast._split.storage import RowStorage
from abreast._split.tally import Reason, Why
from abreast._split.tensor import SplitTensor, exposed, rebind, wrap

_OVERWRITING = {aten.normal_, aten.uniform_}  # how weights are initialised
_REDUCTIONS = {aten.linalg_vector_norm.default, aten.sum.default, aten.mean.default, aten.max.default, aten.min.default}
_REDUCTIONS |= {aten.amax.default, aten.amin.default, aten.any.default, aten.all.default, aten.sum.dim_IntList}
_REDUCTIONS_OF_LISTS = set(named("_foreach_norm _foreach_max _foreach_powsum"))


def dispatch(cls: type, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> Any:
    operator, kwargs = operator_of(op), kwargs or {}
    with ORDER, _torch.without_subclass_functions():
        if operator.composite_kernel is not None:  # these arrive whole in inference mode
            return operator.composite_kernel(*args, **kwargs)
        if operator.changes_shape:
            return _reshaped(operator, args, kwargs)
        if operator.is_view and isinstance(args[0], ShardedTensor):
            views = plan_for(op, args, kwargs).run(args, kwargs)  # which teaches the extension nothing
            return as_sharded(views) if isinstance(views, SplitTensor) else list(map(as_sharded, views))
        if Capture.is_under_way and is_captured(op, args, kwargs):
            return run_captured(op, args, kwargs)  # which refuses
        storages = [tensor.split_storage for tensor in _sharded_in(args, kwargs)]
        for storage in storages:
            storage.before_use()
        shards = storages[0].shards
        if len(types) > 1 and any(_goes_first(kind, shards) for kind in types):
            return NotImplemented
        if shards.followers.are_reachable:
            try:
                return _without_gathering(shards, operator, args, kwargs)
            except Misfit:
                pass
        return _gathering(operator, args, kwargs)


def _goes_first(kind: type, shards: Shards) -> bool:
    """A stand-in comes back as a sharded tensor. `--fit` records the call, and reads a weight only when it runs."""
    is_deferred = getattr(kind, "_stands_for_plain_memory", False)
    return hasattr(kind, "as_sharded") or (is_deferred and shards.can_be_read_later)


def _sharded_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[ShardedTensor]:
    return (each for each in tensors_in((*args, *kwargs.values())) if isinstance(each, ShardedTensor))


def _without_gathering(shards: Shards, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if is_elementwise(operator):
        return on_shares(shards, operator, args, kwargs)
    if is_elementwise_on_lists(operator):
        try:
            return on_lists_of_shares(shards, operator, args, kwargs)
        except Misfit:
            if len(args[0]) == 1:
                raise
        return _item_by_item(operator, args, kwargs)
    call = Call(operator, args, kwargs)
    if operator.packet is aten._foreach_norm and not operator.has_out:
        return norms_of_each(shards, call.self, call.ord, call.dtype)
    if operator.packet in _REDUCTIONS_OF_LISTS and not operator.has_out and len(call.self) > 1:
        return _item_by_item(operator, args, kwargs)
    if operator.op in _REDUCTIONS and shards.followers.count > 1 and _reduces_to_a_number(call):
        return call.again(self=_as_rows(call.self), **({"dim": [0]} if call.get("dim") else {}))
    if operator.op is aten.new_empty_strided.default and _is_like_self(call):  # autograd stores gradients in one
        storage, window = call.self.split_storage, Window(tuple(call.size), tuple(call.stride))
        remote = shards.followers.make(_blank_share, storage.followers_shares(), call.dtype)
        return from_share(shards, _blank_share(0, storage.share(), call.dtype)[0], remote, window)
    raise Misfit


def _blank_share(device: int, like: Tensor, dtype: torch.dtype | None) -> list[Tensor]:
    return [like.new_empty(like.shape, dtype=dtype)]


def _item_by_item(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor] | None:
    """So that no more than one item of each list is ever gathered."""
    results: list[Tensor] = []
    for at in range(len(args[0])):
        results += operator.kernel(*item_of(operator, args, at), **kwargs) or []
    return results or None


def _reduces_to_a_number(call: Call) -> bool:
    ndim, dims = call.self.dim(), call.get("dim") or []
    is_all = ndim and all(-ndim <= dim < ndim for dim in dims) and sorted(reduced_dims(call)) == list(range(ndim))
    return bool(is_all) and not call.get("keepdim") and fills_storage(call.self)


def _is_like_self(call: Call) -> bool:
    stays = call.device in (None, call.self.device) and call.layout in (None, torch.strided)
    return (
        stays and list(call.self.shape) == call.size and is_dense(call.size, call.stride) and fills_storage(call.self)
    )


def _as_rows(tensor: ShardedTensor) -> SplitTensor:
    """Its elements as a flat split tensor, for which there are rules."""
    storage = tensor.split_storage
    count, parts = storage.shards.followers.count, [storage.share()]
    longest = share_length(storage.length, count)
    cut = Cut(tuple(min(device * longest, storage.length) for device in range(count + 1)))
    layout = cut_layout(storage.session, Window((storage.length,), (1,)), Element.of(tensor), 0, cut)
    bands: Any = layout.held_as
    return wrap(layout, RowStorage(storage.session, parts, storage.followers_shares(), bands, None), parts)


def _gathering(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call the operator again with plain tensors. Any activations among its arguments stay split."""
    why = Why(operator.name, Reason.MIXES_ROWS)
    wholes: dict[ShareStorage, Tensor] = {}  # a later gather may push an earlier one's copy out
    written: list[tuple[ShardedTensor, Tensor]] = []

    def plain(name: str, value: Any) -> Any:
        return [whole(name, item) for item in value] if isinstance(value, list | tuple) else whole(name, value)

    def whole(name: str, value: Any) -> Any:
        if not isinstance(value, ShardedTensor):
            return value
        layout, storage = value.split_layout, value.split_storage
        if operator.packet in READS_NO_VALUES:
            return blank_like(value)
        is_written = name in operator.written or name in operator.maybe_written
        if is_written:
            storage.before_write(of_copy=True)
        if storage not in wholes:
            is_overwritten = operator.packet in _OVERWRITING and storage.memory is None and fills_storage(value)
            is_blank = is_overwritten and storage.shards.followers.are_reachable
            gather = storage.whole if operator.written or operator.maybe_written else storage.to_read
            wholes[storage] = _blank_whole(storage) if is_blank else gather(why)
        view = layout.element.view(wholes[storage], layout.window)
        if is_written:
            written.append((value, view))
        # Some kernels work out what their backward needs only if an argument requires a gradient.
        return view.requires_grad_() if value.requires_grad and not view.is_inference() else view

    result = operator.kernel(
        *map(plain, operator.names, args), **{name: plain(name, value) for name, value in kwargs.items()}
    )
    if not written:
        return result
    for tensor, view in written:
        storage = tensor.split_storage
        if storage.memory is None:
            storage.take_share_of(wholes[storage])
        if view.shape != tensor.shape or view.stride() != tensor.stride():  # as `out=` can bring about
            rebind(tensor, adopted(storage.shards, view))
    wrappers = {id(view): tensor for tensor, view in written}
    if isinstance(result, tuple):
        return tuple(wrappers.get(id(each), each) for each in result)
    return wrappers.get(id(result), result)


def _blank_whole(storage: ShareStorage) -> Tensor:
    return torch.empty(storage.length, dtype=storage.dtype, device=storage.share().device)


def _reshaped(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`t_`, `set_` and the like. Those that replace the memory leave a storage of the wrong kind."""
    shards = next(_sharded_in(args, kwargs)).split_storage.shards
    tensor: Any = reshape_in_place(operator, args, kwargs)
    storage: object = getattr(tensor, "split_storage", None)
    if isinstance(tensor, ShardedTensor) and not isinstance(storage, ShareStorage):
        rebind(tensor, adopted(shards, exposed(tensor, Why(operator.name, Reason.WRITES_WHOLE))))
    return tensor


ShardedTensor.__torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment]
