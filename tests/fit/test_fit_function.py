"""`abreast.fit`, with real budgets. Peaks are measured by torch's profiler."""

import contextlib
import copy
import gc
import pickle
import re

import numpy as np
import pytest
import squeezing  # noqa: F401
import torch
import torch.nn.functional as F
from memory_models import MODELS, Task, contrastive
from plan_cpu import measured
from support import assert_same
from torch import nn

import abreast
from abreast._fit.deferred_tensor import DeferredTensor
from abreast._fit.work import Work
from abreast._ops.costs.card_models import bytes_in
from abreast._run.fit_function import _Fitted

pytestmark = pytest.mark.usefixtures("float64")
MIB = 2**20


@pytest.fixture(autouse=True)
def _closing(own_objects_only):
    yield
    if _Fitted.current is not None:
        _Fitted.current.close()


def train(make, memory=None, steps=2):
    """The state at the end, the peak, and what was chosen."""
    kept = {}

    def work():
        torch.manual_seed(0)
        task = make()
        optimizer = torch.optim.SGD(task.model.parameters(), 0.01, momentum=0.9)
        if memory is not None:
            assert abreast.fit(task.model, memory=memory) is task.model
        for _ in range(steps):
            optimizer.zero_grad()
            task.loss(task.model, *task.batch).backward()
            optimizer.step()
        kept["choice"] = memory and _Fitted.current.fitter.choice
        kept["state"] = [np.array(each.tolist()) for each in task.model.state_dict().values()]

    peak = measured(work)[1]
    return kept["state"], peak, kept["choice"]


def fitted(make, share):
    expected, plain_peak, _ = train(make)
    state, peak, choice = train(make, int(share * plain_peak))
    assert_same(state, expected)
    assert peak <= share * plain_peak
    return choice


def mlp(width=32, depth=6, *extra):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), *map(copy.deepcopy, extra), nn.Tanh())]
    return nn.Sequential(*layers)


