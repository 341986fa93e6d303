"""Replicas that run one after another hide a write that forward undoes, or that it reads back before it returns.

So the call is run again with one replica paused beside the write, while another runs. Most writes to shared objects
are harmless, as to a cache or a log. One is reported only if the result then changes, and changes again when each
replica is given its own contents for that object.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from abreast._tools.check.causes import shared_state
from abreast._tools.check.findings import Finding, Kind
from abreast._tools.check.replay.argument_repairs import mapped
from abreast._tools.check.replay.closeness import is_close
from abreast._tools.check.replay.reachable_objects import identity_of
from abreast._tools.check.replay.shared_objects import SharedObject, Write
from abreast._tools.check.replay.trial import Trial
from abreast._tools.check.replay.turns import Pause

_WRITES_PER_LINE = 2  # of one call: a helper may both set a flag and restore it
_CALLS_PER_LINE = 2  # weights that start at zero may hide a difference in the first
_MOST_WRITES = 16  # in one call


class Result(NamedTuple):
    failure: str | None
    values: Any  # the replicas' outputs, and the gradients
    draws: dict[int, int]
    tolerance: float

    def differs_from(self, other: "Result") -> bool:
        if self.failure or other.failure:
            return not (self.failure and other.failure)
        # Whoever fills a cache with random numbers draws more often, and its later draws are others.
        return self.draws == other.draws and not is_close(self.values, other.values, 10 * self.tolerance)


class Races:
    """The search for races in one line's calls of one wrapper."""

    def __init__(self) -> None:
        self._tried: Counter[Hashable] = Counter()
        self._found: list[Finding] = []
        self.reported: dict[Hashable, SharedObject] = {}  # by identity, which lasts as long as they do

    def behind_failure(self, trial: Trial) -> list[SharedObject]:
        """Report the write by which one replica has made a later one fail, and return the objects written."""
        if not (failure := _failure(trial)):
            return []
        for write in self._untried(trial, "failure"):
            if not _experiment(trial, (), list(write.changes)).failure:
                self._report(trial, write, failure)
                return list(write.changes)
        return []

    def search(self, trial: Trial) -> bool:
        """Report the writes that another order of the replicas shows to matter. Return whether the model was run."""
        if _failure(trial) or len(trial.passes) < 2 or not trial.watcher.writes:
            return False
        # These have their findings, and must not be taken for the effects of other writes.
        known = {identity_of(route.end) for route, _ in shared_state.leftovers(trial)}
        known |= self.reported.keys()
        private = {each.identity: each for write in trial.watcher.writes for each in write.changes}
        private = {identity: each for identity, each in private.items() if identity in known}
        writes = [each for each in self._untried(trial, tuple(trial.rows)) if not each.touches(private)]
        if not writes:
            return False
        in_order = _experiment(trial, (), [*private.values()])
        for write, pauses in _orders(writes, trial.watcher.writes):
            if write.touches(private):
                continue
            result = _experiment(trial, pauses, [*private.values()])
            if not result.differs_from(in_order):
                continue
            if in_order.differs_from(_experiment(trial, (), [*private.values()])):
                break  # it differs from run to run anyway
            if result.differs_from(_experiment(trial, pauses, [*private.values(), *write.changes])):
                self._report(trial, write, result.failure)
                private |= {each.identity: each for each in write.changes}
        return True

    def explains(self, found: Finding) -> bool:
        """Whether a tensor is on the wrong card only because a write that has been reported left it there."""
        return found.kind is Kind.UNREGISTERED_TENSOR and any(
            f"{each.attribute}.".startswith(f"self.{found.attribute}.")
            or (each.file, each.line) == (found.file, found.line)
            for each in self._found
        )

    def _untried(self, trial: Trial, purpose: Hashable) -> list[Write]:
        writes: list[Write] = []
        counts: Counter[Hashable] = Counter()
        first_writers: dict[Hashable, int] = {}
        for write in trial.watcher.writes:
            is_first_writer = first_writers.setdefault(write.spot, write.replica) == write.replica
            is_wanted = counts[write.spot] < _WRITES_PER_LINE and self._tried[write.spot, purpose] < _CALLS_PER_LINE
            if is_first_writer and is_wanted and len(writes) < _MOST_WRITES:
                counts[write.spot] += 1
                writes.append(write)
        self._tried.update((spot, purpose) for spot in counts)
        return writes

    def _report(self, trial: Trial, write: Write, failure: str | None) -> None:
        self._found.append(shared_state.of_race(write, failure))
        self.reported |= {each.identity: each for each in write.changes}
        trial.call.examiner.findings.add(self._found[-1])


def _orders(writes: Sequence[Write], all_writes: Sequence[Write]) -> Iterator[tuple[Write, tuple[Pause, ...]]]:
    """The orders of two replicas in which each write is likeliest to be met."""
    for write in writes:
        other = 0 if write.replica else 1
        # The other runs from start to end while the write stands.
        yield write, (Pause(write.replica, write.after), Pause(other, None))
        # Both make the write before either goes on, so that one pops what the other has pushed.
        yield write, (Pause(write.replica, write.after), Pause(other, write.after))
        # The other runs just before the write is undone, and overwrites what a hook has kept.
        written = {each.identity for each in write.changes}
        later = all_writes[all_writes.index(write) + 1 :]
        undoing = next((each for each in later if each.replica == write.replica and each.touches(written)), None)
        if undoing is not None and undoing.before != write.after:
            yield write, (Pause(write.replica, undoing.before), Pause(other, None))


def _experiment(trial: Trial, pauses: tuple[Pause, ...], private: Sequence[SharedObject]) -> Result:
    """Run the replicas of `trial` again in this order, and leave what they write as it was."""
    options = trial.options._replace(is_traced=False, with_gradients=True, pauses=pauses)
    written = {each.identity: each for write in trial.watcher.writes for each in write.changes}
    before = [(each, each.read()) for each in written.values()]
    again = Trial(trial.call, options._replace(private=(*options.private, *private))).run_replicas()
    for each, contents in before:
        each.write(contents)
    outputs = mapped(again.returned, lambda _, each: each.detach().clone() if isinstance(each, Tensor) else each)
    result = Result(_failure(again), (outputs, again.gradients), again.draws.counts, again.tolerance)
    vars(again).clear()  # it refers to itself, and holds the activations
    return result


def _failure(trial: Trial) -> str | None:
    if trial.strays:
        return "a RuntimeError, as tensors of two cards meet."
    return trial.crash if trial.returned is None else None
