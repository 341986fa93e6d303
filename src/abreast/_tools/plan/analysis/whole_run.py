"""A run dies of what comes after its first steps: a later phase, a longer batch, or memory that grows."""

import bisect
import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

from abreast._base.frames import Line
from abreast._tools.plan.analysis.replay import Budget, highs_of
from abreast._tools.plan.report.results import Leak, Stage
from abreast._tools.plan.tracing.short_loops import ROUNDS, Loop
from abreast._tools.plan.tracing.trace import Kind, Phase, Trace
from abreast._tools.plan.tracing.traced_run import Run

ROUNDS_IF_UNKNOWN = 10_000
_FARTHEST_TOLD = 20  # times the run's length
LEAST_LEAK = 1 << 14  # bytes in a round. A list of losses keeps less.
IF_KEPT = "Keep its .item() or .detach().cpu() there, and compute what is only watched under torch.no_grad()."
_IF_DIFFERENTIATED = (
    "A later backward needs all that. Call backward() on each step's own loss, since gradients add up, and detach any "
    "state that one step hands to the next."
)
_IF_PREDICTIONS = {
    "Trainer": "Those are the steps of an evaluation, whose logits Trainer joins on the card. Set "
    "eval_accumulation_steps=1, or reduce them with preprocess_logits_for_metrics."
}


class WholeRun(NamedTuple):
    stages: tuple[Stage, ...]
    leak: Leak | None


class _Copy(NamedTuple):
    added: int  # bytes
    line: Line
    storage: int


def whole_run(run: Run, budget: Budget) -> WholeRun:
    highs, loops = highs_of(run.trace, budget), [each for each in run.survey.loops if len(each.starts) >= ROUNDS]
    if not loops and len(run.survey.step_ends) >= ROUNDS:
        loops = [Loop(None, None, run.survey.step_ends)]
    leaks = filter(None, (find(run, loop, highs, budget) for loop in loops for find in (_leak, _growing_tensor)))
    near = [leak for leak in leaks if leak.out_of_memory_at <= _FARTHEST_TOLD * leak.steps]
    # A later epoch shows the same leak again, and would count its rounds from there.
    first = {(leak.line, leak.bytes_per_step, leak.runs_out): leak for leak in reversed(near)}
    worst = min(first.values(), key=lambda leak: (not leak.runs_out, leak.out_of_memory_at), default=None)
    return WholeRun(tuple(_stages(run, highs)), worst)


def _stages(run: Run, highs: list[int]) -> Iterator[Stage]:
    survey, operations = run.survey, run.trace.operations
    edges = {0, len(operations), *survey.step_ends}
    edges |= {at for loop in survey.loops for at in (*loop.starts, loop.end or 0)}
    peaks: dict[tuple[str, Line], int] = {}
    first_trainable: dict[Line, int] = {}
    for start, stop in pairwise(sorted(edges)):
        first, last = (bisect.bisect_left(survey.calls, at, key=lambda call: call.at) for at in (start, stop))
        if not (calls := survey.calls[first:last]):
            continue
        tracked = [call for call in calls if call.has_gradients and call.trainable]
        call = (tracked or calls)[0]
        if any(each.phase is Phase.BACKWARD for each in operations[start:stop]):
            has_more = call.trainable > first_trainable.setdefault(call.line, call.trainable)
            name = "training, with more weights" if has_more else "training"
        else:
            name = "evaluation, with gradients" if tracked else "evaluation"
        peaks[name, call.line] = max(peaks.get((name, call.line), 0), *highs[start:stop])
    return (Stage(name, str(line), peak) for (name, line), peak in peaks.items())


def _kept(trace: Trace, start: int, stop: int, until: int) -> list[int]:
    first, last = (bisect.bisect_left(trace.storages, at, key=lambda each: each.born) for at in (start, stop))
    passing = Kind.ACTIVATIONS, Kind.TEMPORARIES
    return [at for at in range(first, last) if trace.storages[at].dies > until and trace.storages[at].kind in passing]


