"""Python kernels at a dispatch key that torch has no use for."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def kernels_at(key: str, kernels: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Every other operator falls through the key in C++."""
    with ExitStack() as stack:
        others, chosen = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        stack.callback(others._destroy)
        stack.callback(chosen._destroy)
        others.fallback(torch.library.fallthrough_kernel, key)
        for op, kernel in kernels.items():
            chosen.impl(op, kernel, key)
        yield
