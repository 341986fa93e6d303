"""`abreast run`."""

import argparse
import functools
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abreast._base.errors import UsageError
from abreast._comm.crew import stall_seconds
from abreast._fit.budget import Fit, fit_of
from abreast._run.cluster import Place, place_of
from abreast._run.execution import Ending, leave_own_folder
from abreast._run.job import Job, Program
from abreast._run.launch import place_devices, start_crew
from abreast._run.started_scripts import noticing_spawned_ranks, watching_started_scripts
from abreast._split import extension
from abreast._tools.cli.program_arguments import add_program_arguments, add_replay_argument, program_of

if TYPE_CHECKING:
    from abreast._split.session import Session


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a script on N devices",
        description="Run an unmodified one-device script on N devices. Its batch size is the global one.",
        usage="abreast run [-n N] [--one-process] [--simulate] [--same-dropout] [--fit] [--memory SIZE] [--shard]\n"
        "                   [--replay WHEN] [--nnodes M --node-rank K --master HOST:PORT] [--full-report]\n"
        "                   [--torchrun] (script.py | -m module) [args ...]",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-n", type=int, help="how many devices on this node (default: the visible GPUs, or 2 on the CPU)"
    )
    parser.add_argument("--one-process", action="store_true", help="drive all the devices from one process")
    parser.add_argument("--simulate", action="store_true", help="make each device a virtual GPU")
    parser.add_argument("--same-dropout", action="store_true", help="have each device draw whole dropout masks; slower")
    parser.add_argument("--fit", action="store_true", help="make each step fit in memory, with the same answer")
    parser.add_argument("--memory", metavar="SIZE", help="each device's budget for --fit (default: all that is free)")
    parser.add_argument("--shard", action="store_true", help="give each device a share of weights and optimizer state")
    add_replay_argument(parser)
    parser.add_argument("--nnodes", type=int, metavar="M", help="how many machines run this same command")
    parser.add_argument("--node-rank", type=int, metavar="K", help="which of them this is, from 0")
    parser.add_argument("--master", metavar="HOST:PORT", help="node 0's address, and a free port there")
    parser.add_argument("--full-report", action="store_true", help="list all that ran whole or was gathered")
    add_program_arguments(parser)
    parser.set_defaults(command=run)


def run(options: argparse.Namespace) -> int:
    if options.n is not None and options.n < 1:
        raise UsageError(f"-n {options.n} leaves no device to run the script: use -n 1 or more.")
    fit, place = fit_of(options.fit, options.memory), place_of(options.nnodes, options.node_rank, options.master)
    program = program_of(options, "run", must_exist=place is None or place.node == 0)
    if options.one_process and place is not None:
        raise UsageError("--one-process drives the cards of one machine: leave it out to run on several nodes.")
    if options.one_process and options.shard:
        raise UsageError("--shard divides weights among ranks, and --one-process has only one: leave one of them out.")
    stall_seconds()
    leave_own_folder()
    if options.one_process:
        return _in_one_process(options, program, fit)
    if not hasattr(os, "fork"):
        return _without_nccl(options, program, fit, place)
    return _with_followers(options, program, fit, place)


# What these import takes seconds, which a mistyped command should not cost.


def _host(
    options: argparse.Namespace,
    program: Program,
    surroundings: Callable[[Ending], AbstractContextManager["Session"]],
    if_out_of_memory: Callable[[], None] = lambda: None,
) -> int:
    from abreast._run.hosting import host

    @contextmanager
    def watched(ending: Ending) -> Iterator["Session"]:
        with (
            surroundings(ending) as session,
            watching_started_scripts(program, lambda: bool(session.tally.split_work or session.tally.whole_work)),
            noticing_spawned_ranks(),
        ):
            yield session

    return host(program, watched, if_out_of_memory, full_report=options.full_report)


def _in_one_process(options: argparse.Namespace, program: Program, fit: Fit | None) -> int:
    from abreast._run.without_followers import driving_every_card

    flags = {"simulate": options.simulate, "same_dropout": options.same_dropout, "replay": options.replay}
    return _host(options, program, lambda ending: driving_every_card(options.n, **flags, fit=fit))


def _without_nccl(options: argparse.Namespace, program: Program, fit: Fit | None, place: Place | None) -> int:
    if options.shard or place is not None:
        raise UsageError("--shard and several nodes need NCCL, which this build of torch lacks: use Linux, or WSL.")
    return _in_one_process(options, program, fit)


def _with_followers(options: argparse.Namespace, program: Program, fit: Fit | None, place: Place | None) -> int:
    # Where their number is known, followers import torch while the lead does.
    crew = start_crew([options.n]) if place is None and (options.n or 0) > 1 else None
    devices, cards = place_devices(options.n, place, simulate=options.simulate)

    from torch.distributed import is_nccl_available

    if cards and (devices > 1 or place is not None) and not is_nccl_available():
        if crew is not None:
            crew.end(0)
        return _without_nccl(options, program, fit, place)

    from abreast._run import lead, other_node, rendezvous

    is_lead, in_all = place is None or place.node == 0, devices * (place.nodes if place else 1)
    shard, budget = options.shard, None if fit is None else fit.memory
    if fit is not None and in_all > 1 and is_lead:
        from abreast._tools.plan.memory_advice import chosen_shards

        where = {"has_cards": bool(cards), "simulate": options.simulate}
        if (choice := chosen_shards(program, fit, in_all, devices, **where, is_asked=shard)) is not None:
            shard, fit = True, None if choice.fits else fit
    if in_all > 1 and is_lead and not options.simulate:
        extension.build()
    meeting = None
    if place is not None:
        meeting = rendezvous.meet(place, devices, {"--simulate": options.simulate, "the presence of GPUs": bool(cards)})
        if not is_lead:
            return other_node.serve(meeting, place.node, cards)
        crew = start_crew(meeting.counts, 0, cards, meeting.address, meeting.links)
    elif crew is None and devices > 1:
        crew = start_crew([devices], 0, cards)
    counts = (devices,) if meeting is None else meeting.counts
    job = Job(program, counts, cards, options.same_dropout, options.simulate, shard, fit, options.replay, budget)
    return _host(options, program, functools.partial(lead.leading, job, crew, meeting), _out_of_memory_explainer(job))


def _out_of_memory_explainer(job: Job) -> Callable[[], None]:
    """For when the script has run out of memory, and may have changed this process in any way."""
    folder, environment = Path.cwd(), dict(os.environ)
    code = "from abreast._tools.plan.memory_advice import explain_out_of_memory as main; main()"

    def explain() -> None:
        with suppress(OSError, KeyboardInterrupt):
            subprocess.run([sys.executable, "-P", "-c", code], input=pickle.dumps(job), cwd=folder, env=environment)

    return explain
