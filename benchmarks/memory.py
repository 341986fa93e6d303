"""Step time against peak memory on the CPU: `--fit`, beside checkpointing every block by hand and accumulation.

python benchmarks/memory.py [--float64] [--rounds K] [--plot FILE.svg] [MODEL ...]

A peak is all that torch's allocator held, as its profiler records it, with weights, optimizer state and scratch.
A time is the fastest of K steps after the first two, with the contenders taking turns.
"""

import argparse
import contextlib
import functools
import multiprocessing
import time
from pathlib import Path
from typing import NamedTuple

import torch
from memory_models import MODELS
from plan_cpu import measured
from torch.utils.checkpoint import checkpoint

from abreast._fit.budget import Fit
from abreast._fit.fitter import Fitter
from abreast._torch.modes import finish_importing

_COLOURS = {"plain": "#555", "fit": "#0a7", "checkpointing": "#d50", "accumulation": "#36c"}


class Contender:
    def __init__(self, make, way, setting=None):
        self.way, self.setting, self.seconds = way, setting, []
        self._fitter = Fitter(Fit(setting), tell=lambda text: None) if way == "fit" else None
        self.peak = measured(functools.partial(self._start, make))[1]
        self.weights = [each.numpy().copy() for each in self.task.model.state_dict().values()]

    def _start(self, make):
        torch.manual_seed(0)
        self.task = make()
        self._optimizer = torch.optim.SGD(self.task.model.parameters(), 0.01, momentum=0.9)
        for block in self.task.blocks if self.way == "checkpointing" else ():
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        self.step()
        self.step()

    def step(self):
        task, pieces = self.task, self.setting if self.way == "accumulation" else 1
        with self._fitter.active() if self._fitter else contextlib.nullcontext():
            started = time.perf_counter()
            self._optimizer.zero_grad()
            for batch in zip(*(each.chunk(pieces) for each in task.batch), strict=True):
                (task.loss(task.model, *batch) / pieces).backward()
            self._optimizer.step()
            self.seconds.append(time.perf_counter() - started)


class Point(NamedTuple):
    way: str
    label: str
    peak: float  # of the plain run's
    time: float
    first_step: float
    difference: float


def _serve(pipe, *arguments):
    contender = Contender(*arguments)
    pipe.send((contender.peak, contender.weights, contender.seconds[0]))
    while pipe.recv():
        contender.step()
        pipe.send(contender.seconds[-1])


class Entrant:
    """A contender in a process of its own, since `--fit` counts every tensor in a process against its budget."""

    def __init__(self, make, way, setting=None):
        self.way, self.setting, self.seconds = way, setting, []
        self.pipe, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(
            target=_serve, args=(theirs, make, way, setting), daemon=True
        ).start()
        theirs.close()
        self.peak, self.weights, self.first_step = self.pipe.recv()


def race(make, rounds):
    plain, by_hand = Entrant(make, "plain"), Entrant(make, "checkpointing")
    budgets = {"half": plain.peak // 2, "a quarter": plain.peak // 4, "checkpointing's peak": by_hand.peak}
    named = {"plain": plain, "checkpointing": by_hand}
    named |= {f"fit, at {name}": Entrant(make, "fit", budget) for name, budget in budgets.items()}
    named |= {f"accumulation over {pieces}": Entrant(make, "accumulation", pieces) for pieces in (2, 4)}
    for _ in range(rounds):
        for each in named.values():
            each.pipe.send(True)
            each.seconds.append(each.pipe.recv())
    seconds = min(plain.seconds)
    print(f"\nThe plain step takes {plain.peak / 2**20:.0f} MiB and {seconds:.2f} s.\n")
    for label, each in named.items():
        each.pipe.send(False)
        assert each.way != "fit" or each.peak <= each.setting, f"{label} took {each.peak} of {each.setting} bytes"
        difference = max(abs(a - b).max() for a, b in zip(each.weights, plain.weights, strict=True))
        times = min(each.seconds) / seconds, each.first_step / plain.first_step
        yield Point(each.way, label, each.peak / plain.peak, *times, difference)


def plot(results):
    def place(panel, peak, time):
        return 50 + 300 * panel + 230 * peak, 230 - 190 * (time - 0.5) / 1.5

    def text(x, y, words, anchor="middle", colour="#555"):
        return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    parts = [text(60 + 110 * at, 290, f"● {way}", "start", colour) for at, (way, colour) in enumerate(_COLOURS.items())]
    for panel, (name, points) in enumerate(results.items()):
        (left, bottom), (right, top) = place(panel, 0, 0.5), place(panel, 1.05, 2)
        parts += [f'<path d="M{left} {top}V{bottom}H{right}" fill="none" stroke="#999"/>']
        parts += [text((left + right) / 2, 25, f"{name}: step time"), text((left + right) / 2, 265, "peak memory")]
        parts += [text(place(panel, share, 0)[0], bottom + 15, f"{share:g}×") for share in (0.25, 0.5, 0.75, 1)]
        parts += [text(left - 5, place(panel, 0, ratio)[1] + 4, f"{ratio:g}×", "end") for ratio in (0.5, 1, 1.5, 2)]
        for each in points:
            x, y = place(panel, each.peak, min(each.time, 2))
            parts += [f'<circle cx="{x:.0f}" cy="{y:.0f}" r="4" fill="{_COLOURS[each.way]}"/>']
    size = f'width="{max(300 * len(results), 520) + 20}" height="300"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)} (default: all)")
    parser.add_argument("--float64", action="store_true")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--plot", type=Path, default=Path("memory.svg"))
    options = parser.parse_args()
    if unknown := set(options.models) - MODELS.keys():
        parser.error(f"there is no model {min(unknown)}")
    finish_importing()
    torch.set_default_dtype(torch.float64 if options.float64 else torch.float32)
    results = {}
    for name in options.models or MODELS:
        results[name] = list(race(MODELS[name], options.rounds))
        print(f"| {name} | Peak | Step time | First step | Largest difference in a weight |\n|---|---|---|---|---|")
        for each in results[name]:
            figures = f"{each.peak:.3f}× | {each.time:.2f}× | {each.first_step:.1f}× | {each.difference:.0e}"
            print(f"| {each.label} | {figures} |", flush=True)
    options.plot.write_text(plot(results), encoding="utf-8")


if __name__ == "__main__":
    main()
