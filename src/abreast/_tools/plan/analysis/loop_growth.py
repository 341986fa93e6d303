"""What a loop of forwards adds in each round, and the round in which that fills the card."""

import bisect
import math
from typing import NamedTuple

from abreast._base.frames import Line
from abreast._tools.plan.analysis.replay import Budget, highs_of
from abreast._tools.plan.analysis.whole_run import IF_KEPT, LEAST_LEAK, ROUNDS_IF_UNKNOWN, holder_of
from abreast._tools.plan.report.results import Leak, Rounds
from abreast._tools.plan.tracing.stretching import ForwardLoop, Holdings
from abreast._tools.plan.tracing.traced_run import Run


class Growing(NamedTuple):
    loop: ForwardLoop
    holdings: Holdings


def main_loop(run: Run) -> Growing | None:
    """The one that adds most in all, or else the longest."""

    def weight(each: Growing) -> tuple[int, int]:
        rounds = each.loop.traced + each.loop.untraced
        return rounds * (each.holdings.cache_per_round + each.holdings.results_per_round), rounds

    return max(map(Growing, run.forward_loops, run.holdings), key=weight, default=None)


def rounds_of(run: Run, budget: Budget) -> tuple[Rounds | None, Leak | None]:
    if (found := main_loop(run)) is None:
        return None, None
    loop, holdings = found
    cache, results = (each * (each >= LEAST_LEAK) for each in (holdings.cache_per_round, holdings.results_per_round))
    if not (loop.untraced or cache or results):
        return None, None
    count, out_at = loop.traced + loop.untraced, _round_out_of_memory(run, loop, budget, cache + results)
    rounds = Rounds(str(loop.line), count, loop.traced, loop.is_complete, cache, out_at)
    steps = count if loop.is_complete else max(count, ROUNDS_IF_UNKNOWN)
    if not results or results < cache or out_at is None or out_at > steps:
        return rounds, None
    return rounds, Leak(results, str(_holder(run, found)), out_at, steps, True, IF_KEPT)


def _holder(run: Run, growing: Growing) -> Line:
    """The line whose result holds on to what the loop keeps."""
    start, stop = growing.loop.starts[-3:-1]
    kept = sorted(index for index in growing.holdings.results if start <= run.trace.storages[index].born < stop)
    return holder_of(run.trace, kept, start, stop)


def _round_out_of_memory(run: Run, loop: ForwardLoop, budget: Budget, added: int) -> int | None:
    """None if the loop is not what fills the card."""
    start, stop = loop.starts[-2:]
    traced = highs_of(run.unstretched.until(stop), budget)
    first = next((at for at, high in enumerate(traced) if high > budget.nbytes), None)
    if first is not None:
        return bisect.bisect_right(loop.starts, first) if first >= loop.starts[1] else None
    low, high = max(traced[start:stop]), max(highs_of(run.trace.until(stop), budget)[start:stop])
    slope = (high - low) / loop.untraced if loop.untraced else added
    if slope <= 0 or (high <= budget.nbytes and loop.is_complete) or not (added or high > budget.nbytes):
        return None
    return loop.traced + math.ceil((budget.nbytes - low) / slope)
