"""`abreast run --fit` and `abreast plan --fit`."""

import json
import re
import resource
import subprocess
import sys

import pytest
from support import COMMAND, ON_CPU, ROOT, run_command, run_script, write_script

import abreast

GIB = 2**30
SCRIPT = """
    import sys, torch
    from torch import nn

    rows, width = map(int, sys.argv[1:])
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = [layer for _ in range(12) for layer in (nn.Linear(width, width), nn.GELU())]
    model = nn.Sequential(nn.Linear(4, width), *layers).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(3):
        optimizer.zero_grad()
        loss = (model(torch.randn(rows, 4).to(device)) - 1).square().mean()
        loss.backward()
        optimizer.step()
        print(loss.item())
"""
ONE_THREAD = {**ON_CPU, "OMP_NUM_THREADS": "1"}


def losses(done):
    assert done.returncode == 0, done.stderr
    return pytest.approx([float(line) for line in done.stdout.split()], abs=1e-9)


def alone(folder, *arguments):
    command = [sys.executable, write_script(folder, SCRIPT), *map(str, arguments)]
    return losses(subprocess.run(command, cwd=folder, env=ONE_THREAD, capture_output=True, text=True))


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["-n 2", "--one-process", "-n 1 --simulate", "-n 2 --simulate"])
def test_it_combines_with_each_way_to_run(tmp_path, flags):
    expected = alone(tmp_path, 16384, 16)
    done = run_command(tmp_path, "run", *flags.split(), "--fit", "--memory", "10MiB", "train.py", 16384, 16)
    assert losses(done).expected == expected
    assert "chunks" in done.stderr or "recomputed" in done.stderr
    assert "-n 1" in flags or "100% of the work was split" in done.stderr


@pytest.mark.slow
def test_a_script_that_fits_its_own_model_needs_no_flag(tmp_path):
    expected = alone(tmp_path, 16384, 16)
    source = SCRIPT.replace("    optimizer =", "    __import__('abreast').fit(model, '10MiB')\n    optimizer =")
    done = run_command(tmp_path, "run", "-n", 2, write_script(tmp_path, source), 16384, 16)
    assert losses(done).expected == expected
    assert "chunks" in done.stderr or "recomputed" in done.stderr
    assert "100% of the work was split" in done.stderr


@pytest.mark.slow
def test_weights_that_do_not_fit_are_sharded(tmp_path):
    expected = alone(tmp_path, 8, 512)  # 96 MiB with gradients and state
    done = run_command(tmp_path, "run", "-n", 2, "--fit", "--memory", "70MiB", "train.py", 8, 512)
    assert losses(done).expected == expected
    assert "are sharded" in done.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mappings against `ulimit -d`")
