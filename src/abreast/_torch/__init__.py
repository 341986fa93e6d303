"""Every private torch API that abreast touches, so that a new torch release breaks one package and its tests.

Operator names (`aten._softmax`) are not listed here: they belong to the rules.
"""

import functools
import operator
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

_C: Any = torch._C

# Tensors

_PLAIN_CLASSES = (Tensor, torch.nn.Parameter)
make_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass
MAKES_SUBCLASS = "_make_subclass"  # the static method by which most subclasses' constructors wrap a tensor
no_torch_function: Any = _C._disabled_torch_function_impl
without_subclass_functions: Callable[[], Any] = _C.DisableTorchFunctionSubclass
without_python_dispatch: Callable[[], Any] = _C._DisableTorchDispatch  # for a kernel that reads no values
data_property: Any = _C.TensorBase.data
share_storage: Callable[[Tensor, Tensor], None] = torch._functionalize_unsafe_set  # the first takes the second's
forbid_data_pointer: Callable[[Tensor], None] = _C._set_throw_on_mutable_data_ptr
copy_each: Callable[..., Any] = torch._foreach_copy_
joined_flat: Callable[[list[Tensor]], Tensor] = _C._nn.flatten_dense_tensors  # `cat`, of each one's `view(-1)`
is_zeros_without_memory: Callable[[Tensor], bool] = Tensor._is_zerotensor
address_of: Callable[[Tensor], int] = _C._data_address  # of its storage. Unlike `data_ptr`, it is no request to write.


_AUTOGRADS_VMAP = _C._parse_dispatch_key("VmapMode")  # by which it vectorises a Jacobian


is_under_torch_func: Callable[[], bool] = _C._are_functorch_transforms_active  # false again beneath its last wrapper


def outside_torch_func() -> Any:
    return temporarily_clear_interpreter_stack() if is_under_torch_func() else nullcontext()


def transforms_are_active() -> bool:
    return bool(is_under_torch_func() or _C._dispatch_tls_is_dispatch_key_included(_AUTOGRADS_VMAP))


def is_faking() -> bool:
    """Whether a compiler is tracing with tensors that have no data."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def with_function_modes() -> Any:
    """Undo `DisableTorchFunction`, and leave subclasses' functions off if only they are."""
    return _C._EnableTorchFunction() if _C._is_torch_function_all_disabled() else nullcontext()


def set_lazy_bits(tensor: Tensor, conjugate: bool, negative: bool) -> None:
    _C._set_conj(tensor, conjugate)
    _C._set_neg(tensor, negative)


def has_own_dispatch(tensor: Tensor) -> bool:
    return type(tensor) not in _PLAIN_CLASSES and bool(_C._dispatch_keys(tensor).has(_C.DispatchKey.Python))


def has_cpu_kernels(tensor: Tensor) -> bool:
    """Unlike `is_cpu`, also true on a virtual card."""
    return bool(_C._dispatch_keys(tensor).has(_C.DispatchKey.CPU))


def empty_in_onednn(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, layout=torch._mkldnn)  # type: ignore[attr-defined]


def with_suffix(printed: str, suffix: str) -> str:
    """Add an item to a printed tensor, and break the line where torch would."""
    return str(torch._tensor_str._add_suffixes(printed[:-1], [suffix], printed.index("(") + 1, False))


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def has_gradient_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def have_hooks(tensors: Iterable[Tensor]) -> bool:
    """Whether the script has put a hook on any, that is given its gradient. Our own hooks have negative keys."""
    return any(max(hooks) >= 0 for hooks in filter(None, map(operator.attrgetter("_backward_hooks"), tensors)))


def plain_storage(tensor: Tensor) -> torch.UntypedStorage | None:
    """The memory of a strided tensor that has some of its own."""
    if type(tensor) in _PLAIN_CLASSES and not _C._len_torch_function_stack():  # the same, in a third of the time
        return tensor.untyped_storage() if _C._has_storage(tensor) and tensor.layout is torch.strided else None
    with _C.DisableTorchFunction():
        has_memory = _C._has_storage(tensor) and tensor.layout is torch.strided and not has_own_dispatch(tensor)
        return _C.TensorBase.untyped_storage(tensor) if has_memory else None


def outside_dispatch_modes() -> Any:
    """The guard turns off subclasses too, so a finalizer that read a split tensor within it would crash."""
    return _C._DisableTorchDispatch() if _C._len_torch_dispatch_stack() else nullcontext()


# Noticing writes. A lazy clone makes a storage copy-on-write. Once the clone is gone the storage owns its memory alone,
# so the next request for a pointer to write through copies nothing, and only makes the storage ordinary again.

is_unwritten: Callable[[Tensor], bool] = _C._is_cow_tensor  # since `watch_writes`


def watch_writes(wholes: Iterable[Tensor]) -> None:
    """It leaves no mark on memory that torch's allocator did not hand out, which others may write to unnoticed."""
    with _C.DisableTorchFunction(), outside_dispatch_modes(), beneath_autograd(), not_intercepting():
        for tensor in wholes:
            try:
                if has_own_dispatch(tensor):
                    with _C._DisableTorchDispatch():
                        torch._lazy_clone(tensor)
                else:
                    torch._lazy_clone(tensor)
            except RuntimeError:
                continue


