"""Where deferring starts. From there on, whatever is made from a deferred tensor is deferred too.

A call that trains keeps its activations, so it is recorded from its first product, convolution, embedding or norm. All
other work frees its tensors as it goes, and runs as it is until an operator's result would be large for what is free.
The script's own tensors are never replaced.
"""

import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from abreast import _torch
from abreast._base.geometry import blank_like
from abreast._base.live_bytes import LiveBytes
from abreast._base.order import ORDER, holds_order
from abreast._base.patching import around, wrapped
from abreast._base.simulated import Simulated, seeing_cards
from abreast._base.trees import leaves, mapped, tensors_in
from abreast._fit.recording import is_recordable, open_cell, record, work_of
from abreast._fit.steps import Steps
from abreast._ops.operators import Call, Operator, operator_of
from abreast._ops.rules.notation import named
from abreast._split.dispatch import dispatch as split_dispatch
from abreast._split.session import Session
from abreast._split.shard.elementwise_operators import is_elementwise
from abreast._split.shard.late_sharded import LateSharded
from abreast._split.tensor import SplitTensor, is_split
from abreast._split.wrapper import is_ordinary
from abreast._torch import deferring, modes
from abreast._torch.backward_calls import around_backward
from abreast._torch.loaders import LoaderIterator

_ENTRIES = frozenset(
    named("""
        convolution mm addmm bmm baddbmm embedding native_layer_norm native_group_norm native_batch_norm
        cudnn_batch_norm _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
        _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
    """)
)
# Of the free memory, for a result that is larger than its arguments, and for one that is not. Deferring keeps the
# arguments alive, so for the second it is a last resort: a cache that is being extended would be there twice.
_LARGE_IF_GROWN, _LARGE = 1 / 16, 1 / 3
_LEAST_BYTES = 1 << 12  # of a tensor that is counted


class Owner(Protocol):
    def steps_on(self, device: torch.device) -> Steps: ...

    def lead(self, session: Session | None) -> None: ...

    def recording_parts(self, device_type: str | None) -> AbstractContextManager[None]: ...


