"""One traced run of a script, inside the process that runs it."""

import bisect
import math
import os
import random
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from abreast._base.errors import UsageError
from abreast._base.frames import Line, is_users, user_line
from abreast._base.limits import peak_resident_bytes
from abreast._base.patching import patched
from abreast._ops.costs.allocator import ALLOCATOR_VARIABLES
from abreast._run.job import Program
from abreast._run.one_device_view import hidden_launcher
from abreast._run.parallel.data_parallel import transparent_data_parallel
from abreast._run.started_scripts import execute_here
from abreast._simulator.machine import CannotSimulate
from abreast._split.session import Session
from abreast._tools.plan.tracing.forward_loops import ForwardLoops
from abreast._tools.plan.tracing.guessed_loops import Culprits
from abreast._tools.plan.tracing.inputs import Entrance, Inputs
from abreast._tools.plan.tracing.largest_example import Scan, Scans
from abreast._tools.plan.tracing.loading import Loading
from abreast._tools.plan.tracing.lone_lead import LoneRank
from abreast._tools.plan.tracing.loop_hooks import Hooked, hooks_in_imports
from abreast._tools.plan.tracing.memory_recorder import WORKSPACE_MODULE, HollowMachine, MemoryRecorder
from abreast._tools.plan.tracing.rewrites import drop_watchers_copies
from abreast._tools.plan.tracing.short_loops import Loop, Shortener
from abreast._tools.plan.tracing.stretching import ForwardLoop, Holdings, stretched
from abreast._tools.plan.tracing.trace import Kind, Phase, Trace
from abreast._tools.plan.tracing.training_phases import STEPS, ModelCall, Training
from abreast._torch import hollow

_FRAMES_SHOWN = 4
_CHECKPOINT_SWITCHES = ("gradient_checkpointing_enable", "enable_gradient_checkpointing", "set_grad_checkpointing")


@dataclass(frozen=True)
class Variant:
    """A way to run the script."""

    program: Program
    ranks: int = 1
    source: bytes | None = None  # in place of the script's own
    batch_sizes: dict[int, int] = field(default_factory=dict)  # DataLoaders' own, to those that replace them
    lengths: dict[int, int] = field(default_factory=dict)  # likewise, for their batches' other axes
    treatments: Sequence[Callable[[Training], None]] = ()
    # Its value is called at the end, with any error. That gives the run's `outcome`, or None for a failure.
    surroundings: Callable[[], AbstractContextManager[Any]] | None = None
    guesses_otherwise: bool = False
    decides_otherwise: bool = False  # where a condition between calls of a model has to be guessed
    surveys: bool = False  # the whole run, with its loops shortened
    trainers: frozenset[str] = frozenset()  # names of the user's functions within which backward runs
    scans: dict[int, Scan] = field(default_factory=dict)  # of the data sets whose largest example is to be used
    scans_data: bool = False  # those that are not among `scans`
    loop_lines: frozenset[Line] | None = None  # of the calls in long loops of forwards, if it is to follow those
    last_call: tuple[int, ForwardLoop | None] | None = None  # of a model, and the loop that a longer run skipped there
    skips_calls: bool = True  # in those loops
    culprits: Culprits = field(default_factory=Culprits)
    accepts: Callable[[Inputs], bool] = lambda inputs: True  # or the run ends before its first backward pass

    @property
    def hooked(self) -> Hooked | None:
        is_plain = not self.surveys and not self.loop_lines
        return None if is_plain else Hooked(self.trainers if self.surveys else None, self.loop_lines or frozenset())


class Retry(NamedTuple):
    """A run that met a loop which it could not see through, and the changes to its variant with which it can."""

    changes: dict[str, Any]
    reason: str


class Survey(NamedTuple):
    loops: list[Loop]
    calls: list[ModelCall]
    step_ends: list[int]
    scans: dict[int, Scan]
    has_ended: bool
    is_shortened: bool
    has_largest_of_list: bool
    has_missed_data: bool  # that comes from no loader


