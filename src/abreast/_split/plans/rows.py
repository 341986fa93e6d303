"""The fast path: each device runs the operator on its own rows."""

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._errors import is_out_of_memory
from abreast._geometry import blank_like, conventional, is_dense, own_rows, packed, resized, stretched, without_repeats
from abreast._rules.notation import Axes, Held
from abreast._rules.operators import aten
from abreast._rules.pointwise import READS_NO_VALUES
from abreast._split.layout import Layout
from abreast._split.plans.choice import Choice, axis_of, term_of
from abreast._split.plans.operands import Operand, Place, Plan, Signature
from abreast._split.plans.recipes import Along, Part, RowRecipe
from abreast._split.plans.results import CannotSplit, Join, Joiner
from abreast._split.tally import Reason, Why
from abreast._split.tensor import parts_of, values

# From an argument to what the kernel gets in its place, on the device in this slot of `Devices.held`.
Take = Callable[[Any, int], Any]
# Runs a kernel on a row of arguments, for this device.
Around = Callable[[int, Callable[[list[Any]], Any], list[Any]], Any]

# With fewer rows, kernels broadcast, choose other strides or refuse to run.
_STAND_IN_ROWS = 2


class RowPlan:
    def __init__(self, signature: Signature, axes: Axes, choice: Choice, whole: Plan) -> None:
        operator, devices = signature.operator, signature.session.devices
        self._signature = signature
        self._axes = axes
        self._choice = choice
        self._whole = whole
        self._devices = devices
        self._slots = range(len(devices.held))
        self._rows = [choice.cut.rows(device) for device in devices.held]
        self._keeps_state = any(term_of(axes, operand) is Held.OWN for operand in signature.operands)
        self._written = [operand.place for operand in signature.operands if operand.name in operator.written]
        self._source = next((operand.place for operand in choice.axes if choice.fits(operand)), None)
        self._sizes = [
            (signature.place_of(name), axis)
            for name, labels in axes.sizes.items()
            if (axis := axis_of(labels, choice.label)) is not None
        ]
        self._takes = [(operand.place, take) for operand in signature.operands if (take := self._take(operand))]
        self._takes += [(place, self._take_size(axis)) for place, axis in self._sizes]
        self._kernel: Callable[[list[Any]], Any] = signature.run
        if devices.spans_cards:
            if "device" in signature.names:
                self._takes.append(
                    (signature.place_of("device"), lambda home, slot: home and devices.place(home, slot))
                )
            if "non_blocking" in signature.names:  # the script will wait for its own card, and for no other
                self._takes.append((signature.place_of("non_blocking"), lambda wanted, slot: wanted and not slot))
            if operator.op.namespace != "aten":
                self._kernel = self._run_on_own_card
        # The commonest call on a rank needs nothing but the parts that stand at these positions.
        fitting = [each.place.position for each in choice.axes if choice.fits(each) and each.place.within is None]
        is_simple = len(self._rows) == 1 and self._rows[0] > 1 and len(fitting) == len(self._takes)
        self._parts = fitting if is_simple else None
        self._mark = zlib.crc32(repr((operator.name, choice.cut, [each.shape for each in choice.axes])).encode())
        self._join: Join | None = None
        self._is_usable = True
        self.recipe: RowRecipe | None = None

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any], around: Around | None = None) -> Any:
        given = [*args, *kwargs.values()] if kwargs else args
        self._devices.digest += self._mark
        if not self._is_usable or (self._written and any(p.get(given).split_storage.exposed for p in self._written)):
            return self._whole(args, kwargs)
        if self._parts is not None and self._join is not None and around is None:
            row = list(given)
            for position in self._parts:
                row[position] = parts_of(row[position])[0]
            try:
                results = [self._signature.run(row)]
            except Exception as error:
                self._devices.kernel_failed(self._signature.operator.name, error)
                raise
        else:
            # Take everything before any device writes: two arguments may share a storage.
            rows = [self._local(given, slot) for slot in self._slots]
            try:
                results = self._run_first(rows, around) if self._join is None else self._run(rows, around)
            except CannotSplit:
                self._is_usable = False
                return self._whole(args, kwargs)
        if self._written:
            for place in self._written:
                place.get(given).split_storage.copy = None
            if self._signature.operator.returns_first:
                return self._written[0].get(given)
        assert self._join is not None
        return self._join(results, self._source and self._source.get(given).split_storage.origin)

    def _local(self, given: Sequence[Any], slot: int) -> list[Any]:
        row = list(given)
        for place, take in self._takes:
            place.put(row, take(place.get(given), slot))
        if self._rows[slot] == 1:
            # One row can pass for channels-last by one of torch's tests and not by another. The CPU's BatchNorm
            # backward then gives wrong values.
            for operand in self._choice.axes:
                operand.place.put(row, conventional(operand.place.get(row)))
        # A device with no rows computes on stand-ins, so that it has results of every kind, and these are dropped.
        return row if self._rows[slot] else self._stand_ins(row, _STAND_IN_ROWS)

    def _run(self, rows: list[list[Any]], around: Around | None) -> list[Any]:
        try:
            if around is None:
                return list(map(self._kernel, rows))
            return [around(device, self._kernel, row) for device, row in zip(self._devices.held, rows, strict=True)]
        except Exception as error:
            self._devices.kernel_failed(self._signature.operator.name, error)
            raise

    def _run_on_own_card(self, row: list[Any]) -> Any:
        """Torch's own kernels go to their tensors' card. Someone else's may launch on the current one."""
        part, run = next(iter(self._choice.axes)).place.get(row), self._signature.run
        return _torch.on_card(part.get_device(), run, row) if part.is_cuda else run(row)

    def _run_first(self, rows: list[list[Any]], around: Around | None) -> list[Any]:
        """Also learn the results' layouts, and make any complaint about shapes speak of the whole ones."""
        choice, sample = self._choice, None
        is_small = min(map(choice.cut.rows, range(self._devices.count))) < _STAND_IN_ROWS
        if is_small and not self._keeps_state:
            try:
                sample = self._try_on_stand_ins(rows[0], _STAND_IN_ROWS, around)
            except Exception:
                raise CannotSplit from None
        try:
            results = self._run(rows, around)
        except Exception as error:
            raise self._in_whole_terms(error, rows[0], around) from None
        length = self._rows[0] or _STAND_IN_ROWS if sample is None else _STAND_IN_ROWS
        joiner = Joiner(self._signature.session, choice, length, contiguous=is_small and sample is None)
        outputs = [Held.SAME] if self._signature.operator.returns_first else self._axes.outputs
        self._join = joiner.learn(results[0] if sample is None else sample, outputs, self._axes.combine)
        if joiner.is_simple and not self._devices.spans_cards and min(self._rows) > 1:
            self.recipe = self._write_recipe(joiner.layouts)
        return results

    def _write_recipe(self, results: Sequence[Layout | None]) -> RowRecipe | None:
        signature, choice, operator = self._signature, self._choice, self._signature.operator

        def in_schema(place: Place) -> Place:
            return place._replace(position=operator.names.index(signature.names[place.position]))

        fitting = [operand for operand in choice.axes if choice.fits(operand)]
        parts = [Part(in_schema(each.place), each.layout) for each in fitting if each.layout is not None]
        cuts = [
            Along(in_schema(operand.place), axis)
            for operand, axis in choice.axes.items()
            if operand.layout is None and choice.cut.repeats == 1 and _has_no_gaps_when_cut(operand, axis)
        ]
        sizes = [Along(in_schema(place), axis) for place, axis in self._sizes]
        layouts = [*(part.layout for part in parts), *filter(None, results)]
        if not parts or len(parts) + len(cuts) + len(sizes) != len(self._takes):
            return None
        if any(layout.is_lazy for layout in layouts) or (self._written and not operator.returns_first):
            return None
        spans = [(choice.cut.bounds[device], choice.cut.rows(device)) for device in self._devices.held]
        failed = functools.partial(self._devices.kernel_failed, operator.name)
        return RowRecipe(parts, cuts, sizes, spans, list(map(in_schema, self._written)), results, self._mark, failed)

    def _in_whole_terms(self, error: Exception, row: list[Any], around: Around | None) -> Exception:
        if not self._keeps_state and not is_out_of_memory(error):
            try:
                self._try_on_stand_ins(row, self._choice.cut.length, around)
            except Exception as whole_error:
                return error if is_out_of_memory(whole_error) else whole_error
        return error

    def _try_on_stand_ins(self, row: list[Any], length: int, around: Around | None) -> Any:
        run, stand_ins = self._signature.run, self._stand_ins(row, length)
        return around(0, run, stand_ins) if around else run(stand_ins)

    def _stand_ins(self, row: list[Any], length: int) -> list[Any]:
        row = list(row)
        for operand, axis in self._choice.axes.items():
            operand.place.put(row, _stand_in(operand.place.get(row), operand, axis, length))
        for place, axis in self._sizes:
            place.put(row, _with_length(place.get(row), axis, length))
        return row

    def _take(self, operand: Operand) -> Take | None:
        choice, devices, operator = self._choice, self._devices, self._signature.operator
        held, bring, home = devices.held, devices.bring, self._signature.home
        if term_of(self._axes, operand) is Held.OWN and operand.layout is not None:
            return lambda tensor, slot: tensor.split_storage.parts[slot]
        if choice.fits(operand):
            return lambda tensor, slot: parts_of(tensor)[slot]
        axis = choice.axes.get(operand)
        reason = Reason.VIEW if operand.axis is None else Reason.MIXES_ROWS if axis is None else Reason.OTHER_CUT
        why = Why(operator.name, reason)
        if operator.packet in READS_NO_VALUES:
            return lambda tensor, slot: blank_like(tensor, devices.place(tensor.device, slot))
        if axis is not None and operator.packet is aten.copy_ and 0 not in operand.stride:  # it reads from any card
            return lambda tensor, slot: _cut(values(tensor, why), axis, choice, held[slot])
        if axis is not None:
            return lambda tensor, slot: bring(_cut(values(tensor, why), axis, choice, held[slot]), home, slot)
        if operand.name in self._axes.addends and axis_of(self._axes.outputs[0], choice.label) is None:
            return lambda tensor, slot: _once(values(tensor, why), held[slot], devices.place(home, slot))
        if operand.layout is None and not devices.spans_cards:
            return None
        return lambda tensor, slot: bring(values(tensor, why), home, slot)

    def _take_size(self, axis: int) -> Take:
        return lambda size, slot: _with_length(size, axis, self._rows[slot])


