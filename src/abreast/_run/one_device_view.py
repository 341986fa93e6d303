"""The script, and the frameworks that it uses, find one card and no sign of a launcher."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from abreast._base.frames import module_name
from abreast._base.patching import patched
from abreast._run.launcher_variables import OF_ONE_RANK
from abreast._run.world_of_one import world_of_one

# A cluster may have set these for abreast's own process. Lightning and Accelerate would take them for their own.
_HIDDEN = (*OF_ONE_RANK, "NODE_RANK")
_HIDDEN_FAMILIES = ("TORCHELASTIC_", "OMPI_COMM_WORLD_", "MV2_COMM_WORLD_", "MPI_LOCAL", "PMI_", "PMIX_RANK")
# A script may still ask Slurm for its job, and is then the only task of that.
_ONE_TASK = {
    **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS"), "0"),
    **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE"), "1"),
    **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES", "SLURM_STEP_NUM_NODES", "SLURM_STEP_NUM_TASKS"), "1"),
    "SLURM_STEP_TASKS_PER_NODE": "1",
}


@contextmanager
def hidden_launcher() -> Iterator[None]:
    """Hide how abreast itself was started. A script that starts torch.distributed all the same is its only rank."""
    names = [name for name in os.environ if name in _HIDDEN or name in _ONE_TASK or name.startswith(_HIDDEN_FAMILIES)]
    hidden = {name: os.environ.pop(name) for name in names}
    os.environ.update({name: _ONE_TASK[name] for name in names if name in _ONE_TASK})
    try:
        with world_of_one():
            yield
    finally:
        os.environ.update(hidden)


@contextmanager
def one_card() -> Iterator[None]:
    with (
        patched(torch.cuda, device_count=_at_most_one(torch.cuda.device_count)),
        patched(torch.accelerator, device_count=_at_most_one(torch.accelerator.device_count)),
    ):
        yield


def _at_most_one(stock: Callable[[], int]) -> Callable[[], int]:
    """A script that saw N cards might scale its batch by N. Torch itself must go on seeing the cards that we use."""

    @functools.wraps(stock)
    def device_count() -> int:
        caller = module_name(sys._getframe(1))
        return stock() if caller.startswith("torch.") else min(stock(), 1)

    return device_count
