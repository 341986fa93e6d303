"""A follower's share of a compiled segment. It is sent its own graph, and compiles that while the lead compiles too."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from abreast._split.plans.routines import Step
from abreast._torch.compiling import Options, kernels_for, load_own_operators

load_own_operators()


@dataclass(frozen=True)
class _Result:
    of: int


class _Node(NamedTuple):
    kind: str
    target: Any
    args: Any
    kwargs: Any


def listed(graph: fx.Graph) -> list[_Node]:
    """A graph itself pickles by recursion, node after node."""
    places = {node: _Result(at) for at, node in enumerate(graph.nodes)}
    return [_Node(node.op, node.target, *fx.map_arg((node.args, node.kwargs), places.get)) for node in graph.nodes]  # type: ignore[arg-type,misc]


def _graph_of(nodes: Sequence[_Node]) -> fx.Graph:
    graph, made = fx.Graph(), []  # type: ignore[var-annotated]

    def found(value: Any) -> Any:
        return made[value.of] if isinstance(value, _Result) else value

    for kind, target, *arguments in nodes:
        args, kwargs = fx.node.map_aggregate(tuple(arguments), found)  # type: ignore[misc]
        made.append(graph.create_node(kind, target, args, dict(kwargs)))  # type: ignore[arg-type]
    return graph


@dataclass(eq=False)
class SegmentRoutine:
    graphs: Mapping[int, Sequence[_Node]]  # by device
    options: Options
    takes: Sequence[Step]
    keeps: Sequence[Step | None]
    name: str = "a compiled kernel"
    kernels: Callable[[list[Tensor]], Any] | None = None

    def __call__(self, device: int, given: list[Tensor]) -> list[Tensor]:
        with torch.no_grad():
            row = [take(each, device) for take, each in zip(self.takes, given, strict=True)]
            if self.kernels is None:
                self.kernels = kernels_for(_graph_of(self.graphs[device]), row, self.options)
            return [keep(each, device) for keep, each in zip(self.keeps, self.kernels(row), strict=True) if keep]
