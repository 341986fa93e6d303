"""Above autograd: every call from Python into torch, with its `device=` taken out and remembered.

Torch turns this mode off inside a call, so its own Python functions see CPU tensors, as its C++ does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from abreast._base.trees import tensors_in
from abreast._simulator.machine import CPU, Machine, RunningCall
from abreast._torch import modes

Handler = Callable[..., Any]

_T: Any = Tensor
_CPU = torch.device("cpu")
# These neither make a tensor nor depend on its place, and are most of a model's calls.
_PLAIN = frozenset(
    [getattr(_T, name).__get__ for name in ("shape", "dtype", "ndim", "requires_grad", "grad_fn", "is_leaf", "layout")]
    + [getattr(_T, name) for name in ("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point")]
    + [_T.is_sparse.__get__, _T.is_complex, torch.is_complex, torch.is_floating_point, _T.__len__, _T.__hash__]
)
_COPY_DATA = frozenset({torch.tensor, torch.as_tensor, torch.asarray, _T.new_tensor, torch.sparse_coo_tensor})


def _follows_default_type(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a call that names no device makes its tensor where `torch.set_default_tensor_type` says."""
    is_factory = func is torch.normal or (func in modes.factories() and func is not torch.asarray)
    return is_factory and not any(isinstance(each, Tensor) for each in (*args, *kwargs.values()))


class Calls(TorchFunctionMode):
    def __init__(self, machine: Machine, questions: dict[Any, Handler], special: dict[Any, Handler]) -> None:
        self.machine = machine
        self._questions = questions
        self._special = special
        self._factories = frozenset(modes.factories())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _PLAIN or not self.machine.is_on:
            return func(*args, **kwargs)
        if (question := self._questions.get(func)) is not None:
            return question(self, func, *args, **kwargs)
        if self.machine.order.due:
            self.machine.order.catch_up()
        if (observer := self.machine.observer) is not None:
            return observer.call(func, args, kwargs, self.perform)
        return self.perform(func, args, kwargs)

    def perform(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (special := self._special.get(func)) is not None:
            return special(self, func, *args, **kwargs)
        if func in self._factories or func in _COPY_DATA or "device" in kwargs or "pin_memory" in kwargs:
            return self._make(func, args, dict(kwargs))
        if self.machine.is_card_default and _follows_default_type(func, args, kwargs):
            return self._make(func, args, dict(kwargs))
        return self.run(func, args, kwargs)

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], target: int | None = None) -> Any:
        machine, thread = self.machine, self.machine.thread
        outer, call = thread.call, RunningCall(target)
        thread.call = call
        try:
            return func(*args, **kwargs)
        finally:
            thread.call = outer
            if call.loose:
                places = map(machine.place_of, tensors_in((*args, *kwargs.values())))
                home = next((place for place in places if place != CPU), CPU) if target is None else target
                for storage in filter(machine.is_loose, call.loose):
                    machine.put(storage, home)

    def in_callback(self, call: Callable[[], Any]) -> Any:
        """For Python code that torch calls back. It sees the cards, and its calls are not part of the outer one."""
        thread = self.machine.thread
        outer, thread.call = thread.call, None
        try:
            return modes.in_function_mode(self, call)
        finally:
            thread.call = outer

    def _make(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        machine = self.machine
        is_pinned = kwargs.pop("pin_memory", None)
        source = args[0] if args and isinstance(args[0], Tensor) else None
        device = kwargs.get("device")
        if device is None and func in self._factories:
            device = modes.default_device()
        if device is None and machine.is_card_default and _follows_default_type(func, args, kwargs):
            device = "cuda"
        if device is not None:
            target = machine.place_named(device)
        elif (out := kwargs.get("out")) is not None:
            target = machine.place_of(out)
        elif func in self._factories and func not in _COPY_DATA:
            target = CPU
        elif func is torch.sparse_coo_tensor or (source is not None and source.is_meta):
            target = None
        else:
            target = CPU if source is None else machine.place_of(source)
        if target is None:
            return self.run(func, args, kwargs)
        if is_pinned and target != CPU and func not in _COPY_DATA:
            machine.refuse(RuntimeError("Only dense CPU tensors can be pinned"), [])
        if device is not None:
            kwargs["device"] = _CPU
        if func in _COPY_DATA:
            result = self._from_data(func, args, kwargs, target)
        else:
            result = self.run(func, args, kwargs, target)
        if is_pinned:
            self.mark_pinned(result)
        return result

    def _from_data(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], target: int) -> Tensor:
        """These read Python data with no operator, and may share an array's memory."""
        requires_grad = kwargs.pop("requires_grad", None)
        result = self.move(self.run(func, args, kwargs, CPU if not tensors_in(args[:1]) else None), target)
        return result if requires_grad is None else result.requires_grad_(requires_grad)

    def move(self, tensor: Tensor, target: int, **options: Any) -> Tensor:
        """`tensor.to(target, **options)`. Its gradient goes back to where it came from."""
        source = self.machine.place_of(tensor)
        if source == target:
            return self.run(_T.to, [tensor], options, target) if options else tensor  # type: ignore[no-any-return]
        moved: Tensor = self.run(_T.to, [tensor], {**options, "device": "cpu", "copy": True}, target)
        if moved.grad_fn is not None:
            moved.grad_fn.register_hook(lambda gradients, _: self._move_back(gradients, source))
        return moved

    def _move_back(self, gradients: Sequence[Tensor | None], source: int) -> tuple[Tensor | None, ...]:
        if not self.machine.is_on:
            return tuple(gradients)
        return tuple(None if each is None else each.to(self.machine.devices[source]) for each in gradients)

    def mark_pinned(self, tensor: Tensor) -> None:
        setattr(modes.storage_of(tensor), f"{self.machine.key}_pinned", True)

    def is_pinned(self, tensor: Tensor) -> bool:
        return hasattr(modes.storage_of(tensor), f"{self.machine.key}_pinned")
