"""Look-ups by integer indices, and their backwards. Masks give shapes that depend on values, so they run whole."""

from collections.abc import Hashable

import torch

from abreast._rules.notation import Axes, Labels, axes_except, rule, rule_for, spelled
from abreast._rules.operators import Call, aten

rule(aten.embedding, "_, * -> *")


@rule_for(aten.embedding_dense_backward)
def embedding_backward(call: Call) -> Axes | None:
    # How often a word occurs is a fact about the whole batch.
    return None if call.scale_grad_by_freq else spelled(call, "* _, * -> sum")


def _selected(call: Call) -> tuple[Labels, Labels]:
    """The axes of a tensor, and of what one index selects from it."""
    source = axes_except(call.self.dim(), call.dim)
    return source, ["index" if label is None else label for label in source]


@rule_for(aten.index_select)
def select(call: Call) -> Axes:
    source, selected = _selected(call)
    return Axes({"self": source, "index": ["index"]}, [selected])


@rule_for([aten.index_add, aten.index_add_])
def add_selected(call: Call) -> Axes:
    source, selected = _selected(call)
    return Axes({"self": source, "index": ["index"], "source": selected}, [source], addends=["self"])


def _indexed(call: Call) -> tuple[Labels, dict[int, Labels], list[Hashable | None]] | None:
    """The axes of `self`, of each index, and of `self[indices]`."""
    indices = {axis: index for axis, index in enumerate(call.indices) if index is not None}
    if not indices or any(index.dtype in (torch.bool, torch.uint8) for index in indices.values()):
        return None
    source = axes_except(call.self.dim(), indices)
    kept = [label for label in source if label is not None]
    shared = list(range(-max(index.dim() for index in indices.values()), 0))
    # As in numpy, the indices' axes stay in place if they are adjacent, and go to the front if not.
    at = min(indices) if max(indices) - min(indices) + 1 == len(indices) else 0
    own: dict[int, Labels] = {axis: shared[len(shared) - index.dim() :] for axis, index in indices.items()}
    return source, own, [*kept[:at], *shared, *kept[at:]]


@rule_for([aten.index.Tensor, aten._unsafe_index.Tensor])
def index(call: Call) -> Axes | None:
    if (labels := _indexed(call)) is None:
        return None
    source, indices, selected = labels
    return Axes({"self": source, "indices": indices}, [selected])


@rule_for([aten.index_put, aten.index_put_, aten._index_put_impl_, aten._unsafe_index_put])
def put(call: Call) -> Axes | None:
    if (labels := _indexed(call)) is None or call.values.dim() > len(labels[2]):
        return None
    source, indices, selected = labels
    if not call.accumulate:  # writes from several devices are not a sum
        indices, selected = {}, [label if label in source else None for label in selected]
    values = selected[len(selected) - call.values.dim() :]
    return Axes({"self": source, "indices": indices, "values": values}, [source], addends=["self"])
