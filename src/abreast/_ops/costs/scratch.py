"""The memory that kernels take and give back, which no result shows."""

import math
from collections.abc import Callable

import torch

from abreast._base.words import words
from abreast._ops.costs.allocator import MIB
from abreast._ops.costs.card_models import Card
from abreast._ops.costs.layouts import KernelCall, Layout, Scratch
from abreast._ops.costs.recurrent_scratch import Layers, onednn_gates

Rule = Callable[[KernelCall], Scratch]
_ON_CARDS: dict[str, Rule] = {}
_ON_CPU: dict[str, Rule] = {}
_MULTIPROCESSORS = 132  # an H200's. Fewer take less scratch.
_PARTIAL_SUMS_BYTES = 16 * MIB
PRODUCTS = words("mm addmm bmm baddbmm addbmm mv addmv dot")


def scratch_of(call: KernelCall, card: Card) -> Scratch:
    rule = (_ON_CPU if card.is_cpu else _ON_CARDS).get(call.name)
    if card.is_cpu and call.name in ("convolution", "convolution_backward"):
        rule = _reordered if _uses_onednn(call, card.threads) else _unfolded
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
def _contiguous(call: KernelCall) -> Scratch:
    return Scratch(_copies(*call.tensors))


@_rule("""
    native_group_norm native_group_norm_backward cudnn_batch_norm_backward upsample_nearest1d_backward
    upsample_nearest2d upsample_nearest2d_backward upsample_nearest3d upsample_nearest3d_backward
    upsample_bilinear2d_backward upsample_trilinear3d_backward max_pool2d_with_indices avg_pool2d avg_pool2d_backward
    max_pool2d_with_indices_backward max_pool3d_with_indices max_pool3d_with_indices_backward
""")
def _contiguous_images(call: KernelCall) -> Scratch:
    return Scratch(_copies(*call.tensors, channels_last=any(each.is_channels_last for each in call.tensors)))


@_rule("mm addmm bmm baddbmm")
def _product(call: KernelCall) -> Scratch:
    def is_matrix(x: Layout) -> bool:
        (rows, columns), (down, across) = x.shape[-2:], x.stride[-2:]
        return 1 in (rows, columns) or (across == 1 and down >= columns) or (down == 1 and across >= rows)

    return Scratch(tuple(each.nbytes for each in call.tensors[-2:] if not is_matrix(each)))


@_rule("mse_loss smooth_l1_loss huber_loss binary_cross_entropy soft_margin_loss")
def _loss(call: KernelCall) -> Scratch:
    return Scratch(passing=(call["self"].nbytes * (call["reduction"] != 0),))


@_rule("binary_cross_entropy_with_logits")
def _loss_of_logits(call: KernelCall) -> Scratch:
    return Scratch((call["self"].nbytes,) * 2)


@_rule("logsumexp", _ON_CPU)
def _exponentials(call: KernelCall) -> Scratch:
    return Scratch(passing=(call["self"].nbytes,))


@_rule("sum mean cumsum", _ON_CPU)
@_rule("cumsum", _ON_CARDS)
def _converted(call: KernelCall) -> Scratch:
    x, result = call["self"], call.results[0]
    assert result is not None
    return Scratch((x.numel * result.dtype.itemsize * (x.dtype is not result.dtype),))


# Cards


# The bytes that a reduction carries along for each result, such as a maximum and its index.
_CARRIED_BYTES = dict.fromkeys(words("sum mean amax amin prod nansum linalg_vector_norm logsumexp"), 4)
_CARRIED_BYTES |= dict.fromkeys(words("max min argmax argmin var std var_mean std_mean"), 16)


