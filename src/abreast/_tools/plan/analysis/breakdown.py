"""What holds the memory: at the peak, and through the step in which it falls."""

from collections import Counter, defaultdict

from abreast._tools.plan.analysis.replay import Peak
from abreast._tools.plan.report.figures import Share
from abreast._tools.plan.report.results import Moment, Tensors
from abreast._tools.plan.tracing.blocks import ancestry
from abreast._tools.plan.tracing.trace import Kind, Operation, Site, Storage, Trace

OUTSIDE = "(outside modules)"
_MOST_TENSORS = 12
_MOST_MOMENTS = 480


def _scratch(operation: Operation) -> int:
    return sum(operation.call.scratch.held) + max(operation.call.scratch.passing, default=0)


class Breakdown:
    def __init__(self, trace: Trace, peak: Peak) -> None:
        self._trace, self._peak = trace, peak
        self._operation = trace.operations[peak.at]
        self._alive = [each for each in trace.storages if each.nbytes and each.born <= peak.at < each.dies]

    def _parts(self) -> list[tuple[Site, Kind, int]]:
        """They add up to the peak. The kernel that runs there is given its scratch, and the allocator's rounding."""
        parts = [(each.site, each.kind, each.nbytes) for each in self._alive]
        rest = self._peak.allocated - sum(nbytes for *_, nbytes in parts)
        return [*parts, (self._operation.site, Kind.TEMPORARIES, rest)]

    def by_kind(self) -> dict[str, int]:
        parts = self._parts()
        return {kind.value: sum(nbytes for _, each, nbytes in parts if each is kind) for kind in Kind}

    def by_module(self) -> tuple[Share, ...]:
        """Each includes the modules within it."""
        held: Counter[str] = Counter()
        for site, _, nbytes in self._parts():
            held.update(dict.fromkeys(ancestry(site.module or OUTSIDE), nbytes))
        return tuple(Share(name, nbytes) for name, nbytes in held.most_common() if nbytes)

    def by_line(self) -> tuple[Share, ...]:
        held: Counter[str] = Counter()
        for site, _, nbytes in self._parts():
            held[str(site.line)] += nbytes
        return tuple(Share(line, nbytes) for line, nbytes in held.most_common() if nbytes)

    def largest_tensors(self) -> tuple[Tensors, ...]:
        alike: dict[object, list[Storage]] = defaultdict(list)
        for each in self._alive:
            alike[each.nbytes, each.layout.dtype, each.layout.shape, each.kind, each.site.line].append(each)
        groups = sorted(alike.values(), key=lambda group: (-group[0].nbytes, -len(group)))[:_MOST_TENSORS]
        return tuple(
            Tensors(
                first.nbytes,
                1 + len(others),
                str(first.layout.dtype).removeprefix("torch."),
                first.layout.shape,
                first.kind.value,
                str(first.site.line),
                _common_module([first, *others]),
            )
            for first, *others in groups
        )

    def moment_of_peak(self) -> Moment:
        return _moment(self._operation, self.by_kind())

    def timeline(self) -> tuple[Moment, ...]:
        """Where a step has more operators than can be drawn, each stretch is stood for by its highest."""
        changes: dict[int, list[tuple[Kind, int]]] = defaultdict(list)
        for each in self._trace.storages:
            changes[each.born].append((each.kind, each.nbytes))
            changes[each.dies].append((each.kind, -each.nbytes))
        live, moments = dict.fromkeys((kind.value for kind in Kind), 0), []
        for at, operation in enumerate(self._trace.operations):
            for kind, nbytes in changes.get(at, ()):
                live[kind] += nbytes
            if at == self._peak.at:
                moments.append((self._peak.allocated + 1, operation, self.by_kind()))
            elif operation.step == self._operation.step:
                held = {**live, Kind.TEMPORARIES.value: live[Kind.TEMPORARIES] + _scratch(operation)}
                moments.append((sum(held.values()), operation, held))
        stride = -(-len(moments) // _MOST_MOMENTS)
        stretches = (moments[start : start + stride] for start in range(0, len(moments), stride))
        return tuple(_moment(*max(each, key=lambda moment: moment[0])[1:]) for each in stretches)


def _common_module(storages: list[Storage]) -> str:
    levels = zip(*(ancestry(each.site.module) for each in storages), strict=False)
    return next((names[0] for names in reversed(list(levels)) if len(set(names)) == 1), "")


def _moment(operation: Operation, held: dict[str, int]) -> Moment:
    return Moment(operation.call.name, operation.phase.value, str(operation.site.line), operation.site.module, held)
