"""A file that is mapped privately reads as ordinary memory, and Linux tells which of its pages have been written."""

import mmap
import os
from pathlib import Path

import torch
from torch import Tensor

_PAGES = Path("/proc/self/pagemap")
_ENTRY_BYTES = 8
_PRESENT, _SWAPPED, _OF_A_FILE = 0x80, 0x40, 0x20  # in an entry's last byte
_UNWRITTEN = bytes(flags for flags in range(256) if flags & _OF_A_FILE or not flags & (_PRESENT | _SWAPPED))


def can_tell_writes() -> bool:
    return os.access(_PAGES, os.R_OK)


def mapped_privately(descriptor: int, like: Tensor) -> Tensor:
    """Return the dense tensor that a file holds. What is written to it stays in this process."""
    memory = mmap.mmap(descriptor, like.nbytes, access=mmap.ACCESS_COPY)
    return torch.frombuffer(memory, dtype=like.dtype).as_strided(like.shape, like.stride())


def was_written(address: int, nbytes: int) -> bool:
    """Whether anything at all has written to this stretch of a private mapping."""
    with _PAGES.open("rb") as entries:
        entries.seek(address // mmap.PAGESIZE * _ENTRY_BYTES)
        flags = entries.read(-(-nbytes // mmap.PAGESIZE) * _ENTRY_BYTES)[_ENTRY_BYTES - 1 :: _ENTRY_BYTES]
    return bool(flags.translate(None, _UNWRITTEN))
