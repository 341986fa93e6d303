"""`abreast run`."""

import argparse
from typing import Any

from abreast._cli.program import add_program_arguments, program_of
from abreast._errors import UsageError
from abreast._script.job import Job

_VIRTUAL_RANKS = 2


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a script on N devices",
        description="Run an unmodified one-device script on N devices. Its batch size is the global one.",
        usage="abreast run [-n N] [--one-process] [--simulate] [--same-dropout] (script.py | -m module) [args ...]",
        allow_abbrev=False,
    )
    parser.add_argument("-n", type=int, help="how many ranks (default: the visible GPUs, or 2 on the CPU)")
    parser.add_argument("--one-process", action="store_true", help="drive all the devices from one process")
    parser.add_argument("--simulate", action="store_true", help="give each rank a virtual GPU, and no real one")
    parser.add_argument("--same-dropout", action="store_true", help="draw one device's dropout masks; slower")
    add_program_arguments(parser)
    parser.set_defaults(command=run)


def run(options: argparse.Namespace) -> int:
    if options.n is not None and options.n < 1:
        raise UsageError(f"-n {options.n} leaves no rank to run the script: use -n 1 or more.")
    program = program_of(options, "run")

    if options.one_process:
        from abreast._parallel.script import run_in_one_process

        return run_in_one_process(program, options.n, simulate=options.simulate, same_dropout=options.same_dropout)

    from abreast._script.launch import launch, place_ranks  # imports torch, which takes seconds

    ranks, cards = (options.n or _VIRTUAL_RANKS, ()) if options.simulate else place_ranks(options.n)
    return launch(Job(program, ranks, cards, same_dropout=options.same_dropout, simulate=options.simulate))
