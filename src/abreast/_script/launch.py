"""Start the ranks through torchrun's API, and see that none outlives the job."""

import contextlib
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from subprocess import Popen
from typing import Any

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from abreast._devices.ledger import Ledger
from abreast._devices.ranks import ledger_path
from abreast._errors import UsageError
from abreast._script.job import Job
from abreast._script.supervision import Supervisor

_RANKS_WITHOUT_CARDS = 2
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def place_ranks(wanted: int | None) -> tuple[int, tuple[str, ...]]:
    """How many ranks to start, and the card of each."""
    count = torch.cuda.device_count()
    if not count:
        return wanted or _RANKS_WITHOUT_CARDS, ()
    if wanted is not None and wanted > count:
        raise UsageError(
            f"-n {wanted} needs {wanted} GPUs and only {count} can be seen: use -n {count}, "
            'or set CUDA_VISIBLE_DEVICES="" to put the ranks on the CPU.'
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in visible.split(",")] if visible else [str(index) for index in range(count)]
    return wanted or count, tuple(names[: wanted or count])


def launch(job: Job) -> int:
    """Run the job to its end. Returns its exit status."""
    with tempfile.TemporaryDirectory(prefix="abreast-") as name:
        folder = Path(name)
        job.save(folder)
        ledger = Ledger.create(ledger_path(folder), job.ranks)
        with _started(job, folder) as processes:
            return Supervisor(processes, ledger, folder).wait()


@contextlib.contextmanager
def _started(job: Job, folder: Path) -> Iterator[Sequence[Popen[Any]]]:
    handlers = {number: signal.getsignal(number) for number in _PASSED_ON}
    # -P keeps the user's files from shadowing our imports, and -c leaves `__main__` empty for the script.
    command = ("-P", "-c", "__import__('abreast._script.rank', fromlist=['main']).main()", str(folder))
    context: Any = start_processes(
        name="abreast",
        entrypoint=sys.executable,
        args={rank: (*command, str(rank), str(os.getpid())) for rank in range(job.ranks)},
        envs={rank: _environment(job, rank) for rank in range(job.ranks)},
        logs_specs=DefaultLogsSpecs(log_dir=str(folder / "torchrun")),
    )
    processes = [context.subprocess_handlers[rank].proc for rank in range(job.ranks)]

    def pass_on(number: int, frame: object) -> None:
        # Each rank has a session of its own, which the terminal's signals do not reach.
        for process in processes:
            process.send_signal(number)

    try:
        for number, handler in handlers.items():
            signal.signal(number, handler if handler is signal.SIG_IGN else pass_on)  # as under nohup
        yield processes
    finally:
        for process in processes:
            if process.poll() != 0:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)  # with its DataLoader's workers
                process.wait()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _environment(job: Job, rank: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    loopback = "lo0" if "lo0" in dict(socket.if_nameindex()).values() else "lo"
    hash_seed = os.environ.get("PYTHONHASHSEED", "")
    environment = {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // job.ranks)),
        "PYTHONHASHSEED": hash_seed if hash_seed.isdigit() else str(job.seed),  # sets must have one order
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    if job.ranks > 1:
        environment["TORCHDYNAMO_DISABLE"] = "1"  # compiled kernels would read a split tensor's memory directly
    return {**environment, "CUDA_VISIBLE_DEVICES": job.cards[rank]} if job.cards else environment
