"""The script sees one card, which is its rank's own."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from abreast._frames import printable, user_line
from abreast._patching import patched
from abreast._unison.calls import Calls, standing_for

_VARIABLE = "CUDA_VISIBLE_DEVICES"


def advice_on_cards(error: BaseException) -> str | None:
    if "invalid device ordinal" in str(error):
        return 'abreast: each rank sees one card. Call it "cuda", and choose the cards with CUDA_VISIBLE_DEVICES.'
    return None


@contextmanager
def own_card(calls: Calls, *, is_real: bool) -> Iterator[None]:
    stock_put, stock_set = os.putenv, torch.cuda.set_device
    explained: set[str] = set()

    def putenv(name: Any, value: Any) -> None:
        cards = os.fsdecode(value)
        # A script that hides every card wants the CPU, and all ranks can do that.
        if os.fsdecode(name) != _VARIABLE or cards in ("", "-1") or calls.is_own or calls.ranks.count == 1:
            stock_put(name, value)
        elif cards not in explained:
            explained.add(cards)
            message = (
                f"abreast: {user_line()} sets {_VARIABLE}={printable(cards)}, which would put every rank on the same "
                f"card, so it has no effect. To choose the cards: {_VARIABLE}=0,1 abreast run ...\n"
            )
            os.write(2, message.encode(errors="replace"))

    with ExitStack() as stack:
        stack.enter_context(patched(os, putenv=standing_for(stock_put, putenv), cpu_count=calls.agreed(os.cpu_count)))
        stack.enter_context(patched(torch.cuda, mem_get_info=calls.agreed(torch.cuda.mem_get_info)))
        if is_real:  # torch counts cards by reading the variable, as the script has set it
            count = standing_for(torch.cuda.device_count, lambda: int(os.environ.get(_VARIABLE) not in ("", "-1")))
            choose = standing_for(stock_set, lambda device: stock_set(0))
            stack.enter_context(patched(torch.cuda, device_count=count, set_device=choose))
        yield
