"""A loader's worker leaves its batch in shared memory. Each follower maps its own rows of it, so the lead copies none.

The script gets an ordinary tensor, and the followers' rows serve for as long as nothing has written to it. Every card
takes its rows over its own link, and each process pins only those, ahead of their use.
"""

import _thread
import functools
import os
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._base.containers import mapped
from abreast._base.geometry import Cut, Window, flat, is_dense
from abreast._base.order import ORDER
from abreast._base.patching import patched, wrapped
from abreast._base.private_mappings import can_tell_writes, mapped_privately, was_written
from abreast._base.simulated import Simulated, seeing_cards
from abreast._comm.followers import Followers
from abreast._comm.instructions import Remote
from abreast._ops.operators import Call, aten, operator_of
from abreast._split.axis_choice import Site
from abreast._split.entry import is_traced
from abreast._split.layout import Element, cut_layout
from abreast._split.shortcuts import extension_for, passing_entries
from abreast._split.storage import RowStorage
from abreast._split.tensor import can_be_split, is_split, wrap
from abreast._torch import loaders, redispatching
from abreast._torch.holders import is_only_holder

if TYPE_CHECKING:
    from abreast._split.session import Session

LEAST_BYTES = 1 << 20  # below which the lead simply sends the rows
_MOVES = aten.to.dtype_layout, aten.to.device


class _Handover(NamedTuple):
    own: Tensor  # the lead's rows, flat
    coming: Remote
    window: Window
    dtype: torch.dtype
    mapping: Tensor  # which keeps its address from being used again


