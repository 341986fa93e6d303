"""How the peak grows with the resolution or the sequence's length, and which tensors outgrow the input."""

import functools
import math
from collections.abc import Callable

from abreast._base.errors import UsageError
from abreast._tools.plan.analysis.attention_scores import attentions, score_storages
from abreast._tools.plan.analysis.replay import fits, peak_of
from abreast._tools.plan.analysis.scaling import Scaling
from abreast._tools.plan.analysis.study import Study
from abreast._tools.plan.report.figures import Basis
from abreast._tools.plan.report.results import Growth, Size, Term
from abreast._tools.plan.tracing.batch_override import Knob, size_knobs
from abreast._tools.plan.tracing.inputs import Inputs
from abreast._tools.plan.tracing.traced_run import Run, Variant

_LEAST_SHARE = 0.002  # of the largest peak, for a term to be named
_MOST_TERMS = 4
_LEAST_SIZE = 8
_MOST_GROWTH = 1024


def growth_of(study: Study, inputs: Inputs) -> Callable[[], Growth | None]:
    """It starts a trace, and returns what waits for the table."""
    if (own := inputs.size) is None:
        return lambda: None
    # A model may refuse a longer sequence than its table of positions, or a smaller image than its strides.
    probes = [own * 2, own // 2][: 1 + (own % 2 == 0)]
    trials = ((knob, size) for knob in size_knobs(study.variant.program, inputs) for size in probes)
    search = study.search(trials, functools.partial(_has_size, inputs))
    return lambda: (found := search()) and _table(study, inputs, own, *found)


def limit_of(growth: Growth) -> str:
    """What can be said of inputs that are larger than any that was seen."""
    if not growth.largest_size:
        return ""
    if 1.1 * growth.largest_size < _MOST_GROWTH * growth.size:
        return f"It fits up to a {growth.dimension} of about {growth.largest_size}: plan for another with --size."
    return f"It fits at a {growth.dimension} of {max(each.size for each in growth.sizes if each.fits)} too."


def at_size(study: Study, size: int) -> Variant:
    if (inputs := study.run.inputs) is not None and inputs.size == size:
        return study.variant
    if inputs is not None and inputs.size is not None:
        trials = ((knob, size) for knob in size_knobs(study.variant.program, inputs))
        if found := study.search(trials, functools.partial(_has_size, inputs))():
            return found[0].turn(study.variant, size)
    raise UsageError(f"the script could not be run with --size {size}: set the length or resolution in the script.")


def _table(study: Study, inputs: Inputs, own: int, knob: Knob, probe: int, probed: Run) -> Growth:
    wanted = [own // 2, own * 4 if study.peak.fits else own // 4] if probe > own else [own // 4]
    others = [each for each in wanted if each > own or (each >= _LEAST_SIZE and own % each == 0)]
    traces = {own: study.trace, probe: probed.trace}
    scaling = Scaling(traces)
    if study.is_large:
        traces |= {size: scaling.at(size, study.budget.card) for size in others}
    else:
        accepts = {size: functools.partial(_has_size, inputs, knob, size) for size in others}
        pending = {size: study.start(knob.turn(study.variant, size), accepts=accepts[size]) for size in others}
        traces |= {size: run.trace for size, wait in pending.items() if isinstance(run := wait(), Run)}
    rows = []
    for size in sorted(traces):
        peak = peak_of(traces[size], study.budget)
        basis = Basis.SCALED if study.is_large and size in others else Basis.TRACED
        rows.append(Size(size, peak.allocated, peak.reserved, peak.fits, basis))
    assert probed.inputs is not None
    power = round(math.log(math.prod(probed.inputs.shape) / math.prod(inputs.shape), probe / own))
    least_bytes = _LEAST_SHARE * next(each for each in rows if each.size == max(own, probe)).peak_allocated_bytes
    terms = _faster_terms(scaling, power, sorted(traces), least_bytes)
    enough = max((each.size for each in rows if each.fits), default=0)
    too_large = min((each.size for each in rows if not each.fits), default=_MOST_GROWTH * own)
    while enough and too_large > 1.05 * enough + 1:
        middle = math.isqrt(enough * too_large) + 1
        is_fine = middle < too_large and fits(scaling.at(middle, study.budget.card), study.budget)
        enough, too_large = (middle, too_large) if is_fine else (enough, min(middle, too_large - 1))
    dimension = "sequence length" if not inputs.is_image else "resolution" if power > 1 else "width"
    return Growth(dimension, own, power, tuple(rows), terms, enough)


def _has_size(own: Inputs, knob: Knob, size: int, inputs: Inputs) -> bool:
    if len(inputs.shape) != len(own.shape) or own.size_axis is None:
        return False
    has_size = inputs.shape[own.size_axis] == size and inputs.shape[own.batch_axis] == own.batch
    # A table of positions may grow with the size. Much more means that a layer's width was changed too.
    return has_size and (not knob.is_broad or abs(inputs.weights - own.weights) <= own.weights / 10)


def _faster_terms(scaling: Scaling, power: int, sizes: list[int], least_bytes: float) -> tuple[Term, ...]:
    trace = scaling.larger
    scores = score_storages(trace, attentions(trace))
    terms: dict[object, Term] = {}
    for index in sorted(range(len(trace.storages)), key=lambda index: -trace.storages[index].nbytes):
        storage = trace.storages[index]
        if storage.nbytes >= least_bytes and scaling.power(index) > power + 0.5:
            name = "attention scores" if index in scores else f"results of {trace.operations[storage.born].call.name}"
            each = tuple(scaling.bytes_at(index, size) for size in sizes)
            term = Term(name, str(storage.site.line), storage.site.module, round(scaling.power(index)), each)
            terms.setdefault(each if index in scores else storage.site.line, term)
    return tuple(terms.values())[:_MOST_TERMS]
