"""What all replicas can write to, and the writes that they make.

A write that forward undoes leaves nothing to compare after the call. So the shared objects are looked at again after
each of the user's lines and before each call into torch, which must take microseconds even for a large model.
"""

import operator
import random
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from itertools import chain
from types import CodeType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from abreast._tools.check.replay.closeness import off_the_cards
from abreast._tools.check.replay.reachable_objects import MOST_ITEMS, Globals, Route, identity_of, patchable, slots_of
from abreast._tools.check.replay.snapshot import changed_keys, contents_of, set_contents
from abreast._tools.check.replay.source_spots import Spot
from abreast._torch import modes, replicas


class SharedObject(ABC):
    """Something of which there is one for all replicas, and whose contents can be saved and put back."""

    def __init__(self, route: Route) -> None:
        self.route = route
        self.identity = identity_of(route.end)

    @abstractmethod
    def read(self) -> Any: ...

    @abstractmethod
    def write(self, contents: Any) -> None: ...

    def changes(self, before: Any, after: Any) -> list[Any]:
        """The keys under which two readings differ. None stands for an object that has no keys."""
        return [] if before == after else [None]


class Container(SharedObject):
    """A list, dict or set, the attributes of an object or a class, or a function's variables."""

    def read(self) -> Any:
        return contents_of(self.route.end, is_patchable=True)

    def write(self, contents: Any) -> None:
        set_contents(self.route.end, contents)

    def changes(self, before: Any, after: Any) -> list[Any]:
        return changed_keys(before, after)

    def live_values(self) -> Collection[Any] | None:
        """A view that follows the contents with no copy, if there is one."""
        holder = self.route.end
        if isinstance(holder, Globals):
            return holder.namespace.values()
        if isinstance(holder, dict):
            return dict.values(holder)
        if isinstance(holder, list | deque | set):
            return holder
        return vars(holder).values() if hasattr(holder, "__dict__") and not slots_of(holder) else None


class Array(SharedObject):
    def read(self) -> bytes:
        return bytes(self.route.end.tobytes())

    def write(self, contents: bytes) -> None:
        array = self.route.end
        array[...] = np.frombuffer(contents, array.dtype).reshape(array.shape)


class Storage(SharedObject):
    def read(self) -> Any:
        with off_the_cards():
            return self.route.end.clone()

    def write(self, contents: Any) -> None:
        with off_the_cards():
            if self.route.end.nbytes() == contents.nbytes():
                self.route.end.copy_(contents)


class TensorData(SharedObject):
    """What `tensor.data = ...` assigns."""

    def read(self) -> Any:
        with off_the_cards():
            return self.route.end.data

    def write(self, contents: Any) -> None:
        with off_the_cards():
            self.route.end.data = contents


class DefaultDtype(SharedObject):
    def __init__(self) -> None:
        super().__init__(Route((torch.get_default_dtype,), "torch.get_default_dtype()"))

    def read(self) -> torch.dtype:
        return torch.get_default_dtype()

    def write(self, contents: torch.dtype) -> None:
        torch.set_default_dtype(contents)


class HostGenerators(SharedObject):
    """Python's and NumPy's random generators."""

    def __init__(self) -> None:
        super().__init__(Route((random,), "random"))

    def read(self) -> Any:
        return random.getstate(), np.random.get_state()

    def write(self, contents: Any) -> None:
        random.setstate(contents[0])
        np.random.set_state(contents[1])


class Shared:
    """The objects that the replicas of one call share."""

    def __init__(self, model: nn.Module, routes: Sequence[Route], arguments: Iterable[Tensor]) -> None:
        copied = _copied_for_each_replica(model, routes)
        self.objects: list[SharedObject] = [DefaultDtype()]
        self.tensor_names: dict[int, str] = {}  # by their ids, and by those of their storages
        for route in routes:
            if isinstance(value := route.end, Tensor):
                self.tensor_names[id(value)] = self.tensor_names[id(modes.storage_of(value))] = route.text
            elif isinstance(value, np.ndarray):
                if value.size <= MOST_ITEMS and value.flags.writeable and not value.dtype.hasobject:
                    self.objects.append(Array(route))
            elif id(value) not in copied and (contents := contents_of(value)) is not None:
                self.objects += [Container(route)] if len(contents) <= MOST_ITEMS else []
        known = {each.identity for each in self.objects}
        in_libraries = {identity_of(each.end): each for each in _in_libraries(routes)}
        self.objects += [Container(route) for identity, route in in_libraries.items() if identity not in known]
        # The first replica has these themselves, and every other a copy.
        self.replicated = {id(modes.storage_of(each)) for each in (*model.parameters(), *model.buffers(), *arguments)}


