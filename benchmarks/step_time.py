"""A training step's time on the stand-in for CUDA, where kernels take none and so all of it is the host's.

It needs a CUDA build of torch. abreast is timed once its replay has settled. With --card it runs on a real card.
"""

import argparse
import os
import statistics
import sys
from pathlib import Path

import torch
from race import Track, race, ratios
from step_contender import LOOPS
from step_workloads import UNTUNED, WORKLOADS

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import stand_in

_CONTENDERS = """the last is compared with the others. one, one-part (split tensors, with every row on one card), ddp,
ddp-sync (with SyncBatchNorm), ddp-graphs (compiled with mode="reduce-overhead"), fsdp2, parallelize, abreast, and
abreast+FLAG, which passes --FLAG (default: ddp,abreast, or one,one-part,abreast with --card)"""
_COLUMNS = (
    "Model",
    "Peer",
    "Peer, ms",
    "Ours, ms",
    "Ratio (quartiles)",
    "Settles in, s",
    "Behind for, s",
    "Peak over peer's",
)


def print_rows(workload: str, options: argparse.Namespace) -> None:
    entry = ",".join([workload, options.loop, str(options.lengths)])
    track = Track("cuda", "bf16", options.n)
    *peers, (_, ours) = race(options.contenders, entry, track, options.rounds, "step_contender.py").items()
    for name, peer in peers:
        low, middle, high = statistics.quantiles(ratios(ours, peer), method="inclusive")
        cells = [workload, name, *(f"{1e3 * statistics.median(each.times):.1f}" for each in (peer, ours))]
        cells.append(f"{middle:.2f} ({low:.2f} to {high:.2f})")
        cells += [f"{ours.figures[0][name]:.0f}" for name in ("settling", "behind")]
        print("|", " | ".join([*cells, f"{ours.peak / peer.peak:.2f}"]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    about = f"any of {', '.join(WORKLOADS)}, which are the default, and of {', '.join(UNTUNED)}"
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=about)
    parser.add_argument("-n", type=int, default=2, help="ranks (default: 2)")
    parser.add_argument("--contenders", type=lambda words: words.split(","), metavar="A,B", help=_CONTENDERS)
    parser.add_argument("--loop", choices=LOOPS, default="own", help="whose training loop to use (default: own)")
    parser.add_argument("--lengths", type=int, default=1, help="for a language model: how many take turns")
    parser.add_argument("--rounds", type=int, default=8, help="turns that each contender takes (default: 8)")
    parser.add_argument("--card", action="store_true", help="on one real card, beside the plain step")
    options = parser.parse_args()
    if options.card:
        options.n, options.contenders = 1, options.contenders or ["one", "one-part", "abreast"]
    elif not stand_in.is_possible():
        raise SystemExit("The stand-in needs a build of torch for CUDA 13.")
    else:
        options.contenders = options.contenders or ["ddp", "abreast"]
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update(stand_in.environment(cards=options.n))
    place = "One real card" if options.card else f"{options.n} cards of the stand-in"
    print(f"{place}, {options.contenders[-1]}, torch {torch.__version__}\n")
    print("|", " | ".join(_COLUMNS), "|\n" + "|---" * len(_COLUMNS) + "|")
    for workload in options.workloads:
        print_rows(workload, options)


if __name__ == "__main__":
    main()
