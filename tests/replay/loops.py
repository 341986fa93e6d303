"""Training loops that a naive replay would get wrong. Each yields all that it sees, and knows nothing of abreast."""

import contextlib
import copy
import functools
import itertools
import random

import numpy
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

STEPS = 7
LATE = 4  # by which step the calls are being replayed
REPLAYED, NOT_REPLAYED = [], {}  # the second maps a loop to words of the report's reason


def replayed(loop):
    REPLAYED.append(loop)
    return loop


def not_replayed(reason):
    return lambda loop: NOT_REPLAYED.setdefault(loop, reason)


class Net(nn.Module):
    def __init__(self, *middle, forward=None):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh())
        self.head, self.other = nn.Linear(8, 2), nn.Linear(8, 2)
        self.how, self.gain, self.calls = forward, 1.0, 0

    def forward(self, x):
        return self.head(self.body(x) * self.gain) if self.how is None else self.how(self, x)


def steps_of(*models, steps=STEPS, zero=None):
    """Yield each step's number and batch, and step an optimizer in between."""
    optimizer = torch.optim.SGD([each for model in models for each in model.parameters()], 0.05, momentum=0.9)
    for step in range(steps):
        (zero or optimizer.zero_grad)()
        yield step, torch.randn(6, 4)
        optimizer.step()


def train(model, late=lambda: None, **options):
    for step, x in steps_of(model, **options):
        if step == LATE:
            late()
        (loss := model(x).square().mean()).backward()
        yield loss
    yield model.state_dict(), [each.grad for each in model.parameters()], torch.rand(2), torch.rand(2, device="cpu")


# Layers


@replayed
def batch_norm_and_dropout():
    yield from train(Net(nn.BatchNorm1d(8), nn.Dropout(0.3)))


@replayed
def attention_with_dropout():
    def forward(net, x):
        heads = net.body(x).view(-1, 1, 2, 4)
        return net.head(F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.2).flatten(1))

    yield from train(Net(forward=forward))


@replayed
def drop_path_and_noise():
    def forward(net, x):
        hidden = net.body(x)
        return net.head(hidden * hidden.new_empty(len(x), 1).bernoulli_(0.8) + torch.randn_like(hidden))

    yield from train(Net(forward=forward))


@replayed
def rows_that_meet():
    yield from train(Net(forward=lambda net, x: net.head(net.body(x).cumsum(0)) @ net.other(net.body(x)).T))


@replayed
def spectral_norm():
    yield from train(Net(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))))


@replayed
def checkpoint_within():
    yield from train(
        Net(nn.Dropout(0.3), forward=lambda net, x: net.head(checkpoint(net.body, x, use_reentrant=False)))
    )


@replayed
def one_picture_cut_through():
    model = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.GroupNorm(1, 2), nn.Tanh(), nn.Conv2d(2, 1, 3, padding=1))
    for _ in steps_of(model):
        (loss := model(torch.randn(1, 1, 32, 32)).square().mean()).backward()
        yield loss
    yield model.state_dict()


@replayed
def children_of_what_is_not_one_graph():
    yield from train(Net(nn.Linear(8, 8), nn.BatchNorm1d(8, momentum=None), nn.Linear(8, 8)))


# What changes between calls


@replayed
def hook_added_late():
    model = Net()
    yield from train(model, lambda: model.body.register_forward_hook(lambda module, inputs, output: output / 2))


@replayed
def attribute_changed_late():
    model = Net()
    yield from train(model, lambda: setattr(model, "gain", 0.5))


@replayed
def layer_frozen_late():
    model = Net()
    yield from train(model, lambda: model.head.requires_grad_(False))


@replayed
def layer_replaced_late():
    model = Net()
    yield from train(model, lambda: setattr(model, "head", nn.Linear(8, 3)))


@replayed
def weight_moved_late():
    model = Net()
    yield from train(model, lambda: setattr(model.head.weight, "data", model.head.weight.data * 2), steps=9)


@replayed
def weight_written_through_data():
    model = Net()
    yield from train(model, lambda: model.head.weight.data.clamp_(-0.1, 0.1))


@replayed
def checkpoint_loaded_late():
    model = Net(nn.BatchNorm1d(8))
    yield from train(model, functools.partial(model.load_state_dict, copy.deepcopy(model.state_dict())))


