"""`abreast verify`."""

import argparse
import signal
import sys
from typing import Any

from abreast._base.errors import UsageError
from abreast._base.replay_choice import When
from abreast._base.words import tell
from abreast._run.job import Program
from abreast._split import extension
from abreast._tools.cli.output import show
from abreast._tools.cli.program_arguments import add_program_arguments, add_replay_argument, program_of


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "verify",
        help="compare a script on N devices with one",
        description="Run a script's first steps on one device and on N, and compare losses, gradients and speed. "
        "With no script, test this machine on models of our own. Exits with 0 if the difference is within rounding, "
        "1 if it is not, and 2 if the comparison could not be made.",
        usage="abreast verify [-n N] [--steps K] [--replay WHEN] [--simulate] [--torchrun]\n"
        "                      [(script.py | -m module) [args ...]]",
        allow_abbrev=False,
    )
    parser.add_argument("-n", type=int, help="how many devices (default: the visible GPUs, or 2 on the CPU)")
    parser.add_argument("--steps", type=int, default=10, metavar="K", help="how many steps to compare (default: 10)")
    add_replay_argument(parser)
    parser.add_argument("--simulate", action="store_true", help="make each device a virtual GPU")
    add_program_arguments(parser)
    parser.set_defaults(command=verify)


def verify(options: argparse.Namespace) -> int:
    if options.n is not None and options.n < 1:
        raise UsageError(f"-n {options.n} leaves no device to run the script: use -n 2 or more.")
    if options.steps < 1:
        raise UsageError(f"--steps {options.steps} leaves nothing to compare: use 1 or more.")
    program = program_of(options, "verify") if options.program or options.is_module else None
    if program is None and options.simulate:
        raise UsageError("with no script, verify tries this machine's own devices: name a script to use --simulate.")
    # A run must be cleared away however this process is asked to end.
    handler = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        text, status = _report(program, options.n, options.steps, options.replay, simulate=options.simulate)
    except OSError as error:
        raise UsageError(f"a run could not be set up ({error.strerror}): make room, or set TMPDIR.") from None
    finally:
        signal.signal(signal.SIGTERM, handler)
    show(text)
    return status


def _report(
    program: Program | None, wanted: int | None, steps: int, replay: When, *, simulate: bool
) -> tuple[str, int]:
    # These import torch, which takes seconds.
    from abreast._run.launch import place_devices
    from abreast._tools.verify import self_test, verdict_text, verification
    from abreast._tools.verify.runs import Runs

    ranks, cards = place_devices(wanted, simulate=simulate)
    if wanted is None and ranks == 1:  # one rank would split nothing, so two share the only card
        ranks, cards = 2, cards * 2
    if not simulate:
        extension.build()
    if program is None:
        test, runs = self_test.self_test(ranks, cards, steps, tell, replay)
        status = min({verdict.value for verdict in test.verdicts} - {0}, default=0)
        return verdict_text.text_of_self_test(test, runs.job(ranks)), status
    runs = Runs(program, steps, cards, replay=replay, simulate=simulate)
    outcome = verification.verify(runs, ranks, tell)
    if isinstance(outcome, verification.Failure):
        return verdict_text.text_of_failure(outcome), outcome.verdict.value
    return verdict_text.text_of_script(outcome[0], runs.job(ranks)), outcome[0].verdict.value
