"""`abreast.parallelize`."""

from typing import TypeVar

import torch
from torch import nn

from abreast._parallel.data_parallel import DataParallel, functional_for_spread_models
from abreast._parallel.spreading import Spreading, splits_everything

Model = TypeVar("Model", bound=nn.Module)


def parallelize(model: Model) -> Model:
    """Spread a model's work over the visible GPUs, with one device's answer, and return the model.

    The model is neither wrapped, copied nor moved: put it on a GPU, before or after. Its methods and submodules are
    split as its `forward` is. With one GPU or none, and under `abreast run`, this does nothing.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"parallelize takes an nn.Module, and was given a {type(model).__name__}. "
            "Call it on each module that the object holds."
        )
    if splits_everything() or torch.cuda.device_count() < 2:
        return model
    for name, module in model.named_modules():
        _refuse_replicas(name, module)
    spreading = Spreading.started()
    spreading.owners.add(model, spreading.session_on(range(torch.cuda.device_count())))
    spreading.outlast_inference_mode()
    functional_for_spread_models(spreading)
    return model


def _refuse_replicas(name: str, module: nn.Module) -> None:
    where = f"`{name}`" if name else "The model"
    if isinstance(module, nn.parallel.DistributedDataParallel):
        raise TypeError(
            f"{where} is a DistributedDataParallel, which has a process for each GPU: use one or the other."
        )
    if isinstance(module, nn.DataParallel) and not isinstance(module, DataParallel) and len(module.device_ids) > 1:
        raise TypeError(
            f"{where} is an nn.DataParallel, whose replicas would not give one device's answer. "
            "Use its `.module` in its place, or abreast.DataParallel."
        )
