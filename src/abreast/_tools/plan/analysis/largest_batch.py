"""A script at other batches, and the largest that fits."""

import functools
from typing import Any

from abreast._tools.plan.analysis.replay import fits, peak_of
from abreast._tools.plan.analysis.scaling import Scaling, in_proportion
from abreast._tools.plan.analysis.study import Study
from abreast._tools.plan.report.figures import MOST_ROWS, Basis
from abreast._tools.plan.tracing.batch_override import Knob, batch_knobs
from abreast._tools.plan.tracing.inputs import Inputs
from abreast._tools.plan.tracing.trace import Trace
from abreast._tools.plan.tracing.traced_run import Run

_MOST_ROWS_LOADED = 2048  # a trace loads two batches for real
_MOST_CHECKS = 3
_AGREEMENT = 0.002  # between a scaled peak and a traced one


class Batches:
    """A rank's memory follows its own rows, which are its share of the batch."""

    def __init__(self, study: Study, inputs: Inputs) -> None:
        self._study, self._inputs, self._ranks = study, inputs, study.variant.ranks
        self.own = inputs.batch
        self._traces = {self.own: study.trace}
        self.knob: Knob | None = None
        self.scaling: Scaling | None = None
        rows = self._rows(self.own)
        probe = self._ranks * (rows // 2 if rows >= 4 else 2 * rows)
        self.is_cut_through = self.own < self._ranks  # and so says nothing of a batch that gives each rank a row
        is_settled = self.is_cut_through or (rows == 1 and not study.peak.fits)  # no smaller batch is left to try
        knobs = () if is_settled else batch_knobs(study.variant.program, inputs)
        if found := study.search(((knob, probe) for knob in knobs), lambda _, *trial: self._has_batch(*trial))():
            self.knob, self._traces[probe] = found[0], found[2].trace
            self.scaling = Scaling({self._rows(batch): trace for batch, trace in self._traces.items()})

    def _rows(self, batch: int) -> int:
        return -(-batch // self._ranks)

    def _has_batch(self, batch: int, inputs: Inputs) -> bool:
        own = self._inputs
        is_alike = len(inputs.shape) == len(own.shape) and inputs.weights == own.weights
        return is_alike and inputs.shape[own.batch_axis] == batch

    def estimated(self, batch: int) -> Trace:
        if batch in self._traces:
            return self._traces[batch]
        if self.scaling is None:
            return in_proportion(self._study.trace, self._rows(batch) / self._rows(self.own))
        return self.scaling.at(self._rows(batch), self._study.budget.card)

    def run_at(self, batch: int, **changes: Any) -> Run | str:
        if self.knob is None:
            return "where the script sets its batch was not found."
        variant = self.knob.turn(self._study.variant, batch)
        return self._study.start(variant, accepts=functools.partial(self._has_batch, batch), **changes)()

    def at(self, batch: int, *, may_run: bool = True) -> tuple[Trace, Basis]:
        is_affordable = self._inputs.loader_batch is None or batch <= max(_MOST_ROWS_LOADED, self.own)
        if batch not in self._traces and may_run and is_affordable and isinstance(run := self.run_at(batch), Run):
            self._traces[batch] = run.trace
        basis = Basis.TRACED if batch in self._traces else Basis.SCALED if self.scaling else Basis.ASSUMED
        return self.estimated(batch), basis

    @functools.cached_property
    def largest(self) -> tuple[int, Basis]:
        """It is searched for among scaled traces, and then traced."""
        budget, own = self._study.budget, self._rows(self.own)
        enough, too_many = (own, MOST_ROWS) if self._study.peak.fits else (0, own)
        for _ in range(_MOST_CHECKS):
            if too_many - enough == 1:
                break
            rows = max(self._search(enough, too_many), 1)
            expected = peak_of(self.estimated(rows * self._ranks), budget).allocated
            trace, basis = self.at(rows * self._ranks)
            peak = peak_of(trace, budget)
            enough, too_many = (rows, too_many) if peak.fits else (enough, rows)
            if basis is not Basis.TRACED or (peak.fits and abs(peak.allocated - expected) <= _AGREEMENT * expected):
                return enough * self._ranks, basis
            self.scaling = Scaling({own: self._study.trace, rows: trace})
        if too_many - enough == 1:
            return enough * self._ranks, Basis.TRACED
        return self._search(enough, too_many) * self._ranks, Basis.SCALED

    def _search(self, enough: int, too_many: int) -> int:
        while too_many - enough > 1:
            middle = min((enough + too_many) // 2, 4 * max(enough, 1))
            if fits(self.estimated(middle * self._ranks), self._study.budget):
                enough = middle
            else:
                too_many = middle
        return enough
