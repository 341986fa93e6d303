"""Calls of the operators that only a card runs, for meta tensors or for a card.

`cuda_calls.jsonl` was recorded on one NVIDIA H200 with torch 2.11.0+cu130 and cuDNN 9.19, from training steps of a
DDPM UNet, a ResNet-50, a GPT and a transformer encoder at batch 7. It keeps each distinct call that has an activation.
"""

import contextlib
import json
import re
from pathlib import Path

import torch
from rule_coverage import noting_rules
from support import split, splitting
from torch.utils._pytree import tree_leaves, tree_map_only

from abreast import _torch
from abreast._base.geometry import Cut

aten = torch.ops.aten
BATCH = 7
RECORDED = [json.loads(line) for line in Path(__file__).with_suffix(".jsonl").read_text().splitlines()]
_TENSOR = re.compile(r"(\w+)(\[[\d, ]*\])(\[[\d, ]*\])?( cpu)?")


def batch_axis(tensor):
    """No other length in the recording is a multiple of 7, but for the sides of one convolution's kernel."""
    lengths = tensor.shape[:2] if tensor.dim() == 4 else tensor.shape
    return next((axis for axis, length in enumerate(lengths) if length and length % BATCH == 0), None)


def recorded_call(record, device):
    def parse(text):
        if not (match := _TENSOR.fullmatch(text)):
            return getattr(torch, text.removeprefix("torch."))
        dtype, size = getattr(torch, match[1]), json.loads(match[2])
        stride = json.loads(match[3]) if match[3] else torch.empty(size, device="meta").stride()
        extent = 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
        memory = torch.rand(max(extent, 1), device="cpu" if match[4] else device)
        return (memory > 0.5 if dtype is torch.bool else memory.to(dtype)).as_strided(size, stride)

    _, name, overload = record["op"].split(".")
    args, kwargs = tree_map_only(str, parse, (record["args"], record["kwargs"]))
    return getattr(getattr(aten, name), overload), args, kwargs


