"""Times contenders against one another. All stay alive and take turns, so that they meet the same machine."""

import argparse
import contextlib
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from workloads import WORKLOADS

WARM_UP_STEPS = 3
SECONDS_PER_TURN = 0.5
TITLES = {
    "one": "one device",
    "ddp": "DDP",
    "ddp-sync": "DDP, whole-batch BatchNorm",
    "zero": "DDP with ZeRO",
    "accelerate": "Accelerate",
    "fabric": "Fabric",
    "one-part": "one part",
    "abreast": "abreast",
}
# For every contender. Left alone, glibc hands large blocks back at once, and a step mostly times page faults.
KEEPING_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}
_ONE_COMMAND = ("one", "one-part", "parallelize")
WITH_BATCH_NORM = ("example", "resnet")


class Track(NamedTuple):
    device: str
    precision: str
    ranks: int
    peers_ranks: int | None = None  # if they are to have another number


class Contender:
    def __init__(self, jobs: Sequence[subprocess.Popen[bytes]], server: socket.socket, count: int, log: Path) -> None:
        self.times: list[float] = []
        self.figures: list[dict[str, Any]] = []
        self._jobs, self._server, self._count, self._log = jobs, server, count, log
        self._processes: list[Connection] = []

    def ask(self, epochs: int) -> list[Any]:
        try:
            while len(self._processes) < self._count:
                if any(job.poll() is not None for job in self._jobs):
                    raise EOFError
                with contextlib.suppress(TimeoutError):
                    self._processes.append(Connection(self._server.accept()[0].detach()))
            for process in self._processes:
                process.send(epochs)
            return [process.recv() for process in self._processes]
        except (EOFError, ConnectionError):
            raise SystemExit(f"{self._log.name} has failed:\n{self._log.read_text()}") from None

    @property
    def peak(self) -> int:
        return max(figures["bytes"] for figures in self.figures)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def rank_environments(ranks: int) -> list[dict[str, str]]:
    """What torchrun would tell each rank. It takes no part in a step, and would only hold memory."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def has_peer_failed(status: int, errors: str) -> bool:
    """Not if it only aborted on its way out, and then the caller must find its results.

    On a busy machine a thread of gloo may free its last tensors while Python shuts down, which aborts the process.
    `destroy_process_group` does not prevent that.
    """
    is_late_thread = status == -signal.SIGABRT and "terminate called without an active exception" in errors
    return status != 0 and not is_late_thread


@contextlib.contextmanager
def _started(name: str, workload: str, track: Track, program: str) -> Iterator[Contender]:
    kind, *flags = name.split("+")
    count = 1 if kind in _ONE_COMMAND else track.ranks if kind == "abreast" else track.peers_ranks or track.ranks
    launcher = ["-m", "abreast", "run", "-n", str(count), *(f"--{flag}" for flag in flags)] * (kind == "abreast")
    common = {**os.environ, "OMP_NUM_THREADS": "1", **({"CUDA_VISIBLE_DEVICES": ""} if track.device == "cpu" else {})}
    common |= KEEPING_FREED_MEMORY
    environments = [{}] if launcher or count == 1 else rank_environments(count)
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        address, log = f"{folder}/turns", Path(folder, f"{name} on {workload}")
        server.bind(address)
        server.listen()
        server.settimeout(1)
        script = [str(Path(__file__).with_name(program)), kind, workload, *map(str, track[:3]), address]
        with log.open("w") as errors:
            command = [sys.executable, *launcher, *script]
            jobs = [subprocess.Popen(command, env=common | each, stderr=errors) for each in environments]
        try:
            yield Contender(jobs, server, len(jobs), log)
            for job in jobs:
                job.wait()
        finally:
            for job in jobs:
                job.terminate()


def race(
    names: Sequence[str], workload: str, track: Track, rounds: int, program: str = "contender.py"
) -> dict[str, Contender]:
    with contextlib.ExitStack() as stack:
        contenders = {name: stack.enter_context(_started(name, workload, track, program)) for name in names}
        order = list(contenders.values())
        for contender in order:
            contender.ask(WARM_UP_STEPS)
        seconds, steps = max(order[-1].ask(1))
        epochs = max(1 if steps > 1 else 2, round(SECONDS_PER_TURN / seconds))
        for _ in range(rounds):
            for contender in order:
                seconds, steps = max(contender.ask(epochs))
                contender.times.append(seconds / steps)
            order = order[1:] + order[:1]
        for contender in order:
            contender.figures = contender.ask(0)
    return contenders


def _entrants(names: Sequence[str], workload: str, peer: str) -> list[str]:
    """Leaves out those who would only repeat another's figure, or take minutes to compile what DDP compiles."""
    workload, _, is_compiled = workload.partition("+")
    idle = {"ddp-sync"} if workload not in WITH_BATCH_NORM else set()
    idle |= {"one", "ddp-sync", "zero", "accelerate", "fabric"} if is_compiled else set()
    return [name for name in names if name not in idle or name in (peer, names[-1])]


