"""A follower's fault becomes an error in the script. Signals and the debugger are Python's own."""

import os
import pty
import signal
import subprocess
import sys
import time

import faults
import psutil
import pytest
import torch
from jobs import errors, followers_of, running, survivors
from support import ON_CPU, run_script, write_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
QUICK = ("killed", "Ctrl-C")


@pytest.mark.parametrize(
    "seed",
    [
        *(
            pytest.param(seed, id=name, marks=[] if name in QUICK else [pytest.mark.slow])
            for seed, name in enumerate(faults.FAULTS)
        ),
        *(
            pytest.param(seed, id=f"{name} in replay", marks=pytest.mark.slow)
            for seed, name in enumerate(faults.FAULTS, len(faults.FAULTS))
            if name in (*QUICK, "stopped")
        ),
    ],
)
def test_a_fault_ends_the_job_with_its_cause_and_no_orphan(seed, tmp_path):
    assert faults.inject(seed, tmp_path)[0] == faults.FAULTS[seed % len(faults.FAULTS)]


HANDLERS = """
    import signal, time, torch

    model, seen = torch.nn.Linear(4, 3), []
    signal.signal(signal.SIGUSR1, lambda *_: seen.append(y.sum().item()))
    signal.signal(signal.SIGTERM, lambda *_: torch.save(y, "y.pt") or seen.append("stop"))
    y = model(torch.randn(6, 4))
    print("training", flush=True)
    while "stop" not in seen:
        y = model(torch.randn(6, 4))
        y.sum().backward()
    try:
        print("waiting", flush=True)
        input()
    except KeyboardInterrupt:
        print(len(seen), model(torch.ones(6, 4)).allclose(model(torch.ones(4))), flush=True)
    time.sleep(1000)
"""


def test_handlers_read_split_tensors_idle_followers_sleep_and_none_outlives_a_killed_lead(tmp_path):
    arguments = "run", write_script(tmp_path, HANDLERS)
    with running(tmp_path, *arguments, stdin=subprocess.PIPE, ABREAST_STALL_SECONDS="1") as job:
        assert job.stdout.readline() == "training\n", errors(tmp_path)
        (follower,) = map(psutil.Process, followers_of(job))
        job.send_signal(signal.SIGSTOP)  # as Ctrl-Z does, for longer than a stall
        time.sleep(1.5)
        job.send_signal(signal.SIGCONT)
        for number in (signal.SIGUSR1, signal.SIGTERM):  # to every process, as a scheduler sends them
            follower.send_signal(number)
            job.send_signal(number)
        assert job.stdout.readline() == "waiting\n", errors(tmp_path)
        time.sleep(0.3)
        before = sum(follower.cpu_times()[:2])
        time.sleep(1.5)
        assert sum(follower.cpu_times()[:2]) - before < 0.06  # gloo's own thread takes 0.006, in ticks of 0.01
        job.send_signal(signal.SIGINT)
        assert job.stdout.readline() == "2 True\n", errors(tmp_path)
        follower.suspend()
        job.kill()
        assert survivors(tmp_path) == []
    assert torch.load(tmp_path / "y.pt").shape == (6, 3)


STORM = """
    import contextlib, random, signal, sys, torch
    import abreast
    from abreast._split.tensor import is_split

    mode = sys.argv[1]
    with abreast.simulate(2) if mode == "parallelize" else contextlib.nullcontext():
        device = "cpu" if mode == "cpu" else "cuda"
        model, seen = torch.nn.Linear(4, 3).to(device), []
        model = abreast.parallelize(model) if mode == "parallelize" else model
        x = torch.randn(6, 4, device=device)
        y = model(x)
        assert is_split(y) or mode != "parallelize"  # the command reports it
        weight, bias = (each.detach().cpu() for each in model.parameters())
        expected = (x.cpu()[:, None] * weight).sum(2) + bias

        def checkpoint(*_):
            torch.save(y, "y.pt")
            saved = torch.load("y.pt")
            seen.append(saved.device == x.device and saved.cpu().allclose(expected, atol=1e-6) and y.sum().item())
            if len(seen) < 300:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.003))

        random.seed(0)
        signal.signal(signal.SIGALRM, checkpoint)
        checkpoint()
        while len(seen) < 300:
            y = model(x)
            model.zero_grad()
            y.sum().backward()
            assert model.bias.grad.tolist() == [6, 6, 6]
        print(max(abs(each - expected.sum().item()) for each in seen) < 1e-4)
"""


@pytest.mark.parametrize(
    ("command", "mode"),
    [
        pytest.param("-m abreast run -n 2", "cpu"),
        pytest.param("-m abreast run -n 2 --shard", "cpu", marks=pytest.mark.slow),
        pytest.param("-m abreast run -n 2 --fit", "cpu", marks=pytest.mark.slow),
        pytest.param("-m abreast run -n 2 --simulate", "cuda", marks=pytest.mark.slow),
        pytest.param("", "parallelize", marks=pytest.mark.slow),
    ],
)
def test_a_handler_can_save_a_split_tensor_wherever_in_a_step_its_signal_arrives(tmp_path, command, mode):
    words = [sys.executable, *command.split(), write_script(tmp_path, STORM), mode]
    done = subprocess.run(words, cwd=tmp_path, env=ON_CPU, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
    assert not command or "100% of the work was split" in done.stderr


@pytest.mark.slow
def test_a_finalizer_can_read_a_split_tensor_while_a_step_is_under_way(tmp_path):
    source = """
        import gc, torch

        class Logger:
            def __init__(self):
                self.cycle = self

            def __del__(self):
                if is_training:
                    seen.append(y.sum().item())
                    Logger()

        model, x, seen, is_training = torch.nn.Linear(4, 3), torch.randn(6, 4), [], True
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        y = model(x).detach()
        gc.set_threshold(5, 1000, 1000)
        Logger()
        for _ in range(30):
            model(x).square().mean().backward()
            optimizer.step()
        is_training = False
        print(len(seen) > 100, set(seen) == {y.sum().item()})
    """
    done = run_script(tmp_path, source)
    assert done.stdout == "True True\n", done.stderr
    assert "100% of the work was split" in done.stderr


@pytest.mark.slow
def test_the_debugger_prints_a_split_tensor_at_a_terminal(tmp_path):
    source = """
        import sys, torch
        y = torch.nn.functional.linear(torch.arange(4.0).view(4, 1), torch.nn.Parameter(torch.ones(1, 1)))
        breakpoint()
        z = y * int(input("factor: "))
        if sys.stdin.isatty():
            print("sum", z.sum().item())
    """
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"p y.T\nn\n3\np z.T\nc\n")
    with running(tmp_path, "run", write_script(tmp_path, source), stdin=terminal) as job:
        shown = job.stdout.read()
        assert job.wait() == 0, errors(tmp_path)
    assert [shown.count(each) for each in ("[[0., 1., 2., 3.]]", "[[0., 3., 6., 9.]]", "sum 18.0")] == [1, 1, 1]
    assert "100% of the work was split" in errors(tmp_path)
    assert survivors(tmp_path) == []
