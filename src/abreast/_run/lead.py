"""The lead is the command's own process. It takes on its followers, and then runs the script as `python` would."""

import contextlib
import functools
import gc
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch

from abreast import _torch
from abreast._base.import_hooks import patching_imports
from abreast._base.patching import patched
from abreast._comm.card_calls import followers_cards_too
from abreast._comm.crew import Crew
from abreast._comm.devices import Devices
from abreast._comm.followers import Followers
from abreast._comm.one_process import OneProcess
from abreast._fit.fitter import fitting
from abreast._fit.memory_accounting import return_freed_memory
from abreast._replay.replay import replaying_all
from abreast._run.early_report import reporting_early
from abreast._run.execution import Ending
from abreast._run.follower import virtual_card
from abreast._run.job import Job
from abreast._run.joining import followers_of
from abreast._run.launch import threads_for_each
from abreast._run.one_device_view import hidden_launcher, one_card
from abreast._run.own_children import waiting_only_for_own_children
from abreast._run.parallel.data_parallel import transparent_data_parallel
from abreast._run.rendezvous import Meeting
from abreast._split.batches import handing_over_batches
from abreast._split.leaving import gathering_before_forks, saving_gathered
from abreast._split.session import Session
from abreast._split.shard.sharding import sharding
from abreast._torch.registrations import noting_registrations


@contextlib.contextmanager
def leading(job: Job, crew: Crew | None, meeting: Meeting | None, ending: Ending) -> Iterator[Session]:
    """Within it, this process is ready for the script. `crew` is None for a job of one device."""
    with contextlib.ExitStack() as stack:
        if "OMP_NUM_THREADS" not in os.environ and not job.cards:
            torch.set_num_threads(threads_for_each(job.counts[0]))
        if job.shard and not job.cards:
            return_freed_memory()  # glibc would keep the holes that gathered weights leave
        devices: Devices = OneProcess(1)
        if crew is not None:
            devices = stack.enter_context(followers_of(job, crew, meeting, ending))
        session = Session(devices, same_dropout=job.same_dropout)
        if job.simulate:
            stack.enter_context(virtual_card())
        stack.enter_context(hidden_launcher())
        stack.enter_context(transparent_data_parallel())
        if job.cards:
            stack.enter_context(one_card())
        stack.enter_context(patched(Session, current=session) if crew is None else _splitting(job, session))
        stack.enter_context(fitting(job.fit, job.counts[0], budget=job.budget))
        if isinstance(devices, Followers):
            stack.enter_context(sharding(session, devices) if job.shard else saving_gathered())
        stack.enter_context(replaying_all(session, job.replay if job.fit is None else "never"))
        yield session


@contextlib.contextmanager
def _splitting(job: Job, session: Session) -> Iterator[None]:
    if job.simulate:
        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # torch's own kernels would read a split tensor's memory directly
    compiles = os.environ.get("TORCHDYNAMO_DISABLE") != "1"
    assert session.devices.followers is not None
    with (
        session.active(),
        cutting_in_new_threads(),
        _rare_full_collections(),
        noting_registrations(),
        reporting_early(session),
        gathering_before_forks(session),
        waiting_only_for_own_children([each.pid for each in session.devices.followers.stream.crew.processes]),
        followers_cards_too(session.devices.followers),
        handing_over_batches(session, session.devices.followers, has_cards=bool(job.cards) or job.simulate),
        patching_imports([("torch._dynamo", functools.partial(_compiling, job, session))] * compiles),
    ):
        yield


def _compiling(job: Job, session: Session, dynamo: object) -> Iterator[contextlib.AbstractContextManager[None]]:
    from abreast._replay.compiled.backend import patches

    return patches(session, job.replay)


@contextlib.contextmanager
def cutting_in_new_threads() -> Iterator[None]:
    """A thread's profiler is the one hook that Python calls as it starts. This one then makes way."""
    before = threading.getprofile()

    def on_start(*event: Any) -> None:
        _torch.intercept_on_this_thread()
        sys.setprofile(before)

    threading.setprofile(on_start)
    try:
        yield
    finally:
        threading.setprofile(before)


@contextlib.contextmanager
def _rare_full_collections() -> Iterator[None]:
    """Split tensors that wait for backward look long-lived, and would set off a scan of the heap every few steps."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 30 * old)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
