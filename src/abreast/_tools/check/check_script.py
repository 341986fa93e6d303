"""`abreast check`, inside the process that runs the script."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch import nn

from abreast._base.errors import UsageError
from abreast._base.frames import in_users_code, is_own
from abreast._comm.one_process import OneProcess
from abreast._run.job import Program
from abreast._run.started_scripts import execute_here
from abreast._run.world_of_one import world_of_one
from abreast._simulator.machine import CannotSimulate, Machine
from abreast._simulator.simulation import running
from abreast._split.explain import explain
from abreast._split.session import Session
from abreast._tools.check.examiner import Examiner
from abreast._tools.check.findings import Report
from abreast._tools.check.replay.source_spots import Spot
from abreast._tools.check.step_limits import Progress

Finish = Callable[[Any], NoReturn]  # ends the process at once, so that no `except` or `finally` of the script's runs
_FRAMES_SHOWN = 4


def examine(program: Program, cards: int, finish: Finish) -> NoReturn:
    """Finishes with the report, and whether the script made a wrapper."""
    machine = Machine(cards)
    examiner = Examiner(machine)

    def conclude(failure: str | None = None) -> NoReturn:
        examiner.finish()
        findings, has_wrapper = tuple(examiner.findings), examiner.wrappers.count > 0
        if machine.unsimulated:
            failure = failure or f"{machine.unsimulated[0]} The script went on without it, as it would not on a card."
        if not findings and not failure:
            if not progress.calls and not progress.backward_passes:
                failure = "the script ended before it ran any model, so nothing was checked."
            elif has_wrapper and not examiner.wrappers.were_called:
                failure = f"the script did not call its DataParallel in its first {progress}, so that was not checked."
        if has_wrapper and not examiner.compared and not findings and not failure:
            examiner.findings.note("No call of a wrapper was divided among several cards and compared with one device.")
        if not any(memory.peak for memory in machine.memory[:cards]) and not failure:
            examiner.findings.note("The script put no tensor on a GPU.")
        if progress.is_cut_short and not progress.backward_passes:
            examiner.findings.note("The script was stopped before any backward pass, so its training was not checked.")
        under = " under nn.DataParallel" if has_wrapper else ", with no nn.DataParallel,"
        checked = f"{progress}{under} on {cards} virtual GPU{'s' * (cards > 1)}"
        finish((Report(findings, checked, tuple(examiner.findings.notes), failure), has_wrapper))

    progress = Progress(conclude, lambda: examiner.current.is_checking)
    with running(machine), examiner.watching(), progress.watching(), world_of_one():
        error = _run(program)
        if isinstance(error, AttributeError) and _is_hidden(error):
            examiner.wrappers.hidden(error.obj, error.name or "", _spots(error)[-1])
            conclude(f"the script ended at {_spots(error)[-1]}, where its fault cannot be worked around.")
        conclude(None if error is None else _failure(error, cards))


def foresee_gathers(program: Program, devices: int, finish: Finish) -> NoReturn:
    """Finishes with what `abreast run` would say about the same steps."""

    def conclude() -> NoReturn:
        finish(f"What `abreast run -n {devices}` would do, tried with all parts in one process:\n{explain()}")

    machine = Machine(1, any_card_is_own=True)
    machine.observer = _Lenient()
    with running(machine), Session(OneProcess(devices)).active(), Progress(conclude).watching(), world_of_one():
        if (error := _run(program)) is not None:
            finish(f"What `abreast run` would gather is not known: {_failure(error, devices)}")
        conclude()


class _Lenient:
    """Mixed devices have been reported already."""

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], perform: Callable[..., Any]) -> Any:
        return perform(func, args, kwargs)

    def operator(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        return run()

    def refused(self, error: Exception, tensors: Sequence[Any]) -> None:
        pass


def _run(program: Program) -> BaseException | None:
    try:
        execute_here(program)
    except BaseException as error:
        return None if isinstance(error, SystemExit) and not error.code else error
    return None


def _is_hidden(error: AttributeError) -> bool:
    return isinstance(error.obj, nn.DataParallel) and hasattr(getattr(error.obj, "module", None), error.name or "")


def _spots(error: BaseException, *, only_users: bool = True) -> list[Spot]:
    spots, entry = [], error.__traceback__
    while entry is not None:
        frame = entry.tb_frame
        if in_users_code(frame) or not (only_users or is_own(frame.f_code.co_filename)):
            spots.append(Spot(frame.f_code, entry.tb_lasti, entry.tb_lineno))
        entry = entry.tb_next
    return spots


def _failure(error: BaseException, cards: int) -> str:
    if isinstance(error, UsageError):
        return str(error)
    if isinstance(error, SystemExit):
        return f"the script exited with {'status ' * isinstance(error.code, int)}{error.code!r}."
    users, everyones = _spots(error), _spots(error, only_users=False)
    if isinstance(error, CannotSimulate):
        return f"{users[-1]}: {error}" if users else str(error)
    raised = "".join(traceback.format_exception_only(error)).strip()
    lines = [f"the script raised {raised}"]
    lines += [
        f"  at {spot}: {spot.text}".removesuffix(": ")
        for spot in dict.fromkeys([*users[-_FRAMES_SHOWN:], *everyones[-1:]])
    ]
    text = str(error).lower()
    if "invalid device ordinal" in text or "invalid device id" in text:
        lines.append(f"It names a card beyond the {cards} that it was given: pass a larger -n.")
    elif "cuda" in text or "gpu" in text or "triton" in text:
        lines.append(
            "If that is a compiled extension, it cannot run on virtual GPUs: it sees their tensors as CPU tensors."
        )
    elif "permission denied" in text:
        lines.append(
            "A check keeps compiled code and other programs from changing your files: turn off what writes them."
        )
    return "\n".join(lines)
