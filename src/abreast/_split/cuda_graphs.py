"""A replay of the script's own CUDA graph passes no dispatcher, so the other devices would never hear of it.

What the script captures therefore runs whole, on the lead's card. A split tensor that it reads or writes is whole from
then on. A replay may have written to anything, so every mirror is forgotten at each.
"""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.errors import UsageError
from abreast._base.frames import user_line
from abreast._base.order import ORDER, works_for_holder
from abreast._base.patching import around, shared, wrapped
from abreast._base.trees import tensors_in
from abreast._comm import copies
from abreast._comm.capture import Capture
from abreast._ops.operators import operator_of
from abreast._split.shortcuts import connected_extension
from abreast._split.storage import RowStorage, SumStorage
from abreast._split.tally import Reason, Why
from abreast._split.tensor import SplitTensor, exposed

_WHY = Why("torch.cuda.CUDAGraph", Reason.CAPTURED)


def is_captured(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """During a capture: whether this call would be part of it. A view does no work, and other threads go on."""
    operator = operator_of(op)
    if operator.is_view or operator.changes_shape or not torch.cuda.is_current_stream_capturing():
        return False
    return any(isinstance(each, SplitTensor) and each.is_cuda for each in tensors_in([*args, *kwargs.values()]))


def run_captured(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run an operator on the whole form of its split tensors, with no collective."""
    wrappers: dict[int, Tensor] = {}

    def whole(tensor: SplitTensor) -> Tensor:
        if not _is_gathered(tensor.split_storage):
            raise UsageError(
                f"{user_line()}: a CUDA graph is capturing {op}, on a tensor that is spread over the cards and cannot "
                "be gathered now. Leave out --shard, or give the graph abreast.whole(tensor)."
            )
        plain = exposed(tensor, _WHY)
        if tensor.requires_grad and not plain.is_inference():  # some kernels only then prepare their backward
            plain.requires_grad_()
        wrappers[id(plain)] = tensor
        return plain

    args, kwargs = _torch.tree_map_only(SplitTensor, whole, (args, kwargs))
    return _torch.tree_map_only(Tensor, lambda each: wrappers.get(id(each), each), op(*args, **kwargs))


def _is_gathered(storage: object) -> bool:
    if isinstance(storage, RowStorage):
        return storage.copy is not None
    return isinstance(storage, SumStorage) and storage.total is not None


@contextmanager
def _gathered_ahead() -> Iterator[None]:
    """A capture allows no collective and no wait, and nothing says beforehand which tensors it will meet."""
    on_cards = (each for each in gc.get_objects() if issubclass(type(each), SplitTensor) and _is_on_card(each))
    storages = {each.split_storage for each in on_cards if isinstance(each.split_storage, RowStorage | SumStorage)}
    lacking = [each for each in storages if not _is_gathered(each)]
    for storage in lacking:
        storage.whole(_WHY)
    if lacking:
        torch.cuda.current_stream().synchronize()
    try:
        yield
    finally:
        for storage in lacking:
            if isinstance(storage, RowStorage) and not storage.exposed:
                storage.copy = None


def _is_on_card(tensor: SplitTensor) -> bool:
    return hasattr(tensor, "split_layout") and tensor.split_layout.element.device.type == "cuda"


@shared
@contextmanager
def _capturing() -> Iterator[None]:
    Capture.has_been_scripts = True
    with _gathered_ahead(), Capture.under_way(), ExitStack() as stack:
        if (helper := connected_extension()) is not None:
            helper.follow(False)
            stack.callback(helper.follow, True)
        yield


@contextmanager
def whole_in_cuda_graphs() -> Iterator[None]:
    captures: dict[int, ExitStack] = {}  # by the id of their graph

    def begin(stock: Callable[..., None], graph: object, /, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as stack:
            if not works_for_holder.get():
                stack.enter_context(_capturing())
            stock(graph, *args, **kwargs)
            captures[id(graph)] = stack.pop_all()

    def end(stock: Callable[..., None], graph: object, /) -> None:
        with captures.pop(id(graph), ExitStack()):
            stock(graph)

    def replay(stock: Callable[..., None], graph: object, /) -> None:
        if works_for_holder.get():
            return stock(graph)
        with ORDER:
            copies.forget_all()
            return stock(graph)

    with ExitStack() as stack:
        for kind in filter(None, [torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None)]):
            stack.enter_context(
                wrapped(kind, capture_begin=around(begin), capture_end=around(end), replay=around(replay))
            )
        yield
