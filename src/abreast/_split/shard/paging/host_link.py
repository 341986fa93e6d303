"""A copy to or from the host takes longer than most kernels, so it runs beside them, from pinned memory.

Each direction has a stream. A card's tensor is always made and freed on the stream that computes, which waits for the
copy first. So the allocator can reuse it at once, however far the host runs ahead.
"""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from abreast._base.simulated import Simulated
from abreast._torch import holders

_MOST_PIECES = 3


class HostCopy:
    """A flat tensor in pinned memory. Torch rounds each such allocation up to a power of two, so it is in pieces."""

    def __init__(self, length: int, dtype: torch.dtype) -> None:
        self.written: Any = None  # the event after which it is complete
        self._pieces = [torch.empty(each, dtype=dtype, device="cpu", pin_memory=True) for each in _lengths(length)]

    def beside(self, on_card: Tensor, start: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Pair its stretches with those of a card's tensor, which stands for the elements from `start` on."""
        offset = -start
        for piece in self._pieces:
            low, high = max(offset, 0), min(offset + len(piece), len(on_card))
            if low < high:
                yield piece[low - offset : high - offset], on_card[low:high]
            offset += len(piece)


def _lengths(length: int) -> list[int]:
    lengths: list[int] = []
    while length:
        lengths.append(length if len(lengths) == _MOST_PIECES - 1 else 1 << length.bit_length() - 1)
        length -= lengths[-1]
    return lengths


def mapped_copy(on_card: Tensor) -> Tensor:
    """Return a copy of a flat tensor that has an address on the card, and lies in the host's memory."""
    pinned = torch.empty(len(on_card), dtype=on_card.dtype, device="cpu", pin_memory=True).copy_(on_card)
    if Simulated.current is not None:
        Simulated.current.cards.place_alias(pinned, on_card)
        return pinned
    mapped = holders.mapped_into(on_card.device, pinned)
    weakref.finalize(mapped.untyped_storage(), _release, pinned, on_card.device).atexit = False
    return mapped


def _release(pinned: Tensor, card: torch.device) -> None:
    if torch.cuda.is_initialized():  # which a forked child is not
        torch.cuda.synchronize(card)  # the allocator does not know of the kernels that still use it


class Transfer:
    """A copy that is under way. It keeps the card's tensor alive."""

    def __init__(self, on_card: Tensor, computing: Any, done: Any) -> None:
        self.on_card, self.computing, self.done = on_card, computing, done


class HostLink:
    def __init__(self, card: torch.device) -> None:
        self.moved_bytes = 0  # in both directions
        self._card = card
        self._to_card, self._to_host = (torch.cuda.Stream(card) for _ in range(2))  # type: ignore[no-untyped-call]
        self._under_way: dict[Transfer, int] = {}  # with their bytes, the oldest first

    @property
    def held_bytes(self) -> int:
        """Of the card, by copies that are under way."""
        return sum(self._under_way.values())

    def fetch(self, source: HostCopy, into: Tensor, start: int = 0) -> Transfer:
        if source.written is not None:
            self._to_card.wait_event(source.written)
        return self._start(self._to_card, into, [pair[::-1] for pair in source.beside(into, start)])

    def send(self, source: Tensor, into: HostCopy, start: int = 0) -> Transfer:
        return self._start(self._to_host, source, list(into.beside(source, start)))

    def finish(self, transfer: Transfer) -> None:
        """Make later kernels wait for a copy. The host does not wait."""
        if self._under_way.pop(transfer, None) is not None:
            transfer.computing.wait_event(transfer.done)

    def finish_oldest(self, leaving_bytes: int) -> None:
        """Finish copies until those that are left hold no more of the card than this."""
        held = self.held_bytes
        for transfer, nbytes in list(self._under_way.items()):
            if held <= leaving_bytes:
                return
            self.finish(transfer)
            held -= nbytes

    def _start(self, stream: Any, on_card: Tensor, pairs: list[tuple[Tensor, Tensor]]) -> Transfer:
        computing = torch.cuda.current_stream(self._card)
        stream.wait_stream(computing)
        with torch.cuda.stream(stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        transfer = Transfer(on_card, computing, stream.record_event())
        self._under_way[transfer] = on_card.nbytes
        self.moved_bytes += on_card.nbytes
        return transfer
