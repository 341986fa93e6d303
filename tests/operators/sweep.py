"""Run PyTorch's operator and module samples on split tensors, and count those that are split, whole or failing."""

import argparse
import contextlib
import fnmatch
import multiprocessing
import random
import sys
import zlib
from collections import Counter
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1]))

from catalogue import entries
from trials import judge, sessions

DTYPES = ["float64", "float32", "bfloat16"]


class Count:
    def __init__(self):
        self.trials = Counter()
        self.problems = []

    @property
    def kind(self):
        """An entry is split if some axis of its arguments can be, with nothing gathered."""
        return next((kind for kind in ("failing", "split", "whole") if self.trials[kind]), "without an axis to split")


def sweep(entry, dtype, use, device="cpu", samples=None, every_cut=False):
    """With `samples`, only a seeded choice of that many calls is tried."""
    count, seed = Count(), zlib.crc32(f"{entry.name} {dtype}".encode())
    torch.manual_seed(seed)
    calls = list(enumerate(entry.calls(getattr(torch, dtype), device)))
    if samples is not None:
        calls = random.Random(seed).sample(calls, min(samples, len(calls)))
    for index, (mode, call) in calls:
        for verdict in judge(call, use, seed + index, every_cut, most=None if samples is None else 6):
            count.trials[verdict.kind] += 1
            if verdict.problem:
                count.problems.append(f"{entry.name}, {dtype}, {mode} {index}, {verdict.placement}: {verdict.problem}")
    return count


def isolated(entry, *arguments):
    """`sweep` in a process of its own, so that a crash counts as a failure."""
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("fork"), _work.update, [{"job": (entry, *arguments)}]
    ) as pool:
        try:
            return pool.submit(_do_work).result()
        except BrokenProcessPool:
            count = Count()
            count.trials["failing"] += 1
            count.problems.append(f"{entry.name}, crashed")
            return count


_work = {}


def _do_work():
    return sweep(*_work["job"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="entries to try, such as 'nn.functional.*'")
    parser.add_argument("--dtype", action="append", help=f"default: {', '.join(DTYPES)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--samples", type=int, help="try only this many calls of each entry")
    parser.add_argument("--every-cut", action="store_true", help="all four cuts of each axis, not a seeded one")
    parser.add_argument("--list", action="store_true", help="print a line for each entry")
    options = parser.parse_args()
    torch.set_num_threads(1)
    chosen = [entry for entry in entries() if any(fnmatch.fnmatchcase(entry.name, name) for name in options.names)]
    if not chosen:
        parser.error("no entry has such a name")
    failed = False
    with sessions() as use, contextlib.suppress(KeyboardInterrupt):
        for dtype in options.dtype or DTYPES:
            kinds, trials = Counter(), Counter()
            for entry in chosen:
                count = (isolated if options.device == "cpu" else sweep)(
                    entry, dtype, use, options.device, options.samples, options.every_cut
                )
                kinds[count.kind] += 1
                trials += count.trials
                if options.list:
                    print(f"{entry.name}: {dict(count.trials)}", flush=True)
                for problem in count.problems[:2]:
                    print(f"FAIL ({len(count.problems)} in all) {problem[:400]}", flush=True)
            failed |= bool(trials["failing"])
            for what, counts in [("entries", kinds), ("trials", trials)]:
                figures = ", ".join(
                    f"{counts[kind]} {kind}" for kind in dict.fromkeys(["split", "whole", "failing", *counts])
                )
                print(f"{dtype} {what}: {figures}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
