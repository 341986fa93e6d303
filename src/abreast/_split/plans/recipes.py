"""The simplest plans, written out as data, so that the extension or a compiler can follow them without the plan.

A place's position here is that of its argument in the operator's schema.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch

from abreast._base.geometry import Cut
from abreast._ops.arithmetic import is_arithmetic
from abreast._split.layout import Layout
from abreast._split.plans.operands import Place, Signature

_LARGE_ELEMENTS = 1 << 22

# For a result that is neither rows nor a sum. It is given the held devices' results, and what the followers keep.
Join = Callable[[Sequence[Any], Any], Any]


class Part(NamedTuple):
    place: Place
    layout: Layout


class Along(NamedTuple):
    place: Place
    axis: int


class RowRecipe(NamedTuple):
    """For each device: replace these arguments, and run the operator."""

    parts: Sequence[Part]  # split tensors, by the device's part or term. Results descend from the first one's cut.
    written: Sequence[Place]  # if there are any, the first is the result
    results: Sequence[Layout | Join | None]  # None where the first device's result is everyone's
    cut: Cut | None = None  # None if the parts are pending sums
    cuts: Sequence[Along] = ()  # plain tensors, by a view of the device's rows
    sizes: Sequence[Along] = ()  # sizes, by the same with the device's number of rows
    kept: Sequence[Place] = ()  # what the device's own kernel has kept for backward
    dealt: Sequence[tuple[Place, Callable[[Any], Any]]] = ()  # of `cuts`, with what gives followers their rows
    fixed: Sequence[tuple[Place, torch.dtype]] = ()  # arguments that name a type, by these
    names_line: bool = False  # whether the followers are told the user's line, for their errors

    def naming_line_if_likely_to_fail(self, signature: Signature) -> "RowRecipe":
        """Finding the line costs as much as launching a kernel, and plain arithmetic fails only for lack of memory."""
        layouts = [each for each in self.results if isinstance(each, Layout)]
        is_large = any(prod(each.window.size) >= _LARGE_ELEMENTS for each in layouts)
        is_safe = is_arithmetic(signature.operator, [each.dtype for each in signature.operands])
        return self._replace(names_line=is_large or not is_safe)


class ViewRecipe(NamedTuple):
    """The results are these views of the first argument's storage."""

    results: Sequence[Layout]
    gives_list: bool


Recipe = RowRecipe | ViewRecipe
