"""What other code needs to know of virtual GPUs, without the cost of importing them."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, ClassVar, Protocol

from abreast._base.patching import patched


class VirtualCards(Protocol):
    card_planned: Any  # the card that `abreast plan` traces for, if it does

    def place_alias(self, alias: Any, tensor: Any) -> None: ...

    def destination(self, device: Any) -> Any: ...


class Simulated:
    current: ClassVar["Simulated | None"] = None

    def __init__(
        self,
        cards: VirtualCards,
        in_callback: Callable[[Callable[[], Any]], Any],
        pass_down: Callable[..., Any],
        tracing: Callable[..., AbstractContextManager[None]],
    ) -> None:
        self.pass_down = pass_down  # for a dispatch mode above the cards' own
        self.tracing = tracing  # for Dynamo, and for its guards
        self.cards = cards
        self.in_callback = in_callback
        self.has_followers = False  # whether `parallelize` starts some, as it does on real cards
        self.until_the_end = ExitStack()  # for what has no meaning once these cards are gone

    @contextmanager
    def announced(self) -> Iterator[None]:
        with patched(Simulated, current=self), self.until_the_end:
            yield


def seeing_cards(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """A Python kernel, made to see virtual cards if they are on. It runs inside a call, where it would not."""
    if (simulated := Simulated.current) is None:
        return kernel

    @functools.wraps(kernel)
    def run(*args: Any, **kwargs: Any) -> Any:
        return simulated.in_callback(functools.partial(kernel, *args, **kwargs))

    return run
