"""A cache that keeps only its last entries grows like any other at first. The slice that will bound it says when."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class Windows(TorchFunctionMode):
    """Notes each `x[..., -n:]` that cuts nothing off yet, and that is kept beyond the call."""

    def __init__(self, running_module: Callable[[], str]) -> None:
        super().__init__()
        self._running_module = running_module
        self._slices: list[tuple[weakref.ref[Tensor], tuple[str, int], int]] = []
        self.lengths: dict[tuple[str, int], int] = {}  # by the module and the window's size

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "") == "__getitem__":
            self._note(args[0], args[1] if type(args[1]) is tuple else (args[1],), result)
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.lengths = {window: length for result, window, length in self._slices if result() is not None}
        self._slices.clear()

    def _note(self, x: Tensor, index: tuple[Any, ...], result: Tensor) -> None:
        parts = [each for each in index if each is not None]
        for at, part in enumerate(parts):
            if type(part) is slice and type(part.start) is int and part.stop is None:
                axis = at - len(parts) if any(each is Ellipsis for each in parts[:at]) else at
                if -x.dim() <= axis < x.dim() and x.shape[axis] < -part.start:
                    self._slices.append((weakref.ref(result), (self._running_module(), -part.start), x.shape[axis]))

    def rounds_until_full(self, earlier: "Windows") -> dict[str, int]:
        """For each module whose window has filled further since `earlier`, which saw the round before."""
        rounds: dict[str, int] = {}
        for (module, size), length in self.lengths.items():
            if (added := length - earlier.lengths.get((module, size), length)) > 0:
                rounds[module] = max(rounds.get(module, 0), (size - length) // added + 1)
        return rounds
