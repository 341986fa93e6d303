"""One trace answers few of a user's questions. This decides which to make, and joins them into a plan."""

import dataclasses
import functools
from contextlib import suppress
from typing import Any

from abreast._base.errors import UsageError
from abreast._ops.costs.card_models import COMMON_CARDS, Card
from abreast._run.job import Program
from abreast._tools.plan.analysis.breakdown import Breakdown
from abreast._tools.plan.analysis.caveats import doubts, is_close
from abreast._tools.plan.analysis.coverage import coverage
from abreast._tools.plan.analysis.growth import at_size, growth_of, limit_of
from abreast._tools.plan.analysis.inference_remedies import InferenceRemedies, is_filled_by_cache
from abreast._tools.plan.analysis.largest_batch import Batches
from abreast._tools.plan.analysis.loop_growth import rounds_of
from abreast._tools.plan.analysis.replay import Budget, fits, peak_of
from abreast._tools.plan.analysis.study import Study
from abreast._tools.plan.analysis.training_remedies import TrainingRemedies
from abreast._tools.plan.analysis.whole_run import whole_run
from abreast._tools.plan.analysis.with_fit import start_fitting
from abreast._tools.plan.report.figures import Basis
from abreast._tools.plan.report.listener import SILENT, Listener
from abreast._tools.plan.report.results import Plan, Stage
from abreast._tools.plan.report.text import head_of
from abreast._tools.plan.tracing.rewrites import lasting_bytes
from abreast._tools.plan.tracing.trace import Trace
from abreast._tools.plan.tracing.trace_runner import Runner, with_runner
from abreast._tools.plan.tracing.traced_run import Run, Variant

_WORSE = 1.02  # times the first steps' peak, from which a later one is reported in its place


def plan_of(
    program: Program, card: Card, ranks: int, *, fit: bool = False, size: int | None = None, listener: Listener = SILENT
) -> Plan:
    def work(runner: Runner) -> Plan:
        study = Study(runner, Variant(program, ranks), card)
        _refuse_empty(study)
        if size is not None:
            study = Study(runner, at_size(study, size), card)
        if study.run.trains:
            runner.progress("the first steps are traced. Looking at the rest of the run")
            study, whole = _with_survey(runner, study, is_sized=size is not None)
        else:
            study = _with_longest_loop(runner, study)
            whole = study.run
        return _plan(study, whole, fit, listener._replace(progress=runner.progress))

    return with_runner(card, work, listener.progress)


def _with_survey(runner: Runner, study: Study, *, is_sized: bool) -> tuple[Study, Run | None]:
    """A trace of the whole run, and the study of the first steps with the largest examples that it found."""
    whole = study.start(surveys=True, scans_data=True, trainers=study.run.trainers)()
    if not isinstance(whole, Run):
        return study, None
    if not is_sized and any(each.largest for each in whole.survey.scans.values()):
        study = Study(runner, dataclasses.replace(study.variant, scans=whole.survey.scans), study.budget.card)
    return study, whole


def _with_longest_loop(runner: Runner, study: Study) -> Study:
    """What is guessed for a token or a condition may be just what ends a loop. Then the other guess is the safe one."""
    run = study.run
    if any(each.cache_per_round and loop.untraced for loop, each in zip(run.forward_loops, run.holdings, strict=True)):
        return study
    changes: list[dict[str, Any]] = [{"decides_otherwise": True}] * run.has_decided_between_calls
    changes += [{"guesses_otherwise": True}] * any(run.guessed_at.values())
    for change in changes:
        with suppress(UsageError):  # the script may not bear that guess
            other = Study(runner, dataclasses.replace(study.variant, loop_lines=None, **change), study.budget.card)
            if len(other.run.call_starts) > len(run.call_starts):
                return other
    return study


def _refuse_empty(study: Study) -> None:
    run, peak, budget = study.run, study.peak, study.budget
    if not peak.allocated:
        advice = "" if budget.card.is_cpu else " on a GPU. For a script that trains on the CPU, pass `--gpu cpu`"
        raise UsageError(f"the script put no tensor{advice or ' in memory'}.")
    if run.is_stuck and not run.trains and peak.fits:
        raise UsageError(f"gave up at {run.gave_up_at}, which goes on for too long: make it shorter, or skip it.")
    if not run.trace.modules and not run.trains:
        raise UsageError("the script ended before it ran any model, so there is nothing to plan.")


def _verdict(study: Study, whole: Run | None) -> Plan:
    trace, budget = study.trace, study.budget
    rounds, leak = (None, None) if whole is None else rounds_of(whole, budget)
    stages: tuple[Stage, ...] = ()
    if whole is not None and whole.trains:
        stages, leak_in_training = whole_run(whole, budget)
        leak = leak or leak_in_training
        if study.peak.fits:
            later = peak_of(whole.trace, budget)
            is_worse = later.allocated > _WORSE * study.peak.allocated and (leak is None or len(stages) > 1)
            trace = whole.trace if is_worse or not later.fits else trace
    plan, runs_out = _of_trace(study, trace, budget), leak is not None and leak.runs_out
    changes: dict[str, Any] = {"fits": plan.fits and not runs_out, "is_close": plan.is_close and not runs_out}
    return dataclasses.replace(plan, phases=stages, leak=leak, rounds=rounds, **changes)


