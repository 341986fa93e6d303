"""Programs for a real card. `card_cases.py GROUP OUT` runs a group of them, under plain Python or `abreast run`.

Each returns what must come out the same either way. One that raises is recorded as its traceback, and the rest go on.
"""

import functools
import sys
import traceback
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

import abreast
from abreast._split.session import Session

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("split/models", "replay")]

import published
from loops import REPLAYED
from table import IRREGULAR, MOSTLY_SPLIT


def trained(model, loss_of_batch, steps=3, optimizer=None):
    optimizer, losses = optimizer or torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9), []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(loss := loss_of_batch())
        loss.backward()
        optimizer.step()
    return losses, list(model.state_dict().values())


def of_model(build):
    with torch.device("cuda"):
        return trained(*build())


def of_loop(loop):
    with torch.device("cuda"):
        return list(loop())


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 32)).cuda()


def batch(*size):
    return torch.randn(size or (12, 32), device="cuda")


def fused_adamw_with_clipping():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3, fused=True)
    optimizer.register_step_pre_hook(lambda *_: (nn.utils.clip_grad_norm_(model.parameters(), 0.1), None)[1])
    return trained(model, lambda: model(batch()).square().mean(), 6, optimizer)


def gradients_that_the_script_keeps():
    model, kept = mlp(), []
    for step in range(6):
        model.zero_grad()
        model(batch()).square().mean().backward()
        kept += [model[3].weight.grad] * (step % 2)
    return kept


def recurrent_decoder(is_mixed=False):
    model = nn.GRU(32, 32, 2, batch_first=True).cuda()

    @torch.autocast("cuda", enabled=is_mixed)
    def loss():
        y, state = batch(12, 1, 32), None
        for _ in range(5):
            y, state = model(y, state)
        return y.square().mean()

    return trained(model, loss)


def ctc():
    model, targets = mlp()[0], torch.randint(1, 64, (6, 4), device="cuda")
    return trained(
        model, lambda: F.ctc_loss(model(batch(6, 9, 32)).log_softmax(2).transpose(0, 1), targets, [9] * 6, [4] * 6)
    )


def compiled():
    model = mlp()
    forward = torch.compile(lambda x: model(x) + torch.arange(32, device=x.device))
    return trained(model, lambda: forward(batch()).square().mean() / 100, 5)


def own_cuda_graph():
    """Its input is split, and the model is also used between replays."""
    model, encoder, graph, stream = mlp(), mlp().eval(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), encoder(batch()).detach()

    def step():
        optimizer.zero_grad()
        (y := model(x)).square().mean().backward()
        optimizer.step()
        return y.detach()

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        y = step()
    seen = []
    for _ in range(3):
        with torch.no_grad():
            x.copy_(encoder(batch()))
            graph.replay()
            seen += [y.clone(), model(batch())]
    return seen


def graphed_layer():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32)).cuda()
    torch.cuda.make_graphed_callables(model[1], (batch().requires_grad_(),))
    return trained(model, lambda: model(batch()).square().mean())


def dropout():
    model = nn.Sequential(mlp(), nn.Dropout(0.5))
    return trained(model, lambda: model(batch()).square().mean())


def attention_with_dropout(backend):
    layer = nn.Linear(32, 3 * 64).cuda()
    with sdpa_kernel(backend), torch.autocast("cuda", torch.bfloat16):
        y = F.scaled_dot_product_attention(*layer(batch(6, 2, 64, 32)).chunk(3, -1), dropout_p=0.5)
    return y, torch.autograd.grad(y.float().square().mean(), layer.weight)


def autocast_with_a_scaler():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 4, 1))
    model.to("cuda", memory_format=torch.channels_last)
    optimizer, scaler = torch.optim.AdamW(model.parameters(), eps=1e-2, fused=True), torch.amp.GradScaler()
    for _ in range(6):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = model(batch(6, 3, 8, 8)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return list(model.state_dict().values())


def liger():
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss, LigerLayerNorm, LigerRMSNorm

    body = nn.Sequential(nn.Linear(32, 64), LigerRMSNorm(64), nn.Linear(64, 64), LigerLayerNorm(64))
    model, targets = nn.ModuleList([body, nn.Linear(64, 50)]).cuda(), torch.randint(50, (12,), device="cuda")
    targets[:4] = -100
    return trained(model, lambda: LigerFusedLinearCrossEntropyLoss()(model[1].weight, body(batch()), targets))


def bitsandbytes():
    from bitsandbytes.nn import Linear4bit

    model = nn.Sequential(nn.Linear(32, 64), Linear4bit(64, 64, bias=False), nn.Linear(64, 8)).cuda()
    return trained(model, lambda: model(batch()).square().mean())[0]


def _by_name(*cases):
    return {case.__name__: case for case in cases}


_ATTENTIONS = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION
GROUPS = {
    "models": {build.__name__: functools.partial(of_model, build) for build in MOSTLY_SPLIT + IRREGULAR},
    "features": _by_name(
        *(fused_adamw_with_clipping, gradients_that_the_script_keeps, recurrent_decoder, ctc, dropout, compiled),
        *(graphed_layer, own_cuda_graph),
    ),
    "replay": {
        **{loop.__name__: functools.partial(of_loop, loop) for loop in REPLAYED},
        **{build.__name__: functools.partial(of_model, build) for build in (published.gpt2, published.resnet)},
    },
    "narrow": {
        **_by_name(autocast_with_a_scaler, liger, bitsandbytes),
        "recurrent decoder under autocast": functools.partial(recurrent_decoder, is_mixed=True),
        **{f"dropout in {each.name}": functools.partial(attention_with_dropout, each) for each in _ATTENTIONS},
    },
}


def outcome_of(case):
    """Its results on the CPU, or its traceback, and how much work was split and replayed."""
    tally = Session.current and Session.current.tally
    before = tally and tally.counts()
    torch.manual_seed(0)
    try:
        results = tree_map_only(torch.Tensor, lambda each: abreast.whole(each.detach()).cpu(), case())
    except Exception:
        results = traceback.format_exc(-8)
    added = tally and tally.since(before)
    return results, added and {"split": added.split_work, "replayed": added.replayed_work}


if __name__ == "__main__":
    group, out = sys.argv[1:]
    warnings.simplefilter("ignore")
    torch.set_default_dtype(torch.float32 if group == "narrow" else torch.float64)
    torch.backends.cudnn.allow_tf32 = False
    torch.save({name: outcome_of(case) for name, case in GROUPS[group].items()}, out)
