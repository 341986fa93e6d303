"""Python runs no signal's handler inside one of torch's operators, which are compiled. Ours are partly Python.

A handler that ran there would meet half-finished work, with parts of the dispatcher switched off. So it waits until the
engine has returned. Ctrl-C's stock handler only raises, and does not wait.
"""

import _signal  # type: ignore[import-not-found]
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from types import FrameType
from typing import Any

from abreast._base.frames import in_users_code, module_name, stack
from abreast._base.order import holds_order
from abreast._base.patching import around, shared, wrapped

Handler = Callable[[int, FrameType | None], Any]

_ENGINE = (
    *(f"abreast.{package}" for package in ("_replay", "_fit", "_split", "_comm", "_simulator", "_ops", "_torch")),
    # What runs on the way to it, or with its modes off.
    *(f"torch.{module}" for module in ("_library", "_ops", "_tensor_str", "overrides", "utils._python_dispatch")),
)
# Takes any arguments and returns None. One written in Python could meet a Ctrl-C, which would end the tracing.
_TRACE_NO_NEW_FRAME: Any = ().__init__  # type: ignore[misc]
_waiting: dict[int, Handler] = {}
if hasattr(os, "fork"):
    os.register_at_fork(after_in_child=_waiting.clear)  # they are the parent's


class _Patient:
    """Stands in for a handler of the script's."""

    def __init__(self, handler: Handler) -> None:
        self.handler, self._process = handler, os.getpid()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a forked child never returns to the frames that it has inherited
            self.handler(number, frame)
            return
        _waiting[number] = self.handler
        if (later := _frame_to_wait_for(frame)) is None:
            sys.call_tracing(_run_waiting, (frame,))  # tracing is off if this has interrupted `resumed`
        elif (tracer := sys.gettrace()) is not _TRACE_NO_NEW_FRAME:
            _wait_for(later, tracer)


def _is_scripts(frame: FrameType) -> bool:
    module = module_name(frame)
    if module.partition(".")[0] == "torch":
        return module.startswith("torch.utils.data.")  # a loader is called through the engine, and may wait for ever
    is_generated = frame.f_code.co_filename.startswith("<") and module != "__main__"  # as a dataclass's methods are
    return in_users_code(frame) and not is_generated


def _frame_to_wait_for(frame: FrameType | None) -> FrameType | None:
    if frame is None:
        return None
    nearby = takewhile(lambda each: not _is_scripts(each), stack(frame))
    if in_engine := [each for each in nearby if module_name(each).startswith(_ENGINE)]:
        return in_engine[-1].f_back
    return frame if holds_order() else None  # as in a kernel of the script's own


def _wait_for(frame: FrameType, tracer: Any) -> None:
    """For its next instruction, as a debugger would. `tracer` is put back afterwards."""
    before = frame.f_trace, frame.f_trace_opcodes

    def resumed(frame: FrameType, event: str, _: object) -> None:
        frame.f_trace, frame.f_trace_opcodes = before
        if (later := _frame_to_wait_for(frame.f_back if event == "return" else frame)) is not None:
            _wait_for(later, tracer)
        else:
            sys.settrace(tracer)
            sys.call_tracing(_run_waiting, (frame,))

    frame.f_trace, frame.f_trace_opcodes = resumed, True
    sys.settrace(_TRACE_NO_NEW_FRAME)


def _run_waiting(frame: FrameType | None) -> None:
    with ExitStack() as calls:  # each is made even if an earlier one raises
        for number in sorted(_waiting, reverse=True):
            if (handler := _waiting.pop(number, None)) is not None:
                calls.callback(handler, number, frame)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Make Ctrl-C wait too, for work that would lose data if it stopped half way."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or _signal.getsignal(_signal.SIGINT) is not _signal.default_int_handler:
        yield
        return
    interrupts: list[object] = []
    _signal.signal(_signal.SIGINT, lambda number, frame: interrupts.append(number))
    try:
        yield
    finally:
        _signal.signal(_signal.SIGINT, _signal.default_int_handler)
    if interrupts:
        raise KeyboardInterrupt


def _patient(handler: Any) -> Any:
    is_scripts = callable(handler) and not inspect.isbuiltin(handler) and not isinstance(handler, _Patient)
    is_own = str(getattr(handler, "__module__", "")).startswith("abreast.")
    return _Patient(handler) if is_scripts and not is_own else handler


def _as_given(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Patient) else handler


def _replace_handlers(change: Callable[[Any], Any]) -> None:
    if threading.current_thread() is threading.main_thread():
        for number in _signal.valid_signals():
            if (changed := change(handler := _signal.getsignal(number))) is not handler:
                _signal.signal(number, changed)


@shared
@contextmanager
def handlers_between_operators() -> Iterator[None]:
    """For the script's handlers, whenever it sets them. The `signal` module goes on showing them as they were given."""
    _replace_handlers(_patient)
    try:
        with wrapped(
            _signal,
            signal=around(lambda stock, number, handler: _as_given(stock(number, _patient(handler)))),
            getsignal=around(lambda stock, number: _as_given(stock(number))),
        ):
            yield
    finally:
        _replace_handlers(_as_given)
