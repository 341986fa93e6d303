"""`abreast run`."""

import argparse
from typing import Any

from abreast._errors import UsageError
from abreast._script.job import Job, Program


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a script on N devices",
        description="Run an unmodified one-device script on N devices. Its batch size is the global one.",
        usage="abreast run [-n N] [--same-dropout] (script.py | -m module) [args ...]",
        allow_abbrev=False,
    )
    parser.add_argument("-n", type=int, help="how many ranks (default: the visible GPUs, or 2 on the CPU)")
    parser.add_argument("--same-dropout", action="store_true", help="draw one device's dropout masks; slower")
    parser.add_argument("-m", action="store_true", dest="is_module", help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, and its own arguments")
    parser.set_defaults(command=run)


def run(options: argparse.Namespace) -> int:
    if options.n is not None and options.n < 1:
        raise UsageError(f"-n {options.n} leaves no rank to run the script: use -n 1 or more.")
    words = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not words:
        raise UsageError("name the script to run, as in `abreast run -n 2 train.py`.")
    program = Program(words[0], tuple(words[1:]), options.is_module)
    program.check()

    from abreast._script.launch import launch, place_ranks  # imports torch, which takes seconds

    return launch(Job(program, *place_ranks(options.n), same_dropout=options.same_dropout))
