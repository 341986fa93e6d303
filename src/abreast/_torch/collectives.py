"""Process groups that torch.distributed does not know of, and their collectives on one flat tensor."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abreast._base.patching import patched

_c10d: Any = torch._C._distributed_c10d

GatherOptions: Callable[[], Any] = _c10d.GatherOptions
ScatterOptions: Callable[[], Any] = _c10d.ScatterOptions
gloo_group: Callable[..., Any] = _c10d.ProcessGroupGloo


def nccl_group(*arguments: Any) -> Any:
    return _c10d.ProcessGroupNCCL(*arguments)  # a CPU build has none


def having_nccl(group: Callable[..., Any]) -> Any:
    return patched(_c10d, ProcessGroupNCCL=group)


def gather_into(group: Any, whole: Tensor, own: Tensor) -> Callable[[], Any]:
    return functools.partial(group._allgather_base, whole, own)


def gather_now(group: Any, whole: Tensor, own: Tensor) -> Callable[[], Any]:
    """NCCL runs this on the current stream, which spares two waits between streams. Starting it may return None."""
    return functools.partial(group._allgather_base, whole, own, _on_current_stream())


@functools.cache
def _on_current_stream() -> Any:
    options = _c10d.AllgatherOptions()
    options.asyncOp = False
    return options


def scatter_sum(group: Any, share: Tensor, term: Tensor) -> Callable[[], Any]:
    return functools.partial(group._reduce_scatter_base, share, term)
