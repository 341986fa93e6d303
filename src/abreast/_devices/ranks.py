"""One process for each device. Each runs the whole script, and holds one part."""

import datetime
import os
import pickle
import sys
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from abreast import _torch
from abreast._devices.interface import Devices
from abreast._devices.ledger import RUNNING, Ledger, Note
from abreast._devices.mailbox import MOST_BYTES, Mailbox
from abreast._frames import user_line
from abreast._torch.modes import no_dispatch_modes

T = TypeVar("T")

# The launcher ends a job whose ranks have died or parted, so a rank that waits is waiting for a slow one.
_PATIENCE = datetime.timedelta(days=30)
_SECONDS_FOR_LAUNCHER = 10


def ledger_path(folder: Path) -> Path:
    return folder / "ledger"


def kernel_failure_path(folder: Path, rank: int) -> Path:
    return folder / f"kernel-failure-{rank}"


class Ranks(Devices):
    """The groups are not registered with `torch.distributed`, which therefore looks uninitialised to the script."""

    def __init__(self, folder: Path, rank: int, count: int, *, nccl: bool, description: str) -> None:
        super().__init__(count, (rank,), description)
        self.rank = rank
        self.varying_device = "cuda" if torch.cuda.is_available() else None
        self._folder = folder
        self._process = os.getpid()
        self._ledger = Ledger(ledger_path(folder))
        self._mailbox = Mailbox(folder / "mail", rank, count)
        store = dist.FileStore(str(folder / "store"), count)
        groups: Any = dist
        self._on_cpu = self._on_card = groups.ProcessGroupGloo(dist.PrefixStore("cpu", store), rank, count, _PATIENCE)
        if nccl:
            self._on_card = groups.ProcessGroupNCCL(dist.PrefixStore("cuda", store), rank, count, _PATIENCE)

    @property
    def can_meet(self) -> bool:
        """Whether the other ranks pass this point in the same order. On CUDA, backward has a thread of its own."""
        in_step = threading.current_thread() is threading.main_thread() or _torch.backward_id() >= 0
        return in_step and os.getpid() == self._process

    def all_reduce(self, parts: Sequence[Tensor]) -> Callable[[], object]:
        if parts[0].is_meta:
            return lambda: None
        part = torch.view_as_real(parts[0]) if parts[0].is_complex() else parts[0]
        number = self._note(f"sum {part.numel()} {part.dtype}")
        if part.is_cpu and 0 < part.nbytes <= MOST_BYTES:
            torch.sum(self._mail(number, part), 0, out=part)
            return lambda: None
        return self._start(number, part, lambda group: group.allreduce([part]))

    def all_gather(self, parts: Sequence[Tensor], lengths: Sequence[int]) -> Sequence[Tensor]:
        own, longest = parts[0], max(lengths)
        if own.is_meta:
            return [own.new_empty(length) for length in lengths]
        number = self._note(f"gather {lengths} {own.dtype}")
        if len(own) < longest:  # gloo takes only equal lengths
            own = torch.cat([own, own.new_zeros(longest - len(own))])
        if own.is_cpu and 0 < own.nbytes <= MOST_BYTES:
            pieces = list(self._mail(number, own))
        else:
            pieces = [torch.empty_like(own) for _ in lengths]
            self._start(number, own, lambda group: group.allgather([pieces], [own]))()
        return [piece[:length] for piece, length in zip(pieces, lengths, strict=True)]

    def take_leads(self, whole: Tensor) -> None:
        if self.can_meet:
            memory = whole.view(-1).view(torch.uint8)
            self._start(self._note(f"broadcast {len(memory)}"), memory, lambda group: group.broadcast([memory]))()

    def exchange(self, value: T) -> list[T]:
        """Every rank's value. No rank returns before all have arrived."""
        own = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        lengths = self.all_gather([own.new_tensor([len(own)], dtype=torch.int64)], [1] * self.count)
        return [pickle.loads(piece.numpy().tobytes()) for piece in self.all_gather([own], list(map(int, lengths)))]

    def kernel_failed(self, operator: str, error: Exception) -> None:
        # If the script catches an error that only this rank had, the next collective ends the job.
        self.digest += 1
        text = f"{user_line()}: {operator} raised {type(error).__name__}: {error}"
        kernel_failure_path(self._folder, self.rank).write_text(text, errors="replace")

    def finish(self, status: int) -> bool:
        """Wait until every rank has ended or gone another way. Returns whether all ended alike."""
        number = self._ledger.write(self.rank, Note(0, status, ""))
        deadline = time.monotonic() + _SECONDS_FOR_LAUNCHER if status and self.rank == 0 else float("inf")
        while time.monotonic() < deadline:
            ended = self._ledger.endings()
            if all(rank in ended or self._ledger.latest(rank) >= number for rank in range(self.count)):
                break
            time.sleep(0.005)
        agreed = len(self._ledger.read(number)) == self.count and self._ledger.agrees(number)
        if agreed and self._on_card is not self._on_cpu:
            self._on_card.shutdown()
        return agreed

    def _note(self, collective: str) -> int:
        line = user_line()
        if not self.can_meet:
            raise RuntimeError(
                f"{line}: a split tensor was read in another thread or a worker process, where its parts cannot be "
                "gathered. Hand over abreast.whole(tensor), or tensor.item(), from the main thread."
            )
        self.digest = zlib.crc32(f"{self.digest} {collective}".encode())
        return self._ledger.write(self.rank, Note(self.digest, RUNNING, f"{line.file}:{line.number}"))

    def _check(self, number: int) -> None:
        if not self._ledger.agrees(number):
            _give_up("the ranks have parted")

    def _mail(self, number: int, own: Tensor) -> Tensor:
        """Every rank's flat tensor, stacked."""
        letters = self._mailbox.exchange(own.view(torch.uint8).numpy().tobytes())
        self._check(number)
        return torch.frombuffer(bytearray().join(letters), dtype=own.dtype).view(self.count, *own.shape)

    def _start(self, number: int, tensor: Tensor, collective: Callable[[Any], Any]) -> Callable[[], None]:
        try:
            group = self._on_card if tensor.is_cuda else self._on_cpu
            with no_dispatch_modes():  # gloo's threads would inherit those of virtual GPUs
                work = collective(group)
        except RuntimeError as error:
            _give_up(f"a collective could not start: {error}")

        def wait() -> None:
            try:
                work.wait()
            except RuntimeError as error:
                _give_up(f"a collective failed: {error}")
            self._check(number)

        return wait


def _give_up(message: str) -> NoReturn:
    """The script must not catch this and go on alone. The launcher usually knows the cause, and ends the job first."""
    sys.stdout.flush()
    time.sleep(_SECONDS_FOR_LAUNCHER)
    print(f"abreast: {user_line()}: {message}", file=sys.stderr, flush=True)
    os._exit(1)
