"""One process for each device. Each runs the whole script, and holds one part."""

import contextlib
import datetime
import os
import pickle
import threading
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic, sleep
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from abreast import _torch
from abreast._devices.board import Board, reserve
from abreast._devices.decisions import Decisions
from abreast._devices.fingerprints import Fingerprints, checksum, has_fingerprint
from abreast._devices.interface import Devices
from abreast._devices.ledger import RUNNING, Field, Ledger, Note
from abreast._devices.links import star
from abreast._devices.mailbox import MOST_BYTES, Mailbox
from abreast._devices.network import Network
from abreast._frames import user_line
from abreast._torch.collectives import gather_into, scatter_sum
from abreast._torch.modes import no_dispatch_modes

T = TypeVar("T")

# The launcher ends a job whose ranks have died, stalled or parted, so a rank that waits is waiting for a slow one.
_PATIENCE = datetime.timedelta(days=30)
_GLANCE = datetime.timedelta(seconds=0.2)
_SECONDS_FOR_LAUNCHER = 10
_MOST_CALL_OFFS = 20


class CalledOff(SystemExit):
    """Unwinds the lead's script, through its `finally` blocks, when the job cannot go on."""


def ledger_path(folder: Path) -> Path:
    return folder / "ledger"


def kernel_failure_path(folder: Path, rank: int) -> Path:
    return folder / f"kernel-failure-{rank}"