@dataclass
class Run:
    trace: Trace
    inputs: Inputs | None
    steps: int
    backward_passes: int
    is_accumulating: bool
    recomputes: bool
    optimizers: set[str]
    checkpoint_switch: str | None  # the model's own method for turning checkpointing on
    is_expandable: bool
    input_shapes: set[tuple[int, ...]]
    guessed_at: dict[Line, bool]
    has_decided_between_calls: bool
    selections: dict[Line, bool]
    has_compiled: bool
    libraries: list[str]  # the modules that it imported
    seconds: float
    resident_bytes: int
    outcome: Any
    framework: str | None
    trainers: frozenset[str]
    survey: Survey
    loop_lines: frozenset[Line]  # these three as in its variant
    skips_calls: bool
    culprits: Culprits
    unstretched: Trace  # as it was recorded
    forward_loops: list[ForwardLoop]
    holdings: list[Holdings]  # of each of those
    call_starts: list[int]  # the first operation of each call of a model
    entrance: Entrance | None  # of `inputs`
    losses: list[tuple[int, int | None]]  # the operation at which each backward pass began, and its storage
    ignored_targets: dict[int, list[int] | None]
    gave_up_at: Line | None
    is_stuck: bool  # whether that was within a step, where every further trace would give up too
    has_optimizer: bool
    has_graph: bool  # whether a model was called with gradients
    changed_by_forward: str | None  # a name for Python's own state
    changed_by_backward: str | None

    @property
    def trains(self) -> bool:
        return bool(self.backward_passes or self.steps)