def stop_watching(storage: torch.UntypedStorage) -> None:
    _C.StorageBase.data_ptr(storage)


lazy_clone_operator: Any = torch.ops.aten._lazy_clone.default
SHARES_WITH_PROCESSES = "_share_cuda_"  # the method of a storage by which another process can map a card's memory


# Modules

load_own_state: Callable[..., None] = torch.nn.Module._load_from_state_dict


def is_initialised(module: torch.nn.Module) -> bool:
    return "_modules" in vars(module)


def is_registered(module: torch.nn.Module, name: str) -> bool:
    """Whether this is one of the module's own parameters, buffers or children."""
    return name in module._parameters or name in module._buffers or name in module._modules


def card_index(device: Any) -> int:
    """The card that an item of `device_ids` names."""
    return int(torch._utils._get_device_index(device, optional=True))


def on_card(card: int, call: Callable[..., Any], /, *args: Any) -> Any:
    """`call(*args)` under `torch.cuda.device(card)`. An interrupt cannot leave that card the current one."""
    before = torch.cuda.current_device()
    try:
        torch.cuda._exchange_device(card)
        result = call(*args)
        torch.cuda._maybe_exchange_device(before)
    except BaseException:  # a `finally` could itself be interrupted, where the cards are virtual
        torch.cuda._maybe_exchange_device(before)
        raise
    return result


# The functions that make a program of a model and an example. The third is the TorchScript ONNX export's.
TRACERS = [(torch.jit, "trace"), (torch.jit, "trace_module"), (torch.jit, "_get_trace_graph"), (torch.export, "export")]


@contextmanager
def without_script_fusers() -> Iterator[None]:
    """Keep TorchScript from making kernels of its own. Its other optimisations stay, since freezing needs them."""
    switches = [
        (_C._jit_texpr_fuser_enabled, _C._jit_set_texpr_fuser_enabled),
        (_C._jit_can_fuse_on_cpu, _C._jit_override_can_fuse_on_cpu),
        (_C._jit_can_fuse_on_gpu, _C._jit_override_can_fuse_on_gpu),
    ]
    with ExitStack() as stack:
        for read, write in switches:
            stack.callback(write, read())
            write(False)
        yield


# Operators


def schema(op: OpOverload) -> Any:
    return op._schema


def kernel(op: OpOverload) -> Callable[..., Any]:
    """Calls `op`, without the Python frame of `OpOverload.__call__`."""
    return op._op


def is_dispatched(op: OpOverload) -> bool:
    """Some overloads belong to TorchScript alone."""
    return bool(_C._dispatch_has_kernel(op.name()))


def overload_of(op: Any) -> OpOverload | None:
    if isinstance(op, torch.library.CustomOpDef):
        return op._opoverload
    if isinstance(op, OpOverloadPacket) and len(op.overloads()) == 1:
        op = getattr(op, op.overloads()[0])
    return op if isinstance(op, OpOverload) else None


def opaque_operators() -> set[str]:
    """The names of operators that never reach a tensor subclass's dispatch, other than torch's own."""
    names = _C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd")
    return {name for name in names if not name.startswith("aten::")}


