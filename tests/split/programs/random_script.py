"""A random training script, of what scripts do around their operators. A seed fixes it.

It knows nothing of abreast. As a command, it prints one line of JSON for each seed, with all that the script saw.
"""

import contextlib
import copy
import gc
import io
import json
import pickle
import random
import sys
import threading
import traceback
import warnings

import numpy
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

WIDTH, CLASSES, TOKENS = 128, 4, 9  # a square weight of this width is large enough to be sharded
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ACTIONS = {}


def actions(kind, times=1, **functions):
    ACTIONS.update({(kind, name, copy): each for name, each in functions.items() for copy in range(times)})


def action(kind, times=1):
    return lambda function: actions(kind, times, **{function.__name__: function})


class Pretended(Exception):
    pass


class Attending(nn.Module):
    def forward(self, x):
        heads = x.unflatten(1, (2, 4, -1))
        return x + F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.2 * self.training).flatten(1)


class Recurring(nn.GRU):
    def __init__(self):
        super().__init__(8, 8, 2, dropout=0.3, batch_first=True)

    def forward(self, x):
        first, rest = x.split([24, WIDTH - 24], 1)
        return torch.cat([super().forward(first.unflatten(1, (3, 8)))[0].flatten(1), rest], 1)


LAYERS = [
    *(lambda: nn.Linear(WIDTH, WIDTH), lambda: nn.BatchNorm1d(WIDTH), lambda: nn.LayerNorm(WIDTH)),
    *(nn.Tanh, lambda: nn.Dropout(0.2), lambda: nn.AlphaDropout(0.1), Attending, Recurring),
]


class Model(nn.Module):
    def __init__(self, chance):
        super().__init__()
        self.stem, self.table = nn.Linear(8, WIDTH), nn.Embedding(TOKENS, WIDTH)
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        layers = [self.first, nn.Tanh(), *(make() for make in chance.sample(LAYERS, 2)), self.second, nn.Tanh()]
        self.body = nn.Sequential(*layers, *[self.first] * (chance.random() < 0.3))
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x, tokens, through=lambda body, hidden: body(hidden), look=lambda hidden: None):
        look(hidden := through(self.body, self.stem(x) + self.table(tokens)))
        return self.head(hidden)


class Script:
    """Its choices depend only on the seed."""

    def __init__(self, seed, is_steady):
        """A steady one has one batch size, and trains in the plainest way between its actions."""
        self.is_steady = is_steady
        self.seed, self.chance = seed, random.Random(seed)
        torch.manual_seed(seed)
        self.adopt(Model(self.chance).to(DEVICE))
        self.log, self.kept, self.losses, self.errors = [], [], [], []
        self.rng = self.rng_state()

    def adopt(self, model):
        self.model, self.weights = model, list(model.parameters())
        kind, options = self.pick((torch.optim.SGD, {"momentum": 0.9}), (torch.optim.Adam, {"eps": 1e-3}))
        self.optimizer = kind(self.weights, 0.01, foreach=self.pick(False, True), **options)

    def pick(self, *options):
        return self.chance.choice(options)

    def weight(self):
        return self.pick(self.model.first.weight, self.model.head.weight, self.pick(*self.weights))

    def output(self):
        if not self.kept:
            self.kept.append(self.model(*self.batch()[:2]).detach())
        return self.pick(*self.kept)

    def batch(self):
        rows = 6 if self.is_steady else self.pick(2, 3, 6, 7)
        made = torch.randn(rows, 8), torch.randint(TOKENS, [rows]), torch.randint(CLASSES, [rows])
        return [each.to(DEVICE) for each in made]

    def rng_state(self):
        return torch.get_rng_state(), DEVICE == "cuda" and torch.cuda.get_rng_state()

    def see(self, *values):
        self.log += map(digest, values)

    def run(self):
        for _ in range(12):
            kind, name, _ = key = self.pick(*ACTIONS)
            self.log.append(f"{kind}: {name}")
            try:
                for _ in range(2 * self.is_steady):
                    train(self, THROUGH[0])
                ACTIONS[key](self)
            except (Pretended, IndexError, RuntimeError) as error:
                self.log.append(type(error).__name__)
                self.errors.append(error)  # as a script does that reports them later
                print(f"seed {self.seed}:", *traceback.format_exception(error, limit=-4))
        gc.collect(1)
        self.log.append("the end")
        self.see(*self.model.state_dict().values(), *(each.grad for each in self.weights), *self.kept)
        self.see(torch.rand(2), torch.rand(2, device=DEVICE))
        return self.log


