"""A model's call costs a trace thousands of operators. One that only repeats itself is answered without running it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import _torch
from abreast._ops.costs.layouts import Layout
from abreast._ops.costs.shapes import layout_of
from abreast._tools.plan.tracing.extrapolation import extrapolated
from abreast._torch.trees import tree_flatten, tree_unflatten

Shapes = tuple[tuple[int, ...], ...]


def tensors_of(arguments: Any) -> list[Tensor]:
    leaves = _torch.tree_leaves(arguments)
    return [each for each in leaves if isinstance(each, Tensor) and not each.is_nested]


def shapes_of(arguments: Any) -> Shapes:
    return tuple(tuple(each.shape) for each in tensors_of(arguments))


class _Given(NamedTuple):
    """A result that is one of the call's own arguments, as a cache often is."""

    position: int


class _Made(NamedTuple):
    layout: Layout
    device: torch.device
    has_graph: bool


class Imitation:
    """The form of a call's result. It holds none of the tensors, or they would outlive the script's use of them."""

    def __init__(self, result: Any, given: Sequence[Any]) -> None:
        positions = {id(each): at for at, each in enumerate(given) if _is_state(each)}
        leaves, self._structure = tree_flatten(result, is_leaf=lambda each: id(each) in positions)
        self._leaves = [_Given(positions[id(each)]) if id(each) in positions else _form(each) for each in leaves]
        leaves.clear()  # torch's walker leaves that list in a cycle

    def result(self, earlier: "Imitation", growth: int, given: Sequence[Any], forget: Callable[[Tensor], None]) -> Any:
        """What the call would return once its shapes have grown `growth` more times as they did since `earlier`."""
        sources = [each for each in tensors_of(given) if each.requires_grad]
        is_alike = len(earlier._leaves) == len(self._leaves)

        def leaf(form: Any, before: Any) -> Any:
            if not isinstance(form, _Made):
                return given[form.position] if isinstance(form, _Given) else form
            layout = extrapolated([before.layout, form.layout], growth) if isinstance(before, _Made) else form.layout
            tensor = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device=form.device)
            forget(tensor)
            return _Descendant.apply(tensor.requires_grad_(), *sources) if form.has_graph else tensor

        leaves = map(leaf, self._leaves, earlier._leaves if is_alike else self._leaves)
        return tree_unflatten(list(leaves), self._structure)


def _is_state(value: Any) -> bool:
    return not isinstance(value, int | float | str | tuple | None)


def _form(leaf: Any) -> Any:
    is_dense = isinstance(leaf, Tensor) and leaf.layout is torch.strided and not leaf.is_nested
    return _Made(layout_of(leaf), leaf.device, leaf.requires_grad) if is_dense else leaf


class _Descendant(torch.autograd.Function):
    """It keeps its sources' graphs alive, as the real result would."""

    @staticmethod
    def forward(context: Any, result: Tensor, *sources: Tensor) -> Tensor:
        context.sources = [(each.shape, each.dtype, each.device) for each in sources]
        return result.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return None, *(torch.zeros((), dtype=dtype, device=on).expand(shape) for shape, dtype, on in context.sources)


def growth_in(shapes: Shapes, before: Shapes, last: Shapes) -> int | None:
    """How often `shapes` have grown beyond `last` as that did beyond `before`. None if they have changed otherwise."""
    if list(map(len, shapes)) != list(map(len, last)):
        return None
    growth = 0
    for new, low, high in zip(*(sum(each, ()) for each in (shapes, before, last)), strict=True):
        if new < high or (new > high and low == high):
            return None
        growth = max(growth, -((high - new) // max(high - low, 1)))
    return growth
