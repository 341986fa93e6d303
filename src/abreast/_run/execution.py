"""Run a program in this process as `python` would, and show its errors as `python` would."""

import os
import runpy
import signal
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path

from abreast._base.errors import UsageError
from abreast._base.frames import is_own
from abreast._run import launcher_variables
from abreast._run.job import Program


class Ending:
    status = 1


def become_bare_python() -> None:
    """Drop what starting the command left where the script will run."""
    sys.modules["__main__"] = main = type(sys)("__main__")
    vars(main)["__builtins__"] = sys.modules["builtins"]


def leave_own_folder() -> None:
    """Python searches the command's folder first, or the current one, where a file could shadow an import of ours."""
    if not sys.flags.safe_path:
        del sys.path[0]


def execute(program: Program) -> None:
    """Run the program, with torchrun's variables if it has asked for them. An error that shows their lack says so."""
    if program.torchrun:
        os.environ.update(launcher_variables.OF_ONE_RANK)
    try:
        _execute_as_main(program)
    except (Exception, SystemExit) as error:
        if "RANK" not in os.environ and launcher_variables.seems_to_need_launcher(error):
            error.add_note(launcher_variables.ADVICE)
        raise


def _execute_as_main(program: Program) -> None:
    """The program gets the real `__main__`, so its classes pickle, and its open files are closed at exit."""
    sys.argv[:] = [program.target, *program.arguments]
    path = Path(program.target).absolute()
    if not os.environ.get("PYTHONSAFEPATH"):
        sys.path.insert(0, str(Path.cwd() if program.is_module else path.resolve().parent))
    if program.is_module:
        runpy._run_module_as_main(program.target)  # type: ignore[attr-defined]
        return
    namespace = vars(sys.modules["__main__"])
    namespace.update(__file__=str(path), __cached__=None, __loader__=SourceFileLoader("__main__", str(path)))
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), namespace)


def exit_status(error: BaseException) -> int:
    """Show an error that ended the program."""
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return (error.code or 0) % 256
        print(error.code, *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
    elif isinstance(error, UsageError):
        print(f"abreast: {error}", file=sys.stderr)
        return 2
    else:
        if not sys.flags.dev_mode:
            _drop_own_frames(error, set())
        sys.excepthook(type(error), error, error.__traceback__)
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def _drop_own_frames(error: BaseException | None, seen: set[int]) -> None:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    kept, entry = [], error.__traceback__
    while entry is not None:
        if not is_own(entry.tb_frame.f_code.co_filename):
            kept.append(entry)
        entry = entry.tb_next
    for each in reversed(kept):
        each.tb_next, entry = entry, each
    error.__traceback__ = entry
    _drop_own_frames(error.__cause__, seen)
    _drop_own_frames(error.__context__, seen)
