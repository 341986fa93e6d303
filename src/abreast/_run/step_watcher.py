"""`check`, `plan` and `verify` need only a script's first steps, but a script does not say where a step ends.

So this watches what every training loop does: it calls modules, runs backward, and steps optimizers. Each tool says
what it wants to see of those, and when it has seen enough.
"""

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from abreast._base.patching import wrapped

_LEAST_CALLS_BETWEEN_STEPS = 20  # however long they take


def has_weights(module: nn.Module) -> bool:
    """A loss has none, nor has a transform, which runs once for each example."""
    return next(module.parameters(), None) is not None


class Updates(weakref.WeakKeyDictionary[Optimizer, int]):
    """How often each optimizer has stepped. A step of the script is an update by the busiest."""

    def add(self, optimizer: Optimizer) -> int:
        """Count an update, and return which step it belongs to."""
        self[optimizer] = self.get(optimizer, 0) + 1
        return self[optimizer]


class StepWatcher:
    sees_inner_calls = False  # those of a model's layers, and any backward that runs within a call
    # For scripts that never use their optimizer, or that do not train.
    most_calls_between_steps = 1000
    most_seconds_between_steps = float("inf")

    def __init__(self) -> None:
        self.optimizers = Updates()
        self.calls_since_step = 0
        self._first_call_at = 0.0
        self._process = os.getpid()
        self._depth = 0

    def is_watched(self) -> bool:
        """Other threads and processes come in no fixed order."""
        return os.getpid() == self._process and threading.current_thread() is threading.main_thread()

    def around_call(self, stock: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return stock(module, *args, **kwargs)

    def around_backward(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return stock(*args, **kwargs)

    def after_step(self, optimizer: Optimizer, steps: int) -> None:
        """`steps` counts this optimizer's own."""

    def count_call(self) -> bool:
        """Count a call of a model. Returns whether the script has gone on for too long without a step."""
        if not self.calls_since_step:
            self._first_call_at = time.monotonic()  # loading the data does not count
        self.calls_since_step += 1
        is_slow = time.monotonic() - self._first_call_at > self.most_seconds_between_steps
        return self.calls_since_step > (_LEAST_CALLS_BETWEEN_STEPS if is_slow else self.most_calls_between_steps)

    def reporting_to(self, around: Callable[..., Any]) -> Callable[[Any], Any]:
        """A wrapper that shows `around` the calls that are watched."""

        def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(stock)
            def run(*args: Any, **kwargs: Any) -> Any:
                if (self._depth and not self.sees_inner_calls) or not self.is_watched():
                    return stock(*args, **kwargs)
                self._depth += 1
                try:
                    return around(stock, *args, **kwargs)
                finally:
                    self._depth -= 1

            return run

        return wrap

    @contextmanager
    def watching(self) -> Iterator[None]:
        def noting(stock: Callable[..., None]) -> Callable[..., None]:
            @functools.wraps(stock)
            def init(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
                stock(optimizer, *args, **kwargs)
                if self.is_watched():
                    self.optimizers[optimizer] = 0

            return init

        def after_step(optimizer: Optimizer, *_: object) -> None:
            if self.is_watched():
                self.calls_since_step = 0
                self.after_step(optimizer, self.optimizers.add(optimizer))

        with (
            wrapped(nn.Module, __call__=self.reporting_to(self.around_call)),
            wrapped(torch.autograd, backward=self.reporting_to(self.around_backward)),
            wrapped(Optimizer, __init__=noting),
            register_optimizer_step_post_hook(after_step),
        ):
            yield
