"""Stepping in front of every module's call, where `Module.compile` would, with no trace of it in any module."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from abreast._base import frames
from abreast._base.patching import patched
from abreast._torch import has_saved_tensor_hooks, transforms_are_active
from abreast._torch.modes import default_device

_C: Any = torch._C
_STOCK_CALL = nn.Module._wrapped_call_impl
# Returns None unless a function that the script has compiled is running.
compiler_at_work: Callable[[], object] = _C._dynamo.eval_frame.get_eval_frame_callback


class OwnTrace:
    """Tells Dynamo's work for replay from its work for the script."""

    is_under_way = False


def in_place_of_calls(call: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send every module's call to `call(module, *args, **kwargs)`, unless the script has compiled that module."""
    return patched(nn.Module, _compiled_call_impl=call)


def is_compiled(module: nn.Module) -> bool:
    return vars(module).get("_compiled_call_impl") is not None or type(module).__name__ == "OptimizedModule"


def call_as_written(module: nn.Module) -> Callable[..., Any]:
    """The module's hooks and its `forward`."""
    return module._call_impl


def is_in_model_call() -> bool:
    """Whether a module that has weights is being called. A transform, such as a spectrogram's, has none."""
    modules = (frame.f_locals["self"] for frame in frames.stack() if frame.f_code is _STOCK_CALL.__code__)
    return any(next(module.parameters(), None) is not None for module in modules)


def never_compile_alone(function: Any) -> Any:
    """Keep Dynamo from compiling a function as a frame of its own. It still looks at what the function calls."""
    eval_frame = _C._dynamo.eval_frame
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def is_unobserved(*, own_modes: int) -> bool:
    """Whether no mode, tracer, transform or saved-tensor hook is on, but for so many of our own modes of each kind."""
    if _C._len_torch_dispatch_stack() > own_modes or torch.jit.is_tracing() or torch.is_anomaly_enabled():
        return False
    if _C._len_torch_function_stack() > own_modes + (default_device() is not None):
        return False
    is_traced = torch.compiler.is_compiling() or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    return not (is_traced or transforms_are_active() or has_saved_tensor_hooks())


@contextmanager
def stock_calls() -> Iterator[None]:
    """Hide our own wrappers of modules' calls from a tracer."""
    with patched(nn.Module, __call__=_STOCK_CALL), patched(OwnTrace, is_under_way=True):
        yield
