"""Each random program as a module, which is trained until it is replayed. As a command, it tries a range of seeds."""

import argparse
import sys
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

sys.path.append(str(Path(__file__).parents[2]))

from programs import Program
from support import assert_same, followers, replaying, split

from abreast import _torch
from abreast._split.tensor import is_split

CALLS = 4


class GivenProgram(Program):
    """It takes its leaves in turn from a list."""

    def __init__(self, seed, leaves):
        super().__init__(seed)
        self._given = iter(leaves)

    def weight(self, *shape):
        super().weight(*shape)
        return next(self._given)

    def input(self, *shape):
        super().input(*shape)
        return next(self._given).clone()


class Traced(nn.Module):
    """A program's operators, with none of its choices."""

    def __init__(self, seed):
        super().__init__()
        leaves = Program(seed).run().leaves
        self.operators = make_fx(lambda *given: GivenProgram(seed, given).run().pool)(*leaves)
        for node in reversed(self.operators.graph.nodes):
            if node.op == "call_function" and "val" not in node.meta and not node.users:  # it has raised
                self.operators.graph.erase_node(node)
        self.operators.graph.eliminate_dead_code()
        self.operators.recompile()
        self.is_weight = [isinstance(each, nn.Parameter) for each in leaves]
        self.weights = nn.ParameterList([*(each for each in leaves if isinstance(each, nn.Parameter)), torch.ones(1)])
        self.examples = [[each for each in leaves if not isinstance(each, nn.Parameter)]]

    def forward(self, *inputs):
        weights, inputs = iter(self.weights), iter(inputs)
        pool = self.operators(*[next(weights if is_weight else inputs) for is_weight in self.is_weight])
        return [each.detach() * 1 for each in pool], sum(each.sin().sum() for each in pool)


def seen_in_calls(module, cut):
    torch.manual_seed(0)
    seen = []
    for _ in range(CALLS):
        module.zero_grad()
        leaves = [torch.randn_like(each, requires_grad=each.requires_grad) for each in module.examples[0]]
        pool, total = module(*(cut(each) if each.dim() and len(each) > 1 else each for each in leaves))
        if total.requires_grad:
            total.backward()
        gradients = [each.grad for each in (*leaves, *module.weights)]
        seen += [*pool, total, *(each.clone() for each in gradients if each is not None)]
    return [*seen, torch.rand(2)]


def check_all(seeds, devices):
    """Return the error of each seed that failed, how many ran, and how many of those were split and replayed."""
    failures, ran, replayed = {}, 0, 0
    for seed in seeds:
        with warnings.catch_warnings(action="ignore"):
            try:
                with _torch.not_intercepting():
                    expected = seen_in_calls(module := Traced(seed), torch.clone)
            except (RuntimeError, IndexError, ValueError):  # as when it overwrites what backward needs
                continue
            ran += 1
            try:
                with replaying(devices=devices) as session:
                    seen = seen_in_calls(module, split)
                    replayed += any(map(is_split, seen)) and not session.tally.not_replayed
                    assert_same(seen, expected)
            except Exception as error:
                failures[seed] = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return failures, ran, replayed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    failures, ran, replayed = check_all(range(options.first, options.first + options.count), followers(2))
    for seed, error in failures.items():
        print(f"seed {seed}: {error}\n  {Program(seed).run().log}")
    print(f"{ran} programs ran, {len(failures)} failing, {replayed} split and replayed.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
