"""Ways to train, written for one device. Each returns what must come out the same when its work is split.

Run as a script, this file runs them all and saves the outcomes, so that one set of ranks serves every test.
"""

import pickle
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from support import plain
from torch import nn
from torch.utils.checkpoint import checkpoint

from abreast._split.session import Session

BATCH = 7


class Scenario(NamedTuple):
    function: object
    tolerance: float
    gathers: bool


SCENARIOS = {}


def scenario(tolerance=1e-9, gathers=False):
    return lambda function: SCENARIOS.setdefault(function.__name__, Scenario(function, tolerance, gathers)).function


def mlp(inputs=4, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, outputs))


def conv_net():
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))


def state(model):
    return {"state": dict(model.state_dict()), "grads": [weight.grad for weight in model.parameters()]}


def train(model, loss_at, steps=3, before_step=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)
    losses = []
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_at(step)
        loss.backward()
        before_step()
        optimizer.step()
        losses.append(loss.item())
    return {"losses": losses, **state(model)}


def classify(model, *shape):
    return F.cross_entropy(model(torch.randn(*shape)), torch.randint(3, shape[:1]))


@scenario()
def batch_norm():
    model = conv_net()
    trained = train(model, lambda step: classify(model, BATCH, 2, 4, 4))
    return trained, model.eval()(torch.randn(BATCH, 2, 4, 4)).sum(0)


@scenario()
def batches_smaller_than_the_ranks():
    model = conv_net()
    return train(model, lambda step: classify(model, [2, 3, 5, 2][step], 2, 4, 4), steps=4)


@scenario()
def last_batch_of_one():
    model = mlp()
    return train(model, lambda step: classify(model, [200, 1, 200][step], 4))


@scenario(tolerance=3e-2)
def batch_norm_in_bfloat16():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh()).bfloat16()
    return train(model, lambda step: model(torch.randn(BATCH, 2, 6, 6).bfloat16() + 3).square().mean())


@scenario(tolerance=3e-2)
def autocast():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), mlp(64)).float()

    def loss_at(step):
        with torch.autocast(torch.get_default_device().type, torch.bfloat16):
            return F.cross_entropy(model(torch.randn(BATCH, 2, 6, 6).float()), torch.randint(3, (BATCH,)))

    return train(model, loss_at)


@scenario()
def unused_parameters():
    heads = nn.ModuleList([mlp(), mlp(), mlp()])
    return train(heads, lambda step: classify(heads[step % 2], BATCH, 4))


@scenario()
def shared_parameters():
    words, body, head = model = nn.ModuleList([nn.Embedding(11, 4), mlp(4, 4), nn.Linear(4, 11, bias=False)])
    head.weight = words.weight

    def loss_at(step):
        tokens = torch.randint(11, (BATCH, 5))
        logits = head(body(body(words(tokens))))
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0)

    return train(model, loss_at)


@scenario()
def several_backward_passes():
    model = mlp()

    def loss_at(step):
        classify(model, BATCH, 4).backward()
        output = model(torch.randn(BATCH + 1, 4))
        output.square().mean().backward(retain_graph=True)
        return output.abs().sum() + sum(weight.square().sum() for weight in model.parameters())

    return train(model, loss_at)


@scenario()
def gradients_that_are_zeroed_in_place():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    classify(model, BATCH, 4).backward()
    held = [weight.grad for weight in model.parameters()]
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)
        classify(model, BATCH, 4).backward()
        optimizer.step()
    return held, state(model)


@scenario()
def large_gradients():
    model = nn.Sequential(nn.Linear(4, 800), nn.Linear(800, 800), nn.Tanh(), nn.Linear(800, 3))
    return train(model, lambda step: classify(model, BATCH, 4) / 100, steps=2)


@scenario()
def two_optimizers():
    maker, critic = both = nn.ModuleList([mlp(2, 4), mlp(4, 1)])
    optimizers = [torch.optim.Adam(part.parameters(), 0.01) for part in both]
    for _ in range(3):
        fake = maker(torch.randn(BATCH, 2))
        optimizers[1].zero_grad()
        (F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(torch.randn(BATCH, 4))).mean()).backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        optimizers[0].step()
    return state(both)


@scenario()
def clipping():
    model, norms = mlp(), []
    trained = train(
        model,
        lambda step: classify(model, BATCH, 4),
        before_step=lambda: norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01)),
    )
    return trained, norms


