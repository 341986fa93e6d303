"""The private torch APIs by which operators are recorded and run later."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from abreast import _torch

_C: Any = torch._C

lazy_clone: Callable[[Tensor], Tensor] = torch._lazy_clone
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
configure_allocator: Callable[[str], None] = _C._accelerator_setAllocatorSettings


class _ThreadState(threading.local):
    is_in_kernel = False  # and so must record nothing


thread = _ThreadState()


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@contextmanager
def as_in_a_kernel() -> Iterator[None]:
    """Operators run as they are given, whatever the caller has turned on."""
    was_in_kernel = thread.is_in_kernel
    try:
        thread.is_in_kernel = True
        with _torch.beneath_autograd(), _C._DisableAutocast(), _torch.not_intercepting(), torch.no_grad():
            yield
    finally:
        thread.is_in_kernel = was_in_kernel
