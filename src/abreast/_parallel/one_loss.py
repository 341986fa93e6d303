"""Stock DataParallel returns a loss for each replica, and ours returns one. Code that sums them must be told.

The loss gets a class that notices the sum, so no other tensor pays for the watch.
"""

import copy
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._frames import user_line
from abreast._split.subclasses import blend, unblended
from abreast._split.tensor import SplitTensor
from abreast._words import words

_SUMS = words("sum nansum")
# After these, stock's code would still hold a loss for each replica.
_KEEP_REPLICAS = words("""
    add sub mul div neg __radd__ __rsub__ __rmul__ __truediv__ to cpu float double detach clone squeeze view reshape
""")
_notices = WeakIdKeyDictionary()  # for each watched loss


class Notice:
    """What one model's caller is told, once."""

    def __init__(self, devices: int) -> None:
        self.devices = devices
        self.is_given = False

    def give(self) -> None:
        if not self.is_given:
            self.is_given, line, count = True, user_line(), self.devices
            message = (
                "DataParallel returned one loss for the whole batch, where stock's returns one for each replica, and "
                f"this line sums it. If the model returns a mean, the scale changes: on {count} GPUs stock's sum is "
                f"about {count} times this one, and so are its gradients. To keep that scale, multiply by {count}. "
                "To accept one device's, drop the sum."
            )
            warnings.warn_explicit(message, UserWarning, line.file, line.number)


class _OneLoss(Tensor):
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        notice = next((_notices.get(each) for each in args if isinstance(each, _OneLoss)), None)
        if notice is not None and name in _SUMS:
            notice.give()
        if any(unblended(kind) is not _OneLoss for kind in types):  # the other class decides alone
            args, kwargs = _torch.tree_map_only(_OneLoss, lambda loss: loss.as_subclass(Tensor), (args, kwargs))
            return func(*args, **kwargs or {})
        with _torch.without_subclass_functions():
            result = func(*args, **kwargs or {})
            if notice is not None and name in _KEEP_REPLICAS and not any(result is each for each in args):
                return watched(result, notice, is_new=True)
        return result

    def __iter__(self) -> Iterator[Tensor]:
        """For Python's `sum(losses)`."""
        if (notice := _notices.get(self)) is not None:
            notice.give()
        return iter(self.as_subclass(Tensor).reshape(1).unbind())

    # Torch treats a subclass differently in these, and a file must not name this one.

    def __format__(self, format_spec: str) -> str:
        return format(self._bare(), format_spec) if self.dim() == 0 else object.__format__(self, format_spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self.grad_fn is None:
            return repr(self._bare())
        return _torch.with_suffix(repr(self._bare().detach()), f"grad_fn=<{type(self.grad_fn).__name__}>")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._bare().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._bare() if self.is_leaf else self.as_subclass(Tensor), memo)

    def _bare(self) -> Tensor:
        with _torch.without_subclass_functions():
            return self.detach().requires_grad_(self.requires_grad)


def watched(output: Tensor, notice: Notice, *, is_new: bool = False) -> Tensor:
    """`output`, made to give the notice when it is summed, if it is a single floating-point number."""
    kind = type(output)
    if notice.is_given or kind not in (Tensor, SplitTensor) or output.shape not in ((), (1,)):
        return output
    if not output.is_floating_point() or output.layout is not torch.strided or _torch.transforms_are_active():
        return output
    if output.is_leaf and not is_new:  # it may be the model's own buffer
        output = output.as_subclass(_OneLoss)
    else:
        output.__class__ = _OneLoss if kind is Tensor else blend(_OneLoss, SplitTensor)
    _notices[output] = notice
    return output
