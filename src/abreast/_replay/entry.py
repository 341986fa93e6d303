"""Every module's call passes here, so it does little. The script's own `torch.compile` traces through this file."""

import threading
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn

from abreast._torch.calling import compiler_at_work, never_compile_alone


class State:
    thread: ClassVar[int | None] = None  # whose calls are candidates for replay, if any are now
    route: ClassVar[Callable[..., Any]]


@never_compile_alone
def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    is_candidate = not torch.compiler.is_dynamo_compiling() and State.thread is not None
    if not is_candidate or State.thread != threading.get_ident() or compiler_at_work():
        return module._call_impl(*args, **kwargs)
    return State.route(module, args, kwargs)