def by_examples(tensor, parts):
    axis = batch_axis(tensor)
    if axis is None or 0 in tensor.stride():
        return tensor
    return split(tensor, axis, [bound * tensor.shape[axis] // BATCH for bound in Cut.even(BATCH, parts).bounds])


def _attention(op, **options):
    def call(make, dropout):
        inputs = [make(BATCH, 2, 16, 64, dtype=torch.bfloat16) for _ in range(3)]
        return op(*inputs, dropout_p=dropout, **options)[0]

    return call


def _rnn(batch_first):
    def call(make, dropout):
        x = make(*((BATCH, 3, 4) if batch_first else (3, BATCH, 4)))
        layer = torch.nn.LSTM(4, 4, batch_first=batch_first, device=x.device)
        with torch.no_grad():
            weights = [weight.copy_(make(*weight.shape)) for weight in layer.parameters()]
        options = 2, 4, 0, 1, batch_first, 0.0, True, False, [], None
        buffer = weights[0].detach() if x.is_meta else None  # the meta kernel does not make one
        return aten._cudnn_rnn(x, weights, 4, buffer, make(1, BATCH, 4), make(1, BATCH, 4), *options)[:3]

    return call


def _batch_norm(training):
    def call(make, dropout):
        running = [make(3).detach().exp() for _ in range(2)]
        result = aten.cudnn_batch_norm(make(BATCH, 3, 2, 2), make(3), make(3), *running, training, 0.1, 1e-5)[0]
        return result, *running

    return call


# Each takes a maker of inputs and a dropout rate, and is run forward and backward.
FUSED = {
    "flash attention": _attention(aten._scaled_dot_product_flash_attention),
    "efficient attention": _attention(
        aten._scaled_dot_product_efficient_attention, attn_bias=None, compute_log_sumexp=True
    ),
    "cudnn attention": _attention(aten._scaled_dot_product_cudnn_attention, attn_bias=None, compute_log_sumexp=True),
    "lstm": _rnn(batch_first=False),
    "lstm, batch first": _rnn(batch_first=True),
    "lstm cell": lambda make, _: aten._thnn_fused_lstm_cell(
        make(BATCH, 8), make(BATCH, 8), make(BATCH, 2), make(8), make(8)
    )[:2],
    "gru cell": lambda make, _: aten._thnn_fused_gru_cell(
        make(BATCH, 6), make(BATCH, 6), make(BATCH, 2), make(6), make(6)
    )[0],
    "batch norm": _batch_norm(training=True),
    "batch norm in eval mode": _batch_norm(training=False),
    "instance norm": lambda make, _: aten.cudnn_batch_norm(
        make(1, BATCH, 2, 2), make(BATCH), make(BATCH), None, None, True, 0.1, 1e-5
    )[0],
    "dropout": lambda make, dropout: aten.native_dropout(make(BATCH, 4), dropout, True)[0],
    "mask": lambda make, dropout: (x := make(BATCH, 4)) * torch.empty_like(x).bernoulli_(1 - dropout),
    "grid": lambda make, _: aten.cudnn_grid_sampler(
        make(BATCH, 2, 3, 3), aten.cudnn_affine_grid_generator(make(BATCH, 2, 3), BATCH, 2, 3, 3)
    ),
}


def run_fused(name, device, parts=None, dropout=0.0):
    """The results, and the gradients of the inputs."""
    leaves = []

    def make(*shape, dtype=torch.float32):
        leaves.append(torch.randn(shape, dtype=dtype, device=device, requires_grad=True))
        return by_examples(leaves[-1], parts) if parts else leaves[-1]

    torch.manual_seed(0)
    results = tree_leaves(FUSED[name](make, dropout))
    loss = sum(result.float().sin().sum() for result in results)
    return results, torch.autograd.grad(loss, leaves, allow_unused=True)


def _rnn_backward(x, weights, stride, buffer, hx, cx, *others):
    return torch.empty_like(x), torch.empty_like(hx), torch.empty_like(cx), list(map(torch.empty_like, weights))


def _gru_cell_backward(grad, workspace, has_bias):
    rows, gates = len(grad), 3 * grad.shape[1]
    return tuple(map(grad.new_empty, [(rows, gates), (rows, gates), grad.shape, (gates,), (gates,)]))


_SHAPES = {
    "batch_norm_update_stats": lambda x, mean, *_: (x if mean is None else mean).new_empty(2, x.shape[1]).unbind(),
    "_cudnn_rnn_backward": _rnn_backward,
    "_thnn_fused_gru_cell": lambda gates, hidden, hx, *_: (
        torch.empty_like(hx),
        hx.new_empty(len(hx), 5 * hx.shape[1]),
    ),
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "cudnn_grid_sampler": lambda x, grid: x.new_empty(*x.shape[:2], *grid.shape[1:3]),
    "cudnn_grid_sampler_backward": lambda x, grid, grad: (torch.empty_like(x), torch.empty_like(grid)),
    "cudnn_affine_grid_generator": lambda theta, n, c, h, w: theta.new_empty(n, h, w, 2),
    "cudnn_affine_grid_generator_backward": lambda grad, n, c, h, w: grad.new_empty(n, 2, 3),
}


@contextlib.contextmanager
def on_meta(parts):
    """A session, with shapes supplied for the operators that have no meta kernel."""
    with torch.library._scoped_library("aten", "IMPL") as library, splitting(parts) as session:
        for name, shapes in _SHAPES.items():
            if not getattr(aten, name).default.has_kernel_for_dispatch_key(torch._C.DispatchKey.Meta):
                library.impl(name, shapes, "Meta")
        with _torch.not_intercepting():
            yield session


def run_recorded(record, device, parts):
    op, args, kwargs = recorded_call(record, device)
    args = tree_map_only(torch.Tensor, lambda tensor: by_examples(tensor, parts), args)
    with _torch.beneath_autograd():  # where they were recorded. Above it, a CPU build spells some in other operators.
        return op(*args, **kwargs)


def needs_its_forward(record):
    """A fused attention's backward takes seeds that are each device's own. `FUSED` runs those."""
    return "attention_backward" in record["op"]


def rules_run_on_meta():
    ran = set()
    with on_meta(2), noting_rules(ran):
        for name in FUSED:
            run_fused(name, "meta", 2, dropout=0.1)
        for record in RECORDED:
            if not needs_its_forward(record):
                run_recorded(record, "meta", 2)
    return ran
