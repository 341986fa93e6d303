"""What `forward` leaves behind on replicas and on their copies of tensors, which are thrown away."""

from collections.abc import Container, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from abreast._base.frames import in_users_code
from abreast._base.patching import patched
from abreast._tools.check.findings import Finding, Kind
from abreast._tools.check.replay.argument_repairs import nodes
from abreast._tools.check.replay.closeness import is_close
from abreast._tools.check.replay.origins import Origins
from abreast._tools.check.replay.snapshot import ABSENT, changed_keys, elements, put
from abreast._tools.check.replay.source_spots import Findings, Spot, finding, frames
from abreast._torch import modes, replicas

if TYPE_CHECKING:
    from abreast._tools.check.replay.forward_pass import Current
    from abreast._tools.check.replay.trial import Trial


class Assignment(NamedTuple):
    """Made by `forward` on one device, and by no replica on the original."""

    module: nn.Module
    name: str
    mapping: dict[str, Any]  # the module's attributes, or its buffers
    stale: Any  # what DataParallel would have left there
    fresh: Any
    spot: Spot

    @property
    def stands(self) -> bool:
        """The program has not assigned it again itself."""
        return self.mapping.get(self.name, ABSENT) is self.fresh

    def lost(self, consequence: str) -> Finding:
        return finding(
            Kind.LOST_STATE,
            self.spot,
            self.name,
            f"`self.{self.name}` is assigned on a replica, and lost with it",
            f"Replicas are made anew for every call, and the original keeps its old value. {consequence}",
            f"return the value from forward, or update `model.module.{self.name}` in the loop. "
            "`abreast run` needs no change here.",
        )


class LostState:
    """Losing an assignment is harmless for a cache or a scratch value, so it is reported only once it is missed."""

    def __init__(self, findings: Findings, origins: Origins, current: "Current", stack: ExitStack) -> None:
        self._findings, self._origins, self._current, self._stack = findings, origins, current, stack
        self._assignments: dict[tuple[int, str], Assignment] = {}
        self._reported: set[tuple[int, str]] = set()
        self._is_watching = False

    def of(self, model: nn.Module) -> list[Assignment]:
        inside = set(map(id, model.modules())) if self._assignments else ()
        return [each for each in self._assignments.values() if id(each.module) in inside and each.stands]

    @contextmanager
    def forgotten(self, model: nn.Module) -> Iterator[None]:
        """The model as DataParallel would have left it."""
        assignments = self.of(model)
        for each in assignments:
            put(each.mapping, each.name, each.stale)
        try:
            yield
        finally:
            for each in assignments:
                if each.mapping.get(each.name, ABSENT) is each.stale:
                    put(each.mapping, each.name, each.fresh)

    def drop_reported(self, model: nn.Module) -> None:
        """From now on one device loses these too, so that they cause no further difference."""
        for each in self.of(model):
            if (id(each.module), each.name) in self._reported:
                put(each.mapping, each.name, each.stale)

    def report(self, assignments: list[Assignment], consequence: str) -> None:
        for each in assignments:
            self._findings.add(each.lost(consequence))
            self._reported.add((id(each.module), each.name))

    def note(self, trial: "Trial") -> None:
        mappings: dict[int, tuple[nn.Module, Any]] = {}
        for module in trial.call.model.modules():
            mappings[id(module)] = module, vars(module)
            mappings |= {id(each): (module, each) for each in map(vars(module).get, replicas.REGISTRIES)}
        for index, after in trial.effects_alone.containers.items():
            held = trial.call.snapshot.held[index]
            if id(held.route.end) not in mappings or index in trial.effects_of_replicas.containers:
                continue
            module, mapping = mappings[id(held.route.end)]
            for name in changed_keys(held.before, after):
                old, new = held.before.get(name, ABSENT), after.get(name, ABSENT)
                known = self._assignments.get((id(module), name))
                stale = known.stale if known and known.fresh is old else old
                if name == "training" or (not isinstance(new, Tensor) and is_close(new, stale, 0)):
                    continue
                spot = self._origins.made(module, name) or trial.call.spot
                assignment = self._assignments[id(module), name] = Assignment(module, name, mapping, stale, new, spot)
                if mapping is not vars(module) and not is_close(new, stale, 0) and _is_saved(module, name):
                    self.report([assignment], "So checkpoints hold the old one too.")
        if self._assignments and not self._is_watching:
            self._watch_reads()

    def _watch_reads(self) -> None:
        def read(module: nn.Module, name: str) -> Any:
            assignment = self._assignments.get((id(module), name))
            if assignment is not None and not self._current.is_checking and assignment.stands:
                frame = next(frames())
                if in_users_code(frame):
                    self.report([assignment], f"That is what {Spot.of(frame)} reads.")
            return object.__getattribute__(module, name)

        self._is_watching = True
        self._stack.enter_context(patched(nn.Module, __getattribute__=read))


