"""Libraries whose side effects go through neither Python's files nor its HTTP clients."""

import functools
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from abreast._patching import patched
from abreast._unison.calls import Calls, Role, standing_for
from abreast._unison.imports import Patcher

_Patches = Iterator[AbstractContextManager[None]]


def library_patchers(calls: Calls) -> list[tuple[str, Patcher]]:
    return [
        ("wandb", functools.partial(_wandb, calls)),
        ("huggingface_hub.file_download", functools.partial(_lead_first, calls, "hf_hub_download")),
        ("huggingface_hub._snapshot_download", functools.partial(_lead_first, calls, "snapshot_download")),
        ("huggingface_hub.hf_api", functools.partial(_uploads, calls)),
    ]


def _wandb(calls: Calls, wandb: Any) -> _Patches:
    """It reports through a program of its own. The other ranks keep an offline run that ends with the job.

    A disabled run would not do: the lead's reads tensors and sets hooks, and every rank must gather with it.
    """
    stock = wandb.init

    def init(*args: Any, **kwargs: Any) -> Any:
        if not calls.is_in_step and calls.is_lead:
            return stock(*args, **kwargs)
        if not calls.is_lead and "disabled" not in (kwargs.get("mode"), os.environ.get("WANDB_MODE")):
            kwargs |= {"mode": "offline", "dir": str(calls.ranks.folder), "resume": None}
        calls.ranks.decisions.lead_has_own_work = True  # the lead's run waits for a server, whenever it likes
        run = stock(*args, **kwargs)
        if calls.is_in_step:  # a server names the run, and a sweep's sets its configuration
            name, config = calls.decide((calls.stack()[1], "wandb"), lambda: (run.name, run.config.as_dict()))
            if not calls.is_lead:
                run.config.update({key: config[key] for key in config if key != "_wandb"}, allow_val_change=True)
                if name is not None:
                    run.name = name
        return run

    yield patched(wandb, init=standing_for(stock, init))
    if not calls.is_lead:
        yield patched(wandb, login=standing_for(wandb.login, lambda *args, **kwargs: True))


def _lead_first(calls: Calls, name: str, module: Any) -> _Patches:
    """Its downloader is compiled. After the lead, the others find the cache filled, or fill their own node's."""
    stock = getattr(module, name)

    def download(*args: Any, **kwargs: Any) -> Any:
        role, key = calls.here()
        if role is not Role.TOGETHER:
            return calls.act(stock, *args, **kwargs)
        with calls.at_length():
            result = calls.meet((key, name), lambda _: stock(*args, **kwargs), lambda: None)
            is_shared = calls.is_lead or (isinstance(result, str) and not calls.ranks.network.has_nodes)
            return result if is_shared else calls.act(stock, *args, **kwargs)

    yield patched(module, **{name: standing_for(stock, download)})


def _uploads(calls: Calls, module: Any) -> _Patches:
    yield patched(module.HfApi, create_commit=calls.agreed(module.HfApi.create_commit, is_long=True))
