"""Tensors travel by torch.distributed: NCCL between cards, and gloo otherwise.

The groups are not registered, so `torch.distributed` looks uninitialised to the script. Each method returns a builtin
that starts its collective: the lead calls it in the same breath as it tells the followers to.
"""

import ctypes
import datetime
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from abreast._base.simulated import Simulated
from abreast._comm.card_progress import CardProgress, key_of_progress
from abreast._comm.parcels import bytes_of
from abreast._comm.recording import TransferRecorder
from abreast._torch import collectives

SECONDS_TO_JOIN = 600
LEAD = 0

Start = Callable[[], Any]

_LARGE_BYTES = 16 << 20  # NCCL chooses other algorithms, and more channels, than for small tensors
# The lead notices a follower that has died or stalled, and may itself be suspended for as long as its user likes.
_PATIENCE = datetime.timedelta(days=30)
# Otherwise NCCL's watchdog would kill the lead, before the script could save its weights.
_LEFT_TO_THE_LEAD = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
}


class StoreAddress(NamedTuple):
    host: str
    port: int
    prefix: str  # torchrun's store outlives a restart

    def connect(self) -> dist.Store:
        store = dist.TCPStore(self.host, self.port, timeout=datetime.timedelta(seconds=SECONDS_TO_JOIN))
        return dist.PrefixStore(self.prefix, store)


