"""A subprocess is started once, by the lead. The other ranks are told its output and its end."""

import io
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from abreast._patching import patched
from abreast._unison.calls import Calls, Role, standing_for
from abreast._unison.streams import LeadsStream

_PIPES = ("stdin", "stdout", "stderr")


class _Started(NamedTuple):
    pid: int
    pipes: dict[str, tuple[str, str] | None]  # with the encoding and error handler of those that are text


def _describe(process: Any) -> _Started:
    pipes = {name: pipe for name in _PIPES if (pipe := getattr(process, name)) is not None}
    codecs = {name: (pipe.encoding, pipe.errors) if hasattr(pipe, "encoding") else None for name, pipe in pipes.items()}
    return _Started(process.pid, codecs)


class Processes:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._pids: set[int] = set()  # of the lead's subprocesses; here they mean nothing, or something else

    def _starting(self, stock: Any) -> Any:
        calls = self._calls

        def init(process: Any, args: Any, *more: Any, **kwargs: Any) -> None:
            def start() -> _Started:
                stock(process, args, *more, **kwargs)
                return _describe(process)

            role, key = calls.here()
            if role is not Role.TOGETHER:
                stock(process, args, *more, **kwargs)
                return
            started = calls.meet((key, "Popen"), lambda _: start(), lambda: None)
            if started is None:  # only this rank wants it
                calls.act(start)
                return
            if not calls.is_lead:
                vars(process).update(dict.fromkeys(_PIPES), args=args, pid=started.pid, returncode=None)
            process.is_the_leads = True
            self._pids.add(started.pid)
            for name, codec in started.pipes.items():
                if name != "stdin" or not calls.is_lead:
                    pipe = self._pipe(name, started.pid, getattr(process, name))
                    setattr(process, name, pipe if codec is None else io.TextIOWrapper(pipe, *codec))

        return standing_for(stock, init)

    def _pipe(self, name: str, pid: int, real: Any) -> Any:
        if name == "stdin":
            return open(os.devnull, "wb")
        if real is None:
            nothing = open(os.devnull, "rb", buffering=0)  # noqa: SIM115
            return io.BufferedReader(LeadsStream(self._calls, (pid, name), None, nothing.close, nothing.fileno()))
        stream = LeadsStream(self._calls, (pid, name), lambda n: os.read(real.fileno(), n), real.close, real.fileno())
        return io.BufferedReader(stream)

    def _method(self, stock: Any, unasked: Any) -> Any:
        """`unasked` is what the other ranks answer in a thread that cannot ask the lead."""

        def method(process: Any, *args: Any, **kwargs: Any) -> Any:
            def really() -> tuple[Any, int | None]:
                return stock(process, *args, **kwargs), process.returncode

            def seemingly() -> tuple[Any, int | None]:
                return unasked(process), process.returncode

            if not getattr(process, "is_the_leads", False) or (self._calls.is_lead and not self._calls.is_in_step):
                return stock(process, *args, **kwargs)
            if not self._calls.is_in_step:
                return unasked(process)
            with self._calls.at_length():
                result, process.returncode = self._calls.decide((process.pid, stock.__name__), really, seemingly)
            if process.returncode is not None:
                self._pids.discard(process.pid)
            return result

        return standing_for(stock, method)

    def _on_pid(self, stock: Any) -> Any:
        def call(pid: int, *args: Any) -> Any:
            if pid not in self._pids:
                return stock(pid, *args)
            if self._calls.is_in_step:
                with self._calls.at_length():
                    return self._calls.decide((pid, stock.__name__), lambda: stock(pid, *args), lambda: None)
            return stock(pid, *args) if self._calls.is_lead else None

        return standing_for(stock, call)

    def _system(self, stock: Any) -> Any:
        def system(command: Any) -> Any:
            role, key = self._calls.here()
            if role is not Role.TOGETHER:
                return stock(command)
            with self._calls.at_length():
                return self._calls.meet((key, "system"), lambda _: stock(command), lambda: stock(command))

        return standing_for(stock, system)

    @contextmanager
    def installed(self) -> Iterator[None]:
        popen = subprocess.Popen
        unasked: dict[str, Callable[[Any], Any]] = {
            "wait": lambda process: process.returncode or 0,
            "poll": lambda process: process.returncode or 0,
            "communicate": lambda process: (None, None),
            "send_signal": lambda process: None,
            "__exit__": lambda process: None,
        }
        methods = {name: self._method(getattr(popen, name), answer) for name, answer in unasked.items()}
        on_pid = {name: self._on_pid(getattr(os, name)) for name in ("kill", "killpg", "getpgid", "waitpid")}
        with (
            patched(popen, __init__=self._starting(popen.__init__), **methods),
            patched(os, system=self._system(os.system), **on_pid),
        ):
            yield
