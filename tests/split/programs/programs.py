"""Random programs of views, writes through aliases, indexing, reductions, draws and steps that mix rows.

A seed fixes a program. It runs once on plain tensors and once on split ones, and all that it made must be equal,
forward and backward. As a command, it tries a range of seeds.
"""

import argparse
import random
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

sys.path.append(str(Path(__file__).parents[2]))

from support import assert_same, followers, split

from abreast import _torch
from abreast._comm.one_process import OneProcess
from abreast._split.session import Session
from abreast._split.tensor import is_split

MOST_ELEMENTS = 2000
STEPS = {}


def steps(kind, **functions):
    STEPS.update({f"{kind}: {name}": function for name, function in functions.items()})


class Program:
    """Its choices depend only on the seed and on shapes, so both runs make the same ones."""

    def __init__(self, seed, parts=None):
        self.in_sample = seed % 4 > 1
        self.chance, self.parts = random.Random(seed), parts
        self.leaves, self.pool, self.log = [], [], []
        self.tracks = self.chance.random() < 0.7

    def pick(self, *options):
        return self.chance.choice(options)

    def axis(self, x, extra=0):
        return self.chance.randrange(-x.dim() - extra, x.dim() + extra) if x.dim() + extra else 0

    def axes(self, x):
        return self.chance.sample(range(x.dim()), self.chance.randint(min(1, x.dim()), x.dim()))

    def weight(self, *shape):
        self.leaves.append(nn.Parameter(torch.randn(shape) / 2, self.tracks))
        return self.leaves[-1]

    def input(self, *shape):
        leaf = (
            torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
            if shape and self.pick(0, 0, 1)
            else torch.randn(shape)
        )
        self.leaves.append(leaf.requires_grad_(self.tracks))
        return self.maybe_split(leaf)

    def maybe_split(self, x):
        axis, is_even, is_whole = self.pick(0, 0, self.axis(x)), self.pick(True, False), self.pick(0, 0, 0, 1)
        shares = sorted(self.chance.random() for _ in range(3))
        if not self.parts or is_whole or not x.dim() or not x.numel() or x.shape[axis] < 2:
            return x.clone()
        length = x.shape[axis]
        bounds = (0, *(1 + int(share * length) for share in shares[: self.parts - 1]), length)
        return split(x, axis % x.dim(), None if is_even else bounds, self.in_sample)

    def partner(self, x):
        """Something that broadcasts to x."""
        fitting = [
            y
            for y in self.pool
            if y.dim() <= x.dim() and all(n in (1, m) for n, m in zip(y.shape[::-1], x.shape[::-1], strict=False))
        ]
        if fitting and self.pick(True, True, False):
            return self.pick(*fitting)
        return self.input(*[self.pick(n, n, 1) for n in x.shape[self.pick(0, 0, 1) :]])

    def indices(self, bound, *shape):
        return self.maybe_split(torch.randint(max(bound, 1), shape))

    def key(self, x):
        def one(n):
            return self.pick(
                slice(None),
                slice(None),
                slice(None),
                slice(1, None),
                slice(None, -1),
                slice(None, None, 2),
                self.chance.randrange(max(n, 1)),
            )

        return tuple(one(n) for n in x.shape[: self.chance.randint(0, x.dim())])

    def shape_for(self, x):
        factors = [prime for n in x.shape for prime in {4: (2, 2), 6: (2, 3), 8: (2, 4)}.get(n, (n,))]
        if self.pick(0, 0, 1):
            self.chance.shuffle(factors)
        shape = []
        for factor in factors:
            shape = [*shape[:-1], shape[-1] * factor] if shape and self.pick(0, 1) else [*shape, factor]
        return shape

    def run(self):
        torch.manual_seed(self.chance.getrandbits(32))
        batch = self.pick(1, 2, 2, 3, 4, 4, 5, 6, 7)
        for _ in range(2):
            self.pool.append(
                self.input(batch, *(self.pick(batch, 1, 2, 3, 4) for _ in range(self.pick(0, 1, 1, 2, 3))))
            )
        for _ in range(self.chance.randint(3, 14)):
            name, x = self.pick(*STEPS), self.pick(*self.pool, *self.pool[-2:])
            if name.startswith("write") and not _can_be_written(x):
                continue
            try:
                result = STEPS[name](self, x)
            except (RuntimeError, IndexError, ValueError) as error:
                self.log.append((name, tuple(x.shape), type(error)))
                continue
            self.log.append((name, tuple(x.shape), None))
            results = result if isinstance(result, tuple) else [result]
            self.pool += [
                y for y in results if y is not None and 0 < y.numel() <= MOST_ELEMENTS and y.is_floating_point()
            ]
        return self

    def gradients(self):
        terms = [(y * torch.randn(y.shape)).sum() for y in self.pool if y.requires_grad]
        if terms:
            sum(terms).backward()
        return [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in self.leaves]