@replayed
def cache_cleared_late():
    gains = [1.0]
    gain = functools.cache(lambda: gains[-1])
    model = Net(forward=lambda net, x: net.head(net.body(x) * gain()))
    gains.append(2.0)
    yield from train(model, lambda: (gains.append(3.0), gain.cache_clear()))


@replayed
def lengths_that_vary():
    model = Net()
    for step, _ in steps_of(model, steps=12):
        (loss := model(torch.randn(6, 2 + step % 3, 4)).square().mean()).backward()
        yield loss
    yield model.state_dict()


@replayed
def branch_on_the_input():
    model = Net(forward=lambda net, x: net.head(net.body(x)) if x.sum() > 0 else net.other(net.body(x)))
    for step, x in steps_of(model, steps=10):
        (loss := model(x.abs() * (-1) ** (step // 3)).square().mean()).backward()
        yield loss
    yield model.state_dict()


@replayed
def results_stored_on_the_module():
    def forward(net, x):
        net.features = net.body(x)
        return net.head(net.features)

    model = Net(forward=forward)
    for _, x in steps_of(model):
        (model(x).sum() + model.features.square().sum()).backward()
        yield model.features
    yield model.state_dict()


@not_replayed("keeps changing")
def number_that_is_annealed():
    model = Net(forward=lambda net, x: F.linear(x, net.body[0].weight) * net.gain)
    for _, x in steps_of(model, steps=11):
        model.gain *= 0.9
        (loss := model(x).square().mean()).backward()
        yield loss


def write_to_a_tensor_that_is_marked_as_static():
    total = torch.zeros(8)
    torch._dynamo.mark_static_address(total, guard=True)
    yield from train(Net(forward=lambda net, x: net.head(net.body(x) + total.add_(0.1).clone())))


@not_replayed("Dynamo cannot trace it")
def numpy_draw():
    numpy.random.seed(0)
    yield from train(Net(forward=lambda net, x: F.linear(x, net.body[0].weight) * numpy.random.uniform()))


@not_replayed("Python's own generator")
def python_draw():
    chance = random.Random(0)
    yield from train(Net(forward=lambda net, x: F.linear(x, net.body[0].weight) * chance.random()))


@not_replayed("Dynamo cannot trace it")
def backward_that_reads_a_schedule():
    class Reversed(torch.autograd.Function):
        factor = -1.0
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: Reversed.factor * gradient)

    model = Net(forward=lambda net, x: Reversed.apply(F.linear(x, net.body[0].weight)))
    yield from train(model, lambda: setattr(Reversed, "factor", -2.0))


# Autograd


@replayed
def two_losses_and_accumulation():
    model = Net()
    for _, x in steps_of(model):
        scores = model(x)
        scores.square().mean().backward(retain_graph=True)
        scores.abs().mean().backward()
        model(x.flip(1)).sum().backward()
        yield scores
    yield model.state_dict()


@replayed
def second_derivative_now_and_then():
    model = Net(nn.Dropout(0.2))
    for step, x in steps_of(model):
        scores = model(x.requires_grad_())
        slope = torch.autograd.grad(scores.sum(), x, create_graph=True)[0] if step % 3 == 2 else x
        (scores.square().mean() + slope.square().sum()).backward()
        yield x.grad
    yield model.state_dict()


def _with_features(net, x):
    features = net.body(x)
    return net.head(features), features


@replayed
def gradient_of_one_output_for_another():
    model = Net(forward=_with_features)
    for step, x in steps_of(model, steps=8):
        scores, features = model(x)
        if step == LATE:
            features.retain_grad()
        if step == LATE + 1:
            features.register_hook(lambda gradient: gradient * 3)
        if step == LATE + 2:
            yield torch.autograd.grad(scores.sum(), features, retain_graph=True)
        (scores.square().mean() + features.mean()).backward()
        yield features.grad if step == LATE else None
    yield model.state_dict()


@replayed
def penalty_on_the_slope_between_two_outputs():
    model = Net(nn.Linear(8, 8), forward=lambda net, x: (net.head((style := net.body(x)).sin()).tanh(), style))
    for step, x in steps_of(model):
        sample, style = model(x.requires_grad_())
        slopes = torch.autograd.grad(sample, [style, x][: 1 + step % 2], torch.randn(6, 2), create_graph=True)
        (loss := sample.square().mean() + sum(each.square().sum() for each in slopes)).backward()
        yield loss
    yield model.state_dict()


@replayed
def unused_head():
    model = Net(forward=lambda net, x: (net.head(features := net.body(x)), net.other(features)))
    for step, x in steps_of(model, steps=9):
        model(x)[step % 3 == 0].square().mean().backward()
        yield model.other.weight.grad is None
    yield model.state_dict()


@replayed
def results_and_gradients_that_are_kept():
    model, kept = Net(), []
    for _, x in steps_of(model):
        first, second = model(x), model(x.flip(1))
        (first - 2 * second).square().mean().backward()
        kept += [first.detach(), model.head.weight.grad, model.body[0].bias.grad[:2]]
    yield kept


@replayed
def gradients_that_are_zeroed_and_clipped():
    model = Net()
    for _, x in steps_of(model, zero=functools.partial(model.zero_grad, set_to_none=False)):
        model(x).square().mean().backward()
        yield nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    yield model.state_dict()


@replayed
def hooks_on_weights():
    model, seen = Net(), []

    def add_hooks():
        model.head.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        model.head.bias.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))

    yield from train(model, add_hooks)
    yield seen


