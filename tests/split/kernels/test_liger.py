"""Liger's own kernels, in Triton's interpreter where that is switched on, and a stand-in for its mean loss."""

import importlib
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparing import assert_split_and_same, assert_whole_and_same
from support import assert_same, followers, leading, split, splitting

from abreast._comm.foreign_kernels import foreign_kernel
from abreast._split.tally import Reason

SESSIONS = [splitting, leading]
TARGETS = {"uneven": [1, -100, -100, 4, 0], "one device has none": [1, 2, 3, -100, -100]}


def _complete_the_interpreter(*_):
    """It has none of the card's mathematical library, and leaves floats as Python's."""
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    libdevice.rsqrt = lambda x: tl.math.rsqrt(x)
    libdevice.tanh = lambda x: 1 - 2 / (tl.exp(2 * x) + 1)
    stock = interpreter._implicit_cvt

    def converted(value):
        if not isinstance(value, float):
            return stock(value)
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)

    interpreter._implicit_cvt = converted
    return []


class _OnUnpickling:
    def __reduce__(self):
        return _complete_the_interpreter, ()


@pytest.fixture(scope="module")
def ops():
    assert os.environ.get("TRITON_INTERPRET") == "1"
    _complete_the_interpreter()
    assert foreign_kernel(followers(2), _OnUnpickling(), torch.device("cpu"))
    return importlib.import_module("liger_kernel.ops")


def tracked(*size):
    return torch.randn(size, requires_grad=True)


class LigerCrossEntropyFunction(torch.autograd.Function):
    """As Liger's does, it works out the gradient in forward, and scales that in place unless it is given 1."""

    __module__ = "liger_kernel.ops.cross_entropy"

    @staticmethod
    def forward(ctx, _input, target, weight, ignore_index=-100, reduction="mean"):
        with torch.enable_grad():
            x = torch.tensor(_input.numpy(force=True), requires_grad=True)
            loss = F.cross_entropy(x, target, weight, ignore_index=ignore_index, reduction=reduction).nan_to_num()
            ctx.gradient = torch.autograd.grad(loss, x)[0].nan_to_num()
        counted = target != ignore_index
        return loss.detach(), None, (x.argmax(1) == target).sum() / counted.sum(), x.argmax(1)

    @staticmethod
    def backward(ctx, gradient, *_):
        return ctx.gradient.mul_(gradient), *[None] * (len(ctx.needs_input_grad) - 1)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("has_weights", [False, True])
@pytest.mark.parametrize("targets", [*TARGETS.values(), [-100] * 5])
def test_a_mean_is_over_the_tokens_that_count_on_all_devices(reduction, has_weights, targets):
    weights = torch.rand(6) + 0.1 if has_weights else None
    assert_split_and_same(
        splitting,
        lambda x, target: LigerCrossEntropyFunction.apply(x, target, weights, -100, reduction),
        [tracked(5, 6), torch.tensor(targets)],
        {0: (), 1: ()},
        1e-5,
    )


def test_a_second_backward_through_a_mean_gives_the_same_again():
    x, target = tracked(5, 6), torch.tensor(TARGETS["uneven"])
    with splitting():
        loss = LigerCrossEntropyFunction.apply(split(x), target, None)[0]
        gradients = [torch.autograd.grad(loss, x, retain_graph=keeps)[0] for keeps in (True, False)]
    assert_same(gradients, [*torch.autograd.grad(F.cross_entropy(x, target), x)] * 2, 1e-5)


@pytest.mark.libraries
@pytest.mark.parametrize("session", SESSIONS)
@pytest.mark.parametrize("cut", [(0,), (0, (0, 3, 3)), (1, None, True)], ids=["examples", "none", "tokens"])
def test_its_layers(ops, session, cut):
    x, other, weight, bias = tracked(3, 4, 8), tracked(3, 4, 8), tracked(8), tracked(8)
    for function, tensors, cuts in [
        (lambda x, w: ops.LigerRMSNormFunction.apply(x, w, 1e-6), [x, weight], {0: cut}),
        (lambda *each: ops.LigerFusedAddRMSNormFunction.apply(*each, 1e-6), [x, other, weight], {0: cut}),
        (lambda *each: ops.LigerLayerNormFunction.apply(*each, 1e-6), [x, weight, bias], {0: cut}),
        (lambda a, b: ops.LigerSiLUMulFunction.apply(a, b), [x, other], {0: cut, 1: cut}),
        (lambda y: ops.swiglu.LigerFusedGateUpSiLUMulFunction.apply(y.flatten(0, 1)), [x], {0: cut}),
        (lambda a, b: ops.LigerGELUMulFunction.apply(a, b), [x, other], {0: cut, 1: cut}),
    ]:
        assert_split_and_same(session, function, tensors, cuts, 1e-5)
    for angles in (torch.randn(1, 4, 4), torch.randn(3, 4, 4), torch.randn(4, 4)):
        assert_split_and_same(
            session,
            lambda q, k, *rest: ops.LigerRopeFunction.apply(q.transpose(1, 2), k.transpose(1, 2), *rest),
            [tracked(3, 4, 2, 4), tracked(3, 4, 1, 4), angles.cos(), angles.sin()],
            {0: cut, 1: cut},
            1e-5,
        )


@pytest.mark.libraries
@pytest.mark.parametrize("session", SESSIONS)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("targets", TARGETS.values(), ids=TARGETS)
def test_its_losses(ops, session, reduction, targets):
    def without_metrics_gradients(results):
        return results[0], *(each.detach() for each in results[1:])

    for weights, z_scale in [(None, 0.1), (torch.rand(6) + 0.1, 0.0)]:
        options = weights, -100, z_scale, 0.1, reduction, 5.0, True

        def plain(x, target, options=options):
            return without_metrics_gradients(ops.LigerCrossEntropyFunction.apply(x, target, *options, True, True))

        def fused(x, weight, target, bias, options=options):
            function = ops.LigerFusedLinearCrossEntropyFunction
            return without_metrics_gradients(function.apply(x, weight, target, bias, *options, None, False, True, True))

        target = torch.tensor(targets)
        assert_split_and_same(session, plain, [tracked(5, 6), target], {0: ()}, 1e-5)
        assert_split_and_same(session, fused, [tracked(5, 4), tracked(6, 4), target, tracked(6)], {0: (), 2: ()}, 1e-5)


@pytest.mark.libraries
def test_a_loss_with_two_denominators_runs_whole(ops):
    weights = torch.rand(6)
    assert_whole_and_same(
        lambda x, target: ops.LigerCrossEntropyFunction.apply(x, target, weights, -100, 0.1)[0],
        [tracked(5, 6), torch.tensor(TARGETS["uneven"])],
        {0: ()},
        Reason.NO_RULE,
        1e-5,
    )
