"""One copy-on-write overlay for all of a run's ranks, beneath the patches that let only the lead write."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from abreast._patching import patched, patched_in_defaults
from abreast._sandbox.landlock import version
from abreast._sandbox.native import native_files
from abreast._sandbox.overlay import Overlay
from abreast._unison.calls import Calls


class _RanksOverlay(Overlay):
    """Its own looks at the disk differ from rank to rank, so they must not be put to the lead."""

    def __init__(self, scratch: str) -> None:
        super().__init__(scratch)
        self._outside = threading.local()

    @contextmanager
    def _switched(self, *, is_on: bool) -> Iterator[None]:
        calls, outer = Calls.current, getattr(self._outside, "is_own", False)
        if calls is not None and not is_on:
            self._outside.is_own = calls.is_own
        try:
            with super()._switched(is_on=is_on), calls.acting(outer or not is_on) if calls else nullcontext():
                yield
        finally:
            self._outside.is_own = outer


@contextmanager
def files_untouched(scratch: Path) -> Iterator[None]:
    overlay, stock_unlink = _RanksOverlay(str(scratch)), os.unlink
    # Without the kernel's help, `os.system("rm -r logs")` can only be left out.
    shell = nullcontext() if version() else patched(os, system=lambda command: 0)
    with (
        shell,
        native_files(overlay),
        overlay.installed(),
        patched_in_defaults(tempfile._TemporaryFileCloser, stock_unlink, os.unlink),  # type: ignore[attr-defined]
    ):
        yield
