"""The bytes that cross between host and card in one steady step, when a Llama does not fit the card.

It needs a CUDA build of torch, and no card: the stand-in counts every contender's copies in the same place.

Let W be the weights' bytes, and A what the plain forward holds beside them at its peak. A budget B is A and a share
of what lasts: W for inference, and 4W for training with AdamW. The least that a step can move is then:

- In inference, W - (B - A) to the card: the weights that do not fit beside the activations.
- In training, max(3W - (B - A), 4W - B) each way, if the card steps the optimizer. Weights and state, 3W, are read
  and written in every step, and only B - A of them can be on the card when forward ends. When backward ends there are
  gradients too, and no activations.
- If the host may step it, as under FSDP2, max((3W - (B - A)) / 3, (4W - B) / 4) each way. A weight that lives on the
  host comes to the card once, its gradient goes back, and its state never moves.
"""

import argparse
import functools
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import stand_in

SCRIPT = str(Path(__file__).with_name("host_traffic_contender.py"))
MIB = 2**20
SHARES = {"1/2": 0.5, "1/4": 0.25}
_MOST_SECONDS = 120
_COLUMNS = (
    "Task",
    "Share that fits",
    "Budget",
    "Contender",
    "To the card",
    "To the host",
    "Least to the card",
    "Least to the host",
    "Peak allocated",
    "Peak reserved",
)


class Contender(NamedTuple):
    name: str
    placement: str
    takes_budget: bool = False
    steps_on_host: bool = False


ABREAST = Contender("abreast", "plain", takes_budget=True)
CONTENDERS = {
    "inference": [
        Contender("Accelerate's `cpu_offload`", "cpu_offload"),
        Contender("Accelerate's `dispatch_model`", "dispatch_model", takes_budget=True),
        ABREAST,
    ],
    "training": [Contender("FSDP2's `CPUOffloadPolicy`", "fully_shard", steps_on_host=True), ABREAST],
}


@functools.cache
def figures_of(*arguments: str) -> dict[str, int] | str:
    """Run Python on the stand-in, and return the figures that it prints, or why there are none."""
    environment = {**stand_in.environment(cards=1), "HF_HUB_OFFLINE": "1"}
    try:
        done = subprocess.run(
            [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=_MOST_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"no end within {_MOST_SECONDS} s"
    if done.returncode == 0:
        return json.loads(done.stdout.splitlines()[-1])
    lines = done.stderr.strip().splitlines() or [f"status {done.returncode}"]
    return next((line for line in reversed(lines) if "Error" in line), lines[-1]).partition(". ")[0]


def least_bytes(task: str, weights: int, activations: int, budget: int, *, steps_on_host: bool) -> tuple[float, float]:
    """The least that a step can move to the card, and to the host."""
    room = budget - activations
    if task == "inference":
        return max(weights - room, 0), 0
    after_forward, after_backward = 3 * weights - room, 4 * weights - budget
    each_way = max(after_forward / 3, after_backward / 4, 0) if steps_on_host else max(after_forward, after_backward, 0)
    return each_way, each_way


def print_rows(task: str) -> None:
    if isinstance(plain := figures_of(SCRIPT, task, "plain"), str):
        raise SystemExit(f"The plain script failed on a card that holds it: {plain}")
    weights = plain["weights"]
    activations = plain["first_forward"] - weights
    for label, share in SHARES.items():
        budget = int(activations + share * weights * (4 if task == "training" else 1))
        for contender in CONTENDERS[task]:
            launcher = ["-m", "abreast", "run", "-n", "1", "--memory", str(budget)] if contender is ABREAST else []
            found = figures_of(*launcher, SCRIPT, task, contender.placement, str(budget * contender.takes_budget))
            least = least_bytes(task, weights, activations, budget, steps_on_host=contender.steps_on_host)
            if isinstance(found, str):
                cells = ["", "", *map(in_mib, least), "", f"failed: {found.replace('|', '/')}"]
            else:
                sizes = found["to_card"], found["to_host"], *least, found["allocated"], found["reserved"]
                cells = list(map(in_mib, sizes))
            print("|", " | ".join([task, label, in_mib(budget), contender.name, *cells]), "|", flush=True)


def in_mib(nbytes: float) -> str:
    return f"{nbytes / MIB:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--task", choices=CONTENDERS, help="only this one (default: both)")
    options = parser.parse_args()
    if not stand_in.is_possible():
        raise SystemExit("The stand-in needs a build of torch for CUDA 13.")
    print(f"One card of the stand-in, torch {torch.__version__}. Sizes are in MiB, and peaks are of the whole run.\n")
    print("|", " | ".join(_COLUMNS), "|\n" + "|---" * len(_COLUMNS) + "|")
    for task in [options.task] if options.task else CONTENDERS:
        print_rows(task)


if __name__ == "__main__":
    main()
