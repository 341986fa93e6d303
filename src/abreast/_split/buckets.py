"""New memory and a new mirror for every gradient, in every step, would cost the host more than the all-reduce does.

So the tensors into which a bucket's sum is taken apart last from step to step, on every device, with their mirrors. One
instruction fills them all again. Each has a storage of its own, as a gradient has under plain Python, and a bucket is
filled again only once the script has let go of every one.
"""

import functools
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from abreast import _torch
from abreast._comm import copies
from abreast._comm.followers import Followers
from abreast._comm.instructions import Remote
from abreast._torch.holders import Holders, storage_id

# Of all buckets together. Plain Python frees its gradients between steps, so this much memory is the price.
MOST_LASTING_BYTES = 64 << 20
_MOST_IDLE_PASSES = 8  # a GAN's two models take turns


class _Bucket:
    def __init__(self, totals: list[Tensor], backward_pass: int) -> None:
        self.totals, self.last_pass = totals, backward_pass
        self.nbytes = sum(each.nbytes for each in totals)
        self.holders = Holders(totals)
        self.addresses = dict.fromkeys(storage_id(each.untyped_storage()) for each in totals)

    def mirrors(self, followers: Followers) -> list[Remote] | None:
        """None if the script has done anything to a gradient that the followers did not repeat."""
        if not all(map(_torch.is_unwritten, self.totals)):
            return None
        return copies.only_entries(list(self.addresses), followers.mirrors, Remote)


class LastingBuckets:
    def __init__(self, followers: Followers) -> None:
        self._followers = followers
        self._buckets: dict[Hashable, list[_Bucket]] = {}  # like layers fill like buckets
        self._pass = 0

    def taken_apart(
        self,
        total: Tensor,
        remote: Remote,
        lengths: Sequence[int],
        stream: object,
        anew: Callable[[], Sequence[Tensor]],
    ) -> Sequence[Tensor]:
        """Returns a tensor for each length of a sum that every device has. `anew` makes them where none is free."""
        if self._followers.manner is not tuple:  # --fit has counted on gradients being freed
            return anew()
        alike = self._buckets.setdefault((tuple(lengths), total.dtype, total.device, stream), [])
        for bucket in [each for each in alike if each.last_pass != self._pass]:
            if bucket.holders.have_let_go() and (mirrors := bucket.mirrors(self._followers)) is not None:
                bucket.last_pass = self._pass
                fill = functools.partial(torch.split_with_sizes_copy, total, lengths, out=bucket.totals)
                self._followers.run(_fill, [remote, lengths, mirrors], 0, mirrors, fill, names_line=False)
                _torch.watch_writes(bucket.totals)
                return bucket.totals
            alike.remove(bucket)
        totals = list(anew())
        if self._lasting_bytes() + total.nbytes <= MOST_LASTING_BYTES:
            alike.append(_Bucket(totals, self._pass))
        return totals

    def holds(self, gradient: Tensor) -> bool:
        storage = _torch.plain_storage(gradient)
        buckets = (each for alike in self._buckets.values() for each in alike)
        return storage is not None and any(storage_id(storage) in each.addresses for each in buckets)

    def clear(self) -> None:
        self._buckets.clear()

    def end_pass(self) -> None:
        self._pass += 1
        for key, alike in list(self._buckets.items()):
            alike[:] = [each for each in alike if each.last_pass >= self._pass - _MOST_IDLE_PASSES]
            if not alike:
                del self._buckets[key]

    def _lasting_bytes(self) -> int:
        return sum(each.nbytes for alike in self._buckets.values() for each in alike)


def _fill(device: int, total: Tensor, lengths: Sequence[int], totals: Sequence[Tensor]) -> list[Tensor]:
    torch.split_with_sizes_copy(total, lengths, out=list(totals))
    return []
