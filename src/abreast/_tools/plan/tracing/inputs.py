"""Which of the lengths in a model's input are its batch, and its resolution or sequence length."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._base.frames import user_line
from abreast._tools.plan.tracing.memory_recorder import MemoryRecorder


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


def _learn_batch(inputs: Inputs, listed: Sequence[tuple[int, ...]], layer: nn.Module, x: Tensor) -> None:
    """From the first layer with weights: an input that is one example has no batch, and a list of them is the batch."""
    weight, shape = getattr(layer, "weight", None), inputs.shape
    if not isinstance(weight, Tensor) or nn.parameter.is_lazy(weight) or weight.dim() < 2:
        return
    is_given_one = x.is_floating_point() and x.dim() == weight.dim() - 1 == len(shape) and x.shape[0] == shape[0]
    is_stacked = x.dim() == len(shape) + 1 and x.shape[0] in (1, len(listed))
    if is_given_one or (listed and (is_stacked or len({each[0] for each in listed}) > 1)):
        inputs.shape = max(len(listed), 1), *shape
        inputs.size_axis = _size_axis(inputs.shape, {weight.shape[1]} if x.is_floating_point() else set())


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
    """The call of a model whose input stands for the script's. The layers within it say more about that input."""

    def __init__(self, model: nn.Module, arguments: Sequence[Any], x: Tensor, recorder: MemoryRecorder) -> None:
        self.inputs = _inputs_of(model, x)
        self._recorder = recorder
        self.entrance = Entrance(len(recorder.operations), None, ())
        self._enter(x)
        self.caller = id(model), user_line()
        self.shapes = {tuple(x.shape)}  # each time that the call was made
        self._form = id(model), x.dtype
        self._elements = x.numel()
        self._listed: list[tuple[int, ...]] | None = [tuple(each.shape) for each in _list_around(x, arguments)]
        self._knows_order = False

    def _enter(self, x: Tensor) -> None:
        is_batch = x.layout is torch.strided and x.dim() == len(self.inputs.shape) and len(x) == self.inputs.shape[0]
        storage, strides = (self._recorder.index_of(x), x.stride()) if is_batch else (None, ())
        self.entrance = Entrance(self.entrance.at, storage, strides)

    def is_outdone_by(self, model: nn.Module, x: Tensor) -> bool:
        """A model may be tried on an example or two at first, to print a summary or to build lazy layers."""
        return self._form == (id(model), x.dtype) and x.numel() > self._elements

    def meet(self, layer: nn.Module, x: Any) -> None:
        if not isinstance(x, Tensor) or x.is_nested:
            return
        if self._listed is not None and "weight" in dict(layer.named_parameters(recurse=False)):
            _learn_batch(self.inputs, self._listed, layer, x)
            self._listed = None
            if len(self.inputs.shape) > len(self.entrance.strides):  # the batch is first a tensor here, if at all
                self._enter(x)
        if not self._knows_order and "batch_first" in vars(layer):
            self._knows_order = True
            if x.dim() == 3:
                _learn_order(self.inputs, layer, x)
