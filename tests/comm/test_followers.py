"""What a script may do while followers hold its parts: fail, use threads, fork, be interrupted, change settings."""

import copy
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, leading, own_followers, plain, split
from torch import Tensor, nn

import abreast
from abreast._base import signals
from abreast._comm.parcels import pickled
from abreast._comm.stream import FollowerLost
from abreast._run.lead import cutting_in_new_threads
from abreast._split.leaving import gathering_before_forks, saving_gathered
from abreast._split.plans import planner
from abreast._split.tensor import is_split
from abreast._torch.registrations import noting_registrations

pytestmark = pytest.mark.usefixtures("float64")
FAILS = {"forward": False, "backward": False}
FACTOR = 2.0


@torch.library.custom_op("followers_test::hungry", mutates_args=())
def hungry(x: Tensor, phase: str) -> Tensor:
    if FAILS[phase] and not abreast.is_lead():
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return x * FACTOR


hungry.register_autograd(lambda ctx, gradient: (hungry(gradient, "backward"), None))
abreast.rule(hungry, "b k -> b k")


def mlp():
    return nn.Sequential(nn.Linear(40, 300), nn.BatchNorm1d(300, track_running_stats=False), nn.Linear(300, 3))


def test_a_followers_error_on_the_cpu_comes_at_its_line_with_its_type():
    with leading():
        table, line = nn.Embedding(5, 2), sys._getframe().f_lineno + 3
        for _ in range(2):
            with pytest.raises(IndexError, match=rf"test_followers.py:{line}: aten.embedding failed on follower 1"):
                table(torch.arange(6))
            assert_same(table(torch.arange(6) % 5)[:5], table.weight)


@pytest.fixture
def _errors_come_late(monkeypatch):
    """As they do on cards."""
    monkeypatch.setattr(planner, "_must_fail_at_once", lambda signature: False)


@pytest.mark.usefixtures("_errors_come_late")
def test_a_late_error_names_the_line_that_issued_it():
    with leading():
        table = nn.Embedding(5, 2)
        table(torch.zeros(6, dtype=torch.int64))
        rows, line = table(torch.arange(6)), sys._getframe().f_lineno
        for _ in range(2):  # what is spoiled stays so
            with pytest.raises(
                IndexError, match=rf"test_followers.py:{line}: aten.embedding failed on follower 1: index"
            ):
                (rows + 1).sum().item()
        assert_same(table(torch.arange(5)), table.weight)


@pytest.mark.usefixtures("_errors_come_late")
def test_a_late_error_in_what_nobody_reads_comes_at_the_next_wait_and_only_once():
    with leading():
        x = split(torch.ones(4))
        nn.Embedding(5, 2)(torch.arange(6))
        with pytest.raises(IndexError):
            x.sum().item()
        assert x.sum().item() == 4


@pytest.mark.parametrize("phase", FAILS)
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_script_skips_the_batch_on_which_a_follower_ran_out_of_memory(phase, passes, set_to_none, monkeypatch):
    def train(model, is_skipped):
        optimizer, skipped = torch.optim.SGD(model.parameters(), 0.1), []
        for step, x in enumerate(batches):
            optimizer.zero_grad(set_to_none)
            try:
                for left in reversed(range(passes)):
                    monkeypatch.setitem(FAILS, phase, step == 2 and left == passes - 1)
                    model[1:](hungry(model[0](x), "forward")).square().mean().backward()
            except torch.OutOfMemoryError:
                skipped.append(step)
                continue
            if step != is_skipped:
                optimizer.step()
        return list(model.parameters()), skipped

    model, batches = mlp(), torch.randn(5, 8, 40)
    expected, _ = train(copy.deepcopy(model), 2)
    with leading(3) as session:
        assert_same(train(model, None), (expected, [2]))
    assert not session.tally.gathers and not session.tally.whole_work


def test_an_operator_that_fails_on_every_device_leaves_its_target_usable():
    with leading():
        x, good, bad = split(torch.zeros(4, 3)), torch.zeros(4, 1, dtype=torch.int64), torch.full((4, 1), 9)
        x.scatter_(1, good, 1.0)
        with pytest.raises(RuntimeError, match="out of bounds"):
            x.scatter_(1, bad, 2.0)
        assert plain(x).tolist() == [[1, 0, 0]] * 4


def test_an_operators_function_sees_the_scripts_globals_as_they_are_now(monkeypatch):
    with leading():
        for factor in (2.0, 5.0):
            monkeypatch.setitem(globals(), "FACTOR", factor)
            y = hungry(split(torch.ones(4, 2)), "forward")
            assert is_split(y)
            assert_same(y, torch.full((4, 2), factor))


@pytest.mark.parametrize("is_portable", [True, False])
def test_an_operator_of_a_library_runs_split_or_else_whole_with_the_reason(is_portable):
    kept = 3 if is_portable else threading.Lock()
    with torch.library._scoped_library(f"portable_{is_portable}", "DEF") as library, noting_registrations():
        library.define("triple(Tensor x) -> Tensor")
        library.impl("triple", lambda x: x * (kept and 3), "CPU")
        triple = getattr(torch.ops, library.ns).triple
        abreast.rule(triple, "b k -> b k")
        with leading():
            y = triple(split(torch.ones(4, 2)))
            assert is_split(y) == is_portable
            assert ("could not be sent" in str(abreast.explain())) != is_portable
            assert_same(y, torch.full((4, 2), 3.0))


@torch.library.custom_op("followers_test::settings", mutates_args=())
def settings(x: Tensor) -> Tensor:
    backends = torch.backends
    flags = torch.are_deterministic_algorithms_enabled(), backends.cudnn.benchmark, backends.cuda.matmul.allow_tf32
    return torch.tensor([*flags, torch.get_default_dtype().itemsize], dtype=x.dtype).repeat(len(x), 1)


