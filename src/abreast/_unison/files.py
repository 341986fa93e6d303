"""Python's own file functions, on the one history of the disk."""

import builtins
import contextlib
import functools
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from os import fstat  # as it was before it was patched
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from abreast._patching import patched, patched_everywhere, patched_in_defaults
from abreast._unison.calls import Call, Role, standing_for
from abreast._unison.disk import Disk
from abreast._unison.folders import listing_functions
from abreast._unison.handles import MOST_COPIED_BYTES, Handle, Sink, flags_of, is_sound, layered, nameless, snapshot

_CHANGES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# The parameter that names what is changed, and its position.
_OF_OS = {
    **dict.fromkeys(("mkdir", "remove", "unlink", "rmdir", "chmod", "chown", "utime", "truncate"), ("path", 0)),
    **dict.fromkeys(("rename", "replace", "link", "symlink"), ("dst", 1)),
    **dict.fromkeys(("makedirs", "removedirs"), ("name", 0)),
}
_OF_SHUTIL = {
    **dict.fromkeys(("copy", "copy2", "copyfile", "copytree", "copymode", "copystat", "move"), ("dst", 1)),
    "rmtree": ("path", 0),
    "make_archive": ("base_name", 0),
    "unpack_archive": ("extract_dir", 1),
}
_MOVES = ("rename", "replace", "move", "copy", "copy2", "copyfile")
_REMOVALS = ("remove", "unlink", "rmdir", "removedirs", "rmtree")


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], name: str, position: int) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)


