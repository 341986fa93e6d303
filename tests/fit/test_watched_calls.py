"""Tracers and dispatch modes must meet a model's operators as they would without `--fit`."""

import io

import onnx
import pytest
import torch
from squeezing import squeezed
from support import assert_same
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.flop_counter import FlopCounterMode

import abreast
from abreast._fit.deferred_tensor import DeferredTensor
from abreast._replay.compiled.backend import _never_trace_ourselves

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


def traced(model, x):
    with torch.no_grad():
        return torch.jit.trace(model, x, check_trace=False)(x + 1)


def in_onnx(model, x):
    torch.onnx.export(model, (x,), file := io.BytesIO(), dynamo=False)
    return [len(node.op_type) for node in onnx.load_from_string(file.getvalue()).graph.node]


def counted(model, x):
    x = abreast.whole(x.detach())
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    return counter.get_total_flops()


def branched(model, x):
    _never_trace_ourselves()  # as it is once anything has been compiled
    y = torch.cond(x.sum() > 0, lambda x: model(x).sin(), lambda x: model(x).cos(), (x,))
    return y, torch.autograd.grad(y.sum(), model[0].weight)


class Attending(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        return flex_attention(x, x, x, score_mod=lambda score, batch, head, query, key: score + (query - key) / 4)


def attended(model, x):
    torch.manual_seed(0)
    with torch.no_grad():
        return Attending(5, 16)(x)


@pytest.mark.parametrize(
    "watch", [traced, counted, *(pytest.param(each, marks=pytest.mark.slow) for each in (in_onnx, branched, attended))]
)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_what_watches_a_call_sees_what_it_would_have(watch):
    stem, x = nn.Conv2d(2, 2, 1), torch.randn(6, 2, 5, 5)
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 3))
    expected = watch(model, stem(x))
    with squeezed():
        features = stem(x)
        assert isinstance(features, DeferredTensor)
        assert_same(watch(model, features), expected)
