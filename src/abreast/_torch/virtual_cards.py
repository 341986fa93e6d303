"""Code that torch calls back may run with function modes off, and would take a virtual card's tensors for the CPU's."""

from collections.abc import Callable
from typing import Any, TypeVar

from abreast import _torch
from abreast._base.simulated import Simulated, seeing_cards

T = TypeVar("T")


def on_cards(call: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Make a call that sees virtual cards, wherever within torch it is made."""
    if Simulated.current is None:
        return call(*args, **kwargs)
    with _torch.with_function_modes():
        return seeing_cards(call)(*args, **kwargs)  # type: ignore[no-any-return]
