"""The private torch APIs by which a script runs with no data behind its tensors."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter
from torch.utils.flop_counter import flop_registry

from abreast._base.patching import patched
from abreast._torch.modes import opening_archives

_C: Any = torch._C
_CPU = torch.device("cpu")

nodes_made: Callable[[], int] = _C._autograd._get_sequence_nr
own_storage: Callable[[Tensor], Any] = _C.TensorBase.untyped_storage


def storage_at(address: int, nbytes: int) -> Any:
    """A CPU storage that does not own its memory."""
    return _C._construct_storage_from_data_pointer(address, _CPU, nbytes)


def node_number(node: Any) -> int:
    """How many autograd nodes had been made before this one."""
    return int(node._sequence_nr())


def flop_formula(op: Any) -> Callable[..., int] | None:
    """It takes the operator's arguments, and its result as `out_val`."""
    return flop_registry.get(op.overloadpacket)


def without_validation() -> Any:
    """Distributions check their arguments' values."""
    return patched(torch.distributions.Distribution, _validate_args=False)


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Empty for a module whose `__init__` has not run."""
    return vars(module).get("_modules") or {}


def own_tensors(module: nn.Module) -> list[Tensor]:
    registries = (vars(module).get(name) or {} for name in ("_parameters", "_buffers"))
    return [tensor for registry in registries for tensor in dict(registry).values() if tensor is not None]


@contextmanager
def saving_holes(is_hollow: Callable[[Any], bool]) -> Iterator[None]:
    """`torch.save` leaves a hole in its file for such a storage, and writes none of its bytes."""

    class Writer:
        def __init__(self, stock: Any, *args: Any) -> None:
            self._writer = stock(*args)

        def write_record(self, name: str, data: Any, nbytes: int) -> None:
            if is_hollow(data):
                self._writer.write_record_metadata(name, nbytes)
            else:
                self._writer.write_record(name, data, nbytes)

        def __getattr__(self, name: str) -> Any:
            return getattr(self._writer, name)

    with opening_archives(lambda stock: functools.partial(Writer, stock)):
        yield


def load_in_process(loader: DataLoader[Any]) -> None:
    vars(loader).update(num_workers=0, timeout=0, persistent_workers=False, prefetch_factor=None)


def around_batches(wrap: Callable[[Callable[[Any], Any]], Callable[[Any], Any]]) -> Any:
    """Replace the `__next__` of every DataLoader's iterator by `wrap(stock)`."""
    return patched(_BaseDataLoaderIter, __next__=wrap(_BaseDataLoaderIter.__next__))


def batch_size_of(batches: Any) -> int | None:
    return getattr(batches._index_sampler, "batch_size", None)
