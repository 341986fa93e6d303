"""Along which of a rule's labels a call is split."""

from collections.abc import Hashable, Mapping
from math import prod
from typing import NamedTuple

from abreast._base.geometry import Cut
from abreast._ops.operators import Call
from abreast._ops.rules.notation import Axes, Held, Term
from abreast._split.layout import PerDevice
from abreast._split.plans.operands import Operand, Signature
from abreast._split.tally import Reason


class Choice(NamedTuple):
    label: Hashable
    cut: Cut
    axes: dict[Operand, int]  # the operands of which each device needs only its rows, and along which axis
    gathered: int  # elements

    def fits(self, operand: Operand) -> bool:
        """Whether the operand is already split as this choice needs it."""
        layout = operand.layout
        return (
            layout is not None and operand in self.axes and (layout.axis, layout.cut) == (self.axes[operand], self.cut)
        )


def term_of(axes: Axes, operand: Operand) -> Term:
    term = axes.inputs.get(operand.name, ())
    return term.get(operand.place.within or 0, ()) if isinstance(term, Mapping) else term


def axis_of(term: Term, label: Hashable) -> int | None:
    return None if isinstance(term, Held) or label not in term else term.index(label)


def choose(signature: Signature, call: Call, axes: Axes) -> Choice | Reason:
    """The choice that gathers least, or why there is none."""
    kept = [operand for operand in signature.operands if term_of(axes, operand) is Held.OWN]
    options: list[tuple[Hashable, Cut]] = []
    if kept:  # what a forward kept fits only that forward's split, and a whole forward needs a whole backward
        splits = [each.layout.held_as for each in kept if each.layout and isinstance(each.layout.held_as, PerDevice)]
        options += splits if len(splits) == len(kept) else []
    else:
        for operand in signature.operands:
            term = term_of(axes, operand)
            if operand.layout is None or operand.layout.cut is None or operand.axis is None or isinstance(term, Held):
                continue
            if operand.axis < len(term) and term[operand.axis] is not None:
                options.append((term[operand.axis], operand.layout.cut))
    choices = [choice for option in dict.fromkeys(options) if (choice := along(*option, signature, call, axes))]
    written = [operand for operand in signature.operands if operand.name in signature.operator.written]
    if any(not operand.in_rows for operand in written):
        return Reason.WRITES_WHOLE
    choices = [choice for choice in choices if all(map(choice.fits, written))]
    if any(choice.cut.in_sample for choice in choices):
        return min(choices, key=_cost_within_sample)
    return min(choices, key=lambda choice: choice.gathered) if choices else Reason.MIXES_ROWS


def _cost_within_sample(choice: Choice) -> tuple[bool, int, float]:
    """A cut between examples that are too few for the devices is the last resort."""
    rows = list(map(choice.cut.rows, range(len(choice.cut.bounds) - 1)))
    return not choice.cut.in_sample and 0 in rows, choice.gathered, max(rows) / choice.cut.length


def along(label: Hashable, cut: Cut, signature: Signature, call: Call, axes: Axes) -> Choice | None:
    choice = Choice(label, cut, {}, 0)
    for operand in signature.operands:
        axis = axis_of(term_of(axes, operand), label)
        if axis is None or operand.shape == (0,):  # `cat` passes over a tensor of shape [0]
            continue
        if axis >= len(operand.shape) or operand.shape[axis] not in (1, cut.length):
            if operand.shape:
                return None
        elif operand.shape[axis] == cut.length:
            choice.axes[operand] = axis
    for name, labels in axes.sizes.items():
        axis, size = axis_of(labels, label), call.get(name)
        if axis is not None and (size if isinstance(size, int) else size[axis]) != cut.length:
            return None
    misfits = [operand for operand in signature.operands if operand.in_rows and not choice.fits(operand)]
    return choice._replace(gathered=sum(prod(operand.shape) for operand in misfits))
