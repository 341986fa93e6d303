"""A plan takes a dozen traces, and its user should not have to wait for all in silence."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

Tell = Callable[[str], None]
_MOST_SILENT_SECONDS = 10


class Listener(NamedTuple):
    """It hears the verdict as soon as that is known, and then what is being tried."""

    verdict: Tell = lambda text: None
    progress: Tell = lambda text: None


SILENT = Listener()


@contextmanager
def never_silent(progress: Tell) -> Iterator[Tell]:
    """Give a `progress` that says again what is under way whenever it has said nothing for a while."""
    start, has_ended = time.monotonic(), threading.Event()
    latest, said_at = "tracing", start

    def say(text: str) -> None:
        nonlocal latest, said_at
        latest, said_at = text, time.monotonic()
        progress(text)

    def remind() -> None:
        nonlocal said_at
        while not has_ended.wait(max(said_at + _MOST_SILENT_SECONDS - time.monotonic(), 0)):
            if time.monotonic() >= said_at + _MOST_SILENT_SECONDS:
                said_at = time.monotonic()
                progress(f"after {said_at - start:.0f} s: {latest}")

    threading.Thread(target=remind, name="abreast", daemon=True).start()
    try:
        yield say
    finally:
        has_ended.set()
