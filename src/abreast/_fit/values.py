"""The record of a step. A value is what a storage holds at one time, and knows the call that makes it."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._base.errors import UsageError
from abreast._base.frames import user_line
from abreast._base.simulated import Simulated
from abreast._comm import copies
from abreast._fit.work import Work
from abreast._ops.generators import restoring
from abreast._split.shard.sharded_tensor import ShardedTensor
from abreast._split.tally import Reason, Why
from abreast._torch import deferring, modes
from abreast._torch.settings import current_settings, under

_serials = itertools.count()
_READING = Why("--fit", Reason.MIXES_ROWS)


class Value:
    """With no node it cannot be recomputed, and keeps its memory for as long as it lives."""

    __slots__ = ("__weakref__", "lender", "memory", "nbytes", "node")

    def __init__(self, node: "Node | None", nbytes: int, memory: Tensor | None = None) -> None:
        self.node, self.nbytes, self.memory = node, nbytes, memory
        self.lender: tuple[Tensor, int] | None = None  # a weight whose own memory this is, and its version

    @property
    def is_overwritten(self) -> bool:
        return self.lender is not None and deferring.version_of(self.lender[0]) != self.lender[1]


class Node:
    """A recorded call. It holds what it reads, and is held by what it makes."""

    def __init__(self, work: Work, row: list[Any], reads: Sequence[Value | None], sizes: Sequence[int]) -> None:
        self.work, self.row, self.reads, self.sizes = work, row, reads, sizes
        self.makes: list[weakref.ref[Value]] = []
        self.serial, self.line = next(_serials), user_line()
        self.settings = current_settings()  # `forward` may turn TF32 off for one product
        self.runs = 0.0  # a chunk counts for its share
        self.is_gradient = False
        self.has_effects = False  # its first run draws numbers or updates statistics, and so cannot wait
        self.draws: tuple[torch.Generator, Tensor] | None = None  # and the generator's state before
        self.then: Callable[[Tensor], None] | None = None  # is given the first argument, when it first runs

    @property
    def is_fresh(self) -> bool:
        return not self.runs

    def values(self) -> list[Value]:
        made = [Value(self, nbytes) for nbytes in self.sizes]
        self.makes = list(map(weakref.ref, made))
        return made

    def run(self, work: Work, memories: list[Tensor]) -> list[Tensor]:
        for value in self.reads:
            if value is not None and value.is_overwritten:
                raise UsageError(
                    f"{user_line()} needs a result of {self.line}, whose weight has changed since. It lies in a file's "
                    "memory, of which --fit keeps no copy: clone the weights after loading them."
                )
        try:
            with under(self.settings), self._drawing_again():
                results = work.run(self.row, list(map(_gathered, memories)))
        except Exception as error:
            error.add_note(f"abreast: this is {work.operator.name} of {self.line}, which --fit ran later.")
            raise
        if self.has_effects and self.is_fresh:  # running statistics are updated once
            self.row = [
                None if name in work.operator.maybe_written else each
                for name, each in zip(work.names, self.row, strict=True)
            ]
        if self.then is not None and self.is_fresh:
            self.then(work.views[0].over(memories[0]))
        self.runs += work.fraction
        return results

    @contextmanager
    def _drawing_again(self) -> Iterator[None]:
        if self.draws is None or self.is_fresh:
            yield
            return
        generator, then = self.draws
        with restoring(generator) as handle:
            handle.set_state(then)
            yield


def _gathered(memory: Tensor) -> Tensor:
    if not isinstance(memory, ShardedTensor):
        return memory
    layout = memory.split_layout
    return layout.element.view(memory.split_storage.to_read(_READING), layout.window)


class Cell:
    """What all views of a deferred tensor share. Its value is None until something is written."""

    __slots__ = ("__weakref__", "graph", "is_settled", "nbytes", "value")

    def __init__(self, graph: Any, nbytes: int, value: Value | None) -> None:
        self.graph, self.nbytes, self.value = graph, nbytes, value
        self.is_settled = False  # it is ordinary memory from now on


def can_snapshot(tensor: Tensor) -> bool:
    """Memory that torch did not allocate, or has shown to NumPy, can be written behind its back."""
    storage = modes.storage_of(tensor)
    if not storage.resizable() or (storage.device.type == "cpu" and storage.is_shared()):
        return False
    with modes.no_function_modes():
        copies.forget_if_written(tensor)
        _torch.watch_writes([tensor])
        return _torch.is_unwritten(tensor)


def is_lendable(tensor: Tensor) -> bool:
    return isinstance(_torch.view_base(tensor), nn.Parameter)


def snapshot(tensor: Tensor) -> Tensor:
    """It costs nothing until the tensor is next written, by whatever means. The writer then gets a copy."""
    with modes.no_function_modes(), modes.no_dispatch_modes():
        copy = deferring.lazy_clone(tensor)
    if Simulated.current is not None:
        Simulated.current.cards.place_alias(copy, tensor)
    return copy
