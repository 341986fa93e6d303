"""Console commands, launchers, and scripts that only start another."""

import os
import pickle
import shlex
import subprocess
import sys

import pytest
import torch
from support import ON_CPU, run_command, write_script

from abreast._run.job import Program
from abreast._run.started_scripts import noticing_spawned_ranks, noticing_started_scripts, watching_started_scripts
from abreast._tools.cli import main


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("accelerate launch --multi_gpu train.py --lr 1", "`abreast run train.py --lr 1`"),
        ("/env/bin/torchrun --nproc-per-node 2 -m project.train a=b", "`abreast run -m project.train a=b`"),
        ("-m torch.distributed.run train.py", "`abreast run train.py`"),
        ("python3 -u train.py --lr 1", "`abreast run train.py --lr 1`"),
        ("python -m torch.distributed.run train.py", "`abreast run train.py`"),
        ("start.sh", "put `abreast run` in place of `python`"),
    ],
)
def test_what_only_starts_a_script_is_refused_with_the_command_to_use(command, advice, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_script(tmp_path, "python train.py", "start.sh")
    assert main(["run", *command.split()]) == 2
    assert advice in capsys.readouterr().err


@pytest.mark.parametrize(
    "start",
    [lambda words: subprocess.run(words).returncode, lambda words: os.system(f"SEED=1 {shlex.join(words)} 2>&1")],
)
@pytest.mark.parametrize(
    ("source", "has_worked", "is_told"),
    [
        ("def train(loss): loss.backward()", False, True),
        ("def train(loss): loss.backward()", True, False),
        ("", False, False),
    ],
)
def test_a_script_that_leaves_training_to_another_is_told_once(
    start, source, has_worked, is_told, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    words = [sys.executable, write_script(tmp_path, source), "--lr", "1"]
    starter = Program(write_script(tmp_path, "subprocess.run(words)", "start.py"))
    with watching_started_scripts(starter, lambda: has_worked):
        assert [start(words), start(words)] == [0, 0]
    assert capsys.readouterr().err.count("use `abreast run train.py --lr 1`") == is_told


def test_a_script_that_spawns_its_ranks_is_told_that_they_are_not_split(capsys):
    with noticing_spawned_ranks():
        torch.multiprocessing.spawn(print, nprocs=0)
    assert "call their function directly" in capsys.readouterr().err


def test_a_pool_can_still_be_given_a_function_that_starts_programs():
    with noticing_started_scripts(lambda: False):
        assert pickle.loads(pickle.dumps(os.system)) is os.system


@pytest.mark.slow
def test_a_console_command_has_its_own_script_run_in_the_lead(tmp_path):
    (package := tmp_path / "trainers").mkdir()
    command = """
        import subprocess, sys

        def main():
            done = subprocess.run([sys.executable, f"{__path__[0]}/{sys.argv[1]}.py", *sys.argv[2:]])
            print(done.returncode, sys.argv[1:])
    """
    script = """
        import sys, torch

        torch.nn.Linear(4, 4)(torch.ones(4, 4))
        print(__name__, sys.argv[1:])
        sys.exit(3)
    """
    write_script(package, command, "__init__.py")
    write_script(package, script, "sft.py")
    (tmp_path / write_script(tmp_path, "#!/usr/bin/env python\nimport trainers\ntrainers.main()", "train")).chmod(0o755)
    environment = {**ON_CPU, "PATH": f"{tmp_path}:{ON_CPU['PATH']}"}
    done = run_command(package, "run", "train", "sft", "--lr", env=environment)
    assert done.stdout == "__main__ ['--lr']\n3 ['sft', '--lr']\n", done.stderr
    assert done.stderr.startswith("abreast: 100% of the work was split")
    write_script(package, script.replace("sys.exit(3)", "torch.empty(1 << 40, device='cuda')"), "sft.py")
    assert "sft.py:5" in run_command(package, "plan", "--gpu", "T4", "train", "sft", env=environment).stdout