class Groups:
    of_follower: ClassVar["Groups"]  # in a follower's process

    def __init__(self, store: dist.Store, device: int, count: int, *, nccl: bool) -> None:
        self.nccl = nccl
        # NCCL cannot end while a CUDA graph holds its kernels.
        self.destroy_graphs: Callable[[], object] = lambda: None
        self._store, self._device, self._count = store, device, count
        self._gloo = collectives.gloo_group(dist.PrefixStore("cpu", store), device, count, _PATIENCE)
        self._on_cards: Any = None
        self._was_aborted, self._abort_flag = torch.tensor([False], device="cpu"), memoryview(bytearray(1))
        self._progress: CardProgress | None = None

    def connect_cards(self, card: torch.device) -> None:
        """NCCL connects each algorithm, and each pair of cards, when it first needs to. This makes it do all that.

        Otherwise a link could fail, or its buffers find no room, in the middle of the first backward.
        """
        torch.cuda.set_device(card)
        os.environ.update(_LEFT_TO_THE_LEAD)
        store = dist.PrefixStore("cuda", self._store)
        self._on_cards = collectives.nccl_group(store, self._device, self._count, _PATIENCE)
        self._was_aborted = self._was_aborted.pin_memory()
        self._abort_flag = bytes_of(self._was_aborted)  # whoever sets it must not have to wait for the card
        term = torch.tensor([1], dtype=torch.float32, device=card)
        pieces = [torch.empty_like(term) for _ in range(self._count * (self._device == LEAD))]
        for start in (self.gather(pieces, term), self.scatter(pieces, term), self.sum(term, everywhere=True)):
            start().wait()
        if term.item() != self._count:
            raise RuntimeError("a sum came out wrong, as it can where peer access is broken")
        if Simulated.current is None:  # a virtual card has nothing more to connect, and would count the memory
            self._connect_for_large_tensors(card)
        if self._device != LEAD:
            self._progress = CardProgress(self._store, self._device)
            self._progress.start()

    def _connect_for_large_tensors(self, card: torch.device) -> None:
        share = _LARGE_BYTES // torch.float32.itemsize // self._count
        large = torch.zeros(share * self._count, dtype=torch.float32, device=card)
        self.sum(large, everywhere=True)().wait()
        self.swap(large, [[share] * self._count] * self._count)[0]().wait()
        self.join_shares(large[:share], share)[0]().wait()
        torch.cuda.current_stream().synchronize()

    def collectives_reached(self, device: int) -> int:
        return int(self._store.get(key) if self._store.check([key := key_of_progress(device)]) else 0)

    def have_cards_failed(self) -> bool:
        return (on_cards := self._on_cards) is not None and on_cards.get_error().name != "SUCCESS"

    def zeros_if_aborted(self, total: Tensor) -> Tensor:
        """An aborted collective leaves garbage, which a queued optimizer step would put in the weights.

        The card reads the flag only once it gets here, so the host need not wait.
        """
        if not self.is_on_streams(total):
            return total
        if TransferRecorder.current is not None:
            return TransferRecorder.current.call_in_place(self._zero_if_aborted, total)
        return self._zero_if_aborted(total)

    def _zero_if_aborted(self, total: Tensor) -> Tensor:
        return total.masked_fill_(self._was_aborted.to(total.device, non_blocking=True), 0)

    def is_on_streams(self, tensor: Tensor) -> bool:
        """Whether waiting for its collectives only orders CUDA streams, and never blocks the host."""
        return self.nccl and tensor.is_cuda

    def sum(self, term: Tensor, *, everywhere: bool) -> Start:
        """In place, and otherwise only on the lead."""
        group, term = self._of(term), torch.view_as_real(term) if term.is_complex() else term
        return functools.partial(group.allreduce, term) if everywhere else functools.partial(group.reduce, term, LEAD)

    def gather(self, pieces: Sequence[Tensor], own: Tensor) -> Start:
        """Only the lead gives `pieces`, here and in `scatter`."""
        outputs = [list(pieces)] if pieces else []
        return functools.partial(self._of(own).gather, outputs, [own], _from_lead(collectives.GatherOptions()))

    def scatter(self, pieces: Sequence[Tensor], own: Tensor) -> Start:
        inputs = [list(pieces)] if pieces else []
        return functools.partial(self._of(own).scatter, [own], inputs, _from_lead(collectives.ScatterOptions()))

    def broadcast(self, memory: Tensor) -> Start:
        return functools.partial(self._of(memory).broadcast, memory, LEAD)

    def join_shares(self, share: Tensor, longest: int) -> tuple[Start, Tensor]:
        """Also returns the flat tensor that will hold everyone's share, each padded to this length."""
        own, joined = padded(share, longest).view(torch.uint8), share.new_empty(longest * self._count)
        return collectives.gather_into(self._of(share), joined.view(torch.uint8), own), joined

    def gather_rows(self, own: Tensor) -> tuple[Start, Tensor]:
        """Also returns the matrix that will have every device's flat tensor as a row."""
        rows = own.new_empty(self._count * own.shape[0])
        gather = collectives.gather_now if self.is_on_streams(own) else collectives.gather_into
        return gather(self._of(own), rows, own), rows.view(self._count, -1)

    def share_sum(self, term: Tensor) -> tuple[Start, Tensor]:
        """Likewise for the rows that add up to this device's share of the sum of everyone's flat term."""
        longest = share_length(len(term), self._count)
        sent = padded(term, longest * self._count)
        if self.is_on_streams(term) and term.itemsize > 2:
            total = term.new_empty(1, longest)
            return collectives.scatter_sum(self._of(term), total, sent), total
        # NCCL would add half-precision terms in their own type, and gloo's way sends twice as much.
        received = term.new_empty(self._count, longest)
        as_bytes = received.view(-1).view(torch.uint8), sent.view(torch.uint8)
        return functools.partial(self._of(term).alltoall_base, *as_bytes, [], []), received

    def swap(self, sent: Tensor, lengths: Sequence[Sequence[int]]) -> tuple[Start, Tensor]:
        """Likewise for what arrives here, if device a sends `lengths[a][b]` elements to device b."""
        to_each = [length * sent.itemsize for length in lengths[self._device]]
        from_each = [each[self._device] * sent.itemsize for each in lengths]
        received = sent.new_empty(sum(from_each) // sent.itemsize)
        as_bytes = received.view(torch.uint8), sent.view(torch.uint8)
        return functools.partial(self._of(sent).alltoall_base, *as_bytes, from_each, to_each), received

    def abort_cards(self) -> None:
        """Free a card whose kernel waits for a follower that is gone."""
        if (on_cards := self._on_cards) is not None:
            self._abort_flag[0] = 1
            self.destroy_graphs()
            on_cards.abort()

    def close_cards(self) -> None:
        on_cards, self._on_cards = self._on_cards, None
        if on_cards is not None:
            self.destroy_graphs()
            on_cards.shutdown()

    def close(self) -> None:
        """Only gloo's destructor waits for its threads. One that frees a tensor while Python exits would abort it."""
        self._gloo = None

    def abandon(self) -> None:
        """Where the destructors would wait for ever: in a forked child, which lacks the threads, or on a cut link."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._gloo, self._on_cards, self._store)))
        self._gloo = self._on_cards = None

    def before_collective_on_card(self) -> None:
        """Let a follower note how far its card has come. All the collectives of a replay count as one."""
        if self._progress is not None:
            self._progress.before_collective()

    def group(self, *, is_on_streams: bool) -> Any:
        return self._on_cards if is_on_streams else self._gloo

    def _of(self, tensor: Tensor) -> Any:
        if is_on_streams := self.is_on_streams(tensor):
            self.before_collective_on_card()
        group = self.group(is_on_streams=is_on_streams)
        return group if TransferRecorder.current is None else TransferRecorder.current.watching(group)


def _from_lead(options: Any) -> Any:
    options.rootRank = LEAD
    return options


def share_length(length: int, count: int) -> int:
    """Each device's share of a flat tensor is this long, as far as the tensor goes."""
    return -(-length // count)


def padded(tensor: Tensor, length: int) -> Tensor:
    """gloo and NCCL take only equal lengths."""
    return tensor if len(tensor) == length else torch.cat([tensor, tensor.new_zeros(length - len(tensor))])
