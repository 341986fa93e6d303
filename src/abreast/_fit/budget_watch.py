"""Not all work can be made to fit. A run that passes its budget must at least say so."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from abreast._base.limits import peak_resident_bytes
from abreast._base.live_objects import live_objects
from abreast._base.patching import around, wrapped
from abreast._fit import outcome
from abreast._fit.memory_accounting import counts_process, library_bytes, storages_of

_SECONDS_BETWEEN_CHECKS = 0.5


class BudgetWatch:
    def __init__(self, budget: int, tell: Callable[[str], None], *, is_whole_script: bool) -> None:
        self._budget, self._tell = budget, tell
        self._process = os.getpid()
        self._has_told = False
        self._next_check = 0.0
        self._other_bytes = 0  # the most that the process has been seen to hold beside its tensors
        # What came before is not this run's doing.
        self._resident_peak = peak_resident_bytes()
        self._card_peak = 0 if is_whole_script else _peak_on_cards()

    @contextmanager
    def active(self) -> Iterator[None]:
        def before_reset(stock: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
            self.check(surely=True)
            self._card_peak = 0
            stock(*args, **kwargs)

        with (
            register_optimizer_step_post_hook(lambda *_: self.check()),
            wrapped(torch.cuda, reset_peak_memory_stats=around(before_reset)),
        ):
            yield
        self.check(surely=True)

    def check(self, *, surely: bool = False) -> None:
        if self._has_told or not (surely or time.monotonic() > self._next_check) or os.getpid() != self._process:
            return
        on_cards = _peak_on_cards()
        peak = on_cards * (on_cards > self._card_peak) if on_cards else self._peak_on_cpu()
        self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        if peak > self._budget:
            self._has_told = True
            self._tell(outcome.exceeded(peak, self._budget))

    def _peak_on_cpu(self) -> int:
        """Its allocator keeps no count, so the tensors' peak is the process's, less all else that it holds."""
        if (peak := peak_resident_bytes()) <= max(self._resident_peak, self._budget + self._other_bytes):
            return 0
        self._resident_peak = peak
        tensor_bytes = sum(storages_of(live_objects(Tensor), is_traced=False).values())
        others = psutil.Process().memory_info().rss - tensor_bytes + library_bytes()
        if counts_process(self._budget, others):
            return peak
        self._other_bytes = max(self._other_bytes, others)
        return peak - self._other_bytes


def _peak_on_cards() -> int:
    cards = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    return max(map(torch.cuda.max_memory_allocated, cards), default=0)
