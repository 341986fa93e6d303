"""What other code needs to know of virtual GPUs, without the cost of importing them."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

from abreast._patching import patched


class Simulated:
    current: ClassVar["Simulated | None"] = None

    def __init__(self, in_callback: Callable[[Callable[[], Any]], Any]) -> None:
        self.in_callback = in_callback
        self.until_the_end = ExitStack()  # for what has no meaning once these cards are gone


@contextmanager
def announced(in_callback: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    simulated = Simulated(in_callback)
    with patched(Simulated, current=simulated), simulated.until_the_end:
        yield


def seeing_cards(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """A Python kernel, made to see virtual cards if they are on. It runs inside a call, where it would not."""
    if (simulated := Simulated.current) is None:
        return kernel

    @functools.wraps(kernel)
    def run(*args: Any, **kwargs: Any) -> Any:
        return simulated.in_callback(functools.partial(kernel, *args, **kwargs))

    return run
