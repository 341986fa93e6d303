"""`abreast.parallelize`."""

from typing import TypeVar

import torch
from torch import nn

from abreast._base.replay_choice import When, checked_when
from abreast._run.parallel.data_parallel import started_spreading
from abreast._run.parallel.spreading import splits_everything

Model = TypeVar("Model", bound=nn.Module)


def parallelize(model: Model, *, replay: When = "auto") -> Model:
    """Spread a model's work over the visible GPUs, with one device's answer, and return the model.

    The model is neither wrapped, copied nor moved: put it on a GPU, before or after. Its methods and submodules are
    split as its `forward` is. With one GPU or none, and under `abreast run`, this does nothing.
    `replay` says when its calls are replayed without their Python: "auto", "always" or "never".
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"parallelize takes an nn.Module, and was given a {type(model).__name__}. "
            "Call it on each module that the object holds."
        )
    checked_when(replay)
    if splits_everything() or torch.cuda.device_count() < 2:
        return model
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise TypeError("DistributedDataParallel has a process for each GPU: use it or parallelize, and not both.")
    spreading = started_spreading()
    spreading.add(model, range(torch.cuda.device_count()), replay)
    spreading.outlast_inference_mode()
    return model
