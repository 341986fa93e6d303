"""CUDA and NCCL report a machine's troubles in their own terms, if at all. Here each gets its cause and its fix."""

import ctypes
import os
import shlex
import shutil
from contextlib import suppress
from typing import NamedTuple

import torch

from abreast._base.frames import printable
from abreast._base.words import amount
from abreast._ops.costs.allocator import ALLOCATOR_VARIABLES

_CHOOSE = "choose other cards with CUDA_VISIBLE_DEVICES"
_WITHOUT_PEERS = "set NCCL_P2P_DISABLE=1, since cards that cannot reach each other's memory are the usual cause"
_NOT_THERE = "invalid device", "no cuda"
_FIXES = {
    "busy or unavailable": f"another process has that card to itself, so end that process, or {_CHOOSE}",
    "out of memory": f"other processes have filled that card, so end them, or {_CHOOSE}",
    **dict.fromkeys(_NOT_THERE, f"that card is not there, so give a smaller -n, or {_CHOOSE}"),
    "no kernel image": f"this build of torch has no kernels for that card, so install another, or {_CHOOSE}",
    "driver": "the NVIDIA driver is too old for this build of torch, so update it, or install a build for its CUDA",
    "/dev/shm": "/dev/shm is too small for NCCL, so enlarge it (docker run --shm-size=8g), or set NCCL_SHM_DISABLE=1",
    "peer access": _WITHOUT_PEERS,
}
NO_ANSWER = f"{_WITHOUT_PEERS}, or NCCL_DEBUG=INFO to see where it stops"
_SHARED_BYTES_PER_CARD = 128 << 20  # NCCL's buffers take some 10 MiB for each channel of each connection


class CardFacts(NamedTuple):
    name: str
    total_bytes: int

    @classmethod
    def of(cls, card: torch.device | int) -> "CardFacts":
        properties = torch.cuda.get_device_properties(card)
        return cls(properties.name, properties.total_memory)

    def __str__(self) -> str:
        return f"{self.name} ({amount(self.total_bytes)})"


def with_fix(trouble: str, error: object) -> str:
    """One sentence. Where the error is not a known one, it is quoted."""
    fix = next((fix for sign, fix in _FIXES.items() if sign in str(error).lower()), None)
    return f"{trouble}: {fix or ' '.join(str(error).split())}"


def is_missing_card(error: str) -> bool:
    return any(sign in error.lower() for sign in _NOT_THERE)


def on_late_allocator(error: BaseException) -> str | None:
    """Torch chooses its allocator as it is loaded, and under `abreast run` that is before the script's first line."""
    if "Allocator backend parsed at runtime" not in str(error):
        return None
    name = next(filter(os.environ.get, ALLOCATOR_VARIABLES), ALLOCATOR_VARIABLES[0])
    setting = printable(shlex.quote(os.environ.get(name, "")))
    return (
        "abreast: the script chooses the allocator's backend, but torch was loaded before it started. "
        f"Set that on the command line: {name}={setting} abreast run ..."
    )


def on_unequal_cards(cards: list[CardFacts]) -> str | None:
    if (other := next((at for at, card in enumerate(cards) if card.name != cards[0].name), None)) is None:
        return None
    return (
        f"the lead has a {cards[0]} and follower {other} a {cards[other]}, and each gets as many rows, so the job has "
        f"the slower one's speed and the smaller one's memory: to avoid that, {_CHOOSE}."
    )


def on_old_driver() -> str | None:
    """NVML counts cards that CUDA cannot use. Asking CUDA would start it, which the script must be the first to do."""
    if torch.version.cuda is None or (driver := _driver_version()) is None:
        return None
    if driver // 1000 >= int(torch.version.cuda.partition(".")[0]):
        return None
    return (
        f"the NVIDIA driver supports CUDA {driver // 1000}.{driver % 1000 // 10} and this torch needs "
        f"{torch.version.cuda}, so the script runs on the CPU: update the driver, or install a torch built for it."
    )


def _driver_version() -> int | None:
    version = ctypes.c_int()
    with suppress(OSError):
        if not ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)):
            return version.value
    return None


def on_small_shared_memory(cards: int) -> str | None:
    with suppress(OSError):
        if (free := shutil.disk_usage("/dev/shm").free) < cards * _SHARED_BYTES_PER_CARD:
            return (
                f"/dev/shm has only {amount(free)} free, so NCCL does without it, which is slower between cards that "
                "cannot reach each other: enlarge it, as with docker run --shm-size=8g."
            )
    return None
