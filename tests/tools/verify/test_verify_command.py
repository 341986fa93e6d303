"""The command, on real ranks."""

import http.server
import importlib.util
import re
import signal
import subprocess
import sys
import threading
import time

import pytest
from jobs import running, survivors
from support import ON_CPU, run_command, write_script

from abreast._run.sandbox import landlock
from abreast._tools.cli import main

# Unseeded in every way, with dropout, workers, two optimizers, and files of many kinds.
GAN = """
    import os, shutil, subprocess, sys, tempfile, urllib.request
    import numpy as np, torch
    from torch import nn
    from torch.nn.functional import softplus

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 10_000
        def __getitem__(self, index):
            return torch.from_numpy(np.random.default_rng().normal(1, 1, (1, 16, 16))).float()

    torch.manual_seed(int.from_bytes(os.urandom(4)))
    print("the script's chatter")
    generator = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 256), nn.Tanh())
    critic = nn.Sequential(
        nn.Conv2d(1, 8, 3, 2), nn.BatchNorm2d(8), nn.LeakyReLU(0.2), nn.Dropout(0.2), nn.Flatten(), nn.Linear(392, 1)
    )
    optimizers = [torch.optim.Adam(each.parameters(), 2e-4) for each in (critic, generator)]

    shutil.rmtree("old")
    os.makedirs("out/deep")
    for name in ("model.pt", "out/deep/model.pt"):
        torch.save(critic.state_dict(), name)
        critic.load_state_dict(torch.load(name))
    with open("log.txt", "a") as log:
        log.write("more")
    assert open("log.txt").read() == "log more" and os.listdir("out") == ["deep"] and not os.path.exists("old")
    with tempfile.NamedTemporaryFile(dir="."):
        pass
    if sys.argv[2] == "confined":
        subprocess.run("rm log.txt", shell=True)
    assert urllib.request.urlopen(sys.argv[1]).status == 200
    try:
        urllib.request.urlopen(sys.argv[1], b"a new run")
    except OSError:
        pass

    for real in torch.utils.data.DataLoader(Noisy(), 33, shuffle=True, num_workers=2):
        fake = generator(torch.randn(len(real), 8)).view(-1, 1, 16, 16)
        losses = (lambda: softplus(-critic(real)) + softplus(critic(fake.detach())), lambda: softplus(-critic(fake)))
        for optimizer, loss in zip(optimizers, losses):
            optimizer.zero_grad()
            loss().mean().backward()
            optimizer.step()
    raise SystemExit("it was not stopped")
"""

# It has no optimizer, and ends by itself.
WRONG_RULE = """
    import torch, abreast

    @torch.library.custom_op("mine::centre", mutates_args=())
    def centre(x: torch.Tensor) -> torch.Tensor:
        return x - 0.1 * x.mean(0)

    centre.register_autograd(lambda context, gradient: centre(gradient))
    abreast.rule(centre, "b k -> b k")
    model = torch.nn.Linear(8, 4)
    for _ in range(3):
        centre(model(torch.randn(64, 8))).square().mean().backward()
"""

TRACKED = """
    import sys, tempfile, time, mlflow, wandb

    mlflow.set_tracking_uri(sys.argv[1])
    mlflow.set_experiment("mine")
    with mlflow.start_run():
        mlflow.log_metric("loss", 1)
    wandb.init(mode="online").log({"loss": 1})
    open(f"{tempfile.gettempdir()}/logged", "w").close()
    time.sleep(600)
"""


@pytest.fixture
def server():
    methods = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            methods.append(self.command)
            self.send_response(200)
            self.end_headers()

        do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{listening.server_port}/", methods
        listening.shutdown()


def verify(folder, *arguments):
    return run_command(folder, "verify", *arguments, env={**ON_CPU, "OMP_NUM_THREADS": "1"})


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.slow
def test_an_unseeded_float32_gan_is_the_same_and_changes_nothing(tmp_path, server):
    (tmp_path / "old").mkdir()
    for name in ("old/kept", "model.pt", "log.txt"):
        (tmp_path / name).write_text("log ")
    script, before = write_script(tmp_path, GAN), contents(tmp_path)
    done = verify(tmp_path, script, server[0], "confined" if landlock.version() else "free")
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert "10 steps in float32: 2 ranks on the CPU" in done.stdout
    assert "Verdict: same. The difference is within rounding, with 100% of the work split." in done.stdout
    losses_noise = re.findall(r"^\d+ +\S+ +\S+ +(\S+)", done.stdout.split("\n\n")[1], re.M)
    assert len(losses_noise) == 10 and max(map(float, losses_noise)) < 2e-4  # so the workers drew the same numbers
    assert "Speed-up: " in done.stdout
    assert sum(map(int, re.findall(r"^ +(\d+)%  ", done.stdout, re.M))) == pytest.approx(100, abs=3)
    assert "chatter" not in done.stdout + done.stderr
    assert contents(tmp_path) == before
    assert set(server[1]) == {"GET"}


@pytest.mark.slow
def test_a_rule_that_is_broken_on_purpose_fails(tmp_path):
    write_script(tmp_path, WRONG_RULE)
    done = verify(tmp_path, "-m", "train")
    print(done.stdout)
    assert done.returncode == 1, done.stderr
    assert "first at step 1:" in done.stdout and "train.py:11: the gradient of Linear.weight differs" in done.stdout
    assert "ended by itself after 3 steps" in done.stdout and "Verdict: DIFFERENT" in done.stdout


@pytest.mark.slow
def test_a_script_that_fails_on_one_device_cannot_be_verified_and_its_error_stays_text(tmp_path):
    done = verify(tmp_path, write_script(tmp_path, "raise KeyError from OSError('no \\x1b[2J data')"))
    assert done.returncode == 2
    assert "OSError: no \\x1b[2J data" in done.stdout and "ended with status 1 on one device" in done.stdout


@pytest.mark.slow
def test_trackers_get_no_run_and_an_interrupt_leaves_nothing_behind(tmp_path, server):
    if not all(map(importlib.util.find_spec, ("mlflow", "wandb"))):
        pytest.skip("needs mlflow and wandb")
    (tmp_path / "tmp").mkdir()
    script = write_script(tmp_path, TRACKED)
    with running(tmp_path, "verify", script, server[0], TMPDIR=str(tmp_path / "tmp"), WANDB_BASE_URL=server[0]) as job:
        while not list(tmp_path.glob("tmp/*/tmp/logged")):
            assert job.poll() is None, job.stdout.read()
            time.sleep(0.1)
        job.send_signal(signal.SIGINT)
        assert job.wait(60) == 130
        assert not survivors(tmp_path)
    assert not server[1]
    assert {path.name for path in contents(tmp_path)} == {"tmp", "train.py", "stderr"}


@pytest.mark.slow
def test_with_no_script_our_own_models_are_checked(tmp_path):
    done = verify(tmp_path, "--steps", 3)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(re.findall(r" 100% .* same$", done.stdout, re.M)) == 9
    summary = done.stdout.partition("Summary, to paste into a bug report:")[2]
    assert "2 ranks on the CPU, over gloo" in summary and "--shard: same for 9 of 9 models" in summary
    assert "same for 9 of 9 models, and it had to fit the largest" in summary and summary.count("× DDP's time") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["-n", "0"], "-n 0"), (["--steps", "0"], "--steps 0"), (["absent.py"], "no file"), (["-m"], "name the script")],
)
def test_bad_input_is_refused(arguments, message, capsys):
    assert main(["verify", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_a_mistyped_command_does_not_import_torch():
    code = "import sys, abreast._tools.cli as c; c.main(['verify', 'absent.py']); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
