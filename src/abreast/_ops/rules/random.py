"""Random draws. They are one device's: the lead draws for the whole tensor, and deals out the rows.

Dropout is too common for that, and sampling reads too much, so for those each device draws as the lead would.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from abreast._base.geometry import blank_like
from abreast._ops.operators import Call, aten
from abreast._ops.rules.notation import Axes, Table, composition_for, rule, rule_for, spelled

# Operators whose rule holds only with one device's draws, with how to tell whether a call has any.
DROPOUT: Table[Callable[[Call], Any]] = Table()

_FILLS = [aten.bernoulli_.float, aten.normal_, aten.uniform_, aten.random_, aten.exponential_, aten.log_normal_]
_FILLS += [aten.cauchy_, aten.geometric_]


def _rows_of(drawn: Tensor, like: Tensor) -> Tensor:
    return like.new_empty_strided(drawn.shape, drawn.stride(), dtype=drawn.dtype, device=drawn.device).copy_(drawn)


@composition_for(_FILLS)
def fill(call: Call) -> Any:
    return call.self.copy_(call.again(self=blank_like(call.self)))


@composition_for([aten.rand_like, aten.randn_like, aten.randint_like, aten.bernoulli.p])
def draw_like(call: Call) -> Any:
    return _rows_of(call.again(self=blank_like(call.self)), call.self)


# On the CPU, dropout is `bernoulli_` and a product.
rule([aten.bernoulli_.float, aten.native_dropout], "* -> *")
DROPOUT.add(aten.bernoulli_.float, lambda call: True)
DROPOUT.add(aten.native_dropout, lambda call: call.train is not False)


@rule_for(aten.multinomial.default)
def by_distribution(call: Call) -> Axes | None:
    """The followers have no copy of a generator of the script's own."""
    return spelled(call, "b -> b") if call.self.dim() == 2 and call.generator is None else None


DROPOUT.add(aten.multinomial.default, lambda call: True)


@composition_for(aten.native_dropout)
def dropout_on_lead(call: Call) -> Any:
    mask = _rows_of(call.again(input=blank_like(call.input))[1], call.input)
    return aten.native_dropout_backward(call.input, mask, 0.0 if call.p == 1 else 1 / (1 - call.p)), mask
