"""Any thread may use a split tensor. Whoever does holds `ORDER`, so that all devices meet their work in one order.

The garbage collector pauses meanwhile, since a finalizer that read a split tensor would meet half-finished work.
"""

import functools
import gc
import os
import threading
from contextvars import ContextVar
from typing import Any

LOCK = threading.RLock()
if hasattr(os, "fork"):
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

# True on a thread that the holder waits for. It would never get the lock, so its calls stay on this process's own card.
works_for_holder = ContextVar("works_for_holder", default=False)


def holds_order() -> bool:
    return bool(LOCK._is_owned())  # type: ignore[attr-defined]


class _ResumingCollection(functools.partial[None]):
    """A function that turns the collector on again when it is dropped, as `with` does once it has called it."""

    __del__ = staticmethod(gc.enable)


class _Order:
    """Entering and leaving run no Python code, so that no Ctrl-C can leave the lock held or the collector off."""

    # Each `next` calls both functions.
    __enter__: Any = staticmethod(functools.partial(next, zip(iter(LOCK.acquire, 0), iter(gc.disable, 0), strict=True)))

    @property
    def __exit__(self) -> Any:
        """`with` asks for this before it enters."""
        if holds_order():
            return LOCK.__exit__
        with LOCK:  # so that no other thread has paused it
            return _ResumingCollection(LOCK.__exit__) if gc.isenabled() else LOCK.__exit__


ORDER: Any = _Order()
