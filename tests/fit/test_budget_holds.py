"""A budget covers every tensor, wherever it is made, and a run that passes it says so."""

import pytest
import torch
from support import assert_same, run_script, splitting
from torch import nn

import abreast
from abreast._fit.budget import Fit
from abreast._fit.deferred_tensor import DeferredTensor
from abreast._fit.fitter import fitting
from abreast._fit.work import Work

pytestmark = pytest.mark.usefixtures("float64", "own_objects_only")
MIB = 2**20


def on_a_card(script, memory=None):
    """The script's result, and the card's peak."""
    with abreast.simulate(1), fitting(memory and Fit(memory)):
        torch.manual_seed(0)
        return script(), torch.cuda.max_memory_allocated()


def assert_is_fitted(script, memory):
    (expected, plain_peak), (result, peak) = on_a_card(script), on_a_card(script, memory)
    assert_same(result, expected)
    assert peak <= memory < plain_peak


def nearest(points, anchors):
    return (points[:, None] - anchors).abs().sum(2).amin(0)


class Matching(nn.Linear):
    def forward(self, anchors, points):
        return (super().forward(anchors)[:, 0] - nearest(points, anchors)).square().mean()


class Criterion(nn.Module):
    def forward(self, scores, anchors, points):
        return (scores - nearest(points, anchors)).square().mean()


LOSSES = {
    "in the model": (Matching, lambda model, anchors, points: model(anchors, points)),
    "in a module with no weights": (nn.Linear, lambda model, x, points: Criterion()(model(x)[:, 0], x, points)),
    "in a function": (nn.Linear, lambda model, x, points: (model(x)[:, 0] - nearest(points, x)).square().mean()),
}


@pytest.mark.parametrize(("kind", "loss_of"), LOSSES.values(), ids=LOSSES)
def test_a_large_tensor_that_comes_late_and_from_no_weight_is_fitted(kind, loss_of):
    def script():
        model, anchors, losses = kind(2, 1).cuda(), torch.rand(1024, 2).cuda(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for count in (3, 3, 3, 3, 512, 3):
            (loss := loss_of(model, anchors, torch.rand(count, 2).cuda())).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    assert_is_fitted(script, 2 * MIB)


def test_a_product_of_split_rows_outside_the_model_is_fitted():
    def script():
        model = nn.Linear(4, 8).cuda()
        z = model(torch.randn(512, 4).cuda())
        (z @ z.T).tanh().exp().square().mean().backward()
        return model.weight.grad.tolist()

    with abreast.simulate(1), splitting(), fitting(Fit(3 * MIB)):
        torch.manual_seed(0)
        result = script()
        assert torch.cuda.max_memory_allocated() <= 3 * MIB
        assert abreast.explain().split_share == 1
    expected, plain_peak = on_a_card(script)
    assert_same(result, expected)
    assert plain_peak > 6 * MIB


def test_a_step_that_fits_only_because_tensors_are_freed_early_is_not_left_alone(capsys):
    class Keeping(nn.Linear):
        def forward(self, x):
            steps = [super().forward(x).detach()]
            for _ in range(12):
                steps.append(steps[-1].cos())
            return (steps[-1].sum(0) * self.bias).sum()

    def script():
        model = Keeping(2, 32).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            model(torch.randn(1024, 2).cuda()).backward()
            optimizer.step()
        return model.bias.tolist()

    assert_is_fitted(script, 2 * MIB)
    assert "freed as soon as" in capsys.readouterr().err


def test_layers_that_are_called_through_a_method_are_fitted():
    class Decoder(nn.ModuleList):
        def decode(self, x):
            return self[1](nn.functional.interpolate(self[0](x), scale_factor=8).relu()).mean((1, 2, 3))

    def script():
        decoder = Decoder([nn.Conv2d(2, 16, 1), nn.Conv2d(16, 1, 1)]).cuda()
        with torch.no_grad():
            return [decoder.decode(torch.randn(16, 2, 8, 8).cuda()).tolist() for _ in range(3)]

    assert_is_fitted(script, 4 * MIB)


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(8))

    def forward(self, x, cache):
        for at, layer in enumerate(self.layers):
            cache[at] = torch.cat([cache[at], layer(x)], 1)
            x = cache[at].mean(1, keepdim=True)
        return x


def generating(seen):
    model, x = Caching().cuda(), torch.randn(8, 1, 64).cuda()
    model.layers[0].register_forward_hook(lambda *_: seen.append(torch._C._len_torch_dispatch_stack()))
    cache = [x.clone() for _ in model.layers]
    with torch.no_grad():
        for _ in range(60):
            x = model(x, cache)
    assert not isinstance(x, DeferredTensor)
    return x.tolist()


def test_a_cache_that_fills_most_of_the_budget_is_not_held_twice(monkeypatch):
    expected, plain_peak = on_a_card(lambda: generating([]))
    monkeypatch.setattr(Work, "run", lambda *_: pytest.fail("a call was deferred"))
    result, peak = on_a_card(lambda: generating([]), int(1.5 * plain_peak))
    assert (result, peak) == (expected, plain_peak)


def test_most_calls_of_a_loop_that_generates_are_left_alone():
    modes = []
    on_a_card(lambda: generating(modes), 64 * MIB)
    assert 0 < sum(each > min(modes) for each in modes) <= 5


@pytest.mark.parametrize("resets", [False, True])
def test_a_run_that_passes_its_budget_says_so_even_if_it_never_steps(capsys, resets):
    def script():
        torch.zeros(MIB // 4, device="cuda")
        if resets:
            torch.cuda.reset_peak_memory_stats()

    on_a_card(script, MIB)
    assert capsys.readouterr().err.count("the peak has reached 2.00 MiB, which is over the budget") == 1
    on_a_card(script, 3 * MIB)
    assert not capsys.readouterr().err


@pytest.mark.slow
def test_on_the_cpu_it_says_so_too(tmp_path):
    source = "import torch; torch.ones({}, dtype=torch.uint8).sum(dtype=torch.uint8)"
    over, within = (
        run_script(tmp_path, source.format(each * MIB), "-n", 1, "--memory", "100MiB") for each in (400, 90)
    )
    assert "over the budget" in over.stderr
    assert "over the budget" not in within.stderr


def test_a_kernel_that_runs_out_of_memory_is_given_more_room(monkeypatch):
    def script():
        model = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 64), nn.Tanh()).cuda()
        model(torch.randn(2048, 4).cuda()).square().mean().backward()
        return [each.tolist() for each in (*model.buffers(), *(weight.grad for weight in model.parameters()))]

    run, failures = Work.run, ["aten.native_batch_norm_backward", "aten.tanh_backward"]

    def failing(work, *args):
        if failures and work.operator.name.replace("cudnn", "native") == failures[-1]:
            raise torch.OutOfMemoryError(failures.pop())
        return run(work, *args)

    expected = on_a_card(script)[0]
    monkeypatch.setattr(Work, "run", failing)
    assert_same(on_a_card(script, 8 * MIB)[0], expected)
    assert not failures
