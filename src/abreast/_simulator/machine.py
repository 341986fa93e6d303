"""Which virtual card holds each tensor.

C++ sees CPU tensors throughout, since autograd aborts on a `cuda` tensor where there is no card. A tensor's place is
an attribute of its storage, so views share it, and `x.data = y` changes it as it would on a card.
"""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, Protocol

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.words import is_switched_on
from abreast._simulator.kernels import attention, batch_norm, dropout, recurrent  # noqa: F401 (they add stand-ins)
from abreast._simulator.kernels.stand_ins import run_as_on_a_card
from abreast._simulator.races import CHECK_VARIABLE, RaceChecker
from abreast._simulator.stream_order import Order
from abreast._torch import modes
from abreast._torch.backward_calls import calling_thread

CPU = -1  # a place is this, or a card's index
_BLOCK = 512  # CUDA's allocator rounds up to this many bytes
_serials = itertools.count()


class CannotSimulate(RuntimeError):
    """The code needs a real card."""


@dataclass(frozen=True)
class Properties:
    name: str = "Virtual GPU"
    major: int = 8
    minor: int = 0
    total_memory: int = 80 * 2**30
    multi_processor_count: int = 108
    max_threads_per_multi_processor: int = 2048
    warp_size: int = 32
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    uuid: str = "virtual"
    clock_rate: int = 1_410_000  # kHz
    memory_clock_rate: int = 1_593_000
    memory_bus_width: int = 5120
    L2_cache_size: int = 40 * 2**20
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 49152
    shared_memory_per_block_optin: int = 166912
    shared_memory_per_multiprocessor: int = 167936

    @property
    def capability(self) -> tuple[int, int]:
        return self.major, self.minor


