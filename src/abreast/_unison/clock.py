"""Every rank reads the lead's clock, so that names and decisions taken from it are the same on all."""

import ctypes
import datetime
import functools
import gc
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from abreast._patching import patched
from abreast._unison.calls import Calls, Role, is_within, standing_for

_COUNTERS = ("time", "monotonic", "perf_counter", "process_time")
# These time their own waits, or stamp what only the lead writes. How often they ask differs from rank to rank.
_OWN_TIME = ("asyncio", "concurrent", "filelock", "queue", "selectors", "socket", "subprocess", "threading", "tqdm")
_CALENDAR = {"localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0, "strftime": 1}  # where each takes the moment


@functools.cache
def _keeps_own_time(module: str) -> bool:
    return module == "logging" or is_within(module, _OWN_TIME)


def _counter(calls: Calls, stock: Callable[[], Any]) -> Any:
    # Other machines count from other moments, and a deadline may be set in one thread and checked in another.
    offset = calls.decide(stock.__name__, stock) - stock() if calls.ranks.network.has_nodes else 0
    offset *= not calls.is_lead

    def own() -> Any:
        return stock() + offset

    def read() -> Any:
        caller = sys._getframe().f_back
        if caller is None or _keeps_own_time(str(caller.f_globals.get("__name__"))):
            return own()
        role, key = calls.here()
        return calls.decide((key, stock.__name__), own) if role is Role.TOGETHER else own()

    return standing_for(stock, read)


def _calendar(calls: Calls, stock: Callable[..., Any], position: int) -> Any:
    agreed = calls.agreed(stock)

    def read(*args: Any) -> Any:
        return (stock if len(args) > position and args[position] is not None else agreed)(*args)

    return standing_for(stock, read)


@contextmanager
def _replaced_on_compiled(kind: type, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """A subclass in place of `datetime` would break `type(x) is datetime`, and put our name into pickles."""
    attributes = gc.get_referents(vars(kind))[0]
    stock, attributes[name] = attributes[name], classmethod(method)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))
    try:
        yield
    finally:
        attributes[name] = stock
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def _now(cls: Any, tz: datetime.tzinfo | None = None) -> Any:
    return cls.fromtimestamp(time.time(), tz)


@contextmanager
def leads_clock(calls: Calls) -> Iterator[None]:
    names = [*_COUNTERS, *(f"{name}_ns" for name in _COUNTERS)]
    functions = {name: _counter(calls, getattr(time, name)) for name in names}
    functions |= {name: _calendar(calls, getattr(time, name), position) for name, position in _CALENDAR.items()}
    with ExitStack() as stack:
        stack.enter_context(patched(time, **functions))
        if "timeit" in sys.modules:
            stack.enter_context(patched(sys.modules["timeit"], default_timer=functions["perf_counter"]))
        for kind, name, method in (
            (datetime.datetime, "now", _now),
            (datetime.datetime, "utcnow", lambda cls: _now(cls, datetime.UTC).replace(tzinfo=None)),
            (datetime.date, "today", lambda cls: cls.fromtimestamp(time.time())),
        ):
            stack.enter_context(_replaced_on_compiled(kind, name, method))
        yield
