"""Large collectives on the CPU, through a few MiB of shared memory, one piece at a time.

gloo copies every byte into the kernel and out again, on threads that compete with the ranks for their cores.
"""

import contextlib
import mmap
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

SLOT_BYTES = 2 << 20  # a piece that is still in the processor's cache when the others read it
_ALIGNMENT = 64


def reserve(path: Path) -> bool:
    """Make one rank's file. A page that a full disk cannot back would be a bus error, so all are written now."""
    try:
        path.write_bytes(bytes(2 * SLOT_BYTES))
    except OSError:
        with contextlib.suppress(OSError):
            path.write_bytes(b"")
        return False
    return True


class Board:
    """Each rank has two slots, used in turn: nobody starts a round before all have read the last but one.

    Every tensor here is flat. `longest` is the most elements that any rank has for any other.
    """

    def __init__(self, paths: Sequence[Path], rank: int, meet: Callable[[], None]) -> None:
        self.sent_bytes = 0  # that other ranks have read
        self._rank = rank
        self._others = [other for other in range(len(paths)) if other != rank]
        self._meet = meet
        self._turn = 0
        self._fence = threading.Lock()
        with torch.inference_mode(False):
            self._slots = [torch.frombuffer(_mapped(path), dtype=torch.uint8).view(2, -1) for path in paths]

    def add_up(self, terms: Sequence[Tensor], total: Tensor, longest: int) -> None:
        """Every rank has a term for each. `total` gets the sum of those for this one, and may be its own term."""
        length = SLOT_BYTES // len(terms) // _ALIGNMENT * _ALIGNMENT // total.itemsize
        for start in range(0, longest, length):
            slots, stop = self._next_slots(total), start + length
            for other in self._others:
                self._post(slots[self._rank][other * length :], terms[other][start:stop], 1)
            self._wait_for_all()
            so_far, piece, at = terms[self._rank][start:stop], total[start:stop], self._rank * length
            for other in self._others:
                so_far = torch.add(so_far, slots[other][at : at + len(piece)], out=piece)

    def share(self, own: Tensor, everyones: Sequence[Tensor], longest: int) -> None:
        """Fill the other ranks' items of `everyones` with what each of them gives as `own`."""
        length = SLOT_BYTES // own.itemsize
        for start in range(0, longest, length):
            slots, stop = self._next_slots(own), start + length
            self._post(slots[self._rank], own[start:stop], len(self._others))
            self._wait_for_all()
            for other in self._others:
                piece = everyones[other][start:stop]
                piece.copy_(slots[other][: len(piece)])

    def deal(self, pieces: Sequence[Tensor], own: Tensor, source: int) -> None:
        """Fill `own` with this rank's one of the equally long `pieces`, which only `source` gives."""
        length = SLOT_BYTES // len(self._slots) // _ALIGNMENT * _ALIGNMENT // own.itemsize
        for start in range(0, len(own), length):
            slots, stop = self._next_slots(own), start + length
            for other in self._others if self._rank == source else ():
                self._post(slots[source][other * length :], pieces[other][start:stop], 1)
            self._wait_for_all()
            piece, at = own[start:stop], self._rank * length
            piece.copy_(pieces[source][start:stop] if self._rank == source else slots[source][at : at + len(piece)])

    def _next_slots(self, like: Tensor) -> list[Tensor]:
        self._turn ^= 1
        return [slots[self._turn].view(like.dtype) for slots in self._slots]

    def _post(self, slot: Tensor, piece: Tensor, readers: int) -> None:
        slot[: len(piece)].copy_(piece)
        self.sent_bytes += readers * piece.nbytes

    def _wait_for_all(self) -> None:
        self._order_memory()
        self._meet()
        self._order_memory()

    def _order_memory(self) -> None:
        """ARM processors reorder reads and writes, but not across a lock's release and its next acquisition."""
        for _ in range(2):
            with self._fence:
                pass


def _mapped(path: Path) -> mmap.mmap:
    descriptor = os.open(path, os.O_RDWR)
    try:
        return mmap.mmap(descriptor, 0)
    finally:
        os.close(descriptor)
