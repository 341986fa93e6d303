"""One script, ported to two devices as each tool's own guide advises: lines changed, and distance from one device.

Every port keeps the global batch and the order of the examples, so that a distance comes from the meaning of a step.
"""

import argparse
import difflib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from race import has_peer_failed, rank_environments

SCRIPT = Path(__file__).with_name("ported_script.py").read_text()
TASKS = re.findall(r'^train\("(.*?)"', SCRIPT, re.MULTILINE)
IMPORTS = "from torch import nn\n"
DEVICE = 'device = "cuda" if torch.cuda.is_available() else "cpu"\n'
MOVE_MODEL = "    model.to(device)\n"
MOVE_BATCH = "        x, labels = x.to(device), labels.to(device)\n"
OPTIMIZER = "momentum=0.9)\n"
SAVE = 'torch.save(model.state_dict(), f"{name}.pt")'
ON_VIRTUAL_GPUS = "import abreast, runpy, sys\nwith abreast.simulate(2): runpy.run_path(sys.argv[1])"


class Port(NamedTuple):
    edits: dict[str, str]
    launcher: tuple[str, ...] = ()
    has_ranks: bool = False  # that torchrun would start

    @property
    def source(self) -> str:
        source = SCRIPT
        for old, new in self.edits.items():
            if source.count(old) != 1:
                raise ValueError(f"the script must hold {old!r} once")
            source = source.replace(old, new)
        return source

    @property
    def lines_changed(self) -> int:
        """Added, removed or rewritten. A rewritten line counts once."""
        changes = difflib.SequenceMatcher(None, SCRIPT.splitlines(), self.source.splitlines()).get_opcodes()
        return sum(max(b - a, d - c) for kind, a, b, c, d in changes if kind != "equal")


PORTS = {
    "abreast": Port({}, ("-m", "abreast", "run", "-n", "2")),
    "DataParallel": Port(
        {MOVE_MODEL: "    model = nn.DataParallel(model).to(device)\n", SAVE: SAVE.replace("model", "model.module")},
        ("-c", ON_VIRTUAL_GPUS),
    ),
    "DDP": Port(
        {
            "import torch\n": "import os\nimport torch\nimport torch.distributed as dist\n",
            "DataLoader, TensorDataset": "DataLoader, DistributedSampler, TensorDataset",
            "BATCH_SIZE)": "BATCH_SIZE // dist.get_world_size(), sampler=DistributedSampler(dataset, shuffle=False))",
            MOVE_MODEL: "    model = nn.parallel.DistributedDataParallel(model.to(device))\n",
            SAVE: "if dist.get_rank() == 0:\n        " + SAVE.replace("model", "model.module"),
            "    print(": "        print(",
            DEVICE: DEVICE.replace('"cuda"', 'int(os.environ["LOCAL_RANK"])') + "dist.init_process_group()\n",
            ", contrastive)\n": ", contrastive)\ndist.destroy_process_group()\n",
        },
        has_ranks=True,
    ),
    "Accelerate": Port(
        {
            IMPORTS: "from accelerate import Accelerator\n" + IMPORTS,
            "BATCH_SIZE)": "BATCH_SIZE // accelerator.num_processes)",
            MOVE_MODEL: "",
            OPTIMIZER: OPTIMIZER + "    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)\n",
            MOVE_BATCH: "",
            "loss.backward()": "accelerator.backward(loss)",
            SAVE: 'accelerator.save(accelerator.get_state_dict(model), f"{name}.pt")',
            "print(": "accelerator.print(",
            DEVICE: "accelerator = Accelerator(cpu=not torch.cuda.is_available())\n",
        },
        has_ranks=True,
    ),
    "Fabric": Port(
        {
            IMPORTS: "from lightning.fabric import Fabric\n" + IMPORTS,
            "DataLoader(dataset, BATCH_SIZE)": "fabric.setup_dataloaders(DataLoader(dataset, BATCH_SIZE // 2))",
            MOVE_MODEL: "",
            OPTIMIZER: OPTIMIZER + "    model, optimizer = fabric.setup(model, optimizer)\n",
            MOVE_BATCH: "",
            "loss.backward()": "fabric.backward(loss)",
            SAVE: 'fabric.save(f"{name}.pt", model.state_dict())',
            "print(": "fabric.print(",
            DEVICE: 'fabric = Fabric(devices=2, strategy="ddp", precision="64-true")\nfabric.launch()\n',
        },
        has_ranks=True,
    ),
}


def trained(port: Port) -> dict[str, torch.Tensor]:
    """Each model's weights and biases, as one vector."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(port.source)
        common = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        with (log := Path(folder, "log")).open("w") as output:
            command, streams = [sys.executable, *port.launcher, "train.py"], {"stdout": output, "stderr": output}
            environments = rank_environments(2) if port.has_ranks else [{}]
            jobs = [subprocess.Popen(command, cwd=folder, env=common | each, **streams) for each in environments]
        statuses = [job.wait() for job in jobs]
        if any(has_peer_failed(status, log.read_text()) if port.has_ranks else status for status in statuses):
            raise SystemExit(log.read_text())
        if "run" in port.launcher and "100% of the work was split" not in log.read_text():
            raise SystemExit(f"abreast did not split all the work:\n{log.read_text()}")
        states = {name: torch.load(Path(folder, f"{name}.pt"), "cpu") for name in TASKS}
    return {
        name: torch.cat([value.flatten() for key, value in state.items() if key.endswith(("weight", "bias"))])
        for name, state in states.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--diffs", action="store_true", help="show each port's changes, and run nothing")
    if parser.parse_args().diffs:
        for name, port in PORTS.items():
            lines = SCRIPT.splitlines(keepends=True), port.source.splitlines(keepends=True)
            print(*difflib.unified_diff(*lines, "one device", name, n=0), sep="")
        return
    expected = trained(Port({}))
    print(
        f"Two devices, 20 steps in float64, torch {torch.__version__}. Distances are relative to the weights' norm.\n"
    )
    print(f"| | Lines changed | {' | '.join(expected)} |\n|---|---|{'---|' * len(expected)}")
    for name, port in PORTS.items():
        weights = trained(port)
        distances = [f"{torch.dist(weights[task], one) / one.norm():.0e}" for task, one in expected.items()]
        print(f"| {name} | {port.lines_changed} | {' | '.join(distances)} |", flush=True)


if __name__ == "__main__":
    main()
