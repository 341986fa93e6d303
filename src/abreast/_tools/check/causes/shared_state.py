"""Findings for writes to an object that all replicas share: for what they leave in it, and for a race."""

import dis
from collections.abc import Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any

from torch import nn

from abreast._tools.check.causes.from_trials import OR_RUN
from abreast._tools.check.findings import Finding, Kind
from abreast._tools.check.replay.argument_repairs import nodes
from abreast._tools.check.replay.closeness import is_close
from abreast._tools.check.replay.reachable_objects import Globals, Route, has_attributes, identity_of
from abreast._tools.check.replay.shared_objects import Write
from abreast._tools.check.replay.snapshot import Contents, changed_keys, reaches
from abreast._tools.check.replay.source_spots import Spot, finding
from abreast._tools.check.replay.trial import Trial
from abreast._torch import replicas


def leftovers(trial: Trial) -> Iterator[tuple[Route, list[Any]]]:
    """The shared objects that the replicas leave otherwise than one device does, each with the keys that differ."""
    private = {each.identity for each in trial.options.private}
    for index, theirs in trial.effects_of_replicas.containers.items():
        route, before = trial.call.snapshot.held[index]
        wanted = trial.effects_alone.containers.get(index, before)
        keys = changed_keys(theirs, wanted)
        differing = [key for key in keys if not is_close(theirs.get(key), wanted.get(key), trial.tolerance)]
        if not differing or identity_of(route.end) in private or _is_cache(route, theirs, wanted, differing):
            continue
        if not _is_log([theirs.get(key) for key in differing], index in trial.unrepeatable):
            yield route, differing


def _is_log(values: list[Any], is_unrepeatable: bool) -> bool:
    """Messages are no part of a result, and nor are numbers that one device does not repeat either, such as times."""
    kinds = (str, int, float) if is_unrepeatable else (str,)
    return all(isinstance(each, (*kinds, list, tuple, dict)) for _, each in nodes(values))


def _is_cache(route: Route, theirs: Contents, wanted: Contents, differing: list[Any]) -> bool:
    """A cache by card or by shape has other entries after the replicas than after one device, but no wrong one."""
    if _holds_hooks(route):  # each has a new key
        return len(theirs) == len(wanted)
    has_no_wrong_entry = not any(key in theirs and key in wanted for key in differing)
    if isinstance(route.end, list):
        return has_no_wrong_entry and len(theirs) < len(wanted)
    return isinstance(route.end, dict) and (theirs.keys() > wanted.keys() or has_no_wrong_entry)


def _holds_hooks(route: Route) -> bool:
    is_of_module = len(route.values) > 1 and isinstance(route.values[-2], nn.Module | ModuleType)
    return is_of_module and replicas.holds_hooks(route.text.rpartition(".")[2])


def _name(route: Route, key: Any) -> str:
    """What the user's code calls the object at the end of `route`, or the variable or attribute `key` of it."""
    holder, owner = route.end, route.values[0]
    if isinstance(holder, Globals):
        return str(key)
    if isinstance(holder, type | FunctionType):
        return f"{holder.__name__}.{key}"
    if isinstance(owner, nn.Module) and not route.passes(Globals, CellType):
        return f"self.{_attribute(route, key)}"
    return route.text.rpartition(" -> ")[2]


def _attribute(route: Route, key: Any) -> Any:
    """The attribute by which a route leaves the module that it starts at."""
    owner, *others = route.values
    return next((name for name, value in vars(owner).items() if others and value is others[0]), key)


def of_leftovers(trial: Trial) -> Iterator[Finding]:
    """Replicas write to one and the same list, dict or variable, each with its own shard."""
    for route, keys in leftovers(trial):
        name = _name(route, keys[0])
        if (spot := _hook_that_writes(trial, route)) is not None:
            name = name if isinstance(route.end, Globals) else route.text.rpartition(" -> ")[2]
            why = (
                f"It runs once in each replica, so `{name}` ends up with one shard, or all of them in any order, "
                "on any card."
            )
            fix = f"return the tensor from forward, so that it is joined. {OR_RUN}"
            yield finding(Kind.HOOK_SEES_SHARD, spot, name, "this hook sees one shard at a time", why, fix)
            continue
        spot = _writer(trial, route, keys)
        if _holds_hooks(route):
            yield _of_added_hook(spot, name, "Each adds its own, so the layer ends up with more than on one device.")
            continue
        why = (
            "Replicas share it and run at the same time, each with its own shard, so it does not end up as on one "
            "device."
        )
        fix = f"return the value from forward, and store it in the loop. {OR_RUN}"
        yield finding(Kind.SHARED_STATE, spot, name, f"every replica writes to `{name}`", why, fix)


def _hook_that_writes(trial: Trial, route: Route) -> Spot | None:
    """Where the hook was registered that leads to the end of `route`, if one does."""
    hooks = [hook for module in trial.call.model.modules() for hook in replicas.hooks_of(module)]
    writers = [each for each in hooks if any(each is value for value in route.values)]
    if not writers and not _holds_hooks(route):
        writers = [each for each in hooks if reaches(each, route.end)]
    return next(filter(None, map(trial.call.examiner.origins.registered, writers)), None)


def _writer(trial: Trial, route: Route, keys: list[Any]) -> Spot:
    """The line that last wrote these keys, or the best guess if the write was not seen, as one in backward is not."""
    identity = identity_of(route.end)
    seen = [
        (set(written).isdisjoint(keys), write.spot)
        for write in trial.watcher.writes
        for each, written in write.changes.items()
        if each.identity == identity
    ]
    if seen:
        return min(reversed(seen), key=lambda pair: pair[0])[1]
    name = _name(route, keys[0])
    if functions := [each.__code__ for each in route.values if isinstance(each, FunctionType)]:
        uses = [each for each in dis.get_instructions(functions[-1]) if each.argval == name and each.positions]
        if uses and uses[0].positions and uses[0].positions.lineno:
            return Spot(functions[-1], uses[0].offset, uses[0].positions.lineno)
        return Spot.defining(functions[-1])
    if isinstance(owner := route.values[0], nn.Module):
        return trial.call.examiner.origins.made(owner, _attribute(route, keys[0])) or trial.call.spot
    return trial.call.spot


def of_race(write: Write, failure: str | None) -> Finding:
    """Another replica has been seen to meet this write, and then to fail or to give another result."""
    written, keys = next(iter(write.changes.items()))
    name = _name(written.route, keys[0])
    if keys != [None] and has_attributes(written.route.end) and not isinstance(written.route.end, dict | list | set):
        name = name if name.endswith(f".{keys[0]}") else f"{name}.{keys[0]}"
    effect = f"it fails with {failure}" if failure else "the result is not one device's, and there is no error."
    if _holds_hooks(written.route):
        return _of_added_hook(write.spot, name, f"They run at the same time. When one runs another's hook, {effect}")
    message = f"this writes to {f'`{name}`' if name else 'a tensor'}, which all replicas share"
    why = f"They run at the same time. When one meets what another has written, {effect}"
    fix = f"pass the value on as an argument, or assign it to `self`, which is each replica's own. {OR_RUN}"
    if keys == [None]:
        fix = f"leave it as it is, and work on a copy or pass the value on as an argument. {OR_RUN}"
    return finding(Kind.SHARED_STATE, write.spot, name or None, message, why, fix)


def _of_added_hook(spot: Spot, name: str, why: str) -> Finding:
    fix = f"call the layer and then the hook's code, or register the hook once, before the call. {OR_RUN}"
    return finding(Kind.SHARED_STATE, spot, name, "this changes a layer's hooks, which all replicas share", why, fix)
