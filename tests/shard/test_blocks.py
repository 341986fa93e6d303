"""Stepping a weight in blocks gives the very bits of torch's own loop."""

import pytest
import torch
from support import assert_same
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from abreast._shard import blocks

OPTIONS = {
    "SGD": {"momentum": 0.9, "weight_decay": 0.1},
    "Adam": {"amsgrad": True, "maximize": True},
    "RMSprop": {"momentum": 0.5, "centered": True},
}


class LargestWrite(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op._schema.is_mutable:
            self.elements = max(self.elements, args[0].numel())
        return op(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1024)


def stepped(name, *, transposed_gradients=False):
    torch.manual_seed(0)
    shapes = [torch.randn(5), torch.randn(37, 41), torch.randn(()), torch.randn(41, 37).T, torch.randn(900)]
    weights = list(map(nn.Parameter, shapes))
    optimizer = getattr(torch.optim, name)(weights, lr=0.01, **OPTIONS.get(name, {}))
    for step in range(3):
        for weight in weights[: 4 + step]:
            weight.grad = torch.randn_like(weight)
        if transposed_gradients:
            weights[1].grad = torch.randn(41, 37).T
        with LargestWrite() as written:
            optimizer.step()
    return (weights, optimizer.state_dict()["state"]), written.elements


@pytest.mark.parametrize(
    "name", ["Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"]
)
def test_every_elementwise_optimizer(name):
    with blocks.stepping_in_blocks():
        actual, largest = stepped(name)
    assert_same(actual, stepped(name)[0], tolerance=0)
    assert largest == 256


def test_a_gradient_that_lies_otherwise_is_stepped_whole():
    with blocks.stepping_in_blocks():
        actual, largest = stepped("Adam", transposed_gradients=True)
    assert_same(actual, stepped("Adam", transposed_gradients=True)[0], tolerance=0)
    assert largest == 37 * 41


def test_a_graph_still_notices_that_its_weight_was_stepped():
    weight = nn.Parameter(torch.randn(40, 40))
    loss = weight.square().sum()
    weight.grad = torch.ones_like(weight)
    with blocks.stepping_in_blocks():
        torch.optim.SGD([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
