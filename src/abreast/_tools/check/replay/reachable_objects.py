"""The Python objects that a model can reach, and the way to each."""

import dis
import functools
import sys
from collections import UserDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.data import Dataset

from abreast._base.frames import is_users

MOST_ITEMS = 2000  # a longer container is data, not structure
_DEEPEST = 10


class Route(NamedTuple):
    """The values passed on the way, ending with the one reached."""

    values: tuple[Any, ...]
    text: str

    @property
    def end(self) -> Any:
        return self.values[-1]

    def passes(self, *kinds: type) -> bool:
        return any(isinstance(value, kinds) for value in self.values)


class Globals(NamedTuple):
    """The global variables that one function names."""

    namespace: dict[str, Any]
    code: CodeType


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    return frozenset(code.co_names).union(*(names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return is_users(file, kind.__module__) if file else kind.__module__.partition(".")[0] not in _BUILT_IN


_BUILT_IN = {*sys.stdlib_module_names, "torch", "numpy"}


def has_attributes(value: Any) -> bool:
    opaque = (Tensor, type, ModuleType, FunctionType, MethodType, Dataset)
    return hasattr(value, "__dict__") and not isinstance(value, opaque)


def is_own_object(value: Any) -> bool:
    """Whether its attributes are the program's state, and not a library's, such as a logger's queue."""
    return isinstance(value, nn.Module | SimpleNamespace | UserDict) or is_users_class(type(value))


def slots_of(value: Any) -> tuple[str, ...]:
    """The attributes of an object that the user's classes keep in `__slots__`."""
    own = [vars(base) for base in type(value).__mro__ if "__slots__" in vars(base) and is_users_class(base)]
    return tuple(name for each in own for name, value in each.items() if isinstance(value, MemberDescriptorType))


def is_users_definition(value: Any) -> bool:
    """Whether this is a class or a function of the user's, whose attributes are variables like any other."""
    if isinstance(value, FunctionType):
        return is_users(value.__code__.co_filename)
    return isinstance(value, type) and is_users_class(value)


def attributes_of(value: Any) -> dict[str, Any]:
    """What an object, a class or a function holds itself, without what it inherits."""
    if isinstance(value, type):
        return {name: each for name, each in vars(value).items() if callable(each) or not name.startswith("__")}
    slots = {name: getattr(value, name) for name in slots_of(value) if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **slots}


def _definitions(value: Any) -> Iterable[tuple[str, Any]]:
    """The steps from a value to the user's classes and Python modules, and on to what they define."""
    if isinstance(value, Globals):
        modules = [(name, value.namespace.get(name)) for name in names_in(value.code)]
        return [
            (f" -> {name}", Globals(vars(module), value.code))
            for name, module in modules
            if isinstance(module, ModuleType) and is_users(vars(module).get("__file__") or "<frozen>")
        ]
    if isinstance(value, staticmethod | classmethod):
        return [("", value.__func__)]
    if isinstance(value, property):
        return [("", value.fget), ("", value.fset)]
    own = attributes_of(value).items() if is_users_definition(value) else ()
    kinds = filter(is_users_class, (value if isinstance(value, type) else type(value)).__mro__)
    return [*((f".{name}", each) for name, each in own), *((f" -> {kind.__name__}", kind) for kind in kinds)]


def _children(value: Any, enters: Callable[[Any], bool]) -> Iterable[tuple[str, Any]]:
    if isinstance(value, Globals):
        return [(f" -> {name}", value.namespace[name]) for name in names_in(value.code) if name in value.namespace]
    if isinstance(value, dict | list | tuple | deque) and len(value) > MOST_ITEMS:
        return []
    if isinstance(value, dict):
        return [(f"[{key!r}]", each) for key, each in list(value.items())]
    if isinstance(value, list | tuple | deque):
        return [(f"[{index}]", each) for index, each in enumerate(value)]
    if isinstance(value, functools.partial):
        return [("", each) for each in (value.func, *value.args, *value.keywords.values())]
    if isinstance(value, CellType):
        try:
            return [("", value.cell_contents)]
        except ValueError:  # not yet assigned
            return []
    if not enters(value):
        return []
    if isinstance(value, MethodType):
        return [("", value.__self__), ("", value.__func__)]
    if isinstance(value, FunctionType):
        code = value.__code__
        cells = [(f" -> {name}", cell) for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True)]
        found: list[tuple[str, Any]] = [*cells, ("", value.__defaults__), ("", value.__kwdefaults__)]
        return [*found, ("", Globals(value.__globals__, code))] if is_users(code.co_filename) else found
    if has_attributes(value) or slots_of(value):
        return [(f".{name}", each) for name, each in attributes_of(value).items()]
    return []


@functools.lru_cache(maxsize=4096)
def _attributes_set_in(code: CodeType) -> frozenset[str]:
    own = frozenset(each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR")
    return own.union(*(_attributes_set_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def patchable(variables: Globals) -> Iterator[Route]:
    """The Python modules and classes, libraries' too, that a function names and whose attributes it may assign."""
    names, assigned = names_in(variables.code), _attributes_set_in(variables.code)
    namespaces: list[Mapping[str, Any]] = [variables.namespace] if assigned else []
    seen: set[int] = set()
    while namespaces:
        for value in map(namespaces.pop().get, names):
            if isinstance(value, ModuleType | type) and id(value) not in seen:
                seen.add(id(value))
                namespaces.append(vars(value))
                if not assigned.isdisjoint(vars(value)):
                    holder = value if isinstance(value, type) else Globals(vars(value), variables.code)
                    yield Route((holder,), value.__name__)


def identity_of(value: Any) -> Hashable:
    """What tells one reachable value from another. `Globals` are made anew each time that they are reached."""
    return (id(value.namespace), id(value.code)) if isinstance(value, Globals) else id(value)


def reachable(
    roots: Iterable[tuple[str, Any]], enters: Callable[[Any], bool], *, through_definitions: bool = False
) -> Iterator[Route]:
    """Each value once, by its shortest route. `enters` says which functions and objects to look into."""
    queue = deque(Route((value,), text) for text, value in roots)
    seen: dict[Hashable, Any] = {}
    while queue:
        route = queue.popleft()
        if (identity := identity_of(route.end)) in seen:
            continue
        seen[identity] = route.end
        yield route
        if len(route.values) < _DEEPEST:
            definitions = _definitions(route.end) if through_definitions else ()
            queue.extend(
                Route((*route.values, child), route.text + step)
                for step, child in (*_children(route.end, enters), *definitions)
                if not isinstance(child, int | float | str | None)
            )
