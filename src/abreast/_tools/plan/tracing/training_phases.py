"""Following a script's training: which module runs, what each tensor is for, and when enough has run."""

import functools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from abreast import _torch
from abreast._base.frames import Line, in_users_code, module_name, stack, user_line
from abreast._base.patching import patched, wrapped
from abreast._run.step_watcher import StepWatcher, has_weights
from abreast._tools.plan.tracing.executor import is_making_module
from abreast._tools.plan.tracing.forward_loops import ForwardLoops
from abreast._tools.plan.tracing.inputs import FirstCall, Inputs, Loaded, largest_tensor
from abreast._tools.plan.tracing.memory_recorder import MemoryRecorder
from abreast._tools.plan.tracing.module_names import Models
from abreast._tools.plan.tracing.python_state import PythonState
from abreast._tools.plan.tracing.skipped_calls import tensors_of
from abreast._tools.plan.tracing.trace import Kind, Module
from abreast._torch import hollow

STEPS = 2  # the optimizer's state is made in the first, and so is there only in the second
_MOST_STEPS = 12  # of one optimizer, while another has yet to take its own
_PASSES_BEFORE_STEP = 3  # further accumulation only repeats itself
_MOST_PASSES = 32
_MOST_CALLS_COMPARED = 16  # in a step, for changes to Python's state

Forward = Callable[..., Any]
# Takes a module that the script calls from outside any other and its forward, and gives what to call instead.
Wrapper = Callable[[nn.Module, Forward], Forward]
_SURVEY_SECONDS, _MOST_SURVEY_SECONDS = 4, 40  # beyond its first steps
_MOST_SECONDS_WITHOUT_STEP = 25
_LEAST_CALLS_WITHOUT_STEP = 20  # however long they take
_SURVEY_LENGTH = 5  # times as long as those took
_FRAMEWORKS = {
    "transformers": "Trainer",
    "lightning": "Lightning",
    "pytorch_lightning": "Lightning",
    "accelerate": "Accelerate",
}


class ModelCall(NamedTuple):
    at: int  # its first operation
    line: Line
    has_gradients: bool
    trainable: int  # elements
    shape: tuple[int, ...]  # of its largest input


