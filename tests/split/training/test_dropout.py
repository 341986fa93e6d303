import pytest
import torch
import torch.nn.functional as F
from support import assert_same, leading, plain, split, splitting
from torch import nn
from torch.utils.checkpoint import checkpoint

from abreast._split.tensor import is_split

DROPOUTS = {
    "plain": F.dropout,
    "in place": lambda x: F.dropout(x.clone(), inplace=True),
    "transposed": lambda x: F.dropout(x.transpose(0, 2)),
    "with gaps": lambda x: F.dropout(x[..., ::2]),
    "expanded": lambda x: F.dropout(x[..., :1].expand(-1, -1, 4)),
    "of channels": F.dropout1d,
    "alpha": lambda x: F.alpha_dropout(x, training=True),
    "fused": lambda x: torch.native_dropout(x.transpose(1, 2), 0.3, True)[0],
}
CUTS = [(0, None), (1, None), (0, (0, 0, 1, 7))]


def drawn(call, *inputs):
    """The result, the inputs' gradients, and the draws that follow."""
    torch.manual_seed(0)
    leaves = [each.detach().requires_grad_() for each in inputs]
    result = call(*leaves)
    return result, torch.autograd.grad(result.float().sin().sum(), leaves), torch.rand(2)


@pytest.mark.parametrize("name", DROPOUTS)
@pytest.mark.parametrize(("axis", "bounds"), CUTS)
@pytest.mark.parametrize("devices", [splitting, leading])
def test_masks_are_one_devices_however_a_tensor_is_cut(name, axis, bounds, devices, float64):
    x = torch.randn(7, 5, 6)
    expected = drawn(DROPOUTS[name], x)
    with devices(3) as session:
        actual = drawn(lambda x: DROPOUTS[name](split(x, axis, bounds)), x)
        assert is_split(actual[0]) and actual[0].stride() == expected[0].stride()
        assert not [why for _, why in session.tally.gathers if "dropout" in why.operator or "bernoulli" in why.operator]
        assert_same(actual, expected, 1e-6)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_from_an_offloaded_input_repeats_the_masks(reentrant, float64):
    layer, x = nn.Linear(8, 8), torch.randn(6, 8)

    def offloaded(x):
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            y = checkpoint(F.dropout, layer(x), use_reentrant=reentrant)
        y.square().sum().backward()
        return y

    torch.manual_seed(0)
    expected = F.dropout(layer(x))
    (gradient,) = torch.autograd.grad(expected.square().sum(), layer.weight)
    torch.manual_seed(0)
    with leading():
        actual = offloaded(x)
        assert is_split(actual)
        assert_same([actual, layer.weight.grad], [expected, gradient])


def test_a_bernoulli_draw_that_is_not_dropout_equals_one_devices():
    x = torch.ones(6, 20)
    torch.manual_seed(0)
    expected = torch.empty_like(x).bernoulli_(0.5)
    torch.manual_seed(0)
    with splitting():
        actual = torch.empty_like(split(x)).bernoulli_(0.5)
    assert is_split(actual)
    assert_same(actual, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_repeats_the_masks_though_the_input_was_gathered_meanwhile(reentrant):
    with splitting(3):
        x = split(torch.ones(7, 64)).requires_grad_()
        y = checkpoint(F.dropout, x, use_reentrant=reentrant)
        x.tolist()
        y.sum().backward()
    assert is_split(y)
    assert_same(x.grad, y)


def test_recomputation_cuts_as_its_forward_did_though_another_axis_was_learned_meanwhile(float64):
    layer, other = nn.Linear(4, 64), torch.optim.SGD([nn.Parameter(torch.ones(1))])
    with splitting():
        y = checkpoint(lambda x: F.dropout(layer(x)), torch.randn(4, 6, 4), use_reentrant=False)
        y.cumsum(0)
        other.step()
        assert layer(torch.randn(4, 6, 4)).split_layout.axis == 1
        y.sum().backward()
    assert_same(layer.bias.grad, 2 * (plain(y) != 0).sum((0, 1)).double())


def test_masks_within_attention_and_recurrent_layers_are_one_devices(float64):
    attend, lstm = nn.TransformerEncoderLayer(8, 2, 8, 0.3, batch_first=True), nn.LSTM(8, 4, 2, dropout=0.3)
    x = torch.randn(5, 3, 8)

    def forward():
        torch.manual_seed(0)
        return lstm(attend(x).transpose(0, 1))[0]

    with splitting() as session:
        actual = forward()
        assert not session.tally.gathers
    assert is_split(actual)
    assert_same(actual, forward())
