"""A script frees, limits and waits for "its" card. It means every card of the job."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from abreast._base.order import works_for_holder
from abreast._comm.followers import Followers
from abreast._torch import cuda_runtime


def _on_own_card(device: int, name: str, args: list[Any]) -> list[Tensor]:
    cuda_runtime.call_on_current_card(name, args)
    return []


@contextmanager
def followers_cards_too(followers: Followers) -> Iterator[None]:
    def everywhere(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def call(*args: Any) -> Any:
            result = stock(*args)
            if works_for_holder.get() or not followers.are_reachable or followers.stream.lost is not None:
                return result
            if name in cuda_runtime.LIMITING:
                followers.open_cards(torch.device("cuda", args[-1]))
            if followers.stream.card is not None or name in cuda_runtime.CONFIGURING:
                followers.run(_on_own_card, [name, args])
                if name in cuda_runtime.WAITING:
                    followers.roll_call()
            return result

        return call

    with cuda_runtime.around_card_calls(everywhere):
        yield
