"""`torch.compile` under --shard."""

import subprocess
import sys

import pytest
import torch
from support import ON_CPU, assert_same, run_command, write_script

SCRIPT = """
    import sys, torch
    from torch import nn

    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    is_compiled = sys.argv[1] == "compiled.pt"
    model = nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 2))
    run, optimizer = torch.compile(model) if is_compiled else model, torch.optim.AdamW(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        run(torch.randn(6, 128)).square().mean().backward()
        optimizer.step()
    torch.save(model.state_dict(), sys.argv[1])
    if is_compiled:
        weight = model[0].weight
        print("fused:", "abreast._replay.fusing" in sys.modules)
        print("elements here:", sum(part.numel() for part in weight.split_storage.parts))
"""


@pytest.mark.slow
def test_a_compiled_model_with_sharded_weights_is_exact_and_split(tmp_path):
    script = write_script(tmp_path, SCRIPT)
    subprocess.run([sys.executable, script, "plain.pt"], cwd=tmp_path, env=ON_CPU, check=True)
    done = run_command(tmp_path, "run", "--shard", script, "compiled.pt", timeout=580)
    assert done.returncode == 0, done.stderr
    assert_same(torch.load(tmp_path / "compiled.pt"), torch.load(tmp_path / "plain.pt"))
    assert done.stdout == f"fused: True\nelements here: {128 * 128 // 2}\n"
    assert "100% of the work was split over 2 ranks" in done.stderr and "Not replayed" not in done.stderr
