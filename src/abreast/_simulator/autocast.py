"""CUDA's autocast, for tensors on virtual cards. The lists are those of torch's ATen/autocast_mode.h."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.patching import patched
from abreast._base.trees import tensors_in
from abreast._base.words import words
from abreast._simulator.machine import CPU, Machine
from abreast._simulator.mixing import overloads
from abreast._torch import modes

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


class _Casts(threading.local):
    """Autocast casts a weight once, and keeps the copy until its outermost region ends."""

    def __init__(self) -> None:
        self.of_weights: dict[int, tuple[Tensor, Tensor]] = {}

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        is_weight = x.dtype is torch.float32 and x.requires_grad and x.is_leaf and _torch.view_base(x) is x
        if not (is_weight and dtype is torch.get_autocast_dtype("cuda") and torch.is_autocast_cache_enabled()):
            return x.to(dtype)
        _, copy = self.of_weights.get(id(x), (None, None))
        if copy is None or copy.dtype is not dtype or copy.requires_grad < torch.is_grad_enabled():
            self.of_weights[id(x)] = x, (copy := x.to(dtype))
        return copy


@contextmanager
def autocasting(machine: Machine) -> Iterator[None]:
    casts, stock_clear = _Casts(), torch.clear_autocast_cache

    def clear() -> None:
        casts.of_weights.clear()
        stock_clear()

    kernels = {op: _kernel(machine, op, policy, casts) for op, policy in autocast_operators().items()}
    with modes.autocast_kernels(kernels), patched(torch, clear_autocast_cache=clear):
        yield


def _kernel(machine: Machine, op: Any, policy: Policy, casts: _Casts) -> Callable[..., Any]:
    run = _torch.kernel(op)
    # These are told the type of their result, which spares them a copy of the input.
    is_told = policy is _unless_told and any(each.name == "dtype" for each in _torch.schema(op).arguments)

    def is_eligible(tensor: Tensor) -> bool:
        is_on_card = machine.is_tracing or machine.place_of(tensor) != CPU
        return tensor.is_floating_point() and tensor.dtype is not torch.float64 and is_on_card

    def cast(value: Any, dtype: torch.dtype) -> Any:
        if isinstance(value, list | tuple):
            return [cast(each, dtype) for each in value]
        return casts.cast(value, dtype) if isinstance(value, Tensor) and is_eligible(value) else value

    def cast_and_run(args: Any, kwargs: dict[str, Any]) -> Any:
        values = [*args, *kwargs.values()]
        eligible = list(filter(is_eligible, tensors_in(values)))
        if not eligible or (dtype := policy(eligible, values)) is None:
            return run(*args, **kwargs)
        if is_told:
            return run(*args, **{**kwargs, "dtype": dtype})
        # Torch casts the last argument first, and the order decides which blocks the allocator hands out.
        named = {name: cast(value, dtype) for name, value in kwargs.items()}
        return run(*reversed([cast(value, dtype) for value in reversed(args)]), **named)

    return lambda *args, **kwargs: modes.beneath_autocast(lambda: cast_and_run(args, kwargs))