@scenario(tolerance=1e-5)
def grad_scaler_with_an_overflow_in_the_last_row():
    model = nn.Linear(4, 3).float()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler, scales = torch.amp.GradScaler(torch.get_default_device().type, growth_interval=2), []
    for step in range(4):
        x = torch.randn(BATCH, 4).float()
        x[-1] *= 1e30 if step == 1 else 1
        optimizer.zero_grad()
        scaler.scale(model(x).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    assert scales[1] < scales[0]
    return scales, state(model)


def _checkpointed(reentrant):
    first, block, last = model = nn.ModuleList([mlp(4, 4), nn.Sequential(mlp(4, 4), nn.BatchNorm1d(4)), mlp()])

    def forward(x):
        x = first(x)
        for _ in range(2):
            x = checkpoint(block, x, use_reentrant=reentrant)
        return last(x)

    return train(model, lambda step: classify(forward, BATCH, 4))


@scenario()
def checkpointing():
    return _checkpointed(reentrant=False)


@scenario()
def reentrant_checkpointing():
    return _checkpointed(reentrant=True)


@scenario()
def autograd_grad():
    model = mlp()
    gradients = torch.autograd.grad(classify(model, BATCH, 4), list(model.parameters()))
    with torch.no_grad():
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight -= 0.1 * gradient
    return gradients, state(model)


@scenario()
def gradient_through_a_step():
    model = mlp()

    def loss_at(step):
        weights = dict(model.named_parameters())
        gradients = torch.autograd.grad(classify(model, BATCH, 4), list(weights.values()), create_graph=True)
        stepped = {name: weights[name] - 0.1 * gradient for name, gradient in zip(weights, gradients, strict=True)}
        return classify(lambda x: torch.func.functional_call(model, stepped, x), BATCH, 4)

    return train(model, loss_at)


@scenario()
def gradient_penalty():
    critic = nn.Sequential(nn.Conv2d(2, 4, 3), nn.LeakyReLU(0.2), nn.Flatten(), mlp(16, 1))

    def loss_at(step):
        x = torch.randn(BATCH, 2, 4, 4, requires_grad=True)
        score = critic(x)
        (slope,) = torch.autograd.grad(score, x, torch.ones_like(score), create_graph=True)
        return score.mean() + (slope.flatten(1).norm(dim=1) - 1).square().mean()

    return train(critic, loss_at)


@scenario()
def hooks_see_whole_gradients():
    model, seen = mlp(), []
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    model[2].weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.norm().item()))

    def loss_at(step):
        classify(model, BATCH, 4).backward()
        return classify(model, BATCH, 4)

    return train(model, loss_at), seen


@scenario()
def random_draws():
    model = mlp(4, 6)

    def loss_at(step):
        mean, spread = model(torch.randn(BATCH, 4)).chunk(2, 1)
        return (mean + spread * torch.randn_like(spread) + torch.empty_like(mean).uniform_()).square().mean()

    return train(model, loss_at), torch.rand(3)


@scenario()
def dropout():
    model = nn.Sequential(nn.Conv1d(2, 4, 1), nn.Dropout1d(0.3), nn.Flatten(), mlp(12, 8), nn.Dropout(0.5), mlp(8))
    return train(model, lambda step: classify(model, BATCH, 2, 3)), torch.rand(3)


@scenario(gathers=True)
def contrastive_loss():
    model = mlp()
    return train(
        model,
        lambda step: F.cross_entropy(model(torch.randn(20, 4)) @ model(torch.randn(20, 4)).T, torch.arange(20)),
    )


@scenario(gathers=True)
def large_gather():
    return mlp(4, 3000)(torch.randn(BATCH, 4)).cumsum(0)


@scenario()
def recurrent():
    lstm, head = model = nn.ModuleList([nn.LSTM(4, 5, 2, bidirectional=True), mlp(10)])
    return train(model, lambda step: head(lstm(torch.randn(3, BATCH, 4))[0]).square().mean())


@scenario(tolerance=1e-4)
def fused_kernels_in_float32():
    attend = nn.TransformerEncoderLayer(16, 2, 8, dropout=0.0, batch_first=True)
    model = nn.ModuleList([attend, nn.LSTM(16, 4, batch_first=True)]).float()
    return train(model, lambda step: model[1](attend(torch.randn(3 + step, 5, 16).float()))[0].square().mean())


@scenario()
def metrics():
    with torch.inference_mode():
        logits = mlp()(torch.randn(BATCH, 4))
        correct = (logits.argmax(1) == torch.randint(3, (BATCH,))).sum()
        figures = correct, logits.max(), logits.std(0), logits.norm(), logits.isfinite().all(), logits.mean()
    return [figure.tolist() for figure in figures]


class Outcome(NamedTuple):
    result: object
    split_share: float
    gathers: int


def run(name, device="cpu"):
    tally = Session.current and Session.current.tally
    before = (tally.split_work, tally.whole_work.total(), tally.gathers.total()) if tally else None
    dtype = torch.get_default_dtype()
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device(device), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            result = SCENARIOS[name].function()
    finally:
        torch.set_default_dtype(dtype)
    if not tally:
        return Outcome(result, 0, 0)
    split, whole = tally.split_work - before[0], tally.whole_work.total() - before[1]
    gathers = tally.gathers.total() - before[2]
    return Outcome(plain(result), split / (split + whole), gathers)


if __name__ == "__main__":
    outcomes = {name: tuple(run(name, sys.argv[1])) for name in SCENARIOS}
    Path("outcomes.pickle").write_bytes(pickle.dumps(outcomes))
