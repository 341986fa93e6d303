"""Times contenders against one another. All stay alive and take turns, so that they meet the same machine."""

import argparse
import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from workloads import WORKLOADS

WARM_UP_STEPS = 3
SECONDS_PER_TURN = 0.5


class Contender:
    def __init__(self, processes: Sequence[Connection]) -> None:
        self.times: list[float] = []
        self.figures: list[dict[str, Any]] = []
        self._processes = processes

    def ask(self, steps: int) -> list[Any]:
        for process in self._processes:
            process.send(steps)
        return [process.recv() for process in self._processes]

    @property
    def peak(self) -> int:
        return max(figures["bytes"] for figures in self.figures)


def _launcher(name: str, ranks: int) -> tuple[list[str], int]:
    """What starts a contender, and how many processes it has."""
    if name == "DDP":
        loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *loopback], ranks
    return (["-m", "abreast", "run", "-n", str(ranks)], ranks) if name == "abreast" else ([], 1)


@contextlib.contextmanager
def _started(name: str, workload: str, device: str, ranks: int) -> Iterator[Contender]:
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        address, log = f"{folder}/turns", Path(folder, "log")
        server.bind(address)
        server.listen()
        server.settimeout(1)
        launcher, count = _launcher(name, ranks)
        script = [str(Path(__file__).with_name("contender.py")), name, workload, device, str(ranks), address]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
        if device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        with log.open("w") as errors:
            job = subprocess.Popen([sys.executable, *launcher, *script], env=environment, stderr=errors)
        try:
            connections: list[Connection] = []
            while len(connections) < count:
                if job.poll() is not None:
                    raise EOFError
                with contextlib.suppress(TimeoutError):
                    connections.append(Connection(server.accept()[0].detach()))
            yield Contender(connections)
            job.wait()
        except EOFError:
            print(f"{name} on {workload} wrote:\n{log.read_text()}", file=sys.stderr)
            raise
        finally:
            job.terminate()


def race(names: Sequence[str], workload: str, device: str, ranks: int, rounds: int) -> dict[str, Contender]:
    with contextlib.ExitStack() as stack:
        contenders = {name: stack.enter_context(_started(name, workload, device, ranks)) for name in names}
        order = list(contenders.values())
        for contender in order:
            contender.ask(WARM_UP_STEPS)
        steps = max(2, round(SECONDS_PER_TURN / max(order[-1].ask(1))))
        for _ in range(rounds):
            for contender in order:
                contender.times.append(max(contender.ask(steps)))
            order = order[1:] + order[:1]
        for contender in order:
            contender.figures = contender.ask(0)
    return contenders


def report(names: Sequence[str], device: str, ranks: int, options: argparse.Namespace) -> None:
    """Print a table in which the last of `names` is ours, and the one before it is our peer."""
    peer, ours = names[-2:]
    heads = ["workload", *(f"{name}, ms" for name in names), "time ratio (quartiles)"]
    heads += [f"{peer}, MiB", f"{ours}, MiB", "memory ratio", "work split"]
    print("|", " | ".join(heads), "|\n|" + "---|" * len(heads), flush=True)
    remarks = []
    for workload in options.workloads or WORKLOADS:
        done = race(names, workload, device, ranks, options.rounds)
        pairs = list(zip(done[ours].times, done[peer].times, strict=True))
        low, middle, high = statistics.quantiles([mine / theirs for mine, theirs in pairs])
        cells = [workload, *(f"{statistics.median(each.times) * 1e3:.1f}" for each in done.values())]
        cells += [
            f"{middle:.2f} ({low:.2f} to {high:.2f})",
            *(f"{done[each].peak / 2**20:.0f}" for each in (peer, ours)),
        ]
        cells += [f"{done[ours].peak / done[peer].peak:.2f}", f"{done[ours].figures[0]['split']:.1%}"]
        print("|", " | ".join(cells), "|", flush=True)
        if workload == "tiny_layers":
            operators = done["one device"].figures[0]["operators"]
            cost = statistics.median(mine - theirs for mine, theirs in pairs) / operators
            remarks.append(
                f"\nOur cost per operator: {cost * 1e6:.1f} µs over {peer}, in a step of {operators} operators."
            )
    print(*remarks)


def parse_options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=20, help="turns that each contender takes")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {', '.join(unknown)}")
    if options.rounds < 2:
        parser.error("quartiles need --rounds 2 or more")
    return options