def digest(value):
    """Two numbers that any element moves."""
    if not isinstance(value, torch.Tensor):
        return value
    numbers = numpy.array(value.tolist(), dtype=float).ravel()
    return [float(numbers.sum()), float(numbers @ numpy.cos(numpy.arange(len(numbers))))]


# Forward and backward


def offloaded(hooks):
    def through(body, hidden):
        with hooks():
            return checkpoint(body, hidden, use_reentrant=False)

    return through


def saving(hooks):
    def through(body, hidden):
        with hooks(), torch.backends.cudnn.flags(enabled=False):  # its workspace cannot be copied, which is an error
            return body(hidden)

    return through


def by_numpy():
    return saved_tensors_hooks(
        lambda x: (x.detach().cpu().numpy().copy(), x.device) if x.is_floating_point() else x,
        lambda x: torch.from_numpy(x[0]).to(x[1]) if isinstance(x, tuple) else x,
    )


THROUGH = [
    *[lambda body, hidden: body(hidden)] * 4,
    lambda body, hidden: checkpoint(body, hidden, use_reentrant=False),
    lambda body, hidden: checkpoint(body, hidden, use_reentrant=True),
    lambda body, hidden: body(torch.stack(list(hidden))),
    lambda body, hidden: body(hidden.flip(0)),
    *(offloaded(lambda: save_on_cpu(pin_memory=True)), offloaded(by_numpy), saving(by_numpy), saving(save_on_cpu)),
    saving(lambda: saved_tensors_hooks(torch.clone, lambda x: x)),
]


def loss_of(s, batch=None, through=None, **options):
    x, tokens, labels = batch or s.batch()
    logits = s.model(x, tokens, through or s.pick(*THROUGH, *THROUGH[:1] * 20 * s.is_steady), **options)
    s.kept[3:] = [logits.detach()] * s.pick(0, 1)
    s.losses.append((loss := F.cross_entropy(logits, labels)).detach())
    return loss


def train(s, through=None):
    s.optimizer.zero_grad(set_to_none=s.pick(True, False))
    for _ in range(s.pick(1, 1, 2)):
        loss_of(s, through=through).backward()
    s.optimizer.step()


def backward_twice(s):
    (loss := loss_of(s)).backward(retain_graph=True)
    (loss * torch.tensor(2.0)).backward()


def penalty(s):
    x, tokens, _ = s.batch()
    with torch.backends.cudnn.flags(enabled=False), nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        (slope,) = torch.autograd.grad(s.model(x.requires_grad_(), tokens).sum(), x, create_graph=True)
    slope.square().mean().backward()
    s.see(x.grad)


def input_written(s):
    loss = loss_of(s, batch := s.batch())
    x = batch[0]
    s.pick(lambda: x.data.mul_(2), lambda: x.mul_(2), lambda: x.data[0].zero_(), lambda: x.cpu().numpy().fill(1))()
    loss.backward()


def evaluate(s):
    with s.pick(torch.no_grad, torch.inference_mode)():
        s.see(s.model(*s.batch()[:2]))


actions("step", 5, train=train, backward=lambda s: loss_of(s).backward())
actions(
    "step",
    twice=backward_twice,
    penalty=penalty,
    input_written=input_written,
    evaluate=evaluate,
    two_losses=lambda s: (loss_of(s) + loss_of(s)).backward(),
    grad=lambda s: s.see(*torch.autograd.grad(loss_of(s), [s.weight()])),
    only_some=lambda s: loss_of(s).backward(inputs=[s.weight()]),
    optimizer=lambda s: s.optimizer.step(),
    clip=lambda s: s.see(nn.utils.clip_grad_norm_(s.weights, 0.5)),
    mode=lambda s: s.model.train(s.pick(True, DEVICE == "cuda")),  # cuDNN has no backward in evaluation
    freeze=lambda s: s.pick(s.model.first, s.model.head).requires_grad_(s.pick(False, True)),
)

# Gradients that share memory


