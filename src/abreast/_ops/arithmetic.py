"""Which calls cannot fail on their values, once a call with the same shapes has worked.

An operator that is missing here only costs time, since followers are then told the user's line with each call.
"""

from collections.abc import Sequence

import torch

from abreast._base.words import words
from abreast._ops.operators import Operator

# Each with its twins that work in place, and with its backward.
_NAMES = words("""
    mm addmm bmm baddbmm convolution sum mean cat stack slice select clone copy _to_copy zero fill zeros_like
    new_zeros native_dropout native_layer_norm native_group_norm _fused_rms_norm _softmax _log_softmax
    gelu silu threshold upsample_nearest2d _scaled_dot_product_flash_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention_for_cpu
""")


def is_arithmetic(operator: Operator, dtypes: Sequence[torch.dtype]) -> bool:
    """`dtypes` are those of the call's tensors. Integers can be indices, or divisors that are zero."""
    name = operator.packet.__name__.removesuffix("_").removesuffix("_data").removesuffix("_backward")
    is_known = operator.op.namespace == "aten" and (name in _NAMES or torch.Tag.pointwise in operator.op.tags)
    return is_known and all(dtype.is_floating_point or dtype is torch.bool for dtype in dtypes)
