"""Sums stay pending over the backward passes of one step, once the script has shown that it makes several."""

import copy

import pytest
import torch
from support import assert_same, splitting
from torch import nn


def train(model, passes_of_steps, between=lambda: None, after_step=lambda: None, set_to_none=True):
    torch.manual_seed(1)
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1, 0.9), []
    for passes in passes_of_steps:
        optimizer.zero_grad(set_to_none)
        for _ in range(passes):
            model(torch.randn(5, 4)).square().mean().backward()
            seen.append(between())
        optimizer.step()
        assert all(type(weight.grad) is torch.Tensor for weight in model.parameters())
        after_step()
    return list(model.parameters()), [each for each in seen if each is not None]


def reductions_of_steps(passes_of_steps, between=lambda model: None, **options):
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    twin, counts = copy.deepcopy(model), []
    with splitting(3) as session:

        def count():
            counts.append(session.devices.collectives.count("reduce") - sum(counts))

        actual = train(model, passes_of_steps, lambda: between(model), count, **options)
    assert_same(actual, train(twin, passes_of_steps, lambda: between(twin), **options))
    return counts


@pytest.mark.parametrize(
    ("passes", "reductions"), [([4, 4, 4], [4, 1, 1]), ([3, 3, 2, 3, 3], [3, 1, 1, 2, 1]), ([1, 1, 2], [1, 1, 2])]
)
def test_a_step_reduces_once(float64, passes, reductions):
    assert reductions_of_steps(passes) == reductions


def test_a_script_that_reads_between_passes_gets_whole_gradients_and_buckets_again(float64):
    assert reductions_of_steps([3] * 4, lambda model: model[0].weight.grad.tolist())[2:] == [3, 3]


def test_a_gradient_that_is_zeroed_in_place_is_never_stale(float64):
    held = {}
    counts = reductions_of_steps(
        [3] * 3, lambda model: held.setdefault(model, model[0].weight.grad).clone(), set_to_none=False
    )
    assert min(counts) >= 3


def test_two_optimizers_keep_their_own_counts():
    models = nn.Linear(4, 2), nn.Linear(4, 2)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
    with splitting() as session:
        for _ in range(3):
            session.devices.events.clear()
            for model, optimizer, passes in zip(models, optimizers, (3, 1), strict=True):
                optimizer.zero_grad()
                for _ in range(passes):
                    model(torch.randn(5, 4)).sum().backward()
                last = type(model.weight.grad)
                optimizer.step()
    assert (session.devices.collectives, last) == (["reduce"] * 2, torch.Tensor)
