"""`abreast.plan`."""

import functools
import os

from abreast._base.errors import UsageError
from abreast._run.child import Child, Finish, scratch_folder
from abreast._run.job import Program
from abreast._tools.plan.report.results import Plan
from abreast._tools.plan.request import Request, request_for


def plan(
    script: str | os.PathLike[str],
    /,
    *arguments: object,
    gpu: str | None = None,
    n: int = 1,
    fit: bool = False,
    size: int | None = None,
    torchrun: bool = False,
) -> Plan:
    """Predict the memory that `python script *arguments` would need on each of `n` cards, without allocating it.

    `gpu` is a card's name, a size such as "24GiB", or "cpu". For a module, give "-m" and then its name. With
    `fit`, the plan is for `abreast run --fit`, and with `size` for that sequence length or resolution. `torchrun` is
    that of the command. The result prints as `abreast plan` does, and has the keys of its JSON as attributes. The
    script runs in other processes, and changes none of its files. If it cannot be traced, a RuntimeError says why.
    """
    if not isinstance(script, str | os.PathLike) or not isinstance(gpu, str | None):
        raise UsageError('plan() takes a script\'s path and a card\'s name, as in plan("train.py", gpu="a10g").')
    words = [os.fspath(script), *map(str, arguments)]
    is_module = words[0] == "-m" and len(words) > 1
    program = Program(words[is_module], tuple(words[is_module + 1 :]), is_module, bool(torchrun))
    program.check()
    request = request_for(program, gpu, n, fit=bool(fit), size=size)
    with scratch_folder() as scratch:
        answer, _, output = Child(scratch).spawn(functools.partial(_answer, request)).outcome()
    if not isinstance(answer, Plan):
        raise UsageError(answer or f"the plan's process failed:\n{output}")
    return answer


def _answer(request: Request, finish: Finish) -> None:
    try:
        finish(request.answer())
    except UsageError as error:
        finish(str(error))
