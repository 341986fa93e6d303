"""CUDA's autocast, for tensors on virtual cards. The lists are those of torch's ATen/autocast_mode.h."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._torch import modes
from abreast._virtual.machine import CPU, Machine, tensors_in
from abreast._virtual.mixing import overloads
from abreast._words import words

_TO_HALF = words("""
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution prelu
    addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot
    _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    _scaled_dot_product_flash_attention scaled_dot_product_attention cudnn_convolution cudnn_convolution_transpose
""")
# On a card these reach autocast as `_cudnn_rnn`, which the CPU never runs.
_RECURRENT = ["lstm", "gru", "rnn_tanh", "rnn_relu"]
_TO_FLOAT = words("""
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus layer_norm
    native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm cosine_similarity poisson_nll_loss
    cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss
    margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
    binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp linalg_matrix_sqrth upsample_nearest1d
    _upsample_nearest_exact1d upsample_nearest2d _upsample_nearest_exact2d upsample_nearest3d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d
    upsample_bicubic2d _upsample_bicubic2d_aa
""")
_TO_FLOAT_UNLESS_TOLD = words("""
    prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum norm
""")
_TO_WIDEST = words("""
    addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add
""")

Policy = Callable[[list[Tensor], list[Any]], torch.dtype | None]


def _widest(eligible: list[Tensor], values: list[Any]) -> torch.dtype:
    half = torch.get_autocast_dtype("cuda")
    return half if all(tensor.dtype is half for tensor in eligible) else torch.float32


def _unless_told(eligible: list[Tensor], values: list[Any]) -> torch.dtype | None:
    return None if any(isinstance(value, torch.dtype) for value in values) else torch.float32


def _banned(eligible: list[Tensor], values: list[Any]) -> None:
    raise RuntimeError("torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.")


def _policies() -> Iterator[tuple[Iterable[str], Policy]]:
    yield [*_TO_HALF, *_RECURRENT], lambda eligible, values: torch.get_autocast_dtype("cuda")
    yield _TO_FLOAT, lambda eligible, values: torch.float32
    yield _TO_FLOAT_UNLESS_TOLD, _unless_told
    yield _TO_WIDEST, _widest
    yield ["binary_cross_entropy"], _banned


@functools.cache
def autocast_operators() -> dict[Any, Policy]:
    """Which overloads autocast touches is asked of torch, so only their policies are written here."""
    return {
        op: policy
        for names, policy in _policies()
        for name in names
        for op in overloads(name)
        if name in _RECURRENT or modes.has_kernel(op, "AutocastCUDA")
    }


def kernels(machine: Machine) -> dict[Any, Callable[..., Any]]:
    return {op: _kernel(machine, _torch.kernel(op), policy) for op, policy in autocast_operators().items()}


def _kernel(machine: Machine, run: Callable[..., Any], policy: Policy) -> Callable[..., Any]:
    def is_eligible(tensor: Tensor) -> bool:
        return tensor.is_floating_point() and tensor.dtype is not torch.float64 and machine.place_of(tensor) != CPU

    def kernel(*args: Any, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        with modes.beneath_autocast():
            eligible = list(filter(is_eligible, tensors_in(values)))
            if eligible and (dtype := policy(eligible, values)) is not None:
                args, kwargs = _torch.tree_map_only(
                    Tensor, lambda x: x.to(dtype) if is_eligible(x) else x, (args, kwargs)
                )
            return run(*args, **kwargs)

    return kernel
