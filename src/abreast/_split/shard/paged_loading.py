"""A checkpoint names the card that it was saved from, and `torch.load` would put all of it there.

Where it would not fit, it is read into the host's memory. Its tensors then go to the card one by one, and are paged.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._base.geometry import Window
from abreast._base.patching import around, patched, wrapped
from abreast._split.layout import Element, layout_of
from abreast._split.shard.late_sharded import stand_for
from abreast._split.shard.paged_shards import PagedShards
from abreast._split.shard.sharded_tensor import LEAST_ELEMENTS, ShardedTensor, adopted, as_sharded
from abreast._split.tensor import tensors_within, wrap
from abreast._torch import holders, modes

# Given a card, and bytes that are about to be put there: the shards, if those bytes are to be paged.
BeforeLoading = Callable[[torch.device, int], PagedShards | None]


@contextmanager
def loading_paged(before_loading: BeforeLoading) -> Iterator[None]:
    def load(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        held_back: dict[int, tuple[Any, PagedShards]] = {}
        restore = torch.serialization.default_restore_location

        def restore_unless_paged(storage: Any, location: str) -> Any:
            is_large = location.startswith("cuda") and storage.nbytes() >= 4 * LEAST_ELEMENTS
            if not is_large or not torch.cuda.is_available() or os.getpid() != process:
                return restore(storage, location)
            card = torch.empty(0, device=location).device
            if (paged := before_loading(card, storage.nbytes())) is None or paged.pager.card != card:
                return restore(storage, location)
            held_back[holders.storage_id(storage)] = storage, paged
            return storage

        with patched(torch.serialization, default_restore_location=restore_unless_paged):
            loaded = stock(*args, **kwargs)
        if held_back:
            _move_to_card(loaded, held_back)
        return loaded

    process = os.getpid()
    with wrapped(torch, load=around(load)), wrapped(torch.serialization, load=around(load)):
        yield


def _move_to_card(loaded: object, held_back: dict[int, tuple[Any, PagedShards]]) -> None:
    by_storage: dict[int, dict[int, Tensor]] = {key: {} for key in held_back}
    for tensor in tensors_within(loaded):
        if (storage := modes.storage_of(tensor)) is not None and (key := holders.storage_id(storage)) in by_storage:
            by_storage[key][id(tensor)] = tensor
    for key, tensors in by_storage.items():
        storage, paged = held_back.pop(key)
        card, first = paged.pager.card, next(iter(tensors.values()), None)
        if first is None or any(_torch.plain_storage(each) is None for each in tensors.values()):
            raise RuntimeError(
                "this file does not fit the card, and holds something other than dense tensors, which cannot wait in "
                'the host\'s memory. Load it with map_location="cpu".'
            )
        flat = torch.empty(0, dtype=first.dtype, device="cpu").set_(storage)
        is_plain = all(type(each) in (Tensor, nn.Parameter) and each.dtype is flat.dtype for each in tensors.values())
        moved = (adopted(paged.shards, flat) if is_plain else flat).to(card)
        for tensor in tensors.values():
            if isinstance(moved, ShardedTensor):
                layout = layout_of(paged.shards.session, Window.of(tensor), Element.of(moved), "shares")
                stand_for(tensor, as_sharded(wrap(layout, moved.split_storage, None, moved)))
            else:
                tensor.data = Element(tensor.dtype, card).view(moved, Window.of(tensor))