class Ranks(Devices):
    """The groups are not registered with `torch.distributed`, which therefore looks uninitialised to the script."""

    def __init__(self, folder: Path, rank: int, network: Network, *, nccl: bool, description: str) -> None:
        count = network.ranks
        super().__init__(count, (rank,), description)
        self.rank = rank
        self.network = network
        self.folder = folder
        self.varying_device = "cuda" if torch.cuda.is_available() else None
        self.is_alone = False  # whether the main thread is doing something that the other ranks are not
        self.has_left = False  # whether its script has ended, or been called off
        self.is_in_collective = False  # whether it waits in one, which a signal must not tear it out of
        self.before_collective: Callable[[], None] = lambda: None
        self.ledger = Ledger(ledger_path(folder))
        self.fingerprints = Fingerprints(self.exchange)
        self._process = os.getpid()
        self._call_offs = 0
        self._unfinished: set[int] = set()  # gloo's collectives that were started, and not seen to end
        self._mailbox = None if network.has_nodes else Mailbox(folder / "mail", rank, count, self._keep_waiting)
        self._board = self._open_board()
        store = network.store(folder)
        links = star(dist.PrefixStore("ranks", store), rank, range(count), network.address, network.secret)
        self.decisions = Decisions(rank, links, self.ledger)
        groups: Any = dist
        self._on_cpu = self._on_card = groups.ProcessGroupGloo(dist.PrefixStore("cpu", store), rank, count, _PATIENCE)
        if nccl:
            self._on_card = groups.ProcessGroupNCCL(dist.PrefixStore("cuda", store), rank, count, _PATIENCE)

    @property
    def is_own_process(self) -> bool:
        """False in a process that the script has forked."""
        return os.getpid() == self._process

    @property
    def can_meet(self) -> bool:
        """Whether the other ranks pass this point in the same order. On CUDA, backward has a thread of its own."""
        in_step = threading.current_thread() is threading.main_thread() or _torch.backward_id() >= 0
        return in_step and not self.is_alone and self.is_own_process

    @property
    def shared_bytes(self) -> int:
        """How much the other ranks have read from this one through shared memory."""
        return sum(each.sent_bytes for each in (self._mailbox, self._board) if each is not None)

    def share_length(self, length: int) -> int:
        """Each rank's share of a flat tensor is this long, as far as the tensor goes."""
        return -(-length // self.count)

    def shares(self, whole: Tensor) -> list[Tensor]:
        length = self.share_length(len(whole))
        return [whole[rank * length : (rank + 1) * length] for rank in range(self.count)]

    def all_reduce(self, parts: Sequence[Tensor]) -> Callable[[], object]:
        if parts[0].is_meta:
            return lambda: None
        part = torch.view_as_real(parts[0]) if parts[0].is_complex() else parts[0]
        number = self._note(f"sum {part.numel()} {part.dtype}")
        if self._fits_mail(part):
            torch.sum(self._mail(number, part), 0, out=part)
            return lambda: None
        if (board := self._board_for(part)) is None:
            return self._start(number, part, lambda group: group.allreduce([part]))
        # Every core has a rank to run, so there would be nothing to gain from adding in the background.
        shares = self.shares(part.view(-1))
        board.add_up(shares, shares[self.rank], len(shares[0]))
        board.share(shares[self.rank], shares, len(shares[0]))
        self._check(number)
        return lambda: None

    def share_of_sum(self, term: Tensor) -> Tensor:
        """This rank's share of the sum of every rank's flat term, which stays as it is."""
        number = self._note(f"share of sum {len(term)} {term.dtype}")
        terms, length = self.shares(term), self.share_length(len(term))
        total = term.new_empty(length)
        if (board := self._board_for(term)) is not None:
            board.add_up(terms, total[: len(terms[self.rank])], length)
            self._check(number)
        elif term.is_cuda and self._on_card is not self._on_cpu:
            self._start(number, term, lambda group: scatter_sum(group, total, _padded(term, length * self.count)))()
        else:  # gloo's own way is an all-reduce, which sends twice as much
            sent, received = _padded(term, length * self.count), term.new_empty(length * self.count)
            self._start(number, term, lambda group: group.alltoall_base(received, sent, [], []))()
            torch.sum(received.view(self.count, length), 0, out=total)
        return total[: len(terms[self.rank])]

    def join_shares(self, share: Tensor, length: int) -> Tensor:
        """The flat tensor, of this length, of which every rank has its share."""
        number = self._note(f"join {length} {share.dtype}")
        longest = self.share_length(length)
        if (board := self._board_for(share)) is not None:
            shares = self.shares(whole := share.new_empty(length))
            board.share(shares[self.rank].copy_(share), shares, longest)
            self._check(number)
        else:
            own, whole = _padded(share, longest).view(torch.uint8), share.new_empty(longest * self.count)
            self._start(number, share, lambda group: gather_into(group, whole.view(torch.uint8), own))()
        return whole if len(whole) == length else whole[:length].clone()

    def all_gather(self, parts: Sequence[Tensor], lengths: Sequence[int]) -> Sequence[Tensor]:
        own, longest = parts[0], max(lengths)
        if own.is_meta:
            return [own.new_empty(length) for length in lengths]
        number = self._note(f"gather {lengths} {own.dtype}")
        own = _padded(own, longest)
        if self._fits_mail(own):
            pieces = list(self._mail(number, own))
        elif (board := self._board_for(own)) is not None:
            pieces = [own if rank == self.rank else own.new_empty(length) for rank, length in enumerate(lengths)]
            board.share(parts[0], pieces, longest)
            self._check(number)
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

    def broadcast(self, data: bytes | None, source: int) -> bytes:
        """What the rank `source` gives."""
        lengths = self.all_gather([torch.tensor([len(data or b"")], device="cpu")], [1] * self.count)
        memory = torch.frombuffer(bytearray(data or int(lengths[source])), dtype=torch.uint8)
        number = self._note(f"broadcast from {source}")
        if self._fits_mail(memory):
            memory = self._mail(number, memory)[source]
        elif (board := self._board_for(memory)) is not None:
            given = [memory if rank == source else memory[:0] for rank in range(self.count)]
            board.share(given[self.rank], given, len(memory))
            self._check(number)
        else:
            self._start(number, memory, lambda group: group.broadcast(memory, source))()
        return memory.numpy().tobytes()

    def scatter(self, pieces: Sequence[Tensor], own: Tensor, source: int) -> None:
        """Fill `own` with this rank's one of the equally long `pieces`, which only `source` gives."""
        number = self._note(f"scatter {len(own)} from {source}")
        if (board := self._board_for(own)) is not None:
            board.deal(pieces, own, source)
            self._check(number)
        else:
            self._start(number, own, lambda group: group.scatter(own, list(pieces), source))()

    def note_values(self, tensor: Tensor, *, is_first: bool) -> None:
        if has_fingerprint(tensor) and is_first:
            self.digest += checksum(tensor)
        elif has_fingerprint(tensor) and self.can_meet:
            self.fingerprints.add(tensor, "inputs")

    def kernel_failed(self, operator: str, error: Exception) -> None:
        # If the script catches an error that only this rank had, the next collective ends the job.
        self.digest += 1
        text = f"{user_line()}: {operator} raised {type(error).__name__}: {error}"
        with contextlib.suppress(OSError):  # a full disk must not take the place of the script's error
            kernel_failure_path(self.folder, self.rank).write_text(text, errors="replace")

    def finish(self, status: int) -> bool:
        """Wait until every rank has ended or gone another way. Returns whether all ended alike."""
        self.has_left = True
        number = self.ledger.write(self.rank, Note(0, status, ""))
        deadline = monotonic() + _SECONDS_FOR_LAUNCHER if status and self.rank == 0 else float("inf")
        while monotonic() < deadline and not self.ledger.is_called_off:
            ended = self.ledger.endings()
            if all(rank in ended or self.ledger.latest(rank) >= number for rank in range(self.count)):
                break
            self.ledger.bump(self.rank, Field.WAITING)
            sleep(0.005)
        agreed = len(self.ledger.read(number)) == self.count and self.ledger.agrees(number)
        if agreed and self._on_card is not self._on_cpu:
            self._on_card.shutdown()
        if agreed or not self._unfinished:  # else it could wait for ever
            self._end_gloo()
        return agreed

    def leave(self) -> NoReturn:
        """Stop the script, now that the launcher has called the job off and has said why."""
        self.has_left = True
        self._call_offs += 1
        if self.rank or self._call_offs > _MOST_CALL_OFFS:  # a bare `except` in a loop would go on for ever
            os._exit(1)
        self.ledger.bump(self.rank, Field.INTERRUPTED)
        raise CalledOff(1)

    def _end_gloo(self) -> None:
        """Only the group's destructor waits for its threads, so nothing else may keep the group.

        A thread that frees the tensors of its last collective while Python shuts down aborts the process.
        """
        self._on_card = None if self._on_card is self._on_cpu else self._on_card
        self._on_cpu = None

    def _leave_if_called_off(self) -> None:
        if self.ledger.is_called_off:
            self.leave()

    def _keep_waiting(self) -> None:
        self._leave_if_called_off()
        self.ledger.bump(self.rank, Field.WAITING)

    def _note(self, collective: str) -> int:
        line = user_line()
        if self.is_alone and threading.current_thread() is threading.main_thread():
            raise RuntimeError(
                f"{line}: a split tensor was read by the lead alone, which cannot gather its parts. "
                "Pass it to the lead_only function as an argument."
            )
        if not self.can_meet:
            raise RuntimeError(
                f"{line}: a split tensor was read in another thread or a worker process, where its parts cannot be "
                "gathered. Hand over abreast.whole(tensor), or tensor.item(), from the main thread."
            )
        self._leave_if_called_off()
        self.before_collective()
        self.digest += self.is_in_collective  # an error has torn this rank out of the last one
        self.is_in_collective = True
        self.digest = zlib.crc32(f"{self.digest} {collective}".encode())
        return self.ledger.write(self.rank, Note(self.digest, RUNNING, f"{line.file}:{line.number}"))

    def _check(self, number: int) -> None:
        if not self.ledger.agrees(number):
            self._give_up("the ranks have parted")
        self.is_in_collective = False

    def _open_board(self) -> Board | None:
        """Only if there is room for every rank's slots."""
        if self._mailbox is None or self.count == 1:
            return None
        paths = [self.folder / f"board-{rank}" for rank in range(self.count)]
        has_room = self._mailbox.exchange(b"+" * reserve(paths[self.rank]))
        return Board(paths, self.rank, self._meet_at_board) if all(has_room) else None

    def _board_for(self, tensor: Tensor) -> Board | None:
        return self._board if tensor.is_cpu else None

    def _meet_at_board(self) -> None:
        """Ranks that have parted would disagree on the number of rounds, so every round is checked."""
        assert self._mailbox is not None
        letter = f"{self.ledger.latest(self.rank)} {self.digest}".encode()
        if any(other != letter for other in self._mailbox.exchange(letter)):
            self._give_up("the ranks have parted")

    def _fits_mail(self, tensor: Tensor) -> bool:
        return self._mailbox is not None and tensor.is_cpu and 0 < tensor.nbytes <= MOST_BYTES

    def _mail(self, number: int, own: Tensor) -> Tensor:
        """Every rank's flat tensor, stacked."""
        assert self._mailbox is not None
        letters = self._mailbox.exchange(own.view(torch.uint8).numpy().tobytes())
        if any(self.ledger.latest(rank) < number for rank in range(self.count)):  # it is still at the board
            self._give_up("the ranks have parted")
        self._check(number)
        return torch.frombuffer(bytearray().join(letters), dtype=own.dtype).view(self.count, *own.shape)

    def _start(self, number: int, tensor: Tensor, collective: Callable[[Any], Any]) -> Callable[[], None]:
        if self._on_cpu is None:
            raise RuntimeError(f"{user_line()}: a split tensor was read after the script's end, too late to gather it.")
        is_gloos = not tensor.is_cuda or self._on_card is self._on_cpu
        try:
            with no_dispatch_modes():  # gloo's threads would inherit those of virtual GPUs
                work = collective(self._on_cpu if is_gloos else self._on_card)
        except RuntimeError as error:
            self._give_up(f"a collective could not start: {error}")
        self.is_in_collective = False
        if is_gloos:
            self._unfinished.add(number)

        def wait() -> None:
            self.is_in_collective = True
            # gloo would wait for ever on a link that is cut. NCCL's `wait` only orders streams.
            while is_gloos and not work.is_completed():
                self._keep_waiting()
                with contextlib.suppress(RuntimeError):
                    work.wait(_GLANCE)
            self._unfinished.discard(number)
            failure = None
            try:
                work.wait()
            except RuntimeError as error:
                failure = f"a collective failed: {error}"
            if failure is not None:  # out here, so that the script's end is not put down to gloo's error
                self._give_up(failure)
            self._check(number)

        return wait

    def _give_up(self, message: str) -> NoReturn:
        """The script must not go on alone. The launcher usually knows the cause, and calls the job off."""
        deadline = monotonic() + _SECONDS_FOR_LAUNCHER
        while monotonic() < deadline:
            self._leave_if_called_off()
            sleep(0.01)
        os.write(2, f"abreast: {user_line()}: {message}\n".encode(errors="replace"))
        os._exit(1)


def _padded(tensor: Tensor, length: int) -> Tensor:
    """gloo and NCCL take only equal lengths."""
    return tensor if len(tensor) == length else torch.cat([tensor, tensor.new_zeros(length - len(tensor))])