def _in_libraries(routes: Sequence[Route]) -> Iterator[Route]:
    """The hooks that torch runs for every module, and what the user's functions may patch."""
    for name, hooks in vars(nn.modules.module).items():
        if replicas.holds_hooks(name) and isinstance(hooks, dict):
            yield Route((nn.modules.module, hooks), f"torch.nn.modules.module.{name}")
    for route in routes:
        if isinstance(route.end, Globals):
            yield from patchable(route.end)


def _copied_for_each_replica(model: nn.Module, routes: Sequence[Route]) -> set[int]:
    """The ids of the modules and of their registries, but for modules that a replica can reach in the original."""
    registries = {id(vars(module).get(name)) for module in model.modules() for name in replicas.REGISTRIES}
    holders = (route.end for route in routes if id(route.end) not in registries)
    held = chain.from_iterable((contents_of(holder) or {}).values() for holder in holders)
    originals = {id(each.__self__ if isinstance(each, MethodType) else each) for each in held}
    return registries | ({id(module) for module in model.modules()} - originals)


class Point(NamedTuple):
    """A moment in a replica's pass, which is the same from run to run and from replica to replica."""

    code: CodeType | None
    line: int
    visit: int  # how often the pass has come to this line
    calls: int  # into torch, since it came


class Write(NamedTuple):
    replica: int
    spot: Spot
    changes: dict[SharedObject, list[Any]]  # the keys that were written in each
    before: Point  # the last one at which it had not been made
    after: Point  # the first one at which it had

    def touches(self, identities: Collection[Hashable]) -> bool:
        return any(each.identity in identities for each in self.changes)


class WriteWatcher:
    """Tells which shared objects have changed since it was last asked."""

    def __init__(self, shared: Shared) -> None:
        self.writes: list[Write] = []
        self._shared = shared
        self._tensors: dict[SharedObject, list[Any]] = {}
        # Nearly all are empty tables of hooks, and one pass in C shows that they still are.
        self._empty: dict[SharedObject, Collection[Any]] = {}
        self._views: dict[Hashable, Collection[Any]] = {}
        self._viewed: dict[SharedObject, Any] = {}  # the latest reading of each
        self._unviewed: dict[SharedObject, Any] = {}
        for each in shared.objects:
            view = each.live_values() if isinstance(each, Container) else None
            if view is None:
                self._unviewed[each] = each.read()
            elif view:
                self._view(each, view, each.read())
            else:
                self._empty[each] = view
        self._empty_views = list(self._empty.values())
        self._outline = self._outlined()

    def _view(self, each: SharedObject, view: Collection[Any], reading: Any) -> None:
        holder = each.route.end
        self._views[id(holder.namespace if isinstance(holder, Globals) else holder)] = view
        self._viewed[each] = reading

    def _outlined(self) -> tuple[list[int], list[Any]]:
        return list(map(len, self._views.values())), list(chain.from_iterable(self._views.values()))

    def note_tensor(self, tensor: Tensor) -> None:
        """An operator is about to write to a tensor that was there before the call."""
        storage = modes.storage_of(tensor)
        if storage is not None and id(storage) not in self._shared.replicated:
            self._tensors[Storage(Route((storage,), self._shared.tensor_names.get(id(storage), "")))] = [None]

    def note_rebinding(self, tensor: Tensor) -> None:
        """A tensor's `.data` is about to be assigned."""
        if (name := self._shared.tensor_names.get(id(tensor))) is not None:
            self._tensors[TensorData(Route((tensor,), name))] = [None]

    def changes(self) -> dict[SharedObject, list[Any]]:
        """The objects that have been written, each with its keys."""
        found, self._tensors = self._tensors, {}
        found |= _read_again(self._unviewed)
        if any(self._empty_views):
            for each in [each for each, view in self._empty.items() if view]:
                self._view(each, self._empty.pop(each), {})
            self._empty_views = list(self._empty.values())
        (old_lengths, old_values), self._outline = self._outline, self._outlined()
        lengths, values = self._outline
        if lengths != old_lengths or any(map(operator.is_not, values, old_values)):
            found |= _read_again(self._viewed)
        return found


def _read_again(readings: dict[SharedObject, Any]) -> dict[SharedObject, list[Any]]:
    """Bring the readings up to date, and return the keys that have changed in each."""
    found = {}
    for each, before in readings.items():
        readings[each] = each.read()
        if keys := each.changes(before, readings[each]):
            found[each] = keys
    return found
