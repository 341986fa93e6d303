"""The objects that `open` returns for writing: real on the rank that writes, and stand-ins on the others."""

import contextlib
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from os import fstat  # as it was before it was patched
from typing import Any

MOST_COPIED_BYTES = 1 << 28


class Handle(io.FileIO):
    """Says when it is closed: how long it is, and whether all went well until then."""

    after_close: Callable[[int, bool], None] | None = None
    _has_failed = False
    _handled: BaseException | None = None

    def watch(self, after_close: Callable[[int, bool], None]) -> None:
        self.after_close = after_close
        self._handled = sys.exception()  # a script may well save inside `except KeyboardInterrupt`

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError:
            self._has_failed = True
            raise

    def close(self) -> None:
        after_close, self.after_close = self.after_close, None
        error, size = sys.exception(), 0
        try:
            with contextlib.suppress(OSError, ValueError):
                size = fstat(self.fileno()).st_size
            super().close()
        finally:
            if after_close is not None:
                after_close(size, not self._has_failed and (error is self._handled or not _is_failure(error)))
            self._handled = None


def _is_failure(error: BaseException | None) -> bool:
    return bool(error.code) if isinstance(error, SystemExit) else not isinstance(error, GeneratorExit | None)


class Sink(Handle):
    """Has the real file's length and position, and takes no room however much is written to it."""

    real: str | None = None  # where the bytes would have gone

    def write(self, data: Any, /) -> int:
        if self.real is None:
            return super().write(data)
        size = memoryview(data).nbytes
        if (end := self.seek(size, os.SEEK_CUR)) > fstat(self.fileno()).st_size:
            self.truncate(end)
        return size

    def become_real(self) -> None:
        """In a worker that only this rank has, and that logs to a file which the script opened before."""
        if self.real is not None and not self.closed and os.path.exists(self.real):
            descriptor = os.open(self.real, os.O_WRONLY | os.O_APPEND)
            os.dup2(descriptor, self.fileno())
            os.close(descriptor)
            self.real = None


def nameless(folder: object) -> int:
    """The descriptor of a file that vanishes when it is closed."""
    with tempfile.TemporaryFile(dir=str(folder)) as file:
        return os.dup(file.fileno())


def snapshot(path: Any, folder: object) -> int:
    descriptor = nameless(folder)
    with open(path, "rb") as source, open(descriptor, "wb", closefd=False) as target:
        shutil.copyfileobj(source, target)
    os.lseek(descriptor, 0, os.SEEK_SET)
    return descriptor


def flags_of(mode: str) -> int:
    access = os.O_RDWR if "+" in mode else os.O_RDONLY if "r" in mode else os.O_WRONLY
    creation = {"w": os.O_CREAT | os.O_TRUNC, "a": os.O_CREAT | os.O_APPEND, "x": os.O_CREAT | os.O_EXCL}
    return access | sum(flags for letter, flags in creation.items() if letter in mode)


def is_sound(mode: object, buffering: int, *text_options: str | None) -> bool:
    """Whether `open` takes these arguments. If not, it raises before it touches the file."""
    if not isinstance(mode, str) or len(set(mode)) != len(mode) or not set(mode) <= set("rwax+bt"):
        return False
    fits_kind = ("t" not in mode and all(each is None for each in text_options)) if "b" in mode else buffering != 0
    return fits_kind and len(set(mode) & set("rwax")) == 1


def layered(raw: io.FileIO, mode: str, buffering: int, *text_options: Any) -> Any:
    """What `open` builds on a raw file."""
    if buffering == 0:
        return raw
    kind: Any = io.BufferedRandom if "+" in mode else io.BufferedWriter
    buffered = kind(raw, buffering if buffering > 1 else io.DEFAULT_BUFFER_SIZE)
    if "b" in mode:
        return buffered
    text = io.TextIOWrapper(buffered, *text_options, line_buffering=buffering == 1)  # type: ignore[misc]
    text.mode = mode  # type: ignore[misc]
    return text
