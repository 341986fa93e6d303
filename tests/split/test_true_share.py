"""The report's share, against a count that is made at the kernels."""

import json
import re
from math import prod

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, leading, splitting
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import abreast
from abreast._split.tally import Reason


class Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return torch.mm(x, weight.T, out=torch.empty(len(x), len(weight)))

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ abreast.whole(x)


def test_all_work_is_counted_and_the_whole_part_is_what_ran_whole(float64):
    conv, weight, x = nn.Conv2d(2, 4, 3), nn.Parameter(torch.randn(50, 16)), torch.randn(6, 2, 4, 4)

    def step():
        return torch.autograd.grad(Tiled.apply(conv(x).flatten(1), weight).sin().sum(), [weight, conv.weight])

    with FlopCounterMode(display=False) as kernels:
        expected = step()
    with leading() as session:
        assert_same(step(), expected)
        tally = session.tally
        assert 2 * (tally.split_work + tally.whole_work.total()) == kernels.get_total_flops()
        assert tally.whole_work.total() == 6 * 50 * 16  # the weight's gradient alone


MULTIPLY_ADDS = {  # from the shapes of the arguments. The convolution keeps its size, and has both gradients.
    "aten::mm": lambda left, right, *_: prod(left) * right[-1],
    "aten::bmm": lambda left, right, *_: prod(left) * right[-1],
    "aten::addmm": lambda bias, left, right, *_: prod(left) * right[-1],
    "aten::convolution": lambda x, weight, *_: prod(x) // x[1] * prod(weight),
    "aten::convolution_backward": lambda grad, x, weight, *_: 2 * prod(x) // x[1] * prod(weight),
}


def work_of_this_process(step, file):
    """As the profiler saw it. An operator on split tensors is only a frame around that on the lead's part."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        step()
    profile.export_chrome_trace(str(file))
    events = [each for each in json.loads(file.read_text())["traceEvents"] if each.get("name") in MULTIPLY_ADDS]

    def is_within(inner, outer):
        return inner is not outer and outer["ts"] <= inner["ts"] < outer["ts"] + outer["dur"]

    convolutions = [each for each in events if "convolution" in each["name"]]
    products = [each for each in events if each not in convolutions]
    products = [each for each in products if not any(is_within(each, outer) for outer in convolutions)]
    kernels = [
        each for kind in (convolutions, products) for each in kind if not any(is_within(inner, each) for inner in kind)
    ]
    return sum(MULTIPLY_ADDS[each["name"]](*each["args"]["Input Dims"]) for each in kernels)


@pytest.mark.parametrize("rows_of_head", [8, 1])
def test_the_share_is_what_the_leads_kernels_were_spared(rows_of_head, tmp_path):
    body = nn.Sequential(nn.Linear(16, 16), nn.Conv1d(4, 4, 3, padding=1))
    head, x = nn.Sequential(nn.Linear(16, 64), nn.Linear(64, 4)), torch.randn(8, 4, 16)

    def step():
        tokens = body(x)
        mixed = (tokens @ tokens.mT).softmax(-1) @ tokens
        (mixed.sum() + head(torch.ones(rows_of_head, 16)).sum()).backward()

    alone = work_of_this_process(step, tmp_path / "alone.json")
    with leading():
        step()  # so that the extension takes over
        on_lead = work_of_this_process(step, tmp_path / "lead.json")
        share = abreast.explain().split_share
    assert share == pytest.approx(2 * (1 - on_lead / alone))  # the follower has half of what is split
    assert (share == 1) == (rows_of_head > 1)


def counted_work(step):
    with splitting() as session:
        step()
    assert not session.tally.whole_work
    return session.tally.split_work


def test_a_recurrent_layers_backward_is_counted():
    layer, x = nn.LSTM(4, 8, bias=False), torch.randn(3, 6, 4, requires_grad=True)
    assert counted_work(lambda: layer(x)[0].sum().backward()) == 3 * counted_work(lambda: layer(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_traced_convolution_is_split_and_counted():
    layer, x = nn.Conv1d(2, 4, 3), torch.randn(6, 2, 5)
    traced = torch.jit.trace(layer, x)
    assert counted_work(lambda: traced(x)) == counted_work(lambda: layer(x)) > 0


def test_a_batched_product_with_a_weight_is_split_by_rows():
    weight, x = nn.Parameter(torch.randn(3, 4, 5)), torch.randn(3, 6, 4)
    expected = torch.bmm(x, weight)
    assert counted_work(lambda: assert_same(torch.bmm(x, weight), expected, 1e-6)) == 3 * 6 * 4 * 5


def test_a_functions_split_forward_is_training_too():
    with splitting():
        Tiled.apply(nn.Linear(8, 8)(torch.ones(4, 8)), nn.Parameter(torch.ones(3, 8)))
        assert (abreast.explain().training_share, abreast.explain().evaluation_share) == (1, None)


def test_training_and_evaluation_have_shares_of_their_own():
    layer = nn.Linear(8, 8)
    with splitting():
        layer(torch.ones(1, 8)).sum().backward()
        with torch.no_grad():
            layer(torch.ones(8, 8))
        report = abreast.explain()
    assert (report.training_share, report.evaluation_share) == (0, 1)
    assert "0% of training, and 100% of what had no gradients" in str(report)


def test_a_librarys_line_is_named_beside_the_scripts():
    import einops

    with splitting():
        einops.reduce(F.linear(torch.ones(4, 3), nn.Parameter(torch.ones(3, 3))), "b c -> c", "prod")
        (gather,) = abreast.explain().gathers
    assert gather.file == __file__ and re.fullmatch(r"einops/\w+\.py:\d+", gather.within)


def test_advice_names_the_librarys_line_too():
    import einops

    with splitting():
        einops.einsum(torch.ones(4, 3), torch.ones(3, 3), "b c, c d -> b d")
        advice = str(abreast.explain()).splitlines()[-1]
    assert re.fullmatch(r"What would help most: .* abreast.split. See \S+\.py:\d+, in einops/\w+\.py:\d+\.", advice)


def test_advice_goes_to_the_cause_and_not_to_its_backward():
    x = torch.ones(4, 4, requires_grad=True)
    with splitting():
        (x @ x).sum().backward()
        report = str(abreast.explain())
    assert Reason.WHOLE_BEFORE.value in report and f"What would help most: {Reason.NO_WEIGHT.advice}" in report


def test_a_reason_says_what_to_do_only_where_it_first_appears():
    with splitting():
        nn.Linear(3, 3)(torch.ones(4, 3)).tolist()
        nn.Linear(3, 3)(torch.ones(4, 3)).tolist()
        report = str(abreast.explain())
    assert (report.count(Reason.LEAVES_TORCH.value), report.count(Reason.LEAVES_TORCH.advice)) == (2, 1)


class Fused(torch.autograd.Function):
    """It works out its gradient in forward, as fused losses do."""

    @staticmethod
    def forward(ctx, x):
        x = abreast.whole(x)
        ctx.gradient = x @ torch.ones(8, 8)
        return (x * ctx.gradient).sum() / 2

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.gradient


@pytest.mark.parametrize(("trains", "shares"), [(True, (0.5, None)), (False, (None, 0.5))])
def test_a_functions_forward_is_training_if_it_is_differentiated(trains, shares):
    with splitting(), torch.set_grad_enabled(trains):
        Fused.apply(nn.Linear(8, 8)(torch.ones(4, 8)))
        report = abreast.explain()
    assert (report.training_share, report.evaluation_share) == shares
