"""The engine is played by functions that claim its modules' names, so these need no torch."""

import operator
import os
import signal
import sys
import threading

import pytest

from abreast._base import signals
from abreast._base.order import LOCK
from abreast._base.signals import handlers_between_operators

NUMBERS = signal.SIGUSR1, signal.SIGUSR2


def within(module, *calls, file=signals.__file__):
    namespace = {"__name__": module}
    exec(compile("def run(calls):\n for call, *args in calls: call(*args)", file, "exec"), namespace)
    return namespace["run"], calls


def call(function, *args):
    function(*args)


def in_engine(*calls):
    return within("abreast._split.dispatch", *calls)


def arrival(number=signal.SIGUSR1):
    return signal.raise_signal, number


@pytest.fixture
def seen():
    """One handler is set before the patches go in, and one after."""
    seen, before = [], [signal.getsignal(number) for number in NUMBERS]
    signal.signal(signal.SIGUSR1, lambda *_: seen.append("first"))
    with handlers_between_operators():
        signal.signal(signal.SIGUSR2, lambda *_: seen.append("second"))
        yield seen
    for number, handler in zip(NUMBERS, before, strict=True):
        signal.signal(number, handler)


def test_a_handler_runs_at_once_in_the_script(seen):
    signal.raise_signal(signal.SIGUSR1)
    assert seen == ["first"]


def test_handlers_wait_for_the_engine_and_not_for_the_end_of_the_line(seen):
    run, calls = in_engine(arrival(signal.SIGUSR2), arrival(), arrival(), (seen.append, "operator"))
    run(calls) or seen.append("script")
    assert seen == ["operator", "first", "second", "script"]


@pytest.mark.parametrize(
    ("module", "file"), [("os", os.__file__), ("torch._refs", "pytorch/torch/_refs.py"), ("namedtuple_Row", "<string>")]
)
def test_a_handler_waits_in_a_library_that_the_engine_has_called(seen, module, file):
    library = within(module, in_engine(arrival()), (seen.append, "library"), file=file)
    call(*in_engine(library, (seen.append, "operator")))
    assert seen == ["library", "operator", "first"]


def test_a_handler_does_not_wait_in_a_loader_or_a_hook_of_the_scripts(seen):
    call(*in_engine(within("torch.utils.data.dataloader", arrival(), (seen.append, "batch"))))
    call(*in_engine((call, *arrival()), (seen.append, "operator")))
    assert seen == ["first", "batch", "first", "operator"]


def test_a_handler_waits_in_a_kernel_of_the_scripts(seen):
    def kernel():
        signal.raise_signal(signal.SIGUSR1)
        seen.append("kernel")

    call(*in_engine((LOCK.acquire,), (kernel,), (LOCK.release,), (seen.append, "operator")))
    assert seen == ["kernel", "operator", "first"]


def test_a_handler_runs_after_an_operator_that_fails(seen):
    with pytest.raises(ValueError, match="literal"):
        call(*in_engine(arrival(), (int, "x")))
    assert seen == ["first"]


def test_a_handlers_error_reaches_the_script_and_loses_no_other_signal(seen):
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(3))
    with pytest.raises(SystemExit, match="3"):
        call(*in_engine(arrival(), arrival(signal.SIGUSR2), (seen.append, "operator")))
    call(*in_engine(arrival(signal.SIGUSR2)))
    assert seen == ["operator", "second", "second"]


def test_a_signal_can_wait_within_the_handler_of_another(seen):
    signal.signal(signal.SIGUSR1, lambda *_: call(*in_engine(arrival(signal.SIGUSR2))) or seen.append("first"))
    call(*in_engine(arrival()))
    assert seen == ["second", "first"]


def test_ctrl_c_does_not_wait(seen):
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        call(*in_engine(arrival(), (seen.append, "operator")))
    assert seen == []


def test_a_debugger_goes_on_tracing(seen):
    def trace(frame, event, _):
        if frame.f_code is script.__code__:
            seen.append(event)
            return trace

    def script():
        run(calls)
        seen.append("next line")

    (run, calls), before = in_engine(arrival()), sys.gettrace()
    sys.settrace(trace)
    script()
    after = sys.gettrace()
    sys.settrace(before)
    assert seen == ["call", "line", "first", "line", "next line", "return"]
    assert after is trace


def test_a_forked_child_does_not_wait_for_its_parents_frames(seen):
    signal.signal(signal.SIGUSR1, lambda *_: os._exit(7))
    if not (child := os.fork()):
        call(*in_engine(arrival(), (os._exit, 1)))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_a_forked_child_does_not_inherit_a_signal_that_waits(seen):
    children = []
    call(*in_engine(arrival(), (children.extend, map(operator.call, [os.fork]))))
    if children == [0]:
        os._exit(len(seen))
    assert (seen, os.waitpid(children[0], 0)[1]) == (["first"], 0)


def test_the_script_sees_its_own_handlers_and_has_them_back_afterwards():
    def handler(*_):
        pass

    with handlers_between_operators():
        before = signal.signal(signal.SIGUSR1, handler)
        assert signal.getsignal(signal.SIGUSR1) is signal.signal(signal.SIGUSR1, handler) is handler
    assert signal.signal(signal.SIGUSR1, before) is handler


def test_the_patches_can_go_in_from_any_thread():
    seen = []

    def start():
        with handlers_between_operators():
            seen.append("thread")

    (thread := threading.Thread(target=start)).start()
    thread.join()
    assert seen == ["thread"]
