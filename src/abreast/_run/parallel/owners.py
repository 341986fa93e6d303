"""Which session splits each model's work. The record is kept beside the models, which stay as they are."""

import sys
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

import torch.autograd.function
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._base.frames import stack
from abreast._split.session import Session

# What runs inside these may run again in backward, under other callers, and must be cut as it was the first time.
_RECOMPUTERS = (torch.utils.checkpoint.__file__, torch.autograd.function.__file__)


class Owners:
    def __init__(self) -> None:
        self._models = WeakIdKeyDictionary()
        self._members = WeakIdKeyDictionary()  # their modules and parameters
        self._is_fresh = True

    def add(self, model: nn.Module, session: Session) -> None:
        if self._models.get(model) is not session:
            self._models[model] = session
            self._index(model, session)

    def add_copy(self, original: nn.Parameter, copy: nn.Parameter) -> None:
        if (session := self._members.get(original)) is not None:
            self._members[copy] = session

    def swap_tensors(self, stock: Callable[[Tensor, Tensor], None], t1: Tensor, t2: Tensor) -> None:
        """Stands in for torch's, which refuses a tensor that has a weak reference."""
        known = [(each, self._members.pop(each)) for each in (t1, t2) if each in self._members]
        try:
            stock(t1, t2)
        finally:
            for member, session in known:
                self._members[member] = session

    def expire(self, *_: object) -> None:
        """A model may have gained a layer. It is looked through again once an unknown weight is used."""
        self._is_fresh = False

    def of(self, member: nn.Module | nn.Parameter, *, looks_again: bool = True) -> Session | None:
        session: Session | None = self._members.get(member)
        if session is None and looks_again and not self._is_fresh:
            for model, its_session in list(self._models.items()):
                self._index(model, its_session, only_new=True)
            self._is_fresh = True
            session = self._members.get(member)
        return session

    def of_module(self, module: nn.Module) -> Session | None:
        """A deep copy of a model is known only by its parameters."""
        return self.of(module) or self.of(next(module.parameters(), module))

    def of_running_module(self) -> Session | None:
        """For a weight that is computed, which only the method that is using it can place."""
        for frame in takewhile(lambda frame: frame.f_code.co_filename not in _RECOMPUTERS, stack(sys._getframe(1))):
            module = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
            if isinstance(module, nn.Module) and _torch.is_initialised(module):
                session = self.of_module(module)
                if session is not None or next(module.parameters(), None) is not None:
                    return session
        return None

    def _index(self, model: nn.Module, session: Session, *, only_new: bool = False) -> None:
        for member in members_of(model):
            if not only_new or member not in self._members:
                self._members[member] = session


def members_of(model: nn.Module) -> Iterator[nn.Module | Tensor]:
    """A model's modules and parameters, with those that it keeps in plain lists and dicts."""
    seen: set[int] = set()
    waiting: list[Any] = [model]
    while waiting:
        item = waiting.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, nn.Module | nn.Parameter):
            yield item
        if isinstance(item, nn.Module):
            waiting += [*item.children(), *item.parameters(recurse=False)]
            item = vars(item)
        if isinstance(item, dict | list | tuple):
            values = item.values() if isinstance(item, dict) else item
            waiting += [each for each in values if isinstance(each, nn.Module | nn.Parameter | dict | list | tuple)]
