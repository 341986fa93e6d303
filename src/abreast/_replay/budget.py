"""Tracing and recording take seconds, which a short run or a busy card would never earn back.

So under `auto`, the host's lost time is counted first, and no more than that is spent.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from abreast._fit.work import CPU_RATES
from abreast._torch.cuda_runtime import current_stream

STEP_FOR_FORWARD = 2  # the host's time for a forward and its backward, as a multiple of the forward's
_AVOIDABLE = 0.8  # of that time, where the card waits
_MOST_UNPAID = 0.08  # of the run so far, for all that will not soon pay for itself
_LAG, _LONGEST_LAG_SECONDS = 0.1, 0.005  # a card that ends this soon after the host's call has been waiting for it
_CALLS_BETWEEN_LOOKS = 4


class Budget:
    """All figures are seconds."""

    def __init__(self, *, is_unlimited: bool) -> None:
        self.is_unlimited = is_unlimited
        self._start = time.perf_counter()
        self._lost = self._spent = self._saved = 0.0
        self._calls = 0
        self._does_card_wait = False

    def note_slow_call(self, seconds: float, work: int, home: torch.device) -> None:
        """Count a call that has just run operator by operator. `work` is in multiply-adds on each device."""
        if self.is_unlimited:
            return
        if home.type == "cuda":
            if not self._calls % _CALLS_BETWEEN_LOOKS:
                self._does_card_wait = _is_done_within(min(_LAG * seconds, _LONGEST_LAG_SECONDS), home)
            self._calls += 1
            lost = _AVOIDABLE * seconds * self._does_card_wait
        else:  # the host is the device, and only its overhead can be saved
            lost = max(_AVOIDABLE * seconds - 4 * work / CPU_RATES.flops, 0) if work else 0
        self._lost += lost * (STEP_FOR_FORWARD if torch.is_grad_enabled() else 1)

    def note_saving(self, seconds: float) -> None:
        self._saved += seconds

    def allows(self, seconds: float, *, pays_soon: bool) -> bool:
        unpaid = self._spent - self._saved + seconds
        is_bearable = pays_soon or unpaid <= _MOST_UNPAID * (time.perf_counter() - self._start)
        return self.is_unlimited or (unpaid <= self._lost and is_bearable)

    @contextmanager
    def spending(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._spent += time.perf_counter() - start


def _is_done_within(seconds: float, card: torch.device) -> bool:
    event, deadline = current_stream(card.index).record_event(), time.perf_counter() + seconds
    while not event.query():
        if time.perf_counter() > deadline:
            return False
    return True
