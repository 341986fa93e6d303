"""A batch can be run in chunks only if its rows never meet, but in the mean that is its loss.

The split rules say along which axes an operator keeps rows apart. This follows the batch's axis through a trace with
them. A trace has no views, so rows are known by their stride in a storage, from which any view's axis follows.
"""

import functools
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch

from abreast._base.words import words
from abreast._ops.costs.layouts import KernelCall, Layout, layouts_in
from abreast._ops.operators import Call, Operator, operator_of
from abreast._ops.rules.losses import MEAN, NONE
from abreast._ops.rules.notation import Axes, Held, Term
from abreast._ops.rules.pointwise import rule_of
from abreast._ops.rules.reductions import reduction
from abreast._tools.plan.analysis.exactness import EXACT, Exactness, place_of, worst
from abreast._tools.plan.tracing.trace import Kind, Operation, Phase
from abreast._tools.plan.tracing.traced_run import Run

_LINEAR = words("add sub rsub neg sum mean stack cat _to_copy clone copy mul div")
_ONLY_MOVE_ROWS = words("cat stack repeat index index_select index_put gather constant_pad_nd")
_USUALLY_IGNORED = -100
_NOT_FOLLOWED = Exactness("unknown", "The batch's rows could not be followed through the trace.")


class _Rows(NamedTuple):
    stride: int  # in elements, from one example to the next
    is_sure: bool = True  # or it only has as many rows as the batch


class _Total(NamedTuple):
    """A sum over the rows."""

    is_mean: bool
    made_by: Operation
    is_sure: bool


_Held = _Rows | _Total | Exactness  # the last for all that descends from a place where rows may meet


def of_chunking_loss(run: Run) -> Exactness:
    """Whether the mean of the chunks' losses is the batch's loss."""
    if run.inputs is None or run.entrance is None:
        return _NOT_FOLLOWED
    flow, start = _Flow(run), 0
    found: list[Exactness] = []
    for at, storage in run.losses:
        if at > run.entrance.at and (not found or run.trace.operations[at].step == 0):
            flow.follow(start, at)
            start = at
            found.append(_of_loss(flow.held.get(storage)))
    return worst(*found) if found else _NOT_FOLLOWED


def of_chunking_model(run: Run) -> Exactness:
    """Whether each row of a model's first results depends on no other."""
    if run.inputs is None or run.entrance is None:
        return _NOT_FOLLOWED
    flow, operations = _Flow(run), run.trace.operations
    stop = min((each.starts[1] for each in run.forward_loops), default=len(operations))
    flow.follow(0, stop)
    held = [flow.held.get(index) for each in operations[:stop] if each.site.module for index in each.makes]
    faults = [each for each in held if isinstance(each, Exactness)]
    return faults[0] if faults else EXACT if any(isinstance(each, _Rows) for each in held) else _NOT_FOLLOWED


def _of_loss(held: _Held | None) -> Exactness:
    if isinstance(held, _Total):
        reason = f"The loss is a sum, at {place_of(held.made_by)}: divide it only if it is divided by the batch's size."
        return EXACT if held.is_mean else Exactness("unknown", reason)
    return held if isinstance(held, Exactness) else _NOT_FOLLOWED


def _meeting(operation: Operation, *, is_sure: bool) -> Exactness:
    if is_sure:
        return Exactness("no", f"Rows meet at {place_of(operation)}, which would see fewer of them.")
    if operation.call.is_random:
        return Exactness("unknown", f"Other numbers would be drawn at {place_of(operation)}.")
    return Exactness("unknown", f"Rows may meet at {place_of(operation)}.")


