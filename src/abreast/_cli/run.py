"""`abreast run`."""

import argparse
from typing import Any

from abreast import _extension
from abreast._cli.program import add_program_arguments, program_of
from abreast._errors import UsageError
from abreast._fit.budget import fit_of
from abreast._script.cluster import place_of
from abreast._script.job import Job


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a script on N devices",
        description="Run an unmodified one-device script on N devices. Its batch size is the global one.",
        usage="abreast run [-n N] [--one-process] [--simulate] [--same-dropout] [--fit] [--memory SIZE] [--shard]\n"
        "                   [--nnodes M --node-rank K --master HOST:PORT] (script.py | -m module) [args ...]",
        allow_abbrev=False,
    )
    parser.add_argument("-n", type=int, help="how many ranks on this node (default: the visible GPUs, or 2 on the CPU)")
    parser.add_argument("--one-process", action="store_true", help="drive all the devices from one process")
    parser.add_argument("--simulate", action="store_true", help="give each rank a virtual GPU, and no real one")
    parser.add_argument("--same-dropout", action="store_true", help="draw one device's dropout masks; slower")
    parser.add_argument("--fit", action="store_true", help="make each step fit in memory, with the same answer")
    parser.add_argument("--memory", metavar="SIZE", help="each rank's budget for --fit (default: all that is free)")
    parser.add_argument("--shard", action="store_true", help="give each rank a share of weights and optimizer state")
    parser.add_argument("--nnodes", type=int, metavar="M", help="how many machines run this same command")
    parser.add_argument("--node-rank", type=int, metavar="K", help="which of them this is, from 0")
    parser.add_argument("--master", metavar="HOST:PORT", help="node 0's address, and a free port there")
    add_program_arguments(parser)
    parser.set_defaults(command=run)


def run(options: argparse.Namespace) -> int:
    if options.n is not None and options.n < 1:
        raise UsageError(f"-n {options.n} leaves no rank to run the script: use -n 1 or more.")
    program, fit = program_of(options, "run"), fit_of(options.fit, options.memory)

    place = place_of(options.nnodes, options.node_rank, options.master)
    if options.one_process and place is not None:
        raise UsageError("--one-process drives the cards of one machine: leave it out to run on several nodes.")
    if options.one_process and options.shard:
        raise UsageError("--shard divides weights among ranks, and --one-process has only one: leave one of them out.")
    if options.one_process:
        from abreast._parallel.script import run_in_one_process

        return run_in_one_process(
            program, options.n, simulate=options.simulate, same_dropout=options.same_dropout, fit=fit
        )

    from abreast._script.launch import launch, place_ranks  # imports torch, which takes seconds
    from abreast._script.rendezvous import network_of

    ranks, cards = place_ranks(options.n, place, simulate=options.simulate)
    shard, in_all = options.shard, ranks * (place.nodes if place else 1)
    if fit is not None and in_all > 1:
        from abreast._script.foresight import chosen_shards

        where = {"has_cards": bool(cards), "simulate": options.simulate}
        if (choice := chosen_shards(program, fit, in_all, ranks, **where, is_asked=shard)) is not None:
            shard, fit = True, None if choice.fits else fit
    flags = {"--simulate": options.simulate, "--same-dropout": options.same_dropout, "--shard": shard}
    flags["--fit"] = fit is not None
    if (ranks > 1 or place is not None) and not options.simulate:
        _extension.build()
    network = network_of(place, ranks, program, {**flags, "the presence of GPUs": bool(cards)})
    job = Job(
        program, network, cards, same_dropout=options.same_dropout, simulate=options.simulate, shard=shard, fit=fit
    )
    return launch(job)
