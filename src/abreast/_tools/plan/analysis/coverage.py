"""A trace sees only some of a run's steps and examples. A verdict says which, and what was left unseen."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from abreast._tools.plan.analysis.caveats import listed
from abreast._tools.plan.tracing.guessed_loops import ROUNDS
from abreast._tools.plan.tracing.traced_run import Run


class Coverage(NamedTuple):
    covers: str
    unseen: str  # what could need more, unless it is empty
    size_may_grow: bool = False  # whether that includes an input of a greater length or resolution


def coverage(first: Run, whole: Run | None) -> Coverage:
    """`whole` is the run that went beyond the first steps, which for inference is the first itself."""
    if whole is None:
        unseen = ["The rest of the run could not be traced.", *_unseen_rounds(first)]
        return Coverage("It covers only the first steps.", " ".join(unseen), _has_sizes(first))
    survey, scans = whole.survey, list(whole.survey.scans.values())
    start = (
        f"{whole.steps} steps and what lies between them" if whole.steps else f"{len(whole.call_starts):,} model calls"
    )
    covers = f"It covers {'the whole script' if survey.has_ended else f'the first {start}'}"
    covers += ", with its loops shortened" * survey.is_shortened
    shapes = [call.shape for call in survey.calls] or whole.input_shapes
    shape, unseen = list(max(shapes, key=math.prod, default=())), []
    differ, sampled = any(each.largest for each in scans), [each for each in scans if each.seen < each.examples]
    is_open = whole.trains and _has_sizes(whole) and not differ and not survey.has_largest_of_list
    if sampled:
        seen, examples = sum(each.seen for each in sampled), sum(each.examples for each in sampled)
        covers += f", and inputs up to {shape}"
        alike = "" if any(each.largest for each in sampled) else ", and those are all of one size"
        unseen.append(f"Only {seen:,} of {examples:,} examples were looked at{alike}. Another may be larger.")
    elif is_open or 0 in survey.scans or survey.has_missed_data:
        covers += f", and inputs up to {shape}"
        unseen.append("Later ones may be larger.")
    elif differ or survey.has_largest_of_list:
        covers += f", and the largest example, in a batch of {shape}"
    size_may_grow = (
        0 in survey.scans or (bool(unseen) and _has_sizes(whole)) or any(each.main_field_varies for each in sampled)
    )
    return Coverage(f"{covers}.", " ".join([*unseen, *_unseen_rounds(whole)]), size_may_grow)


def _has_sizes(run: Run) -> bool:
    """Whether its inputs differ by more than a short last batch."""
    if run.inputs is None or run.inputs.loader_batch is None:
        return len(run.input_shapes) > 1
    axis, batch = run.inputs.batch_axis, run.inputs.batch
    others = {(*shape[:axis], *shape[axis + 1 :]) for shape in run.input_shapes}
    return len(others) > 1 or any(shape[axis : axis + 1] > (batch,) for shape in run.input_shapes)


def _unseen_rounds(run: Run) -> Iterator[str]:
    if run.gave_up_at is not None:
        before = ", before any backward pass" * (not run.trains and run.has_optimizer)
        yield f"The trace gave up at {run.gave_up_at}{before}, and what comes later was not seen."
    if lines := run.culprits.lines:
        yield f"Data at {listed(lines)} decides how long a loop is. It was ended after about {ROUNDS} rounds."
    if lines := [each.line for each in run.forward_loops if each.has_unseen_inputs]:
        yield f"Only the first inputs at {listed(dict.fromkeys(lines))} were seen. Later ones may be larger."