def _with_length(size: int | Sequence[int], axis: int, length: int) -> int | Sequence[int]:
    return length if isinstance(size, int) else resized(size, axis, length)


def _cut(whole: Tensor, axis: int, choice: Choice, device: int) -> Tensor:
    rows = own_rows(whole, axis, choice.cut, device)
    # Kernels choose their results' strides by whether their arguments are dense.
    has_new_gaps = axis and is_dense(whole.shape, whole.stride()) and not is_dense(rows.shape, rows.stride())
    return rows.clone() if has_new_gaps else rows


def _has_no_gaps_when_cut(whole: Operand, axis: int) -> bool:
    """Whether `_cut` gives a view, whatever the rows."""
    is_outermost = whole.stride[axis] * whole.shape[axis] == prod(whole.shape)
    return not axis or is_outermost or not is_dense(whole.shape, whole.stride)


def _once(addend: Tensor, device: int, where: torch.device) -> Tensor:
    return blank_like(addend, where).zero_() if device else addend


def _stand_in(like: Tensor, operand: Operand, axis: int, length: int) -> Tensor:
    """Ones are safe to divide by, and zeros are safe as indices."""
    size = resized(operand.shape, axis, length)
    if is_dense(operand.shape, operand.stride) and 0 not in size:
        blank = like.new_empty_strided(size, stretched(operand.shape, operand.stride, axis, length).stride)
    else:
        compact = without_repeats(size, operand.stride)
        blank = like.new_empty_strided(compact, packed(compact, operand.stride))
    blank.fill_(like.is_floating_point() or like.is_complex())
    return blank if blank.shape == size else blank.expand(size)
