"""Copies of whole tensors on other cards, kept for as long as nothing writes to the original.

A version counter cannot tell that: `p.data.clamp_()`, a fused optimizer and an extension's kernel all pass it by.
But each must first ask the storage for a pointer to write through, and `_torch.watch_writes` notices the asking.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.utils.dlpack
from torch import Tensor, UntypedStorage, nn

from abreast import _torch
from abreast._geometry import Window, densified, is_dense, without_repeats
from abreast._patching import patched

_MOST_PIECES = 4  # of one storage on one card. A data set that lives on a card must not follow its batches there.
_MOST_SLACK = 16  # gaps are kept up to this factor in memory, since fused attention needs its mask's padding

_copies: WeakKeyDictionary[UntypedStorage, dict[torch.device, dict[Hashable, Tensor]]] = WeakKeyDictionary()
_lent: WeakSet[UntypedStorage] = WeakSet()  # another library holds a pointer, and can write unnoticed


def copy_on(card: torch.device, whole: Tensor) -> Tensor:
    """A tensor with the same values on another card, to be read and never written."""
    window, storage = Window.of(whole), whole.untyped_storage()
    if 0 in window.size:
        return whole.to(card)
    compact = window._replace(size=without_repeats(window.size, window.stride))
    if isinstance(_torch.view_base(whole), nn.Parameter):  # all views of a weight share one copy
        piece = Window((storage.nbytes() // whole.itemsize,), (1,))
    elif is_dense(compact.size, compact.stride):  # and a matrix shares one with its transpose
        piece = Window((torch.Size(compact.size).numel(),), (1,), window.offset)
    else:
        return _kept(card, whole, compact).expand(window.size)
    return _kept(card, whole, piece).as_strided(window.size, window.stride, window.offset - piece.offset)


def _kept(card: torch.device, whole: Tensor, piece: Window) -> Tensor:
    storage = whole.untyped_storage()
    if storage not in _copies or not _torch.is_unwritten(whole):
        _copies[storage] = {}
    pieces = _copies[storage].setdefault(card, {})
    key = piece, whole.dtype, whole.is_conj(), whole.is_neg()
    if (copy := pieces.get(key)) is None:
        if len(pieces) >= _MOST_PIECES:
            del pieces[next(iter(pieces))]
        copy = _blank(card, piece, whole.dtype).copy_(whole.as_strided(*piece))
        if storage not in _lent and _torch.watch_writes(whole):
            pieces[key] = copy
    return copy


def _blank(card: torch.device, piece: Window, dtype: torch.dtype) -> Tensor:
    size, stride, _ = piece
    reach = 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    count = torch.Size(size).numel()
    if not count <= reach <= _MOST_SLACK * count:
        stride = densified(size, stride).stride
    return torch.empty_strided(size, stride, dtype=dtype, device=card)


def forget(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if (storage := _storage_of(tensor)) is not None:
            _forget(storage)


def _forget(storage: UntypedStorage) -> None:
    if _copies.pop(storage, None) is not None:
        _torch.stop_watching(storage)


def _storage_of(holder: Any) -> UntypedStorage | None:
    return holder if isinstance(holder, UntypedStorage) else _torch.plain_storage(holder)


def _forgetting(stock: Callable[..., Any], *, lends: bool = False) -> Callable[..., Any]:
    @functools.wraps(stock)
    def call(holder: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (storage := _storage_of(holder)) is not None:
            _forget(storage)
            if lends:
                _lent.add(storage)
        return stock(holder, *args, **kwargs)

    return call


@contextmanager
def keeping_copies() -> Iterator[None]:
    """Step in where memory is lent out, and where a watched storage would not do.

    Torch 2.13 breaks one that it resizes, and CUDA's allocator ignores `record_stream` for it.
    """
    array_interface: Any = Tensor.__cuda_array_interface__
    to_dlpack = _forgetting(torch.to_dlpack, lends=True)
    with ExitStack() as stack:
        stack.callback(lambda: list(map(_forget, list(_copies))))
        for patch in (
            patched(
                Tensor,
                resize_=_forgetting(Tensor.resize_),
                record_stream=_forgetting(Tensor.record_stream),
                resize_as_=_forgetting(Tensor.resize_as_),
                __dlpack__=_forgetting(Tensor.__dlpack__, lends=True),
                __cuda_array_interface__=property(_forgetting(array_interface.fget, lends=True)),
            ),
            patched(UntypedStorage, resize_=_forgetting(UntypedStorage.resize_)),
            patched(torch, to_dlpack=to_dlpack),
            patched(torch.utils.dlpack, to_dlpack=to_dlpack),
        ):
            stack.enter_context(patch)
        yield
