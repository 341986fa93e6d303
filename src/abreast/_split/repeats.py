"""A weight that is cast, averaged or stepped would have to be sent again. So followers do the same to their mirror.

With gradients summed on every device, a step then moves the bytes that DDP's does. The extension has the same rule.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.order import ORDER
from abreast._base.simulated import Simulated, seeing_cards
from abreast._base.trees import mapped, tensors_in
from abreast._comm import copies
from abreast._comm.followers import Followers, Packed
from abreast._comm.instructions import Remote
from abreast._comm.mirrors import goes_inline
from abreast._comm.parcels import is_lazy
from abreast._comm.recording import TransferRecorder
from abreast._ops.operators import Operator, bound, operator_of
from abreast._ops.repeatable import repeatable
from abreast._split.shortcuts import holding, outlet_for
from abreast._torch import redispatching
from abreast._torch.modes import no_function_modes
from abreast._torch.optimizers import around_total_norm


@contextmanager
def repeating(followers: Followers) -> Iterator[None]:
    if (outlet := outlet_for(followers)) is not None:
        kernels = holding(outlet.repeat(repeatable()))
    else:
        kernels = redispatching.handling(_torch.REPEAT_KEY_NAME, {op: _handler(followers, op) for op in repeatable()})
    with kernels, around_total_norm(_on_the_lead_alone):
        yield


def _on_the_lead_alone(total_norm: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """To send one number costs less than to keep track of a mirror of each gradient's norm."""
    with _torch.not_repeating():
        return total_norm(*args, **kwargs)


def _handler(followers: Followers, op: Any) -> Callable[..., Any]:
    operator, go_on = operator_of(op), redispatching.going_on(_torch.REPEAT_KEY_NAME, op)
    is_factory = repeatable()[op]

    def handle(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if redispatching.meets_autocast(keys):  # which will call it again, after casts that are repeated too
            return go_on(keys, *args, **kwargs)
        with _torch.not_repeating():
            if (is_factory or not redispatching.is_within_kernel()) and _may_repeat(followers, args):
                with ORDER, _torch.without_subclass_functions():
                    if (finish := seeing_cards(_prepare)(followers, operator, args, kwargs)) is not None:
                        return seeing_cards(finish)(run(args, kwargs))
            return run(args, kwargs)

    def run(args: Any, kwargs: Any) -> Any:
        with no_function_modes():  # they have had their turn, or C++ is the caller
            return operator.kernel(*args, **kwargs)

    return handle


def run_repeated(followers: Followers, operator: Operator, row: Sequence[Any], keywords: Sequence[str]) -> Any:
    """For a whole operator beneath a split tensor's dispatch, where no call comes here by itself."""
    count = len(row) - len(keywords)
    args, kwargs = row[:count], dict(zip(keywords, row[count:], strict=True))
    finish = _prepare(followers, operator, args, kwargs) if _may_repeat(followers, args) else None
    result = operator.kernel(*args, **kwargs)
    return result if finish is None else finish(result)


def _may_repeat(followers: Followers, args: Sequence[Any]) -> bool:
    tensors = tensors_in(args)
    if any(map(_torch.has_own_dispatch, tensors)) or _torch.transforms_are_active() or torch.jit.is_tracing():
        return False
    # Any other mode may change what the operator does.
    own_modes = (Simulated.current is not None) + (TransferRecorder.current is not None)
    is_as_written = redispatching.count_of_dispatch_modes() <= own_modes
    with no_function_modes():
        return is_as_written and followers.can_repeat and any(map(_is_watched, tensors))


def _is_watched(tensor: Tensor) -> bool:
    return _torch.plain_storage(tensor) is not None and _torch.is_unwritten(tensor)


def _prepare(
    followers: Followers, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Callable[[Any], Any] | None:
    """Returns what to pass the lead's own result through, if the followers are to repeat the call."""
    row, mirrors = [*args, *kwargs.values()], followers.mirrors
    if not _is_worth_repeating(followers, tensors_in(row), kwargs.get("device")):
        return None
    for tensor in tensors_in(row):
        if not mirrors.has_entire(tensor) and not goes_inline(tensor):
            mirrors.entire(tensor)
    held: list[Remote] = []
    home = next(filter(mirrors.has_entire, tensors_in(row)), tensors_in(row)[0]).device
    packed = mapped(row, Tensor, lambda tensor: Packed(mirrors.argument(tensor, held)))
    names = [*operator.names[: len(args)], *kwargs]
    written = tensors_in(value for name, value in zip(names, row, strict=True) if name in operator.written)
    written = list(filter(mirrors.has_entire, written))
    changed = [copies.record_of(tensor)[mirrors] for tensor in written]
    # Some kernels ask to write what they only read, and its mirror would be taken for stale.
    read = [each for each in row if isinstance(each, Tensor) and mirrors.has_entire(each)]
    unchanged = [copies.record_of(tensor)[mirrors] for tensor in read]
    copies.forget(written)  # until the followers have been told, which an interrupt may prevent

    def finish(result: Any) -> Any:
        results = [] if operator.returns_first else tensors_in([result])
        remotes, _ = followers.run(_routine(operator, tuple(kwargs)), [packed], len(results), changed)
        mirrors.adopt([*read, *written], [*unchanged, *changed])
        if all(each.device == home for each in results):  # a move to a virtual card does not show in its arguments
            mirrors.adopt_results(results, remotes)
        held.clear()
        return result

    return finish


def _is_worth_repeating(followers: Followers, tensors: Sequence[Tensor], device: torch.device | None) -> bool:
    """What the followers lack must be less than half of what they have, and all must lie on one device."""
    mirrored = lacking = 0
    devices = {device} if device else set()
    for tensor in tensors:
        if (storage := _torch.plain_storage(tensor)) is None or is_lazy(tensor) or not tensor.numel():
            return False
        if tensor.dim() or not tensor.is_cpu:
            devices.add(tensor.device)
        if followers.mirrors.has_entire(tensor):
            mirrored += min(tensor.nbytes, storage.nbytes())
        elif not goes_inline(tensor):
            if not copies.can_watch(storage):
                return False
            lacking += storage.nbytes()
    return 2 * lacking < mirrored and len(devices) <= 1 and (device is None or device == tensors[0].device)


@dataclass(eq=False)
class _Repeat:
    name: str
    op: Any
    keywords: Sequence[str]

    def __call__(self, device: int, row: list[Any]) -> list[Tensor]:
        result = bound(_torch.kernel(self.op), row, self.keywords)()
        return [] if operator_of(self.op).returns_first else tensors_in([result])


@cache
def _routine(operator: Operator, keywords: tuple[str, ...]) -> _Repeat:
    return _Repeat(operator.name, operator.op, keywords)
