"""Sets of parameters and of modules have one order on all ranks. Their stock hashes are addresses, which differ."""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from abreast._patching import patched
from abreast._unison.calls import Calls


@contextmanager
def hashes_by_age(calls: Calls) -> Iterator[None]:
    counter = itertools.count(1)
    # Kept outside the objects, whose attributes end up in copies and checkpoints.
    of_parameters: dict[int, int] = {}
    of_modules: dict[int, int] = {}
    stock_new, stock_init = nn.Parameter.__new__, nn.Module.__init__

    def fresh(of: object) -> int:
        return next(counter) if calls.is_in_step else id(of)

    def new_parameter(cls: Any, *args: Any, **kwargs: Any) -> Any:
        parameter = stock_new(cls, *args, **kwargs)
        of_parameters[id(parameter)] = fresh(parameter)  # with no weak reference, which `swap_tensors` would refuse
        return parameter

    def hash_parameter(parameter: nn.Parameter) -> int:
        return of_parameters.get(id(parameter), id(parameter))

    def hash_module(module: nn.Module) -> int:
        if id(module) not in of_modules:
            weakref.finalize(module, of_modules.pop, id(module), None).atexit = False
            of_modules[id(module)] = fresh(module)
        return of_modules[id(module)]

    def init_module(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        hash_module(module)  # now, since its first use may be the lead's alone
        stock_init(module, *args, **kwargs)

    init_module.__wrapped__ = stock_init  # type: ignore[attr-defined]
    with (
        patched(nn.Parameter, __new__=staticmethod(new_parameter), __hash__=hash_parameter),
        patched(nn.Module, __init__=init_module, __hash__=hash_module),
    ):
        yield
