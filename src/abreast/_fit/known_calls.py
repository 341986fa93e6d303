"""Recording costs time. So a model's call is left alone once one like it is known to fit."""

import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

_MOST_OF_A_MODULE = 64

Shapes = tuple[tuple[int, ...], ...]


class ModelCall(NamedTuple):
    shapes: Shapes
    trainable: int | None  # how many weights are, since a layer that is unfrozen holds more. None without gradients.

    @classmethod
    def of(cls, module: nn.Module, arguments: Any, *, trains: bool) -> "ModelCall":
        trainable = sum(each.requires_grad for each in module.parameters()) if trains else None
        return cls(tuple(_shapes_in(arguments)), trainable)

    def growth_over(self, known: "ModelCall") -> float:
        """How many times larger than the other's its arguments are at most, or infinity if they are of another form."""
        if self.trainable is not None and (known.trainable is None or self.trainable > known.trainable):
            return math.inf
        if list(map(len, self.shapes)) != list(map(len, known.shapes)):
            return math.inf
        pairs = zip(self.shapes, known.shapes, strict=True)
        return max(
            math.prod(a / b if b > 0 else math.inf for a, b in zip(shape, most, strict=True) if a > b)
            for shape, most in pairs
        )


class KnownCalls:
    def __init__(self) -> None:
        self._of_modules: weakref.WeakKeyDictionary[nn.Module, dict[ModelCall, int]] = weakref.WeakKeyDictionary()

    def add(self, module: nn.Module, call: ModelCall, nbytes: int) -> None:
        """Note that a call has fitted, with `nbytes` at its peak beyond what was held before it."""
        known = self._of_modules.setdefault(module, {})
        known.pop(call, None)
        known[call] = nbytes
        if len(known) > _MOST_OF_A_MODULE:
            del known[next(iter(known))]

    def bounds(self, module: nn.Module, call: ModelCall, most_growth: float) -> Iterator[float]:
        """What the call may take, going by each known one that it is at most `most_growth` times as large as."""
        for known, nbytes in reversed(self._of_modules.get(module, {}).items()) if call.shapes else ():
            if (growth := call.growth_over(known)) <= most_growth:
                yield nbytes * growth**2  # as attention's scores grow


def _shapes_in(value: Any, depth: int = 4) -> Iterator[tuple[int, ...]]:
    if isinstance(value, Tensor):
        yield (value.numel(),) if value.is_nested else tuple(value.shape)
    elif type(value) is int:  # it may be a length
        yield (value,)
    elif depth and not isinstance(value, nn.Module | str | bytes | type):
        items = value.values() if isinstance(value, Mapping) else value if isinstance(value, Sequence) else None
        for each in getattr(value, "__dict__", {}).values() if items is None else items:
            yield from _shapes_in(each, depth - 1)
