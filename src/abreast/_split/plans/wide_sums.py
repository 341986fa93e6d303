"""Rows in half precision are summed in float32 on each device, since a term could overflow where the total does not.

Under autocast every bias's gradient is such a sum, so it has a plan that the extension can follow.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from abreast._ops.operators import Call, aten
from abreast._ops.rules.reductions import HALF_PRECISION
from abreast._split.layout import Layout, layout_of
from abreast._split.plans.operands import Place, Signature
from abreast._split.plans.recipes import RowRecipe
from abreast._split.plans.rows import RowPlan
from abreast._split.storage import SumStorage
from abreast._split.tensor import wrap

_DTYPE = Place(3)  # in the schema of `sum.dim_IntList`


def widened_sum(signature: Signature, call: Call) -> tuple[Sequence[Any], Mapping[str, Any]] | None:
    """The arguments of the same sum in float32, or None if the call is not a sum in its input's half precision."""
    if signature.operator.op is not aten.sum.dim_IntList or call.dtype is not None:
        return None
    return (
        ((call.self, call.dim, call.keepdim), {"dtype": torch.float32}) if call.self.dtype in HALF_PRECISION else None
    )


@dataclass
class WideSumPlan:
    """Gives a pending sum of type `dtype`, whose terms stay in float32 until they have been added."""

    wide: RowPlan
    dtype: torch.dtype

    @property
    def recipe(self) -> RowRecipe | None:
        if (recipe := self.wide.recipe) is None or not isinstance(layout := recipe.results[0], Layout):
            return None
        return recipe._replace(results=[self._narrowed(layout)], fixed=[(_DTYPE, torch.float32)])

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        total = self.wide((*args, False)[:3], {"dtype": torch.float32})
        if not isinstance(storage := getattr(total, "split_storage", None), SumStorage):  # it is empty, or ran whole
            return total.to(self.dtype)
        storage.dtype = self.dtype
        return wrap(self._narrowed(total.split_layout), storage)

    def _narrowed(self, layout: Layout) -> Layout:
        return layout_of(layout.session, layout.window, layout.element._replace(dtype=self.dtype), None)
