"""The calls whose answer or rules depend on a tensor's place, though no operator would show it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._simulator.machine import CPU
from abreast._simulator.mixing import place_name, type_name
from abreast._simulator.torch_calls import Calls, Handler
from abreast._torch import modes

QUESTIONS: dict[Any, Handler] = {}  # these compute nothing
SPECIAL: dict[Any, Handler] = {}
_T: Any = Tensor


def _handles(table: dict[Any, Handler], *funcs: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        table.update(dict.fromkeys(funcs, handler))
        return handler

    return register


def _on_card(answer: Callable[[Calls, int], Any]) -> Handler:
    def handle(calls: Calls, func: Any, tensor: Tensor) -> Any:
        place = calls.machine.place_of(tensor)
        return func(tensor) if place == CPU else answer(calls, place)

    return handle


QUESTIONS[_T.device.__get__] = _on_card(lambda calls, card: calls.machine.devices[card])
QUESTIONS[_T.is_cuda.__get__] = _on_card(lambda calls, card: True)
QUESTIONS[_T.is_cpu.__get__] = _on_card(lambda calls, card: False)
QUESTIONS[_T.get_device] = QUESTIONS[torch.get_device] = _on_card(lambda calls, card: card)
QUESTIONS[_T.is_shared] = _on_card(lambda calls, card: True)
QUESTIONS[_T.is_pinned] = lambda calls, func, tensor, *_, **__: calls.is_pinned(tensor)


def _spelled_out(device: Any) -> Any:
    """A bare index means the accelerator that torch was built for, and a CPU build has none."""
    return f"cuda:{device}" if type(device) is int and device >= 0 else device


@_handles(QUESTIONS, torch.device)
def _device(calls: Calls, func: Any, *args: Any, **kwargs: Any) -> Any:
    return func(*map(_spelled_out, args[:1]), *args[1:], **kwargs)


@_handles(QUESTIONS, modes.parse_to)
def _parse_to(calls: Calls, func: Any, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = _spelled_out(kwargs["device"])
    device, *others = func(*map(_spelled_out, args[:1]), *args[1:], **kwargs)
    like = args[0] if args else kwargs.get("tensor")
    if isinstance(like, Tensor) and (place := calls.machine.place_of(like)) != CPU:
        device = calls.machine.devices[place]
    return device, *others


@_handles(QUESTIONS, _T.__repr__)
def _repr(calls: Calls, func: Any, tensor: Tensor, **kwargs: Any) -> Any:
    if calls.machine.place_of(tensor) == CPU:
        return func(tensor, **kwargs)
    return modes.in_function_mode(calls, lambda: modes.tensor_text(tensor, **kwargs))


@_handles(SPECIAL, _T.__format__)
def _format(calls: Calls, func: Any, tensor: Tensor, spec: str) -> Any:
    if tensor.dim() == 0 or calls.machine.place_of(tensor) == CPU:
        return func(tensor, spec)
    return modes.in_function_mode(calls, lambda: object.__format__(tensor, spec))


@_handles(SPECIAL, _T.to)
def _to(calls: Calls, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    wants_copy = kwargs.pop("copy", False)
    if len(flags := [each for each in args if isinstance(each, bool)]) == 2:  # non_blocking, copy
        args, wants_copy = args[:-1], flags[1]
    if "other" in kwargs:
        kwargs["tensor"] = kwargs.pop("other")
    device, dtype, non_blocking, memory_format = _parse_to(calls, modes.parse_to, *args, **kwargs)
    options = {"dtype": dtype, "memory_format": memory_format, "copy": wants_copy or None}
    options["non_blocking"] = non_blocking or None
    options = {name: value for name, value in options.items() if value is not None}
    target = None if device is None else calls.machine.place_named(device)
    if target is None or tensor.is_meta:
        return calls.run(func, [tensor], {**options, "device": device if target is None else "cpu"})
    return calls.move(tensor, target, **options)


@_handles(SPECIAL, _T.cuda)
def _cuda(
    calls: Calls, func: Any, tensor: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any
) -> Any:
    if device is not None and calls.machine.place_named(device) in (CPU, None):
        raise RuntimeError("Invalid device, must be cuda device")
    return _to(calls, _T.to, tensor, "cuda" if device is None else device, non_blocking=non_blocking, **kwargs)


@_handles(SPECIAL, _T.cpu)
def _cpu(calls: Calls, func: Any, tensor: Tensor, **kwargs: Any) -> Any:
    return _to(calls, _T.to, tensor, "cpu", **kwargs)


@_handles(SPECIAL, _T.type_as)
def _type_as(calls: Calls, func: Any, tensor: Tensor, other: Tensor) -> Any:
    return _to(calls, _T.to, tensor, other)


@_handles(SPECIAL, _T.type)
def _type(calls: Calls, func: Any, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    place = calls.machine.place_of(tensor)
    if dtype is None:
        return type_name(tensor, place)
    if isinstance(dtype, torch.dtype):
        return calls.run(func, [tensor, dtype], {})
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    if name == "torch.Tensor" and calls.machine.is_card_default:
        name = type_name(torch.empty(0, device="cpu"), calls.machine.thread.card)
    converted = calls.run(func, [tensor, name.replace(".cuda.", ".")], {})
    return calls.move(converted, CPU if ".cuda." not in name else calls.machine.thread.card if place == CPU else place)


@_handles(SPECIAL, _T.new)
def _new(calls: Calls, func: Any, tensor: Tensor, *args: Any, device: Any = None) -> Any:
    place = calls.machine.place_of(tensor) if device is None else calls.machine.place_named(device)
    made = calls.run(func, [tensor, *args], {}, place)
    return made if place is None else calls.move(made, place)


@_handles(SPECIAL, _T.pin_memory)
def _pin_memory(calls: Calls, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if (place := calls.machine.place_of(tensor)) != CPU:
        error = RuntimeError(f"cannot pin '{type_name(tensor, place)}' only dense CPU tensors can be pinned")
        calls.machine.refuse(error, [tensor])
    pinned = tensor if calls.is_pinned(tensor) else tensor.clone()
    calls.mark_pinned(pinned)
    return pinned


@_handles(SPECIAL, _T.numpy, _T.__array__)
def _numpy(calls: Calls, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if (place := calls.machine.place_of(tensor)) != CPU:
        if not kwargs.get("force"):
            message = (
                f"can't convert {place_name(place)} device type tensor to numpy. "
                "Use Tensor.cpu() to copy the tensor to host memory first."
            )
            calls.machine.refuse(TypeError(message), [tensor])
        tensor = calls.move(tensor, CPU)
    return func(tensor, *args, **kwargs)


@_handles(SPECIAL, _T.tolist)
def _tolist(calls: Calls, func: Any, tensor: Tensor) -> Any:
    if (place := calls.machine.place_of(tensor)) != CPU:
        calls.machine.refuse_while_capturing("Tensor.tolist")
        order = calls.machine.order
        order.host_wait(order.mark(order.stream_on(place)), "Tensor.tolist")
    return calls.run(func, [tensor], {})


@_handles(SPECIAL, _T.copy_)
def _copy(calls: Calls, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], Tensor) and args[0].requires_grad and torch.is_grad_enabled():
        args = (calls.move(args[0], calls.machine.place_of(tensor)), *args[1:])  # so that its gradient moves back
    return calls.run(func, [tensor, *args], kwargs)


def _settled(calls: Calls, gradient: Tensor | None, owner: Any) -> Tensor | None:
    """Autograd puts a gradient where its tensor is, by a move that C++ takes for a no-op."""
    if gradient is None or not isinstance(owner, Tensor):
        return gradient
    machine, storage = calls.machine, modes.storage_of(gradient)
    if machine.is_loose(storage):
        machine.put(storage, machine.place_of(owner))
    return calls.move(gradient, machine.place_of(owner))


@_handles(QUESTIONS, _T.grad.__get__)
def _get_grad(calls: Calls, func: Any, tensor: Tensor) -> Any:
    gradient = func(tensor)
    if (settled := _settled(calls, gradient, tensor)) is not gradient:
        tensor.grad = settled
    return settled


@_handles(SPECIAL, _T.grad.__set__)
def _set_grad(calls: Calls, func: Any, tensor: Tensor, gradient: Any) -> Any:
    machine = calls.machine
    if isinstance(gradient, Tensor) and (theirs := machine.place_of(gradient)) != (own := machine.place_of(tensor)):
        message = "attempting to assign a gradient located on device with index "
        message += f"'{theirs}' to a tensor located on device with index '{own}'. "
        if CPU in (theirs, own):
            message = f"attempting to assign a gradient with device type '{machine.devices[theirs].type}' "
            message += f"to a tensor with device type '{machine.devices[own].type}'. "
        message += "Please ensure that the gradient and the tensor are on the same device"
        machine.refuse(RuntimeError(message), [tensor, gradient])
    return func(tensor, gradient)


def _check_seeds(calls: Calls, outputs: Any, seeds: Any) -> None:
    """The gradients that a backward pass starts from."""
    outputs, seeds = (each if isinstance(each, list | tuple) else [each] for each in (outputs, seeds))
    for index, (output, seed) in enumerate(zip(outputs, seeds, strict=False)):
        if isinstance(output, Tensor) and isinstance(seed, Tensor) and seed.dim():
            wanted, given = map(calls.machine.place_of, (output, seed))
            if wanted != given:
                places = f"expected device {place_name(wanted)} but got {place_name(given)}"
                calls.machine.refuse(RuntimeError(f"invalid gradient at index {index} - {places}"), [output, seed])


@_handles(SPECIAL, _T.backward, torch.autograd.backward)
def _backward(calls: Calls, func: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    _check_seeds(calls, outputs, args[0] if args else kwargs.get("gradient", kwargs.get("grad_tensors")))
    return calls.run(func, [outputs, *args], kwargs)


@_handles(SPECIAL, torch.autograd.grad)
def _grad(calls: Calls, func: Any, outputs: Any, inputs: Any, **kwargs: Any) -> Any:
    _check_seeds(calls, outputs, kwargs.get("grad_outputs"))
    gradients = calls.run(func, [outputs, inputs], kwargs)
    if not isinstance(gradients, tuple):
        return gradients
    return tuple(_settled(calls, *pair) for pair in zip(gradients, inputs, strict=True))


def _on_cpu(calls: Calls, lengths: Tensor) -> Tensor:
    calls.machine.put(modes.storage_of(lengths), CPU)
    return lengths


@_handles(SPECIAL, modes.pack_padded)
def _pack(calls: Calls, func: Any, padded: Tensor, lengths: Tensor, *args: Any) -> Any:
    if (place := calls.machine.place_of(lengths)) != CPU:
        given = f"{lengths.dim()}D {place_name(place)} {type_name(lengths, CPU)[len('torch.') : -len('Tensor')]}"
        error = RuntimeError(f"'lengths' argument should be a 1D CPU int64 tensor, but got {given} tensor")
        calls.machine.refuse(error, [lengths])
    data, batch_sizes = calls.run(func, [padded, lengths, *args], {})
    return data, _on_cpu(calls, batch_sizes)


@_handles(SPECIAL, modes.pad_packed)
def _pad(calls: Calls, func: Any, *args: Any) -> Any:
    padded, lengths = calls.run(func, args, {})
    return padded, _on_cpu(calls, lengths)


@_handles(SPECIAL, torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
def _recurrent(calls: Calls, func: Any, x: Tensor, *args: Any) -> Any:
    is_packed = isinstance(args[2], list | tuple)
    place = calls.machine.place_of(x)
    for role, tensors in zip(("hidden", "parameter"), args[is_packed:], strict=False):
        for tensor in _torch.tree_leaves(tensors):
            if (other := calls.machine.place_of(tensor)) != place:
                message = (
                    f"Input and {role} tensors are not at the same device, found input tensor at "
                    f"{place_name(place)} and {role} tensor at {place_name(other)}"
                )
                calls.machine.refuse(RuntimeError(message), [x, tensor])
    return calls.run(func, [x, *args], {})
