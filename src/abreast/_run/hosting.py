"""Running a script in the command's own process, so that its signals, terminal and exit status are Python's own."""

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress

from abreast._base.errors import Interrupted, is_out_of_memory
from abreast._base.finalizers import run_scripts_finalizers
from abreast._comm.machine_advice import on_late_allocator
from abreast._run.execution import Ending, become_bare_python, exit_status
from abreast._run.job import Program
from abreast._run.started_scripts import execute_here
from abreast._split.explain import explain
from abreast._split.native import advice_for
from abreast._split.session import Session


def host(
    program: Program,
    surroundings: Callable[[Ending], AbstractContextManager[Session]],
    if_out_of_memory: Callable[[], None] = lambda: None,
    *,
    full_report: bool = False,
) -> int:
    """Returns the script's exit status. The surroundings stay until its threads and exit handlers are done."""
    process, ending, stack, has_run_out = os.getpid(), Ending(), ExitStack(), False

    @atexit.register  # before the script's own exit handlers, so that it runs after them
    def finish() -> None:
        if os.getpid() != process:
            return
        if session.devices.followers is not None:
            run_scripts_finalizers()
        with suppress(Exception):  # the script may have closed or replaced it
            sys.stdout.flush()
        with stack, suppress(OSError):
            if not ending.status:
                os.write(2, f"abreast: {explain(full=full_report)}\n".encode())
        if has_run_out:
            if_out_of_memory()

    session = stack.enter_context(surroundings(ending))
    become_bare_python()
    try:
        try:
            execute_here(program)
        except SystemExit as leaving:
            if leaving.code:
                raise
        followers = session.devices.followers
        if followers is not None and followers.are_reachable and followers.stream.lost is None:
            followers.roll_call()  # an error in what the script never read would have stopped it on one device
        ending.status = 0
    except BaseException as error:
        if advice := advice_for(error) or on_late_allocator(error):
            error.add_note(advice)
        ending.status, has_run_out = exit_status(error), is_out_of_memory(error)
        if type(error) is KeyboardInterrupt:
            raise Interrupted from None
    return ending.status
