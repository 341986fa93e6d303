"""Much published code runs only under torch.distributed. Such a script is the only rank of its world.

It then computes what it would under `torchrun --nproc-per-node 1`, and its tensors are split beneath it as any others
are. Its process groups are torch's own, and know nothing of the followers.
"""

import functools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch
import torch.distributed as dist

from abreast import _torch
from abreast._base.errors import UsageError
from abreast._base.frames import user_line
from abreast._base.words import tell
from abreast._run.launcher_variables import OF_ONE_RANK
from abreast._split.session import Session
from abreast._torch import distributed
from abreast._torch.virtual_cards import on_cards


@contextmanager
def world_of_one() -> Iterator[None]:
    """Until the script makes a process group, this changes only the functions that would do so."""
    has_begun = False

    def before_group(size: int) -> None:
        nonlocal has_begun
        if size > 1:
            raise UsageError(
                f"{user_line()} asks for a world of {size} ranks, and abreast runs the script once: "
                "give the script a world size of 1, and choose the devices with -n."
            )
        if not has_begun:
            has_begun = True
            stack.enter_context(distributed.answering_collectives(_answer))
            stack.enter_context(distributed.answering_functional_collectives(functools.partial(on_cards, _copy_of)))
            stack.enter_context(distributed.ddp_without_reducer())
            _tell_of_global_batch()

    with (
        distributed.in_place_of_rendezvous(_meet_nobody),
        distributed.making_groups_without_sockets(before_group),
        ExitStack() as stack,
    ):
        yield


def _meet_nobody(url: str, rank: int, size: int) -> tuple[dist.Store, int, int]:
    """A script that leaves its rank to the environment was written for torchrun, and may read the variables next."""
    parts = urlparse(url)
    if parts.scheme == "env":
        if (rank < 0 and "RANK" not in os.environ) or (size < 0 and "WORLD_SIZE" not in os.environ):
            os.environ.update({name: value for name, value in OF_ONE_RANK.items() if name not in os.environ})
        size = int(os.environ["WORLD_SIZE"]) if size < 0 else size
    elif size < 0:
        size = int(parse_qs(parts.query).get("world_size", ["1"])[0])
    return dist.HashStore(), 0, size


def _tell_of_global_batch() -> None:
    if Session.current is not None and (count := Session.current.devices.count) > 1:
        tell(
            f"{user_line()} starts torch.distributed, and is the only rank. Its batch is the global one: "
            f"if the script takes a size for each card, give it {count} times that."
        )


def _answer(arguments: dict[str, Any]) -> list[torch.Tensor]:
    """With one rank, every collective copies its inputs to its outputs, or leaves its tensors as they are."""
    if "tag" in arguments or arguments.get("reduce_op") == dist.ReduceOp.PREMUL_SUM:
        raise UsageError(
            f"{user_line()} uses send, recv or PREMUL_SUM, which abreast's world of one lacks: "
            "leave that out when the world size is 1."
        )
    (first, outputs), (_, inputs), *_ = arguments.items()
    outputs = _torch.tree_leaves(outputs)
    if first.startswith("output"):
        on_cards(_copy, outputs, _torch.tree_leaves(inputs))
    return outputs  # type: ignore[no-any-return]


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _copy(outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> None:
    if [(each.numel(), each.dtype) for each in outputs] != [(each.numel(), each.dtype) for each in inputs]:
        raise RuntimeError("with one rank, a collective's outputs must have the sizes and types of its inputs.")
    for output, given in zip(outputs, inputs, strict=True):
        output.data.copy_(given.data.reshape(output.shape))  # autograd does not see a collective