def _title(name: str) -> str:
    kind, *flags = name.split("+")
    return " --".join([TITLES[kind], *flags])


def ratios(ours: Contender, theirs: Contender) -> list[float]:
    return [mine / other for mine, other in zip(ours.times, theirs.times, strict=True)]


def report(names: Sequence[str], workloads: Sequence[str], track: Track, rounds: int) -> None:
    """Print a table in which the last of `names` is ours. Our peer is DDP, or the first if DDP is not among them."""
    peer, ours = "ddp" if "ddp" in names[:-1] else names[0], names[-1]
    print(f"Each time is in ms a step. The ratio beside it is the time of {_title(ours)} over that one.\n")
    heads = ["workload", *map(_title, names), f"time over {_title(peer)} (quartiles)"]
    heads += [f"{_title(peer)}, MiB", f"{_title(ours)}, MiB", "memory ratio", "work split"]
    print("|", " | ".join(heads), "|\n|" + "---|" * len(heads), flush=True)
    remarks = []
    for workload in workloads:
        done = race(_entrants(names, workload, peer), workload, track, rounds)
        times = {name: f"{statistics.median(each.times) * 1e3:.1f}" for name, each in done.items()}
        for name in done.keys() - {peer, ours}:
            times[name] += f" ({statistics.median(ratios(done[ours], done[name])):.2f})"
        low, middle, high = statistics.quantiles(ratios(done[ours], done[peer]), method="inclusive")
        split = done[ours].figures[0].get("split")
        cells = [workload, *(times.get(name, "") for name in names), f"{middle:.2f} ({low:.2f} to {high:.2f})"]
        cells += [f"{done[each].peak / 2**20:.0f}" for each in (peer, ours)]
        cells += [f"{done[ours].peak / done[peer].peak:.2f}", "" if split is None else f"{split:.1%}"]
        print("|", " | ".join(cells), "|", flush=True)
        if "+" in workload:
            graphs = ", ".join(f"{_title(name)} {each.figures[0]['graphs']}" for name, each in done.items())
            remarks.append(f"Graphs compiled for {workload}: {graphs}.")
        if workload == "tiny_layers" and "one" in done:
            operators = done["one"].figures[0]["operators"]
            extra = statistics.median(a - b for a, b in zip(done[ours].times, done[peer].times, strict=True))
            cost = f"{extra / operators * 1e6:.1f} µs over {_title(peer)}"
            remarks.append(f"Our cost per operator: {cost}, in a step of {operators} operators.")
    print("", *remarks, sep="\n")


def parser_for(description: str | None, workloads: Sequence[str], contenders: Sequence[str]) -> argparse.ArgumentParser:
    """The sequences are the defaults."""

    def workload(word: str) -> str:
        if word.removesuffix("+compile") not in WORKLOADS:
            raise argparse.ArgumentTypeError(f"there is no workload {word}")
        return word

    def names(words: str) -> list[str]:
        chosen = list(dict.fromkeys(words.split(",")))
        if unknown := [name for name in chosen if name not in TITLES and not name.startswith("abreast+")]:
            raise argparse.ArgumentTypeError(f"there is no contender {', '.join(unknown)}")
        if len(chosen) < 2:
            raise argparse.ArgumentTypeError("a ratio needs two contenders")
        return chosen

    def rounds(word: str) -> int:
        if int(word) < 2:
            raise argparse.ArgumentTypeError("quartiles need 2 rounds or more")
        return int(word)

    parser = argparse.ArgumentParser(description=description)
    about = f"any of {', '.join(WORKLOADS)}. NAME+compile calls torch.compile (default: {' '.join(workloads)})"
    parser.add_argument("workloads", nargs="*", type=workload, default=workloads, help=about)
    about = f"some of {','.join(TITLES)}. The last is compared with the others. abreast+FLAG passes --FLAG"
    parser.add_argument("--contenders", type=names, default=contenders, metavar="A,B", help=about)
    parser.add_argument("--rounds", type=rounds, default=8, help="turns that each contender takes (default: 8)")
    return parser
