"""`torch.set_default_tensor_type` with a card's type, on virtual GPUs."""

import pytest
import torch
from default_type_rules import RULES, outcomes
from support import assert_same, splitting
from torch import nn

import abreast

pytestmark = pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")


def test_tensors_are_made_where_cuda_makes_them():
    with abreast.simulate(2):
        assert outcomes() == RULES


@pytest.mark.parametrize("name", ["FloatTensor", "DoubleTensor", "BFloat16Tensor"])
def test_type_can_be_given_as_a_class_and_set_back(name):
    with abreast.simulate(1):
        torch.set_default_tensor_type(getattr(torch.cuda, name))
        assert torch.ones(1).type() == torch.Tensor(1).type() == f"torch.cuda.{name}"
        torch.set_default_tensor_type(torch.FloatTensor)
        assert torch.ones(1).type() == torch.Tensor([1]).type() == "torch.FloatTensor"


def test_default_ends_with_the_simulation():
    with abreast.simulate(1):
        torch.set_default_tensor_type("torch.cuda.DoubleTensor")
    assert torch.ones(1).type() == torch.Tensor(1).type() == "torch.FloatTensor"
    assert repr(torch.ones(1)) == "tensor([1.])"
    with abreast.simulate(1):
        assert not torch.ones(1).is_cuda


def test_model_that_is_never_moved_is_split_with_one_cards_answer():
    with abreast.simulate(1):
        torch.set_default_tensor_type("torch.cuda.DoubleTensor")
        model, x = nn.Linear(4, 3), torch.randn(6, 4)

        def gradients():
            return torch.autograd.grad((model(x) + torch.Tensor([1, 2, 3])).square().sum(), model.parameters())

        expected = gradients()
        with splitting(2):
            found = gradients()
            assert len(model(x).split_storage.parts) == 2
        assert all(each.is_cuda for each in found)
        assert_same(found, expected)
