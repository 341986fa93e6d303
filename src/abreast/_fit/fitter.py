"""Where deferring starts: within a model's call, at the first product, convolution, embedding or norm.

The script's own tensors are never replaced. Once a run is known to fit, calls no larger than those seen are left alone.
"""

import functools
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from abreast import _torch
from abreast._base.errors import UsageError
from abreast._base.frames import user_line
from abreast._base.import_hooks import patching_imports
from abreast._base.order import ORDER
from abreast._base.patching import around, patched, wrapped
from abreast._base.signals import handlers_between_operators
from abreast._base.simulated import seeing_cards
from abreast._base.words import tell
from abreast._comm.copies import keeping_copies
from abreast._comm.followers import Followers
from abreast._fit import graph, outcome
from abreast._fit.budget import Fit
from abreast._fit.deferred_tensor import DeferredTensor, settled
from abreast._fit.following import Manner, end_backward, end_inference
from abreast._fit.memory_accounting import MemoryAccount
from abreast._fit.outcome import Choice
from abreast._fit.recording import record
from abreast._fit.steps import Steps
from abreast._ops.operators import operator_of
from abreast._ops.rules.notation import named
from abreast._split.dispatch import dispatch as split_dispatch
from abreast._split.native import whole_for_native_code
from abreast._split.session import Session
from abreast._split.shortcuts import asking_before_writing
from abreast._split.tensor import SplitTensor
from abreast._split.wrapper import data_property, is_ordinary
from abreast._torch import modes
from abreast._torch.capturing import eagerly

_ENTRIES = frozenset(
    named("""
        convolution mm addmm bmm baddbmm embedding native_layer_norm native_group_norm native_batch_norm
        cudnn_batch_norm _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
        _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
    """)
)
_STEPS = 2  # of each optimizer, after which the next are like them
_MOST_PASSES = 32  # after which the same is assumed
_GROWTH_TOLD = 1.25
_SEARCHES_TOLD = 3
_MOST_SHAPES = 64
_starts = itertools.count()

Shapes = tuple[tuple[int, ...], ...]


class DoesNotFit(UsageError):
    pass


