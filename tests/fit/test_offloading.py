"""Weights, gradients and optimizer state in the host's memory, on virtual GPUs that check for races."""

import contextlib
import copy
import functools
import io
import os
import signal
import subprocess

import pytest
import torch
import torch.nn.functional as F
from support import COMMAND, assert_same, leading, own_followers, splitting_over_cards, write_script
from torch import nn

import abreast
from abreast._fit import offloading
from abreast._fit.budget import Fit
from abreast._fit.fitter import Fitter
from abreast._run.fit_function import _Fitted
from abreast._simulator.races import CHECK_VARIABLE
from abreast._split.shard.paging import queues

pytestmark = pytest.mark.usefixtures("float64", "own_objects_only")
MIB = 2**20
WIDTH, DEPTH = 128, 12
WEIGHT_BYTES = (DEPTH + 1) * WIDTH * WIDTH * 8


@pytest.fixture(autouse=True)
def _checking_races(monkeypatch):
    monkeypatch.setenv(CHECK_VARIABLE, "1")


class Model(nn.Module):
    """Its first weight is also its last."""

    def __init__(self, depth=DEPTH):
        super().__init__()
        self.words = nn.Embedding(WIDTH, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))

    def forward(self, tokens):
        x = self.words(tokens)
        for layer in self.layers:
            x = x + layer(x).tanh()
        return F.linear(x, self.words.weight) / WIDTH


def loss_of(model, rows=4):
    tokens = torch.randint(WIDTH, (2, rows)).cuda()
    return F.cross_entropy(model(tokens[0]), tokens[1])


def on_host(tree):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: each.detach().cpu(), tree)


def training(make_optimizer=torch.optim.AdamW, *, steps=4, passes=1, clip=None, rows=4, loss_of=loss_of):
    def script():
        model, losses = Model().cuda(), []
        optimizer = make_optimizer(model.parameters())
        for _ in range(steps):
            for _ in range(passes):
                (loss := loss_of(model, rows)).backward()
                losses.append(loss.item())
            losses += [clip(model.parameters())] if clip else []
            optimizer.step()
            optimizer.zero_grad()
        return on_host([losses, dict(model.state_dict()), optimizer.state_dict()["state"]])

    return script


def plainly(script):
    with abreast.simulate(1):
        torch.manual_seed(0)
        return script()


def within(memory, script, devices=None):
    """The script's result, and its fitter. The budget has held, though weights have had to wait."""
    with devices or abreast.simulate(1), Fitter(Fit(int(memory))).active() as fitter:
        torch.manual_seed(0)
        result = script()
        assert torch.cuda.max_memory_allocated() <= memory
    assert fitter.offloading.paged.pager.most_host_bytes > 0
    return result, fitter


def assert_same_within(memory, script, tolerance=1e-9):
    result, fitter = within(memory, script)
    assert_same(result, plainly(script), tolerance)
    return fitter


class Lion(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 1e-3})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
            weight.data -= 1e-3 * torch.where(mean.lerp(weight.grad, 0.1) > 0, 1.0, -1.0)
            mean.lerp_(weight.grad, 0.01)


OPTIMIZERS = {
    "foreach": torch.optim.AdamW,
    "fused": lambda weights: torch.optim.AdamW(weights, fused=True),
    "one by one": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, weight_decay=0.1, foreach=False),
    "by hand": Lion,
    "with state from the start": torch.optim.Adagrad,
    "not elementwise": torch.optim.Adafactor,
}


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.slow] * (each != "foreach")) for each in OPTIMIZERS]
)
def test_any_optimizer_gives_the_same_weights(name):
    assert_same_within(0.9 * WEIGHT_BYTES, training(OPTIMIZERS[name]))


def test_a_step_moves_each_tensor_that_does_not_fit_no_more_than_it_must():
    """A weight comes three times and leaves once. A gradient and Adam's two tensors each come and leave once."""
    paged = within(0.6 * WEIGHT_BYTES, training(steps=3))[1].offloading.paged
    assert paged.step_bytes <= 10.2 * WEIGHT_BYTES


def test_where_only_the_state_does_not_fit_less_is_moved():
    paged = assert_same_within(3.5 * WEIGHT_BYTES, training(), 0).offloading.paged
    assert paged.step_bytes <= 3.2 * WEIGHT_BYTES


def test_accumulation_and_clipping():
    assert_same_within(
        WEIGHT_BYTES, training(steps=3, passes=2, clip=lambda each: nn.utils.clip_grad_norm_(each, 0.01))
    )


def test_activations_are_fitted_too():
    assert assert_same_within(1.5 * WEIGHT_BYTES, training(steps=2, rows=256)).choice.has_remedies


