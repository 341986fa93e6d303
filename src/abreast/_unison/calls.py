"""Whether a call is one that all ranks make together, and the key by which they recognise it."""

import functools
import gc
import sys
import threading
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from enum import Enum
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from abreast._devices.ranks import Ranks
from abreast._frames import is_own, is_users

T = TypeVar("T")

# What these do concerns their own process, or is guarded by locks of their own.
_PER_PROCESS = (
    *("ctypes", "importlib", "inspect", "linecache", "multiprocessing", "platform", "sysconfig", "traceback"),
    *("joblib.externals", "joblib._memmapping_reducer", "numba", "psutil", "triton", "wandb"),
    *("torch._inductor", "torch.multiprocessing", "torch.utils.cpp_extension", "torch._dynamo.convert_frame"),
)


class Role(Enum):
    TOGETHER = "the script's main thread, which is at this call on every rank"
    ASIDE = "another thread or a finalizer, which every rank runs at its own time"
    IMPORTING = "a library that sets itself up, as it does in every process"
    OWN = "this process alone, or code that is meant to act in each"


class Call(NamedTuple):
    role: Role
    key: int  # of the lines on the stack


class _Code(NamedTuple):
    code: CodeType  # kept, so that no other takes its id
    name: int | None  # None for ours, which differs between the lead and the others
    is_users: bool
    role: Role | None  # of the calls that it makes, if that is settled


class _Thread(threading.local):
    is_acting = False


def is_within(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)


class Calls:
    current: "Calls | None" = None

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.is_lead = ranks.rank == 0
        self.is_collecting = False
        self.is_at_length = False  # whether the main thread waits for a person, a program or a server
        self._decisions = ranks.decisions
        self._main = threading.get_ident()
        self._thread = _Thread()
        self._codes: dict[int, _Code] = {}  # by identity, since hashing code reads all of its constants
        self._floor: FrameType | None = None

    @contextmanager
    def watching_collections(self) -> Iterator[None]:
        def notice(phase: str, details: object) -> None:
            self.is_collecting = phase == "start" and threading.get_ident() == self._main

        gc.callbacks.append(notice)
        try:
            yield
        finally:
            gc.callbacks.remove(notice)

    @property
    def is_own(self) -> bool:
        return self._thread.is_acting or not self.ranks.is_own_process

    @property
    def is_in_step(self) -> bool:
        """Whether this thread can take a decision with the other ranks."""
        if threading.get_ident() != self._main or self.is_own or self.is_collecting or self._decisions.is_busy:
            return False
        # The script runs within a collective only if an error has torn it out, and left the others waiting there.
        return not (self.ranks.has_left or self.ranks.is_in_collective)

    def here(self) -> Call:
        if self.is_own:
            return Call(Role.OWN, 0)
        role, key = self.stack()
        return Call(role or (Role.TOGETHER if self.is_in_step else Role.ASIDE), key)

    def stack(self) -> tuple[Role | None, int]:
        """The role that the libraries between here and the user's code impose, and the stack's key."""
        frame: FrameType | None = sys._getframe(1)
        role, is_settled = None, False
        lines: list[int] = []
        while frame is not None and frame is not self._floor:
            code = self._codes.get(id(frame.f_code)) or self._learn(frame)
            if not is_settled and (code.is_users or code.role is not None):
                role, is_settled = code.role, True
                if role is Role.OWN:
                    break
            if code.name is not None:
                lines += (code.name, frame.f_lineno or 0)
            frame = frame.f_back
        return role, hash(tuple(lines))

    def _learn(self, frame: FrameType) -> _Code:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        users, role = is_users(code.co_filename, module), None
        if not users and is_within(module, _PER_PROCESS):
            role = Role.OWN
        elif not users and code.co_name == "<module>" and not is_own(code.co_filename):
            role = Role.IMPORTING
        name = None if is_own(code.co_filename) else zlib.crc32(code.co_qualname.encode(errors="replace"))
        if len(self._codes) > 1 << 16:  # a script may compile code for ever
            self._codes.clear()
        return self._codes.setdefault(id(code), _Code(code, name, users, role))

    @contextmanager
    def acting(self, is_acting: bool = True) -> Iterator[None]:
        """Whatever this thread calls meanwhile really happens, in this process."""
        is_main = threading.get_ident() == self._main
        before, self._thread.is_acting = self._thread.is_acting, is_acting
        if is_main:
            self.ranks.is_alone = is_acting
        try:
            yield
        finally:
            self._thread.is_acting = before
            if is_main:
                self.ranks.is_alone = before

    @contextmanager
    def at_length(self) -> Iterator[None]:
        """What the main thread does meanwhile may take any time, and is no stall."""
        before = self.is_at_length
        self.is_at_length = True
        try:
            yield
        finally:
            self.is_at_length = before

    def act(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        with self.acting():
            return function(*args, **kwargs)

    def afresh(self, function: Callable[..., T], /, *args: Any) -> T:
        """Call a signal's handler, beneath which each rank may have another stack."""
        floor, self._floor = self._floor, sys._getframe()
        was_busy, self._decisions.is_busy = self._decisions.is_busy, False
        try:
            with self.acting(False):
                return function(*args)
        finally:
            self._floor, self._decisions.is_busy = floor, was_busy

    def decide(self, key: Hashable, action: Callable[[], T], otherwise: Callable[[], T] | None = None) -> T:
        """The lead's outcome of `action`. A rank that the lead did not keep company calls `otherwise`, or `action`."""
        return self._decisions.decide(key, lambda: self.act(action), lambda: self.act(otherwise or action))

    def meet(self, key: Hashable, action: Callable[[list[Any]], T], otherwise: Callable[[], T], offer: Any = None) -> T:
        """The same, once every rank is here, so that none is still reading what the action changes."""
        return self._decisions.meet(key, lambda offers: self.act(action, offers), lambda: self.act(otherwise), offer)

    def barrier(self, key: Hashable) -> None:
        self.meet(key, lambda _: None, lambda: None)

    def agreed(self, stock: Callable[..., T], *, is_long: bool = False) -> Any:
        """A function whose result is the lead's on every rank."""

        def call(*args: Any, **kwargs: Any) -> T:
            role, key = self.here()
            if role is not Role.TOGETHER:
                return stock(*args, **kwargs)
            with self.at_length() if is_long else nullcontext():
                return self.decide((key, stock.__name__), lambda: stock(*args, **kwargs))

        return standing_for(stock, call)


class _Builtin(functools.partial):  # type: ignore[type-arg]
    """Like the function that it stands for, it never becomes a method, and is pickled by its name."""

    def __get__(self, instance: object, owner: type | None = None) -> "_Builtin":
        return self

    def __reduce__(self) -> Any:
        return self.__qualname__  # type: ignore[attr-defined]


def standing_for(stock: Any, replacement: Callable[..., Any]) -> Any:
    is_compiled = not hasattr(stock, "__code__")
    wrapper = functools.update_wrapper(_Builtin(replacement) if is_compiled else replacement, stock, updated=())
    wrapper.__module__ = {"posix": "os", "_io": "io"}.get(wrapper.__module__, wrapper.__module__)
    return wrapper
