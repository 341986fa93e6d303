"""`x[mask]` keeps each device's rows where they are."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, on_virtual_cards, split, splitting, splitting_over_cards
from torch import nn

import abreast
from abreast._split.tensor import is_split

pytestmark = pytest.mark.usefixtures("float64")

LOSSES = {
    "tokens": lambda logits, labels: F.cross_entropy(logits[labels >= 0], labels[labels >= 0]),
    "flat": lambda logits, labels: F.cross_entropy(logits.flatten(0, 1)[labels.flatten() >= 0], labels[labels >= 0]),
    "shifted": lambda logits, labels: logits[:, :-1][labels[:, 1:] >= 0].logsumexp(1).mean(),
    "examples": lambda logits, labels: logits[labels[:, 0] >= 0].tanh().mean(),
}


def derivatives(loss_of, labelled):
    torch.manual_seed(0)
    model = nn.Linear(4, 9)
    labels = torch.randint(9, (7, 5))
    labels[::2, 2:4] = -100
    labels[[row not in labelled for row in range(7)]] = -100
    loss = loss_of(model(torch.randn(7, 5, 4)), labels)
    (gradient,) = torch.autograd.grad(loss, model.weight, create_graph=True)
    return loss, gradient, torch.autograd.grad(gradient.square().sum(), model.weight)


@pytest.mark.parametrize("on_cards", [False, True])
@pytest.mark.parametrize("labelled", [range(7), (0, 1), (2, 6)], ids=str)
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_over_chosen_rows_gathers_nothing(name, labelled, on_cards):
    with on_virtual_cards(3) if on_cards else contextlib.nullcontext():
        expected = derivatives(LOSSES[name], labelled)
        with splitting_over_cards(3) if on_cards else splitting(3):
            actual = derivatives(LOSSES[name], labelled)
            assert (abreast.explain().split_share, abreast.explain().gathers) == (1, ())
            assert_same(actual, expected)


def test_a_split_mask_is_all_that_is_gathered():
    x = torch.randn(6, 50)
    with splitting():
        chosen = (rows := split(x))[rows[:, 0] > 0]
        assert is_split(chosen)
        assert [gather.bytes for gather in abreast.explain().gathers] == [6]
        assert_same(chosen, x[x[:, 0] > 0])


@pytest.mark.parametrize("chosen", [[], [4], [0, 5], [1, 2, 3]], ids=str)
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 0, 2)], ids=str)
def test_selection_has_one_devices_values_and_strides(order, chosen):
    x, mask = torch.randn(6, 6, 6).permute(order), torch.tensor([row in chosen for row in range(6)])
    with splitting():
        selected = split(x)[mask]
        assert selected.stride() == x[mask].stride()
        assert_same(selected, x[mask])


@pytest.mark.parametrize("bounds", [(0, 1, 4), (0, 2, 4)], ids=["as selected", "otherwise"])
def test_rows_are_put_back_however_they_are_cut(bounds):
    x, rows, mask = torch.randn(6, 3), torch.randn(4, 3), torch.tensor([1, 0, 0, 1, 1, 1]).bool()
    with splitting():
        result = split(x).index_put([mask], split(rows, bounds=bounds))
        assert is_split(result) == (bounds[1] == 1)
        assert_same(result, x.index_put([mask], rows))
