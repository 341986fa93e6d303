"""The fast path: each device runs the operator on its own rows."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from math import prod
from typing import Any

from abreast._base.errors import is_out_of_memory
from abreast._base.geometry import is_dense
from abreast._comm import copies
from abreast._ops.generators import default_generator, restoring
from abreast._ops.operators import OWN_NAMESPACES
from abreast._ops.rules.notation import Axes, Held
from abreast._split.layout import Layout
from abreast._split.plans import recipes
from abreast._split.plans.choice import Choice, axis_of, term_of
from abreast._split.plans.draws import Masks, generator_state, run_with_masks
from abreast._split.plans.instructing import Instructor, NotSent
from abreast._split.plans.operands import Operand, Plan, Signature
from abreast._split.plans.recipes import Along, Part, RowRecipe
from abreast._split.plans.results import CannotSplit, Join, Joiner
from abreast._split.plans.routines import CutArguments, own_length
from abreast._split.plans.stand_ins import STAND_IN_ROWS
from abreast._split.plans.takes import Need, Take, need_of, take_for
from abreast._split.tally import Reason
from abreast._split.tensor import parts_of

_MOST_STAND_IN_ELEMENTS = 1 << 20  # in a row


class RowPlan:
    def __init__(
        self,
        signature: Signature,
        axes: Axes,
        choice: Choice,
        whole: Callable[[Reason], Plan],
        masks: Masks | None = None,
    ) -> None:
        operator, devices = signature.operator, signature.session.devices
        self._signature = signature
        self._axes = axes
        self._masks = masks
        self._choice = choice
        self._whole = functools.cache(whole)
        self._devices = devices
        self._slots = range(len(devices.held))
        self._rows = [choice.cut.rows(device) for device in devices.held]
        self._keeps_state = any(term_of(axes, operand) is Held.OWN for operand in signature.operands)
        self._written = [operand.place for operand in signature.operands if operand.name in operator.written]
        # Someone else's operator may write to more than its schema says.
        is_trusted = operator.op.namespace in OWN_NAMESPACES and devices.copies_wholes
        self._read = [operand.place for operand in signature.operands if operand.layout is None and is_trusted]
        self._source = next((operand.place for operand in choice.axes if choice.fits(operand)), None)
        self._sizes = [
            (signature.place_of(name), axis)
            for name, labels in axes.sizes.items()
            if (axis := axis_of(labels, choice.label)) is not None
        ]
        needs = {operand: need_of(operand, signature, axes, choice) for operand in signature.operands}
        self._kept = [operand.place for operand, need in needs.items() if need is Need.OWN]
        takes = {operand.place: take_for(operand, need, signature, choice) for operand, need in needs.items()}
        self._takes = [(place, take) for place, take in takes.items() if take is not None]
        self._takes += [(place, self._take_size(axis)) for place, axis in self._sizes]
        own = devices.own_arguments()
        self._takes += [(signature.place_of(name), own[name]) for name in own if name in signature.names]
        self._kernel = signature.run if operator.op.namespace == "aten" else self._launch
        # The commonest call on the lead needs nothing but the parts that stand at these positions.
        fitting = [each.place.position for each in choice.axes if choice.fits(each) and each.place.within is None]
        is_simple = len(self._rows) == 1 and self._rows[0] > 1 and len(fitting) == len(self._takes)
        self._parts = fitting if is_simple else None
        self._cut_arguments = CutArguments(choice.cut, choice.axes, self._sizes)
        self._instructor = (
            Instructor(signature, needs, self._cut_arguments, self._written, masks) if devices.followers else None
        )
        self._join: Join | None = None
        self._no_remotes: Sequence[None] = ()
        self._instead: Plan | None = None  # once it has turned out that this cannot be split
        self.recipe: RowRecipe | None = None

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        given = [*args, *kwargs.values()] if kwargs else args
        if self._instead is not None:
            return self._instead(args, kwargs)
        is_exposed = self._written and any(place.get(given).split_storage.exposed for place in self._written)
        if is_exposed or not self._devices.are_reachable:
            return self._whole(Reason.WRITES_WHOLE)(args, kwargs)
        if self._parts is not None:
            rows = [row := list(given)]
            for position in self._parts:
                row[position] = parts_of(row[position])[0]
        else:
            # Take everything before any device writes: two arguments may share a storage.
            rows = [self._local(given, slot) for slot in self._slots]
        run = self._run if self._join else self._run_first
        state = b"" if self._masks is None else generator_state(self._signature.home)
        try:
            results, remotes = copies.only_reading([place.get(given) for place in self._read], run, given, rows, state)
        except CannotSplit:
            self._instead = self._whole(Reason.NO_RULE)
            return self._instead(args, kwargs)
        except NotSent:
            return self._whole(Reason.NOT_SENT)(args, kwargs)
        if self._written and self._signature.operator.returns_first:
            return self._written[0].get(given)
        assert self._join is not None
        return self._join(results, self._source and self._source.get(given).split_storage.origin, remotes)

    def _local(self, given: Sequence[Any], slot: int) -> list[Any]:
        row = list(given)
        for place, take in self._takes:
            place.put(row, take(place.get(given), slot))
        return self._cut_arguments.fit_for_kernels(row, self._devices.held[slot])

    def _run(self, given: Sequence[Any], rows: list[list[Any]], state: bytes) -> tuple[list[Any], Any]:
        """Returns the held devices' results, and those that followers keep."""
        if self._instructor is None:
            return self._run_held(given, rows, state), self._no_remotes
        if self._masks is None:
            own = self._signature.bound(rows[0])
        else:
            own = functools.partial(run_with_masks, self._masks, state, 0, self._kernel, rows[0])
        remotes, result = self._instructor.run(given, state, own)
        return [result], remotes

    def _run_held(self, given: Sequence[Any], rows: list[list[Any]], state: bytes) -> list[Any]:
        for place in self._written:
            place.get(given).split_storage.copy = None
        if self._masks is None:
            return list(map(self._kernel, rows))
        each_devices = zip(self._devices.held, rows, strict=True)
        return [run_with_masks(self._masks, state, device, self._kernel, row) for device, row in each_devices]

    def _launch(self, row: Any) -> Any:
        return self._devices.launch(next(iter(self._choice.axes)).place.get(row), self._signature.run, row)

    def _run_first(self, given: Sequence[Any], rows: list[list[Any]], state: bytes) -> tuple[list[Any], Any]:
        """Also learn the results' layouts, and make any complaint about shapes speak of the whole ones."""
        choice, instructor, sample = self._choice, self._instructor, None
        is_in_place = self._signature.operator.returns_first
        is_small = min(map(choice.cut.rows, range(self._devices.count))) < STAND_IN_ROWS
        # Where one example fills a card, as a volume can, there is no room for a trial on two.
        is_one_large_row = self._rows[0] == 1 and not any(choice.axes.values())
        is_one_large_row &= any(prod(each.shape[1:]) > _MOST_STAND_IN_ELEMENTS for each in choice.axes)
        if is_small and not self._keeps_state and not is_one_large_row:
            try:
                sample = self._try_on_stand_ins(rows[0], STAND_IN_ROWS)
            except Exception:
                raise CannotSplit from None
        # Followers must be told the results' layouts, so this once they wait for the lead, unless there are none.
        waits = instructor is not None and not is_in_place
        if instructor is not None:
            instructor.prepare()
        try:
            results = self._run_held(given, rows, state) if waits else self._run(given, rows, state)[0]
        except Exception as error:
            if instructor is not None:
                instructor.forgive()
            raise self._in_whole_terms(error, rows[0]) from None
        length = self._rows[0] or STAND_IN_ROWS if sample is None else STAND_IN_ROWS
        wholes = [] if is_in_place else [place.get(given) for place in self._read]
        joiner = Joiner(self._signature.session, choice, length, wholes, contiguous=is_small and self._keeps_state)
        outputs = [Held.SAME] if is_in_place else self._axes.outputs
        join = joiner.learn(results[0] if sample is None else sample, outputs, self._axes.combine)
        self._no_remotes = [None] * len(joiner.keeps)
        remotes: Sequence[Any] = self._no_remotes
        if instructor is not None and waits:
            remotes = instructor.run_first(given, state, joiner.keeps)
        self._join = join
        if joiner.is_simple and self._devices.suits_extension and not is_small and self._masks is None:
            self.recipe = self._write_recipe(joiner.layouts)
        return results, remotes

    def _write_recipe(self, results: Sequence[Layout | recipes.Join | None]) -> RowRecipe | None:
        choice, in_schema = self._choice, self._signature.in_schema
        fitting = [operand for operand in choice.axes if choice.fits(operand)]
        parts = [Part(in_schema(each.place), each.layout) for each in fitting if each.layout is not None]
        cuts = [
            Along(in_schema(operand.place), axis)
            for operand, axis in choice.axes.items()
            if operand.layout is None and choice.cut.repeats == 1 and _has_no_gaps_when_cut(operand, axis)
        ]
        sizes = [Along(in_schema(place), axis) for place, axis in self._sizes]
        if not parts or len(parts) + len(cuts) + len(sizes) + len(self._kept) != len(self._takes):
            return None
        layouts = [*(part.layout for part in parts), *(each for each in results if isinstance(each, Layout))]
        if any(layout.is_lazy for layout in layouts) or (self._written and not self._signature.operator.returns_first):
            return None
        dealt = [(in_schema(place), deal) for place, deal in self._instructor.dealt] if self._instructor else []
        written, kept = list(map(in_schema, self._written)), list(map(in_schema, self._kept))
        recipe = RowRecipe(parts, written, results, choice.cut, cuts, sizes, kept, dealt)
        return recipe.naming_line_if_likely_to_fail(self._signature)

    def _in_whole_terms(self, error: Exception, row: list[Any]) -> Exception:
        if not self._keeps_state and not is_out_of_memory(error):
            try:
                self._try_on_stand_ins(row, self._choice.cut.length)
            except Exception as whole_error:
                return error if is_out_of_memory(whole_error) else whole_error
        return error

    def _try_on_stand_ins(self, row: list[Any], length: int) -> Any:
        with nullcontext() if self._masks is None else restoring(default_generator(self._signature.home)):
            return self._signature.run(self._cut_arguments.stand_ins(row, length))

    def _take_size(self, axis: int) -> Take:
        return lambda size, slot: own_length(axis, self._choice.cut, size, self._devices.held[slot])


def _has_no_gaps_when_cut(whole: Operand, axis: int) -> bool:
    """Whether `_cut` gives a view, whatever the rows."""
    is_outermost = whole.stride[axis] * whole.shape[axis] == prod(whole.shape)
    return not axis or is_outermost or not is_dense(whole.shape, whole.stride)
