"""One terminal: the lead's output is shown, and what the lead reads every rank reads."""

import builtins
import getpass
import io
import os
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from abreast._errors import UsageError
from abreast._frames import user_line
from abreast._patching import patched
from abreast._unison.calls import Calls, standing_for


class LeadsStream(io.RawIOBase):
    """A stream that only the lead has. `read` is None on the other ranks, and returns no more than it is asked for."""

    def __init__(
        self,
        calls: Calls,
        key: Hashable,
        read: Callable[[int], bytes] | None,
        close: Callable[[], object] | None = None,
        descriptor: int | None = None,
    ) -> None:
        self._calls, self._key, self._read, self._close, self._descriptor = calls, key, read, close, descriptor

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return super().fileno() if self._descriptor is None else self._descriptor

    def readinto(self, buffer: Any) -> int:
        def read() -> bytes:
            return b"" if self._read is None else self._read(len(buffer))

        if self._calls.is_in_step:
            with self._calls.at_length():
                data = self._calls.decide(self._key, read)
        else:
            data = self._alone(read)
        buffer[: len(data)] = data
        return len(data)

    def _alone(self, read: Callable[[], bytes]) -> bytes:
        return read()

    def close(self) -> None:
        if not self.closed and self._close is not None:
            self._close()
        super().close()


class _Input(LeadsStream):
    name = "<stdin>"
    is_terminal = False

    def isatty(self) -> bool:
        return self.is_terminal

    def _alone(self, read: Callable[[], bytes]) -> bytes:
        if self._calls.is_own or self._calls.ranks.count == 1:
            return read()
        # An empty stream would let the other ranks go on with other data.
        raise UsageError(f"{user_line()} reads standard input in another thread: read it in the main thread.")


class _SeemingTerminal(io.FileIO):
    def isatty(self) -> bool:
        return True


class Terminal:
    """The other ranks' descriptors stay redirected, since a process still prints while it exits."""

    def __init__(self, rank: int, log: Path) -> None:
        self._real = {descriptor: os.dup(descriptor) for descriptor in (1, 2)} if rank else {}
        if rank:
            for descriptor, path in enumerate([os.devnull, os.devnull, str(log)]):
                opened = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
                os.dup2(opened, descriptor)
                os.close(opened)
            self.log = os.dup(2)
        elif isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # the launcher may have to kill this process

    @contextmanager
    def heard(self) -> Iterator[None]:
        """For starting a process that no other rank starts too."""
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with suppress(Exception):  # the script may have closed or replaced it
                stream.flush()  # type: ignore[union-attr]
        muted = {descriptor: os.dup(descriptor) for descriptor in self._real}
        try:
            for descriptor, real in self._real.items():
                os.dup2(real, descriptor)
            yield
        finally:
            for descriptor, copy in muted.items():
                os.dup2(copy, descriptor)
                os.close(copy)

    @contextmanager
    def shared(self, calls: Calls) -> Iterator[None]:
        terminals = calls.decide("terminals", lambda: [os.isatty(descriptor) for descriptor in range(3)])
        raw = _Input(calls, "stdin", (lambda size: os.read(0, size)) if calls.is_lead else None, descriptor=0)
        raw.is_terminal = terminals[0]
        streams = {"stdin": _like(sys.stdin, io.BufferedReader(raw))}
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            if terminals[descriptor] and not calls.is_lead:  # a script may print only if somebody watches
                writer = io.BufferedWriter(_SeemingTerminal(descriptor, "w", closefd=False))
                streams[name] = _like(getattr(sys, name), writer)
        with ExitStack() as stack:
            stack.enter_context(patched(sys, **streams, **{f"__{name}__": each for name, each in streams.items()}))
            stack.enter_context(patched(getpass, getpass=calls.agreed(getpass.getpass, is_long=True)))
            if terminals[0]:  # `input` then goes to the descriptor, past `sys.stdin`
                stack.enter_context(patched(builtins, input=calls.agreed(builtins.input, is_long=True)))
            yield


def _like(stock: Any, buffer: Any) -> io.TextIOWrapper:
    return io.TextIOWrapper(buffer, getattr(stock, "encoding", None), getattr(stock, "errors", None), None, True)


def debugger_patches(pdb: Any) -> Iterator[Any]:
    """Every rank runs the debugger on the lead's input. It must not step into our code, where they differ."""
    stock = pdb.Pdb.__init__

    def init(debugger: Any, *args: Any, **kwargs: Any) -> None:
        stock(debugger, *args, **kwargs)
        debugger.skip = {*(debugger.skip or ()), "abreast.*"}

    yield patched(pdb.Pdb, __init__=standing_for(stock, init))