@action("gradients")
def in_one_buffer(s):
    sizes = [each.numel() for each in s.weights]
    s.kept.insert(0, flat := torch.zeros(sum(sizes), device=DEVICE))
    for weight, piece in zip(s.weights, flat.split(sizes), strict=True):
        weight.grad = piece.view_as(weight)


@action("gradients")
def shared(s):
    s.model.first.weight.grad = s.model.second.weight.grad = torch.zeros(WIDTH, WIDTH, device=DEVICE)


@action("gradients", 2)
def held(s):
    if (gradient := s.weight().grad) is not None:
        s.kept.insert(0, s.pick(lambda x: x, torch.detach, lambda x: x[0:1], lambda x: x.data)(gradient))


@action("gradients")
def scaled(s):
    for weight in s.weights:
        if weight.grad is not None:
            weight.grad.data.mul_(0.5)


actions("gradients", read=lambda s: s.see(s.weight().grad), dropped=lambda s: s.optimizer.zero_grad())

# Hooks


def watching(s):
    """What a hook sees of gradients that are finished, and of the script's own tensors, must not lag."""
    return lambda *_: s.see(s.model.head.weight.grad, *s.kept[:1])


@action("hooks")
def on_an_activation(s):
    hook = s.pick(lambda gradient: gradient * 2, lambda gradient: s.kept.insert(0, gradient), s.see)
    loss_of(s, look=lambda hidden: hidden.register_hook(hook)).backward()


@action("hooks")
def during_backward(s):
    with s.model.stem.bias.register_hook(watching(s)):
        loss_of(s).backward()


@action("hooks")
def on_a_weight(s):
    s.weight().register_hook(s.pick(lambda gradient: gradient.clamp(-0.01, 0.01), s.see))


@action("hooks")
def after_accumulation(s):
    def step(weight):
        weight.data.sub_(0.01 * weight.grad)
        weight.grad = None

    s.weight().register_post_accumulate_grad_hook(s.pick(step, lambda weight: s.kept.insert(0, weight.grad)))


@action("hooks")
def on_a_module(s):
    with s.model.second.register_forward_hook(lambda module, inputs, output: s.kept.insert(0, output.detach())):
        loss_of(s).backward()


# Errors that are caught


def fail(*_):
    raise Pretended


@action("errors", 2 * (DEVICE == "cpu"))  # on a card a bad index ends the process
def bad_index(s):
    batch = s.batch()
    batch[s.pick(1, 2)][s.pick(0, -1)] = 99
    loss_of(s, batch).backward()


actions(
    "errors",
    in_forward=lambda s: loss_of(s, look=fail),
    in_backward=lambda s: loss_of(s, look=lambda hidden: hidden.register_hook(fail)).backward(),
    shape=lambda s: loss_of(s, look=lambda hidden: hidden @ hidden[:1]),
    range=lambda s: DEVICE == "cpu" and loss_of(s, look=lambda x: F.binary_cross_entropy(x, x.detach().sigmoid())),
)

# Generators


@action("generator")
def restored(s):
    torch.set_rng_state(s.rng[0])
    if DEVICE == "cuda":
        torch.cuda.set_rng_state(s.rng[1])


@action("generator")
def forked(s):
    with torch.random.fork_rng():
        s.see(F.dropout(s.output()))
    s.see(F.dropout(s.output().t()), F.dropout1d(s.output()))


actions(
    "generator", saved=lambda s: setattr(s, "rng", s.rng_state()), drawn=lambda s: s.see(torch.rand_like(s.output()))
)

# Copies and conversions


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def copied(s):
    ways = [copy.copy, copy.deepcopy, through_a_file, lambda x: pickle.loads(pickle.dumps(x)), torch.clone]
    ways += [torch.Tensor.cpu, torch.from_dlpack, torch.as_tensor, torch.asarray, lambda x: x.data, lambda x: x.cpu()]
    ways += [lambda x: nn.Parameter(x, False), lambda x: x.new_empty(0).set_(x), lambda x: x.to("cpu")]
    ways += [lambda x: torch.from_numpy(x.cpu().numpy()), lambda x: x.new_tensor(x), lambda x: x.contiguous()]
    twin = s.pick(*ways)(original := s.output())
    s.pick(twin, original).mul_(1.5)
    s.see(twin, original, twin + 1, original + 1)


def resumed(s):
    weights, state = through_a_file([s.model.state_dict(), s.optimizer.state_dict()])
    train(s)
    s.model.load_state_dict(weights)
    s.optimizer.load_state_dict(state)


