"""The memory that kernels take and give back, which no result shows."""

import math
from collections.abc import Callable

import torch

from abreast._memory.allocator import MIB
from abreast._memory.cards import Card
from abreast._memory.recurrent import Layers
from abreast._memory.trace import Call, Layout, Scratch
from abreast._words import words

Rule = Callable[[Call], Scratch]
_ON_CARDS: dict[str, Rule] = {}
_ON_CPU: dict[str, Rule] = {}
PRODUCTS = words("mm addmm bmm baddbmm addbmm mv addmv dot _cudnn_rnn _cudnn_rnn_backward")


def scratch_of(call: Call, card: Card) -> Scratch:
    rule = (_ON_CPU if card.is_cpu else _ON_CARDS).get(call.name)
    return Scratch(*(tuple(filter(None, sizes)) for sizes in rule(call))) if rule else Scratch()


def blas_workspaces(card: Card) -> dict[str, int]:
    """What cuBLAS and cuBLASLt keep for each thread that has called them."""
    assert card.capability is not None
    return {"cuBLAS": 32 * MIB if card.capability[0] in (9, 10) else 8 * MIB + MIB // 8, "cuBLASLt": MIB}


def _rule(names: str, *tables: dict[str, Rule]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for table in tables or (_ON_CARDS, _ON_CPU):
            table.update(dict.fromkeys(words(names), rule))
        return rule

    return register


def _copies(*tensors: Layout, channels_last: bool = False) -> tuple[int, ...]:
    """Of those that are not contiguous."""
    return tuple(
        each.nbytes
        for each in tensors
        if not each.is_packed((0, *range(2, len(each.shape)), 1) if channels_last and len(each.shape) > 3 else None)
    )


def _rounded(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


@_rule("""
    native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward _softmax _log_softmax
    _log_softmax_backward_data _softmax_backward_data nll_loss2d_forward nll_loss_forward embedding_dense_backward
""")
def _contiguous(call: Call) -> Scratch:
    return Scratch(_copies(*call.tensors))


@_rule("""
    native_group_norm native_group_norm_backward cudnn_batch_norm_backward upsample_nearest1d_backward
    upsample_nearest2d upsample_nearest2d_backward upsample_nearest3d upsample_nearest3d_backward
    upsample_bilinear2d_backward upsample_trilinear3d_backward max_pool2d_with_indices avg_pool2d avg_pool2d_backward
    max_pool2d_with_indices_backward max_pool3d_with_indices max_pool3d_with_indices_backward
""")
def _contiguous_images(call: Call) -> Scratch:
    return Scratch(_copies(*call.tensors, channels_last=any(each.is_channels_last for each in call.tensors)))


@_rule("mm addmm bmm baddbmm")
def _product(call: Call) -> Scratch:
    def is_matrix(x: Layout) -> bool:
        (rows, columns), (down, across) = x.shape[-2:], x.stride[-2:]
        return 1 in (rows, columns) or (across == 1 and down >= columns) or (down == 1 and across >= rows)

    return Scratch(tuple(each.nbytes for each in call.tensors[-2:] if not is_matrix(each)))


@_rule("mse_loss smooth_l1_loss huber_loss binary_cross_entropy soft_margin_loss")
def _loss(call: Call) -> Scratch:
    return Scratch(passing=(call["self"].nbytes * (call["reduction"] != 0),))


@_rule("binary_cross_entropy_with_logits")
def _loss_of_logits(call: Call) -> Scratch:
    return Scratch((call["self"].nbytes,) * 2)


@_rule("logsumexp")
def _exponentials(call: Call) -> Scratch:
    return Scratch(passing=(call["self"].nbytes,))


@_rule("sum mean cumsum")
def _converted(call: Call) -> Scratch:
    x, result = call["self"], call.results[0]
    assert result is not None
    return Scratch(passing=(x.numel * result.dtype.itemsize * (not x.dtype.is_floating_point),))


# Cards


@_rule("_softmax_backward_data", _ON_CARDS)
def _softmax_backward(call: Call) -> Scratch:
    return Scratch((*_copies(call["output"]), call["output"].nbytes))  # the gradient times the output


@_rule("sort", _ON_CARDS)
def _sort(call: Call) -> Scratch:
    x = call["self"]
    is_in_place = not x.shape or x.shape[-1 if call["dim"] is None else call["dim"]] <= 4096
    return Scratch(passing=(0 if is_in_place else x.nbytes + 16 * x.numel,))


@_rule("embedding_dense_backward", _ON_CARDS)
def _embedding_backward(call: Call) -> Scratch:
    """Many indices are sorted, and their gradients added up in runs of ten."""
    indices, gradient = call["indices"].numel, call["grad_output"]
    runs = (indices // 10 + min(indices, call["num_weights"])) * (indices > 3072)
    return Scratch(_copies(gradient), (runs * gradient.shape[-1] * 4,))


def _cudnn_workspace(call: Call, x: Layout, y: Layout) -> int:
    """Tensor cores want channels last, so cuDNN transposes the input, the output and the weight into its workspace."""
    weight = call["weight"]
    is_product = math.prod(weight.shape[2:]) == 1 and set(call["stride"]) == {1}
    if is_product or weight.shape[1] <= 4 or x.is_channels_last or weight.is_channels_last:
        return 0
    return int(x.nbytes + y.nbytes + weight.nbytes)


def _convolved_copies(call: Call) -> tuple[int, ...]:
    channels_last = call["input"].is_channels_last or call["weight"].is_channels_last
    return _copies(*call.tensors, channels_last=channels_last)


@_rule("convolution", _ON_CARDS)
def _convolution(call: Call) -> Scratch:
    assert call.results[0] is not None
    return Scratch(_convolved_copies(call), (_cudnn_workspace(call, call["input"], call.results[0]),))


@_rule("convolution_backward", _ON_CARDS)
def _convolution_backward(call: Call) -> Scratch:
    return Scratch(_convolved_copies(call), (_cudnn_workspace(call, call["input"], call["grad_output"]),))


def _summed_queries(query: Layout, block: int) -> int:
    """Fused attention adds up the query's gradient in float32, in blocks of rows."""
    batch, heads, length, width = query.shape
    return batch * heads * _rounded(length, block) * (width + 1) * 4


def _by_token(x: Layout) -> int:
    return 0 if x.is_packed((0, 2, 1, 3)) else x.nbytes


@_rule("_scaled_dot_product_efficient_attention_backward", _ON_CARDS)
def _efficient_backward(call: Call) -> Scratch:
    return Scratch((_by_token(call["grad_out_"]),), (_summed_queries(call["query"], 64),))


@_rule("_scaled_dot_product_flash_attention_backward _scaled_dot_product_cudnn_attention_backward", _ON_CARDS)
def _flash_backward(call: Call) -> Scratch:
    query, key, is_flash = call["query"], call["key"], "flash" in call.name
    groups = query.shape[1] // key.shape[1]
    for_each_head = 2 * key.nbytes * groups * (groups > 1)  # the gradients of shared keys and values
    held = _by_token(call["grad_out"]) * is_flash
    return Scratch((held,), (_summed_queries(query, 128 if is_flash else 1) + for_each_head,))


@_rule("_cudnn_rnn _cudnn_rnn_backward", _ON_CARDS)
def _cudnn_layers(call: Call) -> Scratch:
    x, order = call["input"], (1, 0, 2) if call["batch_first"] and not call["batch_sizes"] else None
    shape = math.prod(x.shape[:-1]), call["hidden_size"], call["num_layers"], 1 + call["bidirectional"]
    sequences = [each for each in (x, call["grad_output"]) if each is not None]
    copies = tuple(each.nbytes for each in sequences if not each.is_packed(order))
    return Scratch(copies, (Layers(call["mode"], *shape, x.dtype.itemsize).cudnn_workspace(),))


# The CPU