class Training(StepWatcher):
    sees_inner_calls = True

    def __init__(self, recorder: MemoryRecorder, stop: Callable[[], NoReturn]) -> None:
        super().__init__()
        self._recorder, self._stop = recorder, stop
        recorder.when_full = recorder.guesses.loops.when_endless = self._give_up_within_step
        self._passes_since_step: Counter[Line] = Counter()
        self._is_in_backward = False
        self._first_calls: dict[bool, FirstCall] = {}  # with gradients and without
        self.forward_loops = ForwardLoops(recorder)
        self.forward_loops.awaits_backward = lambda: bool(self.optimizers)
        self.follows_long_loops = False  # or it stops at one that comes before any backward pass
        self.last_call = math.inf  # of a model, before which it stops
        self.gave_up_at: Line | None = None
        self.models = Models()
        self.called: dict[str, Module] = {}
        self.losses: list[tuple[int, int | None]] = []  # the operation at which each backward began, and its storage
        self.loaded: Loaded = (), None  # the latest batch's shape, and its loader's size
        self.optimizer_names: set[str] = set()
        self.backward_passes = 0
        self.is_accumulating = False
        self.recomputes = self.has_graph = False
        self.framework: str | None = None  # that calls backward
        self.trainers: frozenset[str] = frozenset()  # the user's functions within which it does
        self.surveys = False  # whether it goes on after the first steps, for as long as that is quick
        self.calls: list[ModelCall] = []
        self.step_ends: list[int] = []
        self._began = 0.0
        self._deadline = math.inf
        self._last_progress = 0.0
        self.clock: Callable[[], float] = time.process_time
        self.wrappers: list[Wrapper] = []
        self.before_backward: list[Callable[[], None]] = []
        self.is_stuck = False
        self.changed_by_forward: str | None = (
            None  # of Python's state, in the second step, when nothing is new any more
        )
        self.changed_by_backward: str | None = None
        self.on_inputs: Callable[[Inputs | None], None] = lambda inputs: None

    @property
    def first_call(self) -> FirstCall | None:
        """The first that trains, or for inference the first of all."""
        calls = [each for has_graph, each in self._first_calls.items() if has_graph or not self.backward_passes]
        if (first := min(calls, key=lambda each: each.entrance.at, default=None)) is not None:
            first.learn_batch(self._recorder.operations)
        return first

    def around_call(self, stock: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        forward = functools.partial(stock, module)
        if len(self._recorder.modules) > 1 or _torch.backward_id() >= 0 or not has_weights(module):
            return self._within(module, forward, args, kwargs)
        if not (given := [*args, *kwargs.values()]) and is_making_module():  # a parametrization is being tried
            return forward()
        self._before_model(module, given)
        for wrapper in self.wrappers:
            forward = wrapper(module, forward)  # type: ignore[assignment]
        state = self._python_state()
        result = self.forward_loops.answer(functools.partial(self._within, module, forward, args, kwargs), given)
        self.changed_by_forward = self.changed_by_forward or (state.change() if state else None)
        if not self.has_graph and torch.is_grad_enabled():
            self.has_graph = any(each.requires_grad for each in tensors_of(result))
        return result

    def _within(self, module: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        running, name = self._recorder.modules, self.models.name_of(module)
        self.recomputes |= _torch.backward_id() >= 0
        if name is not None and name not in self.called:
            self.called[name] = Module(name, type(module).__name__, not hollow.children(module))
        if args and (first_call := self._first_calls.get(torch.is_grad_enabled())) is not None:
            first_call.meet(module, args[0])
        running.append(name or running[-1] or type(module).__name__)
        try:
            return forward(*args, **kwargs)
        finally:
            running.pop()

    def _before_model(self, model: nn.Module, given: list[Any]) -> None:
        self.models.meet(model)
        self._recorder.guesses.loops.begin_call()
        self.forward_loops.meet(model, given)
        if not self.calls_since_step:
            self._label_weights()
            self._last_progress = self.clock()  # loading the data does not count
        self.calls_since_step += 1
        self._began = self._began or self.clock()
        self._stop_if_due()
        x, now = largest_tensor(given), len(self._recorder.operations)
        if self.surveys and self.forward_loops.skipping is None:
            weights = (each for each in model.parameters() if each.requires_grad and not nn.parameter.is_lazy(each))
            trainable, shape = sum(each.numel() for each in weights), () if x is None else tuple(x.shape)
            self.calls.append(ModelCall(now, user_line(), torch.is_grad_enabled(), trainable, shape))
        if x is None:
            return
        first = self._first_calls.get(has_graph := torch.is_grad_enabled())
        is_repeated = first is not None and first.caller == (id(model), user_line())
        if first is not None and is_repeated and (self.backward_passes or not self.optimizers):
            first.shapes.add(tuple(x.shape))
        elif not self.backward_passes and (first is None or first.is_outdone_by(model, x)):
            first = self._first_calls[has_graph] = FirstCall(model, given, x, self.loaded, self._recorder)

    def _stop_if_due(self) -> None:
        loops = self.forward_loops
        if loops.count > self.last_call or (loops.is_long and not self.follows_long_loops and not self.backward_passes):
            self._stop()
        is_slow = self.clock() - self._last_progress > _MOST_SECONDS_WITHOUT_STEP
        if (is_slow and self.calls_since_step > _LEAST_CALLS_WITHOUT_STEP) or loops.is_counting_in_vain():
            self._give_up()
        if self.clock() > self._deadline and loops.skipping is None:
            self._stop()

    def _python_state(self) -> PythonState | None:
        is_due = self._recorder.step == 1 and self.calls_since_step <= _MOST_CALLS_COMPARED
        return PythonState(self.models) if is_due else None

    def _give_up_within_step(self) -> None:
        self.is_stuck = True
        self._give_up()

    def _give_up(self) -> None:
        self.gave_up_at = user_line()
        self._stop()

    def around_backward(self, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_backward:  # only the script's own call sees the virtual card, which an early step has to
            return stock(*args, **kwargs)
        self.forward_loops.interrupt()
        if not self.backward_passes and (first := self._first_calls.get(True)) is not None:
            first.learn_batch(self._recorder.operations)
            self.on_inputs(first.inputs)
        roots = [each for each in _torch.tree_leaves(args[:1]) if isinstance(each, Tensor)]
        self.losses += [(len(self._recorder.operations), self._recorder.index_of(each)) for each in roots]
        if not self.backward_passes:  # the outermost, since Trainer calls Accelerate
            found = (_FRAMEWORKS.get(module_name(frame).partition(".")[0]) for frame in stack())
            self.framework = [None, *filter(None, found)][-1]
            self.trainers = frozenset(frame.f_code.co_name for frame in filter(in_users_code, stack()))
        for hook in self.before_backward:
            hook()
        state = self._python_state()
        with patched(self, _is_in_backward=True):
            stock(*args, **kwargs)
        self.changed_by_backward = self.changed_by_backward or (state.change() if state else None)
        self._recorder.guesses.loops.begin_step()
        self.backward_passes += 1
        self._label_gradients()
        keeps_graph = any(args[2:4]) or kwargs.get("retain_graph") or kwargs.get("create_graph")
        self._passes_since_step[line := user_line()] += not keeps_graph and not self._recorder.is_stepping
        if self._passes_since_step[line] >= _PASSES_BEFORE_STEP:
            self._step_early()
        if self.backward_passes >= _MOST_PASSES:
            self._have_enough()

    def _have_enough(self) -> None:
        if not self.surveys:
            self._stop()
        seconds = min(max(_SURVEY_LENGTH * (self.clock() - self._began), _SURVEY_SECONDS), _MOST_SURVEY_SECONDS)
        self._deadline = min(self._deadline, self.clock() + seconds)

    def _step_early(self) -> None:
        if not self.optimizers:
            self._stop()
        self.is_accumulating = True
        for optimizer in list(self.optimizers):
            if any(each.grad is not None for each in _parameters(optimizer)):
                with suppress(Exception):  # it may need a closure, and will step when the script says so
                    optimizer.step()
                self._recorder.is_stepping = False

    def _before_step(self, *_: object) -> None:
        self._recorder.is_stepping = True

    def after_step(self, optimizer: Optimizer, steps: int) -> None:
        self._recorder.is_stepping = False
        self.forward_loops.interrupt()
        self.is_accumulating |= max(self._passes_since_step.values(), default=0) > 1
        self._passes_since_step.clear()
        self.step_ends.append(len(self._recorder.operations))
        self.optimizer_names.add(type(optimizer).__name__)
        self._recorder.step = max(self._recorder.step, min(filter(None, self.optimizers.values())))
        self.label()
        if min(self.optimizers.values()) >= STEPS or max(self.optimizers.values()) >= _MOST_STEPS:
            self._have_enough()

    def label(self) -> None:
        self._label_weights()
        self._label_gradients()
        owners = {id(tensor): name for name, tensor in self.models.weights()}
        for optimizer in list(self.optimizers):
            for parameter in _parameters(optimizer):
                self._recorder.label(parameter, Kind.WEIGHTS, owners.get(id(parameter)))
                for state in _torch.tree_leaves(optimizer.state.get(parameter, ())):
                    if isinstance(state, Tensor):
                        self._recorder.label(state, Kind.OPTIMIZER_STATE, owners.get(id(parameter)))

    def _label_weights(self) -> None:
        for name, tensor in self.models.weights():
            if not nn.parameter.is_lazy(tensor):
                self._recorder.label(tensor, Kind.WEIGHTS, name)

    def _label_gradients(self) -> None:
        loose = [(None, each) for optimizer in list(self.optimizers) for each in _parameters(optimizer)]
        for name, tensor in [*loose, *self.models.weights()]:
            if isinstance(tensor, nn.Parameter) and (gradient := tensor.grad) is not None:
                self._recorder.label(gradient, Kind.GRADIENTS, name)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            super().watching(),
            wrapped(Tensor, backward=self.reporting_to(self.around_backward)),
            register_optimizer_step_pre_hook(self._before_step),
        ):
            yield


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]