def _can_be_written(x):
    """Not where one element of memory has several places: torch leaves that undefined."""
    places = torch.arange(sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True)) + 1)
    return len(places.as_strided(x.shape, x.stride()).unique()) == x.numel()


def _assign(p, x):
    key = p.key(x)
    x[key] = p.partner(x[key]).clone()


def _assign_rows(p, x):
    rows = torch.randperm(len(x))[:2] if x.dim() else ()
    x[rows] = p.partner(x[rows]).clone()


def _batch_norm(p, x):
    channels = x.shape[1]
    mean, variance = torch.zeros(channels), torch.ones(channels)
    y = F.batch_norm(x, mean, variance, p.weight(channels), p.weight(channels), p.pick(True, True, False), eps=0.1)
    return y, mean.clone(), variance.clone()


def _read(p, x):
    x.tolist()


def _write_through_numpy(p, x):
    if not p.tracks:
        x.cpu().numpy()[...] += 1


def _write_data(p, x):
    if not p.tracks:
        x.data = p.partner(x).clone()


steps(
    "view",
    transpose=lambda p, x: x.transpose(p.axis(x), p.axis(x)),
    view=lambda p, x: x.view(p.shape_for(x)),
    reshape=lambda p, x: x.reshape(p.shape_for(x)),
    flatten=lambda p, x: x.flatten(p.pick(0, 1), p.pick(1, -1)),
    key=lambda p, x: x[p.key(x)],
    column=lambda p, x: x[..., p.pick(0, -1, slice(1, None))],
    unsqueeze=lambda p, x: x.unsqueeze(p.axis(x, 1)),
    squeeze=lambda p, x: x.squeeze(),
    expand=lambda p, x: x.expand(p.pick(1, 2, 3), *[p.pick(2, 3) if n == 1 else n for n in x.shape]),
    diagonal=lambda p, x: x.diagonal(0, p.axis(x), p.axis(x)),
    unfold=lambda p, x: x.unfold(p.axis(x), 2, p.pick(1, 2)),
    chunk=lambda p, x: x.chunk(2, p.axis(x)),
    detach=lambda p, x: x.detach(),
    bits=lambda p, x: x.detach().view(torch.int64).bitwise_not().bitwise_not().view(torch.float64),
)
steps(
    "write",
    add=lambda p, x: x.add_(p.partner(x).clone(), alpha=p.pick(1, -0.5)),
    add_itself=lambda p, x: x.add_(x),
    scale=lambda p, x: x.mul_(p.pick(2, -0.5)),
    shift=lambda p, x: x.sub_(0.25),
    copy=lambda p, x: x.copy_(p.partner(x).clone()),
    zero=lambda p, x: x[p.key(x)].zero_(),
    mask=lambda p, x: x.masked_fill_(p.partner(x) > 0.123, 0.5),
    assign=_assign,
    rows=_assign_rows,
    draw=lambda p, x: x.normal_(),
    out=lambda p, x: None if p.tracks else torch.sin(p.partner(x).expand_as(x).clone(), out=x),
    transpose=lambda p, x: None if p.tracks else x.transpose_(p.axis(x), p.axis(x)),
    index_add=lambda p, x: x.index_add_(0, p.indices(x.size(0), x.size(0)), p.partner(x).expand_as(x).clone()),
    numpy=_write_through_numpy,
    data=_write_data,
)
steps(
    "map",
    tanh=lambda p, x: x.tanh(),
    add=lambda p, x: x + p.partner(x),
    subtract=lambda p, x: p.pick(1, p.partner(x)) - x / 3,
    multiply=lambda p, x: x * p.partner(x),
    where=lambda p, x: torch.where(p.partner(x) > 0.123, x, p.partner(x)),
    contiguous=lambda p, x: x.contiguous(),
    clone=lambda p, x: x.clone(),
    complex=lambda p, x: (torch.complex(x, x.cos()).conj() * 2j).imag,
    read=_read,
)
steps(
    "index",
    rows=lambda p, x: x[p.indices(x.size(0), p.pick(2, 3, x.size(0)))],
    pairs=lambda p, x: x[torch.arange(x.size(0)), p.indices(x.size(1), x.size(0))],
    select=lambda p, x: x.index_select(axis := p.axis(x), p.indices(x.size(axis), 3)),
    gather=lambda p, x: x.gather(axis := p.axis(x), p.indices(x.size(axis), *x.shape)),
    scatter=lambda p, x: x.scatter_add(axis := p.axis(x), p.indices(x.size(axis), *x.shape), x.sin()),
    mask=lambda p, x: x[p.indices(2, *x.shape[: p.pick(1, x.dim())]).bool()],
    embed=lambda p, x: F.embedding(p.indices(4, *x.shape[:2]), p.weight(4, 3), scale_grad_by_freq=p.pick(False, True)),
)
steps(
    "reduce",
    sum=lambda p, x: x.sum(p.axes(x), p.pick(True, False)),
    mean=lambda p, x: x.mean(p.axes(x), p.pick(True, False)),
    total=lambda p, x: x.mean(),
    largest=lambda p, x: (x + torch.rand_like(x)).amax(p.axes(x), p.pick(True, False)),
    variance=lambda p, x: x.var(p.axes(x), correction=0),
    norm=lambda p, x: torch.linalg.vector_norm(x.cos() + 2, p.pick(1, 2, 3), p.axes(x)),
    logsumexp=lambda p, x: x.logsumexp(p.axis(x)),
    loss=lambda p, x: F.mse_loss(x, p.partner(x).expand_as(x), reduction=p.pick("mean", "sum", "none")),
    entropy=lambda p, x: F.cross_entropy(x, p.indices(x.size(1), x.size(0), *x.shape[2:])),
)
steps(
    "draw",
    noise=lambda p, x: x + torch.randn_like(x),
    dropout=lambda p, x: F.dropout(x, 0.3),
    bernoulli=lambda p, x: x * torch.bernoulli(x.detach().sigmoid()),
    shuffle=lambda p, x: x[torch.randperm(x.size(0))],
)
steps(
    "mix",
    softmax=lambda p, x: x.softmax(p.axis(x)),
    cumsum=lambda p, x: x.cumsum(p.axis(x)),
    flip=lambda p, x: x.flip(p.axis(x)),
    roll=lambda p, x: x.roll(1, p.axis(x)),
    sort=lambda p, x: (x + torch.rand_like(x)).sort(p.axis(x))[0],
    cat=lambda p, x: torch.cat([x, p.partner(x).expand_as(x)], p.axis(x)),
    stack=lambda p, x: torch.stack([p.partner(x).expand_as(x), x], p.axis(x, 1)),
    repeat=lambda p, x: x.repeat(*[p.pick(1, 1, 2) for _ in range(x.dim() + 1)]),
    pad=lambda p, x: F.pad(x, [p.pick(0, 0, 1) for _ in range(2 * x.dim())]),
    gram=lambda p, x: (x @ x.mT if p.pick(0, 1) else x.mT @ x).tanh(),
    linear=lambda p, x: F.linear(x, p.weight(width := p.pick(x.size(0), 3), x.size(-1)), p.weight(width)),
    convolution=lambda p, x: F.conv1d(x, p.weight(2, x.size(-2), 2), p.weight(2), padding=1),
    layer_norm=lambda p, x: F.layer_norm(x, x.shape[-1:], p.weight(x.size(-1)), eps=0.1),
    batch_norm=_batch_norm,
)


