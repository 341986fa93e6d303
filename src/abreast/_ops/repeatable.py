"""Operators that give the same bits on like devices, and that weights pass through: optimizers, casts, averages.

One that is missing here only costs time, since its result is then sent.
"""

import functools
from typing import Any

import torch

from abreast import _torch
from abreast._base.words import words
from abreast._ops.operators import aten, operator_of

# Each with its twins that work in place, and on lists.
_NAMES = words("""
    add sub rsub mul div addcmul addcdiv lerp sqrt rsqrt pow neg abs sign exp log reciprocal sigmoid tanh round
    maximum minimum clamp clamp_min clamp_max where masked_fill eq ne gt lt ge le bitwise_and __rshift__
    zero fill copy _to_copy clone zeros_like ones_like full_like cat stack embedding index_select
    sum mean amax max norm linalg_vector_norm mm addmm bmm mv dot
    _weight_norm_interface _weight_norm_interface_backward
    _fused_adam _fused_adamw _fused_sgd _fused_adagrad _amp_foreach_non_finite_check_and_unscale
""")


@functools.cache
def repeatable() -> dict[Any, bool]:
    """With each operator, whether it is a factory. Torch's bindings call those beneath autograd, as a kernel would."""
    names = (twin for name in sorted(_NAMES) for twin in (name, f"{name}_", f"_foreach_{name}", f"_foreach_{name}_"))
    packets = filter(None, (getattr(aten, name, None) for name in names))
    overloads = (getattr(packet, overload) for packet in packets for overload in packet.overloads())
    return {op: op.overloadpacket.__name__.endswith("_like") for op in overloads if _is_kernel(op)}


def _is_kernel(op: Any) -> bool:
    """What is spelled in other operators is repeated in those."""
    if not _torch.is_dispatched(op) or torch.Tag.nondeterministic_seeded in op.tags:
        return False
    operator = operator_of(op)
    return not (operator.has_out or operator.is_view or operator.composite_kernel)
