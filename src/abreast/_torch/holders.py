"""Who else holds a tensor's memory."""

import torch
from torch import Tensor


def is_only_holder(tensor: Tensor) -> bool:
    """Whether no other tensor, and so no array or DLPack capsule either, shares this one's storage."""
    return bool(torch._C._storage_Use_Count(storage_id(tensor.untyped_storage())) <= 2)  # one is the Python object's


def storage_id(storage: torch.UntypedStorage) -> int:
    return storage._cdata
