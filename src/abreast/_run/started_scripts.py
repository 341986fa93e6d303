"""Another process is not split. A program that leaves its training to one would gain nothing, and hear so days later.

A console command that only waits for one of its package's scripts, as `trl sft` does, gets that script run in the lead.
Any other program that starts a script with torch, before it has done any work itself, is told what to run instead.
"""

import functools
import importlib
import os
import re
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from abreast._base.frames import module_name, printable, user_line
from abreast._base.patching import around, wrapped
from abreast._base.words import tell
from abreast._run.execution import become_bare_python, execute, exit_status
from abreast._run.job import Program

_LAUNCHERS = "torchrun", "accelerate-launch", "deepspeed"
_LAUNCHING_MODULES = "torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch"
_PYTHON = re.compile(r"python[\d.]*")
_OF_SHELL = re.compile(r"\d?[<>|&;]")  # a redirection, or the next command
_TRAINS = re.compile(rb"\.(backward|train|fit)\(")
_IMPORTS_TORCH = re.compile(rb"^\s*(import|from) (torch|lightning|transformers|accelerate)\b", re.MULTILINE)
_STARTS = re.compile(rb"subprocess\.\w+\(|from subprocess |os\.(system|exec\w+)\(|distributed\.run|commands\.launch")


def is_python(word: str) -> bool:
    return word == sys.executable or bool(_PYTHON.fullmatch(Path(word).name))


def is_launcher(words: Sequence[str]) -> bool:
    if is_python(words[0]):
        return len(words) > 2 and words[1] == "-m" and words[2] in _LAUNCHING_MODULES
    name = Path(words[0]).name
    return name in (*_LAUNCHERS, *_LAUNCHING_MODULES) or [name, *words[1:2]] == ["accelerate", "launch"]


def started_by(words: Sequence[str]) -> Program | None:
    """What the command line of Python, or of a launcher, would run."""
    for at, word in enumerate(words[1:], 1):
        if word.endswith(".py") and not word.startswith("-"):
            return Program(word, tuple(words[at + 1 :]))
        if word in ("-m", "--module") and words[at + 1 :] and words[at + 1] not in _LAUNCHING_MODULES:
            rest = words[at + 1 :]
            return None if rest[0].startswith("-") else Program(rest[0], tuple(rest[1:]), is_module=True)
    return None


def _words_of(command: Any) -> list[str]:
    """Nothing, if it is no command. The call that was given it will say so."""
    with suppress(TypeError, ValueError):
        if isinstance(command, str | bytes | os.PathLike):
            words = list(takewhile(lambda word: not _OF_SHELL.match(word), shlex.split(os.fsdecode(command))))
        else:
            words = [os.fsdecode(word) for word in command] if isinstance(command, list | tuple) else []
        while words and re.match(r"\w+=", words[0]):  # a shell's variables
            del words[0]
        return words
    return []


def _source_of(program: Program) -> bytes:
    """Nothing for a module that is installed."""
    path = Path(program.target.replace(".", "/") + ".py" if program.is_module else program.target)
    with suppress(OSError):
        return path.read_bytes() if path.is_file() else b""
    return b""


def _may_train(program: Program) -> bool:
    source = _source_of(program)
    return bool(_TRAINS.search(source) or _IMPORTS_TORCH.search(source))


def _is_console_command(program: Program) -> bool:
    return not program.is_module and not program.target.endswith(".py")


def watching_started_scripts(program: Program, has_worked: Callable[[], bool]) -> AbstractContextManager[None]:
    """A script that trains, or that starts nothing, keeps the standard library as it is."""
    source = _source_of(program)
    may_start = _is_console_command(program) or (_STARTS.search(source) and not _TRAINS.search(source))
    return noticing_started_scripts(has_worked) if may_start else nullcontext()


def noticing_spawned_ranks() -> AbstractContextManager[None]:
    """Tell a script that starts its own ranks with `torch.multiprocessing.spawn` that those are not split."""

    def start(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tell(
            f"{user_line()} starts processes of its own, which are not split. "
            "If they do the training, call their function directly, as the only rank."
        )
        return stock(*args, **kwargs)

    return wrapped(importlib.import_module("torch.multiprocessing.spawn"), start_processes=around(start))


def execute_here(program: Program) -> None:
    """With any script of its own that a console command waits for."""
    with wrapped(subprocess, run=_running_own_scripts_here) if _is_console_command(program) else nullcontext():
        execute(program)


@contextmanager
def noticing_started_scripts(has_worked: Callable[[], bool]) -> Iterator[None]:
    has_told, process = False, os.getpid()

    def notice(command: Any) -> None:
        nonlocal has_told
        if has_told or os.getpid() != process or has_worked() or not (words := _words_of(command)):
            return
        launches = is_launcher(words)
        program = started_by(words) if launches or is_python(words[0]) else None
        if program is None or not (launches or _may_train(program)):
            return
        if not Path(program.target).is_relative_to(Path(sys.modules["torch"].__file__ or "").parent):  # its compiler's
            has_told = True
            tell(
                f"{user_line()} starts {printable(program.target)} in another process, which is not split. "
                f"If that does the training, use `abreast run {printable(program.command)}`."
            )

    def noticing(at: int) -> Callable[[Any], Any]:
        def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(stock)
            def start(*args: Any, **kwargs: Any) -> Any:
                notice(args[at] if len(args) > at else kwargs.get("args"))
                return stock(*args, **kwargs)

            start.__module__ = start.__module__.replace("posix", "os")  # where a pool's pickle will look for it
            return start

        return wrap

    with (
        wrapped(subprocess.Popen, __init__=noticing(1)),
        wrapped(os, system=noticing(0), execv=noticing(1), execve=noticing(1)),
    ):
        yield


def _is_of_package(script: str, module: str) -> bool:
    folders = getattr(sys.modules.get(module.partition(".")[0]), "__path__", ())
    return any(Path(script).resolve().is_relative_to(Path(folder).resolve()) for folder in folders)


def _status_of(program: Program) -> int:
    main, arguments, path = sys.modules["__main__"], sys.argv[:], sys.path[:]
    become_bare_python()
    try:
        execute(program)
    except SystemExit as leaving:
        return exit_status(leaving)
    finally:
        sys.modules["__main__"], sys.argv[:], sys.path[:] = main, arguments, path
    return 0


def _running_own_scripts_here(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Only a call that leaves the script this process's streams, folder and environment, and waits for its end."""

    @functools.wraps(stock)
    def run(*args: Any, **kwargs: Any) -> Any:
        is_plain = len(args) == 1 and isinstance(args[0], list | tuple) and kwargs.keys() <= {"check"}
        words = _words_of(args[0]) if is_plain and threading.current_thread() is threading.main_thread() else []
        is_script = len(words) > 1 and words[0] == sys.executable and words[1].endswith(".py")
        if not is_script or not _is_of_package(words[1], module_name(sys._getframe(1))):
            return stock(*args, **kwargs)
        done = subprocess.CompletedProcess[bytes](args[0], _status_of(Program(words[1], tuple(words[2:]))))
        if kwargs.get("check"):
            done.check_returncode()
        return done

    return run
