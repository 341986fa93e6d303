"""`torch.compile` on split tensors."""

import contextlib
import copy

import pytest
import torch
import torch._dynamo
import torch.nn.functional as F
from support import assert_same, leading, run_command, run_script, split
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import abreast
from abreast._replay import fusing
from abreast._replay.compiled import backend
from abreast._split.tally import Reason
from abreast._split.tensor import is_split

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.slow]


@pytest.fixture
def segments(monkeypatch):
    """Each stretch that the lead has given to Inductor."""
    made, stock = [], fusing._Stretch.compiled
    monkeypatch.setattr(fusing._Stretch, "compiled", lambda *args: made.append(args[0]) or stock(*args))
    return made


@contextlib.contextmanager
def compiling(parts=2, **options):
    torch.compiler.reset()
    with leading(parts, **options) as session, contextlib.ExitStack() as stack:
        for patch in backend.patches(session, "auto"):
            stack.enter_context(patch)
        stack.callback(torch.compiler.reset)
        yield session


def train(model, run, batch, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        run(*batch).backward()
        optimizer.step()
    return model.state_dict()


def assert_trains_alike(model, batch, parts=2, steps=3):
    oracle = copy.deepcopy(model)
    expected = train(oracle, oracle, batch, steps)
    with compiling(parts):
        assert_same(train(model, torch.compile(model, fullgraph=True), batch, steps), expected)
        assert "Not replayed" not in str(abreast.explain())
        return abreast.explain()


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(11, 8), nn.Embedding(5, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
        self.head = nn.Linear(8, 11)
        self.head.weight = self.words.weight

    def forward(self, tokens):
        logits = self.head(self.layer(self.words(tokens) + self.places(torch.arange(5))))
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0)


class Contrastive(nn.Sequential):
    def __init__(self):
        layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()]
        super().__init__(*layers, nn.Linear(16, 3))

    def forward(self, x):
        z = F.normalize(super().forward(x))
        return F.cross_entropy(z @ z.T * 3, torch.arange(len(z)).roll(1))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 4), nn.Linear(4, 4)
        self.register_buffer("average", torch.zeros(4))

    def forward(self, x):
        h = checkpoint(lambda x: self.first(x).tanh(), x, use_reentrant=False)
        with torch.no_grad():
            self.average.lerp_(h.mean((0, 1)), 0.5)
        left, right = self.second(Reversed.apply(h) - self.average.clone()).chunk(2, -1)
        torch._dynamo.graph_break()
        left = left * right.cumsum(0)
        left[:, 0] = 1
        return left.square().mean() + self.second.weight.norm()


def test_a_language_model_gathers_nothing_and_needs_few_segments(segments):
    report = assert_trains_alike(Language(), [torch.randint(11, (5, 5))])
    assert (report.split_share, report.gathers) == (1, ())
    assert 2 <= len(segments) <= 4


def test_batch_norm_and_a_contrastive_loss_see_the_whole_batch(segments):
    assert assert_trains_alike(Contrastive(), [torch.randn(6, 2, 6, 6)]).split_share == 1
    assert segments


def test_checkpoints_functions_buffers_and_graph_breaks(segments):
    report = assert_trains_alike(Unusual(), [torch.randn(4, 5, 3)])
    # `cumsum` mixes the rows, so backward goes on from a whole gradient.
    assert report.split_share > 0.5 and {each.reason for each in report._whole} == {Reason.WHOLE_BEFORE}
    assert segments


@pytest.mark.parametrize(("rows", "parts", "share"), [(3, 2, 1), (2, 3, 1), (1, 2, 0)])
def test_few_rows_are_still_exact(segments, rows, parts, share):
    model = nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.Linear(4, 1))
    model.register_forward_hook(lambda module, args, result: result.square().mean())
    assert assert_trains_alike(model, [torch.randn(rows, 3)], parts).split_share == share


def test_lengths_that_vary_are_split_and_fused(segments):
    def losses(run):
        return [run(torch.ones(4, length, 3).cumsum(1)).square().mean() for length in (2, 3, 5) * 4]

    model = nn.Sequential(nn.Linear(3, 8), nn.GELU(), nn.Linear(8, 2))
    expected = losses(model)
    with compiling(), torch.no_grad():
        assert_same(losses(torch.compile(model)), expected)
        assert abreast.explain().split_share == 1 and abreast.explain().replayed_share > 0.6
    assert len(segments) >= 3


def test_layers_that_are_compiled_one_by_one_are_each_replayed():
    model, x = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(6))), torch.randn(6, 4)
    model.register_forward_hook(lambda module, args, result: result.square().mean())
    expected = train(oracle := copy.deepcopy(model), oracle, [x], 4)
    with compiling():
        for layer in model:
            layer.forward = torch.compile(lambda x, layer=layer: layer[1](layer[0](x)))
        assert_same(train(model, model, [x], 4), expected)
        assert abreast.explain().split_share == 1 and abreast.explain().replayed_share > 0.7


def test_the_cut_moves_to_the_axis_that_lasts(segments):
    class OverTime(nn.Linear):
        def forward(self, x):
            return F.linear(super().forward(x).cumsum(0), self.weight).square().mean()

    report = assert_trains_alike(OverTime(3, 3), [torch.randn(4, 6, 3)], steps=4)
    assert {gather.count for gather in report.gathers} == {1}