def check(seed, parts):
    """Raises AssertionError if the runs differ. Returns how many tensors the program made, and how many were split."""
    with _torch.not_intercepting():
        alone = Program(seed).run()
        try:
            expected = alone.gradients()
        except RuntimeError:  # something that backward needs was overwritten
            expected = None
    assert not any(map(is_split, alone.pool))
    for _ in range(1 + seed % 2):  # the second time, the extension applies the plans
        together = Program(seed, parts).run()
        assert together.log == alone.log
        assert_same(None if expected is None else together.gradients(), expected)
        assert_same(together.pool, alone.pool)
    backwards = bool(alone.tracks and expected)
    return Counter(tensors=len(together.pool), split=sum(map(is_split, together.pool)), backwards=backwards)


def check_all(seeds, devices=OneProcess):
    """The counts of `check`, added up, and the error of each seed that failed."""
    made, failures = Counter(), {}
    for parts in (2, 3, 4):
        with Session(devices(parts)).active(), warnings.catch_warnings(action="ignore"):
            for seed in (seed for seed in seeds if seed % 3 == parts - 2):
                try:
                    made += check(seed, parts)
                except Exception as error:
                    failures[seed] = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return made, failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--followers", action="store_true", help="hold the parts in real followers")
    options = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    made, failures = check_all(
        range(options.first, options.first + options.count), followers if options.followers else OneProcess
    )
    for seed, error in failures.items():
        print(f"seed {seed}: {error}\n  {Program(seed).run().log}")
    print(f"{options.count} programs, {len(failures)} failing, {made['backwards']} with a backward pass.")
    print(f"{made['split']} of the {made['tensors']} tensors that they made were split.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
