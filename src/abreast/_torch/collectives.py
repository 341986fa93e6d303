"""A process group's collectives on one flat tensor. Its public ones take lists, and copy them."""

from typing import Any

from torch import Tensor


def gather_into(group: Any, whole: Tensor, own: Tensor) -> Any:
    return group._allgather_base(whole, own)


def scatter_sum(group: Any, share: Tensor, term: Tensor) -> Any:
    return group._reduce_scatter_base(share, term)
