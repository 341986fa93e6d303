"""What a script is told when it reads a value that was never computed."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast import _torch
from abreast._base.frames import Line, user_line
from abreast._base.patching import patched
from abreast._base.trees import tensors_in
from abreast._tools.plan.tracing.guessed_loops import GuessedLoops
from abreast._tools.plan.tracing.hollow_tensors import is_unknown
from abreast._tools.plan.tracing.running_line import is_asserted
from abreast._torch import modes

_TRUTHS = {"all": True, "_is_all_true": True, "any": False, "_is_any_true": False}
_MATCHES = {"eq": False, "isin": False, "ne": True}
_EXTREMES = 2**30, 0  # one of which ends a loop that waits for a number to rise or to fall
_MOST_ELEMENTS_COPIED = 2**22


class Guesses:
    """Every unknown number is the same: finite and positive, so that checks pass and nothing is divided by zero.

    A second run with `is_alternative` shows whether any shape depended on them.
    """

    def __init__(self) -> None:
        self.is_alternative = False
        self.is_contrary = False  # in the conditions between calls of a model, any of which may end a loop
        self.has_decided_between_calls = False
        self.is_in_model: Callable[[], bool] = lambda: False
        self.reads = 0
        self.loops = GuessedLoops()
        self.read_at: dict[Line, bool] = {}  # whether what was read there is a count or a condition

    def of(self, tensor: Tensor) -> Any:
        if tensor.dtype is torch.bool:
            return getattr(modes.storage_of(tensor), "abreast_truth", False)
        if tensor.is_floating_point() or tensor.is_complex():
            return 0.5 if self.is_alternative else 1.0
        return 2 if self.is_alternative else 1

    def read(self, tensor: Tensor) -> Any:
        line = user_line()
        self.reads += 1
        self.read_at[line] = self.read_at.get(line, False) or not tensor.is_floating_point()
        guess, failures = self.of(tensor), self.loops.failures(line)
        if tensor.dtype is not torch.bool:
            return type(guess)(_EXTREMES[failures % 2]) if failures else guess
        if not self.is_in_model() and not is_asserted():
            self.has_decided_between_calls = True
            guess ^= self.is_contrary
        return guess ^ bool(failures)

    def follow_condition(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor) -> None:
        """Keep conditions consistent with the numbers, so that `isfinite(loss)` holds and `isnan(loss)` does not.

        An unknown token is none in particular, so that a loop which stops at one runs to its full length.
        """
        name, tensors = op.overloadpacket.__name__, tensors_in(args)
        is_match = any(hasattr(modes.storage_of(each), "abreast_is_match") for each in tensors)
        truth = None if is_match and not is_asserted() else _TRUTHS.get(name)
        if name in _MATCHES and _compares_tokens(tensors) and not is_asserted():
            truth, is_match = _MATCHES[name] != bool(kwargs.get("invert")), True
        elif truth is None and torch.Tag.pointwise in op.tags:
            with suppress(RuntimeError):
                truth = bool(op(*_torch.tree_map_only(Tensor, self._sample, args), **kwargs))
        elif truth is None and args and isinstance(args[0], Tensor):
            truth = bool(self._sample(args[0]))
        modes.storage_of(result).abreast_truth = bool(truth)
        if is_match:
            modes.storage_of(result).abreast_is_match = True

    def _sample(self, tensor: Tensor) -> Tensor:
        is_known = tensor.dtype is torch.bool and not is_unknown(modes.storage_of(tensor))
        return tensor.any() if is_known else torch.tensor(self.of(tensor), dtype=tensor.dtype)

    @contextmanager
    def in_lists_and_arrays(self) -> Iterator[None]:
        """These read a tensor's memory with no operator."""

        def guessing(stock: Callable[..., Any], fill: Callable[[Tensor, Any], Any]) -> Callable[..., Any]:
            @functools.wraps(stock)
            def read(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
                if not is_unknown(modes.storage_of(tensor)):
                    return stock(tensor, *args, **kwargs)
                return fill(tensor, functools.partial(stock, tensor, *args, **kwargs))

            return read

        def as_array(tensor: Tensor, stock: Callable[[], Any]) -> Any:
            zeros = stock()  # which refuses what CUDA would
            guessed = np.broadcast_to(np.array(self.read(tensor), zeros.dtype), zeros.shape)
            return guessed.copy() if guessed.size <= _MOST_ELEMENTS_COPIED else guessed

        def as_list(tensor: Tensor, stock: Callable[[], Any]) -> Any:
            return np.full(tuple(tensor.shape), self.read(tensor)).tolist()

        with patched(
            Tensor,
            numpy=guessing(Tensor.numpy, as_array),
            __array__=guessing(Tensor.__array__, as_array),
            tolist=guessing(Tensor.tolist, as_list),
        ):
            yield


def _compares_tokens(tensors: list[Tensor]) -> bool:
    """Whether one unknown tensor of integers is compared with known ones."""
    unknown = [each for each in tensors if is_unknown(modes.storage_of(each))]
    return len(unknown) == 1 and unknown[0].dtype in (torch.int32, torch.int64)
