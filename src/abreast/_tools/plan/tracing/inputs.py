"""Which of the lengths in a model's input are its batch, and its resolution or sequence length."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._base.frames import user_line
from abreast._ops.costs.layouts import KernelCall
from abreast._tools.plan.tracing.memory_recorder import MemoryRecorder
from abreast._tools.plan.tracing.trace import Operation

Loaded = tuple[tuple[int, ...], int | None]


@dataclass
class Inputs:
    shape: tuple[int, ...]  # of the largest tensor that the model is given
    batch_axis: int = 0
    size_axis: int | None = None
    weights: int = 0  # how many elements the model's parameters have
    loaded_shape: tuple[int, ...] = ()  # of the largest tensor in the DataLoader's latest batch
    loader_batch: int | None = None

    @property
    def batch(self) -> int:
        return self.shape[self.batch_axis]

    @property
    def size(self) -> int | None:
        return None if self.size_axis is None else self.shape[self.size_axis]

    @property
    def is_image(self) -> bool:
        return len(self.shape) > 3


def largest_tensor(tree: Any) -> Tensor | None:
    found: list[Tensor] = []
    for leaf in _torch.tree_leaves(tree):
        # Tokenizers give mappings that torch does not know.
        values = leaf.values() if hasattr(leaf, "keys") and hasattr(leaf, "values") else [leaf]
        found += [each for each in values if isinstance(each, Tensor) and each.dim() and not each.is_nested]
    return max(found, key=lambda each: (each.numel(), each.dim()), default=None)


def _inputs_of(model: nn.Module, x: Tensor) -> Inputs:
    weights = [each for each in model.parameters() if not nn.parameter.is_lazy(each)]
    features = {each.shape[1] for each in weights if each.dim() > 1} if x.is_floating_point() else set()
    return Inputs(tuple(x.shape), 0, _size_axis(x.shape, features), sum(each.numel() for each in weights))


def _size_axis(shape: Sequence[int], features: set[int]) -> int | None:
    if len(shape) > 3:
        return 2 if len(shape) == 4 and shape[3] <= 4 < shape[1] else len(shape) - 1
    lengths = [axis for axis in range(1, len(shape)) if shape[axis] not in features]
    return lengths[0] if lengths else 1 if len(shape) == 3 else None


def _list_around(x: Tensor, arguments: Sequence[Any]) -> list[Tensor]:
    """The list of tensors, given as one argument, of which `x` is one. Empty if there is none."""
    lists = (each for each in arguments if isinstance(each, list | tuple) and any(member is x for member in each))
    members = next(lists, ())
    is_alike = all(isinstance(each, Tensor) and (each.dim(), each.dtype) == (x.dim(), x.dtype) for each in members)
    return list(members) if is_alike else []


def _is_one_example(shape: tuple[int, ...], is_listed: bool, first_work: KernelCall) -> bool:
    """Whether the first convolution, product or embedding takes a tensor of this shape for an example with no batch."""
    if first_work.name == "convolution":
        seen = first_work["input"].shape
        return len(seen) == len(shape) + 1 and seen[1] == shape[0] and (is_listed or seen[0] == 1)
    if first_work.name == "embedding":
        return is_listed and len(shape) == 1 and len(first_work["indices"].shape) == 2
    return len(shape) == 1 and first_work.tensors[-1].shape[:1] == shape != (1,)


def _learn_order(inputs: Inputs, layer: nn.Module, x: Tensor) -> None:
    """From the first layer that says whether its batch comes first."""
    rows = x.shape[0 if layer.batch_first else 1]
    if len(inputs.shape) in (2, 3) and inputs.loader_batch in (None, rows) and inputs.shape[1] == rows != inputs.batch:
        inputs.batch_axis, inputs.size_axis = 1, 0


class Entrance(NamedTuple):
    """Where the batch enters the model."""

    at: int  # the call's first operation
    storage: int | None
    strides: tuple[int, ...]


class FirstCall:
    """The call of a model whose input stands for the script's. What happens within it says more about that input."""

    def __init__(
        self, model: nn.Module, arguments: Sequence[Any], x: Tensor, loaded: Loaded, recorder: MemoryRecorder
    ) -> None:
        self.inputs: Inputs | None = _inputs_of(model, x)  # None if it cannot be told what the batch is
        self.inputs.loaded_shape, self.inputs.loader_batch = loaded
        storage = recorder.index_of(x) if x.layout is torch.strided else None
        self.entrance = Entrance(len(recorder.operations), storage, () if storage is None else x.stride())
        self.caller = id(model), user_line()
        self.shapes = {tuple(x.shape)}  # each time that the call was made
        self._form, self._elements = (id(model), x.dtype), x.numel()
        self._listed = {recorder.index_of(each): each.shape[0] for each in _list_around(x, arguments)}
        self._members = len(_list_around(x, arguments))
        self._knows_order = self._knows_batch = False

    def is_outdone_by(self, model: nn.Module, x: Tensor) -> bool:
        """A model may be tried on an example or two at first, to print a summary or to build lazy layers."""
        return self._form == (id(model), x.dtype) and x.numel() > self._elements

    def meet(self, layer: nn.Module, x: Any) -> None:
        if not self._knows_order and self.inputs is not None and "batch_first" in vars(layer):
            self._knows_order = True
            if isinstance(x, Tensor) and x.dim() == 3:
                _learn_order(self.inputs, layer, x)

    def learn_batch(self, operations: Sequence[Operation]) -> None:
        """Once the call has run. An input may be a single example, and then a list of them is the batch."""
        if self._knows_batch or (inputs := self.inputs) is None:
            return
        self._knows_batch, later = True, operations[self.entrance.at :]
        count = next((at for at, each in enumerate(later) if each.call.flops or each.call.name == "embedding"), None)
        if count is None:
            return
        before, is_ragged = later[: count + 1], len(set(self._listed.values())) > 1
        is_loaded = inputs.loader_batch == inputs.batch != self._members
        if _is_one_example(inputs.shape, self._members > 0, later[count].call) or (is_ragged and not is_loaded):
            inputs.shape = max(self._members, 1), *inputs.shape
            inputs.size_axis = _size_axis(inputs.shape, {inputs.shape[-1]} if len(inputs.shape) == 3 else set())
            made = (pair for each in before for pair in zip(each.makes, each.call.results, strict=False))
            joined = next(((at, layout.stride) for at, layout in made if layout and layout.shape == inputs.shape), None)
            self.entrance = Entrance(self.entrance.at, *(joined or (None, ())))
        elif any(each.call.name == "stack" and self._listed.keys() & set(each.reads) for each in before):
            self.inputs = inputs if is_loaded else None
