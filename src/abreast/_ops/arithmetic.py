"""Which calls cannot fail on their values, once a call with the same shapes has worked.

An operator that is missing here only costs time, since followers are then told the user's line with each call, and on
the CPU the lead waits for them.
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
    empty_like ones_like full_like new_empty new_empty_strided new_ones new_full amax amin max min argmax argmin any all
    var std var_mean linalg_vector_norm logsumexp cumsum sort topk flip roll repeat tril triu constant_pad_nd glu
    native_batch_norm _native_batch_norm_legit_no_training mse_loss smooth_l1_loss binary_cross_entropy_with_logits
    max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d upsample_bilinear2d _safe_softmax mkldnn_rnn_layer
""")
_DIVIDING = words("div floor_divide remainder fmod")


def is_arithmetic(operator: Operator, dtypes: Sequence[torch.dtype]) -> bool:
    """`dtypes` are those of the call's tensors. An integer can be a divisor that is zero."""
    name = operator.packet.__name__.removesuffix("_").removesuffix("_data").removesuffix("_backward")
    is_known = operator.op.namespace == "aten" and (name in _NAMES or torch.Tag.pointwise in operator.op.tags)
    return is_known and (name not in _DIVIDING or any(dtype.is_floating_point for dtype in dtypes))
