"""The devices of `abreast run`, as the lead sees them. It holds the first part of each split tensor itself.

The lead does all the planning. For each other part it has a follower run a *routine*: a function, sent once, that takes
the follower's number and a row of arguments, and returns the tensors to keep.
"""

import functools
import operator
import os
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast._base.dtypes import summed_as
from abreast._base.frames import user_line
from abreast._base.order import ORDER
from abreast._comm import copies
from abreast._comm import instructions as code
from abreast._comm.capture import Capture
from abreast._comm.card_start import start_cards
from abreast._comm.devices import Devices, Pooling
from abreast._comm.groups import Groups, padded
from abreast._comm.instructions import Fault, Remote
from abreast._comm.mirrors import Mirrors, Source
from abreast._comm.parcels import pickled, with_memory
from abreast._comm.recording import TransferRecorder, fits_reply
from abreast._comm.stream import Exchange, Stream, enter
from abreast._comm.transfers import Joining, NarrowSum, Sharing, Sum, Swapping, Transfer, tensor_of
from abreast._torch.settings import kernel_settings

Routine = Callable[..., Sequence[Tensor]]

_AS_THEY_ARE = frozenset({int, float, bool, str, bytes, complex, type(None)})
_CONSTANTS = frozenset({torch.dtype, torch.layout, torch.memory_format})
# A script may set these before its first use of a card.
_VARIABLES = ("PYTORCH_", "CUBLAS", "CUDNN_", "TORCH_", "NCCL_", "NVIDIA_TF32", "CUDA_", "TRITON_")
_pickled_constant = functools.lru_cache(maxsize=None, typed=True)(pickled)


class Packed(NamedTuple):
    """A whole tensor in a row, as it was when `Mirrors.argument` was asked."""

    argument: tuple[Any, ...]


