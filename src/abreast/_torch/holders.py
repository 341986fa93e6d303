"""What a tensor holds, and who else holds its memory."""

import functools
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef


def is_only_holder(tensor: Tensor, *, besides: int = 0) -> bool:
    """Whether no other tensor, and so no array or DLPack capsule either, shares this one's storage, `besides` some."""
    own = 2 + besides  # one is the storage's Python object's
    return bool(torch._C._storage_Use_Count(storage_id(torch._C.TensorBase.untyped_storage(tensor))) <= own)


def is_storage_held(storage: torch.UntypedStorage) -> bool:
    """Whether any tensor lies in it."""
    return bool(torch._C._storage_Use_Count(storage_id(storage)) > 1)


def count_of_handles(tensor: Tensor) -> int:
    """How many references C++ has to this very tensor, as each leaf has whose `.grad` it is."""
    return int(tensor._use_count())  # type: ignore[attr-defined]


class Holders:
    """Tells whether anyone else holds some tensors, or their memory. The caller holds only their list."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors
        self._storages = [each.untyped_storage() for each in tensors]
        self._addresses = list(map(storage_id, self._storages))

    def have_let_go(self) -> bool:
        return self._counts() == _counts_when_alone()

    def _counts(self) -> tuple[int, int, int]:
        objects = (max(map(sys.getrefcount, each)) for each in (self._tensors, self._storages))
        return *objects, max(map(torch._C._storage_Use_Count, self._addresses))  # type: ignore[return-value]


@functools.cache
def _counts_when_alone() -> tuple[int, int, int]:
    """They differ between releases of Python and of torch."""
    return Holders([torch.empty(1, device="cpu")])._counts()


def storage_id(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def storages_of(plain: Iterable[Tensor]) -> list[torch.UntypedStorage]:
    return list(map(torch._C.TensorBase.untyped_storage, plain))


def storage_ids(storages: Iterable[torch.UntypedStorage]) -> list[int]:
    return list(map(operator.attrgetter("_cdata"), storages))


StorageName = StorageWeakRef | None


def name_of_storage(tensor: Tensor) -> StorageName:
    """A key for what all views of a tensor share, a wrapper's too. It keeps no memory, and is never used again."""
    with torch._C.DisableTorchFunction():
        has_storage = torch._C._has_storage(tensor) and tensor.layout is torch.strided and not tensor.is_nested
        return StorageWeakRef(torch._C.TensorBase.untyped_storage(tensor)) if has_storage else None


def always_hook(kind: Any, hook: Callable[[Any], Any]) -> None:
    """Keep a gradient hook on each tensor of a class, from its first `clear_hooks`. Unpickling replaces all hooks."""
    stock: Any = vars(torch._C.TensorBase)["_backward_hooks"]

    def replace(tensor: Tensor, hooks: Any) -> None:
        hooks = OrderedDict() if hooks is None else hooks
        hooks[-1] = hook
        stock.__set__(tensor, hooks)

    kind._backward_hooks = property(stock.__get__, replace)


def replace_in_place(tensor: Tensor, kind: type, other: Tensor) -> None:
    """Make a leaf that C++ does not hold into `other`, of class `kind`. Its attributes, hooks and gradient stay."""
    gradient, requires_grad, after = tensor.grad, tensor.requires_grad, tensor._post_accumulate_grad_hooks
    torch._C._swap_tensor_impl(tensor, other)  # type: ignore[attr-defined]
    tensor.__class__ = kind
    tensor.requires_grad_(requires_grad)
    tensor.grad = gradient
    tensor._backward_hooks = tensor._backward_hooks  # autograd must be told of them again
    if after is not None:
        tensor._post_accumulate_grad_hooks = after


def mapped_into(card: torch.device, pinned: Tensor) -> Tensor:
    """A card's tensor that lies in a flat tensor's pinned memory, which the card's kernels can reach. It owns none."""
    storage = torch._C._construct_storage_from_data_pointer(torch._C._data_address(pinned), card, pinned.nbytes)  # type: ignore[attr-defined]
    return torch.empty(0, dtype=pinned.dtype, device=card).set_(storage)


def clear_hooks(tensor: Tensor) -> None:
    tensor._backward_hooks = None
