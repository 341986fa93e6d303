"""What `--fit` patches, and which of a model's calls it looks after. Once a run is known to fit, it is left alone."""

import functools
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from abreast import _torch
from abreast._base.frames import user_line
from abreast._base.import_hooks import patching_imports
from abreast._base.order import ORDER
from abreast._base.patching import around, patched, wrapped
from abreast._base.signals import handlers_between_operators
from abreast._base.words import tell
from abreast._comm.copies import keeping_copies
from abreast._comm.followers import Followers
from abreast._fit import outcome
from abreast._fit.budget import Fit
from abreast._fit.budget_watch import BudgetWatch
from abreast._fit.deferred_tensor import DeferredTensor, settled
from abreast._fit.entries import CallEntry, Entry, ScriptEntry, is_watched
from abreast._fit.following import Manner, end_backward, end_inference
from abreast._fit.known_calls import KnownCalls, ModelCall
from abreast._fit.memory_accounting import MemoryAccount
from abreast._fit.offloading import Offloading
from abreast._fit.outcome import Choice, DoesNotFit
from abreast._fit.steps import Steps
from abreast._split.native import whole_for_native_code
from abreast._split.session import Session
from abreast._split.shortcuts import asking_before_writing
from abreast._split.tensor import SplitTensor
from abreast._split.wrapper import data_property
from abreast._torch import modes
from abreast._torch.capturing import eagerly

