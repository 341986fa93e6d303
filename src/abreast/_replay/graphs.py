"""On a card, each half of a program is captured as a CUDA graph, with its collectives.

What a forward saves lies in its graph's pool until its backward. So a pool is a *lane* that serves one call at a time,
and all graphs of a lane share its memory. Whatever the script may keep is copied in and out.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.geometry import flat
from abreast._comm.capture import Capture
from abreast._replay.draws import GraphDraws
from abreast._replay.links import Links
from abreast._replay.program import Half, Program, Slots
from abreast._torch.graphs import forget_blas_workspaces, stock_methods, without_owning

Form = tuple[int, torch.dtype, torch.device]  # of a flat tensor


class HalfGraph:
    def __init__(
        self,
        half: Half,
        slots: Slots,
        fixed: Sequence[Tensor],
        forms: Sequence[Form],
        card: torch.device,
        pool: Any,
        links: Links,
    ) -> None:
        """Capture a half whose inputs are those in `fixed`, and then some of these forms that are copied in."""
        self._graph = torch.cuda.CUDAGraph()
        self._draws = GraphDraws(self._graph, card, half.seeks)
        self.launch = stock_methods(self._graph).replay
        stock_methods(self._graph).capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            with self._draws.capturing() as seek:
                passing = [torch.empty(length, dtype=dtype, device=card) for length, dtype, _ in forms]
                self._passing = list(map(without_owning, passing))
                results = half.run(slots, _emptying([*fixed, *passing], passing), links, [], seek)
        finally:
            stock_methods(self._graph).capture_end()
        self._results = list(map(without_owning, results))
        own_slots = [*half.inputs[len(fixed) :], *(each.slot for each in half.results)]
        self._saved = [at for at, slot in enumerate(own_slots) if slot in slots]

    def prepare(self, passing: Sequence[Tensor], card_state: Sequence[int]) -> list[Tensor]:
        """Do all that could fail before a launch. Returns the memory for `copy_results`."""
        _copy(self._passing, passing)
        self._draws.before_replay(card_state)
        return list(map(torch.empty_like, self._results))

    def copy_results(self, memories: list[Tensor]) -> list[Tensor]:
        _copy(memories, self._results)
        return memories

    def saved_copies(self, passing: Sequence[Tensor], results: Sequence[Tensor]) -> Slots:
        """The script's own tensors among those that backward will read. It may yet write to them through `.data`."""
        tensors = [*passing, *results]
        return {at: tensors[at] for at in self._saved}

    def copy_back(self, saved_copies: Slots) -> None:
        own = [*self._passing, *self._results]
        _copy([own[at] for at in saved_copies], list(saved_copies.values()))
        saved_copies.clear()

    def destroy(self) -> None:
        stock_methods(self._graph).reset()


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Between dense tensors. As bytes, they all go in one kernel."""
    if targets:
        _torch.copy_each(*([flat(each).view(torch.uint8) for each in side] for side in (targets, sources)))


def _emptying(inputs: list[Tensor], others: list[Tensor]) -> Iterator[Tensor]:
    """Yield the inputs, and keep none, so that the graph can use their memory again."""
    others.clear()
    inputs.reverse()
    while inputs:
        yield inputs.pop()


class Lane:
    def __init__(self) -> None:
        self.graphs: weakref.WeakKeyDictionary[object, dict[Hashable, list[HalfGraph]]] = weakref.WeakKeyDictionary()
        self._pool: Any = None

    def capture(
        self,
        program: Program,
        fixed: Sequence[Sequence[Tensor]],
        forms: Sequence[Sequence[Form]],
        card: torch.device,
        links: Links,
    ) -> list[HalfGraph]:
        """`fixed` and `forms` have an item for each half."""
        if not any(self.graphs.values()):  # a pool ends with its last graph
            self._pool = torch.cuda.graph_pool_handle()
        slots: Slots = {}
        with Capture.under_way(), torch.cuda.stream(_capture_stream(card, torch.cuda.Stream)):
            forget_blas_workspaces()
            try:
                each_half = zip(program.halves, fixed, forms, strict=False)
                return [HalfGraph(half, slots, *inputs, card, self._pool, links) for half, *inputs in each_half]  # type: ignore[call-arg,arg-type]
            finally:
                forget_blas_workspaces()

    def clear(self) -> None:
        for graphs in list(self.graphs.values()):
            for halves in graphs.values():
                for half in halves:
                    half.destroy()
        self.graphs.clear()


@functools.cache
def _capture_stream(card: torch.device, kind: Callable[..., Any]) -> Any:
    """A pool's free memory serves only the stream that first used it. The class tells virtual cards from real ones."""
    return kind(card)
