"""A card's generator is a seed and an offset, so a device can start drawing where its own rows begin."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Generator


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


def seek(generator: Generator, offset: int) -> None:
    """Make a card's next kernel draw from this offset."""
    unnoticed(generator).set_offset(offset)
