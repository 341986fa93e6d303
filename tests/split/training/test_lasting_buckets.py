"""Gradients are written into the same memory in every step, and a script must never be able to tell."""

import copy

import pytest
import torch
from support import assert_same, leading
from torch import nn

from abreast._split import buckets

pytestmark = pytest.mark.usefixtures("float64")


def train(model, after_step):
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), []
    for step in range(6):
        optimizer.zero_grad()
        model(torch.linspace(-1, step, 4 * 200).view(4, 200)).square().mean().backward()
        optimizer.step()
        seen.append(after_step(model[0].weight, step))
    return seen, list(model.parameters())


def new_model():
    return nn.Sequential(nn.Linear(200, 200), nn.Tanh(), nn.Linear(200, 8))


def test_a_steady_step_makes_no_new_gradient_memory_and_sends_none():
    with leading() as session:
        mirrors = session.devices.mirrors
        seen, _ = train(new_model(), lambda weight, _: (weight.grad.untyped_storage()._cdata, mirrors.sent_bytes))
        assert any(session.gradients.buckets._buckets.values())
    (addresses, sent) = zip(*seen[2:], strict=True)
    assert len(set(addresses)) == 1 and sent[-1] - sent[-2] <= 4 * 200 * 8


USES = {
    "kept": lambda weight, step: weight.grad,
    "kept now and then": lambda weight, step: weight.grad if step % 2 else weight.grad.sum(),
    "kept as a view": lambda weight, step: weight.grad[1],
    "kept detached": lambda weight, step: weight.grad.detach(),
    "kept by NumPy": lambda weight, step: torch.from_numpy(weight.grad.numpy()),
    "kept by its storage": lambda weight, step: torch.empty(0).set_(weight.grad.untyped_storage()),
    "written": lambda weight, step: weight.grad.mul_(3).sum(),
    "written at random": lambda weight, step: weight.grad.normal_().sum() * 0,
    "written by NumPy": lambda weight, step: weight.grad.numpy().fill(step) or 0,
    "reshaped": lambda weight, step: weight.grad.t_().sum(),
    "grown": lambda weight, step: weight.grad.resize_(90000).numel(),
    "freed": lambda weight, step: weight.grad.untyped_storage().resize_(0).nbytes(),
    "asked for its own gradient": lambda weight, step: (weight.grad.requires_grad, weight.grad.requires_grad_().sum()),
    "given an attribute": lambda weight, step: (hasattr(weight.grad, "seen"), vars(weight.grad).setdefault("seen", 1)),
}


@pytest.mark.parametrize("use", USES)
def test_a_gradient_means_what_it_does_in_plain_python(use):
    model = new_model()
    expected = train(copy.deepcopy(model), USES[use])
    with leading() as session:
        assert_same(train(model, USES[use]), expected)
        assert session.tally.split_work and not session.tally.whole_work


def test_only_so_much_memory_lasts(monkeypatch):
    monkeypatch.setattr(buckets, "MOST_LASTING_BYTES", 1000)
    with leading() as session:
        train(new_model(), lambda *_: None)
        assert session.tally.split_work and not any(session.gradients.buckets._buckets.values())
