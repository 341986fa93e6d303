"""Commands on the stand-in, and what their processes have logged."""

import json
import os
import subprocess
import sys
from collections import Counter
from typing import NamedTuple

from support import ROOT, write_script

import stand_in

RUN = "-m", "abreast", "run"


class Outcome(NamedTuple):
    status: int
    output: str
    errors: str
    opened: list  # for each process that has opened any card, their numbers
    cards: list  # of each rank
    collectives: list  # for each rank, its calls of NCCL in words

    @property
    def answer(self):
        """What the script has printed last, as JSON."""
        return json.loads(self.output.splitlines()[-1])


def environment(folder, variables=None, **settings):
    (folder / "logs").mkdir(exist_ok=True)
    own = stand_in.environment(logs=folder / "logs", **settings)
    own["PYTHONPATH"] += f"{os.pathsep}{ROOT / 'benchmarks'}"
    return {**own, "OMP_NUM_THREADS": "1", **(variables or {})}


def outcome_in(folder, status, output, errors):
    def logs(name):
        return [path.read_text().splitlines() for path in (folder / "logs").glob(f"{name}.*")]

    ranks = sorted(logs("collectives"), key=lambda lines: int(lines[0].split()[1]))
    opened = sorted([int(line) for line in lines] for lines in logs("cards"))
    return Outcome(
        status, output, errors, opened, [int(each[0].split()[-1]) for each in ranks], [each[1:] for each in ranks]
    )


def python(folder, *arguments, variables=None, **settings):
    """Run Python with these arguments, whatever comes of it."""
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 500}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment(folder, variables, **settings), **options)
    return outcome_in(folder, done.returncode, done.stdout, done.stderr)


def run(folder, source, *flags, **settings):
    """`abreast run` of a script, whatever comes of it."""
    return python(folder, *RUN, *flags, write_script(folder, source), **settings)


def assert_ran_in_step(outcome, ranks):
    """The job ended well, each rank opened one card of its own, and real NCCL would not have hung."""
    assert outcome.status == 0, outcome.errors
    assert len(outcome.cards) == len(set(outcome.cards)) == ranks
    assert outcome.opened == sorted([card] for card in outcome.cards)
    assert_collectives_agree(outcome.collectives)


def assert_collectives_agree(collectives):
    def is_pairwise(line):
        return line.startswith(("send", "receive"))

    of_all = [[line for line in lines if not is_pairwise(line)] for lines in collectives]
    assert of_all[0] and all(each == of_all[0] for each in of_all)
    # A transfer is known by its two ends, and by how many collectives of all ranks came before it.
    transfers = {"send": Counter(), "receive": Counter()}
    for rank, lines in enumerate(collectives):
        earlier = 0
        for line in lines:
            if is_pairwise(line):
                kind, peer, nbytes = line.split()
                ends = (rank, int(peer)) if kind == "send" else (int(peer), rank)
                transfers[kind][earlier, ends, nbytes] += 1
            else:
                earlier += 1
    assert transfers["send"] == transfers["receive"]
