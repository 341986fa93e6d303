"""`abreast check`."""

import argparse
import dataclasses
import signal
import sys
from pathlib import Path
from typing import Any

from abreast._base.errors import UsageError
from abreast._base.frames import printable
from abreast._base.words import tell
from abreast._run.job import Program
from abreast._tools.check.findings import Report
from abreast._tools.check.findings_text import text_of
from abreast._tools.cli.output import refuse_bad_destination, show, wants_colour, write
from abreast._tools.cli.program_arguments import add_program_arguments, program_of

_MOST_CARDS = 64


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="find multi-GPU faults, with no GPU",
        description="Run a script's first steps under stock nn.DataParallel on virtual GPUs, and compare with one "
        "device. Exits with 0 if all is well, 1 with findings, and 2 if the check could not run.",
        usage="abreast check [-n N] [--json PATH] [--torchrun] (script.py | -m module) [args ...]",
        allow_abbrev=False,
    )
    parser.add_argument("-n", type=int, default=2, help="how many virtual GPUs (default: 2)")
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the findings to this file")
    add_program_arguments(parser)
    parser.set_defaults(command=check)


def check(options: argparse.Namespace) -> int:
    if not 1 <= options.n <= _MOST_CARDS:
        raise UsageError(f"-n {options.n} is not a number of virtual GPUs: use 1 to {_MOST_CARDS}.")
    program = program_of(options, "check")
    if options.json is not None:
        refuse_bad_destination("--json", options.json, program)
    if sys.stderr.isatty():
        tell(f"running the first steps of {printable(program.target)} on the CPU. A smaller batch is quicker.")
    report = _report(program, options.n)
    show(text_of(report, in_colour=wants_colour()))
    if options.json is not None:
        write(options.json, report.to_json())
    return report.status


def _report(program: Program, cards: int) -> Report:
    # These import torch, which takes seconds.
    from abreast._run.sandbox.process import in_sandbox
    from abreast._tools.check.check_script import examine, foresee_gathers
    from abreast._torch.modes import finish_importing

    finish_importing()
    value, code, output = in_sandbox(lambda finish: examine(program, cards, finish))
    if value is None:
        ending = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
        hint = " A compiled extension may have taken a virtual card's tensor for a real one." * (
            code == -signal.SIGSEGV
        )
        report, has_wrapper = Report((), "", failure=f"the script's process ended with {ending}.{hint}"), False
    else:
        report, has_wrapper = value
    if report.failure:
        notes = [f"The script's last output:\n{output}"] if output else []
    elif not has_wrapper and cards > 1:
        foreseen = in_sandbox(lambda finish: foresee_gathers(program, cards, finish)).value
        notes = [foreseen or "What `abreast run` would gather is not known: the script's process died in the attempt."]
    else:
        notes = []
    return dataclasses.replace(report, notes=(*report.notes, *notes))