def test_split_inputs_are_written_and_viewed_as_plain_ones_are(segments):
    def function(x, y):
        x.mul_(2)
        return x.t(), (x + y).exp()

    x, y = torch.randn(4, 3), torch.randn(4, 3)
    with compiling(), torch.inference_mode():
        for given in (split(x), split(x)):
            view, result = torch.compile(function)(given, split(y, 1))
        assert is_split(result)
        assert_same([given, result], [2 * x, (2 * x + y).exp()])
        given.zero_()
        assert_same(view, torch.zeros(3, 4))


def test_dropout_differs_between_rows_and_steps_and_backward_uses_its_mask():
    with compiling():
        dropout = torch.compile(lambda x: F.dropout(x * 1, 0.5))
        leaf = torch.ones(4, 200, requires_grad=True)
        first, second = dropout(split(leaf)), dropout(split(leaf))
        first.sum().backward()
        assert is_split(first)
        assert_same(leaf.grad, first)
        first, second = abreast.whole(first), abreast.whole(second)
    assert 0.4 < (first > 0).double().mean() < 0.6
    assert not torch.equal(first[:2], first[2:])
    assert not torch.equal(first, second)


def test_draws_are_those_of_one_compiled_device():
    def noised(x, weight):
        h = x @ weight
        return F.dropout(h + torch.randn_like(h), 0.5) * torch.rand(4, 1) + torch.randperm(3) + torch.randint(5, [3])

    def drawn():
        compiled = torch.compile(noised)
        torch.manual_seed(1)
        return [*(compiled(x, weight) for _ in range(3)), torch.rand(3)]

    x, weight = torch.randn(4, 3), nn.Parameter(torch.randn(3, 3))
    expected = drawn()
    with compiling():
        actual = drawn()
        assert is_split(actual[0])
        assert_same(actual, expected)


def test_a_weight_that_autocast_has_copied_still_starts_the_split(segments):
    model, x = nn.Sequential(nn.Linear(3, 8), nn.GELU(), nn.Linear(8, 2)).float(), torch.randn(4, 5, 3).float()

    def gradients(run):
        with torch.autocast("cpu", torch.bfloat16):
            loss = run(x).float().square().mean()
        return torch.autograd.grad(loss, list(model.parameters()))

    expected = gradients(model)
    with compiling():
        assert_same(gradients(torch.compile(model)), expected, 1e-2)
        assert (abreast.explain().split_share, abreast.explain().gathers) == (1, ())


def test_flex_attention_is_split_between_compiled_pieces(segments):
    def attend(x):
        heads = layer(x).view(4, 1, 5, 8)
        return flex_attention(heads, heads, heads) + 1

    layer, x = nn.Linear(3, 8).float(), torch.randn(4, 5, 3).float()
    with torch.no_grad():
        heads = layer(x).view(4, 1, 5, 8)
        with compiling():
            actual = torch.compile(attend)(x)
            assert (abreast.explain().split_share, abreast.explain().gathers) == (1, ()), abreast.explain()
            assert_same(actual, F.scaled_dot_product_attention(heads, heads, heads) + 1, 1e-5)


def test_other_backends_run_eagerly(segments):
    def refuse(graph, inputs):
        raise AssertionError("it would be given split tensors")

    with compiling():
        assert is_split(torch.compile(nn.Linear(3, 3), backend=refuse)(torch.randn(4, 3)))


SCRIPT = """
    import sys, time, torch
    from torch import nn
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    data = torch.utils.data.TensorDataset(torch.randn(30, 3), torch.randint(2, (30,)))
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 2))
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x, y):
        loss = nn.functional.cross_entropy(model(x), y)
        print(f"{loss:.9f}" if time.time() else "")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    if sys.argv[1:] == ["compiled"]:
        step = torch.compile(step)
    for x, y in torch.utils.data.DataLoader(data, 10, num_workers=2):
        step(x, y)
    print(f"{sum(each.sum() for each in model.state_dict().values()):.8f}")
    if sys.argv[1:]:
        print("fused:", "abreast._replay.fusing" in sys.modules, file=sys.stderr)
"""


def test_ranks_compile_a_whole_step_with_its_loader_prints_and_optimizer(tmp_path):
    expected = run_script(tmp_path, SCRIPT, "-n", "1")
    done = run_command(tmp_path, "run", "train.py", "compiled", timeout=580)
    assert done.returncode == 0, done.stderr
    assert done.stdout == expected.stdout != ""
    assert "fused: True" in done.stderr.splitlines()
    assert "100% of the work was split" in done.stderr


def test_a_compiled_steps_work_is_an_eager_ones(segments):
    layers, x = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Tanh(), nn.Linear(3, 5)), torch.randn(6, 2, 5)
    with leading() as eager:
        layers(x).sin().sum().backward()
    with compiling() as compiled:
        for forward in [torch.compile(layers)] * 2:
            forward(x).sin().sum().backward()
    assert segments and compiled.tally.split_work == 2 * eager.tally.split_work and not compiled.tally.whole_work


def test_a_weight_that_a_branch_captures_gets_its_gradient(segments):
    layer, gain, x = nn.Linear(4, 4), nn.Parameter(torch.randn(4)), torch.randn(6, 4)

    def gradients():
        hidden = layer(x)
        result = torch.cond(hidden.sum() > 0, lambda rows: rows * gain, lambda rows: 2 * rows * gain, (hidden,))
        return torch.autograd.grad(result.sin().sum(), [gain, layer.bias])

    expected = gradients()
    with compiling():
        assert_same(gradients(), expected)
        assert {each.file for each in abreast.explain().gathers} == {__file__}
