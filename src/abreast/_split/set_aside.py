"""Autograd adds a new gradient into `.grad` in place. If the new one is a wrapper, that would need its values at once.

So their sum stands in for `.grad` until backward ends, but only where nobody holds the old gradient to see it lag.
"""

import sys
from typing import Any

from torch import Tensor

from abreast import _torch
from abreast._torch.holders import count_of_handles, is_only_holder


class SetAside:
    def __init__(self) -> None:
        self._pairs: dict[int, tuple[Tensor, Tensor]] = {}  # a leaf's plain `.grad`, and what stands in for it

    def __bool__(self) -> bool:
        return bool(self._pairs)

    def add(self, leaf: Tensor, gradient: Tensor, addend: Tensor, *, own_aliases: int = 0) -> Any:
        """Return the stand-in, or None if there can be none. `own_aliases` of the gradient are known to be ours."""
        is_plain = type(gradient) is Tensor and gradient is leaf.grad and not gradient.requires_grad
        if not is_plain or _torch.plain_storage(gradient) is None or _torch.has_gradient_hooks(leaf):
            return None
        # The two have come here through the same calls, so whatever holds only one of them is someone else.
        is_held = sys.getrefcount(gradient) > sys.getrefcount(addend) or count_of_handles(gradient) > count_of_handles(
            addend
        )
        if is_held or not is_only_holder(gradient, besides=own_aliases):
            return None
        leaf.grad = stand_in = gradient + addend
        self._pairs[id(leaf)] = gradient, stand_in
        return stand_in

    def behind(self, leaf: Tensor) -> Tensor | None:
        """The plain gradient that `leaf.grad` stands in for, unless the script has replaced that."""
        before, stand_in = self._pairs.get(id(leaf), (None, None))
        return before if stand_in is leaf.grad else None

    def make_plain(self, leaf: Tensor, values: Tensor) -> None:
        """Replace a wrapper in `leaf.grad`, given a plain tensor that shares its memory."""
        wrapper, before = leaf.grad, self.behind(leaf)
        if wrapper is None or before is None or not is_only_holder(wrapper):  # its views must go on being the gradient
            leaf.grad = values
        else:
            leaf.grad = before.copy_(values)  # which keeps the address, as a CUDA graph needs
            wrapper.data = before  # a hook may have kept it, or another thread be about to add to it
