"""The process-wide settings that change a kernel's numbers, such as TF32.

Their public setters can be frozen, and the older of them raise if a script has used the newer.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from abreast._base.patching import around, wrapped

_C: Any = torch._C

Settings = tuple[Any, ...]

# A precision follows its parent until it is set itself. Parents come first, so that this stays so.
_PRECISIONS = [("generic", "all"), *((kind, op) for kind in ("cuda", "mkldnn") for op in ("all", "matmul", "conv"))]
_ACCESSORS: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    *(
        (functools.partial(_C._get_fp32_precision_getter, *at), functools.partial(_C._set_fp32_precision_setter, *at))
        for at in _PRECISIONS
    ),
    (_C._get_cublas_allow_fp16_accumulation, _C._set_cublas_allow_fp16_accumulation),
    (_C._get_cudnn_enabled, _C._set_cudnn_enabled),
    (_C._get_mkldnn_enabled, _C._set_mkldnn_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
]


_FLAGS = """
    cudnn_benchmark cudnn_deterministic mkldnn_deterministic deterministic_fill_uninitialized_memory nnpack_enabled
    linalg_preferred_backend blas_preferred_backend
"""
_REDUCTIONS = [f"cublas_allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")]


def _pair(name: str) -> tuple[Any, Any]:
    return getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}")


def _spread(write: Any) -> Callable[[Any], object]:
    return lambda value: write(*value) if isinstance(value, tuple) else write(value)


def _set_deterministic(mode: bool) -> None:
    _C._set_deterministic_algorithms(mode, warn_only=torch.is_deterministic_algorithms_warn_only_enabled())


def _set_warn_only(warn_only: bool) -> None:
    _C._set_deterministic_algorithms(torch.are_deterministic_algorithms_enabled(), warn_only=warn_only)


# With those that only choose among kernels, or among their algorithms.
_KERNELS_ACCESSORS: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    *_ACCESSORS,
    *(
        (functools.partial(_C._get_fp32_precision_getter, *at), functools.partial(_C._set_fp32_precision_setter, *at))
        for at in (("cuda", "rnn"), ("mkldnn", "rnn"))
    ),
    *map(_pair, _FLAGS.split()),
    *((read, _spread(write)) for read, write in map(_pair, _REDUCTIONS)),
    (torch.get_num_threads, torch.set_num_threads),  # it decides the order of a sum
    (_C._get_deterministic_algorithms, _set_deterministic),
    (_C._get_deterministic_algorithms_warn_only, _set_warn_only),
]
_KERNELS_READERS = [read for read, _ in _KERNELS_ACCESSORS]


_SETTERS = [
    *(f"_set_{name}" for name in (*_FLAGS.split(), *_REDUCTIONS)),
    *(f"_set_{library}_enabled" for library in ("cudnn", "mkldnn")),
    *(f"_set_{library}_allow_tf32" for library in ("cublas", "cudnn", "onednn")),
    *("_set_fp32_precision_setter", "_set_float32_matmul_precision", "_set_cublas_allow_fp16_accumulation"),
    *("_set_default_dtype", "_set_default_tensor_type", "_set_deterministic_algorithms"),
]


@contextmanager
def after_each_setter(callback: Callable[[], None]) -> Iterator[None]:
    """Call back whenever Python code may have changed what `kernel_settings` reads."""

    def set_and_call_back(setter: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return setter(*args, **kwargs)
        finally:
            callback()

    wrapper = around(set_and_call_back)
    with (
        wrapped(_C, **dict.fromkeys(_SETTERS, wrapper)),
        wrapped(torch, set_num_threads=wrapper),
        wrapped(torch.backends.ContextProp, __set__=wrapper),  # these took their setters when torch was imported
    ):
        yield


def kernel_settings() -> Settings:
    return tuple(map(operator.call, _KERNELS_READERS))


def apply_kernel_settings(settings: Settings) -> None:
    """Those of another process. Parts of torch still read the older switches, and raise if the newer disagree."""
    precisions = dict(zip(_PRECISIONS, settings, strict=False))
    for write, name in ((_C._set_cublas_allow_tf32, "matmul"), (_C._set_cudnn_allow_tf32, "conv")):
        write(precisions["cuda", name] == "tf32")
    for (read, write), value in zip(_KERNELS_ACCESSORS, settings, strict=True):
        if read() != value:
            write(value)


_ATTENTION_ACCESSORS = [
    *(
        (getattr(_C, f"_get_{name}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{name}"))
        for name in ("flash", "math", "cudnn")
    ),
    (_C._get_mem_efficient_sdp_enabled, _C._set_sdp_use_mem_efficient),
    (_C._get_math_sdp_allow_fp16_bf16_reduction, _C._set_math_sdp_allow_fp16_bf16_reduction),
    (lambda: tuple(_C._get_sdp_priority_order()), lambda order: _C._set_sdp_priority_order(list(order))),
]


def attention_choice() -> Settings:
    """The settings by which attention's kernel is chosen. Only the lead reads them."""
    return tuple(read() for read, _ in _ATTENTION_ACCESSORS)


@contextmanager
def choosing_attention(choice: Settings) -> Iterator[None]:
    before = attention_choice()
    try:
        for (_, write), value in zip(_ATTENTION_ACCESSORS, choice, strict=True):
            write(value)
        yield
    finally:
        for (_, write), value in zip(_ATTENTION_ACCESSORS, before, strict=True):
            write(value)


def current_settings() -> Settings:
    return tuple(read() for read, _ in _ACCESSORS)


@contextmanager
def under(settings: Settings) -> Iterator[None]:
    if (before := current_settings()) == settings:
        yield
        return
    try:
        _apply(settings)
        yield
    finally:
        _apply(before)


def _apply(settings: Settings) -> None:
    for (read, write), value in zip(_ACCESSORS, settings, strict=True):
        if read() != value:
            write(value)
