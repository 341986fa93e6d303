"""Whether `abreast plan` says that a script fits exactly when it ends on torch's own allocator, on the stand-in.

It needs a CUDA build of torch, and no card. Each script is planned and run on one card and on two, with and without
--fit. The stand-in has no CUDA context, so its cards get the bytes that the plan calls usable.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from plan_workloads import WORKLOADS

from abreast._ops.costs.card_models import GIB, card_named

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import stand_in

SCRIPT = str(Path(__file__).with_name("plan_workloads.py"))
FITS, DOES_NOT = "fits", "does not"
_MOST_SECONDS = 120
_OUT_OF_MEMORY = re.compile("OutOfMemoryError|out of memory|does not fit")


class Setting(NamedTuple):
    cards: int
    fit: bool

    def __str__(self) -> str:
        return f"{self.cards} card{'s' * (self.cards > 1)}{', `--fit`' * self.fit}"

    @property
    def flags(self) -> list[str]:
        return ["-n", str(self.cards), *["--fit"] * self.fit]


def python(arguments: list[str], environment: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Run Python, and end it and its followers if it takes too long."""
    command = ["timeout", "--kill-after=10", str(_MOST_SECONDS), sys.executable, *arguments]
    return subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def no_verdict(done: subprocess.CompletedProcess[str]) -> str:
    print(f"{' '.join(done.args)} ended with {done.returncode}:\n{done.stderr[-1500:]}", file=sys.stderr)
    return "too slow" if done.returncode in (124, 137) else "failed"


def planned(name: str, gib: float, setting: Setting) -> str:
    large = card_named("80GiB")
    total = gib + (large.total_bytes - large.usable_bytes(setting.cards)) / GIB
    done = python(["-m", "abreast", "plan", "--gpu", f"{total}GiB", *setting.flags, SCRIPT, name])
    if done.returncode not in (0, 1) or not done.stdout:
        return no_verdict(done)
    return DOES_NOT if done.returncode else FITS


def observed(name: str, gib: float, setting: Setting) -> str:
    launcher = [] if setting == Setting(1, fit=False) else ["-m", "abreast", "run", *setting.flags]
    done = python([*launcher, SCRIPT, name], stand_in.environment(cards=setting.cards, gib=gib))
    if done.returncode == 0:
        return FITS
    return DOES_NOT if _OUT_OF_MEMORY.search(done.stderr) else no_verdict(done)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--cards", type=int, choices=(1, 2), help="only on so many (default: on one and on two)")
    options = parser.parse_args()
    if unknown := set(options.names) - WORKLOADS.keys():
        parser.error(f"there is no script called {', '.join(sorted(unknown))}")
    if not stand_in.is_possible():
        raise SystemExit("The stand-in needs a build of torch for CUDA 13.")
    counts = [options.cards] if options.cards else [1, 2]
    settings = [Setting(cards, fit) for cards in counts for fit in (False, True)]
    names, agreements = options.names or list(WORKLOADS), dict.fromkeys(settings, 0)
    print(f"The stand-in, torch {torch.__version__}. A single verdict is that of both the plan and the run.\n")
    print(f"| Script | Usable GiB | {' | '.join(map(str, settings))} |\n|---|---|{'---|' * len(settings)}")
    for name in names:
        gib, cells = WORKLOADS[name][1], []
        for setting in settings:
            plan, run = planned(name, gib, setting), observed(name, gib, setting)
            agrees = plan == run and plan in (FITS, DOES_NOT)
            agreements[setting] += agrees
            cells.append(plan if agrees else f"**plan: {plan}; run: {run}**")
        print(f"| {name} | {gib} | {' | '.join(cells)} |", flush=True)
    print(f"| Agreements | | {' | '.join(f'{count} of {len(names)}' for count in agreements.values())} |")
    print(f"\n{sum(agreements.values())} of {len(names) * len(settings)} verdicts agree.")


if __name__ == "__main__":
    main()
