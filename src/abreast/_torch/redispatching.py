"""Handlers for many operators at once, which see a call and then let the dispatcher go on with it."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from abreast._torch import ENTRY_KEY_NAME, REPEAT_KEY_NAME, OpOverload, is_dispatched

_C: Any = torch._C
_Key = _C.DispatchKey

LAST_KEY_NAME = "BackendSelect"  # every call passes it just before its kernel, on any thread and in any mode
_BENEATH = {
    name: _C._dispatch_keyset_full_after(_C._parse_dispatch_key(name))
    for name in (ENTRY_KEY_NAME, REPEAT_KEY_NAME, LAST_KEY_NAME)
}
_AUTOCAST = [key for name, key in _Key.__members__.items() if name.startswith("Autocast")]

ask_to_write: Callable[[Tensor], int] = _C.TensorBase.data_ptr
count_of_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack


@contextmanager
def handling(key: str, handlers: Mapping[OpOverload, Callable[..., Any]]) -> Iterator[None]:
    """Each handler is given the call's dispatch keys, and then its arguments."""
    libraries = {name: torch.library.Library(name, "IMPL") for name in {op.namespace for op in handlers}}
    try:
        with warnings.catch_warnings(action="ignore"):  # an inner handler hides an outer one for a while
            for op, handler in handlers.items():
                libraries[op.namespace].impl(op, handler, key, with_keyset=True, allow_override=True)
        yield
    finally:
        for library in libraries.values():
            library._destroy()


def going_on(key: str, op: OpOverload) -> Callable[..., Any]:
    """The handler that changes nothing."""
    return lambda keys, *args, **kwargs: op.redispatch(keys & _BENEATH[key], *args, **kwargs)


def meets_autocast(keys: Any) -> bool:
    """Whether autocast is yet to have its turn with this call."""
    return _has_autocast(keys.raw_repr())


@functools.cache
def _has_autocast(raw: int) -> bool:
    return any(map(_C.DispatchKeySet.from_raw_repr(raw).has, _AUTOCAST))


def is_within_kernel() -> bool:
    return bool(_C._dispatch_tls_is_dispatch_key_excluded(_Key.ADInplaceOrView))


@functools.cache
def writers() -> dict[str, list[OpOverload]]:
    """The operators that must ask before they write to a watched storage, by the key at which to meet them."""
    schemas = (each for each in _C._jit_get_all_schemas() if each.is_mutable and each.name.startswith("aten::"))
    names = ((each.name[6:], each.overload_name) for each in schemas if any(one.is_out for one in each.arguments))
    with_out = (getattr(getattr(torch.ops.aten, packet), overload or "default") for packet, overload in names)
    # Since torch 2.12, `out=` breaks a watched storage that it grows. Some operators do that above autograd.
    return {LAST_KEY_NAME: _list_writers(), REPEAT_KEY_NAME: list(filter(is_dispatched, with_out))}


def _list_writers() -> list[OpOverload]:
    """The operators that write to a list of tensors in one fused kernel."""
    names = (name for name in _C._dispatch_get_all_op_names() if name.startswith("aten::_"))
    found = []
    for packet, _, overload in (name.removeprefix("aten::").partition(".") for name in names):
        if packet.endswith("_") and packet.startswith(("_foreach_", "_fused_", "_amp_foreach_")):
            found.append(getattr(getattr(torch.ops.aten, packet), overload or "default"))
    return found
