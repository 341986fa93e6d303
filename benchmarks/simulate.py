"""What virtual GPUs and `abreast check` cost, each as a ratio to the same work without them, in CPU time."""

import argparse
import contextlib
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from monai.networks.nets import resnet18

import abreast

SMALL_SCRIPT = """
import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 30 * 30, 10)
model = {wrapper}(nn.Sequential(*layers).to(device))
optimizer = torch.optim.Adam(model.parameters())
for step in range(1000):
    optimizer.zero_grad()
    images, labels = torch.randn(32, 3, 32, 32).to(device), torch.randint(10, (32,)).to(device)
    nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
"""


def step_seconds(device: str, batch: int, side: int) -> float:
    with abreast.simulate(1) if device == "cuda" else contextlib.nullcontext():
        model = resnet18(spatial_dims=2, n_input_channels=3, num_classes=1000, conv1_t_stride=2).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        images, labels = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))
        seconds = []
        for _ in range(3):
            start = time.process_time()
            optimizer.zero_grad()
            F.cross_entropy(model(images.to(device)), labels.to(device)).backward()
            optimizer.step()
            seconds.append(time.process_time() - start)
    return min(seconds[1:])  # the first step makes the optimizer's state


def process_seconds(*arguments: str) -> tuple[float, float]:
    """CPU time and wall time."""
    before, start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if done.returncode > 1:
        sys.exit(done.stdout + done.stderr)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, time.perf_counter() - start


def compare_steps(rounds: int) -> None:
    print("| ResNet-18 step | CPU | virtual GPU | ratio |\n|---|---|---|---|")
    for batch, side in [(8, 224), (32, 32), (2, 32)]:
        pairs = [[step_seconds(device, batch, side) for device in ("cpu", "cuda")] for _ in range(rounds)]
        plain, virtual = (statistics.median(each) * 1000 for each in zip(*pairs, strict=True))
        ratio = statistics.median(second / first for first, second in pairs)
        print(f"| {batch} images of {side}×{side} | {plain:.0f} ms | {virtual:.0f} ms | {ratio:.2f} |", flush=True)


def compare_checks(rounds: int) -> None:
    print(
        "| small script | `import torch` | `abreast check` | ratio | wall time beyond the import |\n" + "|---" * 5 + "|"
    )
    for name, wrapper in [("with DataParallel", "nn.DataParallel"), ("without", "")]:
        with tempfile.TemporaryDirectory() as folder:
            script = Path(folder, "train.py")
            script.write_text(SMALL_SCRIPT.format(wrapper=wrapper))
            commands = [("-c", "import torch"), ("-m", "abreast", "check", str(script))]
            rows = [[each for command in commands for each in process_seconds(*command)] for _ in range(rounds)]
        bare, bare_wall, check, check_wall = map(statistics.median, zip(*rows, strict=True))
        print(f"| {name} | {bare:.1f} s | {check:.1f} s | {check / bare:.1f} | {check_wall - bare_wall:.1f} s |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="how often each pair is timed, in turn")
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, one thread, medians of {rounds} rounds\n")
    compare_steps(rounds)
    print()
    compare_checks(rounds)
