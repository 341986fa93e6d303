"""A job that runs for a week: nothing that is kept per step or per shape may pile up."""

import json
import sys

import pytest
from support import run_script

TEN_THOUSAND_STEPS = """
    import json, random, time
    import abreast, torch

    def resident_mib():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmRSS")) / 1024

    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Tanh(), torch.nn.Linear(4, 9)
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    shapes = [(rows, length) for rows in range(4, 54) for length in range(1, 201)]  # none comes twice
    random.Random(0).shuffle(shapes)
    readings = []
    for step, shape in enumerate(shapes, 1):
        tokens = torch.randint(9, shape).to(device)
        loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item(), time.time()  # the ranks agree on each of these
        if step % 1000 == 0:
            readings.append(resident_mib())
    print(json.dumps({"resident MiB": readings, "share": abreast.explain().split_share}))
"""


@pytest.mark.slow
@pytest.mark.timeout(1260)
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_ten_thousand_steps_of_new_shapes(tmp_path):
    done = run_script(tmp_path, TEN_THOUSAND_STEPS, "-n", "2", timeout=1200)
    assert done.returncode == 0, done.stderr
    facts = json.loads(done.stdout)
    assert facts["share"] == 1
    settled, *later = facts["resident MiB"][2:]  # the plans have filled their cache by then
    assert max(later) - settled < 8, facts