def test_settings_that_kernels_read_travel():
    abreast.rule(settings, "b _ -> b _")
    with leading():
        x = split(torch.ones(4, 2))
        assert plain(settings(x)).tolist() == [[0, 0, 0, 8]] * 4
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(True)
        try:
            y = settings(x)
            assert is_split(y)
        finally:
            torch.use_deterministic_algorithms(False)
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = False
        assert plain(y).tolist() == [[1, 1, 1, 4]] * 4


def test_threads_train_models_of_their_own_side_by_side():
    def train(model, batches):
        optimizer, were_split = torch.optim.SGD(model.parameters(), 0.01), []
        for x in batches:
            optimizer.zero_grad()
            were_split.append(is_split(y := model(x)))
            y.square().mean().backward()
            optimizer.step()
        return list(model.parameters()), y.tolist(), all(were_split)

    models, data = [mlp() for _ in range(4)], torch.randn(4, 25, 7, 40)
    expected = list(map(train, copy.deepcopy(models), data))
    with leading(3), cutting_in_new_threads(), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(train, models, data))
    assert_same([each[:2] for each in results], [each[:2] for each in expected])
    assert all(each[2] for each in results)


def in_child(function):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def run():
        try:
            theirs.send(function())
        except RuntimeError as error:
            theirs.send(str(error))

    child = context.Process(target=run)
    child.start()
    assert ours.poll(30)
    child.join()
    return ours.recv()


def test_a_forked_child_gets_the_values_or_else_a_clear_error():
    with leading() as session:
        x = split(torch.arange(4.0))
        total = x.sum()
        assert "a forked process has read a split tensor" in in_child(lambda: (x + 1).tolist())
        with gathering_before_forks(session):
            assert in_child(lambda: [x.add_(1).tolist(), total.item()]) == [[1, 2, 3, 4], 6]
        assert_same(x * 2, torch.arange(4.0) * 2)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # it may land in a finalizer
def test_an_interrupt_at_any_moment_leaves_the_devices_in_step(monkeypatch):
    monkeypatch.setattr(signals, "_patient", lambda handler: handler)  # this one plays Ctrl-C's, which does not wait
    chance, is_armed, interrupts = random.Random(0), False, 0

    def interrupt(*_):
        if is_armed:
            raise KeyboardInterrupt

    model, x = mlp(), torch.randn(64, 40)
    expected = torch.autograd.grad(model(x).square().mean(), model.parameters())
    before = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with leading(3):
            counter = split(torch.zeros(6, 2))
            counter.add_(0)
            while interrupts < 150:
                timer = threading.Timer(chance.random() / 100, os.kill, [os.getpid(), signal.SIGUSR1])
                try:
                    timer.start()
                    is_armed = True
                    for _ in range(3):
                        counter.add_(1)
                        model[0](x).tolist()
                        model(x).square().mean().backward()
                    is_armed = False
                except (KeyboardInterrupt, SystemError):
                    is_armed, interrupts = False, interrupts + 1
                timer.join()
                torch.set_grad_enabled(True)
            model.zero_grad()
            model(x).square().mean().backward()
            assert_same([weight.grad for weight in model.parameters()], list(expected))
            assert len(plain(counter).unique()) == 1
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_once_a_follower_has_died_whole_tensors_are_saved_and_split_ones_spare_the_earlier_file(tmp_path):
    with own_followers(2) as devices, pytest.raises(FollowerLost), leading(devices=devices), saving_gathered():
        layer = nn.Linear(4, 3)
        y = layer(torch.randn(6, 4))
        devices.roll_call()
        devices.stream.crew.processes[0].kill()
        torch.save(layer.state_dict(), tmp_path / "saved.pt")
        with pytest.raises(FollowerLost, match=r"test_followers.py:\d+: follower 1 was killed by signal 9 \(SIGKILL\)"):
            torch.save({"y": y}, tmp_path / "saved.pt")
        assert_same(torch.load(tmp_path / "saved.pt"), layer.state_dict())


def test_lead_only_gets_whole_tensors_cuts_nothing_and_keeps_the_callers_containers():
    @abreast.lead_only
    def inspect(history, named):
        history.append(type(history[0]))
        named["y"].detach()[0] = 7
        return layer(named["y"])

    with leading():
        layer = nn.Linear(3, 3)
        y = layer(torch.randn(4, 3))
        history, named = [y], {"y": y}
        result = inspect(history, named)
        assert (type(result), history[1], history[0] is y, named["y"] is y) == (Tensor, Tensor, True, True)
        assert plain(y + 0)[0].tolist() == [7] * 3
        assert result.requires_grad and abreast.is_lead()


def test_autograd_vectorises_jacobians_and_hessians():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 3)), torch.randn(5, 4)
    functional = torch.autograd.functional

    def derivatives():
        ways = ("reverse-mode", "forward-mode")
        jacobians = [functional.jacobian(model, x, vectorize=True, strategy=way) for way in ways]
        return jacobians, functional.hessian(lambda x: F.softplus(model(x)).sum(), x, vectorize=True)

    expected = derivatives()
    with leading() as session:
        assert_same(derivatives(), expected)
    assert session.tally.split_work


def test_a_memory_format_reaches_followers_whichever_module_imported_torch_first(monkeypatch):
    monkeypatch.setattr(sys, "modules", {"script": SimpleNamespace(torch=torch), **sys.modules})
    sent = pickled(torch.channels_last)
    monkeypatch.undo()
    assert pickle.loads(sent) is torch.channels_last
