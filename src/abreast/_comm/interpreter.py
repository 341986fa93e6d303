"""A follower never sees the script. It reads instructions, and carries them out on its own parts.

Its errors come late, as CUDA's do. What it could not compute is *spoiled*, and so is all that is made from that. It
goes on taking part in collectives, with zeros, and its next answer tells the lead.
"""

import functools
import marshal
import operator
import os
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abreast._base.errors import is_out_of_memory
from abreast._base.frames import Line
from abreast._base.geometry import flat, viewed
from abreast._comm import instructions as code
from abreast._comm.devices import Pooling
from abreast._comm.groups import Groups, Start, padded
from abreast._comm.instructions import Fault
from abreast._comm.machine_advice import CardFacts
from abreast._comm.parcels import bytes_of, checksum, with_memory
from abreast._comm.recording import fits_reply
from abreast._comm.ring import Reader, Writer
from abreast._torch.modes import no_dispatch_modes
from abreast._torch.settings import apply_kernel_settings

_MOST_TEXT = 8000
_unpickled = functools.lru_cache(maxsize=1024)(pickle.loads)


class CollectiveFailed(Exception):
    """Most likely because another follower has died."""


class _Spoiled(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class Interpreter:
    def __init__(
        self,
        device: int,
        count: int,
        groups: Groups,
        replies: Writer,
        open_card: Callable[[Any], None],
        in_manner: Callable[[Any, Callable[[], Any]], Any],
    ) -> None:
        """`open_card` is given the identity of the lead's. `in_manner` makes a call in the lead's `manner`."""
        self.table: dict[int, Any] = {}
        self._device, self._count, self._groups, self._replies = device, count, groups, replies
        self._open_card, self._in_manner = open_card, in_manner
        Groups.of_follower = groups
        self._untold: list[Fault] = []
        self._pooled_zeros_for: Fault | None = None  # and so has left the lead's statistics incomplete
        self.unwritten: dict[int, Any] = {}  # what the latest routine failed to write to
        self._under_way: dict[int, Any] = {}  # collectives, by the number that they fill
        self._payload = memoryview(b"")
        self._actions: dict[int, Callable[..., None]] = {
            code.LONG: lambda number: self._carry_out(self.table[number]),
            code.BYTES: lambda number: self.table.setdefault(number, bytearray()).extend(self._payload),
            code.DEFINE: self._define,
            code.SETTINGS: lambda settings: apply_kernel_settings(pickle.loads(settings)),
            code.RUN: self._run,
            code.RUN_POOLING: self._run_pooling,
            code.FILL: self._fill,
            code.OPEN_CARDS: self._open_cards,
            code.CONNECT_CARDS: self._connect_cards,
            code.BROADCAST: self._broadcast,
            code.SCATTER: self._scatter,
            code.AWAIT: self._await,
            code.CHECK: self._check,
            code.FORGIVE: self._forgive,
            code.ROLL_CALL: self._roll_call,
            code.SUM: self._sum,
            code.GATHER: self._gather,
            code.JOIN_SHARES: self._join_shares,
            code.SHARE_SUM: self._share_sum,
            code.SWAP: self._swap,
        }

    def follow(self, instructions: Reader, follow_calls: Callable[[], None] | None = None) -> None:
        """Until the script ends. `follow_calls` is the extension's, and goes on for as long as it finds its own."""
        while True:
            place = instructions.place
            message, self._payload = frame = instructions.wait()
            if not message:
                return self._finish_collectives(however_long=True)
            if follow_calls is not None and not message[0]:
                follow_calls()
                continue
            self._carry_out(message)
            instructions.advance(place, frame)

    def _carry_out(self, message: Any) -> None:
        dropped, kind, *arguments = marshal.loads(message)
        for number in dropped:
            self.table.pop(number, None)
        self._actions[kind](*arguments)

    def _fault(self, error: Exception, doing: str, line: Any = None) -> Fault:
        kind = next(each for each in type(error).__mro__ if each.__module__.partition(".")[0] in ("builtins", "torch"))
        own_name = f"{type(error).__name__}: " * (kind is not type(error))
        text = f"{f'{Line(*line)}: ' if line else ''}{doing} failed on follower {self._device}: {own_name}{error}"
        fault = Fault(kind.__name__.lstrip("_"), text[:_MOST_TEXT])
        self._untold.append(fault)
        return fault

    def _held(self, number: int) -> Any:
        if type(value := self.table[number]) is Fault:
            raise _Spoiled(value)
        return value

    def _define(self, number: int, data: int) -> None:
        try:
            self.table[number] = pickle.loads(self.table[data])
        except Exception as error:
            self.table[number] = self._fault(error, "loading an operator")
            self._untold.pop()  # whatever needs it will be spoiled

    def _row(self, arguments: list[Any]) -> list[Any]:
        for at, value in enumerate(arguments):
            if (kind := type(value)) is list:
                self._row(value)
            elif kind is not tuple:
                continue
            elif value[0] == code.HELD:
                arguments[at] = self._held(value[1])
            elif value[0] == code.PICKLED:
                arguments[at] = _unpickled(value[1])
            else:
                is_mirror = value[0] == code.MIRROR
                whole = (
                    viewed(self._held(value[1]), getattr(torch, value[2]), value[3])
                    if is_mirror
                    else _inline(*value[1:6])
                )
                # Some kernels work out what their backward needs only if an argument requires a gradient.
                arguments[at] = whole.detach().requires_grad_() if value[-1] else whole
        return arguments

    def _run(
        self,
        number: int,
        arguments: list[Any],
        made: list[int],
        changed: list[int],
        line: Any,
        grad: bool,
        manner: Any,
        run: Callable[..., Any] = operator.call,
    ) -> None:
        routine = self.table[number]
        self.unwritten.clear()
        if grad is not torch.is_grad_enabled():
            torch.set_grad_enabled(grad)
        try:
            call = functools.partial(run, self._held(number), self._device, *self._row(arguments))
            results = self._in_manner(manner, call) if manner else call()
            self.table.update(zip(made, results, strict=True))
        except _Spoiled as spoiled:
            self._fail(routine, arguments, spoiled.fault, "", line, made, changed)
        except CollectiveFailed:
            raise
        except Exception as error:
            self._fail(routine, arguments, error, getattr(routine, "name", "a copy"), line, made, changed)

    def _fail(self, routine: Any, arguments: list[Any], *spoiling: Any) -> None:
        """A routine with collectives of its own has `take_part`, which is given its first argument."""
        fault = self.spoil(*spoiling)
        if hasattr(routine, "take_part") and self._start(functools.partial(routine.take_part, arguments[0])):
            self._pooled_zeros_for = self._pooled_zeros_for or fault

    def _run_pooling(self, length: int, dtype: str, device_type: str, *call: Any) -> None:
        has_gathered = False

        def gather(own: Tensor) -> Tensor:
            nonlocal has_gathered
            start, gathered = self._groups.gather_rows(own)
            has_gathered = True
            if (work := self._start(start)) is not None:
                self._wait(work)
            return gathered

        def run(routine: Pooling, device: int, *sent: Any) -> list[Tensor]:
            row = routine.followers_row(device, list(sent))
            return routine.results(device, gather(with_memory(routine.contribution(device, *row))), *row)

        self._run(*call, run)  # type: ignore[call-arg]
        if not has_gathered:
            gather(torch.zeros(length, dtype=getattr(torch, dtype), device=device_type))
            first_result = call[2][0]
            self._pooled_zeros_for = self._pooled_zeros_for or self.table[first_result]

    def spoil(self, cause: Exception | Fault, doing: str, line: Any, made: list[int], changed: list[int]) -> Fault:
        fault = cause if isinstance(cause, Fault) else self._fault(cause, doing, line)
        self.unwritten.update({number: self.table[number] for number in changed})
        self.table.update(dict.fromkeys([*made, *changed], fault))
        return fault

    def _forgive(self, has_lead_failed: bool) -> None:
        """An operator that fails leaves what it was writing to usable, if the script knows."""
        self._untold.clear()
        self._pooled_zeros_for = None
        if has_lead_failed:
            self.table.update({number: held for number, held in self.unwritten.items() if number in self.table})
        self.unwritten.clear()

    def _fill(self, number: int, start: int, device: int | None, dtype: str, length: int, form: Any) -> None:
        if device not in (None, self._device):
            return
        if not start:
            try:
                self.table[number] = torch.empty(length, dtype=getattr(torch, dtype), device="cpu")
            except Exception as error:
                self.table[number] = self._fault(error, "receiving a tensor")
        if type(memory := self.table[number]) is not Fault:
            end = start + len(self._payload)
            bytes_of(memory)[start:end] = self._payload
            if form is not None and end == memory.nbytes:
                self.table[number] = memory.as_strided(*form)

    def _open_cards(self, exchange: int, leads: str | None, variables: dict[str, str]) -> None:
        os.environ.update(variables)
        try:
            self._open_card(leads)
            torch.ones(1, device="cuda").item()
            reply: Any = tuple(CardFacts.of(torch.cuda.current_device()))
        except Exception as error:
            reply = str(error)[:_MOST_TEXT]
        untold = self._untold[:]
        self._untold.clear()  # they are not what the lead is asking about
        self._answer(exchange, None, marshal.dumps(reply))
        self._untold = untold

    def _connect_cards(self) -> None:
        self._groups.connect_cards(torch.device("cuda", torch.cuda.current_device()))

    def _broadcast(self, number: int, dtype: str, length: int, device: str) -> None:
        memory = self.table[number] = torch.empty(length, dtype=getattr(torch, dtype), device=device)
        self._begin(number, self._groups.broadcast(memory.view(torch.uint8)))

    def _scatter(self, number: int, dtype: str, length: int, device: str, forms: list[Any]) -> None:
        memory = torch.empty(length, dtype=getattr(torch, dtype), device=device)
        self._begin(number, self._groups.scatter((), memory.view(torch.uint8)))
        self.table[number] = memory.as_strided(*forms[self._device - 1])

    def _check(self, number: int, leads: int, shape: Any, line: Any) -> None:
        if type(mirror := self.table[number]) is not Fault and checksum(flat(mirror)) != leads:
            stale = RuntimeError(f"its {code.STALE.format(list(shape))}")
            self.table[number] = self._fault(stale, "a check", line)

    def _answer(self, exchange: int, spoiled_by: Fault | None, payload: Any = b"") -> None:
        # Running out of memory has done no harm if nobody wants the result: the script may have skipped that batch.
        untold = (each for each in self._untold if not _is_for_memory(each) or self._spoils_something(each))
        fault = spoiled_by or next(untold, self._pooled_zeros_for)
        self._untold.clear()
        answer = code.ANSWER, exchange, self._device, fault and tuple(fault), spoiled_by is not None
        self._replies.put(marshal.dumps(answer), payload)
        self._replies.wake()

    def _spoils_something(self, fault: Fault) -> bool:
        return any(value is fault for value in self.table.values())

    def _contribution(self, number: int, length: int, dtype: str, device: str) -> tuple[Tensor, Fault | None]:
        """A flat tensor for a collective, and why it is only zeros, if it is."""
        try:
            return flat(with_memory(self._held(number))), None
        except _Spoiled as spoiled:
            fault = spoiled.fault
        except Exception as error:  # under --fit, its operators run only now
            fault = self._fault(error, "an operator that was put off")
        return torch.zeros(length, dtype=getattr(torch, dtype), device=device), fault

    def _roll_call(self, exchange: int, number: int | None) -> None:
        self._finish_collectives()
        if number is None:
            return self._answer(exchange, None)
        untold, held = self._untold[:], self.table[number]
        self._answer(exchange, held if type(held) is Fault else None)
        self._untold = untold  # the lead asked about that one alone, and raises nothing

    def _sum(self, exchange: int, number: int, total: int, length: int, dtype: str, device: str, kept: bool) -> None:
        term, fault = self._contribution(number, length, dtype, device)
        if term.is_meta or (term.is_cpu and fits_reply(term.nbytes)):
            return self._answer(exchange, fault, b"" if term.is_meta else bytes_of(term))
        self._answer(exchange, fault)
        self._begin(total, self._groups.sum(term, everywhere=kept))
        self.table[total] = term if kept else None

    def _gather(self, exchange: int, number: int, longest: int, device: str) -> None:
        part, fault = self._contribution(number, longest, "uint8", device)
        own = part.view(torch.uint8)
        if own.is_cpu and fits_reply(longest):
            return self._answer(exchange, fault, bytes_of(own))
        start = self._groups.gather((), padded(own, longest))
        self._answer(exchange, fault)
        self._wait(self._start(start))

    def _join_shares(self, exchange: int, number: int, joined: int, longest: int, dtype: str, device: str) -> None:
        share, fault = self._contribution(number, longest, dtype, device)
        start, self.table[joined] = self._groups.join_shares(share.view(getattr(torch, dtype)), longest)
        self._answer(exchange, fault)
        self._begin(joined, start)

    def _share_sum(self, exchange: int, number: int, rows: int, length: int, dtype: str, device: str) -> None:
        term, fault = self._contribution(number, length, dtype, device)
        start, self.table[rows] = self._groups.share_sum(term)
        self._answer(exchange, fault)
        self._begin(rows, start)

    def _swap(self, exchange: int, number: int, received: int, lengths: Any, dtype: str, device: str) -> None:
        sent, fault = self._contribution(number, sum(lengths[self._device]), dtype, device)
        start, self.table[received] = self._groups.swap(sent, lengths)
        self._answer(exchange, fault)
        self._begin(received, start)

    def _begin(self, number: int, start: Start) -> None:
        self._finish_collectives()
        self._under_way[number] = self._start(start)

    def _await(self, number: int) -> None:
        if (work := self._under_way.pop(number, None)) is not None:
            self._wait(work)

    def _finish_collectives(self, *, however_long: bool = False) -> None:
        """Those that the lead has lost interest in would keep their tensors for ever."""
        for number, work in list(self._under_way.items()):
            if not however_long and not work.is_completed():
                return
            if however_long or self.table.get(number) is None:
                self._await(number)

    def _start(self, start: Start) -> Any:
        try:
            with no_dispatch_modes():  # gloo's threads would inherit those of virtual GPUs
                return start()
        except RuntimeError as error:
            raise CollectiveFailed(error) from None

    def _wait(self, work: Any) -> None:
        self._start(work.wait)


def _is_for_memory(fault: Fault) -> bool:
    return fault.kind in ("OutOfMemoryError", "MemoryError") or is_out_of_memory(RuntimeError(fault.text))


def _inline(data: bytes, device: str, dtype: str, size: Any, stride: Any) -> Tensor:
    if not data:
        return torch.empty_strided(size, stride, dtype=getattr(torch, dtype), device=device)
    kind = getattr(torch, dtype)
    memory = torch.empty(len(data) // kind.itemsize, dtype=kind, device="cpu")
    bytes_of(memory)[:] = data
    announced: Tensor = torch.ops.aten.lift_fresh.default(memory)  # to a recorder, as values that no operator has made
    return announced.as_strided(size, stride)
