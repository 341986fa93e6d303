"""A tensor's norm is the norm of its shares' norms. So clipping takes one collective, however many weights it has."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abreast._ops.operators import aten
from abreast._split.shard.elementwise import fills_storage
from abreast._split.shard.paging.paged_tensor import PagedTensor, each_on_card
from abreast._split.shard.sharded_tensor import ShardedTensor
from abreast._split.shard.share_storage import Shards


def norms_of_each(shards: Shards, tensors: Sequence[Any], order: float, dtype: torch.dtype | None) -> list[Tensor]:
    followers, first = shards.followers, tensors[0]
    least = followers.count**2  # elements, from which no device's share is empty
    are_cut = [isinstance(each, ShardedTensor) and fills_storage(each) and each.numel() >= least for each in tensors]
    are_alike = all((each.dtype, each.device) == (first.dtype, first.device) for each in tensors)
    if not (any(are_cut) and are_alike and first.is_floating_point() and order > 0):
        return [aten.linalg_vector_norm(tensor, order, dtype=dtype) for tensor in tensors]

    storages = [each.split_storage for each, is_cut in zip(tensors, are_cut, strict=True) if is_cut]
    wide = torch.promote_types(dtype or first.dtype, torch.float32)
    (own,) = _norms_of_shares(0, [each.share() for each in storages], order, wide)
    remote = followers.make(_norms_of_shares, [each.followers_shares() for each in storages], order, wide)
    of_devices = followers.stacked(own, remote).view(wide)
    of_cut = iter(torch.linalg.vector_norm(of_devices, order, dim=0).to(dtype or first.dtype).unbind())

    others = [each for each, is_cut in zip(tensors, are_cut, strict=True) if not is_cut]
    of_others = iter(aten._foreach_norm(others, order, dtype=dtype) if others else ())
    return [next(of_cut if is_cut else of_others) for is_cut in are_cut]


def _norms_of_shares(device: int, shares: list[Tensor], order: float, dtype: torch.dtype) -> list[Tensor]:
    is_paged = any(isinstance(each, PagedTensor) for each in shares)
    lists = ([each] for each in each_on_card(shares)) if is_paged else [shares]
    norms = [norm for each in lists for norm in aten._foreach_norm(each, order, dtype=dtype)]
    return [torch.stack(norms).view(torch.uint8)]