class Entry(modes.OperatorMode):
    """Within an operator that runs split, on each device's part."""

    def __init__(self, owner: Owner, device_type: str | None) -> None:
        super().__init__()
        self._owner, self._device_type = owner, device_type

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or `torch.cond` and its kin could not learn which weights their branches read

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_new = isinstance(op, _torch.OpOverload) and not deferring.thread.is_in_kernel
        if is_new and not (types and any(map(open_cell, tensors_in(args)))):
            operator = operator_of(op)
            if operator.composite_kernel is not None:  # in inference mode
                if not types and op.namespace == "aten":
                    with modes.operator_mode(self):
                        return operator.composite_kernel(*args, **kwargs or {})
            elif not (operator.written or operator.is_view) and self._may_start(operator, args):
                return self._defer_or_run(operator, types, args, kwargs or {})
        return op(*args, **kwargs or {})

    def _defer_or_run(self, operator: Operator, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with _torch.with_function_modes():  # an operator that followers may repeat is run without them
            result = seeing_cards(self._deferred)(operator, types, args, kwargs)
        return operator.op(*args, **kwargs) if result is NotImplemented else result

    def _may_start(self, operator: Operator, args: Sequence[Any]) -> bool:
        return operator.packet in _ENTRIES

    def _deferred(self, operator: Operator, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """NotImplemented if the operator is to run at once."""
        tensors = tensors_in(args)
        if not tensors or tensors[0].device.type != self._device_type or not all(map(is_recordable, tensors)):
            return NotImplemented
        if _torch.transforms_are_active():
            return NotImplemented
        with ORDER, _torch.without_subclass_functions():
            return self._recorded(self._owner.steps_on(tensors[0].device), operator, args, kwargs)

    def _recorded(self, steps: Steps, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return record(steps, operator, args, kwargs)

    def _recording_parts(self, split: SplitTensor, operator: Operator, *call: Any) -> Any:
        self._owner.lead(split.split_layout.session)
        with self._owner.recording_parts(self._device_type):
            return split_dispatch(SplitTensor, operator.op, *call)


class CallEntry(Entry):
    """Within a model's call."""

    def __init__(self, owner: Owner, steps: Steps) -> None:
        super().__init__(owner, steps.device.type)
        self._room = steps.room
        self.peak_bytes = self._unmet_bytes = steps.held_now()  # of what has not been deferred
        self._storages = LiveBytes[Any]()  # that it has met

    def _may_start(self, operator: Operator, args: Sequence[Any]) -> bool:
        return operator.packet in _ENTRIES or not (operator.moves_no_data or holds_order())

    def _defer_or_run(self, operator: Operator, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = super()._defer_or_run(operator, types, args, kwargs)
        with _torch.with_function_modes():
            seeing_cards(self._count)(tensors_in(args), tensors_in([result]))
        return result

    def _deferred(self, operator: Operator, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        args = mapped(list(args), LateSharded, LateSharded.as_sharded) if types else args
        split = next((each for each in args if isinstance(each, SplitTensor) and not is_recordable(each)), None)
        if split is None or operator.packet not in _ENTRIES:
            return super()._deferred(operator, types, args, kwargs)
        return self._recording_parts(split, operator, types, args, kwargs)

    def _recorded(self, steps: Steps, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        is_entry = operator.packet in _ENTRIES
        # A whole tensor would have to be computed as soon as a follower needed it.
        if is_entry and torch.is_grad_enabled() and (Session.current is None or Session.current.devices.count == 1):
            return record(steps, operator, args, kwargs)
        free = steps.room.aim - self._held()
        if _most_bytes(operator, args) > free * _LARGE_IF_GROWN * _LARGE_IF_GROWN:
            nbytes, is_large = _foreseen(steps, operator, args, kwargs, free, is_entry=is_entry)
            if is_large:
                return record(steps, operator, args, kwargs)
            self._note_peak(self._held() + nbytes)
        return NotImplemented

    def _held(self) -> int:
        return self._unmet_bytes + self._storages.nbytes

    def _count(self, arguments: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        self._unmet_bytes -= self._meet(arguments)
        self._meet(results)
        self._note_peak(self._held())

    def _meet(self, tensors: Sequence[Tensor]) -> int:
        """Count these tensors' memory for as long as it lasts. Returns the bytes of that which was not met before."""
        nbytes = 0
        for tensor in tensors:
            storage = _torch.plain_storage(tensor)
            is_new = storage is not None and storage not in self._storages and tensor.device.type == self._device_type
            if storage is not None and is_new and storage.nbytes() >= _LEAST_BYTES:
                self._storages.add(storage, storage.nbytes())
                nbytes += storage.nbytes()
        return nbytes

    def _note_peak(self, nbytes: int) -> None:
        if nbytes > self.peak_bytes:
            self.peak_bytes = nbytes
            self._room.expect(nbytes)
            self._room.make_room(nbytes)


class ScriptEntry(Entry):
    """Outside any model's call, as in a loss or a metric. Only a result that outgrows its arguments is deferred."""

    def __init__(self, owner: Owner, least_bytes: float) -> None:
        """A result of fewer than `least_bytes` is never looked at."""
        super().__init__(owner, None)
        self.least_bytes = least_bytes
        self.paged_on: Steps | None = None  # where pages take all the room that nothing else has needed so far
        self._process = os.getpid()

    @contextmanager
    def active(self) -> Iterator[None]:
        """On this thread, but for loaders, backward passes and optimizers' steps."""
        stepping, thread = ExitStack(), threading.get_ident()

        def before_step(*_: object) -> None:
            if threading.get_ident() == thread:
                stepping.enter_context(modes.suspended(self))

        with (
            modes.lasting_mode(self),
            around_backward(self.unwatched),
            wrapped(DataLoader, __iter__=around(self.unwatched)),
            wrapped(LoaderIterator, __next__=around(self.unwatched)),
            register_optimizer_step_pre_hook(before_step),
            register_optimizer_step_post_hook(lambda *_: stepping.close() if threading.get_ident() == thread else None),
            stepping,  # a step that has raised has had no hook after it
        ):
            yield

    def unwatched(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call what runs many operators, none of which this would defer, without the cost of looking at each."""
        with modes.suspended(self):
            return function(*args, **kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if holds_order():  # it is the engine's own work
            return op(*args, **kwargs or {})
        if self.paged_on is not None and not types:
            self._make_room(self.paged_on, op, args, kwargs or {})
        return super().__torch_dispatch__(op, types, args, kwargs)

    def _make_room(self, steps: Steps, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """For a tensor that is made on the card or moved there, and is no larger than its arguments."""
        if not isinstance(op, _torch.OpOverload) or (operator := operator_of(op)).is_view or operator.written:
            return
        tensors, size = tensors_in(args), Call(operator, args, kwargs).get("size")
        nbytes = sum(each.nbytes for each in tensors if each.layout is torch.strided and not each.is_nested)
        nbytes = math.prod(size) * (kwargs.get("dtype") or torch.get_default_dtype()).itemsize if size else nbytes
        if nbytes < self.least_bytes or os.getpid() != self._process:
            return
        device = kwargs.get("device") if Simulated.current is None else Simulated.current.cards.destination(None)
        with ORDER, _torch.with_function_modes():
            if getattr(device, "type", None) == "cuda" or (device is None and seeing_cards(_is_on_card)(tensors)):
                steps.room.make_room(steps.held_now() + nbytes)

    def _may_start(self, operator: Operator, args: Sequence[Any]) -> bool:
        if operator.moves_no_data or not (tensors := tensors_in(args)):
            return False
        may_be_split = operator.packet in _ENTRIES
        if not all(is_ordinary(each) or (may_be_split and is_split(each)) for each in tensors):
            return False
        if _keeps_shape(operator, tensors):
            return False
        return _most_bytes(operator, args) >= self.least_bytes and os.getpid() == self._process

    def _deferred(self, operator: Operator, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._device_type = "cuda" if torch.cuda.is_available() else "cpu"
        if is_watched():
            return NotImplemented
        if (split := next(filter(is_split, args), None)) is None:
            return super()._deferred(operator, types, args, kwargs)
        steps, devices = self._owner.steps_on(split.device), split.split_layout.session.devices
        on_meta = mapped(list(args), Tensor, lambda each: blank_like(each, torch.device("meta")))
        nbytes = sum(each.nbytes for each in tensors_in([operator.op(*on_meta, **kwargs)])) // devices.count
        with ORDER:
            held = steps.held_now() if nbytes >= self.least_bytes else None  # which finds the budget
            if held is None or nbytes <= (steps.room.aim - held) * _LARGE_IF_GROWN:
                return NotImplemented
        return self._recording_parts(split, operator, types, args, kwargs)

    def _recorded(self, steps: Steps, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        work = work_of(steps, operator, args, kwargs)
        made = 0 if work is None else sum(view.layout.extent for view in work.results)
        if made >= self.least_bytes and made > 2 * _argument_bytes(args):
            held = steps.held_now()  # first, since it finds the budget
            nbytes, is_large = _foreseen(steps, operator, args, kwargs, steps.room.aim - held)
            if is_large:
                return record(steps, operator, args, kwargs)
            steps.room.make_room(held + nbytes)
        return NotImplemented


def is_watched() -> bool:
    """A tracer, a CUDA graph or someone else's dispatch mode must meet each operator once and in its turn."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return torch.jit.is_tracing() or _torch.is_faking() or is_capturing or modes.foreign_mode() is not None


def _keeps_shape(operator: Operator, tensors: Sequence[Tensor]) -> bool:
    """Whether the operator is elementwise and broadcasts nothing but scalars."""
    return is_elementwise(operator) and len({each.shape for each in tensors if each.dim()}) < 2


def _most_bytes(operator: Operator, args: Sequence[Any]) -> float:
    """A bound on an operator's results, which is quick to find and often far too high."""
    tensors = tensors_in(args)
    itemsize = max((each.itemsize for each in tensors), default=1)
    if _keeps_shape(operator, tensors):
        return max(itemsize, 4) * max((each.numel() for each in tensors), default=0)
    sizes = [each for each in leaves(list(args)) if type(each) is int and each > 1]
    return 8.0 * min(math.prod(each.numel() or 1 for each in tensors[:8]) * math.prod(sizes[:8]), 2**62)


def _is_on_card(tensors: Sequence[Tensor]) -> bool:
    return any(each.is_cuda for each in tensors)


def _argument_bytes(args: Sequence[Any]) -> int:
    return sum(min(each.nbytes, modes.storage_of(each).nbytes()) for each in tensors_in(args))


def _foreseen(
    steps: Steps,
    operator: Operator,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    free: int,
    *,
    is_entry: bool = False,
) -> tuple[int, bool]:
    """The bytes that a call would take, and whether those are so many that it had better be deferred."""
    if kwargs.get("device") is not None or (work := work_of(steps, operator, args, kwargs)) is None:
        return 0, False
    nbytes = work.scratch + sum(view.layout.extent for view in work.results)
    share = _LARGE_IF_GROWN if is_entry or nbytes > 2 * _argument_bytes(args) else _LARGE
    return nbytes, nbytes > free * share and (is_entry or work.labelling is not None)
