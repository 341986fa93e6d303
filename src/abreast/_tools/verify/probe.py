"""One run's own process: it confines itself, leads its followers, and records the script's first steps."""

import functools
import os
import sys
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from abreast._run.child import Finish, leave
from abreast._run.execution import Ending, become_bare_python, exit_status
from abreast._run.job import Job
from abreast._run.launch import start_crew
from abreast._run.sandbox.landlock import confine_writes
from abreast._run.sandbox.writable import writable_beside
from abreast._run.started_scripts import execute_here

_for_good = ExitStack()  # the script's other threads may go on writing until the process ends


@dataclass(frozen=True)
class Probe:
    scratch: Path
    job: Job
    seed: int
    steps: int
    nudge: int = 0  # in units of the last place
    tests_kernels: bool = False

    def run(self, finish: Finish) -> None:
        process, status = os.getpid(), 0
        confine_writes(writable_beside(self.scratch))
        try:
            _record(self, finish)
        except BaseException as error:
            status = exit_status(error)
        if os.getpid() != process:  # the script has forked
            sys.exit(status)
        leave(status)


def _record(probe: Probe, finish: Finish) -> None:
    job, process = probe.job, os.getpid()
    crew = start_crew(job.counts, 0, job.cards) if job.ranks > 1 else None

    # These import torch, which the followers are doing meanwhile.
    from abreast._replay.replay import replaying_all
    from abreast._run.lead import leading
    from abreast._run.sandbox.process import files_untouched
    from abreast._tools.verify.entropy import repeatable
    from abreast._tools.verify.rounding_noise import RoundingNoise
    from abreast._tools.verify.rule_finding import tests_of
    from abreast._tools.verify.step_recorder import StepRecorder
    from abreast._tools.verify.trackers import servers_untouched
    from abreast._tools.verify.unknown_kernels import UnknownKernels
    from abreast._torch.modes import finish_importing

    def stop(*, has_ended: bool = False) -> NoReturn:
        """An exception could be caught, and would run the script's `finally` blocks."""
        try:
            session.devices.roll_call()
        except Exception as error:
            leave(exit_status(error))
        records = recorder.records()
        records[-1].has_ended = has_ended
        records[-1].has_unknown_kernels = bool(kernels.calls)
        if probe.tests_kernels:
            recorder.is_over = True
            records[-1].kernel_tests = tests_of(list(kernels.calls.values()))
        finish(records)

    finish_importing()
    _for_good.enter_context(files_untouched(probe.scratch))
    _for_good.enter_context(servers_untouched(probe.scratch))
    session = _for_good.enter_context(leading(replace(job, replay="never"), crew, None, Ending()))
    _for_good.enter_context(repeatable(probe.seed))
    kernels = UnknownKernels(keeps_calls=probe.tests_kernels)
    _for_good.enter_context(kernels.watching() if crew else nullcontext())
    nudge = RoundingNoise(probe.nudge) if probe.nudge else None
    recorder = StepRecorder(probe.steps, stop, nudge)
    if job.replay != "never" and job.fit is None:
        recorder.replay_last_steps(functools.partial(replaying_all, session, "always"), or_all=job.replay == "always")
    become_bare_python()
    with recorder.watching(), nudge or nullcontext():
        try:
            execute_here(job.program)
        except SystemExit as ending:
            if ending.code or os.getpid() != process:
                raise
    if os.getpid() == process:
        stop(has_ended=True)
