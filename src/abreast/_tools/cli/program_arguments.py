"""The arguments that every command takes: how many devices, and which program."""

import argparse
import os
import shutil
import sysconfig
from contextlib import suppress
from pathlib import Path

from abreast._base.errors import UsageError
from abreast._base.frames import printable
from abreast._base.replay_choice import CHOICES
from abreast._run.job import Program
from abreast._run.started_scripts import is_launcher, is_python, started_by

_SHELLS = "sh", "bash", "zsh"


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--torchrun", action="store_true", help="set RANK and the like, as torchrun does for one rank")
    parser.add_argument("-m", action="store_true", dest="is_module", help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, and its own arguments")


def add_replay_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--replay",
        choices=CHOICES,
        default="auto",
        metavar="WHEN",
        help="replay a module's calls without their Python: auto, where cards wait for the host, or always, or never",
    )


def program_of(options: argparse.Namespace, command: str, *, must_exist: bool = True) -> Program:
    words = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not words:
        raise UsageError(f"name the script to {command}, as in `abreast {command} -n 2 train.py`.")
    if is_launcher(words) or (is_python(words[0]) and not options.is_module):
        own = printable((started_by(words) or Program("train.py")).command)
        name = printable(words[0])
        raise UsageError(f"{name} only starts another program, and so does abreast: use `abreast {command} {own}`.")
    target = words[0] if options.is_module else _script_of(words[0])
    program = Program(target, tuple(words[1:]), options.is_module, options.torchrun)
    if must_exist:
        program.check()
        if not program.is_module and _is_for_shell(Path(program.target)):
            shown = printable(program.target)
            raise UsageError(f"'{shown}' is a shell script: within it, put `abreast {command}` in place of `python`.")
    return program


def _script_of(name: str) -> str:
    """A console command, such as `trl`, is a Python script on the path."""
    if os.path.lexists(name) or (found := shutil.which(name, path=_path())) is None:
        return name
    with Path(found).open("rb") as file:
        start = file.read(512)
    if not start.startswith(b"#!") or b"python" not in start:
        raise UsageError(f"'{printable(name)}' is no Python program: name the Python script that it starts.")
    return found


def _is_for_shell(script: Path) -> bool:
    with suppress(OSError), script.open("rb") as file:
        first = file.readline(512).decode(errors="replace")
        is_named = first.startswith("#!") and any(Path(word).name in _SHELLS for word in first.split())
        # pip writes a line for the shell, where Python's path is too long for the first one.
        return (is_named or script.suffix == ".sh") and file.read(3) != b"'''"
    return False


def _path() -> str:
    return os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
