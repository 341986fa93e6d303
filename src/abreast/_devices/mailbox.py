"""Small collectives on the CPU, through shared memory.

While every core computes, gloo's threads take a millisecond or two to be scheduled. BatchNorm would pay that twice
in each layer.
"""

import mmap
import os
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from time import monotonic, sleep

MOST_BYTES = 1 << 16
_HEADER = struct.Struct("qqI")  # the round, the letter's length, its checksum
_SLOT = _HEADER.size + MOST_BYTES
_SPIN_SECONDS = 0.02


class Mailbox:
    """Each rank has two slots, used in turn: nobody starts a round before all have read the last but one."""

    def __init__(self, path: Path, rank: int, count: int, while_waiting: Callable[[], None]) -> None:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT)
        try:
            # A page that a full disk cannot back would be a bus error, and days into the job.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(descriptor, 2 * rank * _SLOT, 2 * _SLOT)
            os.ftruncate(descriptor, 2 * count * _SLOT)
            self._memory = mmap.mmap(descriptor, 0)
        finally:
            os.close(descriptor)
        self.sent_bytes = 0  # that other ranks have read
        self._rank = rank
        self._count = count
        self._round = 0
        self._while_waiting = while_waiting

    def exchange(self, letter: bytes) -> list[bytes]:
        """Every rank's letter, once all have posted theirs."""
        self._round += 1
        self.sent_bytes += (self._count - 1) * len(letter)
        at = self._slot(self._rank)
        self._memory[at + _HEADER.size : at + _HEADER.size + len(letter)] = letter
        self._memory[at : at + _HEADER.size] = _HEADER.pack(self._round, len(letter), zlib.crc32(letter))
        return [letter if rank == self._rank else self._receive(rank) for rank in range(self._count)]

    def _receive(self, rank: int) -> bytes:
        at, sleep_from = self._slot(rank), monotonic() + _SPIN_SECONDS
        while True:
            posted, length, checksum = _HEADER.unpack_from(self._memory, at)
            if posted == self._round:
                letter = self._memory[at + _HEADER.size : at + _HEADER.size + length]
                if zlib.crc32(letter) == checksum:  # some processors show the header before the letter
                    return letter
            if monotonic() < sleep_from:
                os.sched_yield()
            else:
                self._while_waiting()
                sleep(0.0005)

    def _slot(self, rank: int) -> int:
        return (2 * rank + self._round % 2) * _SLOT
