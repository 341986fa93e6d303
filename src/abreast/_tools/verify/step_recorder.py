"""Reads a script's losses and gradients as it trains, and says when it has run enough.

A step is an update by the busiest optimizer. With no optimizer it is a backward pass, and with none of those a call
of a model, whose outputs are then all there is to compare.
"""

import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from abreast import _torch
from abreast._base.frames import user_line
from abreast._base.patching import patched, wrapped
from abreast._base.simulated import seeing_cards
from abreast._fit.fitter import Fitter
from abreast._run.step_watcher import StepWatcher, has_weights
from abreast._split.explain import explain
from abreast._split.session import Session
from abreast._split.tally import Tally
from abreast._tools.verify.record import Kind, Place, Reading, Record
from abreast._tools.verify.rounding_noise import RoundingNoise
from abreast._tools.verify.sketch import WHY, sketch_of
from abreast._tools.verify.stopwatch import Stopwatch

# For scripts that make ever new optimizers, or never use theirs.
_MOST_UPDATES_PER_STEP = 16
_MOST_PASSES_BETWEEN_STEPS = 1024

_REPLAYED_STEPS = 4  # of which the first is checked against, and the second recorded

_Named = Iterable[tuple[str, Tensor | None]]


class StepRecorder(StepWatcher):
    most_calls_between_steps = 2000
    current: ClassVar["StepRecorder | None"] = None

    def __init__(self, steps: int, stop: Callable[[], None], nudge: RoundingNoise | None) -> None:
        super().__init__()
        self.steps = steps
        self.is_over = False  # so that what runs is no longer the script's
        self._stop, self._nudge = stop, nudge
        self._stopwatch = Stopwatch()
        self._finished: list[Record] = []
        self._replaying = ExitStack()
        self._start_replaying: Callable[[], AbstractContextManager[None]] = nullcontext
        self._slow_steps: int | None = None  # after which calls are replayed
        self._start(Record())

    def replay_last_steps(self, replaying: Callable[[], AbstractContextManager[None]], *, or_all: bool) -> None:
        """A long run may come to be replayed, so both ways are compared. The first steps alone are timed."""
        self._start_replaying = replaying
        if or_all or self.steps >= 2 * _REPLAYED_STEPS:
            self._slow_steps = 0 if or_all else self.steps - _REPLAYED_STEPS
        self._replay_if_due()

    def _replay_if_due(self) -> None:
        if self._step == self._slow_steps:
            self._replaying.close()
            self._replaying.enter_context(self._start_replaying())

    def _start(self, record: Record) -> None:
        self._record = record
        self._step = self._updates = self._passes = self.calls_since_step = 0  # the last two since the last step
        self._events: Counter[Kind] = Counter()
        self.optimizers.clear()
        self._losses: list[list[Reading | None]] = []  # that await the update which they belong to
        self._names: dict[int, str] = {}
        self._models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._is_training = False
        self._replaying.close()
        self._replay_if_due()

    def is_watched(self) -> bool:
        is_within_torch = _torch.backward_id() >= 0 or _torch.transforms_are_active() or torch.jit.is_tracing()
        return super().is_watched() and not (is_within_torch or self.is_over)

    def begin(self, name: str) -> None:
        """For a program that tries several models in turn, and ends by itself."""
        self._finished = self.records() if self._record.name else []
        self._stop = lambda: None
        self._start(Record(name))
        if Session.current is not None:
            Session.current.tally = Tally()
        if self._nudge is not None:
            self._nudge.coarsest = None

    def records(self) -> list[Record]:
        record, waits = self._record, self._stopwatch.waits
        self._file_losses(min(self._step + 1, self.steps))
        if Session.current is not None:
            tally = Session.current.tally
            for place in [place for place in tally.gathers if place[1]._replace(within=None) == WHY]:
                del tally.gathers[place], tally.gathered_bytes[place]
        explanation = explain()
        record.split_share, record.explanation = explanation.split_share, str(explanation)
        choice = None if Fitter.current is None else Fitter.current.choice
        record.was_fitted = choice is not None and choice.has_remedies
        record.workers = max(waits, key=waits.__getitem__, default=None)
        record.precision = None if self._nudge is None else self._nudge.coarsest
        return [*self._finished, record]

    def _read(self, tensors: _Named) -> list[Reading | None]:
        line = user_line()
        shown = str(line) if line.number else ""
        sketch = seeing_cards(sketch_of)  # virtual cards are hidden within `Tensor.backward`
        with self._stopwatch.paused():
            return [None if each is None else Reading(name, shown, sketch(each)) for name, each in tensors]

    def _file(self, step: int, kind: Kind, readings: list[Reading | None]) -> None:
        self._events[kind] += 1
        for position, reading in enumerate(readings):
            if reading is not None:
                self._record.readings[Place(step, kind, self._events[kind], position)] = reading

    def _file_losses(self, step: int) -> None:
        for readings in self._losses:
            self._file(step, Kind.LOSS, readings)
        self._losses.clear()

    def _advance(self) -> None:
        self._step += 1
        with self._stopwatch.paused():
            lap = self._stopwatch.lap()
            if not self._slow_steps or self._step <= self._slow_steps:
                self._record.laps.append(lap)
        self._replay_if_due()

    def _begin_training(self) -> None:
        if not self._is_training:
            self._is_training, self._step = True, 0
            self._record.readings.clear()
            self._record.laps.clear()

    def _update(self, step: int, gradients: Iterable[tuple[Tensor, Tensor | None]]) -> None:
        self._begin_training()
        named = [
            (f"the gradient of {self._names.get(id(weight)) or f'a tensor of shape {list(weight.shape)}'}", gradient)
            for weight, gradient in gradients
        ]
        if step > self._step:
            self._advance()
        self._file_losses(self._step)
        self._file(self._step, Kind.GRADIENT, self._read(named))
        self._updates, self._passes, self.calls_since_step = self._updates + 1, 0, 0
        is_done = min(self.optimizers.values(), default=step) >= self.steps
        if is_done or self._updates >= _MOST_UPDATES_PER_STEP * self.steps:
            self._stop()

    def after_step(self, optimizer: Optimizer, steps: int) -> None:
        if steps > self.steps:  # the others have had their turn
            self._losses.clear()
            self._stop()
        self._update(steps, [(each, each.grad) for group in optimizer.param_groups for each in group["params"]])

    def _after_pass(self, losses: Any, gradients: Iterable[tuple[Tensor, Tensor | None]]) -> None:
        self._begin_training()
        self._losses.append(self._read(("the loss", each) for each in _tensors(losses)))
        self._passes += 1
        if not self.optimizers:
            self._update(self._step + 1, gradients)
        elif self._passes >= _MOST_PASSES_BETWEEN_STEPS:
            self._stop()

    def around_backward(self, stock: Any, /, tensors: Any, *args: Any, **kwargs: Any) -> None:
        leaves = [] if self.optimizers else _leaves(_tensors(tensors))
        # An operator may be spelled differently on split tensors, and the graph then has another order.
        leaves.sort(key=lambda leaf: (self._names.get(id(leaf), ""), leaf.shape))
        stock(tensors, *args, **kwargs)
        self._after_pass(tensors, [(leaf, leaf.grad) for leaf in leaves])

    def _around_grad(self, stock: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = tuple(inputs) if isinstance(inputs, Iterator) else inputs
        gradients = stock(outputs, inputs, *args, **kwargs)
        if not kwargs.get("create_graph") and isinstance(gradients, tuple):  # else a later pass goes through them
            self._after_pass(outputs, zip(_tensors(inputs), gradients, strict=False))
        return gradients

    def around_call(self, stock: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        output = stock(module, *args, **kwargs)
        if not has_weights(module):
            return output
        title = type(module).__name__
        if id(module) not in self._models:
            self._models[id(module)] = module
            self._names |= {id(weight): f"{title}.{name}" for name, weight in module.named_parameters()}
        if not self._is_training and self._step < self.steps:
            self._advance()
            outputs = [(f"the output of {title}", each) for each in _tensors(output) if each.is_floating_point()]
            self._file(self._step, Kind.OUTPUT, self._read(outputs))
        if self.count_call() and not self._passes:
            self._stop()
        return output

    @contextmanager
    def watching(self) -> Iterator[None]:
        def noting(stock: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(stock)
            def compile_(*args: Any, **kwargs: Any) -> Any:
                self._record.is_compiled = True
                return stock(*args, **kwargs)

            return compile_

        with (
            patched(StepRecorder, current=self),
            self._stopwatch.installed(),
            super().watching(),
            wrapped(torch, compile=noting),
            wrapped(torch.autograd, grad=self.reporting_to(self._around_grad)),
        ):
            yield


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, Mapping | list | tuple):
        return list(itertools.chain(*map(_tensors, value.values() if isinstance(value, Mapping) else value)))
    return [value] if isinstance(value, Tensor) and not value.is_meta else []


def _leaves(roots: list[Tensor]) -> list[Tensor]:
    leaves, seen = [], set()
    nodes: list[Any] = [root.grad_fn for root in roots]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            leaves += [node.variable] if type(node) is _torch.AccumulateGrad else []
            nodes += [following for following, _ in node.next_functions]
    return leaves