class Batches:
    def __init__(self, session: "Session", followers: Followers) -> None:
        self._session, self._followers = session, followers
        self._handed = WeakIdKeyDictionary()
        self._unopened: deque[tuple[int, int]] = deque()  # descriptors, after the place in the stream that names each
        are_here = all(not each.descriptors for each in followers.stream.crew.members)
        self._can_map: bool | None = None if are_here and can_tell_writes() else False

    def pin(self, stock: Callable[..., Any], data: Any, *args: Any) -> Any:
        """In the loader's thread."""
        is_handed = isinstance(data, Tensor) and (data in self._handed or self._hand_over(data, pins=True))
        return data if is_handed else stock(data, *args)

    def hand_out(self, batch: Any) -> None:
        def hand_over(tensor: Tensor) -> Tensor:
            if tensor not in self._handed:
                self._hand_over(tensor, pins=False)
            return tensor

        mapped(batch, hand_over)

    def followers_rows(self, batch: Tensor, how: Hashable) -> Remote | None:
        """Return what the followers have of a batch, if it is to be cut as they have it."""
        if (handover := self._unwritten(batch)) is None or how != (0, self._cut(batch)):
            return None
        return self._arrived(handover)

    def _unwritten(self, batch: Tensor) -> _Handover | None:
        handover: _Handover | None = self._handed.get(batch)
        if handover is None or not self._can_instruct():
            return None
        with _torch.without_subclass_functions():
            address = _torch.address_of(batch)
            is_same = (address, Window.of(batch), batch.dtype) == (_torch.address_of(handover.mapping), *handover[2:4])
            return handover if is_same and not was_written(address, batch.nbytes) else None

    def move(self, op: Any, keys: Any, batch: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Handles `to`. Each card takes its own rows of a batch, and the lead's card then gathers them."""
        if batch in self._handed and _is_upload(Call(operator_of(op), (batch, *args), kwargs)):
            with ORDER, _torch.without_subclass_functions(), _torch.not_intercepting():
                if (rows := seeing_cards(self.as_split)(batch)) is not None:
                    moved = op(rows, *args, **kwargs)
                    return seeing_cards(self._gathered)(moved) if is_split(moved) else moved
        helper = extension_for(self._followers)
        if helper is not None and (not batch.is_cpu or batch.nbytes < LEAST_BYTES):
            helper.learn_entry(op, self._session, 0)  # calls like this one need not come here again
        return redispatching.going_on(_torch.ENTRY_KEY_NAME, op)(keys, batch, *args, **kwargs)

    def is_unwritten(self, batch: Tensor) -> bool:
        return self._unwritten(batch) is not None

    def as_split(self, batch: Tensor, origin: Site | None = None) -> Tensor | None:
        """Return a split tensor over the rows that the devices have of a batch, if they are current."""
        if (handover := self._unwritten(batch)) is None:
            return None
        layout = cut_layout(self._session, handover.window, Element.of(batch), 0, self._cut(batch))
        bands: Any = layout.held_as
        return wrap(layout, RowStorage(self._session, [handover.own], self._arrived(handover), bands, origin))

    def _gathered(self, moved: Any) -> Tensor:
        """Return an ordinary tensor, of which the followers keep their rows for its cut."""
        layout, storage = moved.split_layout, moved.split_storage
        with _torch.beneath_autograd():  # which makes it no view
            whole: Tensor = layout.element.view(storage.gather(), layout.window)
        self._followers.mirrors.adopt_rows(whole, (0, layout.cut), storage.remote)
        return whole

    def _arrived(self, handover: _Handover) -> Remote:
        return self._followers.make(_as_rows, handover.coming, handover.window.size[1:], handover.window.stride)

    def _cut(self, batch: Tensor) -> Cut:
        return Cut.even(len(batch), self._followers.count)

    def _can_instruct(self) -> bool:
        followers = self._followers
        return followers.are_reachable and followers.stream.is_sound and followers.manner is tuple

    def _hand_over(self, batch: Tensor, *, pins: bool) -> bool:
        """Have the followers map their rows. Returns whether they do."""
        followers, stream = self._followers, self._followers.stream
        if not self._can_instruct() or self._can_map is False:
            return False
        with ORDER, _torch.without_subclass_functions():
            if not self._suits(batch) or (descriptor := loaders.descriptor_of(batch.untyped_storage())) is None:
                return False
            if _is_open_twice(descriptor):  # as a data set is that the script has put into shared memory
                return False
            if self._can_map is None:
                self._can_map = _can_all_read(followers, _path_of(descriptor))
            if not self._can_map:
                return False
            bounds, ring = [row * batch.stride(0) for row in self._cut(batch).bounds], stream.crew.instructions
            while self._unopened and self._unopened[0][0] <= min(ring.places()):
                _thread.start_new_thread(os.close, self._unopened.popleft()[1:])  # freeing its pages takes long
            pins, descriptor = pins and stream.card is not None, os.dup(descriptor)
            coming = followers.make(_mapped_rows, _path_of(descriptor), batch.dtype, bounds, pins)
            self._unopened.append((ring.written, descriptor))
            ring.wake()
            with torch.inference_mode(batch.is_inference()):  # the script's writes must not reach the followers
                batch.data = mapping = mapped_privately(descriptor, batch)
            own = flat(mapping)[: bounds[1]]
        self._handed[batch] = _Handover(
            own.pin_memory() if pins else own, coming, Window.of(mapping), mapping.dtype, mapping
        )
        return True

    def close(self) -> None:
        with suppress(Exception):  # the script has had its chance to hear of that
            self._followers.roll_call() if self._unopened else None
        while self._unopened:
            os.close(self._unopened.pop()[1])

    def _suits(self, batch: Tensor) -> bool:
        if (storage := _torch.plain_storage(batch)) is None or not batch.is_cpu or not can_be_split(type(batch)):
            return False
        is_large = batch.dim() > 1 and len(batch) >= self._followers.count and batch.nbytes >= LEAST_BYTES
        if not is_large or batch.requires_grad or batch.is_nested or batch.is_quantized:
            return False
        is_in_rows = is_dense(batch.shape, batch.stride()) and len(batch) * batch.stride(0) == batch.numel()
        return (
            is_in_rows
            and storage.nbytes() == batch.nbytes
            and is_only_holder(batch, besides=_torch.view_base(batch) is not batch)
        )


def _is_upload(call: Call) -> bool:
    device = call.device if Simulated.current is None else Simulated.current.cards.destination(call.device)
    return device is not None and device.type == "cuda" and not call.self.requires_grad and not is_traced()


def _path_of(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def _is_open_twice(descriptor: int) -> bool:
    own, count = os.fstat(descriptor), 0
    for each in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            count += os.path.samestat(os.fstat(int(each.name)), own)
    return count > 1


def _can_all_read(followers: Followers, path: str) -> bool:
    own = torch.ones(1, dtype=torch.uint8, device="cpu")
    answers = followers.all_gather([own], [1] * followers.count, followers.make(_can_read, path))
    return all(answers)


def _can_read(device: int, path: str) -> list[Tensor]:
    return [torch.tensor([os.access(path, os.R_OK)], dtype=torch.uint8, device="cpu")]


@functools.cache
def _pinning_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1)


def _mapped_rows(device: int, path: str, dtype: torch.dtype, bounds: list[int], pins: bool) -> list[Any]:
    """What this process writes to the mapping stays its own."""
    rows = torch.from_file(path, False, bounds[-1], dtype=dtype, device="cpu")[bounds[device] : bounds[device + 1]]
    if not pins:
        return [rows]
    return [_pinning_thread().submit(torch.empty_like(rows, pin_memory=True).copy_, rows)]


def _as_rows(device: int, coming: Tensor | Future[Tensor], size: Sequence[int], stride: Sequence[int]) -> list[Tensor]:
    memory = coming.result() if isinstance(coming, Future) else coming
    return [memory.as_strided((len(memory) // stride[0], *size), stride)]


@contextmanager
def handing_over_batches(session: "Session", followers: Followers, *, has_cards: bool = False) -> Iterator[None]:
    batches, moves = Batches(session, followers), _MOVES if has_cards else ()

    def handing_out(stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @functools.wraps(stock)
        def next_batch(iterator: Any) -> Any:
            batch = stock(iterator)
            if loaders.workers_of(iterator):
                batches.hand_out(batch)
            return batch

        return next_batch

    with (
        closing(batches),
        patched(session, batches=batches),
        redispatching.handling(_torch.ENTRY_KEY_NAME, {op: functools.partial(batches.move, op) for op in moves}),
        passing_entries(followers, moves),
        patched(followers.mirrors, rows_at_hand=batches.followers_rows),
        wrapped(loaders.LoaderIterator, __next__=handing_out),
        wrapped(loaders.pinning, pin_memory=lambda stock: functools.partial(batches.pin, stock)),
    ):
        yield
