"""The private torch APIs by which a CUDA graph's memory is shared with other graphs."""

from typing import Any

import torch
from torch import Tensor

from abreast._base.simulated import Simulated

_C: Any = torch._C


def without_owning(flat: Tensor) -> Tensor:
    """An alias of a flat tensor in a graph's pool, which leaves the memory free for the pool's other graphs."""
    if Simulated.current is not None or not flat.numel():
        return flat
    storage = _C._construct_storage_from_data_pointer(_C.TensorBase.data_ptr(flat), flat.device, flat.nbytes)
    return flat.new_empty(0).set_(storage, 0, flat.shape, (1,))


def forget_blas_workspaces() -> None:
    """Around a capture, so that its workspace lies in its own pool and serves nothing else."""
    if Simulated.current is None:
        _C._cuda_clearCublasWorkspaces()


def stock_methods(graph: Any) -> Any:
    """A graph's methods as they are without our patches, which are meant for the script's own graphs."""
    return super(type(graph), graph)


def register_generator(graph: Any, generator: torch.Generator) -> None:
    if torch.__version__ < "2.14":  # from which a capture does that itself, and warns of this call
        graph.register_generator_state(generator)


def after_running_out_of_memory(callback: Any) -> None:
    """Call back, for as long as the process lives, just before a card's allocator raises."""
    if Simulated.current is None:
        _C._cuda_attach_out_of_memory_observer(lambda *_: callback())
