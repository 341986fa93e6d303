"""One history of the disk for all ranks.

The lead changes a file only once the others have reached that call, so none is still reading it. They go on only once
it is done, and take the lead's answer to what exists. A node that does not share the lead's folder makes the same
changes to its own.
"""

import contextlib
import os
import secrets
import site
import sysconfig
import zlib
from collections.abc import Callable, Hashable
from os import fstat  # as it was before it was patched
from time import monotonic, sleep
from typing import Any, TypeVar

from abreast._unison.calls import Call, Calls, Role
from abreast._unison.handles import nameless, snapshot
from abreast._unison.unfinished import Unfinished

T = TypeVar("T")

_SYSTEM = ("/dev/", "/proc/", "/sys/")
_INSTALLED = (*{f"{sysconfig.get_path('stdlib')}/", *(f"{each}/" for each in site.getsitepackages())}, "/etc/")
_PIECE = 1 << 20
_SECONDS_FOR_LEADS_THREAD = 120
_MOST_REMEMBERED = 4096


class Disk:
    def __init__(self, calls: Calls) -> None:
        self.calls = calls
        self.folder = calls.ranks.folder
        self.unfinished = Unfinished(self.folder)
        self.has_nodes = calls.ranks.network.has_nodes
        self._is_first_of_node = calls.ranks.rank == calls.ranks.network.local_ranks[0]
        self._writes_in: dict[str, bool] = {}  # whether this node is the first that has the folder
        self._aliases: dict[str, str] = {}  # the lead's names for files that this rank named otherwise, by its pid say
        self._written: dict[int, tuple[int, int]] = {}  # descriptors that are open for writing, and their files
        self._left_to_lead: dict[str, int] = {}  # what other threads did not write, and how long it would be

    def call_on(self, path: Any, *, changes: bool) -> Call:
        if self.calls.is_own or not isinstance(path, str | bytes | os.PathLike):
            return Call(Role.OWN, 0)
        name = os.fsdecode(path)
        is_system = name.startswith(_SYSTEM) and not name.startswith("/dev/shm/")
        if is_system or name.startswith(f"{self.folder}/") or (not changes and name.startswith(_INSTALLED)):
            return Call(Role.OWN, 0)
        role, key = self.calls.here()
        is_real = role is Role.IMPORTING or (role is Role.ASIDE and self._writes_aside(name))
        return Call(Role.OWN if is_real else role, key)

    def _writes_aside(self, path: str) -> bool:
        """Other threads cannot ask who shares a folder, and go by the nearest one that is known."""
        folder = os.path.abspath(path)
        while not self.calls.is_lead and folder != "/" and folder not in self._writes_in:
            folder = os.path.dirname(folder)
        return self.calls.is_lead or self._writes_in.get(folder, False)

    def _about(self, key: Hashable, path: Any, action: Callable[[], T], otherwise: Callable[[], T]) -> tuple[T, bool]:
        """The lead's outcome, and whether that is about a file of this name. Nodes may keep theirs elsewhere."""
        name = os.path.basename(os.path.normpath(path))

        def outcome(function: Callable[[], T]) -> tuple[Any, Any, OSError | None]:
            try:
                return name, function(), None
            except OSError as error:
                return name, None, error

        leads, result, error = self.calls.decide(key, lambda: outcome(action), lambda: outcome(otherwise))
        if error is not None and leads == name:
            raise error
        return result, leads == name

    def named(self, path: Any) -> Any:
        """What the lead calls this file."""
        name, rest = os.fsdecode(path), ""
        while self._aliases and name not in ("", "/"):
            if name in self._aliases:
                return self._aliases[name] + rest
            name, last = os.path.split(name)
            rest = f"/{last}{rest}"
        return path

    def look(self, call: Call, path: Any, name: str, function: Callable[[Any], T]) -> T:
        """The lead's answer to a question about a path."""
        path = self.named(path)
        if call.role is Role.TOGETHER:
            answer, is_same = self._about((call.key, name), path, lambda: function(path), lambda: function(path))
            if is_same:
                return answer
        self._await_leads_thread(path)
        return self.calls.act(function, path)

    def change(self, key: Hashable, path: Any, action: Callable[[], T], otherwise: Callable[[], T]) -> T:
        """The lead's outcome of changing `path`. `otherwise` must change nothing."""
        own = os.fsdecode(path)
        writes = self.has_nodes and self._is_writer(key, own)
        result, leads = self.calls.meet(key, lambda _: (action(), own), lambda: (otherwise(), own))
        if self.has_nodes:
            if writes and not self.calls.is_lead:
                # This node's files may have had another past.
                with self.calls.acting(), contextlib.suppress(FileExistsError, FileNotFoundError):
                    os.makedirs(os.path.dirname(own.rstrip("/")) or ".", exist_ok=True)
                    action()
            self.calls.barrier((key, "done"))
        if own != leads and not self.calls.act(os.path.lexists, own) and self.calls.act(os.path.lexists, leads):
            _remember(self._aliases, own, leads)
        return result

    def _is_writer(self, key: Hashable, path: str) -> bool:
        """Nodes share a folder if each sees the file that the other has just made there."""
        with self.calls.acting():
            folder = os.path.dirname(os.path.abspath(path))
            while not os.path.isdir(folder):
                folder = os.path.dirname(folder)

        def choose(doubts: list[bool]) -> str | None:
            return (
                f".abreast-{secrets.token_hex(8)}-" if any(doubts) and len(doubts) == self.calls.ranks.count else None
            )

        is_in_doubt = self._is_first_of_node and folder not in self._writes_in
        if (prefix := self.calls.meet((key, "doubt"), choose, lambda: None, is_in_doubt)) is not None:
            node = self.calls.ranks.network.node
            probe = os.path.join(folder, f"{prefix}{node}")
            with self.calls.acting(), contextlib.suppress(OSError):
                if self._is_first_of_node:
                    open(probe, "x").close()
            try:
                self.calls.barrier((key, "made"))
                with self.calls.acting(), contextlib.suppress(OSError):
                    seen = [int(name.removeprefix(prefix)) for name in os.listdir(folder) if name.startswith(prefix)]
                    _remember(self._writes_in, folder, self._is_first_of_node and min(seen, default=node) == node)
                self.calls.barrier((key, "seen"))
            finally:
                with self.calls.acting(), contextlib.suppress(OSError):
                    if self._is_first_of_node:
                        os.remove(probe)
            self.calls.barrier((key, "removed"))
        return self._writes_in.get(folder, False)

    def opened_for_writing(self, descriptor: int) -> None:
        self._written[descriptor] = _identity(fstat(descriptor))

    def _is_being_written(self, path: Any) -> bool:
        for descriptor, identity in list(self._written.items()):
            try:
                is_open = _identity(fstat(descriptor)) == identity
            except OSError:
                is_open = False
            if not is_open:
                self._written.pop(descriptor, None)
        return bool(self._written) and os.path.isfile(path) and _identity(os.stat(path)) in self._written.values()

    def before_reading(self, call: Call, path: Any, try_it: Callable[[], object]) -> int | None:
        """Wait until the lead has opened this file, by `try_it`, and raise if it could not.

        Returns the descriptor of a copy, if this rank would not find the lead's bytes in the file itself.
        """
        if call.role is not Role.TOGETHER:
            self._await_leads_thread(path)
            return None
        key = call.key, "read"

        def examine() -> tuple[bool, object]:
            try_it()
            return self._is_being_written(path), _summary(path) if self.has_nodes else None

        found, is_same = self._about(key, path, examine, lambda: (False, None))
        is_growing, summary = found or (False, None)
        if not is_growing and summary is None:
            return None
        needs_leads = is_same and not self.calls.is_lead
        differs = needs_leads and self.has_nodes and self.calls.act(_summary, path) != summary
        copy = self.calls.act(snapshot, path, self.folder) if is_growing and needs_leads and not differs else None
        if self.calls.meet((key, "compared"), any, lambda: False, differs):
            fetched = self._fetched(key, path, differs)
            return fetched if differs else copy
        return copy

    def _fetched(self, key: Hashable, path: Any, wants: bool) -> int | None:
        def piece(start: int) -> bytes:
            with open(path, "rb") as file:
                file.seek(start)
                return file.read(_PIECE)

        copy, start = self.calls.act(nameless, self.folder) if wants else None, 0
        while data := self.calls.decide((key, "piece"), lambda: piece(start)):  # noqa: B023
            if copy is not None:
                with open(copy, "wb", closefd=False) as file:
                    file.write(data)
            start += len(data)
        if copy is not None:
            os.lseek(copy, 0, os.SEEK_SET)
        return copy

    def leave_to_lead(self, path: Any, size: int | None) -> None:
        """Another thread of this rank would have made this file, or with None removed it."""
        name = os.path.abspath(os.fsdecode(path))
        self._left_to_lead.pop(name, None)
        if size is not None:
            _remember(self._left_to_lead, name, size)

    def size_left_to_lead(self, path: Any) -> int:
        return self._left_to_lead.get(os.path.abspath(os.fsdecode(path)), 0)

    def _await_leads_thread(self, path: Any) -> None:
        """Threads cannot meet, so one that reads back its own file waits until the lead's has got that far."""
        if not self._left_to_lead:
            return
        size = self._left_to_lead.pop(os.path.abspath(os.fsdecode(path)), None)
        deadline = monotonic() + _SECONDS_FOR_LEADS_THREAD
        with self.calls.acting():
            while size is not None and monotonic() < deadline:
                if os.path.exists(path) and os.stat(path).st_size >= size:
                    return
                sleep(0.01)


def _remember(memory: dict[str, T], key: str, value: T) -> None:
    if len(memory) >= _MOST_REMEMBERED:
        memory.pop(next(iter(memory)), None)
    memory[key] = value


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _summary(path: Any) -> tuple[int, ...] | None:
    """Enough of a file to tell it from another node's version, or None if it is no regular file."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return None
    with open(path, "rb", buffering=0) as file:
        size = fstat(file.fileno()).st_size
        starts = {0, size // 2, max(0, size - _PIECE // 16)}
        return size, *(zlib.crc32(os.pread(file.fileno(), _PIECE // 16, start)) for start in sorted(starts))
