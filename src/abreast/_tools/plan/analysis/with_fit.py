"""What `--fit` would do to a script. It is traced with the same recording and search that a run has."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from abreast._fit.budget import Fit
from abreast._fit.fitter import Fitter
from abreast._fit.outcome import Choice, DoesNotFit
from abreast._tools.plan.analysis.replay import Budget, peak_of
from abreast._tools.plan.analysis.step_time import step_seconds
from abreast._tools.plan.analysis.study import Study
from abreast._tools.plan.tracing import rewrites
from abreast._tools.plan.tracing.trace import Trace
from abreast._tools.plan.tracing.traced_run import Run

_CROWDING = 0.6  # of the budget. Weights, gradients and state that take more leave chunks too little.


class Fitted(NamedTuple):
    choice: Choice
    trace: Trace | None  # None where nothing is enough
    budget: Budget


class Outcome(NamedTuple):
    choice: Choice | None
    is_expandable: bool
    calls: int  # of models, within the trace's longest step


@contextmanager
def _fitting(fit: Fit, ranks: int) -> Iterator[Callable[[BaseException | None], Outcome | None]]:
    fitter = Fitter(fit, ranks=ranks, tell=lambda text: None)

    def outcome(error: BaseException | None) -> Outcome | None:
        if error is not None and not isinstance(error, DoesNotFit):
            return None
        choice, paged = fitter.choice, fitter.offloading.paged
        if choice is not None and paged is not None:
            if paged.pager.queues:  # the trace has ended within an optimizer's step
                paged.end_step()
            moved_bytes = paged.step_bytes // ranks  # a traced rank holds the shares of all
            choice = dataclasses.replace(choice, host_bytes=paged.pager.most_host_bytes, moved_bytes=moved_bytes)
        return Outcome(choice, fitter.is_expandable, 1 if paged is None or paged.trains else max(paged.steps, 1))

    with fitter.active():
        yield outcome


def with_shards(study: Study) -> Fitted | None:
    """If weights, gradients and state are what does not fit. Its trace is None if activations must shrink too."""
    budget, peak = study.budget, study.peak
    if budget.ranks == 1 or peak.fits or rewrites.lasting_bytes(study.trace) < _CROWDING * budget.nbytes:
        return None
    return sharded(study)


def sharded(study: Study) -> Fitted:
    trace = rewrites.with_sharding(study.trace, study.budget.ranks)
    peak = peak_of(trace, study.budget)
    choice = Choice(study.budget.nbytes, study.peak.allocated, peak.allocated, peak.fits, shards=True)
    return Fitted(choice, trace if peak.fits else None, study.budget)


def start_fitting(study: Study) -> Callable[[], Fitted | str]:
    """Returns the function that waits for the answer, or for the reason why there is none."""
    budget, peak = study.budget, study.peak
    if peak.fits:
        return lambda: Fitted(Choice(budget.nbytes, peak.allocated, peak.allocated), study.trace, budget)
    if (shards := with_shards(study)) is not None and shards.choice.fits:
        return lambda: shards
    pending = study.start(surroundings=functools.partial(_fitting, Fit(budget.nbytes), budget.ranks))

    def wait() -> Fitted | str:
        if not isinstance(run := pending(), Run):
            return run
        outcome: Outcome = run.outcome
        if outcome.choice is None:
            return "the script calls no module that has weights."
        choice = dataclasses.replace(outcome.choice, plain_peak_bytes=peak.allocated)
        own = budget._replace(is_expandable=budget.is_expandable or outcome.is_expandable)
        if not choice.fits:
            return Fitted(dataclasses.replace(choice, peak_bytes=min(choice.peak_bytes, peak.allocated)), None, own)
        if choice.moved_bytes:
            seconds = step_seconds(run.trace, own.card) / outcome.calls + choice.moving_seconds
            choice = dataclasses.replace(choice, step_seconds=seconds)
        traced = peak_of(run.trace, own)
        return Fitted(dataclasses.replace(choice, peak_bytes=traced.allocated, fits=traced.fits), run.trace, own)

    return wait
