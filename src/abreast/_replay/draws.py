"""A replay must draw what the ordinary path would, and leave the generators where that would leave them.

A card's generator is a seed and an offset, so each draw is noted with its distance from the call's first offset. The
CPU's has no such order, so its state passes from draw to draw as a tensor of the program.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast._ops.generators import default_generator, restoring, seek, unnoticed
from abreast._torch.graphs import register_generator


class CardState(NamedTuple):
    seed: int
    offset: int

    @classmethod
    def of(cls, home: torch.device) -> "CardState | None":
        if home.type != "cuda":
            return None
        generator = default_generator(home)
        return cls(generator.initial_seed(), generator.get_offset())


def drawing_on_cpu(kernel: Callable[..., Any], state: Tensor, /, *args: Any, **kwargs: Any) -> tuple[Any, Tensor]:
    """Run a kernel from this state of the CPU's generator. Also returns the state after it."""
    torch.default_generator.set_state(state)
    return kernel(*args, **kwargs), torch.default_generator.get_state()


@contextmanager
def keeping_generators(home: torch.device) -> Iterator[None]:
    """Put back the CPU's generator, and the card's if `home` is one."""
    with ExitStack() as stack:
        for device in {torch.device("cpu"), home}:
            stack.enter_context(restoring(default_generator(device)))
        yield


def move_card_to(home: torch.device, state: Sequence[int], distance: int = 0) -> None:
    generator = default_generator(home)
    unnoticed(generator).manual_seed(state[0])
    seek(generator, state[1] + distance)


class GraphDraws:
    """A CUDA graph allows no change of an offset while it captures. So each change gets a generator of its own."""

    def __init__(self, graph: Any, card: torch.device, distances: Sequence[int]) -> None:
        self._default = default_generator(card)
        self._seeks = [(distance, self._default.clone_state()) for distance in distances]
        for _, generator in self._seeks:
            register_generator(graph, generator)

    @contextmanager
    def capturing(self) -> Iterator[Callable[[int], object]]:
        """Within a capture. It gives the function to call before the draw at each distance."""
        own, generators = self._default.graphsafe_get_state(), (generator for _, generator in self._seeks)
        try:
            yield lambda distance: self._default.graphsafe_set_state(next(generators))
        finally:
            self._default.graphsafe_set_state(own)

    def before_replay(self, state: Sequence[int]) -> None:
        seed, offset = state
        for distance, generator in self._seeks:
            generator.manual_seed(seed).set_offset(offset + distance)
