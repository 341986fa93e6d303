import copy

import pytest
import torch
from support import assert_same
from torch import nn

from abreast._fit.budget import Fit
from abreast._fit.fitter import Fitter
from abreast._fit.memory_accounting import MemoryAccount
from abreast._fit.work import describe
from abreast._ops.costs.card_models import Card
from abreast._ops.operators import aten, operator_of


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def trained(model, x):
    (loss := model(x).square().mean()).backward()
    return loss.item(), [each.grad for each in model.parameters()], dict(model.state_dict())


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, lambda width: nn.GroupNorm(2, width)], ids=["batch", "group"])
def test_tiles_do_not_start_from_the_input_after_each_norm(float64, monkeypatch, norm):
    blocks = [Residual(norm(8), nn.ReLU(True), nn.Conv2d(8, 8, 3, padding=1)) for _ in range(6)]
    model, x = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), *blocks, nn.Conv2d(8, 1, 1)), torch.randn(1, 1, 512, 32)
    expected = trained(copy.deepcopy(model), x)
    # Room for a few maps, whatever other tests have left in this process.
    monkeypatch.setattr(MemoryAccount, "_look", lambda self, *_: setattr(self, "budget", int(4.5 * 8 * x.nbytes)))
    with Fitter(Fit(), tell=lambda text: None).active() as fitter:
        assert_same(trained(model, x), expected)
    assert fitter.choice.tiles > 1
    assert fitter.choice.extra_flops_share < 1.5  # with no checkpoints, over 4


def pointwise_operators():
    packets = (
        getattr(aten, name.split("::")[1].split(".")[0], None)
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    )
    ops = {getattr(packet, name) for packet in filter(None, packets) for name in packet.overloads()}
    return sorted((op for op in ops if torch.Tag.pointwise in op.tags), key=str)


def test_a_pointwise_result_can_be_written_over_any_operand():
    card, tried = Card("CPU", 0, None, 1), 0
    for op in pointwise_operators():
        operator = operator_of(op)
        if operator.written or operator.composite_kernel is not None:
            continue
        kinds = {"Tensor": lambda: torch.rand(5, 7), "number": lambda: 0.3, "float": lambda: 0.3, "int": lambda: 2}
        needed = [each for each in op._schema.arguments if not each.has_default_value() and not each.kwarg_only]
        row = [kinds.get(str(each.type), lambda: False)() for each in needed]
        try:
            expected = op(*row)
        except (RuntimeError, TypeError):  # it wants other arguments
            continue
        work = describe(operator, row, {}, torch.device("cpu"), card)
        for position in work.reusable(range(len(work.views))) if work else ():
            memories = [place.get(row).clone() for place in work.places]
            (actual,) = work.overwriting(position).run(row, memories)
            assert actual.data_ptr() == memories[position].data_ptr(), op
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=str(op))
            tried += 1
    assert tried > 100