class Followers(Devices):
    def __init__(self, stream: Stream, groups: Groups, description: str) -> None:
        super().__init__(1 + len(stream.devices), (0,), description)
        self.followers = self
        self.stream = stream
        self.mirrors = Mirrors(stream, groups, self._on_home_card)
        self.manner: Callable[[], Any] = tuple  # what else a follower needs to know of each call, under --fit
        self.have_extension = False  # all of them, and the lead's own
        self.outlet: Any = None  # the extension's end of the stream
        self.shares_process = False  # with other work, as in a notebook, where the script sees every card
        self.keep_gradients = True  # which is of use only if they repeat an optimizer's step
        self.may_settings_have_changed = True
        self._settings: object = None  # as the followers were last told
        self._halfway: list[weakref.ref[NarrowSum]] = []
        self.groups = groups
        self._process = os.getpid()
        self._environment = stream.crew.environment
        self._routines: weakref.WeakKeyDictionary[Routine | Pooling, Remote] = weakref.WeakKeyDictionary()

    @property
    def are_reachable(self) -> bool:
        return os.getpid() == self._process

    @property
    def can_repeat(self) -> bool:
        is_free = self.manner is tuple and not Capture.is_under_way
        return self.are_alike and is_free and self.stream.is_sound and self.are_reachable

    def can_cut(self, tensor: Tensor) -> bool:
        return tensor.is_cuda or (tensor.is_cpu and not self.shares_process)

    def has_card(self, index: int) -> bool:
        return self.shares_process

    def run(
        self,
        routine: Routine,
        row: Sequence[Any],
        results: int = 0,
        written: Sequence[Remote | None] = (),
        then: Callable[[], Any] | None = None,
        *,
        names_line: bool = True,
    ) -> tuple[list[Remote], Any]:
        """Returns the followers' results, and that of `then`, which is the lead's own share of the work.

        In the row, a `Remote` stands for what it holds, and a tensor for its mirror. A follower's error names the
        user's line only with `names_line`, since finding that takes longer than launching a kernel.
        """
        held: list[Remote] = []
        with ORDER:
            remotes, call = self._call(routine, row, results, held, written, names_line)
            try:
                own = self.stream.put(code.RUN, *call, then=then or tuple)
            except Exception:
                self.stream.forgive(has_lead_failed=True)
                raise
        return remotes, own

    def run_pooling(
        self, routine: Pooling, rows: Sequence[Sequence[Any]], followers_row: Sequence[Any], results: int
    ) -> tuple[list[list[Tensor]], Sequence[Remote]]:
        if rows[0][0].is_cpu and TransferRecorder.current is None:
            return self._pool_through_answers(routine, rows[0], followers_row, results)
        held: list[Remote] = []
        with ORDER:
            remotes, call = self._call(routine, followers_row, results, held, (), False)
            try:
                wholes = [each for each in followers_row if isinstance(each, Tensor)]
                return [copies.only_reading(wholes, self._pool, routine, rows[0], call)], remotes
            except Exception:
                self.stream.forgive()
                raise

    def _pool_through_answers(
        self, routine: Pooling, row: Sequence[Any], followers_row: Sequence[Any], results: int
    ) -> tuple[list[list[Tensor]], Sequence[Remote]]:
        """On the CPU the host is the device and must wait anyway, and gloo would take a millisecond."""
        with ORDER:
            given = [self._defined(routine), list(followers_row)]
            contribute = functools.partial(routine.contribution, 0, *row)
            (remote,), own = self.run(_contribution, given, 1, then=contribute, names_line=False)
            gathered = self.stacked(own.view(torch.uint8), remote).view(own.dtype)
            finish = functools.partial(routine.results, 0, gathered, *row)
            remotes, made = self.run(_pooled, [*given, gathered], results, then=finish, names_line=False)
        return [made], remotes

    def _pool(self, routine: Pooling, row: Sequence[Any], call: tuple[Any, ...]) -> list[Tensor]:
        """The lead's own share. The followers hear of the call only once nothing can keep it from their all-gather."""
        own = routine.contribution(0, *row)
        start, gathered = self.groups.gather_rows(self._contribution(own))
        form, started = (routine.length, str(routine.dtype)[6:], "cuda" if own.is_cuda else "cpu"), []  # type: ignore[var-annotated]
        is_on_streams = self.groups.is_on_streams(gathered)
        enter(self.stream, (code.RUN_POOLING, *form, *call), start, started, is_on_streams)
        self.stream.wait_for(started, is_on_streams)
        self.stream.relied_on = self.stream.started_on_cards
        return routine.results(0, gathered if gathered.device == own.device else gathered.to(own.device), *row)

    def _call(
        self,
        routine: Routine | Pooling,
        row: Sequence[Any],
        results: int,
        held: list[Remote],
        written: Sequence[Remote | None],
        names_line: bool,
    ) -> tuple[list[Remote], tuple[Any, ...]]:
        """Returns the remotes of a call's results, and the call as an instruction has it."""
        self._refuse_forks()
        if self.may_settings_have_changed:
            self.send_settings()
        defined = self._defined(routine)
        arguments, remotes = self._arguments(row, held), [self.stream.remote() for _ in range(results)]
        made, changed = [each.number for each in remotes], [each.number for each in written if each]
        line = tuple(user_line()) if names_line else None
        return remotes, (defined.number, arguments, made, changed, line, torch.is_grad_enabled(), self.manner())

    def _defined(self, routine: Routine | Pooling) -> Remote:
        return self._routines.get(routine) or self._routines.setdefault(routine, self.define(pickled(routine)))

    def doubt_settings(self) -> None:
        """Have the settings that kernels read compared with the followers' before the next instruction."""
        self.may_settings_have_changed = True

    def send_settings(self) -> None:
        try:
            self.may_settings_have_changed = False  # first, since another thread may change one meanwhile
            if (settings := kernel_settings()) != self._settings:
                self.stream.put(code.SETTINGS, pickled(settings))
                self._settings = settings
        except BaseException:
            self.may_settings_have_changed = True
            raise

    def make(self, routine: Routine, *row: Any) -> Remote:
        return self.run(routine, row, 1)[0][0]

    def define(self, pickle: bytes) -> Remote:
        remote, data = self.stream.remote(), self.stream.put_bytes(pickle)
        self.stream.put(code.DEFINE, remote.number, data.number)
        return remote

    def deal(self, rows: Sequence[Tensor]) -> Remote:
        """Give each follower its one of these tensors."""
        with ORDER:
            self._refuse_forks()
            return self.mirrors.deal(rows)

    def deal_once(
        self, whole: Tensor, how: Hashable, rows: Callable[[], Sequence[Tensor]], source: Source | None = None
    ) -> Remote:
        """Likewise, but a mask that every layer reads travels only for the first."""
        with ORDER:
            self._refuse_forks()
            return self.mirrors.deal_once(whole, how, rows, source)

    def roll_call(self) -> None:
        """Wait until the followers have caught up, and raise any error that they have met."""
        with ORDER:
            self._refuse_forks()
            Exchange(self.stream, code.ROLL_CALL, None).wait()

    def start_roll_call(self, undo: Callable[[], None]) -> None:
        with ORDER:
            self._refuse_forks()
            self.doubt_settings()  # C++ code can change them past every setter
            roll_call = Exchange(self.stream, code.ROLL_CALL, None)
            self.stream.unread_roll_calls.append((roll_call, undo))
            roll_call.start()

    def read_roll_calls(self) -> None:
        with ORDER:
            if self.stream.unread_roll_calls:
                self.stream.unread_roll_calls[-1][0].wait()

    def fault_of(self, remote: Remote) -> Fault | None:
        """Why a follower has nothing under this number, if one has not."""
        with ORDER:
            return Exchange(self.stream, code.ROLL_CALL, remote).spoiled_by()

    def send_ahead(self, wholes: Sequence[Tensor]) -> None:
        """Of one device."""
        with ORDER:
            if wholes[0].is_cuda:
                return self.mirrors.send_ahead(wholes, lambda *call: self.run(*call)[0])
            for whole in wholes:
                self.mirrors.entire(whole)

    def all_reduce(
        self, parts: Sequence[Tensor], remote: Remote | None = None, *, of_gradients: bool = False
    ) -> Sum | NarrowSum:
        term = self._contribution(parts[0])
        if summed_as(term.dtype) is not term.dtype:
            return NarrowSum(self.stream, self.groups, term, remote, self.make)
        return Sum(self.stream, self.groups, term, remote, self.keep_gradients or not of_gradients)

    def start(self, total: Callable[[], Tensor]) -> None:
        assert isinstance(total, Sum | NarrowSum)
        earlier, self._halfway = self._halfway, [weakref.ref(total)] if type(total) is NarrowSum else []
        for each in filter(None, map(operator.call, earlier)):  # its first half has had a bucket's time
            each.go_on()
        total.start()

    def remote_of(self, total: Callable[[], Tensor]) -> Remote | None:
        assert isinstance(total, Transfer | NarrowSum)
        return total.remote if total.is_everywhere else None

    def apart(
        self, total: Callable[[], Tensor], summed: Tensor, home: torch.device, routine: Routine, *row: Any
    ) -> Sequence[Tensor]:
        results = super().apart(total, summed, home, routine, *row)
        if (remote := self.remote_of(total)) is not None:
            self.mirrors.adopt_results(results, self.run(routine, [remote, *row], len(results), names_line=False)[0])
        return results

    def all_gather(
        self, parts: Sequence[Tensor], lengths: Sequence[int], remote: Remote | None = None
    ) -> Sequence[Tensor] | Tensor:
        self._refuse_forks()
        self.doubt_settings()  # for a script that runs no backward
        own, longest = with_memory(parts[0]), max(lengths)
        instruction = code.GATHER, remote, longest, own.device.type
        if own.is_meta:
            return [own.new_empty(length) for length in lengths]
        if own.is_cpu and fits_reply(longest):
            pieces = [own, *(tensor_of(each, own.dtype) for each in Exchange(self.stream, *instruction).wait())]
            if min(lengths) == longest:
                return torch.stack(pieces)
        elif min(lengths) == longest <= code.MOST_REPLY_BYTES:  # the followers are likely to need it next
            joining = self.join_shares(own, remote, longest)
            self.mirrors.adopt_results([joined := joining().to(own.device)], [joining.remote])
            return joined.view(self.count, longest)
        else:
            sent = padded(self._on_home_card(own), longest)
            rows = sent.new_empty(self.count, longest)
            start = self.groups.gather(pieces := list(rows), sent)
            Exchange(self.stream, *instruction, start=start, is_on_streams=self.groups.is_on_streams(sent)).wait()
            if min(lengths) == longest:
                return rows.to(own.device)
        return [piece[:length].to(own.device) for piece, length in zip(pieces, lengths, strict=True)]

    def stacked(self, own: Tensor, remote: Remote | None) -> Tensor:
        """Gather vectors of one length as a matrix, with a row for each device."""
        rows = self.all_gather([own], [len(own)] * self.count, remote)
        return rows if isinstance(rows, Tensor) else torch.stack(list(rows))

    def all_to_all(
        self, parts: Sequence[Tensor], lengths: Sequence[Sequence[int]], remote: Remote | None = None
    ) -> tuple[list[Tensor], Remote | None]:
        swapping = Swapping(self.stream, self.groups, self._contribution(parts[0]), remote, lengths)
        return [swapping().to(parts[0].device)], swapping.remote

    def join_shares(self, share: Tensor, remote: Remote | None, longest: int) -> Joining:
        return Joining(self.stream, self.groups, self._contribution(share), remote, longest).start()

    def share_sum(self, term: Tensor, remote: Remote | None) -> Sharing:
        return Sharing(self.stream, self.groups, self._contribution(term), remote).start()

    def forget_copies(self, wholes: Any) -> None:
        if not self.keep_gradients:
            copies.forget(wholes)

    def _contribution(self, own: Tensor) -> Tensor:
        self._refuse_forks()
        return self._on_home_card(with_memory(own))

    def _arguments(self, row: Sequence[Any], held: list[Remote]) -> list[Any]:
        arguments = list(row)
        for at, value in enumerate(row):
            if (kind := type(value)) in _AS_THEY_ARE:
                continue
            if kind is Remote:
                arguments[at] = code.HELD, value.number
            elif kind is Packed:
                arguments[at] = value.argument
            elif kind is list or kind is tuple or kind is torch.Size:
                arguments[at] = self._arguments(value, held)
            elif isinstance(value, Tensor):
                if self.stream.card is None:
                    self.open_cards(value.device)
                arguments[at] = self.mirrors.argument(value, held)
            elif kind is torch.device:
                self.open_cards(value)
                arguments[at] = code.PICKLED, _pickled_constant(value)
            else:
                arguments[at] = code.PICKLED, _pickled_constant(value) if kind in _CONSTANTS else pickled(value)
        return arguments

    def _on_home_card(self, tensor: Tensor) -> Tensor:
        """NCCL takes one card for each process, and a script may use a second."""
        if not tensor.is_cuda:
            return tensor
        self.open_cards(tensor.device)
        return tensor if tensor.device == self.stream.card else tensor.to(self.stream.card)

    def open_cards(self, device: torch.device) -> None:
        """No sooner than the script does, which may choose its card and set the allocator's variables first."""
        if self.stream.card is None and device.type == "cuda":
            with ORDER:
                self._open_cards(device)

    def _open_cards(self, device: torch.device) -> None:
        card = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        variables = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(_VARIABLES) and name != "NCCL_SOCKET_IFNAME" and value != self._environment.get(name)
        }
        self.are_alike &= start_cards(self.stream, self.groups, card, variables)
        self.stream.card = card

    def _refuse_forks(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                f"{user_line()}: a forked process has read a split tensor, whose other parts only the script's own "
                "process can gather. Give it tensor.cpu() from a card, or abreast.whole(tensor), before it is forked."
            )


def _contribution(device: int, routine: Pooling, row: list[Any]) -> list[Tensor]:
    return [with_memory(routine.contribution(device, *routine.followers_row(device, row))).view(torch.uint8)]


def _pooled(device: int, routine: Pooling, row: list[Any], gathered: Tensor) -> list[Tensor]:
    return routine.results(device, gathered, *routine.followers_row(device, row))