class Files:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._calls = disk.calls
        self._open, self._open_descriptor, self._map = builtins.open, os.open, mmap.mmap
        self._sinks: weakref.WeakSet[Sink] = weakref.WeakSet()
        self._earlier: set[Callable[[bool], None]] = set()  # what settles the earlier version of each open file
        self._too_large: set[tuple[int, int]] = set()
        self._opened = 0

    def open(
        self,
        file: Any,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        closefd: bool = True,
        opener: Any = None,
    ) -> Any:
        text_options = encoding, errors, newline
        is_usual = opener is None and closefd and is_sound(mode, buffering, *text_options)  # an opener has `os.open`
        flags = flags_of(mode) if is_usual else 0
        call = self._disk.call_on(file if is_usual else None, changes=bool(flags & _CHANGES))
        if call.role is Role.OWN:
            return self._open(file, mode, buffering, *text_options, closefd, opener)
        if not flags & _CHANGES:
            opener = lambda *_: self._to_read(call, file, flags)  # noqa: E731
            return self._open(file, mode, buffering, *text_options, opener=opener)
        settle: Callable[[bool], None] | None = None

        def set_aside() -> None:
            nonlocal settle
            if "w" in mode and "b" in mode and (settle := self._disk.unfinished.set_aside(file)) is not None:
                self._earlier.add(settle)

        try:
            descriptor, is_real, number = self._to_write(call, file, flags, 0o666, set_aside)
        except BaseException:
            self._settle(settle, is_complete=False)
            raise
        raw = (Handle if is_real or "+" in mode else Sink)(descriptor, mode.replace("t", ""))
        raw.name = os.fspath(file)
        if isinstance(raw, Sink):
            raw.real = os.path.abspath(os.fsdecode(file))
            self._sinks.add(raw)
        raw.watch(functools.partial(self._after_close, os.path.abspath(os.fsdecode(file)), number, settle))
        return layered(raw, mode, buffering, *text_options)

    def _after_close(self, path: str, number: int | None, settle: Any, size: int, is_ok: bool) -> None:
        self._settle(settle, is_complete=is_ok)
        if number is None:
            self._disk.leave_to_lead(path, size)
        elif self._calls.is_in_step:  # compiled code may read the file next, and cannot be made to wait there
            if self._disk.has_nodes:
                self._calls.barrier(("closed", number))
            else:
                self._calls.decide(("closed", number), lambda: None)

    def _settle(self, settle: Callable[[bool], None] | None, *, is_complete: bool) -> None:
        if settle in self._earlier and settle is not None and self._calls.ranks.is_own_process:
            self._earlier.discard(settle)
            self._calls.act(settle, is_complete)

    def keep_open_files(self, *_: object) -> None:
        """A file that stays open through a training step is a log, and its earlier version is not wanted back."""
        for settle in list(self._earlier):
            self._settle(settle, is_complete=True)

    def open_descriptor(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        is_nameless = hasattr(os, "O_TMPFILE") and flags & os.O_TMPFILE == os.O_TMPFILE
        call = self._disk.call_on(None if is_nameless or dir_fd is not None else path, changes=bool(flags & _CHANGES))
        if call.role is Role.OWN:
            return self._open_descriptor(path, flags, mode, dir_fd=dir_fd)
        if flags & _CHANGES:
            return self._to_write(call, path, flags, mode, lambda: None)[0]
        return self._to_read(call, path, flags)

    def _to_read(self, call: Call, path: Any, flags: int) -> int:
        path, opened = os.fspath(self._disk.named(path)), []
        copy = self._disk.before_reading(call, path, lambda: opened.append(self._open_descriptor(path, flags)))
        return opened[0] if opened else self._open_descriptor(path, flags) if copy is None else copy

    def _to_write(
        self, call: Call, path: Any, flags: int, mode: int, prepare: Callable[[], None]
    ) -> tuple[int, bool, int | None]:
        """A descriptor, whether it is the file's own, and the number that the lead gave it."""
        opened = []

        def really() -> tuple[int | None, int]:
            prepare()
            opened.append(self._open_descriptor(path, flags, mode))
            self._disk.opened_for_writing(opened[0])
            self._opened += 1
            return self._opened, fstat(opened[0]).st_size

        def seemingly() -> tuple[int | None, int]:
            return None, 0

        # What is read from the file must be taken before the lead can change it.
        copy = self._copy_of(call, path) if flags & os.O_RDWR and not flags & (os.O_TRUNC | os.O_EXCL) else None
        try:
            if call.role is Role.TOGETHER:
                number, size = self._disk.change((call.key, "open"), path, really, seemingly)
            else:
                number, size = seemingly()
                self._disk.leave_to_lead(path, 0)
        except BaseException:
            for descriptor in filter(None, [copy, *opened]):
                os.close(descriptor)
            raise
        if opened:
            if copy is not None:
                os.close(copy)
            return opened[0], True, number
        if copy is None:
            copy = self._calls.act(nameless, self._disk.folder)
            os.ftruncate(copy, size)
        os.lseek(copy, 0, os.SEEK_END if flags & os.O_APPEND else os.SEEK_SET)
        return copy, False, number

    def _copy_of(self, call: Call, path: Any) -> int | None:
        path = self._disk.named(path)
        copy = self._disk.before_reading(call, path, lambda: None)
        with self._calls.acting():
            if copy is not None or self._calls.is_lead or not os.path.isfile(path):
                return copy
            if (status := os.stat(path)).st_size <= MOST_COPIED_BYTES:
                return snapshot(path, self._disk.folder)
            self._too_large.add((status.st_dev, status.st_ino))  # numpy opens a data set like this by default
            return self._open_descriptor(path, os.O_RDONLY)

    def _mapping_class(self) -> type:
        stock, too_large = self._map, self._too_large

        class Kind(type):
            def __instancecheck__(cls, instance: object) -> bool:
                return isinstance(instance, stock) if cls is mapping else super().__instancecheck__(instance)

        class mapping(stock, metaclass=Kind):  # type: ignore[misc, valid-type]
            """What this rank writes to a file that was too large to copy stays in its memory."""

            def __new__(cls, fileno: int, *args: Any, **kwargs: Any) -> Any:
                if too_large and fileno >= 0 and ((status := fstat(fileno)).st_dev, status.st_ino) in too_large:
                    kwargs = {**kwargs, "access": mmap.ACCESS_COPY} if "prot" not in kwargs else kwargs
                return stock.__new__(stock if cls is mapping else cls, fileno, *args, **kwargs)

        return mapping

    def _changing(self, stock: Any, parameter: str, position: int) -> Any:
        def change(*args: Any, **kwargs: Any) -> Any:
            path = argument(args, kwargs, parameter, position)
            path = "." if path is None and stock.__name__ == "unpack_archive" else path
            call = self._disk.call_on(path, changes=True)
            if call.role is Role.OWN:
                return stock(*args, **kwargs)
            if call.role is Role.TOGETHER:
                return self._disk.change((call.key, stock.__name__), path, lambda: stock(*args, **kwargs), lambda: None)
            if stock.__name__ in _MOVES and args:
                self._disk.leave_to_lead(path, self._disk.size_left_to_lead(args[0]))
                self._disk.leave_to_lead(args[0], None)
            elif stock.__name__ in ("mkdir", "makedirs", *_REMOVALS):
                self._disk.leave_to_lead(path, None if stock.__name__ in _REMOVALS else 0)
            return path if stock.__module__ == "shutil" and parameter == "dst" else None

        return standing_for(stock, change)

    def _looking(self, stock: Any) -> Any:
        def look(path: Any, *args: Any, **kwargs: Any) -> Any:
            call = self._disk.call_on(path if kwargs.get("dir_fd") is None else None, changes=False)
            if call.role is Role.OWN:
                return stock(path, *args, **kwargs)
            return self._disk.look(call, path, stock.__name__, lambda named: stock(named, *args, **kwargs))

        return standing_for(stock, look)

    def _entering(self, stock: Any) -> Any:
        def chdir(path: Any) -> None:
            if self._disk.call_on(path, changes=False).role is Role.TOGETHER:
                path = self._disk.named(path)
                if os.path.isdir(path) and self._disk.has_nodes:  # a subprocess may have made it, on the lead's node
                    self._calls.act(os.makedirs, path, exist_ok=True)
            stock(path)

        return standing_for(stock, chdir)

    def become_real(self) -> None:
        for sink in list(self._sinks):
            sink.become_real()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        of_os = {name: self._changing(getattr(os, name), *place) for name, place in _OF_OS.items()}
        of_os |= {name: self._looking(getattr(os, name)) for name in ("stat", "lstat", "access", "readlink", "statvfs")}
        of_os |= {"open": standing_for(os.open, self.open_descriptor), "chdir": self._entering(os.chdir)}
        of_os["fstat"] = self._calls.agreed(fstat)  # locks check that their descriptor is the file at their path
        of_shutil = {name: self._changing(getattr(shutil, name), *place) for name, place in _OF_SHUTIL.items()}
        stock_unlink, stock_realpath = os.unlink, os.path.realpath

        def own_realpath(*args: Any, **kwargs: Any) -> Any:
            """The way to a file differs from node to node."""
            return self._calls.act(stock_realpath, *args, **kwargs)

        with contextlib.ExitStack() as stack:
            stack.enter_context(patched(os, **of_os, **listing_functions(self._disk)))
            stack.enter_context(patched(shutil, **of_shutil))
            stack.enter_context(patched(os.path, realpath=standing_for(os.path.realpath, own_realpath)))
            stack.enter_context(patched_everywhere(self._open, standing_for(self._open, self.open)))
            stack.enter_context(patched_in_defaults(tempfile._TemporaryFileCloser, stock_unlink, os.unlink))  # type: ignore[attr-defined]
            if not self._calls.is_lead:
                stack.enter_context(patched(mmap, mmap=self._mapping_class()))
            stack.enter_context(register_optimizer_step_post_hook(self.keep_open_files))
            stack.callback(self.keep_open_files)  # Python closes what is still open when it exits
            yield