def test_a_script_that_dies_under_a_cap_is_explained_and_then_finishes_under_it(tmp_path):
    expected = alone(tmp_path, 131072, 32)  # 0.8 GiB of activations
    ask = "import torch._dynamo; print(open('/proc/self/status').read().split('VmData:')[1].split()[0])"
    cap = 1024 * int(subprocess.check_output([sys.executable, "-c", ask], env=ONE_THREAD)) + GIB // 3
    capped = {"env": ONE_THREAD, "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))}
    died = run_command(tmp_path, "run", "-n", 1, "train.py", 131072, 32, **capped)
    assert died.returncode == 1
    assert re.search("can't allocate memory.*Does not fit.*abreast run -n 1 --fit train.py", died.stderr, re.S)
    done = run_command(tmp_path, "run", "-n", 1, "--fit", "--memory", cap, "train.py", 131072, 32, **capped)
    assert losses(done).expected == expected


@pytest.mark.slow
def test_where_nothing_is_enough_it_says_so_before_the_first_step(tmp_path):
    done = run_command(tmp_path, "run", "-n", 1, "--memory", "70MiB", write_script(tmp_path, SCRIPT), 8, 512)
    assert (done.returncode, done.stdout) == (2, "")
    assert "smallest peak" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_bad_size_is_refused(tmp_path):
    done = run_command(tmp_path, "run", "--fit", "--memory", "plenty", write_script(tmp_path, SCRIPT))
    assert done.returncode == 2
    assert "20GiB" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("size", [512, 1024])
def test_the_plan_fits_the_ddpm_on_an_a10g(tmp_path, size):
    arguments = "--fit", "--gpu", "a10g", "--json", "plan.json", ROOT / "examples/ddpm.py", "--size", size
    done = run_command(tmp_path, "plan", *arguments)
    assert done.returncode == 0, done.stderr
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert plan["peak_reserved_bytes"] <= plan["usable_bytes"] < plan["fit"]["plain_peak_bytes"]
    assert plan["fit"]["chunks"] > 1
    assert bool(plan["fit"]["attention_chunks"]) == (size == 1024)


@pytest.mark.slow
@pytest.mark.parametrize("cards", [1, 2])
def test_the_plan_gives_the_hosts_memory_and_the_time_for_weights_that_wait_there(tmp_path, cards):
    plan = abreast.plan(tmp_path / write_script(tmp_path, SCRIPT), 8, 4096, gpu="2.5GiB", n=cards, fit=True)
    assert plan.fits
    assert 4 * GIB < plan.fit.host_bytes <= 6.01 * GIB  # of 1.5 GiB of weights, their gradients and Adam's state
    assert 8 * GIB < cards * plan.fit.moved_bytes < 16 * GIB
    assert re.search(r"wait in the host's memory.*A step will take about [\d.]+ s", " ".join(str(plan).split()))


@pytest.mark.slow
def test_the_plan_gives_the_least_peak_where_nothing_is_enough(tmp_path):
    plan = abreast.plan(
        tmp_path / write_script(tmp_path, SCRIPT), 8, 16384, gpu="4GiB", fit=True
    )  # one weight has 2 GiB
    assert not plan.fits
    assert plan.fit.peak_bytes > 6 * GIB
    assert "smallest peak" in str(plan)


ON_A_CAPPED_CARD = """
    import runpy, sys, time, torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(21.7 * 2**30 / total, 1.0))
    times = []
    register_optimizer_step_post_hook(lambda *_: (torch.cuda.synchronize(), times.append(time.perf_counter())) and None)
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
    print(f"{times[-1] - times[-2]:.2f} s a step, {torch.cuda.max_memory_reserved() / 2**30:.1f} GiB reserved")
"""


@pytest.mark.gpu
@pytest.mark.parametrize("size", [512, 1024])
def test_the_ddpm_trains_on_a_card_that_is_capped_like_an_a10g(tmp_path, capsys, size):
    arguments = write_script(tmp_path, ON_A_CAPPED_CARD), ROOT / "examples/ddpm.py", "--size", size, "--steps", 3
    command = [*COMMAND, "run", "-n", "1", "--fit", *map(str, arguments)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"step 3: loss \d", done.stdout)
    assert "chunks" in done.stderr
    with capsys.disabled():
        print(f"\n{size}×{size}: {done.stdout.splitlines()[-1]}")


def test_second_order_steps_end(tmp_path):
    source = """
        import torch

        torch.manual_seed(0)
        model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()).double(), torch.randn(8, 4).double()
        for _ in range(2):
            weights = dict(model.named_parameters())
            inner = torch.autograd.grad(model(x).square().mean(), list(weights.values()), create_graph=True)
            stepped = {name: weight - gradient for (name, weight), gradient in zip(weights.items(), inner)}
            torch.func.functional_call(model, stepped, x).square().mean().backward()
        print(f"{model[0].weight.grad.sum():.9f}")
    """
    fitted, plain = (run_script(tmp_path, source, *flags, timeout=60) for flags in (["-n", 2, "--fit"], ["-n", 1]))
    assert fitted.stdout == plain.stdout != "" and "100% of the work" in fitted.stderr
