"""A process with no followers holds every share itself. That is of use once they can wait in the host's memory."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


class NoFollowers:
    """What sharded tensors ask of `Followers`, with nobody to instruct."""

    count = 1
    are_reachable = True
    description = ""

    def run(
        self,
        routine: object,
        row: Sequence[Any],
        results: int = 0,
        written: object = (),
        then: Callable[[], Any] = tuple,
    ) -> tuple[list[Any], Any]:
        return [None] * results, then()

    def make(self, routine: object, *row: Any) -> Any:
        return None

    def deal(self, rows: Sequence[Tensor]) -> Any:
        return None

    def stacked(self, own: Tensor, remote: object) -> Tensor:
        return own[None]
