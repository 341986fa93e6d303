"""A follower must join the job, open its card, and tell the lead why if it cannot go on. This is its process."""

import contextlib
import json
import marshal
import os
import pickle
import warnings
from time import sleep
from typing import Any, NamedTuple

import torch

import abreast._ops.rules  # noqa: F401 (it defines operators)
from abreast import _torch
from abreast._comm import instructions as code
from abreast._comm.groups import Groups, StoreAddress
from abreast._comm.interpreter import CollectiveFailed, Interpreter
from abreast._comm.ring import Reader, Writer
from abreast._fit.fitter import Fitter
from abreast._fit.following import Following
from abreast._fit.memory_accounting import return_freed_memory
from abreast._run import lead_only
from abreast._split import extension

_SECONDS_FOR_THE_CAUSE = 2


class Setup(NamedTuple):
    """The first frame of the stream."""

    store: StoreAddress
    devices: int
    nccl: bool
    simulate: bool
    is_short_of_memory: bool  # on the CPU


class Abilities(NamedTuple):
    """Of a process. Nodes may differ."""

    extension: str
    cpu_kernels: str

    @classmethod
    def own(cls) -> "Abilities":
        return cls(extension.identity(), f"{torch.__version__} {torch.backends.cpu.get_cpu_capability()}")


def virtual_card() -> contextlib.AbstractContextManager[object]:
    from abreast._simulator.machine import Machine
    from abreast._simulator.simulation import running

    return running(Machine(1, any_card_is_own=True, is_strict=True))


def main(instructions: Reader, replies: Writer, arguments: dict[str, Any]) -> None:
    lead_only.is_follower = True
    warnings.simplefilter("ignore")  # the lead's kernels give the same
    try:
        _follow(instructions, replies, **arguments)
    except EOFError:
        pass
    except BaseException as error:
        if isinstance(error, CollectiveFailed):
            sleep(_SECONDS_FOR_THE_CAUSE)
        cause = f"follower {arguments['device']} could not go on: {type(error).__name__}: {error}"
        replies.put(marshal.dumps((code.LOST, cause[:4000])))
        os._exit(1)
    os._exit(0)


def _follow(instructions: Reader, replies: Writer, device: int, card: int, spare: int, neighbours: int) -> None:
    place, frame = instructions.place, instructions.wait()
    if not frame[0]:
        return
    setup: Setup = pickle.loads(frame[0])
    instructions.advance(place, frame)
    store = setup.store.connect()
    store.set(f"ready-{device}", json.dumps(Abilities.own()))
    groups = Groups(store, device, setup.devices, nccl=setup.nccl)

    def open_card(leads: str | None) -> None:
        # The script may have taken this one, and left the first free.
        own = card if setup.nccl and not setup.simulate else 0
        torch.cuda.set_device(spare if str(torch.cuda.get_device_properties(own).uuid) == leads else own)

    following = Following(lambda fit: Fitter(fit, ranks=neighbours, tell=lambda text: None))
    interpreter = Interpreter(device, setup.devices, groups, replies, open_card, following.run)
    if setup.is_short_of_memory:
        return_freed_memory()
    with contextlib.ExitStack() as stack:
        if setup.simulate:
            stack.enter_context(virtual_card())
        helper = extension.load()
        follow_calls = None if helper is None else helper.follower(interpreter, instructions, device)
        with _torch.beneath_autograd():
            interpreter.follow(instructions, follow_calls)
        groups.close_cards()
        os._exit(0)