def _is_saved(module: nn.Module, name: str) -> bool:
    return any(key.partition(".")[0] == name for key in module.state_dict())


def of_filled_arguments(trial: "Trial") -> Iterator[tuple[Tensor, Finding]]:
    """Tensors that forward puts into a container that it was given and does not return, each with its finding."""
    arguments, returned = trial.call.arguments, {id(each) for _, each in nodes(trial.output)}
    paths = {id(value): path for path, value in arguments.at.items()}
    for index, after in trial.effects_alone.containers.items():
        held = trial.call.snapshot.held[index]
        if id(held.route.end) in paths and index not in trial.effects_of_replicas.containers:
            container = arguments.name(paths[id(held.route.end)])
            for key in changed_keys(held.before, after):
                if isinstance(value := after.get(key), Tensor) and id(value) not in returned:
                    name = f"{container}[{key!r}]"
                    why = f"Each replica fills in a copy of `{container}`, and the caller's stays as it was."
                    fix = f"return `{container}` from forward, and read the result."
                    yield (
                        value,
                        finding(
                            Kind.LOST_STATE, trial.call.spot, name, f"`{name}` is set in a replica, and lost", why, fix
                        ),
                    )


def of_rebound_tensors(trial: "Trial") -> Iterator[Finding]:
    for key, rebound in trial.call.snapshot.rebound.items():
        theirs = trial.effects_of_replicas.rebound.get(key, rebound.before)
        if rebound.spot is not None and not is_close(theirs, trial.effects_alone.rebound.get(key), trial.tolerance):
            name = trial.call.weights[key]
            why = "Replicas hold other tensors than the original, but for the first one's buffers."
            fix = "assign it in the loop, before or after the call. `abreast run` needs no change here."
            message = f"the new `.data` of `{name}` is not kept as on one device"
            yield finding(Kind.LOST_STATE, rebound.spot, name, message, why, fix)


def of_written_tensors(trial: "Trial", reported: Container[Hashable]) -> Iterator[tuple[Tensor | None, Finding]]:
    """Each finding comes with the argument that was written, if it is one, since it matters only if that is read.

    `reported` has the ids of the storages that have a finding already.
    """
    model, arguments = trial.call.model, trial.call.arguments
    names = {id(modes.storage_of(each)): name for name, each in (*model.named_parameters(), *model.named_buffers())}
    paths = {id(modes.storage_of(each)): path for path, each in arguments.tensors.items()}
    gradients = {id(modes.storage_of(each.grad)) for each in model.parameters() if each.grad is not None}
    for key, written in trial.call.snapshot.written.items():
        before = elements(written.tensor, written.before)
        theirs, wanted = (each.tensors.get(key, before) for each in (trial.effects_of_replicas, trial.effects_alone))
        if written.spot is None or key in reported or is_close(theirs, wanted, trial.tolerance):
            continue
        if key in paths:
            name = arguments.name(paths[key])
            message = f"this writes to `{name}`, and the caller sees only the first shard's rows change"
            why, fix = "The other replicas write to copies.", f"return the new `{name}`, or change it before the call."
            yield arguments.tensors[paths[key]], finding(Kind.LOST_STATE, written.spot, name, message, why, fix)
        elif key in gradients:
            why = "Each replica's own loss adds to the weights' gradients, and a sum of the shards' means is no mean."
            fix = "return the loss, and call `backward()` in the loop. `abreast run` needs no change here."
            message = "`backward()` inside forward runs once for each shard"
            yield None, finding(Kind.GRADIENT_PER_SHARD, written.spot, None, message, why, fix)
        elif not trial.is_random or key in names:
            message = f"{f'`{names[key]}`' if key in names else 'this tensor'} is updated from one shard"
            why = (
                "Only the first replica shares its tensors with the original. The others write to copies, which "
                "are thrown away."
            )
            fix = "return what the update needs, and apply it after the call. `abreast run` needs no change here."
            yield None, finding(Kind.BUFFER_PER_SHARD, written.spot, names.get(key), message, why, fix)