def swapped(s):
    gc.collect()  # torch refuses while a graph holds a weight
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        s.model.head.load_state_dict({name: 0.5 * each for name, each in s.model.head.state_dict().items()})
        s.model.second.load_state_dict({name: 0.5 * each for name, each in s.model.second.state_dict().items()})
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def grown(s):
    bank = torch.empty(0, device=DEVICE)
    for rows in (40, 50):
        s.pick(torch.randn, torch.ones)(rows, CLASSES, out=bank)
        s.see(s.model(*s.batch()[:2]).detach() @ bank.T)


def listed(s):
    numbers = [*s.losses[-3:], s.output().abs().sum()]
    s.see(s.pick(torch.tensor, torch.as_tensor, torch.Tensor, s.output().new_tensor, torch.stack)(numbers))
    s.see(float(numbers[0]), f"{numbers[-1]:.3f}", type(numbers[-1].cpu()) is torch.Tensor)


actions("copies", 3, output=copied)
actions("copies", model=lambda s: s.adopt(copy.deepcopy(s.model)), resumed=resumed, swapped=swapped, grown=grown)
actions(
    "conversions",
    listed=listed,
    moved=lambda s: s.model.cpu().to(DEVICE),
    vector=lambda s: nn.utils.vector_to_parameters(0.9 * nn.utils.parameters_to_vector(s.weights).detach(), s.weights),
    by_numpy=lambda s: s.weight().detach().cpu().numpy().__imul__(0.9),
    assigned=lambda s: setattr(weight := s.weight(), "data", weight.data * 0.9),
    written=lambda s: s.weight().data.clamp_(-0.05, 0.05),
    infinite=lambda s: s.see((s.output() + 0.01).sum(0) * torch.tensor(float("inf")) > 0),
    cpu_in_graph=lambda s: loss_of(s, look=lambda hidden: hidden.cpu().mul_(2)).backward(),
)

# Collections


class Record:
    """It lies in a cycle, and reads its tensor or hands it on when it is collected."""

    def __init__(self, tensor, log, reads):
        self.tensor, self.log, self.reads, self.cycle = tensor, log, reads, self

    def __del__(self):
        self.log.append(self.tensor.abs().sum().item() if self.reads else self.tensor)


@action("collections", 2)
def finalizers(s):
    log, before = [], gc.get_threshold()
    gc.set_threshold(s.pick(1, 7, 50))
    try:
        for _ in range(3):
            Record(s.model(*s.batch()[:2]).detach(), log, s.pick(False, True))
            loss_of(s).backward()
    finally:
        gc.set_threshold(*before)
    gc.collect()
    s.see(len(log), sum(float(abs(each).sum()) if torch.is_tensor(each) else each for each in log))


# A second thread


def beside(s, work, own_work):
    """Only this thread draws or logs, so that the two may take turns in any order."""
    results = []
    thread = threading.Thread(target=lambda: results.extend(work() for _ in range(3)))
    thread.start()
    try:
        own_work()
    finally:
        thread.join()
    s.see(len(results), *results)


@action("thread")
def with_its_own_model(s):
    other, x = nn.Sequential(nn.Linear(8, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)).to(DEVICE), s.batch()[0]

    def saliency():
        other.zero_grad(set_to_none=False)
        other(x).square().mean().backward()
        return other[0].weight.grad.clone()

    beside(s, saliency, lambda: [train(s) for _ in range(2)])


@action("thread")
def on_the_same_weights(s):
    layers, x = nn.Sequential(nn.Linear(8, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)).to(DEVICE), s.batch()[0]

    def accumulate():
        layers(x).square().mean().backward()

    beside(s, accumulate, lambda: [accumulate() for _ in range(3)])
    s.see(*(each.grad for each in layers.parameters()))


@action("thread")
def reading(s):
    output = s.model(*s.batch()[:2]).detach()
    beside(s, lambda: output.cumsum(0).tolist()[-1][0], lambda: train(s))


def main(first, count, is_steady):
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    torch.optim.SGD([nn.Parameter()])  # which imports much
    for seed in range(first, first + count):
        gc.collect()
        gc.freeze()  # so that the script's own collections are quick
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(sys.stderr):
            log = Script(seed, is_steady).run()
        print(json.dumps([seed, log]), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
