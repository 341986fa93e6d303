"""The user should learn what `--fit` cost, so what it does to a step is counted as it goes."""

from abreast._fit.outcome import Choice
from abreast._fit.passes import Pass
from abreast._fit.tasks import Move, Schedule
from abreast._fit.values import Node
from abreast._fit.work import Work


class StepTally:
    def __init__(self) -> None:
        self.is_plain = True
        self.recorded_flops = 0.0
        self.peak = self.plain_peak = 0
        self.most_deferred = 0  # bytes at once. Plain Python keeps each tensor for as long as it has a name.
        self._flops = 0.0  # of recomputation
        self._tiles = 0
        self._chunks = self._attention_chunks = self._divided = self._recomputed = self._offloaded = 0

    def add(self, schedule: Schedule, fixed: int, plain_peak: int) -> None:
        self.is_plain &= schedule.is_plain
        plain_peak = max(plain_peak, self.most_deferred)
        self.peak, self.plain_peak = max(self.peak, fixed + schedule.peak), max(self.plain_peak, fixed + plain_peak)
        self._count(schedule, 1, 1)

    def add_peak(self, nbytes: int) -> None:
        """Of work that has run as it is."""
        self.peak, self.plain_peak = max(self.peak, nbytes), max(self.plain_peak, nbytes)

    def ran(self, node: Node, work: Work) -> None:
        if node.runs + work.fraction / 2 > 1:
            self._flops += work.flops
            self._recomputed += int(work.fraction * sum(node.sizes)) * (not work.writes_first)

    def _count(self, schedule: Schedule, times: int, chunks: int) -> None:
        """The schedule runs `times` times, within loops of `chunks` in all."""
        for at, step in enumerate(schedule.steps):
            action = step.task.action
            if isinstance(action, Move):
                self._offloaded += times * action.nbytes * action.to_host
            elif isinstance(action, Pass):
                count = sum(each.repeats for each in schedule.passes[at])
                if action.has_stencils:
                    self._tiles = max(self._tiles, count * (count > 1))
                elif action.is_attention:
                    self._attention_chunks = max(self._attention_chunks, chunks * count * (count > 1))
                elif action.seconds < schedule.seconds / 8 or chunks > 1:
                    self._divided += count > 1
                else:
                    self._chunks = max(self._chunks, count * (count > 1))
                for each in schedule.passes[at]:
                    self._count(each.schedule, times * each.repeats, chunks * count)

    def choice(self, budget: int) -> Choice:
        extra = self._flops / self.recorded_flops if self.recorded_flops else 0
        return Choice(
            budget_bytes=budget,
            plain_peak_bytes=self.plain_peak,
            peak_bytes=self.peak,
            chunks=self._chunks,
            tiles=self._tiles,
            attention_chunks=self._attention_chunks,
            divided_operators=self._divided,
            recomputed_bytes=self._recomputed,
            offloaded_bytes=self._offloaded,
            extra_flops_share=extra,
        )