@_rule(" ".join(_CARRIED_BYTES), _ON_CARDS)
def _reduction(call: KernelCall) -> Scratch:
    """One down long columns, such as a bias's gradient, is shared among blocks that each stage their totals."""
    x, result, dims = call["self"], call.results[0], (call["dim"],) if type(call["dim"]) is int else call["dim"]
    assert result is not None
    held = _converted(call).held if call.name in ("sum", "mean") and not x.dtype.is_floating_point else ()
    held += (x.nbytes,) if call.name == "logsumexp" else ()
    innermost = min(range(len(x.shape)), key=lambda axis: (x.shape[axis] == 1, x.stride[axis]), default=0)
    if not dims or not x.shape or not result.numel or innermost in [axis % len(x.shape) for axis in dims]:
        return Scratch(held)
    columns, vector = result.numel, math.gcd(result.numel, 4)
    across = min(32, 1 << (columns // vector).bit_length() - 1)
    threads = 512 // vector
    each, blocks = x.numel // columns // (threads // across), -(-columns // (vector * across))
    most_blocks = _MULTIPROCESSORS * 2048 // threads
    if each < 256 or blocks > most_blocks:
        return Scratch(held)
    shares = max(min(-(-most_blocks // blocks), -(-each // 16)), -(-each // 256))
    return Scratch(held, (_CARRIED_BYTES[call.name] * columns * shares * across * vector * (shares > 1),))


@_rule("_softmax_backward_data", _ON_CARDS)
def _softmax_backward(call: KernelCall) -> Scratch:
    return Scratch((*_copies(call["output"]), call["output"].nbytes))  # the gradient times the output


@_rule("sort", _ON_CARDS)
def _sort(call: KernelCall) -> Scratch:
    x = call["self"]
    is_in_place = not x.shape or x.shape[-1 if call["dim"] is None else call["dim"]] <= 4096
    return Scratch(passing=(0 if is_in_place else x.nbytes + 16 * x.numel,))


@_rule("embedding_dense_backward", _ON_CARDS)
def _embedding_backward(call: KernelCall) -> Scratch:
    """Many indices are sorted, and their gradients added up in runs of ten."""
    indices, gradient = call["indices"].numel, call["grad_output"]
    runs = (indices // 10 + min(indices, call["num_weights"])) * (indices > 3072)
    return Scratch(_copies(gradient), (runs * gradient.shape[-1] * 4,))


def _cudnn_workspace(call: KernelCall, x: Layout, y: Layout) -> int:
    """Tensor cores want channels last, so cuDNN transposes the input, the output and the weight into its workspace."""
    weight = call["weight"]
    is_product = math.prod(weight.shape[2:]) == 1 and set(call["stride"]) == {1}
    if is_product or weight.shape[1] <= 4 or x.is_channels_last or weight.is_channels_last:
        return 0
    return int(x.nbytes + y.nbytes + weight.nbytes)


def _convolved_copies(call: KernelCall) -> tuple[int, ...]:
    channels_last = call["input"].is_channels_last or call["weight"].is_channels_last
    return _copies(*call.tensors, channels_last=channels_last)


@_rule("convolution", _ON_CARDS)
def _convolution(call: KernelCall) -> Scratch:
    assert call.results[0] is not None
    return Scratch(_convolved_copies(call), (_cudnn_workspace(call, call["input"], call.results[0]),))


@_rule("convolution_backward", _ON_CARDS)
def _convolution_backward(call: KernelCall) -> Scratch:
    """The weight's gradient is a long sum, of which each multiprocessor also keeps a tile."""
    workspace, wanted = _cudnn_workspace(call, call["input"], call["grad_output"]), call["output_mask"]
    for_weight = workspace + min(_PARTIAL_SUMS_BYTES, call["grad_output"].nbytes // 4, workspace)
    return Scratch(_convolved_copies(call), (workspace * wanted[0], for_weight * wanted[1]))


def _summed_queries(query: Layout, block: int) -> int:
    """Fused attention adds up the query's gradient in float32, in blocks of rows."""
    batch, heads, length, width = query.shape
    return batch * heads * _rounded(length, block) * (width + 1) * 4


def _by_token(x: Layout) -> int:
    return 0 if x.is_packed((0, 2, 1, 3)) else x.nbytes


@_rule("_scaled_dot_product_efficient_attention_backward", _ON_CARDS)
def _efficient_backward(call: KernelCall) -> Scratch:
    return Scratch((_by_token(call["grad_out_"]),), (_summed_queries(call["query"], 64),))


@_rule("_scaled_dot_product_flash_attention_backward _scaled_dot_product_cudnn_attention_backward", _ON_CARDS)
def _flash_backward(call: KernelCall) -> Scratch:
    query, key, is_flash = call["query"], call["key"], "flash" in call.name
    groups = query.shape[1] // key.shape[1]
    for_each_head = 2 * key.nbytes * groups * (groups > 1)  # the gradients of shared keys and values
    held = _by_token(call["grad_out"]) * is_flash
    return Scratch((held,), (_summed_queries(query, 128 if is_flash else 1) + for_each_head,))


@_rule("_cudnn_rnn _cudnn_rnn_backward", _ON_CARDS)
def _cudnn_layers(call: KernelCall) -> Scratch:
    x, order = call["input"], (1, 0, 2) if call["batch_first"] and not call["batch_sizes"] else None
    shape = math.prod(x.shape[:-1]), call["hidden_size"], call["num_layers"], 1 + call["bidirectional"]
    sequences = [each for each in (x, call["grad_output"]) if each is not None]
    copies = tuple(each.nbytes for each in sequences if not each.is_packed(order))
    return Scratch(copies, (Layers(call["mode"], *shape, x.dtype.itemsize).cudnn_workspace(),))


# The CPU


def _uses_onednn(call: KernelCall, threads: int) -> bool:
    x, kernel = call["input"], call["weight"].shape[2:]
    is_product = set(kernel[-2:]) == set(call["stride"]) == set(call["dilation"]) == {1}
    is_wide = math.prod(x.shape[:4]) > 20480  # torch leaves out a volume's last axis
    is_large = call["groups"] > 1 or min(kernel[-2:]) > 3 or x.shape[0] > 1 or is_wide
    has_kernel = torch.backends.mkldnn.is_available() and x.dtype is not torch.float64
    return has_kernel and is_large and not (is_product and x.shape[0] < 16 and threads == 1)


def scratch_if_kept_in_onednn(call: KernelCall, card: Card, *, is_cropped: bool) -> Scratch | None:
    """For a volume that is thin, or may be once it is cropped. Torch would unfold it into many times its size."""
    if not card.is_cpu or call.name not in ("convolution", "convolution_backward"):
        return None
    if _uses_onednn(call, card.threads) and not is_cropped:
        return None
    x, weight = call["input"], call["weight"]
    is_usual = x.dtype is torch.float32 and x.numel and not (x.is_channels_last or weight.is_channels_last)
    if len(x.shape) != 5 or not is_usual or set(weight.shape[2:]) == {1} or not torch.backends.mkldnn.is_available():
        return None
    held, passing = _reordered(call, block=16)  # as it may be with AVX-512
    return Scratch((*held, x.nbytes * (not is_cropped)), passing)  # its copy takes the place of a cropped one


def _unfolded(call: KernelCall) -> Scratch:
    """Torch's own convolution copies each patch into a column."""
    y, weight = call["grad_output"] or call.results[0], call["weight"]
    assert y is not None
    is_product = math.prod(weight.shape[2:]) == 1 and set(call["stride"]) == {1}
    if len(weight.shape) == 5 and call["grad_output"] is not None and call["output_mask"][0]:
        is_product = False  # a volume's gradient goes through columns all the same
    positions = call["input"] if call["transposed"] else y
    columns = positions.nbytes // max(positions.shape[1], 1) * math.prod(weight.shape[1:])
    return Scratch(_convolved_copies(call), (columns * (not is_product),))


def _reordered(call: KernelCall, block: int = 8) -> Scratch:
    """oneDNN computes in blocks of channels, so it copies the input into that form, and the result back."""

    def blocked(x: Layout) -> int:
        return x.nbytes // max(x.shape[1], 1) * _rounded(x.shape[1], block)

    x, weight, gradient = call["input"], call["weight"].nbytes, call["grad_output"]
    if x.is_channels_last or call["weight"].is_channels_last:
        return Scratch(_convolved_copies(call), (2 * weight,))
    source = blocked(x) * (x.shape[1] > 3)
    is_strided = max(call["stride"]) > 1
    if gradient is None:
        assert call.results[0] is not None
        result = blocked(call.results[0]) * (1 + (is_strided and call["transposed"]))
        return Scratch(_convolved_copies(call), (source + weight, result))
    # The input's own gradient does not read it. Its share is left where blocks of 16 would pad the channels further.
    if not any(call["output_mask"][1:]) and x.shape[1] % 16 == gradient.shape[1] % 16 == 0:
        source = 0
    of_input = blocked(x) * (1 + (is_strided and not call["transposed"])) * call["output_mask"][0]
    return Scratch(_convolved_copies(call), (blocked(gradient) + source, weight, max(of_input - weight, 0)))


@_rule("native_batch_norm_backward", _ON_CPU)
def _batch_norm_backward(call: KernelCall) -> Scratch:
    return Scratch(passing=(call["input"].nbytes * call["output_mask"][0],))


@_rule("mkldnn_rnn_layer mkldnn_rnn_layer_backward", _ON_CPU)
def _onednn_layer(call: KernelCall) -> Scratch:
    length, rows, _ = call["input"].shape
    weights = sum(each.nbytes for each in call.tensors[1:3]) * (2 if call.name.endswith("backward") else 1)
    sequences = [each for each in (call["input"], call["grad_output"]) if each is not None]
    return Scratch(_copies(*sequences), (weights + onednn_gates(length, rows, call["hidden_size"]),))