def _has_table_of_sizes(study: Study) -> bool:
    """In inference, weights that overflow or a loop that grows say more than the input's size."""
    if study.run.trains:
        return True
    grows = any(each.cache_per_round or each.results_per_round for each in study.run.holdings)
    return not grows and lasting_bytes(study.trace) < study.budget.nbytes


def _plan(study: Study, whole: Run | None, fit: bool, listener: Listener) -> Plan:
    run, peak, budget = study.run, study.peak, study.budget
    guess = not study.variant.guesses_otherwise
    with_other_guesses = study.start(guesses_otherwise=guess) if run.guessed_at else None
    covers, unseen, size_may_grow = coverage(run, whole)
    fitting = start_fitting(study) if fit or not (peak.fits or is_filled_by_cache(study)) else None
    fitted = fitting() if fit and fitting else None
    if isinstance(fitted, str):
        raise UsageError(f"it could not be traced with --fit: {fitted}")
    if fitted is not None and fitted.trace is not None and not peak.fits:
        plan = _of_trace(study, fitted.trace, fitted.budget)
        covers = coverage(run, None).covers if run.trains else covers
        rounds = rounds_of(run, budget)[0]
        rounds = rounds and dataclasses.replace(rounds, out_of_memory_at=None)  # which was without --fit
        plan = dataclasses.replace(plan, fit=fitted.choice, covers=covers, unseen=unseen, rounds=rounds, is_close=False)
        listener.verdict(head_of(plan))
        return dataclasses.replace(plan, notes=tuple(doubts(study, with_other_guesses)))
    plan = dataclasses.replace(_verdict(study, whole), covers=covers, unseen=unseen)
    has_sizes = run.inputs is not None and _has_table_of_sizes(study)
    pending_growth = functools.cache(growth_of(study, run.inputs) if run.inputs and has_sizes else lambda: None)
    if size_may_grow and plan.fits and (growth := pending_growth()) is not None:
        plan = dataclasses.replace(plan, unseen=f"{unseen} {limit_of(growth)}".strip())
    listener.verdict(head_of(plan))
    if peak.fits and not plan.fits:  # remedies for the first steps would be beside the point
        return dataclasses.replace(
            plan, batch=run.inputs.batch if run.inputs else None, notes=tuple(doubts(study, with_other_guesses))
        )
    listener.progress("trying other batches, sizes and remedies")
    remedies = (TrainingRemedies if run.trains else InferenceRemedies)(study, None if fit else fitting)
    keeps_results = plan.leak is not None and not run.trains  # as many of them, whatever the batch
    batches = None if run.inputs is None or keeps_results else Batches(study, run.inputs)
    if batches is not None:
        remedies.consider(batches)
    max_batch, basis = (None, Basis.NOT_TRACED) if batches is None or batches.is_cut_through else batches.largest
    growth = pending_growth()
    ranked = remedies.ranked(listener.progress)
    notes = list(doubts(study, with_other_guesses))
    if growth is None and has_sizes and run.inputs is not None and run.inputs.size is not None:
        notes.append(
            f"There is no table of sizes, since the script could not be run with another than {run.inputs.size}."
        )
    others = () if peak.fits or budget.card.is_cpu else COMMON_CARDS
    return dataclasses.replace(
        plan,
        fits_on=next((each.name for each in others if fits(study.trace, budget._replace(card=each))), None),
        batch=None if run.inputs is None else run.inputs.batch,
        max_batch=max_batch,
        max_batch_basis=basis,
        growth=growth,
        remedies=ranked,
        notes=tuple(notes),
        fit=fitted and fitted.choice,
    )


def _of_trace(study: Study, trace: Trace, budget: Budget) -> Plan:
    peak = study.peak if trace is study.trace else peak_of(trace, budget)
    breakdown, calls = Breakdown(trace, peak), study.run.call_starts
    is_early = peak.runs_out_at is not None and bool(calls) and peak.runs_out_at < calls[0]
    return Plan(
        command=study.variant.program.command,
        gpu=budget.card.name,
        gpus=budget.ranks,
        total_bytes=budget.card.total_bytes,
        usable_bytes=budget.nbytes,
        fits=peak.fits,
        peak_allocated_bytes=peak.allocated,
        peak_reserved_bytes=peak.reserved,
        peak_between_operators_bytes=peak.between_operators,
        peak=breakdown.moment_of_peak(),
        fits_on=None,
        batch=None,
        max_batch=None,
        max_batch_basis=Basis.NOT_TRACED,
        breakdown=breakdown.by_kind(),
        by_module=breakdown.by_module(),
        by_line=breakdown.by_line(),
        largest_tensors=breakdown.largest_tensors(),
        growth=None,
        remedies=(),
        notes=(),
        timeline=breakdown.timeline(),
        is_close=is_close(trace, budget, peak.fits),
        trains=study.run.trains,
        runs_out_before_model_at=str(trace.operations[peak.runs_out_at or 0].site.line) if is_early else None,
    )
