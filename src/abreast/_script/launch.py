"""Start the ranks through torchrun's API, and see that none outlives the job."""

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from subprocess import Popen
from typing import Any

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from abreast._devices.ledger import Ledger
from abreast._devices.ranks import ledger_path
from abreast._errors import UsageError
from abreast._script.cluster import Place, interface_of
from abreast._script.health import stall_seconds
from abreast._script.job import PASSED_ON, Job, out_of_memory_path
from abreast._script.relay import Relay
from abreast._script.supervision import Supervisor
from abreast._unison.unfinished import clear_up

_RANKS_WITHOUT_CARDS = 2
# glibc would keep the holes that gathered weights leave, and double a rank's size. Huge pages make new memory cheap.
RETURNING_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 18), "THP_MEM_ALLOC_ENABLE": "1"}
# It would also give the gradients back at each `zero_grad`, and backward would fault on every page of the new ones.
_KEEPING_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}


def place_ranks(
    wanted: int | None, place: Place | None = None, *, simulate: bool = False
) -> tuple[int, tuple[str, ...]]:
    """How many ranks this launcher starts, and the card of each."""
    count, neighbours = 0 if simulate else torch.cuda.device_count(), place.on_machine if place else 1
    if not count:
        return wanted or (_RANKS_WITHOUT_CARDS if place is None or not place.is_found else 1), ()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in visible.split(",")] if visible else [str(index) for index in range(count)]
    if place is not None and count >= neighbours > 1:  # with fewer, the scheduler has handed the cards out already
        count //= neighbours
        names = names[place.index_on_machine * count :]
    if wanted is not None and wanted > count:
        raise UsageError(
            f"-n {wanted} needs {wanted} GPUs and only {count} can be seen: use -n {count}, "
            'or set CUDA_VISIBLE_DEVICES="" to put the ranks on the CPU.'
        )
    return wanted or count, tuple(names[: wanted or count])


def launch(job: Job) -> int:
    """Run this node's share of the job to its end. Returns the job's exit status."""
    limit = stall_seconds()
    with tempfile.TemporaryDirectory(prefix="abreast-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        try:
            job.save(folder)
            ledger = Ledger.create(ledger_path(folder), job.ranks)
        except OSError as error:
            raise UsageError(
                f"{folder.parent} cannot be written ({error.strerror}): make room, or set TMPDIR."
            ) from None
        with Relay(job.network, ledger, folder) as relay:
            try:
                with _started(job, folder) as processes:
                    supervisor = Supervisor(processes, ledger, folder, relay, limit)
                    with _passing_signals_on(processes, supervisor):
                        status = supervisor.wait()
            finally:
                clear_up(folder)
        is_out_of_memory = out_of_memory_path(folder).exists()
    if status and is_out_of_memory and job.harness is None:
        from abreast._script.foresight import explain_out_of_memory

        explain_out_of_memory(job)
    return status


@contextlib.contextmanager
def _started(job: Job, folder: Path) -> Iterator[dict[int, Popen[Any]]]:
    handlers = {number: signal.getsignal(number) for number in PASSED_ON}
    # -P keeps the user's files from shadowing our imports, and -c leaves `__main__` empty for the script.
    command = ("-P", "-c", "__import__('abreast._script.rank', fromlist=['main']).main()", str(folder))
    ranks = dict(enumerate(job.network.local_ranks))
    context: Any = start_processes(
        name="abreast",
        entrypoint=sys.executable,
        args={local: (*command, str(rank), str(os.getpid())) for local, rank in ranks.items()},
        envs={local: _environment(job, local) for local in ranks},
        logs_specs=DefaultLogsSpecs(log_dir=str(folder / "torchrun")),
    )
    processes = {rank: context.subprocess_handlers[local].proc for local, rank in ranks.items()}
    try:
        for number, handler in handlers.items():  # torchrun has set its own
            signal.signal(number, handler)
        yield processes
    finally:
        for process in processes.values():
            if process.poll() != 0:
                _signal_group(process, signal.SIGKILL)  # with its DataLoader's workers
                process.wait()


@contextlib.contextmanager
def _passing_signals_on(processes: dict[int, Popen[Any]], supervisor: Supervisor) -> Iterator[None]:
    """Each rank has a session of its own, which the terminal's signals do not reach."""

    def pass_on(number: int, frame: object) -> None:
        supervisor.signalled(number)
        for process in processes.values():
            # Ctrl-C is meant for the script's subprocesses too.
            _signal_group(process, number) if number == signal.SIGINT else process.send_signal(number)

    def suspend(number: int, frame: object) -> None:
        for process in processes.values():
            _signal_group(process, signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        for process in processes.values():
            _signal_group(process, signal.SIGCONT)

    ours = {**dict.fromkeys(PASSED_ON, pass_on), signal.SIGTSTP: suspend}
    handlers = {number: signal.getsignal(number) for number in ours}
    try:
        for number, handler in handlers.items():
            signal.signal(number, handler if handler is signal.SIG_IGN else ours[number])  # as under nohup
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _signal_group(process: Popen[Any], number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


def _environment(job: Job, local: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    hash_seed = os.environ.get("PYTHONHASHSEED", "")
    environment = {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // len(job.network.local_ranks))),
        "PYTHONHASHSEED": hash_seed if hash_seed.isdigit() else str(job.seed),  # sets must have one order
    }
    if (interface := interface_of(job.network.address)) is not None:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            environment[name] = os.environ.get(name, interface) if job.network.has_nodes else interface
    if not job.cards and (job.shard or job.fit is None):
        settings = RETURNING_MEMORY if job.shard else _KEEPING_MEMORY
        environment |= {name: os.environ.get(name, value) for name, value in settings.items()}
    if job.ranks > 1 and not job.compiles_split:
        environment["TORCHDYNAMO_DISABLE"] = "1"  # torch's own kernels would read a split tensor's memory directly
    return {**environment, "CUDA_VISIBLE_DEVICES": job.cards[local]} if job.cards else environment