class _Entry(modes.OperatorMode):
    def __init__(self, fitter: "Fitter", device_type: str | None, *, is_in_split: bool = False) -> None:
        super().__init__()
        self._fitter, self._device_type = fitter, device_type
        self._is_in_split = is_in_split

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_new = isinstance(op, _torch.OpOverload) and not graph.thread.is_computing
        if is_new and not any(issubclass(kind, DeferredTensor) for kind in types):
            operator = operator_of(op)
            if operator.packet in _ENTRIES and not operator.written:
                with _torch.with_function_modes():  # an operator that followers may repeat is run without them
                    return seeing_cards(self._enter)(op, types, args, kwargs or {})
            if operator.composite_kernel is not None and not types and op.namespace == "aten":  # in inference mode
                with modes.operator_mode(self):
                    return operator.composite_kernel(*args, **kwargs or {})
        return op(*args, **kwargs or {})

    def _enter(self, op: Any, types: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        tensors = [each for each in args if isinstance(each, Tensor)]
        split = next((each for each in tensors if isinstance(each, SplitTensor)), None)
        if split is not None and not self._is_in_split:
            self._fitter.lead(split.split_layout.session)
            with self._fitter.recording_parts(self._device_type):
                return split_dispatch(SplitTensor, op, types, args, kwargs)
        # A whole tensor would have to be computed as soon as a follower needed it.
        is_shared = not self._is_in_split and Session.current is not None and Session.current.devices.count > 1
        device = tensors[0].device
        if is_shared or device.type != self._device_type or not all(map(is_ordinary, tensors)):
            return op(*args, **kwargs)
        if _torch.transforms_are_active():
            return op(*args, **kwargs)
        with ORDER, _torch.without_subclass_functions():
            return record(self._fitter.steps_on(device), operator_of(op), args, kwargs)


class Fitter:
    current: ClassVar["Fitter | None"] = None

    def __init__(self, fit: Fit, *, ranks: int = 1, tell: Callable[[str], None] = tell) -> None:
        """`ranks` share this machine."""
        self.fit, self._ranks = fit, ranks
        self.takes: Callable[[nn.Module], bool] = lambda module: True
        self.choice: Choice | None = None  # for the largest step so far
        self._tell = tell
        self._process = os.getpid()
        self._running = threading.local()
        self._steps: dict[torch.device, Steps] = {}
        self._fitting: weakref.WeakKeyDictionary[nn.Module, list[tuple[bool, Shapes]]] = weakref.WeakKeyDictionary()
        self._calls: dict[tuple[weakref.ref[nn.Module], bool, Shapes], None] = {}  # of this step
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._passes = self._searches = 0
        self._has_helped = self._has_told_peak = self._has_told_mode = False
        self._told: Choice | None = None
        self._eager = ExitStack()
        self._start = next(_starts)
        self._followers: Followers | None = None
        self._leading = ExitStack()
        self.is_told_of_backward = False  # on a follower

    @property
    def is_expandable(self) -> bool:
        return any(each.room.is_expandable for each in self._steps.values())

    def start_over(self, fit: Fit) -> None:
        """With another budget, or another model."""
        self.fit, self.choice, self._told, self._has_helped, self._passes = fit, None, None, False, 0
        for each in (self._fitting, self._optimizers, self._calls):
            each.clear()
        self._steps, self._start = {}, next(_starts)

    def lead(self, session: Session | None) -> None:
        """Have its followers fit their parts too. In a notebook they may start later, or be replaced."""
        with ORDER:
            if session is not None and session.devices.followers not in (None, self._followers):
                self._leading.close()
                self._followers = session.devices.followers
                self._leading.enter_context(patched(self._followers, manner=self._manner))

    def steps_on(self, device: torch.device) -> Steps:
        if device not in self._steps:
            self._steps[device] = Steps(MemoryAccount(device, self.fit.memory, self._ranks), self)
        return self._steps[device]

    def all_steps(self) -> list[Steps]:
        return list(self._steps.values())

    def is_in_backward(self) -> bool:
        return self.is_told_of_backward or _torch.backward_id() >= 0

    @contextmanager
    def recording_parts(self, device_type: str | None) -> Iterator[None]:
        """Around an operator that runs split, on the lead as on a follower."""
        with (
            patched(self._running, records_on=device_type),
            modes.operator_mode(_Entry(self, device_type, is_in_split=True)),
        ):
            yield

    def _manner(self) -> Manner:
        return self._start, self.fit.memory, getattr(self._running, "records_on", None), self.is_in_backward()

    def backward_ends(self, keeps_graph: bool) -> None:
        if self._followers is not None:
            self._followers.run(end_backward, [keeps_graph])

    def _fitting_calls(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or hasattr(self._running, "model") or os.getpid() != self._process:
                return stock(module, *args, **kwargs)
            if not self.takes(module) or self._is_watched():
                return stock(module, *args, **kwargs)
            with patched(self._running, model=True):
                return self._call(functools.partial(stock, module, *args, **kwargs), module, (args, kwargs))

        return call

    def _left_alone(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with patched(self._running, model=True):
            return function(*args, **kwargs)

    def _is_watched(self) -> bool:
        """A tracer, a CUDA graph or someone else's dispatch mode, must meet each operator once and in its turn."""
        if torch.jit.is_tracing() or _torch.is_faking() or _is_capturing():
            return True
        if (mode := modes.foreign_mode()) is not None and not self._has_told_mode:
            self._has_told_mode = True
            self._tell(f"{user_line()}: calls under {type(mode).__name__} are not fitted, since it must see them.")
        return mode is not None

    @contextmanager
    def active(self, *, is_whole_script: bool = True) -> Iterator["Fitter"]:
        with (
            handlers_between_operators(),
            patched(Fitter, current=self),
            wrapped(nn.Module, __call__=self._fitting_calls),
            wrapped(Tensor, data=lambda stock: data_property),
            register_optimizer_step_post_hook(self._after_step),
            _torch.checking_one_hot(),
            whole_for_native_code(),
            keeping_copies(),  # a snapshot is a watched storage too
            asking_before_writing(),
            patching_imports([("torch._dynamo", _traced_as_plain)]),
            ExitStack() as tracers,
            self._eager,
            self._leading,
        ):
            self.lead(Session.current)
            for home, name in _torch.TRACERS:
                tracers.enter_context(wrapped(home, **{name: around(self._left_alone)}))
            if is_whole_script:  # a compiled function would hide the calls of the modules in it
                self._eager.enter_context(eagerly())
            yield self

    def _call(self, forward: Callable[[], Any], module: nn.Module, arguments: Any) -> Any:
        trains, shapes = torch.is_grad_enabled(), tuple(_shapes_in(arguments))
        if shapes and trains:  # a layer that is unfrozen holds more
            shapes += ((sum(each.requires_grad for each in module.parameters()),),)
        weight, is_outside_backward = next(module.parameters(), None), _torch.backward_id() < 0
        with ORDER:
            is_fitted = weight is not None and not self._is_left_alone(module, trains, shapes)
            if is_fitted and is_outside_backward:
                self._calls[weakref.ref(module), trains, shapes] = None
        if weight is None or not is_fitted:
            return forward()
        uncompiled = eagerly() if "torch._dynamo" in sys.modules else nullcontext()
        has_cards = torch.cuda.is_available() and any(each.is_cuda for each in module.parameters())
        with uncompiled, modes.operator_mode(_Entry(self, "cuda" if has_cards else weight.device.type)):
            output = forward()
        outputs = [each for each in _torch.tree_leaves(output) if isinstance(each, Tensor)]
        if not is_outside_backward or (trains and (not outputs or any(each.requires_grad for each in outputs))):
            return output
        storages = [each.split_storage for each in outputs if isinstance(each, SplitTensor)]
        parts = [part for storage in storages for part in storage.parts]
        with ORDER:
            if self._followers is not None:
                self._followers.run(end_inference, [[storage.remote for storage in storages if storage.remote]])
            for steps in self.all_steps():
                steps.end_inference([*outputs, *parts])
        is_ready = type(output) is DeferredTensor and output.deferred_cell.is_settled and not output.requires_grad
        return settled(output).detach() if is_ready else output

    def _is_left_alone(self, module: nn.Module, trains: bool, shapes: Shapes) -> bool:
        stepped = self._optimizers.values()
        is_steady = self._passes >= _MOST_PASSES or (
            self._passes >= _STEPS
            and min(stepped, default=0) >= _STEPS
            and not any(each.room.future_state for each in self._steps.values())
        )
        if self._has_helped or self._calls or not shapes or (trains and not is_steady):
            return False
        if not any(
            known_trains >= trains and _is_within(shapes, known[: len(known) - (known_trains > trains)])
            for known_trains, known in self._fitting.get(module, ())
        ):
            return False
        if (grown := self._has_outgrown()) is not None:
            self._has_helped = True
            self._tell(outcome.outgrown(grown, user_line()))
            return False
        if trains:
            self._eager.close()
        return True

    def _has_outgrown(self) -> int | None:
        """By how much what the script holds between calls has grown, once that is half the room that a step left."""
        room = 0 if self.choice is None else self.choice.budget_bytes - self.choice.peak_bytes
        for steps in self._steps.values():
            if (grown := steps.room.growth()) > max(room - steps.room.process_bytes, 0) / 2:
                return grown
        return None

    def searching(self) -> None:
        self._searches += 1
        if self._searches <= _SEARCHES_TOLD:
            self._tell("searching for an order in which this step fits. Later steps like it will reuse that.")

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        with ORDER:
            self._optimizers[optimizer] = count = self._optimizers.get(optimizer, 0) + 1
            for steps in self._steps.values():
                steps.room.look_again(surely=count <= _STEPS)
                if not self._has_told_peak and (peak := steps.room.peak_over_budget()) is not None:
                    self._has_told_peak = True
                    self._tell(outcome.exceeded(peak, steps.room.budget))

    def step_ended(self, steps: Steps, choice: Choice, has_backward: bool) -> None:
        self._passes += has_backward
        steps.room.look_again(surely=has_backward and self._passes <= _STEPS)
        calls, self._calls = self._calls, {}
        self._has_helped |= choice.has_remedies and has_backward
        for reference, trains, shapes in () if choice.has_remedies else calls:
            if (module := reference()) is not None and (trains, shapes) not in (
                known := self._fitting.setdefault(module, [])
            ):
                known[:] = [*known[-_MOST_SHAPES:], (trains, shapes)]
        if self.choice is None or choice.plain_peak_bytes >= self.choice.plain_peak_bytes:
            self.choice = choice
        told = self._told
        if told is None:
            is_news = has_backward or choice.has_remedies
        else:
            has_grown = choice.plain_peak_bytes > _GROWTH_TOLD * told.plain_peak_bytes
            is_news = choice.has_remedies and (has_grown or not told.has_remedies)
        if is_news:
            self._told = choice
            self._tell(outcome.chosen(choice, has_grown=told is not None, process_bytes=steps.room.process_bytes))

    def refuse(self, steps: Steps, choice: Choice) -> NoReturn:
        self.choice, room = choice, steps.room
        self._calls = {}
        raise DoesNotFit(outcome.refusal(choice, room.lasting_bytes, is_cpu=room.card.is_cpu, asked=self.fit.memory))


def fitting(fit: Fit | None, ranks: int = 1) -> AbstractContextManager[object]:
    """For a whole script. `ranks` share this machine."""
    return nullcontext() if fit is None else Fitter(fit, ranks=ranks).active()


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _traced_as_plain(dynamo: object) -> Iterator[AbstractContextManager[None]]:
    """`torch.cond` and its kin trace their arguments, even where nothing is compiled."""
    from abreast._torch import compiling

    compiling.trace_through(__file__)
    compiling.never_trace_within([_Entry.__torch_dispatch__.__code__])
    yield compiling.traced_as_plain([DeferredTensor], lambda tensor: tensor.deferred_cell)


def _shapes_in(value: Any, depth: int = 4) -> Iterator[tuple[int, ...]]:
    if isinstance(value, Tensor):
        yield (value.numel(),) if value.is_nested else tuple(value.shape)
    elif type(value) is int:  # it may be a length
        yield (value,)
    elif depth and not isinstance(value, nn.Module | str | bytes | type):
        items = value.values() if isinstance(value, Mapping) else value if isinstance(value, Sequence) else None
        for each in getattr(value, "__dict__", {}).values() if items is None else items:
            yield from _shapes_in(each, depth - 1)


def _is_within(shapes: Shapes, known: Shapes) -> bool:
    if list(map(len, shapes)) != list(map(len, known)):
        return False
    return all(a <= b for shape, most in zip(shapes, known, strict=True) for a, b in zip(shape, most, strict=True))
