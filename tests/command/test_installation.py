import subprocess
import sys

import pytest
from support import ON_CPU, ROOT, write_script


@pytest.mark.slow
def test_a_wheel_runs_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True)
    script = write_script(tmp_path, "import abreast, torch; torch.nn.Linear(2, 2)(torch.ones(4, 2)); print(abreast)")
    environment = {**ON_CPU, "PYTHONPATH": str(tmp_path / "site")}
    command = [tmp_path / "site/bin/abreast", "run", script]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert str(tmp_path / "site") in done.stdout
    assert "100% of the work was split" in done.stderr


@pytest.mark.slow
def test_the_speed_benchmark_runs():
    command = [sys.executable, ROOT / "benchmarks/speed.py", "tiny_layers", "--rounds", "2"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "| 100.0% |" in output
    assert "Our cost per operator" in output
