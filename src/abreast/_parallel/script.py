"""`abreast run --one-process`: the script runs in the command's own process, which drives every card."""

import atexit
import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

from abreast._devices.cards import Cards
from abreast._devices.interface import Devices
from abreast._devices.one_process import OneProcess
from abreast._errors import UsageError
from abreast._explain import explain
from abreast._fit.budget import Fit, fitting
from abreast._parallel.data_parallel import transparent_data_parallel
from abreast._patching import patched
from abreast._script.execution import execute, exit_status
from abreast._script.job import Program
from abreast._script.one_process_view import hidden_launcher
from abreast._split.native import advice_for
from abreast._split.session import Session

_PARTS_WITHOUT_CARDS = 2


def run_in_one_process(
    program: Program, n: int | None, *, simulate: bool, same_dropout: bool, fit: Fit | None = None
) -> int:
    """Returns the script's exit status. The patches stay until the script's threads and exit handlers are done."""
    process, status, patches = os.getpid(), 1, ExitStack()

    @atexit.register  # before the script's own exit handlers, so that it runs after them
    def finish() -> None:
        if os.getpid() != process:
            return
        with suppress(Exception):  # the script may have closed or replaced it
            sys.stdout.flush()
        if not status:
            os.write(2, f"abreast: {explain()}\n".encode())
        patches.close()

    if simulate:
        from abreast._virtual.simulation import simulate as virtual_cards

        patches.enter_context(virtual_cards(n or _PARTS_WITHOUT_CARDS))
    patches.enter_context(_as_one_device(Session(_devices(n), same_dropout=same_dropout)))
    patches.enter_context(fitting(fit))
    _become_bare_python()
    try:
        execute(program)
        status = 0
    except BaseException as error:
        if advice := advice_for(error):
            error.add_note(advice)
        status = exit_status(error)
    return status


def _devices(wanted: int | None) -> Devices:
    count = torch.cuda.device_count()
    if not count:
        return OneProcess(wanted or _PARTS_WITHOUT_CARDS)
    if wanted is not None and wanted > count:
        raise UsageError(
            f"-n {wanted} needs {wanted} GPUs and only {count} can be seen: use -n {count}, "
            "or add --simulate to try the script on virtual ones."
        )
    return Cards(range(wanted or count))


def _become_bare_python() -> None:
    """Drop what starting the command left where the script will run."""
    sys.modules["__main__"] = main = type(sys)("__main__")
    vars(main)["__builtins__"] = sys.modules["builtins"]
    if not sys.flags.safe_path:
        del sys.path[0]


@contextmanager
def _as_one_device(session: Session) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(hidden_launcher())
        stack.enter_context(transparent_data_parallel())
        for module in (torch.cuda, torch.accelerator):
            stack.enter_context(patched(module, device_count=_at_most_one(module.device_count)))
        if session.devices.count == 1:
            stack.enter_context(patched(Session, current=session))
        else:
            # Compiled kernels would read a split tensor's memory directly.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(session.active())
        yield


def _at_most_one(stock: Callable[[], int]) -> Callable[[], int]:
    """A script that saw N cards might scale its batch by N. Torch itself must go on seeing the cards that we use."""

    @functools.wraps(stock)
    def device_count() -> int:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return stock() if caller.startswith("torch.") else min(stock(), 1)

    return device_count