def trace_run(machine: HollowMachine, variant: Variant, finish: Callable[[Any], NoReturn]) -> NoReturn:
    """Finishes with a Run or a Retry, or with the text of a failure."""
    started, known_modules = time.monotonic(), set(sys.modules)
    machine.claim_for_this_process()
    recorder = MemoryRecorder(machine.card_planned)
    recorder.guesses.is_alternative = variant.guesses_otherwise
    recorder.guesses.is_contrary = variant.decides_otherwise
    recorder.guesses.loops.culprits = variant.culprits
    compiled: list[object] = []
    outcome_of: Callable[[BaseException | None], Any] = lambda error: None  # noqa: E731

    def conclude(error: BaseException | None = None) -> NoReturn:
        try:
            finish(result(outcome_of(error)))
        except Exception:  # which the script must not catch
            finish(f"abreast failed to sum up the trace:\n{traceback.format_exc()}")

    def result(outcome: Any) -> Run | Retry | str:
        if machine.unsimulated:
            return f"{machine.unsimulated[0]} The script went on without it, as it would not on a card."
        first, loops = training.first_call, training.forward_loops
        if not has_ended and not training.backward_passes and variant.loop_lines is None and loops.lines:
            patient = {"loop_lines": frozenset(loops.lines), "scans_data": True}
            return Retry(patient, f"following the loop at {max(loops.lines)} to its end")
        if first is not None:
            check_inputs(first.inputs)
        training.models.search()
        training.label()
        recorder.end()
        trace = Trace(recorder.operations, recorder.storages, training.called, tuple(recorder.cache_emptied_at))
        _sort_unlabelled(trace, first.entrance.at if first else None)
        if variant.ranks == 1:  # split tensors are not added in place on a real rank either
            drop_watchers_copies(trace)
        forward_loops = _forward_loops(loops, variant, has_ended=has_ended)
        whole, holdings = stretched(trace, forward_loops) if forward_loops else (trace, [])
        has_missed_data = shortener.has_missed_data(uses_loader=bool(scans.found))
        shortened = shortener.has_shortened, shortener.has_shortened_varied_list, has_missed_data
        roots = [module for name, module in training.models if "." not in name and name in training.called]
        variables = (os.environ.get(name, "") for name in ALLOCATOR_VARIABLES)
        imported = (name for name, module in list(sys.modules.items()) if _is_library(module))
        return Run(
            trace=whole,
            inputs=first.inputs if first else None,
            steps=recorder.step,
            backward_passes=training.backward_passes,
            is_accumulating=training.is_accumulating,
            recomputes=training.recomputes,
            optimizers=training.optimizer_names,
            checkpoint_switch=next(
                (name for name in _CHECKPOINT_SWITCHES for root in roots if hasattr(root, name)), None
            ),
            is_expandable=any("expandable_segments:True" in each for each in variables)
            or (Session.current is not None and Session.current.has_expandable_segments),
            input_shapes=first.shapes if first else set(),
            guessed_at=recorder.guesses.read_at,
            has_decided_between_calls=recorder.guesses.has_decided_between_calls,
            selections=recorder.executor.selections,
            has_compiled=bool(compiled),
            libraries=[name for name in imported if name not in known_modules],
            seconds=time.monotonic() - started,
            resident_bytes=peak_resident_bytes(),
            outcome=outcome,
            framework=training.framework,
            trainers=training.trainers,
            survey=Survey(shortener.loops, training.calls, training.step_ends, scans.found, has_ended, *shortened),
            loop_lines=variant.loop_lines or frozenset(),
            skips_calls=variant.skips_calls,
            culprits=variant.culprits,
            unstretched=trace,
            forward_loops=forward_loops,
            holdings=holdings,
            call_starts=loops.call_starts,
            entrance=first.entrance if first else None,
            losses=training.losses,
            ignored_targets=recorder.ignored_targets,
            gave_up_at=training.gave_up_at,
            is_stuck=training.is_stuck,
            has_optimizer=bool(training.optimizers),
            has_graph=training.has_graph,
            changed_by_forward=training.changed_by_forward,
            changed_by_backward=training.changed_by_backward,
        )

    def check_inputs(inputs: Inputs | None) -> None:
        if inputs is not None and not variant.accepts(inputs):
            finish("the change did not reach the model's input.")

    def retry(culprits: Culprits) -> None:
        finish(Retry({"culprits": culprits}, f"cutting short the loop at {user_line()}, which needs data"))

    recorder.guesses.loops.when_suspicious = retry
    scans = Scans(variant.scans, recorder.executor, scans_new=variant.scans_data)
    training = Training(recorder, conclude)
    training.forward_loops.skips_calls = variant.skips_calls
    training.follows_long_loops = variant.loop_lines is not None
    training.last_call = variant.last_call[0] if variant.last_call else math.inf
    training.clock = lambda: time.process_time() - scans.seconds
    training.on_inputs, training.surveys = check_inputs, variant.surveys
    shortener, has_ended = Shortener(lambda: len(recorder.operations)), False
    for treat in variant.treatments:
        treat(training)
    loading = Loading(training)
    loading.batch_sizes, loading.lengths = variant.batch_sizes, variant.lengths
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)  # so that runs differ only by what was changed
    with ExitStack() as stack:
        for context in (
            patched(machine, recorder=recorder),
            patched(torch.cuda, empty_cache=lambda: recorder.cache_emptied_at.append(len(recorder.operations))),
            _noting_compilation(compiled),
            recorder.guesses.in_lists_and_arrays(),
            hollow.without_validation(),
            hidden_launcher(),
            transparent_data_parallel(),
            loading.installed(),
            scans.installed(),
            *([hooks_in_imports(variant.hooked)] if variant.hooked else []),
            *([training.forward_loops.cutting_short()] if variant.loop_lines else []),
            *([shortener.installed()] if variant.surveys else []),
            *([Session(LoneRank(variant.ranks)).active()] if variant.ranks > 1 else []),
        ):
            stack.enter_context(context)
        if variant.surroundings is not None:
            outcome_of = stack.enter_context(variant.surroundings())
        stack.enter_context(training.watching())
        try:
            execute_here(variant.program)
        except BaseException as error:
            if outcome_of(error) is not None:
                conclude(error)
            if not isinstance(error, SystemExit) or error.code:
                if variant.surveys and recorder.step >= STEPS:  # the shortening may be to blame
                    conclude()
                if any(each.counted_starts for each in training.forward_loops.loops):  # or a skipped call's result
                    changes = {"skips_calls": False, "loop_lines": frozenset(training.forward_loops.lines)}
                    finish(Retry(changes, f"{_line_of(error)} failed. Tracing again with every call of the model"))
                if training.forward_loops.loops:  # or a loop that was cut short
                    training.gave_up_at = _line_of(error)
                    conclude()
                finish(_failure(error, recorder))
        has_ended = True
        conclude()


