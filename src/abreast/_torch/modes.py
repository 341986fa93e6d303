"""The private torch APIs by which virtual GPUs see every call and every operator."""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from abreast._base.patching import around, patched, wrapped
from abreast._torch.backward_calls import calling_thread, on_behalf_of
from abreast._torch.keys import kernels_at

_C: Any = torch._C

no_function_modes: Callable[[], Any] = _C.DisableTorchFunction
no_dispatch_modes: Callable[[], Any] = _C._DisableTorchDispatch
parse_to: Callable[..., Any] = _C._nn._parse_to
factories: Callable[[], Any] = _device_constructors
tensor_text: Callable[..., str] = torch._tensor_str._str
pad_packed: Callable[..., Any] = torch._pad_packed_sequence
pack_padded: Callable[..., Any] = torch._pack_padded_sequence
_own_storage = _C.TensorBase.untyped_storage


class OperatorMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled on virtual GPUs, and the guard would cost every operator


@contextmanager
def operator_mode(mode: OperatorMode) -> Iterator[None]:
    """Unlike `with mode`, this touches nothing that threads share."""
    _C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        _C._pop_torch_dispatch_stack(None)


@contextmanager
def suspended(mode: OperatorMode) -> Iterator[None]:
    """Take a mode off this thread's stack, if it is there, and then put it back beneath any that are above it."""
    stack = _get_current_dispatch_mode_stack()
    if mode not in stack:
        yield
        return
    depth = stack.index(mode)
    _restack(lambda modes: modes.remove(mode))
    try:
        yield
    finally:
        _restack(lambda modes: modes.insert(depth, mode))


@contextmanager
def lasting_mode(mode: OperatorMode) -> Iterator[None]:
    """Unlike `operator_mode`, it may end while the script has a mode of its own on, or while it is `suspended`."""
    _C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        _restack(lambda modes: modes.remove(mode) if mode in modes else None)


def _restack(change: Callable[[list[Any]], None]) -> None:
    modes = [_C._pop_torch_dispatch_stack(None) for _ in range(_C._len_torch_dispatch_stack())][::-1]
    change(modes)
    for mode in modes:
        _C._push_on_torch_dispatch_stack(mode)


@contextmanager
def with_subclass_dispatch() -> Iterator[None]:
    """Undo the guard by which torch's constructors keep subclasses and dispatch modes out."""
    excluding, keys = _C._SetExcludeDispatchKeyGuard, _C.DispatchKey
    with excluding(keys.Python, False), excluding(keys.PythonTLSSnapshot, False):
        yield


@contextmanager
def back_in_modes(functions: TorchFunctionMode, operators: OperatorMode) -> Iterator[None]:
    """Turn on whichever of these modes is off, as each is within its own handler."""
    with ExitStack() as stack:
        stack.enter_context(with_subclass_dispatch())
        stack.enter_context(_C._EnableTorchFunction())
        if functions not in _get_current_function_mode_stack():
            _C._push_on_torch_function_stack(functions)
            stack.callback(_C._pop_torch_function_stack)
        if operators not in _get_current_dispatch_mode_stack():
            stack.enter_context(operator_mode(operators))
        yield


@contextmanager
def without_modes() -> Iterator[None]:
    """Take every mode off its stack, so that not even a tracer knows of it."""
    with ExitStack() as stack:
        while _C._len_torch_function_stack():
            stack.callback(_C._push_on_torch_function_stack, _C._pop_torch_function_stack())
        while _C._len_torch_dispatch_stack():
            stack.callback(_C._push_on_torch_dispatch_stack, _C._pop_torch_dispatch_stack(None))
        yield


def present_modes() -> Callable[[], AbstractContextManager[None]]:
    """Return a context in which the modes that are on now are on again, in place of any others."""
    functions, operators = _get_current_function_mode_stack(), _get_current_dispatch_mode_stack()

    @contextmanager
    def again() -> Iterator[None]:
        with without_modes(), ExitStack() as stack:
            for mode in functions:
                _C._push_on_torch_function_stack(mode)
                stack.callback(_C._pop_torch_function_stack)
            for mode in operators:
                stack.enter_context(operator_mode(mode))  # type: ignore[arg-type]
            yield

    return again


def foreign_mode() -> TorchDispatchMode | None:
    """A dispatch mode that is on, and is not one of ours."""
    return next((each for each in _get_current_dispatch_mode_stack() if not isinstance(each, OperatorMode)), None)


