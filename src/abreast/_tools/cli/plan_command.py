"""`abreast plan`."""

import argparse
import functools
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from abreast._base.errors import UsageError
from abreast._base.frames import printable
from abreast._tools.cli.output import refuse_bad_destination, show, write
from abreast._tools.cli.program_arguments import add_program_arguments, program_of
from abreast._tools.plan.report.listener import Listener
from abreast._tools.plan.report.text import head_of
from abreast._tools.plan.request import request_for

_QUICK_SECONDS = 5  # a log is spared the progress of a plan that takes no longer


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "plan",
        help="say whether a script fits in memory, with no GPU",
        description="Trace a script without its data, and report its peak memory, what holds it, "
        "and what would help. Exits with 0 if it fits, 1 if not, and 2 if it could not be traced.",
        usage="abreast plan [--gpu NAME|SIZE] [-n N] [--fit] [--size N] [--json PATH] [--html PATH] [--torchrun]\n"
        "                    (script.py | -m module) [args ...]",
        allow_abbrev=False,
    )
    gpu = "a card such as a10g or 'rtx 4090', a size such as 24GiB, or cpu (default: this machine's card)"
    parser.add_argument("--gpu", metavar="NAME|SIZE", help=gpu)
    parser.add_argument("-n", type=int, default=1, help="plan for one rank of `abreast run -n N` (default: 1)")
    parser.add_argument("--fit", action="store_true", help="show what `abreast run --fit` would choose")
    parser.add_argument("--size", type=int, metavar="N", help="plan for this sequence length or resolution")
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the plan to this file")
    parser.add_argument("--html", type=Path, metavar="PATH", help="also write a page with the step's memory over time")
    add_program_arguments(parser)
    parser.set_defaults(command=plan)


def plan(options: argparse.Namespace) -> int:
    program = program_of(options, "plan")
    request = request_for(program, options.gpu, options.n, fit=options.fit, size=options.size)
    for flag, path in (("--json", options.json), ("--html", options.html)):
        if path is not None:
            refuse_bad_destination(flag, path, program)
    if options.json and options.html and options.json.resolve() == options.html.resolve():
        raise UsageError("--json and --html name the same file: give each its own.")
    try:
        with _listening() as listener:
            listener.progress(f"tracing {program.target} with no data behind its tensors")
            report = request.answer(listener)
    except UsageError as error:
        if options.json is not None:  # or an earlier plan would pass for this one
            write(options.json, json.dumps({"format": 1, "error": str(error)}) + "\n")
        raise UsageError("\n".join(map(printable, f"there is no plan: {error}".splitlines()))) from None
    show(str(report).removeprefix(head_of(report) + "\n"))
    if options.json is not None:
        write(options.json, report.to_json())
    if options.html is not None:
        write(options.html, report.to_html())
    return 0 if report.fits else 1


@contextmanager
def _listening() -> Iterator[Listener]:
    """The sandbox's own streams lead nowhere, so it is given copies of ours."""
    start = time.monotonic()
    with (
        os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace") as output,
        os.fdopen(os.dup(2), "w", errors="backslashreplace") as errors,
    ):

        def say(file: TextIO, text: str) -> None:
            with suppress(BrokenPipeError):
                print(text, file=file, flush=True)

        def progress(text: str) -> None:
            if errors.isatty() or time.monotonic() - start > _QUICK_SECONDS:
                say(errors, f"abreast: {printable(text)}...")

        yield Listener(functools.partial(say, output), progress)
