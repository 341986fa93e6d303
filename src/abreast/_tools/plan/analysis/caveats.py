"""A trace has no data, so it can be wrong in known ways. A plan lists those that apply."""

from collections.abc import Iterable, Iterator

from abreast._base.frames import Line
from abreast._tools.plan.analysis.replay import EXPANDABLE, ROOMY, Budget, fits
from abreast._tools.plan.analysis.study import Pending, Study
from abreast._tools.plan.tracing.trace import Trace
from abreast._tools.plan.tracing.traced_run import Run
from abreast._tools.plan.tracing.training_phases import STEPS

_CLOSE = 0.05  # the error to expect
_MOST_LINES = 3
_SMALL_BYTES = 512


def is_close(trace: Trace, budget: Budget, does_fit: bool) -> bool:
    change = int(_CLOSE * budget.nbytes) * (-1 if does_fit else 1)
    other_card = budget.card._replace(total_bytes=budget.card.total_bytes + change)
    return fits(trace, budget._replace(card=other_card)) != does_fit


def doubts(study: Study, with_other_guesses: Pending | None) -> Iterator[str]:
    run, budget = study.run, study.budget
    if not run.trains:
        yield "No backward pass was seen, so this is the memory of inference. Training would need more."
        is_crowded = ROOMY * budget.nbytes < study.peak.allocated <= budget.nbytes
        has_cache = any(each.cache_per_round for each in run.holdings)
        if is_crowded and has_cache and not (budget.is_expandable or budget.card.is_cpu):
            yield f"A cache that grows may leave the free memory in pieces too small to use. Set {EXPANDABLE}."
    elif run.steps < STEPS:
        seen = "Only one" if run.steps else "No"
        yield f"{seen} optimizer step was seen. A later one would hold the optimizer's state beside the activations."
    if unknown := [line for line, is_known in run.selections.items() if not is_known]:
        yield f"A shape depended on data at {listed(unknown)}. A trace has none, so the largest was assumed."
    if known := [line for line, is_known in run.selections.items() if is_known]:
        yield f"A shape depended on data at {listed(known)}. Other batches than the first may need more."
    if with_other_guesses is not None:
        other = with_other_guesses()
        if not isinstance(other, Run) or _differs(other.trace, study):
            lines = listed([line for line, is_count in run.guessed_at.items() if is_count] or run.guessed_at)
            effect = "A shape or a branch depended" if isinstance(other, Run) else "A shape may have depended"
            yield f"{effect} on data that was read at {lines}. A trace has to guess it, so the real peak may be higher."
    if len(run.input_shapes) > 1 and run.trains:
        shapes = " and ".join(str(list(shape)) for shape in sorted(run.input_shapes)[:2])
        yield f"The input's shape depended on data: it was {shapes}. A larger batch later on would need more."
    if run.has_compiled:
        yield "torch.compile was left out. Compiled code usually holds fewer activations."
    if not budget.card.is_cpu and any(each.call.name == "_cudnn_rnn" for each in run.trace.operations):
        yield "cuDNN does not document what its recurrent layers hold, so that part is an estimate."
    if study.was_cut_short:
        yield f"One trace takes {run.seconds:.0f} seconds, so some were left out. Less data would make it faster."


def _differs(other: Trace, study: Study) -> bool:
    theirs, ours = _sizes(other), _sizes(study.run.trace)
    return theirs != ours if study.variant.last_call is None else not theirs <= ours  # that one stops early


def _sizes(trace: Trace) -> set[object]:
    return {(each.site, each.nbytes) for each in trace.storages if each.nbytes > _SMALL_BYTES}


def listed(lines: Iterable[Line]) -> str:
    names = list(map(str, lines))
    return ", ".join(names[:_MOST_LINES]) + " and elsewhere" * (len(names) > _MOST_LINES)