_STEPS = 2  # of each optimizer, after which the next are like them
_MOST_PASSES = 32  # after which the same is assumed
_GROWTH_TOLD = 1.25
_SEARCHES_TOLD = 3
# Times a known call's size, up to which one with no gradients is judged by that. Pages give way to what it may take.
_MOST_GROWTH, _MOST_GROWTH_BESIDE_PAGES = 4, 1.25
_LEAST_SHARE_OUTSIDE_CALLS, _LEAST_BYTES_OUTSIDE_CALLS = 1 / 256, 16 << 20  # of the budget, and where that is unknown
_starts = itertools.count()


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
        self._known = KnownCalls()
        self._calls: dict[tuple[weakref.ref[nn.Module], ModelCall], int] = {}  # of this step, with what was held before
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._passes = self._searches = 0
        self._has_helped = self._has_been_called = self._has_told_mode = False
        self._told: Choice | None = None
        self._eager = ExitStack()
        self._start = next(_starts)
        self._followers: Followers | None = None
        self._leading = ExitStack()
        self.is_told_of_backward = False  # on a follower
        self.offloading = Offloading(self._room_on, lambda module: self.takes(module), tell)
        self.after_inference: Callable[[], None] = lambda: None
        least_bytes = _LEAST_BYTES_OUTSIDE_CALLS if fit.memory is None else fit.memory * _LEAST_SHARE_OUTSIDE_CALLS
        self._outside_calls = ScriptEntry(self, least_bytes)
        self.offloading.on_start = lambda card: setattr(self._outside_calls, "paged_on", self.steps_on(card))

    @property
    def is_expandable(self) -> bool:
        return any(each.room.is_expandable for each in self._steps.values())

    def start_over(self, fit: Fit) -> None:
        """With another budget, or another model."""
        self.fit, self.choice, self._told, self._has_helped, self._passes = fit, None, None, False, 0
        self._optimizers.clear()
        self._known, self._calls, self._steps, self._start = KnownCalls(), {}, {}, next(_starts)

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
            if (paged := self.offloading.paged) is not None and paged.pager.card == device:
                self._steps[device].room.paged = paged
        return self._steps[device]

    def _room_on(self, device: torch.device) -> MemoryAccount:
        with ORDER:
            if not (steps := self.steps_on(device)).room.budget:
                steps.held_bytes()  # which finds the budget
            return steps.room

    def all_steps(self) -> list[Steps]:
        return list(self._steps.values())

    def is_in_backward(self) -> bool:
        return self.is_told_of_backward or _torch.backward_id() >= 0

    @contextmanager
    def recording_parts(self, device_type: str | None) -> Iterator[None]:
        """Around an operator that runs split, on the lead as on a follower."""
        with (
            patched(self._running, records_on=device_type),
            modes.operator_mode(Entry(self, device_type)),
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
            forward = functools.partial(stock, module, *args, **kwargs)
            return self._left_alone(self._call, forward, module, (args, kwargs))

        return call

    def _left_alone(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with patched(self._running, model=True):
            return self._outside_calls.unwatched(function, *args, **kwargs)

    def _is_watched(self) -> bool:
        if (mode := modes.foreign_mode()) is not None and not (self._has_told_mode or _torch.is_faking()):
            self._has_told_mode = True
            self._tell(f"{user_line()}: calls under {type(mode).__name__} are not fitted, since it must see them.")
        return is_watched()

    @contextmanager
    def active(self, *, is_whole_script: bool = True) -> Iterator["Fitter"]:
        with (
            handlers_between_operators(),
            patched(Fitter, current=self),
            wrapped(nn.Module, __call__=self._fitting_calls),
            wrapped(Tensor, data=lambda stock: data_property),
            self.offloading.active(is_whole_script=is_whole_script),
            register_optimizer_step_post_hook(self._after_step),
            _torch.checking_one_hot(),
            whole_for_native_code(),
            keeping_copies(),  # a snapshot is a watched storage too
            asking_before_writing(),
            patching_imports([("torch._dynamo", _traced_as_plain)]),
            ExitStack() as stack,
            self._eager,
            self._leading,
        ):
            self.lead(Session.current)
            for home, name in _torch.TRACERS:
                stack.enter_context(wrapped(home, **{name: around(self._left_alone)}))
            if is_whole_script:
                self._eager.enter_context(eagerly())  # a compiled function would hide the calls of the modules in it
                stack.enter_context(self._outside_calls.active())
            yield self

    def _call(self, forward: Callable[[], Any], module: nn.Module, arguments: Any) -> Any:
        trains, is_outside_backward = torch.is_grad_enabled(), _torch.backward_id() < 0
        if (device := _device_of(module, arguments)) is None:
            return forward()
        call, steps = ModelCall.of(module, arguments, trains=trains), self.steps_on(device)
        with ORDER:
            if device.type == "cuda" and is_outside_backward:
                self.offloading.before_call(module, device, call.trainable or 0)
            is_left_alone = self._is_left_alone(module, call, steps)
        if is_left_alone:
            output = forward()
        elif self._is_measuring:
            output = self._measured(forward, module, call, steps)
        else:
            output = self._recorded(forward, module, call, steps)
        if not trains and is_outside_backward:
            if (paged := self.offloading.paged) is not None:
                paged.end_inference()
            self.after_inference()
        return output

    def _recorded(self, forward: Callable[[], Any], module: nn.Module, call: ModelCall, steps: Steps) -> Any:
        is_outside_backward = _torch.backward_id() < 0
        with ORDER:
            steps.room.look_again(surely=not self._has_been_called)
            self._has_been_called = True
            entry = CallEntry(self, steps)
            steps.room.make_room(held := entry.peak_bytes)
            if is_outside_backward:
                self._calls[weakref.ref(module), call] = held
        with eagerly() if "torch._dynamo" in sys.modules else nullcontext(), modes.operator_mode(entry):
            output = forward()
        steps.tally.add_peak(entry.peak_bytes)
        outputs = [each for each in _torch.tree_leaves(output) if isinstance(each, Tensor)]
        awaits_backward = call.trainable is not None and (not outputs or any(each.requires_grad for each in outputs))
        if not is_outside_backward or awaits_backward:
            return output
        storages = [each.split_storage for each in outputs if isinstance(each, SplitTensor)]
        parts = [part for storage in storages for part in storage.parts]
        with ORDER:
            if self._followers is not None:
                self._followers.run(end_inference, [[storage.remote for storage in storages if storage.remote]])
            for each in self.all_steps():
                each.end_inference([*outputs, *parts])
            if self._calls:  # results that stay deferred have kept the step from ending
                self._report(steps, steps.tally.choice(steps.room.budget), has_backward=False)
        is_ready = type(output) is DeferredTensor and output.deferred_cell.is_settled and not output.requires_grad
        return settled(output).detach() if is_ready else output

    @property
    def _is_measuring(self) -> bool:
        """On several devices a gather cannot be put off, and a recorded step would hold all the weights."""
        return self.offloading.paged is not None and not self.offloading.paged.shards.can_be_read_later

    def _measured(self, forward: Callable[[], Any], module: nn.Module, call: ModelCall, steps: Steps) -> Any:
        """Run a step as it is, with no page on the card. Its peak then says how many there is room for."""
        with ORDER:
            if not self._calls:
                steps.room.start_measuring()
            self._calls[weakref.ref(module), call] = steps.held_now()
        output = forward()
        if all(each.trainable is None for _, each in self._calls):
            self._end_measuring(steps, has_backward=False)
        return output

    def _end_measuring(self, steps: Steps, *, has_backward: bool) -> None:
        with ORDER:
            peak = steps.room.end_measuring()
            self.step_ended(steps, Choice(steps.room.budget, peak, peak), has_backward)

    def _is_left_alone(self, module: nn.Module, call: ModelCall, steps: Steps) -> bool:
        if self._has_helped or self._calls:
            return False
        if call.trainable is None:
            growth = _MOST_GROWTH if self.offloading.paged is None else _MOST_GROWTH_BESIDE_PAGES
            if (bound := min(self._known.bounds(module, call, growth), default=None)) is None:
                return False
            if (needed := steps.held_now() + int(bound)) <= steps.room.aim:
                steps.room.make_room(needed)
            return needed <= steps.room.aim
        is_steady = self._passes >= _MOST_PASSES or (
            self._passes >= _STEPS
            and min(self._optimizers.values(), default=0) >= _STEPS
            and not any(each.room.needs.future_state_bytes for each in self._steps.values())
        )
        if not is_steady or next(self._known.bounds(module, call, 1), None) is None:
            return False
        if self.offloading.paged is not None:  # pages give way to whatever the script holds
            return True
        if (grown := self._has_outgrown()) is not None:
            self._has_helped = True
            self._tell(outcome.outgrown(grown, user_line()))
            return False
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
                if self._is_measuring and self._calls and steps.room.paged is not None:
                    self._end_measuring(steps, has_backward=True)

    def step_ended(self, steps: Steps, choice: Choice, has_backward: bool) -> None:
        self._passes += has_backward
        steps.room.look_again(surely=has_backward and self._passes <= _STEPS)
        calls, self._calls = self._calls, {}
        self._has_helped |= choice.has_remedies and has_backward
        fits_as_it_is = not choice.has_remedies and choice.plain_peak_bytes <= max(choice.peak_bytes, steps.room.limit)
        for (reference, call), held in calls.items() if fits_as_it_is else ():
            if (module := reference()) is not None:
                self._known.add(module, call, max(choice.plain_peak_bytes - held, 0))
        self._report(steps, choice, has_backward=has_backward)

    def _report(self, steps: Steps, choice: Choice, *, has_backward: bool) -> None:
        if self.choice is None or choice.plain_peak_bytes >= self.choice.plain_peak_bytes:
            self.choice = choice
        told = self._told
        if told is None:
            is_news = (has_backward and self.offloading.paged is None) or choice.has_remedies
        else:
            has_grown = choice.plain_peak_bytes > _GROWTH_TOLD * told.plain_peak_bytes
            is_news = choice.has_remedies and (has_grown or not told.has_remedies)
        if is_news:
            self._told = choice
            self._tell(outcome.chosen(choice, has_grown=told is not None, process_bytes=steps.room.process_bytes))

    def refuse(self, steps: Steps, choice: Choice) -> NoReturn:
        self.choice, room = choice, steps.room
        self._calls = {}
        raise DoesNotFit(
            outcome.refusal(choice, room.needs.lasting_bytes, is_cpu=room.card.is_cpu, asked=self.fit.memory)
        )


@contextmanager
def fitting(fit: Fit | None, ranks: int = 1, *, budget: int | None = None) -> Iterator[None]:
    """For a whole script. `ranks` share this machine. With no `fit`, it only says if the script passes a `budget`."""
    with ExitStack() as stack:
        fitter = None if fit is None else Fitter(fit, ranks=ranks)
        if (budget := budget if fit is None else fit.memory) is not None:
            stack.enter_context((watch := BudgetWatch(budget, tell, is_whole_script=True)).active())
            if fitter is not None:
                fitter.after_inference = watch.check
        if fitter is not None:
            stack.enter_context(fitter.active())
        yield


def _device_of(module: nn.Module, arguments: Any) -> torch.device | None:
    """Where a call's work is. A module with no weights, such as a loss, works where its arguments are."""
    first = next(module.parameters(), None)
    tensors: Iterable[Any] = module.parameters() if first is not None else _torch.tree_leaves(arguments)
    devices = (each.device for each in tensors if isinstance(each, Tensor))
    if (device := next(devices, None)) is not None and device.type == "cpu" and torch.cuda.is_available():
        # What has no weights and stays on the CPU, such as an image's transform, is no part of the card's budget.
        device = next((each for each in devices if each.type == "cuda"), None if first is None else device)
    return device if device is not None and device.type in ("cpu", "cuda") else None


def _traced_as_plain(dynamo: object) -> Iterator[AbstractContextManager[None]]:
    """`torch.cond` and its kin trace their arguments, even where nothing is compiled."""
    from abreast._torch import compiling

    compiling.trace_through(__file__)
    compiling.never_trace_within([Entry.__torch_dispatch__.__code__])
    yield compiling.traced_as_plain([DeferredTensor], lambda tensor: tensor.deferred_cell)
