"""Dynamo cannot trace through the modes that make virtual cards, and C++ aborts on a fake tensor of a missing card.

So a call is traced with the cards hidden, on fakes that lie on the CPU. Python is told that they lie on the card.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from torch import Tensor

from abreast._base.patching import patched
from abreast._simulator.machine import CPU, Machine
from abreast._torch import modes


@contextmanager
def tracing_cards(machine: Machine, weight: Tensor | None) -> Iterator[None]:
    """Hide the cards from Dynamo's guards. With one of the call's weights, also prepare for tracing the call."""
    place = CPU if weight is None else machine.place_of(weight)
    with modes.without_modes(), patched(machine, is_tracing=True):
        from abreast._torch.traced_python import posing_as

        with nullcontext() if place == CPU else posing_as(machine.devices[place]):
            yield
