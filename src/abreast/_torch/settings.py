"""The process-wide settings that change a kernel's numbers, such as TF32.

Their public setters can be frozen, and the older of them raise if a script has used the newer.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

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