def before_faking(check: Callable[[Tensor], None]) -> Any:
    """`check` is given each real tensor for which a tracer wants one with no data."""

    def from_tensor(stock: Any, mode: FakeTensorMode, tensor: Tensor, **options: Any) -> Any:
        check(tensor)
        return stock(mode, tensor, **options)

    return wrapped(FakeTensorMode, from_tensor=around(from_tensor))


def traced_convolution(*args: Any) -> Any:
    """TorchScript's tracer records a convolution only inside its kernel, where a dispatch mode would hide it."""
    cudnn = torch.backends.cudnn
    is_deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    with _C._SetExcludeDispatchKeyGuard(_C._parse_dispatch_key("Tracer"), False):
        allows_tf32 = cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
        return torch.ops.aten._convolution(*args, cudnn.benchmark, is_deterministic, cudnn.enabled, allows_tf32)


# What is switched for every operator takes the code to run, and is no context manager. Python raises an interrupt as
# a function starts and after a call returns, so one could skip an `__exit__`, but not these `finally` blocks.


def in_function_mode(mode: TorchFunctionMode, call: Callable[[], Any]) -> Any:
    """Torch turns a mode off while its handler runs. This turns it on for what the handler calls back."""
    if mode in _get_current_function_mode_stack():
        return call()
    try:
        _C._push_on_torch_function_stack(mode)
        return call()
    finally:
        _C._pop_torch_function_stack()


def in_operator_mode(mode: OperatorMode, call: Callable[[], Any]) -> Any:
    try:
        _C._push_on_torch_dispatch_stack(mode)
        return call()
    finally:
        _C._pop_torch_dispatch_stack(None)


class _TopMode:
    def __torch_function__(self, *call: Any) -> Any:
        mode = _C._get_function_stack_at(_C._len_torch_function_stack() - 1)
        try:
            _C._pop_torch_function_stack()
            return mode.__torch_function__(*call)
        finally:
            _C._push_on_torch_function_stack(mode)


def keeping_function_modes() -> Any:
    """Torch's Python functions turn a mode off with a context manager, so an interrupt could leave it off for good."""
    return patched(torch.overrides, _pop_mode_temporarily=functools.partial(nullcontext, _TopMode()))


def default_device() -> torch.device | None:
    """What `torch.set_default_device` or `with torch.device(...)` has chosen. Their mode lies beneath all others."""
    if _C._len_torch_function_stack():
        for mode in reversed(_get_current_function_mode_stack()):
            if isinstance(mode, DeviceContext):
                return mode.device
    return None


def around_function_backward(around: Callable[[Sequence[Any], Callable[[], Any]], Any]) -> Any:
    """Run the `backward` of each `torch.autograd.Function` by `around(gradients, call)`."""
    stock = torch.autograd.function.BackwardCFunction.apply

    def apply(node: Any, *gradients: Any) -> Any:
        return around(gradients, functools.partial(stock, node, *gradients))

    return patched(torch.autograd.function.BackwardCFunction, apply=apply)


def around_saving(wrap: Callable[[Any], Any]) -> Any:
    """Pass saved-tensor hooks, such as those of checkpointing, through `wrap`."""
    stock = _C._autograd._push_saved_tensors_default_hooks
    return patched(_C._autograd, _push_saved_tensors_default_hooks=lambda *hooks: stock(*map(wrap, hooks)))


def storage_of(tensor: Tensor) -> Any:
    """The one object that all views of a tensor share, and that lives as long as their memory. None if it has none."""
    with no_function_modes():
        try:
            return _own_storage(tensor)
        except (RuntimeError, NotImplementedError):
            if _C._functorch.is_functorch_wrapped_tensor(tensor):
                return storage_of(_C._functorch.get_unwrapped(tensor))
            if tensor.is_mkldnn:
                return None
            with no_dispatch_modes(), _C._AutoDispatchBelowADInplaceOrView():
                return _own_storage(tensor._values() if tensor.is_sparse else tensor.values())


def generator_id(generator: torch.Generator) -> int:
    """The dispatcher hands on a generator in a new Python object."""
    return int(generator._cdata)  # type: ignore[attr-defined]


def python_function(node: Any) -> type | None:
    """The `torch.autograd.Function` whose backward a node runs, if it is one."""
    return getattr(node, "_forward_cls", None)


