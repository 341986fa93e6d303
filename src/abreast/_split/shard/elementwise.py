"""Operators that each device can apply to its own shares. They are all that most optimizers run."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.geometry import Window, flat, is_dense
from abreast._comm.followers import Followers
from abreast._comm.instructions import Remote
from abreast._ops.operators import Operator, aten, bound, operator_of
from abreast._split.shard.elementwise_operators import UNSCALE
from abreast._split.shard.sharded_tensor import ShardedTensor, from_share
from abreast._split.shard.share_storage import Shards
from abreast._split.tensor import SplitTensor
from abreast._split.wrapper import is_ordinary


class Misfit(Exception):
    """The call's tensors do not lie alike in memory, or it writes to one that is whole."""


def lies_like(tensor: Tensor, window: Window) -> bool:
    if tensor.shape != window.size:
        return False
    stride = tensor.stride()
    return stride == window.stride or all(
        n == 1 or a == b for n, a, b in zip(window.size, stride, window.stride, strict=True)
    )


def fills_storage(tensor: ShardedTensor) -> bool:
    layout, storage = tensor.split_layout, tensor.split_storage
    is_readable = layout.element.dtype is storage.dtype and not layout.is_lazy
    return is_readable and tensor.numel() == storage.length and _starts_dense(layout.window)


@functools.lru_cache(maxsize=4096)
def _starts_dense(window: Window) -> bool:
    return not window.offset and 0 not in window.size and is_dense(window.size, window.stride)


def on_shares(shards: Shards, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    names, row = [*operator.names[: len(args)], *kwargs], [*args, *kwargs.values()]
    written = [value for name, value in zip(names, row, strict=True) if name in operator.written]
    if not all(isinstance(value, ShardedTensor) for value in written):
        raise Misfit
    window, local, theirs = _shares(shards, row, [name in operator.written for name in names])
    assert window is not None
    form, device = kwargs.get("memory_format"), kwargs.get("device")
    if form not in (None, torch.preserve_format) and not args[0].is_contiguous(memory_format=form):
        raise Misfit
    leaves_card = device is not None and device.type == "cpu" and args[0].is_cuda  # and is to be an ordinary tensor
    if (
        kwargs.get("layout") not in (None, torch.strided)
        or (device is not None and device.type == "meta")
        or leaves_card
    ):
        raise Misfit
    kept = [at for at, name in enumerate(names) if name != "memory_format"]
    routine = _routine(operator, tuple(names[at] for at in kept if at >= len(args)))
    own = routine.bound([local[at] for at in kept])
    count, changed = 0 if written else operator.result_count, [each.split_storage.remote for each in written]
    remotes, result = shards.followers.run(routine, [[theirs[at] for at in kept]], count, changed, own)
    if written:
        return written[0] if len(written) == 1 else tuple(written)
    if isinstance(result, tuple):
        return tuple(from_share(shards, *each, window) for each in zip(result, remotes, strict=True))
    made = from_share(shards, result, remotes[0], window)
    if operator.op is aten._to_copy.default and made.device == args[0].device and made.dtype is not args[0].dtype:
        original = args[0].split_storage
        made.split_storage.cast_of = (weakref.ref(original), original.writes) if original.memory is None else None
    return made


def on_lists_of_shares(shards: Shards, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Items with no sharded tensor among them go through the same kernel, whole, on the lead alone."""
    if any(isinstance(value, SplitTensor) for value in (*args, *kwargs.values())):
        raise Misfit
    places = [at for at, value in enumerate(args) if isinstance(value, list) and value and isinstance(value[0], Tensor)]
    are_written = [operator.names[at] in operator.written for at in places]
    items = [_shares(shards, item, are_written) for item in zip(*(args[at] for at in places), strict=True)]
    sharded = [at for at, item in enumerate(items) if item[0] is not None]
    local = list(args)
    theirs = [
        [value[at] for at in sharded]
        if isinstance(value, list) and value
        else value[sharded]
        if name == "scalars"
        else value
        for name, value in zip(operator.names, args, strict=False)
    ]
    for position, at in enumerate(places):
        local[at], theirs[at] = [item[1][position] for item in items], [items[item][2][position] for item in sharded]
    written = [each for at, is_written in zip(places, are_written, strict=True) if is_written for each in theirs[at]]
    routine = _routine(operator, tuple(kwargs))
    count = len(sharded) * operator.result_count + (operator.packet is UNSCALE)
    changed, own = [each for each in written if isinstance(each, Remote)], routine.bound([*local, *kwargs.values()])
    remotes, results = shards.followers.run(routine, [[*theirs, *kwargs.values()]], count, changed, own)
    # Only one device may have seen the overflow.
    if operator.packet is UNSCALE and isinstance(shards.followers, Followers):
        found = args[1]
        lengths = [found.itemsize] * shards.followers.count
        pieces = shards.followers.all_gather([found.reshape(1).view(torch.uint8)], lengths, remotes[0])
        found.copy_(torch.cat(list(pieces)).view(found.dtype).max())
    if results is None:
        return None
    remaining = iter(remotes)
    return [
        result if window is None else from_share(shards, result, next(remaining), window)
        for (window, _, _), result in zip(items, results, strict=True)
    ]


def _shares(
    shards: Shards, row: Sequence[Any], are_written: Sequence[bool]
) -> tuple[Window | None, list[Any], list[Any]]:
    """How the sharded tensors in a row lie, and what the lead's kernel and the followers' get for each argument."""
    first = next((value for value in row if isinstance(value, ShardedTensor)), None)
    if first is None:
        return None, list(row), []
    window, local, theirs = first.split_layout.window, list(row), list(row)
    for at, (value, is_written) in enumerate(zip(row, are_written, strict=True)):
        if isinstance(value, ShardedTensor):
            storage = value.split_storage
            if not (fills_storage(value) and lies_like(value, window)) or (is_written and storage.memory is not None):
                raise Misfit
            if is_written:
                storage.outdate()
            local[at], theirs[at] = storage.share(), storage.followers_shares()
        elif not isinstance(value, Tensor):
            continue
        elif isinstance(value, SplitTensor) or not is_ordinary(value):
            raise Misfit
        elif value.dim() == 0 or (value.shape == (1,) and window.size and not is_written):
            continue  # a factor, or a fused optimizer's count of steps
        elif is_written or not lies_like(value, window) or value.is_conj() or value.is_neg():
            raise Misfit
        else:
            local[at], theirs[at] = shards.own_share(flat(value)), shards.deal(flat(value))
    return window, local, theirs


@dataclass(eq=False)
class _OnShares:
    name: str
    op: Any
    keywords: Sequence[str]

    def bound(self, row: Sequence[Any]) -> Callable[[], Any]:
        return bound(_torch.kernel(self.op), row, self.keywords)

    def __call__(self, device: int, row: list[Any]) -> Sequence[Tensor]:
        operator = operator_of(self.op)
        if operator.packet is UNSCALE:
            row[1] = row[1].clone()  # a mirror must stay as the lead's tensor is
        result = self.bound(row)()
        if operator.written:
            return [row[1]] if operator.packet is UNSCALE else []
        return [result] if isinstance(result, Tensor) else result


@functools.cache
def _routine(operator: Operator, keywords: tuple[str, ...]) -> _OnShares:
    return _OnShares(operator.name, operator.op, keywords)
