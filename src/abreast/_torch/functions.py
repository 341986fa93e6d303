"""The private torch APIs by which someone else's function is run, and differentiated, on one device's rows."""

import functools
import importlib
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_unflatten as tree_unflatten

from abreast._base.patching import wrapped

_C: Any = torch._C
_AUTOGRAD_KEYS = [
    _C._parse_dispatch_key(name) for name in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView")
]

_COMPILED_APPLY = vars(_C._FunctionBase)["apply"]
# Until torch 2.14, `Function.apply` is written in Python, and passes on to this base.
_APPLIER: Any = torch.autograd.Function
if vars(_APPLIER)["apply"] is not _COMPILED_APPLY:
    _APPLIER = torch.autograd.function._SingleLevelFunction
FLEX_OPERATORS = "torch._higher_order_ops.flex_attention"

keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph  # of the running backward


def around_apply(around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send every `Function.apply` to `around(stock, cls, *args)`."""

    def wrap(inner: Any) -> Any:
        stock = getattr(inner, "__func__", _COMPILED_APPLY)

        def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            return around(stock, cls, *args, **kwargs)

        return classmethod(apply)

    return wrapped(_APPLIER, apply=wrap)


def call_higher_order(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """One of `flex_attention`'s operators, which cannot itself be pickled."""
    return getattr(importlib.import_module(FLEX_OPERATORS), name)(*args, **kwargs)


def takes_context(function: Any) -> bool:
    """Whether the first parameter of a Function's `forward` is `ctx`."""
    return not torch.autograd.function._is_setup_context_defined(function.setup_context)


@contextmanager
def with_autograd() -> Iterator[None]:
    """For a follower, which otherwise runs beneath it."""
    with ExitStack() as stack:
        for key in _AUTOGRAD_KEYS:
            stack.enter_context(_C._SetExcludeDispatchKeyGuard(key, False))
        yield


def writes_to(tensor: Tensor) -> int:
    """How many torch's operators have made. It keeps no count in inference mode."""
    return 0 if tensor.is_inference() else int(tensor._version)


def versions_of(tensors: Iterable[Tensor]) -> list[int]:
    """Likewise, of many that were made outside inference mode."""
    return list(map(operator.attrgetter("_version"), tensors))


def apply(function: type, /, *args: Any) -> Any:
    """`function.apply`, past every wrapper of it, torch's own too."""
    return _COMPILED_APPLY(function, *args)


def customise_nodes(function: Any, name: str, on_hook: Callable[[Any], None]) -> None:
    """Name a Function's nodes, and call back with a node whenever a hook is put on it or on its tensor."""
    kind = function._backward_cls
    kind.__name__ = kind.__qualname__ = name

    def telling(stock: Callable[..., Any]) -> Callable[..., Any]:
        def register(node: Any, /, *args: Any) -> Any:
            on_hook(node)
            return stock(node, *args)

        return register

    for method in ("_register_hook_dict", "register_hook", "register_prehook"):
        setattr(kind, method, telling(getattr(kind, method)))


def number_of_node(node: Any) -> int:
    """It grows with each node that a thread makes."""
    return int(node._sequence_nr())


@functools.cache
def saves_tensors(kind_of_node: type) -> bool:
    return any(name.startswith("_raw_saved_") for name in dir(kind_of_node))


def gives_back_what_is_saved() -> bool:
    """Whether backward will get the very storage that forward saves, or that of its recomputation, and no copy."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is None or getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def is_in_forward_mode() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)
