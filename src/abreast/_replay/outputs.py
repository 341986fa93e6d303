"""One node in place of a call's whole graph would hide from autograd how its outputs depend on one another.

So this reads what must be known from the real graph, while the call is recorded.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from abreast import _torch
from abreast._replay.program import Unrecordable
from abreast._torch.functions import number_of_node, saves_tensors

_MAKES_LEAF = "it makes a tensor that requires a gradient"


class Output(NamedTuple):
    """An output that has a gradient."""

    node_name: str
    parents: tuple[int, ...]  # the nearest other outputs that it was computed from
    inputs: frozenset[int]  # all that it depends on
    entangled: frozenset[int]  # the outputs whose backward frees something that this one's needs


def outputs_of(results: Sequence[Any], inputs: Sequence[Any]) -> dict[int, Output]:
    """By their places among the results, each after its parents. Inputs that have a gradient must not be leaves."""
    if any(isinstance(each, Tensor) and each.requires_grad and each.is_leaf for each in results):
        raise Unrecordable(_MAKES_LEAF)
    of_results, of_inputs = _by_edge(results), _by_edge(inputs)
    found: dict[int, tuple[tuple[int, ...], set[int], set[Any]]] = {}
    for (node, _), place in sorted(of_results.items(), key=lambda item: number_of_node(item[0][0])):
        parents, reached, nodes, waiting = set(), set(), {node}, [node]
        while waiting:
            for edge in waiting.pop().next_functions:
                if edge in of_results:
                    parents.add(of_results[edge])
                elif edge in of_inputs:
                    reached.add(of_inputs[edge])
                elif type(edge[0]) is _torch.AccumulateGrad:
                    raise Unrecordable(_MAKES_LEAF)
                elif edge[0] is not None and edge[0] not in nodes:
                    nodes.add(edge[0])
                    waiting.append(edge[0])
        saving = {each for each in nodes if saves_tensors(type(each))}  # type: ignore[arg-type]
        for parent in parents:
            reached |= found[parent][1]
            saving |= found[parent][2]
        found[place] = tuple(sorted(parents)), reached, saving

    return {
        place: Output(
            type(results[place].grad_fn).__name__,
            parents,
            frozenset(reached),
            frozenset(other for other, each in found.items() if not saving.isdisjoint(each[2])),
        )
        for place, (parents, reached, saving) in found.items()
    }


def _by_edge(values: Sequence[Any]) -> dict[tuple[Any, int], int]:
    tracked = ((at, each) for at, each in enumerate(values) if isinstance(each, Tensor) and each.grad_fn is not None)
    return {(each.grad_fn, each.output_nr): at for at, each in tracked}
