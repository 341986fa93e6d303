"""Traced runs of a script, from a sandbox that imports its libraries once and forks for each."""

import ast
import dataclasses
import gc
import importlib
import importlib.util
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from abreast._base.errors import UsageError
from abreast._base.frames import is_users
from abreast._base.limits import cores
from abreast._ops.costs.card_models import GIB, Card
from abreast._run.child import Child
from abreast._run.job import Program
from abreast._run.sandbox.forks import Forks
from abreast._run.sandbox.process import in_sandbox
from abreast._simulator.simulation import running
from abreast._tools.plan.report.listener import SILENT, Tell, never_silent
from abreast._tools.plan.tracing.loop_hooks import with_hooks
from abreast._tools.plan.tracing.memory_recorder import HollowMachine
from abreast._tools.plan.tracing.traced_run import Retry, Run, Variant, trace_run
from abreast._torch.modes import finish_importing

T = TypeVar("T")
_MOST_AT_ONCE = 4
_MOST_SECONDS_FOR_FIRST = 600  # a script may load its data for minutes
_COLLECTIONS = 2000, 20, 1000
_MOST_BYTES_SIDE_BY_SIDE = 3 * GIB // 2


class TraceFailed(UsageError):
    pass


class Runner:
    def __init__(self, machine: HollowMachine, progress: Tell) -> None:
        self._machine = machine
        self.progress = progress
        self._forks = Forks()

    def submit(self, variant: Variant) -> Child:
        program, source = variant.program, variant.source
        if variant.hooked and not program.is_module:
            source = with_hooks(source or Path(program.target).read_bytes(), program.target, variant.hooked)
        substitutes = {} if source is None else {program.target: source}
        return self._forks.submit(lambda finish: trace_run(self._machine, variant, finish), substitutes)

    def result(self, fork: Child, variant: Variant) -> Run:
        """Of the fork that was submitted for this variant, or of a later one if it has asked to be made again."""
        while isinstance(run := self._outcome(fork), Retry):
            self.progress(run.reason)
            variant = dataclasses.replace(variant, **run.changes)
            fork = self.submit(variant)
        return run

    def _outcome(self, fork: Child) -> Run | Retry:
        value, code, output = self._forks.outcome(fork)
        if isinstance(value, Run | Retry):
            return value
        if code == -signal.SIGKILL and time.monotonic() - fork.started > (most := self._forks.most_seconds_each):
            value = f"gave up after {most:.0f} seconds, in which the script did not get through its first steps."
        raise TraceFailed(_with_output(value or _death(code), output))

    def first(self, variant: Variant) -> Run:
        """The run that later ones are compared with. It shows what they will cost."""
        _import(_leading_imports(variant.program))
        self._forks.most_seconds_each = _MOST_SECONDS_FOR_FIRST
        run = self.result(self.submit(variant), variant)
        self._forks.most_seconds_each = 100 + 10 * run.seconds
        if run.resident_bytes < _MOST_BYTES_SIDE_BY_SIDE:
            self._forks.most_at_once = min(cores(), _MOST_AT_ONCE)
        return run

    def expect_more(self, run: Run) -> None:
        _import(run.libraries)


def with_runner(card: Card, work: Callable[[Runner], T], progress: Tell = SILENT.progress) -> T:
    """Do `work` in a sandbox, where the script can change none of its files."""

    def body(finish: Callable[[Any], NoReturn]) -> None:
        with _machine_for(card) as machine, never_silent(progress) as say:
            try:
                finish((work(Runner(machine, say)), None))
            except UsageError as error:
                finish((None, str(error)))

    finish_importing()
    value, code, output = in_sandbox(body)
    result, failure = value or (None, _with_output(_death(code), output))
    if failure is not None:
        raise UsageError(failure)
    return result  # type: ignore[return-value]


@contextmanager
def _machine_for(card: Card) -> Iterator[HollowMachine]:
    machine = HollowMachine(card._replace(threads=torch.get_num_threads()))
    os.environ["USE_HUB_KERNELS"] = "0"  # or transformers would download compiled code for a card that is not there
    gc.freeze()
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    # A trace makes many objects that last, and so do imports. They need not be scanned again and again.
    gc.set_threshold(*_COLLECTIONS)
    with running(machine):
        yield machine


def _death(code: int) -> str:
    ending = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
    hint = " Compiled code may have written to a tensor, and a trace has no memory behind those."
    return f"the script's process ended with {ending}.{hint * (code == -signal.SIGSEGV)}"


def _with_output(failure: str, output: str) -> str:
    return f"{failure}\nThe script's last output:\n{output}" if output else failure


def _leading_imports(program: Program) -> Iterator[str]:
    """The libraries that a script imports before it does anything, such as setting a variable that they read."""
    try:
        statements = [] if program.is_module else ast.parse(Path(program.target).read_bytes()).body
    except (SyntaxError, ValueError):
        return
    folder = Path(program.target).resolve().parent
    for statement in statements:
        if isinstance(statement, ast.Import):
            names = [each.name for each in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            names = [f"{statement.module}:{each.name}" for each in statement.names]
        elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
            continue
        else:
            return
        for name in names:
            package = name.partition(":")[0].partition(".")[0]
            if (folder / package).exists() or (folder / f"{package}.py").exists():
                return
            spec = None if package in sys.modules else importlib.util.find_spec(package)
            if spec is not None and spec.has_location and is_users(spec.origin or ""):
                return
            yield name


def _import(names: Iterable[str]) -> None:
    gc.disable()
    for name in names:
        module, _, attribute = name.partition(":")
        with suppress(Exception, SystemExit):  # the script will meet the same error
            getattr(importlib.import_module(module), attribute or "__name__")
    gc.freeze()  # a fork then neither scans these objects nor copies their pages
    gc.enable()
