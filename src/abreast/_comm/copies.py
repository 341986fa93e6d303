"""Copies of whole tensors on other devices, kept for as long as nothing writes to the original.

A version counter cannot tell that: `p.data.clamp_()`, a fused optimizer and an extension's kernel all pass it by.
But each must first ask the storage for a pointer to write through, and `_torch.watch_writes` notices the asking.
Only CUDA's kernels on lists of tensors do not ask, so we ask for them.
"""

import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar, cast
from weakref import WeakSet, ref

import torch
import torch.utils.dlpack
from torch import Tensor, UntypedStorage, nn

from abreast import _torch
from abreast._base.frames import in_users_code, is_own, module_name, stack
from abreast._base.geometry import Window, densified, is_dense, reach_of, without_repeats
from abreast._base.patching import shared, wrapped
from abreast._base.trees import tensors_in
from abreast._ops.operators import operator_of
from abreast._torch import redispatching
from abreast._torch.holders import storage_id
from abreast._torch.modes import no_function_modes

T = TypeVar("T")

_MOST_PIECES = 4  # of one storage in one place. A data set that lives on a card must not follow its batches there.
_MOST_SLACK = 16  # gaps are kept up to this factor in memory, since fused attention needs its mask's padding

# What is kept of one storage, for whoever asks by some key. Under None, it has a weak reference to the storage.
Record = dict[Hashable, Any]

records: dict[int, Record] = {}  # by the storage's address. The extension reads and adds to them too.
_lent: WeakSet[UntypedStorage] = WeakSet()  # another library holds a pointer, and can write unnoticed
_pointed_at: WeakSet[UntypedStorage] = WeakSet()
_only_read: set[int] = set()  # the addresses of storages whose pointers are, for now, taken only to read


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
    key = piece, whole.dtype, whole.is_conj(), whole.is_neg()
    return kept(card, whole, key, lambda: _blank(card, piece, whole.dtype).copy_(whole.as_strided(*piece)))


def can_watch(storage: UntypedStorage) -> bool:
    """NumPy writes unnoticed. It leaves what it has seen unresizable, as memory maps and shared memory are."""
    return storage.resizable() and storage not in _lent


def record_of(whole: Tensor) -> Record:
    """It is empty if the storage may have been written since."""
    storage = whole.untyped_storage()
    record = records.get(address := storage_id(storage))
    if record is not None and address in _only_read and not _torch.is_unwritten(whole):
        _torch.watch_writes([whole])
    return record if record is not None and _torch.is_unwritten(whole) and storage.resizable() else {}


def watch(wholes: Sequence[Tensor]) -> list[Record]:
    """Their records, to be added to. Where writes would go unnoticed, that is one which nobody finds again."""
    found, unmarked = [], []
    for whole in wholes:
        if not (record := record_of(whole)) and can_watch(storage := whole.untyped_storage()):
            address = storage_id(storage)
            record = records[address] = {None: ref(storage, functools.partial(records.pop, address))}
            unmarked.append(whole)
        found.append(record)
    _torch.watch_writes(unmarked)
    return found


def kept(where: Hashable, whole: Tensor, piece: Hashable, copy: Callable[[], T]) -> T:
    """What `copy` gave for this piece of a tensor's storage, unless the storage may have been written since."""
    if (found := record_of(whole).get((where,), {}).get(piece)) is None:
        forget_if_written(whole)  # which makes room
        found = copy()
        pieces = watch([whole])[0].setdefault((where,), {})
        if len(pieces) >= _MOST_PIECES:
            del pieces[next(iter(pieces))]
        pieces[piece] = found
    return cast(T, found)


def is_kept(where: Hashable, whole: Tensor, piece: Hashable) -> bool:
    return piece in record_of(whole).get((where,), ())


def _blank(card: torch.device, piece: Window, dtype: torch.dtype) -> Tensor:
    size, stride, _ = piece
    count = torch.Size(size).numel()
    if not count <= reach_of(piece) <= _MOST_SLACK * count:
        stride = densified(size, stride).stride
    return torch.empty_strided(size, stride, dtype=dtype, device=card)


