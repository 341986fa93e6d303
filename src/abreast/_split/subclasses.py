"""Split tensors of someone else's class, such as an image that carries its metadata.

Such a class works above autograd, through `__torch_function__`, and the split tensor beneath it. So one tensor can be
both: it gets a *blend*, a class that inherits from the two and passes for the first.
"""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from abreast import _torch

_OWNERS: dict[type, Any] = {}  # for each blend, the class that it passes for


def unblended(kind: type) -> Any:
    return _OWNERS.get(kind, kind)


def pass_for(kind: type, *split: type) -> None:
    """Say which class a tensor of these classes has once it is gathered."""
    _OWNERS.update(dict.fromkeys(split, kind))


@functools.cache
def blend(kind: Any, split: type) -> Any:
    """The class of a `split` tensor that is also a `kind`, or None if no tensor can be both."""
    has_function = kind.__torch_function__ is not _torch.no_torch_function
    if has_function and not inspect.ismethod(kind.__torch_function__):  # an instance method has no class to be given
        return None
    if issubclass(kind, nn.Parameter) or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    namespace = {"__slots__": (), "__module__": kind.__module__, "__qualname__": kind.__qualname__, "__new__": _new}
    if has_function:
        namespace["__torch_function__"] = classmethod(_torch_function)
    try:
        made = type(kind)(kind.__name__, (kind, split), namespace)
    except TypeError:  # it has slots of its own, or forbids subclasses
        return None
    _OWNERS[made] = kind
    return made


def _new(cls: type, *args: Any, **kwargs: Any) -> Any:
    """`type(x)(data)` gives a blend only if the data is split."""
    kind = unblended(cls)
    made = kind.__new__(kind, *args, **kwargs)
    if isinstance(made, kind) and not isinstance(made, cls):  # Python initialises only instances of `cls`
        made.__init__(*args, **kwargs)
    return made


def _torch_function(cls: type, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
    """Ask the classes as torch would have, had no argument been split: a subclass before its base."""
    kinds: list[Any] = []
    for kind in dict.fromkeys(map(unblended, types)):
        kinds.insert(next((at for at, other in enumerate(kinds) if issubclass(kind, other)), len(kinds)), kind)
    for kind in kinds:
        if (result := kind.__torch_function__(func, tuple(kinds), args, kwargs)) is not NotImplemented:
            return result
    return NotImplemented