def _forward_loops(loops: ForwardLoops, variant: Variant, *, has_ended: bool) -> list[ForwardLoop]:
    """A run that stops where it would begin to skip a loop takes that loop's length from the run that went on."""
    stopped_in, found = loops.skipping, loops.end(has_ended=has_ended)
    if stopped_in is not None and variant.last_call is not None and (known := variant.last_call[1]) is not None:
        stopped_in.rounds_left = max(
            known.traced + known.untraced - stopped_in.traced - len(stopped_in.counted_starts), 0
        )
        stopped_in.growing_rounds, stopped_in.still_grows = known.growing_rounds, known.still_grows
    return found


def _line_of(error: BaseException) -> Line:
    frames = [each for each in traceback.extract_tb(error.__traceback__) if is_users(each.filename)]
    return Line(frames[-1].filename, frames[-1].lineno or 0) if frames else user_line()


def _noting_compilation(compiled: list[object]) -> AbstractContextManager[None]:
    def compile_(model: Any = None, **options: Any) -> Any:
        compiled.append(True)
        return compile_ if model is None else model

    return patched(torch, compile=compile_)


def _is_library(module: Any) -> bool:
    file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
    return isinstance(file, str) and not is_users(file)


def _sort_unlabelled(trace: Trace, first_operation: int | None) -> None:
    """An activation is what forward makes and backward still finds."""
    operations = trace.operations
    backward = [at for at, each in enumerate(operations) if each.phase is Phase.BACKWARD]
    for storage in trace.storages:
        if storage.kind is not Kind.TEMPORARIES or storage.site.module == WORKSPACE_MODULE:
            continue
        following = bisect.bisect_right(backward, storage.born)
        if storage.born < (first_operation or 0) and storage.dies >= len(operations):
            storage.kind = Kind.OTHER
        elif operations[storage.born].phase in (Phase.FORWARD, Phase.RECOMPUTATION) and following < len(backward):
            storage.kind = Kind.ACTIVATIONS if storage.dies > backward[following] else Kind.TEMPORARIES


def _failure(error: BaseException, recorder: MemoryRecorder) -> str:
    if isinstance(error, UsageError):
        return str(error)
    if isinstance(error, SystemExit):
        return f"the script exited with {'status ' * isinstance(error.code, int)}{error.code!r}."
    frames = traceback.extract_tb(error.__traceback__)
    if not sys.flags.dev_mode:
        frames[:] = [each for each in frames if is_users(each.filename)][-_FRAMES_SHOWN:]
    raised = "".join(traceback.format_exception_only(error)).strip()
    lines = [str(error) if isinstance(error, CannotSimulate) else f"the script raised {raised}"]
    lines += [f"  at {Line(each.filename, each.lineno or 0)}: {each.line}" for each in frames]
    if recorder.card.is_cpu and "cuda" in str(error).lower():
        lines.append("With `--gpu cpu` the script has no card: name one, as in `--gpu a10g`.")
    elif counts := [line for line, is_count in recorder.guesses.read_at.items() if is_count]:
        lines.append(f"A trace has no data, so {counts[-1]} was given a guess. That may be the cause.")
    return "\n".join(lines)
