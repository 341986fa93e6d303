"""How each operator may be split. One file per family; none of them knows about devices.

An operator with no rule gathers its arguments and runs whole, so a missing rule costs time and never the answer.
"""

from abreast._ops.rules import (  # noqa: F401  (imported for the rules that they register)
    attention,
    batch_norm,
    grouped,
    grouped_convolution,
    images,
    indexing,
    linear,
    losses,
    matrices,
    norms,
    pointwise,
    products,
    random,
    recurrent,
    reductions,
    rowwise,
    scaled,
)
