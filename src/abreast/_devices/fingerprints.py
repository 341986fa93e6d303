"""Ranks whose data or weights differ run the same operators, so only values give them away."""

import math
import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from abreast._frames import Line, user_line

_SAMPLED = 256  # elements of a tensor
_MOST_QUEUED = 64
_TOLERANCE = 1e-5  # unlike processors may round differently

CAUSES = (
    "Something before that differs between processes: a process id, an input made with torch.empty, another thread's "
    "timing, or a draw or a change made under is_lead(). Make it the same on all, or move it into a lead_only function."
)


def _fingerprint(tensor: Tensor) -> Tensor:
    elements = tensor.detach().reshape(-1)
    return elements[:: len(elements) // _SAMPLED | 1].double().abs().cumsum(0).sum()


def checksum(tensor: Tensor) -> int:
    """For a digest, and coarse for that reason."""
    return zlib.crc32(f"{_fingerprint(tensor).item():.3e}".encode())


class Fingerprints:
    """They are compared many at a time, since reading a card's values makes the host wait for it."""

    def __init__(self, exchange: Callable[[list[float]], list[list[float]]]) -> None:
        self._exchange = exchange
        self._queue: list[tuple[Tensor, str, Line]] = []

    def add(self, tensor: Tensor, what: str) -> None:
        self._queue.append((_fingerprint(tensor), what, user_line()))
        if len(self._queue) >= _MOST_QUEUED:
            self.compare()

    def compare(self) -> None:
        queue, self._queue = self._queue, []
        if not queue:
            return
        lead, *others = self._exchange([fingerprint.item() for fingerprint, _, _ in queue])
        for at, (_, what, line) in enumerate(queue):
            for rank, theirs in enumerate(others, 1):
                if not (math.isclose(lead[at], theirs[at], rel_tol=_TOLERANCE) or str(lead[at]) == str(theirs[at])):
                    # No `except Exception` may let the script go on.
                    raise SystemExit(
                        f"abreast: {line}: rank {rank} has other {what} than the lead, so the job was ended.\n{CAUSES}"
                    )


def has_fingerprint(tensor: Tensor) -> bool:
    is_number = tensor.is_floating_point() or tensor.dtype in (torch.int32, torch.int64)
    return is_number and tensor.layout is torch.strided and not tensor.is_meta
