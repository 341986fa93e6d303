"""One rank's process, from its start to its exit status."""

import atexit
import contextlib
import functools
import gc
import os
import random
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from time import sleep

import numpy as np
import torch

from abreast._devices.ledger import Ledger
from abreast._devices.ranks import CalledOff, Ranks, ledger_path
from abreast._errors import is_out_of_memory
from abreast._explain import explain
from abreast._fit.budget import fitting
from abreast._parallel.data_parallel import transparent_data_parallel
from abreast._patching import patched
from abreast._script.execution import execute, exit_status
from abreast._script.job import Job, log_path, out_of_memory_path
from abreast._script.one_process_view import hidden_launcher
from abreast._shard.blocks import stepping_in_blocks
from abreast._shard.sharding import sharding
from abreast._split.native import advice_for
from abreast._split.session import Session
from abreast._unison.cards import advice_on_cards
from abreast._unison.imports import patching_imports
from abreast._unison.signals import Signalled
from abreast._unison.streams import Terminal
from abreast._unison.unfinished import clear_up
from abreast._unison.unison import in_unison

_SECONDS_TO_SAVE_AS_ORPHAN = 30
_open = os.open  # the script's own waits for the other ranks


def main() -> None:
    folder, rank, launcher = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    job = Job.load(folder)
    threading.Thread(target=_end_with, args=[launcher, folder, rank], name="abreast", daemon=True).start()
    terminal = Terminal(rank, log_path(folder, rank))
    ranks = Ranks(folder, rank, job.network, nccl=job.uses_nccl, description=job.description)
    status = 1
    patches = contextlib.ExitStack()
    if job.harness is not None:
        patches.enter_context(job.harness.surroundings())
    patches.enter_context(_as_one_process(job, ranks, terminal))

    @atexit.register  # before the script's own exit handlers, so that it runs after them
    def finish() -> None:
        if not ranks.is_own_process:
            return
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):  # the script may have closed or replaced it
                stream.flush()
        with contextlib.suppress(CalledOff, Signalled, KeyboardInterrupt):
            if ranks.finish(status) and not status:
                os.write(2, f"abreast: {explain()}\n".encode())
        patches.close()

    try:
        if job.harness is None:
            execute(job.program)
        else:
            job.harness.execute(job.program, ranks)
        if ranks.is_own_process:
            ranks.fingerprints.compare()
        status = 0
    except BaseException as error:
        if rank and ranks.is_own_process:  # the launcher may show this log, and the lead has shown the rest
            os.ftruncate(terminal.log, 0)
        status = _report(error)
        if is_out_of_memory(error):
            os.close(_open(out_of_memory_path(folder), os.O_CREAT))
    sys.exit(status)


def _report(error: BaseException) -> int:
    if isinstance(error, Signalled):
        number = int(error.code or 0) - 128
        print(f"abreast: the job was ended by signal {number} ({signal.strsignal(number)}).", file=sys.stderr)
    elif isinstance(error, CalledOff):
        while isinstance(error.__context__, CalledOff):
            error = error.__context__
        if error.__context__ is not None and error.__context__.__traceback__ is not None:
            exit_status(error.__context__)  # the script was failing already
    elif advice := advice_for(error) or advice_on_cards(error):
        error.add_note(advice)
    return exit_status(error)


def _end_with(launcher: int, folder: Path, rank: int) -> None:
    """A launcher that is killed cannot end the processes that it started."""
    ledger = Ledger(ledger_path(folder))
    while os.getppid() == launcher:
        sleep(0.5)
    if rank == 0:
        ledger.call_off()
        threading.main_thread().join(_SECONDS_TO_SAVE_AS_ORPHAN)
        clear_up(folder)
    os.killpg(0, signal.SIGKILL)


@contextlib.contextmanager
def _as_one_process(job: Job, ranks: Ranks, terminal: Terminal) -> Iterator[None]:
    random.seed(job.seed)
    np.random.seed(job.seed)
    torch.manual_seed(job.seed)
    session = Session(ranks, same_dropout=job.same_dropout)
    with (
        _rare_full_collections(),
        _virtual_card() if job.simulate else contextlib.nullcontext(),
        hidden_launcher(),
        transparent_data_parallel(),
        stepping_in_blocks(),
        session.active() if job.ranks > 1 else patched(Session, current=session),
        patching_imports([("torch._dynamo", functools.partial(_compiling, session))] * job.compiles_split),
        in_unison(ranks, session, terminal, has_card=bool(job.cards)),
        fitting(job.fit, len(job.network.local_ranks)),
        sharding(session, ranks) if job.shard and job.ranks > 1 else contextlib.nullcontext(),
    ):
        yield


def _compiling(session: Session, dynamo: object) -> Iterator[contextlib.AbstractContextManager[None]]:
    from abreast._compile.backend import patches

    return patches(session)


def _virtual_card() -> contextlib.AbstractContextManager[object]:
    from abreast._virtual.machine import Machine
    from abreast._virtual.simulation import running

    return running(Machine(1, any_card_is_own=True))


@contextlib.contextmanager
def _rare_full_collections() -> Iterator[None]:
    """Split tensors that wait for backward look long-lived, and would set off a scan of the heap every few steps."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 30 * old)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
