"""bitsandbytes' layers, on its backend for the CPU."""

import importlib

import pytest
import torch
from comparing import assert_split_and_same
from support import leading, split, splitting

pytestmark = pytest.mark.libraries
SESSIONS = [splitting, leading]


@pytest.fixture
def bnb():
    return importlib.import_module("bitsandbytes")


@pytest.mark.parametrize("session", SESSIONS)
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_layer_of_four_bits(bnb, session, is_nested, is_trained):
    layer = bnb.nn.Linear4bit(64, 128, compress_statistics=is_nested, quant_type="nf4").to("cpu")
    layer.bias.requires_grad_(is_trained)
    for size in [(3, 64), (3, 2, 64)]:
        assert_split_and_same(session, layer, [torch.randn(size, requires_grad=is_trained)], {0: ()}, 1e-4)


@pytest.mark.parametrize("session", SESSIONS)
@pytest.mark.parametrize("threshold", [0.0, 6.0])
@pytest.mark.parametrize("is_training", [False, True])
def test_a_layer_of_eight_bits_finds_its_outliers_in_all_rows(bnb, session, threshold, is_training):
    layer = bnb.nn.Linear8bitLt(32, 16, bias=False, has_fp16_weights=False, threshold=threshold)
    layer = layer.to("cpu").train(is_training)
    for size in [(3, 32), (3, 2, 32)]:
        x = torch.randn(size)
        x[0, ..., 3], x[2, ..., 7] = 9.0, -8.0
        assert_split_and_same(session, layer, [x.requires_grad_()], {0: ()}, 1e-5)


def test_quantised_weights_are_sent_once(bnb):
    layer = bnb.nn.Linear4bit(512, 512, bias=False, compress_statistics=False).to("cpu")
    with leading() as session:
        x, sent = split(torch.randn(4, 512, requires_grad=True)), []
        for _ in range(3):
            torch.autograd.grad(layer(x).sum(), x)
            sent.append(session.devices.mirrors.sent_bytes)
    assert sent[2] - sent[0] < 100
