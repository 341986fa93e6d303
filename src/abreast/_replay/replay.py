"""Which calls are candidates for replay: those of the outermost modules that have weights.

Where such a call is not one pure graph, its Python runs as it is written, and its children are the candidates.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from abreast import _torch
from abreast._base.import_hooks import patching_imports
from abreast._base.order import ORDER
from abreast._base.patching import patched
from abreast._base.replay_choice import CHOICES, When
from abreast._base.simulated import Simulated
from abreast._comm.capture import Capture
from abreast._replay import entry
from abreast._replay.budget import Budget
from abreast._replay.lanes import Lanes
from abreast._replay.modules import Family, ModuleCalls
from abreast._replay.replayed_call import Pass
from abreast._replay.surroundings import autocast_now
from abreast._split.session import Session
from abreast._torch import calling, functions
from abreast._torch.backward_calls import around_backward
from abreast._torch.cuda_runtime import current_raw_stream

_WRAPPERS = nn.DataParallel, nn.parallel.DistributedDataParallel


class Replay:
    """For one session, and the thread that has started it."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.budgets = {when: Budget(is_unlimited=when == "always") for when in CHOICES}
        self.lanes = Lanes(session.devices.followers)
        self._thread = threading.get_ident()
        # By their holder's id, since a module need not hash, and each with a weak reference to that holder.
        self._calls: dict[int, tuple[weakref.ref[object], dict[Hashable, Any]]] = {}
        self._families: dict[Hashable, Family] = {}
        self._depth = 0  # of the candidates that are running as they are written
        self._has_stepped_in_autocast = False

    @classmethod
    def of(cls, session: Session) -> "Replay":
        if not isinstance(session.replay, cls):
            session.replay = cls(session)
        return session.replay

    @contextmanager
    def in_use(self) -> Iterator["Replay"]:
        """At its end it lets go of the script's classes, or their module's open files would never be flushed."""
        try:
            with register_optimizer_step_post_hook(self.after_step):
                yield self
        finally:
            self._families.clear()
            self._calls.clear()

    def call(self, when: When, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not self.is_usual() or (calls := self._calls_of(module, when)) is None:
            return calling.call_as_written(module)(*args, **kwargs)
        self.make_way_if_run_out()
        if not self._depth:
            self.session.tally.called_work += calls.work_if_uncounted
        try:
            self._depth += 1
            entry.State.thread = None  # its children are no candidates, unless it is refused
            return calls.call(module, args, kwargs)
        finally:
            entry.State.thread = threading.get_ident()
            self._depth -= 1

    def by_children(self, call: Callable[[], Any]) -> Any:
        """Make a refused module's call as it is written."""
        entry.State.thread = threading.get_ident()
        return call()

    def is_usual(self) -> bool:
        """Whether nothing is at work that a replay would pass by."""
        if threading.get_ident() != self._thread or (not _torch.is_intercepting() and self.session.devices.count > 1):
            return False
        if Capture.is_under_way or _torch.backward_id() >= 0 or os.getpid() != self.session.process:
            return False
        if not calling.is_unobserved(own_modes=Simulated.current is not None) or functions.is_in_forward_mode():
            return False
        if self._has_stepped_in_autocast and any(autocast_now()):
            return False
        if torch.cuda.is_initialized() and current_raw_stream(torch.cuda.current_device()):
            return False
        followers = self.session.devices.followers
        return followers is None or (followers.stream.is_sound and followers.manner is tuple)

    def calls_kept_with(self, holder: object) -> dict[Hashable, Any]:
        """A place for `Calls`, which lasts as long as the holder does."""
        if (key := id(holder)) not in self._calls:
            # The callback is not written in Python, where it could swallow a Ctrl-C.
            self._calls[key] = weakref.ref(holder, functools.partial(self._calls.pop, key)), {}
        return self._calls[key][1]

    def _calls_of(self, module: nn.Module, when: When) -> ModuleCalls | None:
        modes: dict[Hashable, ModuleCalls | None] = self.calls_kept_with(module)
        mode = getattr(module, "training", False), torch.is_grad_enabled(), when  # a frozen script has no such flag
        if mode not in modes:
            modes[mode] = None
            is_wrapper = isinstance(module, _WRAPPERS) or any(map(calling.is_compiled, module.modules()))
            if next(module.parameters(), None) is not None and not is_wrapper:
                family = self._families.setdefault((mode, *map(type, module.modules())), Family())
                modes[mode] = ModuleCalls(self, module, family, when)
        return modes[mode]

    def before_slow_call(self) -> None:
        """A call that runs operator by operator cannot use the graphs' memory, and may be larger than any so far."""
        if self.lanes.nbytes:
            unused = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            if unused < 3 * self.lanes.nbytes:
                self.give_back_memory()

    def make_way_if_run_out(self) -> None:
        if Lanes.has_run_out:
            self.give_back_memory()

    def give_back_memory(self) -> None:
        with ORDER:
            self.lanes.clear()
            for _, modes in list(self._calls.values()):
                for calls in filter(None, modes.values()):
                    calls.forget()
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()

    def after_step(self, *_: object) -> None:
        """Within one autocast region, plain PyTorch goes on with its casts of the weights as they were."""
        self._has_stepped_in_autocast |= any(autocast_now()) and torch.is_autocast_cache_enabled()


@contextmanager
def routing_calls(route: Callable[[nn.Module, Sequence[Any], dict[str, Any]], Any]) -> Iterator[None]:
    """Send the calls of the outermost modules on this thread to `route`, which passes them on to a `Replay`."""
    with (
        patched(entry.State, thread=threading.get_ident(), route=staticmethod(route)),
        calling.in_place_of_calls(entry.call),
        around_backward(Pass.noting),
        patching_imports([("torch._dynamo", _traced_through)]),
    ):
        yield


def can_replay(session: Session, when: When) -> bool:
    """One process that drives several cards cannot, and the time of virtual cards says nothing."""
    is_timed = Simulated.current is None
    return session.devices.reads_wholes_in_place and (when == "always" or (when == "auto" and is_timed))


@contextmanager
def replaying_all(session: Session, when: When) -> Iterator[None]:
    """For a whole script."""
    if not can_replay(session, when):
        yield
        return
    with Replay.of(session).in_use() as replay, routing_calls(functools.partial(replay.call, when)):
        yield


def _traced_through(dynamo: object) -> Iterator[AbstractContextManager[None]]:
    from abreast._torch import compiling

    compiling.trace_through(entry.__file__)
    return iter(())
