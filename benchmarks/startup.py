"""Seconds from the command to the end of a first training step, and to its exit: `abreast run` beside torchrun."""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from race import free_port

SCRIPT = """
import os

import torch

model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))
if is_ddp := "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
loss = model(torch.randn(8 if is_ddp else 16, 32)).square().mean()
loss.backward()
optimizer.step()
print(loss.item(), flush=True)
if is_ddp:
    torch.distributed.destroy_process_group()
"""
# A static rendezvous is the quickest that torchrun has.
RENDEZVOUS = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
LAUNCHERS = {
    "torchrun": ["-m", "torch.distributed.run", "--nproc-per-node=2", *RENDEZVOUS],
    "abreast run": ["-m", "abreast", "run", "-n", "2"],
}


def seconds(launcher: list[str], script: Path) -> tuple[float, float]:
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    # pip compiles what it installs. In a checkout, the first run must be allowed to.
    environment = {**os.environ, **on_cpu, "PYTHONDONTWRITEBYTECODE": ""}
    start = time.monotonic()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *launcher, script], env=environment, **pipes) as job:
        job.stdout.readline()
        stepped = time.monotonic()
        errors = job.communicate()[1]
    if job.returncode:
        raise SystemExit(errors)
    return stepped - start, time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each, after one that is not (default: 5)")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("a median needs --rounds 1 or more")
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "step.py")).write_text(SCRIPT)
        runs = [[seconds(launcher, script) for launcher in LAUNCHERS.values()] for _ in range(rounds + 1)][1:]
    print(f"2 ranks on the CPU, medians of {rounds} runs each, in turn\n")
    print(f"| Seconds until | {' | '.join(LAUNCHERS)} | difference |\n|---|---|---|---|")
    for at, moment in enumerate(["the first step ends", "the command exits"]):
        theirs, ours = (statistics.median(each[at] for each in column) for column in zip(*runs, strict=True))
        print(f"| {moment} | {theirs:.2f} | {ours:.2f} | {ours - theirs:+.2f} |")


if __name__ == "__main__":
    main()
