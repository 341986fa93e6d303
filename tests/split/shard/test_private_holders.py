"""The private torch APIs that sharding rests on."""

from collections import OrderedDict

import torch
from torch import nn
from torch.optim.optimizer import _foreach_supported_types

from abreast._torch.holders import always_hook, clear_hooks, is_only_holder
from abreast._torch.optimizers import fit_for_foreach


def test_views_and_arrays_count_as_holders():
    tensor = torch.ones(3)
    for hold in (tensor.detach, tensor.numpy, lambda: tensor[1:].__dlpack__()):
        held = hold()
        assert not is_only_holder(tensor)
        del held
        assert is_only_holder(tensor)


def test_a_kept_hook_outlasts_freezing_and_new_hooks():
    class Doubling(nn.Parameter):
        pass

    always_hook(Doubling, lambda gradient: 2 * gradient)
    weight = Doubling(torch.ones(1), requires_grad=False)
    clear_hooks(weight)
    weight.requires_grad_().sum().backward()
    weight._backward_hooks = OrderedDict()
    weight.register_hook(lambda gradient: gradient + 1)
    weight.sum().backward()
    assert weight.grad.item() == 2 + 3


def test_a_class_is_fit_for_foreach_only_for_a_while():
    before = list(_foreach_supported_types)
    with fit_for_foreach(int):
        assert _foreach_supported_types == [*before, int]
    assert _foreach_supported_types == before