def has_kernel(op: OpOverload, key: str) -> bool:
    return bool(_C._dispatch_has_kernel(op.name()) and _C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def finish_importing() -> None:
    """Optimizers import the compiler on first use, and it would keep for ever the patched functions that it saw."""
    import torch._dynamo  # noqa: F401


def opening_archives(redirect: Callable[[Any], Any]) -> Any:
    """Replace what `torch.save` opens its file with by `redirect(stock)`."""
    return patched(_C, PyTorchFileWriter=redirect(_C.PyTorchFileWriter))


def around_wrappers(make: Callable[..., Tensor]) -> Any:
    """Send `Tensor._make_wrapper_subclass`, which no mode sees, to `make(stock, *args)`."""
    from abreast import _torch

    replacement = functools.partial(make, _torch.make_wrapper)
    stack = ExitStack()
    stack.enter_context(patched(Tensor, _make_wrapper_subclass=replacement))
    stack.enter_context(patched(_torch, make_wrapper=replacement))
    return stack


# CUDA's autocast is a dispatch key that only CUDA tensors carry, and whose kernels cast only those. We borrow the
# key of a device that torch has no kernels for, give it to every call, and switch it together with CUDA's.

_AUTOCAST_DEVICE, _AUTOCAST_NAME = "ipu", "AutocastIPU"
_AUTOCAST_KEY = _C._parse_dispatch_key(_AUTOCAST_NAME)


class _Autocast(threading.local):
    is_on = False  # torch's own switch reads as off inside a dispatch mode


_autocast = _Autocast()


@contextmanager
def autocast_kernels(kernels: Mapping[OpOverload, Callable[..., Any]]) -> Iterator[None]:
    stock = torch.set_autocast_enabled

    def switch(*args: Any) -> None:
        stock(*args)
        _autocast.is_on = torch.is_autocast_enabled("cuda")
        stock(_AUTOCAST_DEVICE, _autocast.is_on)

    with kernels_at(_AUTOCAST_NAME, kernels), patched(torch, set_autocast_enabled=switch):
        yield


def autocast_key() -> Any:
    """A context in which this thread's calls can reach `autocast_kernels`."""
    return _C._IncludeDispatchKeyGuard(_AUTOCAST_KEY)


def no_autocast() -> Any:
    return _C._SetExcludeDispatchKeyGuard(_AUTOCAST_KEY, True)


def beneath_autocast(call: Callable[[], Any]) -> Any:
    """Unlike `no_autocast`, this lasts through `resumed_autocast`."""
    before, _autocast.is_on = _autocast.is_on, False
    try:
        with no_autocast():
            return call()
    finally:
        _autocast.is_on = before


def resumed_autocast() -> Any:
    """For a dispatch mode that spells an operator in terms of others, which autocast has yet to see."""
    return _C._SetExcludeDispatchKeyGuard(_AUTOCAST_KEY, not _autocast.is_on)


def thread_state() -> Callable[[Callable[[], Any]], Any]:
    """Makes a call on another thread in this one's state, which autograd's engine hands to a card's thread."""
    included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    functions = _get_current_function_mode_stack()
    operators = [_C._get_dispatch_stack_at(at) for at in range(_C._len_torch_dispatch_stack())]
    autocast, is_autocasting = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")}, _autocast.is_on
    saving, has_subclass_functions = (
        _C._autograd._top_saved_tensors_default_hooks(True),
        _C._is_torch_function_enabled(),
    )
    is_inferring, caller = torch.is_inference_mode_enabled(), calling_thread()

    def run(call: Callable[[], Any]) -> Any:
        with ExitStack() as stack:
            stack.enter_context(_C._InferenceMode(is_inferring))
            for kind, dtype in autocast.items():
                torch.set_autocast_dtype(kind, dtype)
            _autocast.is_on = is_autocasting
            if saving is not None:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*saving))
            if not has_subclass_functions:
                stack.enter_context(_C.DisableTorchFunctionSubclass())
            for mode in operators:
                stack.enter_context(operator_mode(mode))
            for mode in functions:
                _C._push_on_torch_function_stack(mode)
                stack.callback(_C._pop_torch_function_stack)
            stack.enter_context(_C._ForceDispatchKeyGuard(included, excluded))
            return on_behalf_of(caller, call)

    return run
