"""One rank's process, from its start to its exit status."""

import atexit
import contextlib
import gc
import os
import random
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from abreast._devices.ranks import Ranks
from abreast._explain import explain
from abreast._parallel.data_parallel import transparent_data_parallel
from abreast._patching import patched
from abreast._script.execution import end_with, execute, exit_status
from abreast._script.job import Job, log_path
from abreast._script.one_process_view import hidden_launcher, lead_streams
from abreast._script.saving import saving_once
from abreast._split.native import advice_for
from abreast._split.session import Session
from abreast._virtual.machine import Machine
from abreast._virtual.simulation import running


def main() -> None:
    folder, rank, launcher = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    job = Job.load(folder)
    threading.Thread(target=end_with, args=[launcher], name="abreast", daemon=True).start()
    process, status = os.getpid(), 1
    patches = contextlib.ExitStack()
    patches.enter_context(lead_streams(rank, log_path(folder, rank)))
    ranks = Ranks(folder, rank, job.ranks, nccl=job.uses_nccl, description=job.description)
    patches.enter_context(_as_one_process(job, ranks))

    @atexit.register  # before the script's own exit handlers, so that it runs after them
    def finish() -> None:
        if os.getpid() != process:
            return
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):  # the script may have closed or replaced it
                stream.flush()
        if ranks.finish(status) and not status:
            os.write(2, f"abreast: {explain()}\n".encode())
        patches.close()

    try:
        execute(job.program)
        status = 0
    except BaseException as error:
        if rank and os.getpid() == process:
            os.truncate(log_path(folder, rank), 0)  # the launcher may show this log, and the lead has shown the rest
        if advice := advice_for(error):
            error.add_note(advice)
        status = exit_status(error)
    sys.exit(status)


@contextlib.contextmanager
def _as_one_process(job: Job, ranks: Ranks) -> Iterator[None]:
    random.seed(job.seed)
    np.random.seed(job.seed)
    torch.manual_seed(job.seed)
    session = Session(ranks, same_dropout=job.same_dropout)
    with (
        _rare_full_collections(),
        running(Machine(1, any_card_is_own=True)) if job.simulate else contextlib.nullcontext(),
        hidden_launcher(),
        transparent_data_parallel(),
        saving_once(ranks),
        session.active() if job.ranks > 1 else patched(Session, current=session),
    ):
        yield


@contextlib.contextmanager
def _rare_full_collections() -> Iterator[None]:
    """Split tensors that wait for backward look long-lived, and would set off a scan of the heap every few steps."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 30 * old)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
