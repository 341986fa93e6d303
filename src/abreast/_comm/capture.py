"""While the script captures a CUDA graph, no work may leave the lead's card, and no thread may ask about an event."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar


class Capture:
    is_under_way: ClassVar[bool] = False
    has_been_scripts: ClassVar[bool] = False  # whether the script has ever captured a graph of its own
    cannot_begin: ClassVar = threading.Lock()  # held by a thread while it asks about events

    @classmethod
    @contextmanager
    def under_way(cls) -> Iterator[None]:
        try:
            with cls.cannot_begin:
                cls.is_under_way = True
            yield
        finally:
            cls.is_under_way = False