@pytest.mark.slow
def test_autocast_with_a_loss_scaler():
    torch.set_default_dtype(torch.float32)

    def script():
        model, scaler = Model().cuda(), torch.amp.GradScaler(init_scale=2.0**21)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(5):
            with torch.autocast("cuda"):
                loss = loss_of(model)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert optimizer.state and scaler.get_scale() < 2**21  # some steps were skipped, and some were not
        return on_host([dict(model.state_dict()), scaler.get_scale()])

    assert_same_within(WEIGHT_BYTES / 2, script, 0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_keeps_on_the_card_what_fits(mode):
    def script():
        model = Model(40).to("cuda")
        with mode():
            return [loss_of(model).item() for _ in range(4)]

    weight_bytes = 41 * WIDTH * WIDTH * 8
    assert assert_same_within(weight_bytes / 2, script, 0).offloading.paged.step_bytes <= 0.62 * weight_bytes


def test_a_model_that_is_built_on_the_card_needs_no_room_either():
    def script():
        with torch.device("cuda"):
            model = Model()
        return loss_of(model).item()

    assert_same_within(0.9 * WEIGHT_BYTES, script)


def test_a_model_that_the_script_has_done_with_gives_its_place_to_the_next():
    def script():
        first, second = Model().cuda(), Model().cuda()
        with torch.no_grad():
            return [loss_of(each).item() for each in [first] * 2 + [second] * 9]

    assert assert_same_within(1.5 * WEIGHT_BYTES, script).offloading.paged.step_bytes == 0


def test_a_checkpoint_is_a_plain_one_and_resumes_within_the_budget():
    def script(resumes_from=None):
        model, file = Model().cuda(), io.BytesIO()
        optimizer = torch.optim.AdamW(model.parameters())
        if resumes_from is not None:
            saved = torch.load(io.BytesIO(resumes_from))
            assert all(each.is_cuda for each in saved["model"].values())
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
        loss_of(model).backward()
        optimizer.step()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
        return file.getvalue()

    first = within(WEIGHT_BYTES, script)[0]
    second = within(WEIGHT_BYTES, lambda: script(first))[0]
    expected = plainly(functools.partial(script, plainly(script)))
    assert_same(*(torch.load(io.BytesIO(each), map_location="cpu") for each in (second, expected)))


def test_a_library_that_takes_every_weights_address_gets_one_that_is_not_in_the_cards_memory():
    def script():
        model = Model().cuda()
        model.layers[1].weight = model.layers[0].weight
        storages = [each.untyped_storage() for each in model.state_dict().values() if each.dim() == 2]
        addresses = len({each.data_ptr() for each in storages})
        del storages
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            loss_of(model).backward()
            optimizer.step()
        return on_host([addresses, list(model.parameters())])

    assert_same_within(0.9 * WEIGHT_BYTES, script)


def test_a_recurrent_layer():
    def script():
        model = nn.LSTM(WIDTH // 2, WIDTH // 2, 6).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.randn(3, 2, WIDTH // 2).cuda())[0].square().sum().backward()
        optimizer.step()
        return on_host(list(model.parameters()))

    assert_same_within(3 * WEIGHT_BYTES, script)  # its one kernel needs all the weights, and their gradients


def test_weights_stay_the_objects_that_the_script_holds():
    def script():
        model, seen = Model(), []
        weights, weight = list(model.parameters()), model.layers[0].weight
        optimizer, weight.role = torch.optim.SGD(weights, 0.1), "first"
        weight.register_hook(lambda gradient: 2 * gradient)
        weight.register_post_accumulate_grad_hook(lambda each: seen.append(each.grad.sum().item()))
        model.cuda()
        assert all(a is b and isinstance(a, nn.Parameter) for a, b in zip(weights, model.parameters(), strict=True))
        twin, before = copy.deepcopy(model), weight.detach().clone()
        loss_of(model).backward()
        optimizer.step()
        nn.init.normal_(model.layers[1].weight)
        assert weight.role == "first" and repr(weight).startswith("Parameter containing")
        return on_host([seen, before, list(twin.parameters()), weights])

    assert_same_within(0.9 * WEIGHT_BYTES, script)


def test_a_result_that_is_read_after_a_write_is_that_of_the_old_weights():
    def script():
        model = Model().cuda()
        output = model(torch.arange(4).cuda())
        with torch.no_grad():
            model.layers[0].weight.mul_(2)
            model.layers[1].weight.normal_()
        return on_host([output, model(torch.arange(4).cuda())])

    assert_same_within(0.9 * WEIGHT_BYTES, script)


def test_a_run_that_fits_keeps_its_plain_weights():
    with abreast.simulate(1), Fitter(Fit(8 * WEIGHT_BYTES)).active() as fitter:
        training(steps=1)()
    assert fitter.offloading.paged is None


def test_a_host_with_too_little_memory_is_refused_before_anything_moves(monkeypatch):
    monkeypatch.setattr(offloading, "free_memory", lambda: WEIGHT_BYTES)
    with abreast.simulate(1), Fitter(Fit(2 * WEIGHT_BYTES)).active():
        model = Model().cuda()
        with pytest.raises(RuntimeError, match=r"at least 3\.\d+ MiB would have to wait in the host's memory"):
            torch.optim.Adam(model.parameters())
        assert {type(each) for each in model.parameters()} == {nn.Parameter}


def test_an_interrupt_within_a_step_leaves_weights_that_can_be_saved(monkeypatch):
    compute = queues._Run.compute

    def script(interrupts):
        model = Model().cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loss_of(model).backward()
        with (
            monkeypatch.context() as patch,
            pytest.raises(KeyboardInterrupt) if interrupts else contextlib.nullcontext(),
        ):
            patch.setattr(queues._Run, "compute", lambda *call: os.kill(os.getpid(), signal.SIGINT) or compute(*call))
            optimizer.step()
        return on_host(list(model.parameters()))

    assert_same(within(0.9 * WEIGHT_BYTES, lambda: script(True))[0], plainly(lambda: script(False)))


def test_the_function_does_it_for_its_own_model_alone():
    def script(memory=None):
        model, other = Model(), nn.Linear(WIDTH, WIDTH)
        (model if memory is None else abreast.fit(model, memory)).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        loss_of(model).backward()
        optimizer.step()
        assert type(other.cuda().weight) is nn.Parameter
        assert memory is None or _Fitted.current.fitter.offloading.paged.step_bytes
        assert memory is None or torch.cuda.max_memory_allocated() <= memory
        return on_host(list(model.parameters()))

    assert_same(plainly(lambda: script(WEIGHT_BYTES)), plainly(script))


@contextlib.contextmanager
def with_followers():
    with own_followers(2, simulate=True) as devices, leading(devices=devices):
        yield


@contextlib.contextmanager
def in_one_process():
    with abreast.simulate(2), splitting_over_cards():
        yield


@pytest.mark.slow
@pytest.mark.parametrize("devices", [with_followers, in_one_process])
def test_several_cards(devices):
    def script():
        result = training(passes=2, rows=8, clip=lambda each: nn.utils.clip_grad_norm_(each, 0.01))()
        assert abreast.explain().split_share == 1
        return result

    expected = plainly(training(passes=2, rows=8, clip=lambda each: nn.utils.clip_grad_norm_(each, 0.01)))
    assert_same(within(WEIGHT_BYTES, script, devices())[0], expected)


def test_pages_give_way_to_what_the_script_puts_on_the_card_later():
    def script():
        model = Model().cuda()
        with torch.no_grad():
            before = [loss_of(model).item() for _ in range(2)]
            data = [torch.zeros(WEIGHT_BYTES // 40).cuda(), torch.ones(WEIGHT_BYTES // 40, device="cuda")]
            return [*before, loss_of(model).item(), sum(each.sum().item() for each in data)]

    assert_same_within(0.9 * WEIGHT_BYTES, script)


ON_A_REAL_CARD = """
    import time, torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(*(each for _ in range(32) for each in (nn.Linear(4096, 4096), nn.Tanh()))).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(5):
        started = time.perf_counter()
        model(torch.randn(64, 4096).cuda()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        seconds = time.perf_counter() - started
        if step == 1:  # as a library that saves it does
            addresses = {each.untyped_storage().data_ptr() for each in model.state_dict().values()}
    print(len(addresses), *(each.detach().cpu().double().sum().item() for each in model.parameters()))
    print(f"{seconds:.2f} s a step, {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB")
"""


@pytest.mark.gpu
def test_on_a_real_card(tmp_path, capsys):
    def lines(*flags):
        command = [*COMMAND, "run", "-n", "1", *flags, write_script(tmp_path, ON_A_REAL_CARD)]
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()

    plain, fitted = lines(), lines("--memory", "1.5GiB")
    assert fitted[0] == plain[0]
    assert float(fitted[1].split()[-2]) <= 1.5
    with capsys.disabled():
        print(f"\nPlain: {plain[1]}. Within 1.5 GiB: {fitted[1]}")


def test_a_data_set_that_is_loaded_onto_the_card_stays_as_it_is():
    with abreast.simulate(1):
        torch.save(torch.zeros(WEIGHT_BYTES // 8, device="cuda"), file := io.BytesIO())
    with abreast.simulate(1), Fitter(Fit(int(1.3 * WEIGHT_BYTES))).active() as fitter:
        assert type(torch.load(io.BytesIO(file.getvalue()))) is torch.Tensor
    assert fitter.offloading.paged is None


@pytest.mark.slow
@pytest.mark.parametrize("followers", [False, True])
def test_the_function_combines_with_parallelize(followers):
    def script(spread):
        model = spread(Model())
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            loss_of(model, 8).backward()
            optimizer.step()
            optimizer.zero_grad()
        return on_host(list(model.parameters())), model

    with abreast.simulate(2, followers=followers):
        torch.manual_seed(0)
        result, _ = script(lambda model: abreast.fit(abreast.parallelize(model.cuda()), 2 * WEIGHT_BYTES))
        assert _Fitted.current.fitter.offloading.paged.step_bytes
        assert abreast.explain().split_share == 1
    assert_same(result, plainly(lambda: script(nn.Module.cuda)[0]))
