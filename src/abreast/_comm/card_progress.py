"""When a collective hangs, every card looks stuck. Only a follower can tell whether its own had got that far."""

import queue
import threading
from time import sleep
from typing import Any

import torch
import torch.distributed as dist

from abreast._torch.cuda_runtime import current_stream

_SECONDS_BETWEEN_REPORTS = 0.5


def key_of_progress(device: int) -> str:
    return f"reached-{device}"


class CardProgress(threading.Thread):
    """Keeps the number of collectives that a follower's card has come to in the store, for the lead to read."""

    def __init__(self, store: dist.Store, device: int) -> None:
        super().__init__(name="abreast", daemon=True)
        self._store, self._key, self._card = store, key_of_progress(device), torch.cuda.current_device()
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def before_collective(self) -> None:
        self._events.put(current_stream(self._card).record_event())

    def run(self) -> None:
        torch.cuda.set_device(self._card)
        reached, event = 0, None
        while True:
            event = event or self._events.get()  # an idle follower sleeps here
            sleep(_SECONDS_BETWEEN_REPORTS)
            try:
                while event is not None and event.query():
                    reached, event = reached + 1, None if self._events.empty() else self._events.get()
            except RuntimeError:  # the card has failed, which the follower's next kernel reports
                return
            self._store.set(self._key, str(reached))
