"""Inject one fault into a training job, at a seeded moment, and check how the job ends.

`python tests/unison/faults.py 200` tries that many seeds.
"""

import json
import os
import pickle
import random
import resource
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from jobs import errors, processes_in, running, survivors
from support import write_script

STALL_SECONDS = 6
SCRIPT = """
    import itertools, json, os, pickle, signal, time, torch
    from torch import nn
    from abreast._split.session import Session

    def fail(*_):
        raise ValueError("a fault of this rank alone")

    # Signals that abreast leaves alone reach just the rank that they are sent to.
    signal.signal(signal.SIGWINCH, fail)
    signal.signal(signal.SIGVTALRM, lambda *_: time.sleep(1000))

    model = nn.Sequential(nn.Linear(1024, 64), nn.BatchNorm1d(64), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters())
    loader = torch.utils.data.DataLoader(torch.randn(160, 1024), 8, num_workers=2, persistent_workers=True)
    try:
        for step, x in enumerate(x for _ in itertools.count() for x in loader):
            optimizer.zero_grad()
            loss = model(x + torch.empty(10_000_000)[:0].sum()).square().mean()
            loss.backward()
            optimizer.step()
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, "checkpoint.pt")
            with open("checkpoint.pickle", "wb") as file:
                pickle.dump([state, loss], file)
            if step == 1:
                print(json.dumps(Session.current.devices.exchange(os.getpid())), flush=True)
    finally:
        torch.save(model.state_dict(), "finally.pt")
"""


def limit(kind, amount):
    return lambda job, victim, ranks, folder: resource.prlimit(victim, kind, (amount, amount))


def send(number):
    return lambda job, victim, ranks, folder: os.kill(victim, number)


def fill_disk(job, victim, ranks, folder):
    resource.prlimit(ranks[0], resource.RLIMIT_FSIZE, (100_000, 100_000))


def terminate_all(job, victim, ranks, folder):
    """As Slurm does."""
    for pid in processes_in(folder):
        os.kill(pid, signal.SIGTERM)


# How each is injected, what the job may say and end with, and whether a lead that is its victim can still save.
FAULTS = {
    "killed": (send(signal.SIGKILL), ["ended by signal 9"], {137}, False),
    "raises": (send(signal.SIGWINCH), ["a fault of this rank alone"], {1}, True),
    "out of memory": (limit(resource.RLIMIT_DATA, 1 << 20), ["allocate", "MemoryError", "bad_alloc"], {1, 134}, False),
    "stopped": (send(signal.SIGSTOP), ["has stalled"], {1}, False),
    "hangs": (send(signal.SIGVTALRM), ["has stalled"], {1}, True),
    "full disk": (fill_disk, ["File too large"], {1}, False),
    "Ctrl-C": (lambda job, *_: job.send_signal(signal.SIGINT), ["KeyboardInterrupt"], {130}, True),
    "SIGTERM": (lambda job, *_: job.terminate(), ["ended by signal 15"], {143}, True),
    "SIGTERM to all": (terminate_all, ["ended by signal 15"], {143}, True),
}


def inject(seed, folder):
    """Returns the fault's name, and the seconds from it to the job's end."""
    name, chance = list(FAULTS)[seed % len(FAULTS)], random.Random(seed)
    injection, causes, statuses, lead_can_save = FAULTS[name]
    with running(folder, "run", write_script(folder, SCRIPT), ABREAST_STALL_SECONDS=str(STALL_SECONDS)) as job:
        ranks = json.loads(job.stdout.readline() or "null")
        assert ranks, errors(folder)
        victim = chance.choice(ranks)
        time.sleep(chance.random() / 2)
        started = time.monotonic()
        injection(job, victim, ranks, folder)
        status = job.wait(120)
        seconds = time.monotonic() - started
        assert survivors(folder) == []
    said = f"{name}, rank {ranks.index(victim)}, status {status}:\n{errors(folder)}"
    assert status in statuses, said
    assert any(cause in errors(folder) for cause in causes), said
    assert torch.load(folder / "checkpoint.pt")["step"] >= 1
    assert pickle.loads((folder / "checkpoint.pickle").read_bytes())[0]["step"] >= 1
    assert not list(folder.glob(".abreast*")), said
    if lead_can_save or (victim != ranks[0] and name != "full disk"):
        assert (folder / "finally.pt").exists(), said
        assert torch.load(folder / "finally.pt")["1.num_batches_tracked"] >= 2
    return name, seconds


def _attempt(seed):
    with tempfile.TemporaryDirectory() as folder:
        try:
            return inject(seed, Path(folder))
        except Exception as error:
            print(f"seed {seed}: {error!r:.60}\n{error}\n{errors(Path(folder))[-300:]}", flush=True)
            return "FAILED", 0


if __name__ == "__main__":
    times = defaultdict(list)
    with ProcessPoolExecutor(2) as pool:
        for name, seconds in pool.map(_attempt, range(*map(int, sys.argv[1:]))):
            times[name].append(seconds)
            print(f"{name}: {seconds:.1f} s", flush=True)
    for name, seconds in times.items():
        print(f"{name}: {len(seconds)} runs, ended in {statistics.median(seconds):.1f} s, at most {max(seconds):.1f} s")
    sys.exit("FAILED" in times)