class Observer(Protocol):
    """Watches a program on virtual GPUs, which then goes on where CUDA would not."""

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], perform: Callable[..., Any]) -> Any: ...
    def operator(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any: ...
    def refused(self, error: Exception, tensors: Sequence[Tensor]) -> None: ...


class Memory:
    """The bytes of one place's live tensors."""

    def __init__(self, place: int) -> None:
        self.place = place
        self._counted = self.peak = 0
        self._sizes: dict[weakref.ref[Tag], int] = {}
        self._dead: list[weakref.ref[Tag]] = []  # and still counted

    def allocate(self, tag: "Tag") -> None:
        # A finalizer written in Python could swallow a Ctrl-C.
        self._sizes[weakref.ref(tag, self._dead.append)] = tag.nbytes
        self._counted += tag.nbytes
        if (allocated := self.allocated) > self.peak:
            self.peak = allocated

    @property
    def allocated(self) -> int:
        with suppress(IndexError):  # another thread has taken the last
            while self._dead:
                freed = self._sizes.pop(self._dead.pop())
                self._counted -= freed
        return self._counted


class Tag:
    """A storage's place. It dies with the storage.

    C++ operators make tensors "on the device of my argument", which reaches us as "on the CPU". Such a tensor is
    *loose*: its place is a guess, and it goes with any other.
    """

    __slots__ = ("__weakref__", "holds_memory", "is_loose", "nbytes", "place")

    def __init__(self, memory: Memory, nbytes: int, is_loose: bool, holds_memory: bool) -> None:
        self.place, self.is_loose, self.holds_memory = memory.place, is_loose, holds_memory
        self.nbytes = -(-nbytes // _BLOCK) * _BLOCK * holds_memory
        memory.allocate(self)


class RunningCall:
    """One call from Python into torch, which may run many operators."""

    __slots__ = ("is_refused", "loose", "target")

    def __init__(self, target: int | None) -> None:
        self.target = target  # the place that the caller named
        self.loose: list[Any] = []  # storages
        self.is_refused = False


class ThreadState(threading.local):
    card = 0  # the current device
    last_place = CPU  # of the latest operator
    call: RunningCall | None = None


class Machine:
    current: ClassVar["Machine | None"] = None
    properties = Properties()
    card_planned: Any = None
    is_card_default = False  # by `torch.set_default_tensor_type`

    def __init__(self, count: int, *, any_card_is_own: bool = False, is_strict: bool = False) -> None:
        """A strict machine runs a card's own operators, and checks for races if ABREAST_CHECK_RACES says so."""
        self.count = count
        self.is_on = False
        self.thread = ThreadState()
        self.observer: Observer | None = None
        self.unsimulated: list[CannotSimulate] = []  # kept, since the program may catch them
        self.memory = [*map(Memory, range(count)), Memory(CPU)]
        self.devices = [*(torch.device("cuda", card) for card in range(count)), torch.device("cpu")]
        self.key = f"_virtual_place_{next(_serials)}"  # so an earlier machine's tensors are CPU tensors again
        self.any_card_is_own = any_card_is_own
        self.chooses_card_kernels = is_strict
        self.order = Order()
        checks_races = is_strict and is_switched_on(CHECK_VARIABLE)
        self.races = RaceChecker(self.order, self.key) if checks_races else None
        self.is_tracing = False  # for replay, with fakes that stand for tensors on cards
        self.graph: Any = None  # the CUDA graph that is capturing
        self.pools: dict[object, weakref.WeakSet[Any]] = {}  # the graphs that share each
        self._process = os.getpid()

    def capturing(self) -> Any:
        """The graph that this thread's work goes into, if there is one."""
        return self.graph if self.graph is not None and self.graph.thread == calling_thread() else None

    def refuse_while_capturing(self, what: str) -> None:
        if self.capturing() is not None:
            raise torch.AcceleratorError(f"CUDA error: operation not permitted when stream is capturing ({what})")

    def place_alias(self, alias: Tensor, tensor: Tensor) -> None:
        """`alias` has a storage of its own, which shares the memory of `tensor`."""
        self.put(modes.storage_of(alias), self.place_of(tensor), holds_memory=False)

    def destination(self, device: torch.device | None) -> torch.device | None:
        """The device that the script has named in the running call, for which C++ is given this one."""
        call = self.thread.call
        return device if call is None or call.target is None else self.devices[call.target]

    def compute(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], place: int | None) -> Any:
        if place != CPU and self.chooses_card_kernels:
            return run_as_on_a_card(op, args, kwargs)
        return _torch.kernel(op)(*args, **kwargs)

    def copy_storage(self, storage: Any, clone: Callable[[Any], Any]) -> Any:
        with modes.no_dispatch_modes():
            return clone(storage)

    def claim_for_this_process(self) -> None:
        """Let a forked process use the cards, as if it had been the first to."""
        self._process = os.getpid()

    def place_of(self, tensor: Tensor) -> int:
        return self.place_of_storage(modes.storage_of(tensor))

    def place_of_storage(self, storage: Any) -> int:
        tag = getattr(storage, self.key, None)
        return CPU if tag is None else int(tag.place)

    def put(self, storage: Any, place: int, *, is_loose: bool = False, holds_memory: bool = True) -> None:
        if storage is None:
            return
        vars(storage).pop(self.key, None)
        if (place != CPU or is_loose) and storage.device.type == "cpu":
            setattr(storage, self.key, Tag(self.memory[place], storage.nbytes(), is_loose, holds_memory))

    def is_loose(self, storage: Any) -> bool:
        return bool(getattr(getattr(storage, self.key, None), "is_loose", False))

    def place_named(self, device: Any) -> int | None:
        """The place that a `device=` argument means, or None for other kinds of device."""
        if not isinstance(device, int):
            with modes.no_function_modes():
                device = torch.device(device)
            if device.type != "cuda":
                return CPU if device.type == "cpu" else None
            device = self.thread.card if device.index is None else device.index
        return self.card(device)

    def card(self, index: int) -> int:
        if os.getpid() != self._process:
            raise RuntimeError(
                "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, "
                "you must use the 'spawn' start method"
            )
        if index < 0:
            raise RuntimeError("Device index must not be negative")
        if self.any_card_is_own:
            return 0
        if index >= self.count:
            raise torch.AcceleratorError("CUDA error: invalid device ordinal")
        return index

    def refuse(self, error: Exception, tensors: Sequence[Tensor]) -> None:
        """Raise what CUDA would raise, unless an observer wants to see what comes after."""
        call = self.thread.call
        if call is not None and call.is_refused:
            return  # one call may run many operators, and only the first shows the cause
        if self.observer is None:
            raise error
        if call is not None:
            call.is_refused = True
        self.observer.refused(error, tensors)

    def cannot_simulate(self, name: str, reason: str) -> NoReturn:
        self.unsimulated.append(CannotSimulate(f"{name} cannot run on virtual GPUs: {reason}."))
        raise self.unsimulated[-1]

    def on_card(self, card: int, call: Callable[[], Any]) -> Any:
        before, self.thread.card = self.thread.card, card
        try:
            return call()
        finally:
            self.thread.card = before
