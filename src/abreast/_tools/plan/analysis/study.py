"""A script's first trace, and the further ones that are compared with it."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from abreast._ops.costs.card_models import Card
from abreast._tools.plan.analysis.replay import Budget, peak_of
from abreast._tools.plan.tracing.batch_override import Knob
from abreast._tools.plan.tracing.forward_loops import LONG_LOOP
from abreast._tools.plan.tracing.inputs import Inputs
from abreast._tools.plan.tracing.stretching import ForwardLoop
from abreast._tools.plan.tracing.trace_runner import Runner, TraceFailed
from abreast._tools.plan.tracing.traced_run import Run, Variant

_SECONDS_FOR_FURTHER_TRACES = 300
_FEWEST_FURTHER_TRACES = 2
_MANY_OPERATIONS = 5000
_SAME_PEAK = 0.995

Pending = Callable[[], Run | str]  # waits for a run, or for the reason why there is none
Search = Callable[[], tuple[Knob, int, Run] | None]


class Study:
    def __init__(self, runner: Runner, variant: Variant, card: Card) -> None:
        self._runner = runner
        self.run = runner.first(dataclasses.replace(variant, last_call=None))
        self.trace = self.run.trace
        self.budget = Budget(card, variant.ranks, self.run.is_expandable)
        self.peak = peak_of(self.trace, self.budget)
        self.variant = dataclasses.replace(
            variant,
            loop_lines=self.run.loop_lines,
            skips_calls=self.run.skips_calls,
            culprits=self.run.culprits,
            scans=self.run.survey.scans,
            last_call=_last_call(self.run, self.peak.at),
        )
        if self.variant.last_call is not None and (loop := self.variant.last_call[1]) is not None:
            self._end_at(loop.starts[-1])
        self._traces_left = max(_SECONDS_FOR_FURTHER_TRACES // self.run.seconds, _FEWEST_FURTHER_TRACES)
        self._traces_left *= not self.run.is_stuck
        self.is_large = len(self.trace.operations) > _MANY_OPERATIONS  # so a trace that can be scaled is not run
        self.was_cut_short = False
        self._has_imported = False

    def _end_at(self, stop: int) -> None:
        """Drop what the further traces leave out too, unless the peak is only there."""
        peak = peak_of(trace := self.trace.until(stop), self.budget)
        if peak.fits == self.peak.fits and peak.allocated >= _SAME_PEAK * self.peak.allocated:
            self.trace, self.peak = trace, peak

    def start(self, variant: Variant | None = None, **changes: Any) -> Pending:
        if self._traces_left <= 0:
            self.was_cut_short = True
            return lambda: "the script takes too long to start."
        self._traces_left -= 1
        if not self._has_imported:
            self._has_imported = True
            self._runner.expect_more(self.run)
        changed = dataclasses.replace(variant or self.variant, **changes)
        fork = self._runner.submit(changed)

        def wait() -> Run | str:
            try:
                return self._runner.result(fork, changed)
            except TraceFailed as failure:
                return str(failure).splitlines()[0]

        return wait

    def search(self, trials: Iterable[tuple[Knob, int]], accepts: Callable[[Knob, int, Inputs], bool]) -> Search:
        """For the first knob that brings its number to the model. The first trial starts at once."""
        started = (
            (
                knob,
                number,
                self.start(knob.turn(self.variant, number), accepts=functools.partial(accepts, knob, number)),
            )
            for knob, number in trials
        )
        first = list(itertools.islice(started, 1))

        def wait() -> tuple[Knob, int, Run] | None:
            for knob, number, pending in itertools.chain(first, started):
                if isinstance(run := pending(), Run) and run.inputs is not None and run.steps == self.run.steps:
                    return knob, number, run
            return None

        return wait


def _last_call(run: Run, peak_at: int) -> tuple[int, ForwardLoop | None] | None:
    """Where further traces of inference can stop, since they have seen the peak and the rest would be slow."""
    if run.trains:
        return None
    for loop in run.forward_loops:
        is_within_another = any(each.starts[0] <= loop.end < each.end for each in run.forward_loops if each is not loop)
        is_slow = loop.end - loop.starts[-1] > LONG_LOOP
        if loop.first_skipped_call is not None and is_slow and peak_at <= loop.end and not is_within_another:
            return loop.first_skipped_call, loop
    return None if run.survey.has_ended else (bisect.bisect_right(run.call_starts, peak_at), None)
