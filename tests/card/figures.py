"""Trains the demo on two ranks, and times copies from the host's memory."""

import subprocess
import tempfile
import time

import torch
from support import COMMAND, ROOT, on_real_cards

COPIED_BYTES = 1 << 30


def demo(ranks):
    command = [*COMMAND, "run", "-n", str(ranks), ROOT / "examples/diffusion_autoencoder.py", "--steps", "30"]
    with tempfile.TemporaryDirectory() as folder:
        print(f"The demo under -n {ranks}:", flush=True)
        subprocess.run(command, cwd=folder, env=on_real_cards(ranks), check=True)


def copy_from_host(*, is_pinned):
    source = torch.ones(COPIED_BYTES, dtype=torch.uint8, pin_memory=is_pinned)
    target = source.cuda()
    start = time.perf_counter()
    for _ in range(4):
        target.copy_(source, non_blocking=True)
    torch.cuda.synchronize()
    speed = 4 * COPIED_BYTES / (time.perf_counter() - start) / 1e9
    print(f"From {'pinned' if is_pinned else 'ordinary'} memory to the card: {speed:.1f} GB/s")


if __name__ == "__main__":
    demo(2)
    for is_pinned in (True, False):
        copy_from_host(is_pinned=is_pinned)
