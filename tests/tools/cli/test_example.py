import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from support import ON_CPU, ROOT, assert_same, run_command

EXAMPLE = ROOT / "examples" / "diffusion_autoencoder.py"


def compare(folder, ranks, *arguments):
    command = [EXAMPLE, "--float64", *arguments, "--out"]
    subprocess.run([sys.executable, *command, "alone"], cwd=folder, env=ON_CPU, check=True, capture_output=True)
    done = run_command(folder, "run", "-n", ranks, *command, "split")
    assert done.returncode == 0, done.stderr
    assert_same(torch.load(folder / "split/checkpoint.pt"), torch.load(folder / "alone/checkpoint.pt"))
    pictures = [np.asarray(Image.open(folder / run / "reconstructions.png"), int) for run in ("split", "alone")]
    assert np.abs(pictures[0] - pictures[1]).max() <= 1
    headline, _, *gathers = done.stderr[done.stderr.index("abreast: ") :].splitlines()
    assert float(headline.split()[1].rstrip("%")) > 99
    # The picture is the one thing that is gathered.
    assert len(gathers) == 1
    assert "Tensor.cpu" in gathers[0]
    assert "in 1 gather:" in gathers[0]


@pytest.mark.slow
def test_the_example_trains_to_one_devices_weights_and_gathers_no_activation(tmp_path):
    assert "import abreast" not in EXAMPLE.read_text()
    compare(tmp_path, 2, "--steps", "4", "--batch", "9")


@pytest.mark.slow
def test_so_does_its_full_size_on_a_folder_of_images(tmp_path):
    (tmp_path / "images").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(4, 20, 30, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(tmp_path / f"images/{index}.PNG")
    compare(tmp_path, 3, "--full", "--data", "images", "--size", "16", "--steps", "2")
