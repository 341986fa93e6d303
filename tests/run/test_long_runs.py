"""A job that runs for a week: nothing that is kept per step or per shape may pile up."""

import json
import subprocess
import sys

import pytest
from support import ON_CPU, run_script, write_script

# At their real size the caches would take this script far longer to fill.
WITH_SMALL_CACHES = """
import runpy, abreast._base.caches
abreast._base.caches.MOST_PLANS = 1024
runpy.run_module("abreast", run_name="__main__", alter_sys=True)
"""
NEW_SHAPES = """
    import json, os, random
    import abreast, psutil, torch

    def resident_mib():
        return [each.memory_info().rss / 2**20 for each in (psutil.Process(), *psutil.Process().children())]

    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Tanh(), torch.nn.Linear(4, 9)
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    shapes = [(rows, length) for rows in range(4, 104) for length in range(1, 201)]  # none comes twice
    random.Random(0).shuffle(shapes)
    readings = []
    for step, shape in enumerate(shapes[: int(os.environ.get("TEST_STEPS", 5000))], 1):  # at most 20,000
        tokens = torch.randint(9, shape).to(device)
        loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
        if step % 1000 == 0:
            readings.append(resident_mib())
    print(json.dumps({"resident MiB": readings, "share": abreast.explain().split_share}))
"""


@pytest.mark.slow
@pytest.mark.timeout(1260)
def test_memory_is_flat_on_every_process_over_thousands_of_steps_of_new_shapes(tmp_path):
    command = [sys.executable, "-c", WITH_SMALL_CACHES, "run", "-n", "2", write_script(tmp_path, NEW_SHAPES)]
    done = subprocess.run(command, cwd=tmp_path, env=ON_CPU, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr
    facts = json.loads(done.stdout)
    assert facts["share"] == 1
    print(facts)
    lead, follower = zip(*facts["resident MiB"][2:], strict=True)  # the plans have filled their cache by then
    assert max(max(lead) - lead[0], max(follower) - follower[0]) < 8, facts


@pytest.mark.slow
def test_a_data_set_of_a_gibibyte_is_held_once(tmp_path):
    source = """
        import psutil, torch
        examples, layer = torch.ones(2**18, 1024), torch.nn.Linear(1024, 8)
        layer(torch.ones(4, 1024)).sum().item()
        idle = [each.memory_info().rss for each in psutil.Process().children()]
        for batch in examples.split(1024):
            layer(batch).sum().backward()
        print(*((each.memory_info().rss - rss) >> 20 for each, rss in zip(psutil.Process().children(), idle)))
    """
    done = run_script(tmp_path, source, "-n", 3)
    print(done.stdout)
    assert [int(mib) < 32 for mib in done.stdout.split()] == [True, True], done.stderr
    assert "100% of the work was split" in done.stderr