def regression(*extra, rows=2048):
    return Task(mlp(32, 6, *extra), (torch.randn(rows, 32),), lambda model, x: model(x).square().mean(), [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes"),
    [("unet", (32, 8)), ("transformer", (128, 16, 64)), ("resnet", (32, 16))],
)
def test_a_quarter_of_the_peak_is_met_with_the_same_weights(name, sizes):
    assert fitted(lambda: MODELS[name](*sizes), 0.25).has_remedies


def test_a_mean_loss_runs_in_chunks_with_nothing_recomputed(capsys):
    choice = fitted(lambda: regression(rows=16384), 0.25)
    assert choice.chunks > 1
    assert choice.extra_flops_share == 0
    assert f"rows run in {choice.chunks} chunks" in capsys.readouterr().err


def test_batch_norm_dropout_and_a_contrastive_loss_stay_exact():
    def make():
        model = mlp(64, 8, nn.BatchNorm1d(64), nn.Dropout(0.2))
        return Task(
            model.append(nn.Flatten(0)).append(nn.Unflatten(0, (32, -1))), (*torch.randn(2, 512, 64),), contrastive, []
        )

    assert fitted(make, 0.4).recomputed_bytes


ATTENTIONS = {
    "matmul": lambda q, k, v: (q @ k.mT / 3).softmax(-1) @ v,
    "bmm": lambda q, k, v: torch.bmm(F.softmax(torch.bmm(q * 0.3, k.transpose(1, 2)), dim=2), v),
    "einsum and a mask": lambda q, k, v: torch.einsum(
        "bij,bjd->bid",
        torch.einsum("bid,bjd->bij", q, k).masked_fill_(torch.arange(k.shape[1]) % 7 == 0, -torch.inf).softmax(-1),
        v,
    ),
}


@pytest.mark.parametrize("attend", ATTENTIONS.values(), ids=ATTENTIONS)
def test_attention_over_one_example_never_holds_all_its_scores(attend):
    def make():
        return Task(
            nn.Linear(8, 24), (torch.randn(1, 1024, 8),), lambda model, x: attend(*model(x).chunk(3, -1)).sum(), []
        )

    state, peak, choice = train(make, 4 * MIB)  # the scores have 8 MiB
    assert_same(state, train(make)[0])
    assert peak <= 4 * MIB
    assert choice.attention_chunks > 1


def test_forward_and_its_hooks_run_once_and_see_the_whole_batch():
    model, seen = abreast.fit(mlp(), "2MiB"), []
    model[2].register_forward_hook(lambda module, inputs, output: seen.append(tuple(output.shape)))
    model(torch.randn(2048, 32)).square().mean().backward()
    assert seen == [(2048, 32)]
    assert _Fitted.current.fitter.choice.has_remedies
    assert all(type(weight.grad) is torch.Tensor for weight in model.parameters())


def test_a_run_that_fits_keeps_its_bits_and_is_soon_not_even_recorded(capsys):
    expected, kinds = train(regression, steps=4)[0], []

    def make():
        task = regression()
        task.model.register_forward_hook(lambda module, inputs, output: kinds.append(type(output)))
        return task

    assert_same(train(make, "64MiB", steps=4)[0], expected, 0)
    assert kinds == [DeferredTensor] * 2 + [torch.Tensor] * 2
    assert capsys.readouterr().err.count("is left alone") == 1


def test_it_plans_again_when_the_batch_grows(capsys):
    def make():
        rows = iter([64, 64, 64, 4096])
        return Task(mlp(), (), lambda model: model(torch.randn(next(rows), 32)).square().mean(), [])

    state, peak, _ = train(make, "4MiB", steps=4)
    expected, plain_peak, _ = train(make, steps=4)
    assert_same(state, expected)
    assert peak <= 4 * MIB < plain_peak
    assert re.search("left alone.*has grown", capsys.readouterr().err, re.S)


def test_where_nothing_is_enough_no_step_is_taken_and_the_least_budget_works():
    with pytest.raises(RuntimeError, match=r"smallest peak.*bf16") as refusal:
        train(regression, "600KiB")
    least = bytes_in(re.search(r"can reach is ([\d.]+ \w+)", str(refusal.value))[1])
    del refusal
    gc.collect()
    assert train(regression, int(least * 1.05))[1] <= least * 1.05


def test_a_result_that_is_read_after_the_step_is_that_of_the_old_weights_and_inputs():
    model, array = nn.Sequential(nn.Linear(2, 32), mlp()), np.random.default_rng(0).normal(size=(4096, 2))
    expected = model(torch.from_numpy(array)).tolist()
    abreast.fit(model, "4MiB")
    output = model(torch.from_numpy(array))
    output.square().mean().backward()
    assert output.deferred_cell.value.memory is None
    array[:] = 0
    for weight in model.parameters():
        weight.data.zero_()
    assert_same(np.array(output.tolist()), np.array(expected))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_fits_too_and_gives_plain_tensors(mode):
    model, x = nn.Sequential(nn.Linear(8, 512), nn.ReLU(), nn.Linear(512, 2)), torch.randn(2048, 8)
    with mode():
        expected, outputs = model(x), []
        abreast.fit(model, "2MiB")
        assert measured(lambda: outputs.append(model(x)))[1] < 2 * MIB
    assert type(outputs[0]) is torch.Tensor
    assert_same(outputs[0], expected)


def test_a_weight_is_read_anew_after_a_kernel_has_asked_to_write_to_its_old_values(monkeypatch):
    def run(work, row, memories):
        for memory in memories:
            torch._C.StorageBase.data_ptr(memory.untyped_storage())  # as those of SyncBatchNorm do
        return stock(work, row, memories)

    stock, model, x = Work.run, abreast.fit(nn.Linear(3, 3, bias=False), "1MiB"), torch.eye(3)
    monkeypatch.setattr(Work, "run", run)
    before = model(x)
    expected = 2 * np.array(before.tolist())
    model.weight.data.mul_(2)
    assert_same(np.array(model(x).tolist()), expected)


def outdated_views():
    """Asked for its `grad_fn`, the first would make a new one, and the second would raise."""
    base = torch.ones(4, dtype=torch.complex64, requires_grad=True) * 1
    views = [torch.view_as_real(base), base.unbind()[0]]
    base.mul_(2)
    return views


def unusual_tensors():
    x, escaped = torch.ones(2, 2, dtype=torch.float32), []
    torch.func.grad(lambda x: escaped.append(x) or x.sum())(x)
    torch.vmap(lambda x: escaped.append(x) or x)(x)
    with torch.inference_mode():
        frozen = x + 1
    nested = torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged)
    return [*escaped, frozen, nested, x.to_sparse_csr(), x.to_mkldnn(), x.to("meta"), nn.UninitializedParameter()]


