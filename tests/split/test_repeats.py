"""What followers repeat on their mirrors need not be sent again."""

import contextlib
import copy
import ctypes
from functools import partial

import pytest
import torch
from support import assert_same, leading, run_script
from torch import nn

from abreast import _torch
from abreast._comm import copies
from abreast._split import repeats, shortcuts
from abreast._split.plans.recurrent import casting_on_followers
from abreast._torch.redispatching import writers


class Alone(torch.optim.SGD):
    """Followers cannot repeat what NumPy does."""

    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data.sub_(torch.from_numpy(0.1 * weight.grad.numpy()))


def train(model, kind, watch=lambda: None):
    optimizer, average, seen = kind(model.parameters(), lr=0.1), copy.deepcopy(model).requires_grad_(False), []
    x = torch.linspace(-1, 1, 4 * 160).view(4, 160)
    for _ in range(7):
        optimizer.zero_grad()
        (model(x) - average(2 * x)).square().mean().backward()
        optimizer.step()
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.5)
        seen.append(watch())
    return [*model.parameters(), *average.parameters()], seen


@pytest.mark.parametrize("in_python", [False, True])
@pytest.mark.parametrize(("kind", "is_repeated"), [(torch.optim.SGD, True), (torch.optim.Adam, True), (Alone, False)])
def test_weights_travel_again_only_if_the_step_cannot_be_repeated(float64, monkeypatch, in_python, kind, is_repeated):
    if in_python:
        monkeypatch.setattr(repeats, "outlet_for", lambda followers: None)
    model = nn.Sequential(nn.Linear(160, 160), nn.Tanh(), nn.Linear(160, 8))
    expected, _ = train(copy.deepcopy(model), kind)
    with leading() as session:
        actual, sent = train(model, kind, lambda: session.devices.mirrors.sent_bytes)
        assert session.tally.split_work and not session.tally.whole_work
    assert_same(actual, expected)
    assert (sent[-1] - sent[-2] < model[0].weight.nbytes / 10) is is_repeated


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}], ids=str)
def test_followers_keep_up_with_an_optimizer_whose_state_starts_as_zeros(float64, options):
    model, kind = (
        nn.Sequential(nn.Linear(160, 160), nn.Tanh(), nn.Linear(160, 8)),
        partial(torch.optim.AdamW, **options),
    )
    expected, _ = train(copy.deepcopy(model), kind)
    with leading() as session:
        actual, sent = train(model, kind, lambda: session.devices.mirrors.sent_bytes)
        assert session.tally.split_work and not session.tally.whole_work
    assert_same(actual, expected)
    assert sent[-1] - sent[-2] < model[0].weight.nbytes / 10


@pytest.mark.parametrize(
    "clip",
    [
        partial(nn.utils.clip_grad_norm_, foreach=True),
        partial(nn.utils.clip_grad_norm_, foreach=False),
        lambda *args: torch.compile(nn.utils.clip_grad_norm_, backend="eager", fullgraph=True)(*args),
    ],
    ids=["lists", "one by one", "compiled"],
)
def test_clipping_sends_one_number_and_no_gradient(float64, clip):
    def kind(weights, lr):
        optimizer = torch.optim.SGD(weights := list(weights), lr)
        optimizer.register_step_pre_hook(lambda *_: norms.append(clip(weights, 1e-3)))
        return optimizer

    model, norms = nn.Sequential(nn.Linear(160, 160), nn.Tanh(), nn.Linear(160, 8)), []
    expected, _ = train(copy.deepcopy(model), kind)
    with leading() as session:
        actual, sent = train(model, kind, lambda: session.devices.mirrors.sent_bytes)
        assert session.tally.split_work and not session.tally.whole_work
    assert_same([actual, norms[7:]], [expected, norms[:7]])
    assert max(norms) > 1e-3 and sent[-1] - sent[-2] < model[0].weight.nbytes / 10


def test_a_buffer_of_cast_weights_that_followers_fill_equals_the_leads():
    """The buffer is made as autocast makes it for cuDNN: with gaps, and in an order of its own."""
    weights, buffer = [nn.Parameter(torch.randn(40, 30)), nn.Parameter(torch.randn(40))], torch.zeros(1300).half()
    casts = [buffer[100:].copy_(weights[0].detach().flatten())[:, None], buffer[:40].copy_(weights[1].detach())]
    with leading() as session:
        mirrors, session.thread.recurrent_weights = session.devices.mirrors, weights
        casting_on_followers(session, lambda *_: None, (None, casts, 2, buffer), {})
        assert mirrors.has_entire(buffer) and mirrors.are_checked
        mirrors.entire(buffer)  # which compares the two


