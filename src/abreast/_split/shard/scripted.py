"""TorchScript is saved by C++, which would write a sharded tensor's memory without noticing that there is none."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from abreast._base.frames import user_line
from abreast._base.patching import patched
from abreast._split.shard.sharded_tensor import ShardedTensor, sharded_form
from abreast._split.tally import Reason, Why

_WHY = Why("torch.jit.save", Reason.LEAVES_TORCH)


@contextmanager
def scripts_saved_whole() -> Iterator[None]:
    kinds: list[Any] = [torch.jit.ScriptModule, torch.jit.RecursiveScriptModule, torch.jit.ScriptFunction]
    with ExitStack() as stack:
        for kind in kinds:
            stack.enter_context(patched(kind, save=_whole(kind.save), save_to_buffer=_whole(kind.save_to_buffer)))
        stack.enter_context(patched(torch.jit, freeze=_whole(torch.jit.freeze)))
        yield


def _whole(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def call(mod: Any, *args: Any, **kwargs: Any) -> Any:
        _refuse_constants(mod)
        plain: dict[Tensor, Tensor] = {}  # tied weights stay tied
        with ExitStack() as stack:
            for owner in mod.modules() if isinstance(mod, nn.Module) else ():
                for name, held in [*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False)]:
                    if _is_sharded(held):
                        stack.callback(setattr, owner, name, held)
                        setattr(owner, name, plain.setdefault(held, held._as_leaf(_WHY)))  # type: ignore[attr-defined]
            return stock(mod, *args, **kwargs)

    return call


def _is_sharded(tensor: Tensor) -> bool:
    return isinstance(sharded_form(tensor), ShardedTensor)


def _refuse_constants(scripted: Any) -> None:
    graph = getattr(scripted, "inlined_graph", None)  # a module may have no `forward`
    for node in () if graph is None else graph.findAllNodes("prim::Constant"):
        if node.output().type().kind() == "TensorType" and _is_sharded(node.output().toIValue()):
            raise RuntimeError(
                f"{user_line()}: this trace has a weight as a constant, and under --shard a device holds only a share "
                "of it. Trace a module that has the weight as a parameter, and not a function that calls one."
            )