class _Flow:
    def __init__(self, run: Run) -> None:
        assert run.inputs is not None and run.entrance is not None
        self._run, self._batch, self._axis = run, run.inputs.batch, run.inputs.batch_axis
        self._input = run.entrance
        self.held: dict[int | None, _Held] = {}

    def follow(self, start: int, stop: int) -> None:
        storages = self._run.trace.storages
        for at, operation in enumerate(self._run.trace.operations[start:stop], start):
            storage = self._input.storage
            reads_input = at >= self._input.at and storage is not None and storage in operation.reads
            if reads_input and not isinstance(self.held.get(storage), Exactness):
                self.held[storage] = _Rows(self._input.strides[self._axis])
            if operation.phase is Phase.OPTIMIZER:
                continue
            targets = operation.writes[:1] if operation.call.name.endswith("_") else operation.makes
            for index, held in zip(targets, self._results(at, operation), strict=False):
                is_spoiled = isinstance(self.held.get(index), Exactness)
                is_update = index in operation.writes and storages[index or 0].kind is Kind.WEIGHTS
                if held and index is not None and not is_spoiled and not is_update:
                    self.held[index] = held

    def _results(self, at: int, operation: Operation) -> list[_Held | None]:
        call, read = operation.call, [self.held.get(index) for index in operation.reads]
        count = max(len(call.results), 1)
        if not any(read):
            return [self._as_batch(operation, each) for each in call.results]
        if _operator(call).reads_no_values:
            return []
        if fault := next((each for each in read if isinstance(each, Exactness)), None):
            return [fault] * count
        if any(isinstance(each, _Total) for each in read):
            return [self._of_totals(operation, read)] * count
        return self._of_rows(at, operation, read) or [_meeting(operation, is_sure=False)] * count

    def _as_batch(self, operation: Operation, layout: Layout | None) -> _Rows | None:
        """Targets and noise come to the card beside the model's input."""
        is_new = operation.call.is_random or (operation.reads and set(operation.reads) == {None})
        kinds = {self._run.trace.storages[index].kind for index in operation.makes if index is not None}
        if not is_new or kinds & {Kind.WEIGHTS, Kind.OTHER}:
            return None
        if layout is None or layout.shape[self._axis : self._axis + 1] != (self._batch,):
            return None
        return _Rows(layout.stride[self._axis], is_sure=False)

    def _of_totals(self, operation: Operation, read: list[_Held | None]) -> _Held:
        call, totals = operation.call, [each for each in read if isinstance(each, _Total)]
        name, first = call.name.removesuffix("_"), totals[0]
        if name == "div" and isinstance(read[0], _Total) and len(totals) == 2:
            return _uneven(operation)
        is_product = name in ("mul", "div") and (len(totals) > 1 or (name == "div" and read[0] is None))
        if name not in _LINEAR or is_product or any(isinstance(each, _Rows) for each in read):
            return _meeting(first.made_by, is_sure=first.is_sure)
        if len({each.is_mean for each in totals}) > 1:
            return Exactness("unknown", f"A sum over the batch is added to a mean at {place_of(operation)}.")
        is_averaged = name == "div" and isinstance(call["other"], int | float) and call["other"] % self._batch == 0
        return first._replace(is_mean=first.is_mean or is_averaged)

    def _of_rows(self, at: int, operation: Operation, read: list[_Held | None]) -> list[_Held | None] | None:
        """None if it cannot be told."""
        call, found = operation.call, set[tuple[Hashable, int]]()
        if (axes := _axes_of(call)) is None:
            return None
        is_sure = any(each.is_sure for each in read if isinstance(each, _Rows))
        for held, layout, term in zip(read, call.tensors, _terms(call, axes), strict=True):
            if isinstance(held, _Rows):
                if (axis := self._axis_in(layout, held)) is None or isinstance(term, Held):
                    return None
                found.add((term[axis] if axis < len(term) else None, held.stride // layout.stride[axis]))
        (label, inner), *others = found
        if label is None or others or (axes.combine is not None and not _has(axes.outputs[0], label)):
            is_proven = call.name not in _ONLY_MOVE_ROWS and all(
                each.is_sure for each in read if isinstance(each, _Rows)
            )
            is_proven &= label is None or len({each for each, _ in found}) == len(found)
            return [_meeting(operation, is_sure=is_proven)] * max(len(call.results), 1)
        if _is_reduced_loss(call):
            is_mean = call["reduction"] in (None, MEAN)
            is_even = not is_mean or self._has_even_targets(at, call, inner)
            return [_Total(is_mean, operation, is_sure) if is_even else _uneven(operation)] * len(call.results)
        results: list[_Held | None] = []
        for position, made in enumerate(call.results):
            term = axes.outputs[min(position, len(axes.outputs) - 1)]
            if made is None or isinstance(term, Held):
                results.append(None)
            elif label not in term:
                results.append(_Total(call.name == "mean", operation, is_sure))
            else:
                is_there = (axis := term.index(label)) < len(made.stride)
                results.append(_Rows(inner * made.stride[axis], is_sure) if is_there else None)
        return results

    def _axis_in(self, layout: Layout, rows: _Rows) -> int | None:
        """The axis of a view that goes through all the rows."""
        for axis, (length, stride) in enumerate(zip(layout.shape, layout.stride, strict=True)):
            is_within_row = 0 < stride <= rows.stride and rows.stride % stride == 0
            if is_within_row and length > 1 and length * stride % (rows.stride * self._batch) == 0:
                return axis
        return None

    def _has_even_targets(self, at: int, call: KernelCall, inner: int) -> bool:
        """Whether a mean over the targets that are not ignored gives each row the same weight."""
        if at not in self._run.ignored_targets:
            return True
        if (ignored := self._run.ignored_targets[at]) is None or call["weight"] is not None:
            return False
        each_entry = call["target"].numel // call["target"].shape[0]
        counts = Counter(position // each_entry // inner % self._batch for position in ignored)
        return call["ignore_index"] == _USUALLY_IGNORED and len({counts[row] for row in range(self._batch)}) == 1


def _uneven(operation: Operation) -> Exactness:
    reason = f"The mean at {place_of(operation)} is exact only if every chunk has the same weight in it."
    return Exactness("unknown", reason)


def _has(term: Term, label: Hashable) -> bool:
    return not isinstance(term, Held) and label in term


def _operator(call: KernelCall) -> Operator:
    namespace, name, overload = call.operator.split(".")
    return operator_of(getattr(getattr(getattr(torch.ops, namespace), name), overload))


def _is_reduced_loss(call: KernelCall) -> bool:
    default = _operator(call).defaults.get("reduction", NONE)
    return call.arguments.get("reduction", default) not in (NONE, None)


@functools.cache
def _axes_of(call: KernelCall) -> Axes | None:
    """Those of its rule. A loss is taken before its reduction, and a mean as a sum."""
    try:
        operator = _operator(call)
        arguments = {name: _on_meta(each) for name, each in call.arguments.items()}
        spelled = Call(operator, (), arguments | ({"reduction": NONE} if _is_reduced_loss(call) else {}))
        if call.name in ("sum", "mean"):
            return reduction(spelled, across=True)
        return None if (rule := rule_of(operator)) is None else rule(spelled)
    except (AttributeError, IndexError, TypeError, ValueError):  # a rule may want what a trace has not kept
        return None


def _on_meta(value: Any) -> Any:
    if isinstance(value, Layout):
        return torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device="meta")
    return [_on_meta(each) for each in value] if isinstance(value, tuple) else value


def _terms(call: KernelCall, axes: Axes) -> list[Term]:
    """One for each of the call's tensors."""
    terms: list[Term] = []
    for name, value in call.arguments.items():
        term = axes.inputs.get(name, ())
        members = [value] if isinstance(value, Layout) or not isinstance(value, tuple) else value
        for at, member in enumerate(members):
            terms += [term.get(at, ()) if isinstance(term, Mapping) else term for _ in layouts_in(member)]
    return terms