def test_followers_normalise_their_own_weights(float64):
    def normalised():
        torch.manual_seed(0)
        return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(160, 160)), nn.Tanh(), nn.Linear(160, 8))

    expected, _ = train(normalised(), torch.optim.AdamW)
    with leading() as session:
        actual, sent = train(model := normalised(), torch.optim.AdamW, lambda: session.devices.mirrors.sent_bytes)
        assert session.tally.split_work and not session.tally.whole_work
    assert_same(actual, expected)
    assert sent[-1] - sent[-2] < model[0].weight.nbytes / 4


def test_followers_whose_step_has_come_out_otherwise_are_sent_the_weights(float64, monkeypatch):
    model = nn.Linear(160, 160)
    with leading() as session:
        monkeypatch.setattr(session.devices.mirrors, "are_checked", False)
        optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(4, 160)
        model(x).sum().backward()
        mirror = session.devices.mirrors.entire(model.weight)
        session.devices.run(Doubling(), [mirror], 0, [mirror])
        optimizer.step()
        assert_same(model(x), torch.inner(x, model.weight) + model.bias)


def test_weights_that_are_found_to_have_drifted_later_are_an_error(float64, monkeypatch):
    model = nn.Linear(160, 160)
    with leading() as session:
        monkeypatch.setattr(session.devices.mirrors, "are_checked", False)
        optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(4, 160)
        for _ in range(3):
            # A gradient that gloo has yet to let go of would be added to on the lead alone, and the weight resent.
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
        mirror = session.devices.mirrors.entire(model.weight)
        session.devices.run(Doubling(), [mirror], 0, [mirror])
        with pytest.raises(RuntimeError, match="by step 4, the other devices have been training with other weights"):
            optimizer.step()


def test_a_write_through_a_storages_address_is_seen(float64):
    model, x = nn.Linear(160, 160), torch.randn(4, 160)
    with leading():
        address = model.weight.untyped_storage().data_ptr()
        model(x)
        ctypes.memset(address, 0, model.weight.nbytes)
        assert_same(model(x), model.bias.expand(4, 160))


class Doubling:
    def __reduce__(self):
        return eval, ("lambda device, mirror: mirror.mul_(2)[:0]",)


def test_narrow_gradients_are_added_up_in_float32(tmp_path):
    source = """
        import torch

        layer = torch.nn.Linear(512, 256, bias=False).bfloat16().cuda()
        x = torch.tensor([256.0, 1, 1, 1, 1]).bfloat16().cuda()[:, None].repeat(1, 512)
        layer(x[[0, 1, 2]]).sum().backward()
        print(layer.weight.grad.unique().tolist())
    """
    done = run_script(tmp_path, source, "--simulate", "-n", 3)
    assert done.stdout == "[258.0]\n" and "100% of the work" in done.stderr, done.stderr


@contextlib.contextmanager
def asking_in_python():
    with contextlib.ExitStack() as stack:
        for key, ops in writers().items():
            stack.enter_context(copies.asking_before_writing(key, ops))
        yield


each_way_of_asking = pytest.mark.parametrize(
    "asking", [asking_in_python, shortcuts.asking_before_writing], ids=["Python", "C++"]
)


@each_way_of_asking
@pytest.mark.parametrize(
    "grow",
    [
        lambda out: torch.ones(9, out=out),
        lambda out: torch.add(torch.zeros(9), 1, out=out),
        lambda out: torch.linalg.norm(torch.ones(9, 1), dim=1, out=out),
    ],
)
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_out_can_grow_a_watched_tensor(asking, grow):
    copies.watch([tensor := torch.zeros(3)])
    with _torch.intercepting({}), asking():
        assert grow(tensor).add_(1).tolist() == [2] * 9
    assert not copies.record_of(tensor)


@each_way_of_asking
def test_a_list_kernel_that_does_not_ask_to_write_still_ends_a_mirror(asking):
    """CUDA's write through constant pointers. This one does not write at all."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_foreach_erfc_", lambda tensors: None, "CPU")
        for context, is_still_mirrored in ((contextlib.nullcontext, True), (asking, False)):
            copies.watch([weight := torch.ones(3)])
            with context():
                torch._foreach_erfc_([weight])
            assert bool(copies.record_of(weight)) is is_still_mirrored
