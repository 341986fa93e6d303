"""Tiny cases would fit any budget. Here they get remedies all the same, chosen at random among those that are valid."""

import contextlib
import random
import sys
from collections import Counter

from support import ROOT

from abreast._base.patching import patched
from abreast._fit import graph, memory_accounting
from abreast._fit.budget import Fit
from abreast._fit.fitter import Fitter
from abreast._fit.passes import Pass
from abreast._fit.search import Search
from abreast._fit.tasks import Move

sys.path += [
    str(ROOT / folder)
    for folder in ("benchmarks", "tests/split/models", "tests/split/programs", "tests/split/training")
]


class _AnyValid(Search):
    def __init__(self, program, chance, offloads):
        super().__init__(program, offloads=offloads)
        self._chance = chance

    def _chunks(self, of, room, takes_any):
        rows = self._chance.randint(1, -(-of.length // 2))
        peak = self._search(of, rows).plain.peak
        tighter = super()._chunks(of, int(peak * 0.8), True) if rows == 1 else []
        return tighter or super()._chunks(of, peak, True) or super()._chunks(of, room, True)

    def schedule(self, is_first):
        # The one that hides everything comes first.
        programs = [program for _, program in sorted(self._candidates(self.plain.peak), key=lambda each: each[0] != 0)]
        program = programs[0] if is_first or self._chance.random() < 0.5 else self._chance.choice(programs)
        room = int(self.plain.peak * self._chance.uniform(0.3, 0.8)) + 1
        while (found := next(self._schedules(program, room, room // 2, self._offloads), None)) is None:
            room *= 2
        assert self._add_chunks(found, 2**40, True)
        return found


@contextlib.contextmanager
def squeezed(seed=0, *, offloads=False):
    """Counts what was done: chunks, recomputed calls and offloaded values."""
    chance, counts = random.Random(seed), Counter()

    def schedule(self, numbered, fixed, spare):
        found = _AnyValid(numbered.program, chance, offloads).schedule(not counts["chunks"])
        for at, step in enumerate(found.steps):
            if isinstance(step.task.action, Pass):
                counts["chunks"] += sum(each.repeats for each in found.passes[at])
                counts["tiles"] += sum(each.repeats for each in found.passes[at]) * bool(step.task.action.halo)
            counts["recomputed"] += not step.task.is_fresh or any(each.task is step.task for each in found.steps[:at])
            counts["offloaded"] += isinstance(step.task.action, Move)
        return found, found.peak

    def look(self, computed, own):
        self.budget = 2**40

    fitter = Fitter(Fit(), tell=lambda text: None)
    with (
        patched(graph.Graph, _schedule=schedule),
        patched(memory_accounting.MemoryAccount, aim=0, _look=look),
        fitter.active(),
    ):
        yield counts