def _leak(run: Run, loop: Loop, highs: list[int], budget: Budget) -> Leak | None:
    """What a round makes, and later rounds do not replace."""
    trace, starts, last = run.trace, loop.starts, loop.starts[-1]
    kept = [_kept(trace, start, stop, last) for start, stop in pairwise(starts[1:4])]
    if (nbytes := min(sum(trace.storages[at].nbytes for at in each) for each in kept)) < LEAST_LEAK:
        return None
    rounds = _rounds(loop, lambda until: bool(_kept(trace, starts[1], starts[2], until)))
    out_at = _round_out_of_memory(loop, highs, budget, nbytes)
    read_later = {at for each in trace.operations[last:] if each.phase is Phase.BACKWARD for at in each.reads}
    fix = IF_KEPT if read_later.isdisjoint(kept[1]) else _IF_DIFFERENTIATED
    holder = holder_of(trace, kept[1], starts[2], starts[3])
    return Leak(nbytes, str(holder), out_at, rounds, out_at <= rounds, fix)


def _growing_tensor(run: Run, loop: Loop, highs: list[int], budget: Budget) -> Leak | None:
    """What every round replaces by a larger copy, as `seen = torch.cat([seen, new])` does."""
    trace = run.trace
    # A loader that fetches one batch ahead leaves its first round empty.
    copies = [list(_larger_copies(trace, *loop.starts[at : at + 3])) for at in (1, 2)]
    if (nbytes := min(sum(copy.added for copy in each) for each in copies)) < LEAST_LEAK:
        return None
    most, line, _ = max(copies[-1], key=lambda copy: copy.added)
    out_at = _round_out_of_memory(loop, highs, budget, nbytes + most)  # a tensor is there twice while it is copied
    rounds = _rounds(loop, lambda until: _is_handed_on(trace, loop, until))
    trains = any(each.phase is Phase.BACKWARD for each in trace.operations[loop.starts[1] : loop.starts[4]])
    fix = IF_KEPT if trains else _IF_PREDICTIONS.get(run.framework or "", IF_KEPT)
    return Leak(nbytes, str(line), out_at, rounds, out_at <= rounds, fix)


def _rounds(loop: Loop, lasts_until: Callable[[int], bool]) -> int:
    """Those of the real run. An outer loop multiplies them if what has built up lasts through its next round."""
    rounds, outer = loop.length or ROUNDS_IF_UNKNOWN, loop.outer
    while outer is not None and len(later := [at for at in outer.starts if at > loop.starts[-1]]) > 1:
        if not lasts_until(later[1]):
            break
        rounds, outer = rounds * (outer.length or 1), outer.outer
    return rounds


def _is_handed_on(trace: Trace, loop: Loop, until: int) -> bool:
    """Whether a tensor that the loop extends, or a copy of that which is no smaller, is still there."""
    storages, start = trace.storages, loop.starts[2]
    copies = {copy.storage for copy in _larger_copies(trace, *loop.starts[1:4])}
    for operation in trace.operations[start:until]:
        if sizes := [storages[at].nbytes for at in operation.reads if at in copies]:
            copies.update(at for at in operation.makes if at is not None and storages[at].nbytes >= max(sizes))
    return any(storages[at].dies > until for at in copies)


def _larger_copies(trace: Trace, before: int, start: int, stop: int) -> Iterator[_Copy]:
    """Of each tensor that a round takes over from the round before."""
    storages = trace.storages
    taken_over = {at for at in _kept(trace, before, start, start) if storages[at].dies <= stop}
    handed_on = set(_kept(trace, start, stop, stop))
    for operation in trace.operations[start:stop]:
        old, new = taken_over.intersection(operation.reads), handed_on.intersection(operation.makes)
        if old and len(new) == 1:
            added = storages[made := new.pop()].nbytes - max(storages[at].nbytes for at in old)
            if added > 0:
                yield _Copy(added, operation.site.line, made)


def _round_out_of_memory(loop: Loop, highs: list[int], budget: Budget, added_per_round: int) -> int:
    room = budget.nbytes - max(highs[loop.starts[3] : loop.starts[4] + 1])
    return 4 + max(math.ceil(room / added_per_round), 0)


def holder_of(trace: Trace, kept: list[int], start: int, stop: int) -> Line:
    """The last line of a round that makes something from what is kept, and whose result outlives the round."""
    descendants: set[int | None] = set(kept)
    line = trace.storages[kept[-1]].site.line
    for operation in trace.operations[start:stop]:
        results = [index for index in (*operation.makes, *operation.writes) if index is not None]
        if operation.phase is Phase.FORWARD and not descendants.isdisjoint(operation.reads):
            descendants.update(results)
            if any(trace.storages[index].dies > stop for index in results):
                line = operation.site.line
    return line
