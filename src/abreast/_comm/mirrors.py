"""A follower needs whole tensors too: weights, masks, its rows of the labels. The lead sends them.

What the followers hold an equal copy of is *mirrored*, until anything writes to it. A stale mirror would be a silently
different answer, so ABREAST_CHECK_MIRRORS=1 compares each with the lead's bytes at every use.

A mirror is *entire* if it holds all of a storage, as a weight's does. Only those can be written by the followers too.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from math import inf
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._base.frames import stack, user_line
from abreast._base.geometry import Window, reach_of
from abreast._base.words import is_switched_on
from abreast._comm import copies
from abreast._comm import instructions as code
from abreast._comm.groups import Groups, Start, padded
from abreast._comm.instructions import Remote
from abreast._comm.parcels import bytes_of, checksum, is_lazy, parcel_of, travels_as_it_lies, with_memory
from abreast._comm.recording import TransferRecorder
from abreast._comm.ring import MOST_BYTES
from abreast._comm.stream import Stream, enter
from abreast._ops.rules.entries import is_weight

CHECK_VARIABLE = "ABREAST_CHECK_MIRRORS"
MOST_INLINE_BYTES = 1 << 10  # below which sending costs less than watching
_MOST_SOURCES = 8  # times the bytes of what is derived from them


class Source(NamedTuple):
    """What a tensor was made from. Those of one layout and type that were made from it in one way are equal."""

    tensor: Tensor
    way: Hashable


class Mirrors:
    """A storage's record has its entire mirror under this object: a `Remote`, or what waits for one."""

    def __init__(self, stream: Stream, groups: Groups, on_home_card: Callable[[Tensor], Tensor]) -> None:
        self.are_checked = is_switched_on(CHECK_VARIABLE)
        self.sent_bytes = 0
        self.rows_at_hand: Callable[[Tensor, Hashable], Remote | None] = lambda whole, how: None  # of a loader's batch
        self._unsent_bytes: WeakKeyDictionary[nn.Module, float] = WeakKeyDictionary()  # of what each layer holds
        self._stream, self._groups, self._on_home_card = stream, groups, on_home_card

    def argument(self, whole: Tensor, held: list[Remote]) -> tuple[Any, ...]:
        """What stands for a whole tensor in a row. `held` gets what must last until the row has been sent."""
        wanted, dtype = whole.requires_grad, _name_of(whole.dtype)
        whole = with_memory(whole)
        size, stride, offset = window = Window.of(whole)
        if whole.is_meta or 0 in size:
            return code.INLINE, b"", whole.device.type, dtype, size, stride, wanted
        remote = None if is_lazy(whole) else copies.record_of(whole).get(self)
        if type(remote) is Remote and not self.are_checked:  # as a weight is in all but its first step
            held.append(remote)
            return code.MIRROR, remote.number, dtype, (size, stride, offset), wanted
        has_entire = remote is not None
        if not has_entire and goes_inline(whole):
            memory, size, stride = parcel_of(whole)
            return code.INLINE, bytes(bytes_of(memory)), "cpu", dtype, size, stride, wanted
        if not has_entire and not travels_as_it_lies(whole, window):
            key = window, whole.dtype, whole.is_conj(), whole.is_neg()
            remote, stride = self._piece(whole, key, lambda: parcel_of(whole)[::2])
            offset = 0
        # All views of a weight share one mirror. A batch must not take the data set that it is a view of along.
        elif has_entire or is_weight(whole) or (reach := reach_of(window)) == len(all_of(whole)):
            remote = self.entire(whole)
        else:
            remote, _ = self._piece(whole, (offset, reach, whole.dtype), lambda: (whole.as_strided((reach,), (1,)), ()))
            offset = 0
        held.append(remote)
        return code.MIRROR, remote.number, dtype, (size, stride, offset), wanted

    def has_entire(self, whole: Tensor) -> bool:
        return self in copies.record_of(whole)

    def entire(self, whole: Tensor) -> Remote:
        """It is sent if need be."""
        record = copies.record_of(whole)
        if (found := record.get(self)) is None:
            copies.forget_if_written(whole)  # which makes room
            found = self.send(all_of(whole))
            copies.watch([whole])[0][self] = found
            if whole.dim() and not is_weight(whole) and TransferRecorder.current is None:
                self._send_sources(whole)
        elif type(found) is not Remote:
            found = record[self] = found()
        if self.are_checked:
            self.check(found, all_of(whole), whole.shape)
        remote: Remote = found
        return remote

    def _send_sources(self, derived: Tensor) -> None:
        """A cast, normalised or dequantised weight can be repeated, once the followers have what its layer holds."""
        layer = _running_module()
        if layer is None or self._unsent_bytes.get(layer, 0) > _MOST_SOURCES * derived.nbytes:
            return
        held = [each for each in (*layer.parameters(), *layer.buffers()) if each.device == derived.device]
        self._unsent_bytes[layer] = sum(each.nbytes for each in held if each.layout is torch.strided)
        if self._unsent_bytes[layer] <= _MOST_SOURCES * derived.nbytes:
            self._unsent_bytes[layer] = inf  # once is enough
            for source in held:
                if (storage := _torch.plain_storage(source)) and storage.nbytes() and copies.can_watch(storage):
                    self.entire(source)

    def adopt(self, wholes: Sequence[Tensor], remotes: Sequence[Any]) -> None:
        """Say that the followers have all of these tensors' storages already."""
        for record, remote in zip(copies.watch(wholes), remotes, strict=True):
            record[self] = remote

    def adopt_results(self, results: Sequence[Tensor], remotes: Sequence[Remote]) -> None:
        """Of what every device has computed alike. Those that are not all of their storage are left out."""
        pairs = [pair for pair in zip(results, remotes, strict=True) if _fills_storage(pair[0])]
        self.adopt([result for result, _ in pairs], [remote for _, remote in pairs])

    def send_ahead(self, wholes: Sequence[Tensor], make: Callable[..., list[Remote]]) -> None:
        """Start one transfer for all, which lie on one card. Nobody waits for it before one of them is used."""
        # They travel as a copy, so the script is free to write to them meanwhile.
        memories = [all_of(whole).view(torch.uint8) for whole in wholes]
        bucket, finish = self._broadcast(self._on_home_card(torch.cat(memories)))
        forms = [(len(memory), whole.dtype) for memory, whole in zip(memories, wholes, strict=True)]

        @functools.cache
        def arrive() -> list[Remote]:
            finish()
            return make(_taken_apart, [bucket, forms], len(forms))

        self.adopt(wholes, [functools.partial(lambda at: arrive()[at], at) for at in range(len(wholes))])

    def _piece(self, whole: Tensor, key: Any, pack: Callable[[], Any]) -> tuple[Remote, tuple[int, ...]]:
        def send() -> tuple[Remote, tuple[int, ...]]:
            memory, stride = pack()
            return self.send(memory), stride

        if _torch.is_zeros_without_memory(whole):
            return send()
        mirror = copies.kept(self, whole, key, send)
        if self.are_checked:
            self.check(mirror[0], pack()[0], whole.shape)
        return mirror

    def check(self, mirror: Remote, memory: Tensor, shape: Sequence[int]) -> None:
        self._stream.put(code.CHECK, mirror.number, checksum(memory), tuple(shape), tuple(user_line()))

    def send(self, memory: Tensor) -> Remote:
        if not memory.is_cpu or TransferRecorder.current is not None:
            remote, finish = self._broadcast(self._on_home_card(memory))
            finish()
            return remote
        self._fill(remote := self._stream.remote(), None, memory, None)
        self.sent_bytes += memory.nbytes
        return remote

    def _broadcast(self, memory: Tensor) -> tuple[Remote, Callable[[], None]]:
        remote, start = self._stream.remote(), self._groups.broadcast(memory.view(torch.uint8))
        self.sent_bytes += memory.nbytes
        instruction = code.BROADCAST, str(memory.dtype)[6:], len(memory), memory.device.type
        return remote, self._begin(remote, instruction, start, memory)

    def deal(self, rows: Sequence[Tensor]) -> Remote:
        """Give each follower its one of these tensors. Nothing is kept for another use."""
        remote, parcels = self._stream.remote(), list(map(parcel_of, rows))
        self.sent_bytes += sum(parcel.memory.nbytes for parcel in parcels)
        if rows[0].is_cpu and TransferRecorder.current is None:
            for device, (memory, *form) in enumerate(parcels, 1):
                self._fill(remote, device, memory, form)
            return remote
        longest = max(1, *(len(parcel.memory) for parcel in parcels))
        pieces = [padded(self._on_home_card(parcel.memory), longest).view(torch.uint8) for parcel in parcels]
        start = self._groups.scatter([pieces[0], *pieces], torch.empty_like(pieces[0]))
        forms = [tuple(parcel[1:]) for parcel in parcels]
        instruction = code.SCATTER, str(rows[0].dtype)[6:], longest, rows[0].device.type, forms
        self._begin(remote, instruction, start, pieces[0])()
        return remote

    def deal_once(
        self, whole: Tensor, how: Hashable, rows: Callable[[], Sequence[Tensor]], source: Source | None = None
    ) -> Remote:
        """Like `deal`, unless the followers have these rows of this tensor, or of one that was made as it was."""
        if _torch.plain_storage(whole) is None or is_lazy(whole):
            return self.deal(rows())

        def deal() -> Remote:
            return self.rows_at_hand(whole, how) or self.deal(rows())

        if source is None or TransferRecorder.current is not None or _torch.plain_storage(source.tensor) is None:
            return self._rows_once(whole, how, deal)
        made = how, source.way, Window.of(source.tensor), source.tensor.dtype, is_lazy(source.tensor)
        remote = self._rows_once(whole, made, deal, source.tensor)
        if torch.is_grad_enabled():  # backward is given only the tensor itself
            self.adopt_rows(whole, how, remote)
        return remote

    def adopt_rows(self, whole: Tensor, how: Hashable, rows: Remote) -> None:
        """Say that the followers have their rows of this tensor already."""
        self._rows_once(whole, how, lambda: rows)

    def _rows_once(
        self, whole: Tensor, how: Hashable, deal: Callable[[], Remote], source: Tensor | None = None
    ) -> Remote:
        """The rows last until `source` is written, or else `whole`."""
        watched = whole if source is None else source
        now = self.are_checked and checksum(parcel_of(whole).memory)
        key = Window.of(whole), whole.dtype, how, self.are_checked
        remote, then = copies.kept(self, watched, key, lambda: (deal(), now))
        if now != then:
            copies.forget([watched])
            raise RuntimeError(f"{user_line()}: the followers' {code.STALE.format(list(whole.shape))}")
        return remote

    def _fill(self, remote: Remote, device: int | None, memory: Tensor, form: Any) -> None:
        data, described = bytes_of(memory), (device, str(memory.dtype)[6:], len(memory), form)
        for start in range(0, len(data) or 1, MOST_BYTES):
            self._stream.put(code.FILL, remote.number, start, *described, payload=data[start : start + MOST_BYTES])

    def _begin(self, remote: Remote, instruction: tuple[Any, ...], start: Start, memory: Tensor) -> Callable[[], None]:
        """Returns what makes every device wait for the collective."""
        stream, is_on_streams, started = self._stream, self._groups.is_on_streams(memory), []  # type: ignore[var-annotated]
        enter(stream, (instruction[0], remote.number, *instruction[1:]), start, started, is_on_streams)

        def finish() -> None:
            stream.put(code.AWAIT, remote.number)
            stream.wait_for(started, is_on_streams)

        return finish


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _running_module() -> nn.Module | None:
    selves = (frame.f_locals.get("self") for frame in stack() if frame.f_code.co_name == "_call_impl")
    return next(
        (each for each in selves if isinstance(each, nn.Module) and type(each).__hash__ is object.__hash__), None
    )


def goes_inline(whole: Tensor) -> bool:
    is_small = whole.is_cpu and whole.nbytes <= MOST_INLINE_BYTES and not is_weight(whole)
    return is_small and (TransferRecorder.current is None or TransferRecorder.current.is_constant(whole))


def all_of(whole: Tensor) -> Tensor:
    with _torch.beneath_autograd():
        return whole.as_strided((whole.untyped_storage().nbytes() // whole.itemsize,), (1,), 0)


def _fills_storage(tensor: Tensor) -> bool:
    storage = _torch.plain_storage(tensor)
    return storage is not None and 0 < storage.nbytes() == tensor.nbytes and not (is_lazy(tensor) or tensor.is_meta)


def _taken_apart(device: int, bucket: Tensor, forms: Sequence[tuple[int, torch.dtype]]) -> list[Tensor]:
    mirrors = [bucket.new_empty(nbytes // dtype.itemsize, dtype=dtype) for nbytes, dtype in forms]
    _torch.copy_each([each.view(torch.uint8) for each in mirrors], bucket.split([nbytes for nbytes, _ in forms]))
    return mirrors
