"""The state that a forward pass may change, so that the same call can be run again and its effects compared."""

from collections import deque
from collections.abc import Iterable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast._tools.check.replay.reachable_objects import (
    Globals,
    Route,
    attributes_of,
    has_attributes,
    is_own_object,
    is_users_class,
    is_users_definition,
    names_in,
    reachable,
    slots_of,
)
from abreast._tools.check.replay.source_spots import Spot
from abreast._torch import modes

ABSENT: Any = object()
Contents = dict[Any, Any]


def contents_of(holder: Any, *, is_patchable: bool = False) -> Contents | None:
    """A shallow copy of what a container, a variable or an object holds. None for any other value.

    A library's class counts as a holder only if it `is_patchable`.
    """
    if isinstance(holder, Globals):
        return {name: holder.namespace[name] for name in names_in(holder.code) if name in holder.namespace}
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, list | deque):
        return dict(enumerate(holder))
    if isinstance(holder, set):
        return dict.fromkeys(holder)
    if isinstance(holder, CellType):
        try:
            return {0: holder.cell_contents}
        except ValueError:
            return {}
    if has_attributes(holder) or slots_of(holder) or is_users_definition(holder) or is_patchable:
        return attributes_of(holder)
    return None


def set_contents(holder: Any, wanted: Contents) -> None:
    """Make a holder hold again what `contents_of` once gave."""
    if not (keys := changed_keys(contents_of(holder, is_patchable=True) or {}, wanted)):
        return
    if isinstance(holder, list | deque):
        holder.clear()
        holder.extend(wanted.values())
    elif isinstance(holder, set):
        holder.intersection_update(wanted)
        holder.update(wanted)
    elif isinstance(holder, CellType):
        holder.cell_contents = wanted.get(0)
    elif isinstance(holder, type) or slots_of(holder):
        base: Any = type if isinstance(holder, type) else object  # its own `__setattr__` may refuse
        for key in keys:
            if key in wanted:
                base.__setattr__(holder, key, wanted[key])
            else:
                base.__delattr__(holder, key)
    else:
        mapping = (
            holder.namespace if isinstance(holder, Globals) else holder if isinstance(holder, dict) else vars(holder)
        )
        for key in keys:
            put(mapping, key, wanted.get(key, ABSENT))


def put(mapping: dict[Any, Any], key: Any, value: Any) -> None:
    if value is not ABSENT:
        mapping[key] = value
    elif key in mapping:
        del mapping[key]


def changed_keys(before: Contents, after: Contents) -> list[Any]:
    return [key for key in {**before, **after} if before.get(key, ABSENT) is not after.get(key, ABSENT)]


class Held(NamedTuple):
    route: Route
    before: Contents


class Written(NamedTuple):
    """A tensor that was there before the call, and that an operator has written."""

    tensor: Tensor
    before: Any  # a copy of its storage
    spot: Spot | None


class Effects(NamedTuple):
    containers: dict[int, Contents]  # the new contents, by their index in `Snapshot.held`
    tensors: dict[int, Tensor]  # the new values, by their key in `Snapshot.written`
    rebound: dict[int, Tensor]  # the same for `Snapshot.rebound`


def _model_roots(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, module in model.named_modules():
        yield name or "self", module
    for kind in {kind for module in model.modules() for kind in type(module).__mro__ if is_users_class(kind)}:
        yield kind.__name__, kind


def _enters(value: Any) -> bool:
    return isinstance(value, FunctionType | MethodType) or is_own_object(value)


def reaches(start: Any, target: Any) -> bool:
    return any(route.end is target for route in reachable([("", start)], _enters))


class Snapshot:
    def __init__(self, model: nn.Module, arguments: Iterable[tuple[str, Any]]) -> None:
        def is_state(value: Any) -> bool:
            return _enters(value) or isinstance(value, dict) or not has_attributes(value)

        routes = list(reachable(_model_roots(model), _enters, through_definitions=True))
        own = [route for route in routes if is_state(route.end)]
        known = {id(route.end) for route in own}
        given = [each for each in reachable(arguments, has_attributes) if id(each.end) not in known]
        self.held = [Held(route, contents) for route in own + given if (contents := contents_of(route.end)) is not None]
        self.routes = routes + given  # to libraries' objects too, which are not restored
        self.written: dict[int, Written] = {}
        self.rebound: dict[int, Written] = {}  # by `tensor.data = ...`, where `before` is the data
        for buffer in model.buffers():  # batch norm does not say that it writes
            self.before_write(buffer, None)

    def before_write(self, tensor: Tensor, spot: Spot | None) -> None:
        storage = modes.storage_of(tensor)
        known = self.written.get(id(storage))
        if known is not None:
            self.written[id(storage)] = known._replace(spot=spot or known.spot)
        elif storage is not None and tensor.layout is torch.strided:
            self.written[id(storage)] = Written(tensor, storage.clone(), spot)

    def before_rebinding(self, tensor: Tensor, spot: Spot) -> None:
        self.rebound.setdefault(id(tensor), Written(tensor, tensor.data, spot))

    def effects(self) -> Effects:
        contents = ((index, contents_of(held.route.end) or {}) for index, held in enumerate(self.held))
        return Effects(
            {index: now for index, now in contents if changed_keys(self.held[index].before, now)},
            {key: elements(each.tensor, modes.storage_of(each.tensor).clone()) for key, each in self.written.items()},
            {key: each.tensor.detach().clone() for key, each in self.rebound.items()},
        )

    def restore(self) -> None:
        for held in self.held:
            set_contents(held.route.end, held.before)
        with modes.no_dispatch_modes():
            for each in self.rebound.values():
                each.tensor.data = each.before
            for each in self.written.values():
                if (storage := modes.storage_of(each.tensor)).nbytes() == each.before.nbytes():
                    storage.copy_(each.before)  # not through the tensor, whose version autograd checks


def elements(like: Tensor, storage: Any) -> Tensor:
    with modes.no_function_modes(), modes.no_dispatch_modes():
        return torch.empty(0, dtype=like.dtype).set_(storage)
