"""How the peak grows with the resolution or the sequence's length, and which tensors outgrow the input."""

import functools
import math

from abreast._memory.attention import attentions, score_storages
from abreast._memory.inputs import Inputs
from abreast._memory.knobs import Knob, size_knobs
from abreast._memory.replay import peak_of
from abreast._memory.run import Run
from abreast._memory.scaling import Scaling
from abreast._memory.study import Study
from abreast._report.plan import Growth, Size, Term

_LEAST_SHARE = 0.002  # of the largest peak, for a term to be named
_MOST_TERMS = 4


def growth_of(study: Study, inputs: Inputs) -> Growth | None:
    if (own := inputs.size) is None:
        return None
    sizes = [own // 2, own * 2, own * 4] if study.peak.fits else [own // 2, own * 2, own // 4]
    sizes = [each for each in sizes if each > own or (each >= 8 and own % each == 0)] or [own * 2]
    knobs = size_knobs(study.variant.program, inputs)
    if not (found := study.find_knob(knobs, sizes[0], functools.partial(_has_size, inputs, sizes[0]))):
        return None
    knob, runs = found[0], {own: study.run, sizes[0]: found[1]}
    pending = {
        size: study.start(knob.turn(study.variant, size), accepts=functools.partial(_has_size, inputs, size, knob))
        for size in sizes[1:]
    }
    runs |= {size: run for size, wait in pending.items() if isinstance(run := wait(), Run)}
    peaks = {size: peak_of(runs[size].trace, study.budget) for size in sorted(runs)}
    rows = tuple(Size(size, peak.allocated, peak.reserved, peak.fits) for size, peak in peaks.items())
    assert found[1].inputs is not None
    power = round(math.log(math.prod(found[1].inputs.shape) / math.prod(inputs.shape), sizes[0] / own))
    scaling = Scaling({size: runs[size].trace for size in sorted(runs)[-2:]})
    terms = _faster_terms(scaling, power, sorted(runs), _LEAST_SHARE * rows[-1].peak_allocated_bytes)
    return Growth("resolution" if inputs.is_image else "sequence length", own, power, rows, terms)


def _has_size(own: Inputs, size: int, knob: Knob, inputs: Inputs) -> bool:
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
