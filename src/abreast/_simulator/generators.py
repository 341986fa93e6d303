"""Random numbers on virtual cards.

As on CUDA, a generator's state is a seed and an offset, cards with one seed draw the same numbers, and neither the
CPU's stream nor another card's is disturbed. The numbers are not those of a real card.
"""

import secrets
import struct
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from abreast._base.patching import patched
from abreast._ops.dropout_kernels import OFFSET_STEP, rounded_up, threads_of
from abreast._simulator.kernels.stand_ins import drawing
from abreast._simulator.machine import CPU, Machine
from abreast._torch import modes

_STOCK = torch.Generator
_STATE = struct.Struct("<QQ")
_on_cards: "weakref.WeakValueDictionary[int, CardGenerator]" = weakref.WeakValueDictionary()


class CardGenerator(_STOCK):
    def __new__(cls, device: torch.device) -> "CardGenerator":
        return super().__new__(cls)

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seed, self._offset = 67280421310721, 0  # torch's default seed
        self.was_seeded = True  # or moved, since cuDNN last asked
        self.captured_state = self  # that a graph which is capturing will draw from
        _on_cards[modes.generator_id(self)] = self

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    def manual_seed(self, seed: int) -> "CardGenerator":
        self._seed, self._offset = int(seed) % 2**64, 0
        self.was_seeded = True
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(53)).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> "CardGenerator":
        if Machine.current is not None:
            Machine.current.refuse_while_capturing("a generator's offset is set")
        self._offset, self.was_seeded = offset, True
        return self

    def take_offsets(self, count: int) -> int:
        """Move on by so many. Returns a number for the seed and the first of them, which grows as the offset does."""
        first, self._offset = self._offset, self._offset + rounded_up(count, OFFSET_STEP)
        return (zlib.crc32(self._seed.to_bytes(8)) << 30) + first

    def graphsafe_get_state(self) -> Any:
        return _SharedState(self)

    def graphsafe_set_state(self, state: Any) -> "CardGenerator":
        self.captured_state = state if isinstance(state, CardGenerator) else self
        return self

    @contextmanager
    def standing_still(self) -> Iterator[None]:
        with patched(self, _seed=self._seed, _offset=self._offset):
            yield

    def drawing_from(self, other: "CardGenerator", draw: Callable[[], object]) -> None:
        """Let a draw from this generator take the other's numbers, and move the other."""
        if other is self:
            draw()
            return
        with patched(self, _seed=other._seed, _offset=other._offset):
            draw()
            other._offset = self._offset

    def get_state(self) -> Tensor:
        return torch.frombuffer(bytearray(_STATE.pack(self._seed, self._offset)), dtype=torch.uint8)

    def set_state(self, state: Tensor) -> "CardGenerator":
        if state.dtype is not torch.uint8 or not state.is_cpu:
            raise TypeError("RNG state must be a torch.ByteTensor")
        if state.numel() != _STATE.size:
            raise RuntimeError("RNG state is wrong size")
        self._seed, self._offset = _STATE.unpack(bytes(state.tolist()))
        self.was_seeded = True
        return self

    def clone_state(self) -> "CardGenerator":
        return CardGenerator(self._device).manual_seed(self._seed).set_offset(self._offset)

    def __reduce__(self) -> Any:
        return CardGenerator, (self._device,), {name: each for name, each in vars(self).items() if each is not self}

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)


class _SharedState:
    """Moves a generator, and does not tell cuDNN."""

    def __init__(self, generator: CardGenerator) -> None:
        self._generator = generator

    def manual_seed(self, seed: int) -> None:
        with patched(self._generator, was_seeded=False):
            self._generator.manual_seed(seed)

    def set_offset(self, offset: int) -> None:
        with patched(self._generator, was_seeded=False):
            self._generator.set_offset(offset)

    def set_state(self, state: Tensor) -> None:
        with patched(self._generator, was_seeded=False):
            self._generator.set_state(state)


class _AnyGenerator(type):
    def __call__(cls, device: Any = "cpu") -> Any:
        device = torch.device(device)
        return CardGenerator(device) if device.type == "cuda" else _STOCK(device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _STOCK)


class Generator(metaclass=_AnyGenerator):
    """Stands in for `torch.Generator`."""


class Generators:
    def __init__(self, machine: Machine) -> None:
        self.defaults = [CardGenerator(device) for device in machine.devices[: machine.count]]
        for generator in self.defaults:
            generator.manual_seed(torch.initial_seed())  # a seed set before the simulation would have reached them
        self._machine = machine
        self._lock = threading.RLock()

    def draw(self, place: int | None, compute: Callable[[Any, Any], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Lend the CPU's generator to a card for one operator, since not every operator can be given another."""
        given = next((each for each in (*args, *kwargs.values()) if isinstance(each, _STOCK)), None)
        own = None if given is None else _on_cards.get(modes.generator_id(given))
        if given is not None and place is not None and (own is None) != (place == CPU):
            wanted, found = ("cpu", "cuda") if place == CPU else ("cuda", "cpu")
            error = RuntimeError(f"Expected a '{wanted}' device type for generator but found '{found}'")
            self._machine.refuse(error, [])
        if given is None:
            place = self._machine.thread.last_place if place is None else place
            own = None if place == CPU else self.defaults[place]
        with self._lock, modes.no_dispatch_modes():
            if own is None:
                return compute(args, kwargs)
            drawing.threads = threads_of(self._machine.properties)
            drawing.take_offsets = own.take_offsets
            lent = torch.default_generator
            before = lent.get_state()
            try:
                fresh = lent.manual_seed(zlib.crc32(_STATE.pack(own.initial_seed(), own.get_offset()))).get_state()
                result = compute(
                    [None if each is given else each for each in args],
                    {name: None if each is given else each for name, each in kwargs.items()},
                )
                if not torch.equal(lent.get_state(), fresh):  # attention draws only if it has dropout
                    own.take_offsets(1)
                return result
            finally:
                lent.set_state(before)
