"""From traces of a script at two batches or sizes, to how each of its tensors grows."""

import dataclasses
import math
from collections import Counter
from collections.abc import Hashable
from typing import Any

from abreast._ops.costs.card_models import Card
from abreast._ops.costs.layouts import KernelCall, Layout, Scratch
from abreast._ops.costs.scratch import scratch_of
from abreast._tools.plan.tracing.trace import Kind, Phase, Trace

_NEARLY = 0.15  # strides round lengths up, and data sets vary theirs


def _keys(trace: Trace) -> tuple[list[Hashable], list[Hashable]]:
    """Names for its operations and storages that another trace of the same script gives them too."""
    seen: Counter[Hashable] = Counter()

    def numbered(key: Hashable) -> Hashable:
        seen[key] += 1
        return key, seen[key]

    operations = [numbered((each.step, each.phase, each.site, each.call.operator)) for each in trace.operations]
    return operations, [numbered((operations[each.born],)) for each in trace.storages]


class Scaling:
    def __init__(self, traces: dict[int, Trace]) -> None:
        """The traces are keyed by the number that was changed."""
        (self._low, smaller), (self._high, self.larger) = sorted(traces.items())
        (their_operations, their_storages), (operations, storages) = _keys(smaller), _keys(self.larger)
        sizes = dict(zip(their_storages, (each.nbytes for each in smaller.storages), strict=True))
        # One with no counterpart, such as a copy that a single row does not need, is taken to be in proportion.
        self.smaller_bytes = [
            sizes.get(key) or each.nbytes * self._low // self._high
            for key, each in zip(storages, self.larger.storages, strict=True)
        ]
        calls = dict(zip(their_operations, (each.call for each in smaller.operations), strict=True))
        self._calls = {each.call: calls.get(key) for key, each in zip(operations, self.larger.operations, strict=True)}

    def power(self, index: int) -> float:
        """Of the number, as which a storage of the larger trace grows."""
        low, high = self.smaller_bytes[index], self.larger.storages[index].nbytes
        return math.log(high / low, self._high / self._low) if low and high else 0.0

    def bytes_at(self, index: int, number: int) -> int:
        return self._length(self.smaller_bytes[index], self.larger.storages[index].nbytes, number)

    def _length(self, low: int, high: int, number: int) -> int:
        if high <= low:
            return high
        power = round(exponent := math.log(high / low, self._high / self._low) if low > 0 else 0)
        if power > 1 and abs(exponent - power) < _NEARLY:
            return int(high * number**power // self._high**power)
        return max(low + (high - low) * (number - self._low) // (self._high - self._low), 0)

    def _value(self, low: Any, high: Any, number: int) -> Any:
        if type(low) is type(high) is int:
            return self._length(low, high, number)
        if isinstance(high, tuple) and type(low) is type(high) and len(low) == len(high):
            values = [self._value(*pair, number) for pair in zip(low, high, strict=True)]
            return Layout(*values) if isinstance(high, Layout) else tuple(values)
        return high

    def at(self, number: int, card: Card) -> Trace:
        calls = {}
        for high, low in self._calls.items():
            arguments = {name: self._value(low and low[name], each, number) for name, each in high.arguments.items()}
            results = self._value(low and low.results, high.results, number)
            call = calls[high] = KernelCall(high.operator, arguments, results, high.is_random)
            call.flops = self._value(low and low.flops, high.flops, number)
            call.scratch = scratch_of(call, card) if any(high.scratch) or call.name in ("sum", "mean") else Scratch()
        storages = [
            dataclasses.replace(each, nbytes=self.bytes_at(index, number))
            for index, each in enumerate(self.larger.storages)
        ]
        operations = [each._replace(call=calls[each.call]) for each in self.larger.operations]
        return dataclasses.replace(self.larger, operations=operations, storages=storages)


def in_proportion(trace: Trace, share: float) -> Trace:
    """For a script that could be traced at only one batch: all that a step makes is taken to grow with it."""

    def grows(kind: Kind, born: int) -> bool:
        is_lasting = kind not in (Kind.ACTIVATIONS, Kind.TEMPORARIES)
        return not is_lasting and trace.operations[born].phase is not Phase.OPTIMIZER

    storages = [
        dataclasses.replace(each, nbytes=int(each.nbytes * share))
        if each.kind is Kind.CACHE or (grows(each.kind, each.born) and each.dies < len(trace.operations))
        else each
        for each in trace.storages
    ]
    calls = {
        call: dataclasses.replace(
            call, scratch=Scratch(*(tuple(int(n * share) for n in each) for each in call.scratch))
        )
        for call in {each.call for each in trace.operations}
    }
    operations = [each._replace(call=calls[each.call]) for each in trace.operations]
    return dataclasses.replace(trace, operations=operations, storages=storages)