@replayed
def outputs_that_are_views():
    model = Net(forward=lambda net, x: (scores := net.head(net.body(x)), scores.detach()[:, 0], x.t()))
    for _, x in steps_of(model):
        scores, column, turned = model(x)
        scores.sum().backward()
        column.mul_(2)
        turned.zero_()
        yield scores, x


@replayed
def errors_of_autograd():
    model = Net(forward=lambda net, x: net.head(net.body(x)).exp())
    for step, x in steps_of(model, steps=8):
        loss = (scores := model(x)).sum()
        if step == LATE:
            scores.detach().zero_()
        if step == LATE + 1:
            x.zero_()
        if step == LATE + 2:
            loss.backward()
        try:
            loss.backward()
        except RuntimeError as error:
            yield str(error)[:40]
            model.zero_grad()
    yield model.state_dict()


@replayed
def two_models_in_turn():
    generator, critic = Net(), nn.Sequential(nn.Linear(2, 8), nn.LeakyReLU(), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(critic.parameters(), eps=1e-3)
    for _, x in steps_of(generator):
        made = generator(x)
        optimizer.zero_grad()
        (critic(made.detach()) - critic(x[:, :2])).mean().backward()
        optimizer.step()
        critic(made).mean().backward()
    yield generator.state_dict(), critic.state_dict()


@replayed
def submodules_called_from_the_loop():
    model = Net(nn.Linear(8, 8))
    for _, x in steps_of(model):
        hidden = model.body(x)
        (loss := model.head(hidden).mean() + model.other(hidden + 1).square().mean()).backward()
        yield loss
    yield model.state_dict()


@replayed
def more_calls_than_have_buffers():
    model = Net()
    for _, x in steps_of(model, steps=4):
        sum(model(x + shift).square().mean() for shift in range(6)).backward()
    yield model.state_dict()


@replayed
def evaluation_and_denoising():
    model = Net(nn.BatchNorm1d(8), nn.Dropout(0.1))
    for mode, (_, x) in zip(itertools.cycle([torch.no_grad, torch.inference_mode]), steps_of(model, steps=4)):
        model.train()(x).square().mean().backward()
        with mode():
            for _ in range(4):
                x = x - 0.1 * model.eval()(x).repeat(1, 2)
                yield x


@replayed
def checkpoint_around():
    model = Net(nn.Dropout(0.2))
    for step, x in steps_of(model):
        through = functools.partial(checkpoint, model, use_reentrant=step % 2 == 0) if step >= 3 else model
        (loss := through(x.requires_grad_()).square().mean()).backward()
        yield loss
    yield model.state_dict()


def under_autocast():
    """With rounding, so it is compared with the ordinary path."""
    model = Net(nn.BatchNorm1d(8)).float()
    kind = model.head.weight.device.type
    optimizer, scaler = torch.optim.AdamW(model.parameters(), foreach=True), torch.amp.GradScaler(kind)
    for step in range(9):
        optimizer.zero_grad()
        with contextlib.nullcontext() if step == 6 else torch.autocast(kind, torch.bfloat16):
            scores = model(torch.randn(6, 4).float())
        scaler.scale(scores.float().square().mean() * (torch.inf if step == LATE else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        yield scores, scaler.get_scale()
    yield model.state_dict()