def compiled_operator(name: str) -> OpOverload | None:
    """The operator of this name, unless its kernel is written in Python."""
    if re.search(r"^CompositeImplicitAutograd.*registered at .*(\.py|/dev/null):", _C._dispatch_dump(name), re.M):
        return None
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return overload_of(getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default"))


def composite_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """What spells `op` in terms of other operators, if no device has a kernel of its own for it."""
    name, keys = op.name(), _C.DispatchKey
    if not is_dispatched(op) or not op.has_kernel_for_dispatch_key(keys.CompositeImplicitAutograd):
        return None
    if op.has_kernel_for_dispatch_key(keys.CPU) or op.has_kernel_for_dispatch_key(keys.CUDA):
        return None
    spelled = functools.partial(op._op_dk, keys.CompositeImplicitAutograd)
    return functools.partial(_checked_one_hot, spelled) if name == "aten::one_hot" else spelled


def _checked_one_hot(one_hot: Callable[..., Tensor], classes: Tensor, num_classes: int = -1) -> Tensor:
    """Given a tensor subclass, torch makes a row of zeros for a class that is out of range, and raises nothing."""
    with without_subclass_functions():
        result = one_hot(classes, num_classes)
        if has_own_dispatch(classes) and not is_faking():
            result.scatter_(-1, classes.unsqueeze(-1), 1)  # checks its indices, and makes no card wait for that
    return result


@contextmanager
def checking_one_hot() -> Iterator[None]:
    """Outside inference mode, autograd would spell it out before any of our tensors saw it."""
    op = torch.ops.aten.one_hot.default
    checked = composite_kernel(op)
    assert checked is not None
    with intercepting_also(op, checked, key="AutogradCPU"), intercepting_also(op, checked, key="AutogradCUDA"):
        yield


# Autograd

beneath_autograd: Callable[[], Any] = _C._AutoDispatchBelowADInplaceOrView
inference_mode: Callable[[bool], Any] = _C._InferenceMode  # unlike the public one, no interrupt can leave it on
AccumulateGrad: Any = _C._functions.AccumulateGrad
running_node: Callable[[], Any] = _C._current_autograd_node
backward_id: Callable[[], int] = _C._current_graph_task_id  # -1 outside backward


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def latest_node_number() -> int:
    """Beneath autograd, that of the running operator's node. `forward_clock` gives the same while that node runs."""
    return int(_C._autograd._get_sequence_nr()) - 1


def has_saved_tensor_hooks() -> bool:
    """As a checkpoint has while it recomputes."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def forward_clock() -> int:
    """How many autograd nodes had been made when the running code first ran: now, or before, if it is recomputed."""
    node = running_node()
    return int(_C._autograd._get_sequence_nr() if node is None else node._sequence_nr())


# Intercepting chosen operators. A dispatch mode would cost every operator a trip to Python. This dispatch key
# lies above autocast and autograd and has no use in torch, so every other operator falls through it in C++.

ENTRY_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = _C._parse_dispatch_key(ENTRY_KEY_NAME)
_KEY_SET = _C.DispatchKeySet(_KEY)
# Its neighbour serves the operators that followers repeat, which a handler at the first key may itself call.
REPEAT_KEY_NAME = "TESTING_ONLY_GenericWrapper"
_REPEAT_KEY = _C._parse_dispatch_key(REPEAT_KEY_NAME)
_REPEAT_KEY_SET = _C.DispatchKeySet(_REPEAT_KEY)


@functools.cache
def _fall_through() -> torch.library.Library:
    """It is never removed: a thread that was left with the key, and without this, could run no operator."""
    library = torch.library.Library("_", "IMPL")
    for name in (ENTRY_KEY_NAME, REPEAT_KEY_NAME):
        library.fallback(torch.library.fallthrough_kernel, name)
    return library


@contextmanager
def intercepting(handlers: Mapping[OpOverload, Callable[..., Any]]) -> Iterator[None]:
    """Send calls of these operators to their handlers, on this thread and in the backward passes that it starts."""
    with ExitStack() as stack:
        for op, handler in handlers.items():
            stack.enter_context(intercepting_also(op, handler))
        for key in (_KEY, _REPEAT_KEY):
            was_included = _C._dispatch_tls_is_dispatch_key_included(key)
            stack.callback(_C._dispatch_tls_set_dispatch_key_included, key, was_included)
        intercept_on_this_thread()
        yield


def intercept_on_this_thread() -> None:
    """Within `intercepting`: the same for another thread, or after `inference_mode` has put its keys back."""
    _fall_through()
    for key in (_KEY, _REPEAT_KEY):
        _C._dispatch_tls_set_dispatch_key_included(key, True)


@contextmanager
def intercepting_also(op: OpOverload, handler: Callable[..., Any], *, key: str = ENTRY_KEY_NAME) -> Iterator[None]:
    """Within `intercepting`: the same for an operator of any namespace."""
    library = torch.library.Library(op.namespace, "IMPL")
    try:
        with warnings.catch_warnings(action="ignore"):  # an inner handler hides an outer one for a while
            library.impl(op, handler, key, allow_override=True)
        yield
    finally:
        library._destroy()


def passing_on(op: Callable[..., Any]) -> Callable[..., Any]:
    """The handler that changes nothing."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with not_intercepting():
            return op(*args, **kwargs)

    return call


def is_intercepting() -> bool:
    return _C._dispatch_tls_is_dispatch_key_included(_KEY) and not _C._dispatch_tls_is_dispatch_key_excluded(_KEY)  # type: ignore[no-any-return]


def not_intercepting() -> Any:
    """A context in which a handler can call its own operator."""
    return _C._ExcludeDispatchKeyGuard(_KEY_SET)


def not_repeating() -> Any:
    return _C._ExcludeDispatchKeyGuard(_REPEAT_KEY_SET)


_ABOVE_KERNELS = "AutogradFunctionality AutogradOther ADInplaceOrView AutocastCPU AutocastCUDA AutocastIPU"
_ABOVE_KERNELS_SET = functools.reduce(
    _C.DispatchKeySet.add, map(_C._parse_dispatch_key, _ABOVE_KERNELS.split()), _KEY_SET | _REPEAT_KEY_SET
)


def as_kernels_run() -> Any:
    """A context beneath autograd, autocast and our own handlers."""
    return _C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS_SET)


def makes_host_wait(call: Callable[[], object]) -> bool:
    """Make the call, and return whether any of its operators has made the host wait for a card."""

    def as_element(element: float) -> float:
        call()
        return element

    before = _C._cuda_get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            _C._cuda_set_sync_debug_mode(1)
            # An operator's own binding prints C++'s warnings. Within one of a tensor's methods they reach Python.
            torch.zeros((), device="cpu").apply_(as_element)
        finally:
            _C._cuda_set_sync_debug_mode(before)
    return any("called a synchronizing" in str(each.message) for each in caught or ())