@pytest.mark.parametrize("make", [outdated_views, unusual_tensors])
def test_whatever_else_the_script_holds_is_left_alone(make):
    held, model, x = make(), nn.Linear(3, 2), torch.randn(2, 3)
    expected = model(x)
    output = abreast.fit(model, "1MiB")(x)
    assert isinstance(output, DeferredTensor)
    assert_same(output, expected)
    del held


def test_a_deferred_tensor_prints_pickles_and_copies_as_a_plain_one():
    model, x = nn.Linear(3, 2), torch.randn(2, 3)
    expected = model(x)
    output = abreast.fit(model, "1MiB")(x)
    assert isinstance(output, DeferredTensor)
    assert repr(output) == repr(expected)
    assert f"{output.sum():.3f}" == f"{expected.sum():.3f}"
    for copied in (pickle.loads(pickle.dumps(output.detach())), copy.deepcopy(output.detach()), abreast.whole(output)):
        assert type(copied) is torch.Tensor
        assert torch.equal(copied, expected)


def test_the_patches_go_with_the_model():
    stock = nn.Module.__call__
    model = abreast.fit(mlp())
    assert nn.Module.__call__ is not stock
    del model
    gc.collect()
    assert nn.Module.__call__ is stock
    assert "data" not in vars(torch.Tensor)


@pytest.mark.parametrize("memory", ["lots", "-1GB", 0, 0.5, float("nan"), [1]])
def test_a_bad_budget_is_refused(memory):
    with pytest.raises(RuntimeError, match="not an amount of memory"):
        abreast.fit(mlp(), memory)


def test_one_hot_refuses_a_class_that_is_out_of_range():
    model = abreast.fit(nn.Linear(3, 2), "1MiB")
    classes = model(torch.randn(4, 3)).argmax(1)
    assert isinstance(classes, DeferredTensor)
    assert F.one_hot(classes, 2).sum(1).tolist() == [1] * 4
    with pytest.raises(RuntimeError, match="out of bounds"):
        F.one_hot(classes + 2, 2).tolist()


def _precisions():
    return torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.conv.fp32_precision


@contextlib.contextmanager
def _products_in(precision):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        yield
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize("scope", [torch.backends.flags, _products_in], ids=["all", "products"])
def test_an_operator_runs_with_the_precision_that_it_was_called_under(monkeypatch, scope):
    ran, run = [], Work.run

    def noting(work, *args):
        if work.flops:
            ran.append(_precisions())
        return run(work, *args)

    monkeypatch.setattr(Work, "run", noting)
    model, usual = abreast.fit(nn.Linear(3, 3), "1MiB"), _precisions()
    for _ in range(2):  # the first must not cut a setting off from its parent
        ran.clear()
        with scope("tf32"):
            special, hidden = _precisions(), model(torch.randn(4, 3))
        output = model(hidden)
        assert not ran
        output.tolist()
        assert special != usual == _precisions()
        assert ran == [special, usual]


def test_thin_tiles_of_a_volume_keep_the_budget():
    """For those, the CPU would choose a kernel that copies each voxel 27 times."""
    torch.set_default_dtype(torch.float32)

    def make():
        layers = [layer for _ in range(4) for layer in (nn.Conv3d(8, 8, 3, padding=1), nn.Tanh())]
        model = nn.Sequential(nn.Conv3d(1, 8, 3, padding=1), *layers, nn.Conv3d(8, 1, 3, padding=1))
        return Task(model, (torch.randn(1, 1, 192, 24, 24),), lambda model, x: model(x).square().mean(), [])

    expected, plain_peak, _ = train(make)
    state, peak, choice = train(make, plain_peak // 4)
    assert_same(state, expected, 1e-5)
    assert choice.tiles > 1 and peak <= plain_peak // 4
