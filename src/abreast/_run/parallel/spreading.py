"""Splitting the work of chosen models, in a process that `abreast run` did not start.

A model's outputs stay split, and outlive its calls. So the patches that split tensors need go in with the first model,
and stay for as long as its cards do: until the process ends, or the simulation.
"""

import atexit
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._base.import_hooks import patching_imports
from abreast._base.patching import around, patched, wrapped
from abreast._base.replay_choice import When
from abreast._base.simulated import Simulated
from abreast._comm.cards import Cards
from abreast._ops.rules.entries import ENTRIES
from abreast._replay.replay import Replay, can_replay, routing_calls
from abreast._run.parallel import owners
from abreast._run.parallel.own_followers import can_have_followers, own_followers
from abreast._run.parallel.owners import Owners
from abreast._split.dispatch import forget_plans
from abreast._split.entry import handlers
from abreast._split.session import Session, cutting
from abreast._split.tally import Tally
from abreast._split.tensor import SplitTensor
from abreast._torch.calling import call_as_written


class _ModelSession(Session):
    """Unlike that of `abreast run`, it splits only the models that it was given."""


def splits_everything() -> bool:
    return Session.current is not None and not isinstance(Session.current, _ModelSession)


def _has_lost_followers(session: Session) -> bool:
    return session.devices.followers is not None and not session.devices.followers.stream.is_sound


class Spreading:
    current: ClassVar["Spreading | None"] = None
    is_paused: ClassVar[bool] = False

    def __init__(self) -> None:
        self.patches = ExitStack()
        self._owners = Owners()
        self._simulated = Simulated.current
        self._sessions: dict[tuple[int, ...], Session] = {}
        self._followers = ExitStack()
        self._tally = Tally()
        self._replay: Replay | None = None  # of the session that has followers
        self._whens = WeakIdKeyDictionary()  # for the modules whose `replay=` is not the default
        self._hook: RemovableHandle | None = None

    @classmethod
    def of_these_cards(cls) -> "Spreading | None":
        """A simulation that starts later hides the cards that earlier models were spread over."""
        return cls.current if cls.current is not None and cls.current._simulated is Simulated.current else None

    @classmethod
    def start(cls) -> "Spreading":
        spreading = cls()
        spreading.patches.enter_context(spreading._installed())
        if Simulated.current is None:
            atexit.register(spreading.patches.close)
        else:
            Simulated.current.until_the_end.enter_context(spreading.patches)
        return spreading

    def add(self, model: nn.Module, cards: Sequence[int], replay: When = "auto") -> Session:
        """Also readies this thread, and makes these the cards that `explain` speaks of."""
        session = self._sessions.get(tuple(cards))
        if session is None or _has_lost_followers(session):
            session = self._sessions[tuple(cards)] = self._new_session(cards)
            session.tally = self._tally
        self._owners.add(model, session)
        if self._whens.get(model, "auto") != replay:
            self._whens.update(dict.fromkeys(model.modules(), replay))
        Session.current = session
        _torch.intercept_on_this_thread()
        return session

    def _new_session(self, cards: Sequence[int]) -> Session:
        """One set of cards has followers. Any other is driven from this process."""
        is_taken = any(each.devices.followers and not _has_lost_followers(each) for each in self._sessions.values())
        if is_taken or not can_have_followers():
            return _ModelSession(Cards(cards))
        self._followers.close()
        forget_plans()
        with ExitStack() as stack:
            session = _ModelSession(stack.enter_context(own_followers(cards)))
            stack.enter_context(session.at_full_speed(ENTRIES))
            self._replay = stack.enter_context(Replay.of(session).in_use())
            stack.enter_context(routing_calls(self._call))
            self._followers.enter_context(stack.pop_all())
        return session

    def _call(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        replay, when = self._replay, self._whens.get(module, "auto")
        is_ours = replay is not None and self._is_on() and self._owners.of_module(module) is replay.session
        if replay is not None and is_ours and can_replay(replay.session, when):
            return replay.call(when, module, args, kwargs)
        return call_as_written(module)(*args, **kwargs)

    def has(self, module: nn.Module) -> bool:
        return self._is_on() and self._owners.of_module(module) is not None

    def outlast_inference_mode(self) -> None:
        """When it ends, it puts back the dispatch keys that it found, and ours was not among them."""
        if torch.is_inference_mode_enabled() and self._hook is None:
            self._hook = modules.register_module_forward_pre_hook(lambda *_: _torch.intercept_on_this_thread())
            self.patches.enter_context(self._hook)

    def _is_on(self) -> bool:
        return Spreading.of_these_cards() is self and not self.is_paused

    @contextmanager
    def _installed(self) -> Iterator[None]:
        stock_copy = nn.Parameter.__deepcopy__

        def deepcopy(weight: nn.Parameter, memo: dict[int, Any]) -> Any:
            copy = stock_copy(weight, memo)
            self._owners.add_copy(weight, copy)  # so that a model's moving average is spread as the model is
            return copy

        with (
            patched(Spreading, current=self),
            patched(Session, current=Session.current),
            patched(nn.Parameter, __deepcopy__=deepcopy),
            wrapped(torch.utils, swap_tensors=around(self._owners.swap_tensors)),
            register_optimizer_step_post_hook(self._after_step),
            modules.register_module_module_registration_hook(self._owners.expire),
            modules.register_module_parameter_registration_hook(self._owners.expire),
            patching_imports([("torch._dynamo", self._compiling)]),
            cutting(handlers(self._session_for), copies_wholes=True),
            self._followers,
        ):
            try:
                yield
            finally:
                forget_plans()  # they name cards that may be gone

    def _session_for(self, weight: Tensor | None, args: Sequence[Any]) -> Session | None:
        if not self._is_on():
            return None
        base = None if weight is None else _torch.view_base(weight)
        under_way = next((each.split_layout.session for each in args if isinstance(each, SplitTensor)), None)
        if isinstance(base, nn.Parameter):
            return self._owners.of(base, looks_again=under_way is None) or under_way
        return under_way or self._owners.of_running_module()

    def _compiling(self, dynamo: object) -> Iterator[AbstractContextManager[None]]:
        from abreast._replay.compiled.backend import patches_for_some
        from abreast._torch.compiling import trace_through

        trace_through(owners.__file__)  # a forward that slices a list of layers sets off its hook
        return patches_for_some(self._session_of_graph)

    def _session_of_graph(self, inputs: Sequence[Any]) -> Session | None:
        for each in inputs:
            if isinstance(each, SplitTensor):
                return each.split_layout.session
            if isinstance(each, nn.Parameter) and self._is_on() and (session := self._owners.of(each)) is not None:
                return session
        return None

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._owners.expire()
        for session in self._sessions.values():
            session.after_step(optimizer)
