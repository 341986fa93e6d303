"""Which operators treat each element alone, and so can be applied to any stretch of their tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from abreast import _torch
from abreast._ops.operators import Operator, aten, operator_of
from abreast._ops.rules.pointwise import pointwise, rule_of

UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_
_ON_LISTS = {aten._fused_adam_, aten._fused_adamw_, aten._fused_sgd_, aten._fused_adagrad_, UNSCALE}
_REDUCING = ("max", "min", "norm", "powsum")


@functools.cache
def is_elementwise(operator: Operator) -> bool:
    if torch.Tag.nondeterministic_seeded in operator.op.tags:  # draws must be those of one device
        return False
    return rule_of(operator) is pointwise or (operator.has_out and torch.Tag.pointwise in operator.op.tags)


@functools.cache
def is_elementwise_on_lists(operator: Operator) -> bool:
    """Whether it applies one such operator to the first items of its lists, then to the second ones, and so on."""
    name = operator.packet.__name__
    if not name.startswith("_foreach_"):
        return operator.packet in _ON_LISTS
    name = name.removeprefix("_foreach_").removesuffix("_")
    single = getattr(aten, name, None)
    if single is None or name in _REDUCING or operator.has_out:
        return False
    overloads = [each for each in single.overloads() if "Tensor" in str(_torch.schema(getattr(single, each)))]
    return any(is_elementwise(operator_of(getattr(single, overload))) for overload in overloads)


def item_of(operator: Operator, args: Sequence[Any], at: int) -> list[Any]:
    """The arguments of an operator on lists, with one item left in each list."""
    return [
        value[at : at + 1] if isinstance(value, list) or name == "scalars" else value
        for name, value in zip(operator.names, args, strict=False)
    ]
