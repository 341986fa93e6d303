"""Who has called backward. On a card its nodes run in a thread of torch's, which serves every caller."""

import ctypes
import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from abreast._base.patching import around, wrapped

_C: Any = torch._C
_CALLER = "abreast.caller"  # a key of the state that autograd hands to its threads
_forget = getattr(_C, "_remove_obj_from_tls", None) or (lambda _: _name_caller(None))  # torch 2.11
_threads: dict[int | None, int | None] = {}


def around_backward(run: Callable[[Callable[[], Any]], Any]) -> AbstractContextManager[None]:
    """Run the autograd engine, and so hooks and recomputation, by `run(call)`."""
    wrapper = around(lambda stock, *args, **kwargs: run(functools.partial(stock, *args, **kwargs)))
    return wrapped(torch.autograd, _engine_run_backward=wrapper)


def calling_thread() -> int:
    """The thread for which this one runs a backward, or else this one."""
    return _caller() or threading.get_ident()


def _caller() -> int | None:
    return _C._get_obj_in_tls(_CALLER) if _C._is_key_in_tls(_CALLER) else None


def _name_caller(thread: int | None) -> None:
    # torch 2.11 gives up a reference that it never took. With one object for each thread, a spare one costs no memory.
    thread = _threads.setdefault(thread, thread)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thread))
    _C._stash_obj_in_tls(_CALLER, thread)


def on_behalf_of(thread: int, call: Callable[[], Any]) -> Any:
    """Make `calling_thread` give this thread during a call, unless the call is made within such another."""
    if _caller():
        return call()
    try:
        _name_caller(thread)
        return call()
    finally:
        _forget(_CALLER)