def forget(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if (storage := _storage_of(tensor)) is not None:
            _forget(storage)


def forget_all() -> None:
    for record in list(records.values()):
        if (storage := record[None]()) is not None:
            _forget(storage)


def forget_if_written(tensor: Tensor) -> None:
    """Whoever else makes a lazy clone must call this first, since that would hide an earlier write."""
    storage = _storage_of(tensor)
    if storage is not None and storage_id(storage) in records and not record_of(tensor):
        _forget(storage)


def _forget(storage: UntypedStorage) -> None:
    if records.pop(storage_id(storage), None) is not None:
        _torch.stop_watching(storage)


def only_reading(wholes: Sequence[Tensor], kernel: Callable[..., T], /, *args: Any) -> T:
    """Run a kernel that writes to none of these tensors, and keep the copies that they have or get meanwhile.

    Many kernels ask for the same pointer to read a weight as they would to write one: cuDNN's recurrent ones, those of
    SyncBatchNorm, and all of Triton's.
    """
    by_address = {storage_id(storage): each for each in wholes if (storage := _torch.plain_storage(each)) is not None}
    for address, whole in by_address.items():
        if address in records and not _torch.is_unwritten(whole):
            forget_if_written(whole)
    added = by_address.keys() - _only_read
    try:
        _only_read.update(added)
        result = kernel(*args)
    finally:
        _only_read.difference_update(added)
    if unmarked := [each for at, each in by_address.items() if at in records and not _torch.is_unwritten(each)]:
        _torch.watch_writes(unmarked)
    return result


def only_entries(addresses: Sequence[int], key: Hashable, kind: type[T]) -> list[T] | None:
    """What each of these storages' records has under this key, if that is of this kind and all that it has."""
    found = [record.get(key) for record in map(records.get, addresses) if record is not None and len(record) == 2]
    return cast(list[T], found) if len(found) == len(addresses) and set(map(type, found)) == {kind} else None


def _storage_of(holder: Any) -> UntypedStorage | None:
    return holder if isinstance(holder, UntypedStorage) else _torch.plain_storage(holder)


def _forgetting(stock: Callable[..., Any], *, lends: bool = False) -> Callable[..., Any]:
    @functools.wraps(stock)
    def call(holder: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (storage := _storage_of(holder)) is not None and storage_id(storage) not in _only_read:
            _forget(storage)
            if lends:
                _lent.add(storage)
        return stock(holder, *args, **kwargs)

    return call


def _data_ptr(stock: Callable[[Any], int], *, lends_to_libraries: bool) -> Callable[[Any], int]:
    """Whoever takes a pointer may keep it, and write through it later. Torch itself only compares them."""
    lending = _forgetting(stock, lends=True)

    @functools.wraps(stock)
    def data_ptr(holder: Any) -> int:
        if module_name(caller := sys._getframe(1)).startswith("torch."):
            return stock(holder)
        # A wrapper asks on behalf of its own caller.
        is_scripts = in_users_code(
            next((each for each in stack(caller) if not is_own(each.f_code.co_filename)), caller)
        )
        if is_scripts and (storage := _storage_of(holder)) is not None:
            _pointed_at.add(storage)
        return lending(holder) if is_scripts or lends_to_libraries else stock(holder)

    return data_ptr


def script_may_point_at(whole: Tensor) -> bool:
    """Whether the script's own code has ever taken the address of this tensor's memory."""
    return whole.untyped_storage() in _pointed_at


def _lazy_clone(tensor: Tensor) -> Any:
    forget_if_written(tensor)
    return _torch.passing_on(_torch.lazy_clone_operator)(tensor)


def _ask_first(op: Any, key: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    operator = operator_of(op)
    given = dict(zip(operator.names, args, strict=False)) | kwargs
    with no_function_modes():
        for tensor in tensors_in(map(given.get, operator.written)):
            if _torch.plain_storage(tensor) is not None and _torch.is_unwritten(tensor):
                redispatching.ask_to_write(tensor)
        if key == redispatching.LAST_KEY_NAME:
            return redispatching.going_on(key, op)(keys, *args, **kwargs)
        with _torch.not_repeating():  # to go on would refuse a number in place of a tensor
            return operator.kernel(*args, **kwargs)


def asking_before_writing(key: str, ops: Sequence[Any]) -> AbstractContextManager[None]:
    handlers = {op: functools.partial(_ask_first, op, key) for op in ops}
    return redispatching.handling(key, handlers)


@shared
@contextmanager
def keeping_copies() -> Iterator[None]:
    """Step in where memory is lent out, and where a watched storage would not do.

    Torch breaks one that it resizes, and CUDA's allocator ignores `record_stream` for it.
    """
    lending = functools.partial(_forgetting, lends=True)
    with (
        ExitStack() as stack,
        wrapped(Tensor, resize_=_forgetting, resize_as_=_forgetting, record_stream=_forgetting),
        wrapped(Tensor, data_ptr=functools.partial(_data_ptr, lends_to_libraries=True)),
        wrapped(UntypedStorage, data_ptr=functools.partial(_data_ptr, lends_to_libraries=False)),
        wrapped(Tensor, __dlpack__=lending, __cuda_array_interface__=lambda stock: property(lending(stock.fget))),
        wrapped(UntypedStorage, resize_=_forgetting, **{_torch.SHARES_WITH_PROCESSES: lending}),
        wrapped(torch, to_dlpack=lending),
        wrapped(torch.utils.dlpack, to_dlpack=lending),
        _torch.intercepting_also(_torch.lazy_clone_operator, _lazy_clone),
    ):
        stack.callback(forget_all)
        yield
