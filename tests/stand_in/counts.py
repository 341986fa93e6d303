"""For a script that runs on the stand-in: what its own process has asked of CUDA."""

import contextlib
import ctypes
from types import SimpleNamespace

_NAMES = "launches", "host_waits", "collectives", "broadcast_bytes", "graph_launches", "captured_collectives"
_NAMES += "bytes_to_card", "bytes_to_host"


@contextlib.contextmanager
def counting():
    """Yields an object that has each count as an attribute, once the block has ended."""
    totals = (ctypes.c_long * len(_NAMES)).in_dll(ctypes.CDLL("libcuda.so.1"), "stand_in_counts")
    before, counts = list(totals), SimpleNamespace()
    yield counts
    vars(counts).update({name: now - then for name, now, then in zip(_NAMES, totals, before, strict=True)})
