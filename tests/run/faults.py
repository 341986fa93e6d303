"""Inject one fault into a training job, at a seeded moment, and check how the job ends.

`python tests/run/faults.py 200` tries that many seeds. Every other round of the faults meets a job that is replayed.
"""

import contextlib
import os
import random
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from jobs import errors, followers_of, running, signal_all, survivors
from support import write_script

STALL_SECONDS = 3
SCRIPT = """
    import itertools, os, time, torch, abreast
    from torch import nn

    @torch.library.custom_op("faults::watched", mutates_args=())
    def watched(x: torch.Tensor) -> torch.Tensor:
        torch.empty(10_000_000)
        if os.path.exists(f"raise-{os.getpid()}"):
            raise ValueError("a fault of this device alone")
        if os.path.exists(f"hang-{os.getpid()}"):
            time.sleep(1000)
        return x.clone()

    watched.register_autograd(lambda ctx, gradient: gradient)
    abreast.rule(watched, "b k -> b k")
    model = nn.Sequential(nn.Linear(1024, 64), nn.BatchNorm1d(64), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters())
    loader = torch.utils.data.DataLoader(torch.randn(160, 1024), 8, num_workers=1, persistent_workers=True)
    try:
        for step, x in enumerate(x for _ in itertools.count() for x in loader):
            optimizer.zero_grad()
            y = watched(model(x))
            y.square().mean().backward()
            optimizer.step()
            torch.save({"model": model.state_dict(), "step": step, "y": y}, "checkpoint.pt")
            if step == 1:
                print("training", flush=True)
    finally:
        torch.save(model.state_dict(), "finally.pt")
"""


def send(number):
    return lambda victim, folder: os.kill(victim, number)


def mark(name):
    return lambda victim, folder: (folder / f"{name}-{victim}").touch()


def starve(victim, folder):
    resource.prlimit(victim, resource.RLIMIT_DATA, (1 << 20, 1 << 20))


def terminate_all(victim, folder):
    """As Slurm does."""
    signal_all(folder, signal.SIGTERM)


# How each is injected, and what the error must say of follower {0}.
OF_A_FOLLOWER = {
    "killed": (send(signal.SIGKILL), ["follower {0} was killed by signal 9"]),
    "crashes": (send(signal.SIGSEGV), ["follower {0} was killed by signal 11"]),
    "raises": (mark("raise"), ["train.py:21: faults.watched failed on follower {0}: a fault of this device alone"]),
    "out of memory": (starve, ["failed on follower {0}", "follower {0} could not go on", "follower {0} was killed"]),
    "stopped": (send(signal.SIGSTOP), ["follower {0} has stalled"]),
    "hangs": (mark("hang"), ["follower {0} has stalled"]),
}
# How each is injected, and the statuses that plain Python would end with.
OF_THE_LEAD = {
    "Ctrl-C": (send(signal.SIGINT), {-signal.SIGINT}),
    "SIGKILL": (send(signal.SIGKILL), {-signal.SIGKILL}),
    "SIGTERM": (send(signal.SIGTERM), {-signal.SIGTERM}),
    "SIGTERM to all": (terminate_all, {-signal.SIGTERM}),
}
FAULTS = [*OF_A_FOLLOWER, *OF_THE_LEAD]


def inject(seed, folder):
    """Returns the fault's name, and the seconds from it to the job's end."""
    name, chance = FAULTS[seed % len(FAULTS)], random.Random(seed)
    count = chance.choice([2, 2, 3])
    when = ("never", "always")[seed // len(FAULTS) % 2]
    arguments = "run", "-n", count, "--replay", when, write_script(folder, SCRIPT)
    with running(folder, *arguments, ABREAST_STALL_SECONDS=str(STALL_SECONDS)) as job:
        assert job.stdout.readline() == "training\n", errors(folder)
        device = chance.randrange(1, count) if name in OF_A_FOLLOWER else 0
        injection, expected = (OF_A_FOLLOWER | OF_THE_LEAD)[name]
        pids = [job.pid, *followers_of(job)]
        time.sleep(chance.random() / 2)
        started = time.monotonic()
        injection(pids[device], folder)
        if name == "Ctrl-C":  # plain PyTorch too loses about one in 3,000
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(30)
            job.send_signal(signal.SIGINT)
        status = job.wait(120)
        seconds = time.monotonic() - started
        # A loader's worker notices that its parent has gone within five seconds, as under plain Python.
        assert survivors(folder, 15) == []
    said = f"{name}, device {device}, status {status}:\n{errors(folder)}"
    if device:
        assert status == 1, said
        assert any(cause.format(device) in errors(folder) for cause in expected), said
        assert torch.load(folder / "checkpoint.pt")["step"] >= 1
    else:
        assert status in expected, said
    if device or name == "Ctrl-C":
        assert torch.load(folder / "finally.pt")["1.num_batches_tracked"] >= 2, said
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
