"""A card's generator is a seed and an offset, so a device can start drawing where its own rows begin.

A CUDA graph allows no change of an offset while it captures. `GraphSeeks` gives each change a generator of its own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

import torch
from torch import Generator

from abreast._base.patching import patched

T = TypeVar("T")


def default_generator(device: torch.device) -> Generator:
    if device.type != "cuda":
        return torch.default_generator
    if device.index is None or not torch.cuda.default_generators:
        current = torch.cuda.current_device()  # which also makes the generators
        return torch.cuda.default_generators[current if device.index is None else device.index]
    return torch.cuda.default_generators[device.index]


def unnoticed(generator: Generator) -> Generator:
    """Return a handle that moves the generator without telling cuDNN, which would seed its dropout anew."""
    return generator.graphsafe_get_state() if generator.device.type == "cuda" else generator


@contextmanager
def restoring(generator: Generator) -> Iterator[Generator]:
    """Put the generator back where it was. It gives a handle through which to move it meanwhile."""
    handle, state = unnoticed(generator), generator.get_state()
    try:
        yield handle
    finally:
        handle.set_state(state)


def offset_of(generator: Generator) -> int:
    """During a capture this is 0, since `seek` then goes by the rehearsal."""
    return 0 if GraphSeeks.current is not None and GraphSeeks.current.is_capturing else generator.get_offset()


def seek(generator: Generator, offset: int) -> None:
    """Make a card's next kernel draw from this offset."""
    if GraphSeeks.current is None:
        unnoticed(generator).set_offset(offset)
    else:
        GraphSeeks.current.seek(offset)


class GraphSeeks:
    """Lets a CUDA graph hold code that calls `seek` on a card's default generator: rehearse, capture, then replay."""

    current: ClassVar["GraphSeeks | None"] = None

    def __init__(self, card: torch.device) -> None:
        self.is_capturing = False
        self._generator = default_generator(card)
        self._seeks: list[tuple[int, Generator]] = []  # each one's distance from the start, and who draws from there
        self._start = self._length = self._captured = 0

    def rehearse(self, work: Callable[[], T]) -> T:
        """Run the work as usual, and note where it seeks to."""
        self._start = self._generator.get_offset()
        with patched(GraphSeeks, current=self):
            result = work()
        self._length = self._generator.get_offset() - self._start
        return result

    def capture(self, graph: Any, work: Callable[[], T], **options: Any) -> T:
        """`options` are those of `torch.cuda.graph`."""
        own = self._generator.graphsafe_get_state()
        for _, generator in self._seeks:
            graph.register_generator_state(generator)
        with patched(GraphSeeks, current=self), patched(self, is_capturing=True), torch.cuda.graph(graph, **options):
            try:
                return work()
            finally:
                self._generator.graphsafe_set_state(own)

    def replay(self, graph: Any) -> None:
        """Draw what the work would from the generator's present state, and leave it where the work would."""
        seed, start = self._generator.initial_seed(), self._generator.get_offset()
        for distance, generator in self._seeks:
            generator.manual_seed(seed).set_offset(start + distance)
        graph.replay()
        unnoticed(self._generator).set_offset(start + self._length)

    def seek(self, offset: int) -> None:
        if self.is_capturing:
            self._generator.graphsafe_set_state(self._seeks[self._captured][1])
            self._captured += 1
        else:
            unnoticed(self._generator).set_offset(offset)
            self._seeks.append((offset - self._start, self._generator.clone_state()))
