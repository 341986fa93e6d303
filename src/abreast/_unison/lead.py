"""For the side effects that abreast cannot see."""

import functools
import pickle
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn, ParamSpec, TypeVar

import numpy as np
import torch

from abreast import _torch
from abreast._errors import UsageError
from abreast._frames import user_line
from abreast._split.session import Session
from abreast._split.tally import Reason, Why
from abreast._split.tensor import SplitTensor, values
from abreast._unison.calls import Calls

P = ParamSpec("P")
T = TypeVar("T")

_WHY = Why("abreast.lead_only", Reason.LEAVES_TORCH)


def is_lead() -> bool:
    """True on the first rank of `abreast run`, and in any program that it did not start.

    What only the lead does must not run the model, read a split tensor or draw a random number. `lead_only` may.
    """
    if Calls.current is None:
        return True
    Calls.current.ranks.decisions.lead_has_own_work = True
    if Session.current is not None and Calls.current.ranks.can_meet:  # the lead may be about to log gradients
        Session.current.gradients.settle(for_good=True)
    return Calls.current.is_lead


def lead_only(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function so that only the lead runs it, on its one device, while the other ranks wait.

    Its tensors arrive whole. Every rank gets its result or its exception, and the generators as it left them.
    """
    if not callable(function):
        raise TypeError("lead_only decorates a function: write `@abreast.lead_only` above its `def`.")

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        calls = Calls.current
        if calls is None or calls.is_own or calls.ranks.count == 1:
            return function(*args, **kwargs)
        if not calls.is_in_step:  # another thread, which cannot be told the result
            return calls.act(function, *args, **kwargs) if calls.is_lead else _Absent(function)  # type: ignore[return-value]
        return _on_lead(calls, function, args, kwargs)  # type: ignore[no-any-return]

    return call


class _Absent:
    """The other ranks' share of a result that cannot be sent. It can be passed to other `lead_only` functions."""

    def __init__(self, function: object) -> None:
        self._name = getattr(function, "__name__", "a function")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UsageError(
            f"{user_line()} uses what {self._name} returned, which only the lead has: use it in a lead_only function."
        )

    def __bool__(self) -> NoReturn:
        self.__getattr__("truth")


def _on_lead(calls: Calls, function: Any, args: Any, kwargs: Any) -> Any:
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    named = _named_by(function, names)
    if Session.current is not None:
        Session.current.gradients.settle()
        Session.current.before_lead_alone((args, kwargs), named, names)
    for leaf in _torch.tree_leaves(named):
        if isinstance(leaf, SplitTensor):
            values(leaf, _WHY)
    if any(isinstance(leaf, SplitTensor) for leaf in _torch.tree_leaves((args, kwargs))):
        args, kwargs = _torch.tree_map_only(SplitTensor, lambda tensor: values(tensor, _WHY).detach(), (args, kwargs))
    key, own = calls.stack()[1], []

    def run(_: object) -> bytes | None:
        digest = calls.ranks.digest
        try:
            with _torch.not_intercepting():
                own.append(function(*args, **kwargs))
        finally:
            calls.ranks.digest = digest
        with suppress(Exception):
            return pickle.dumps(own[0])
        return None

    def refuse() -> NoReturn:
        raise UsageError(f"{user_line()} calls a lead_only function, but the lead does not: call it on every rank.")

    try:
        with calls.at_length():
            pickled = calls.meet((key, "lead_only"), run, refuse)
    except Exception:
        _take_leads_generators(calls, key)
        raise
    _take_leads_generators(calls, key)
    if own:
        return own[0]
    with suppress(Exception):
        return pickle.loads(pickled or b"")
    return _Absent(function)


def _named_by(function: Any, names: Sequence[str]) -> list[Any]:
    """What a function names without being given it, such as the script's `loss`."""
    found = []
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # not assigned yet
            found.append(cell.cell_contents)
    return found + [function.__globals__[name] for name in names if name in function.__globals__]


def _take_leads_generators(calls: Calls, key: int) -> None:
    def states() -> tuple[Any, ...]:
        on_card = torch.cuda.get_rng_state().numpy() if torch.cuda.is_initialized() else None
        return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy(), on_card

    python, numpy, on_cpu, on_card = calls.decide((key, "generators"), states)
    if not calls.is_lead:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(torch.from_numpy(on_cpu))
        if on_card is not None:
            torch.cuda.set_rng_state(torch.from_numpy(on_card))
