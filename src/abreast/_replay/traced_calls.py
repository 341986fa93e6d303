"""The calls of one module for which one trace holds. It decides, call by call, whether to check, record or replay."""

import enum
import math
import statistics
import sys
import time
import traceback
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._base.caches import RecentlyUsed
from abreast._base.errors import is_out_of_memory
from abreast._base.frames import user_line
from abreast._base.order import ORDER
from abreast._base.patching import patched
from abreast._base.pure_graph import PureGraph
from abreast._comm.stream import FollowerLost
from abreast._replay.budget import STEP_FOR_FORWARD
from abreast._replay.fingerprint import Fingerprint, Fingerprinting
from abreast._replay.gradient_buffers import Copying, GradientBuffers
from abreast._replay.program import Unrecordable, reason_for
from abreast._replay.recording import Backward, DiffersFromPython, Given, Recording
from abreast._replay.replayed_call import Obstacle, ReplayedCall
from abreast._replay.surroundings import Surroundings
from abreast._replay.values import description_of, in_rows_or_plain
from abreast._replay.weights import Weights, are_cut, whereabouts
from abreast._split.tally import Tally
from abreast._torch.holders import storage_ids

if TYPE_CHECKING:
    from abreast._replay.calls import Calls

_MOST_SHAPES = 512
_MOST_MOVES = 8  # of the weights, in a row
_MOST_BACKWARDS = 4  # that are recorded for one shape
_TRIES = 2  # of a check against the real Python
_RECORDING_FOR_CALL = 20  # the time to make a recording, as a multiple of that of a slow call
_USES_TO_JUDGE = 8
FIRST_RECHECK, FIRST_RECHECK_IN_TESTS, _MOST_BETWEEN_RECHECKS = 512, 8, 8192  # replays


class Way(enum.Enum):
    OTHER_TRACE = enum.auto()  # this one has assumed another branch
    AS_WRITTEN = enum.auto()
    CHECKED = enum.auto()  # as written, for its fingerprint


class Declined(Exception):
    """Raised in place of the graph, and so before the call has had any effect."""

    def __init__(self, way: Way, inputs: Sequence[Any] = ()) -> None:
        self.way, self.inputs = way, inputs


@dataclass
class _Shape:
    """What is known of the calls whose passing inputs and surroundings are alike."""

    calls: int = 0
    takes_branches: bool | None = None  # where only shapes decide them
    python: Fingerprint | None = None
    tally: Tally = field(default_factory=Tally)
    mismatches: int = 0
    recordings: dict[Backward | None, Recording] = field(default_factory=dict)
    backward: Backward | None = None  # that is expected next
    slow_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    uses: int = 0
    saved_seconds: float = 0
    is_slower: bool = False
    is_fused: bool = False


class TracedCalls:
    def __init__(self, owner: "Calls", trace: PureGraph, *, is_rechecked: bool) -> None:
        self.trace: Any = trace
        self.replays = 0
        self._owner, self._session, self._replay = owner, owner.replay.session, owner.replay
        self.written: set[int] = set()  # the places of the inputs that its calls write to
        self._unsteady: set[int] = set()  # what the module holds, and yet replaces from call to call
        self._moves = 0
        first_recheck = FIRST_RECHECK_IN_TESTS if owner.budget.is_unlimited else FIRST_RECHECK
        self._next_check = first_recheck if is_rechecked else math.inf
        self._latest = _Shape()
        self.forget()

    def forget(self) -> None:
        """Drop the recordings, and all that they were made for."""
        self._weights: Weights | None = None
        self._shapes: RecentlyUsed[_Shape] = RecentlyUsed(_MOST_SHAPES)

    def note_slow_call(self, seconds: float) -> None:
        self._latest.slow_seconds.append(seconds)

    def in_place_of_graph(self, *inputs: Any) -> Sequence[Any]:
        """Replay the call, or raise Declined."""
        try:
            shape, passing = self._shape_of(inputs)
            shape.calls += 1
            if not self._takes_branches(shape, inputs):
                raise Declined(Way.OTHER_TRACE)
            if shape.is_slower or not (shape.recordings or self._may_record(shape)):
                raise Declined(Way.AS_WRITTEN)
            if shape.python is None or self.replays >= self._next_check:
                raise Declined(Way.CHECKED, inputs)
            with ORDER:
                results = self._replayed(shape, inputs, passing)
        except Unrecordable as why:
            self._owner.refuse(str(why))
            raise Declined(Way.AS_WRITTEN) from None
        return results if self.trace.finish is None else self.trace.finish(inputs, results)

    # Which recording serves

    def _shape_of(self, inputs: Sequence[Any]) -> tuple[_Shape, list[Any]]:
        """Also returns the passing inputs, with any pending sum added up."""
        if self._session.gradients.shares is not None and not are_cut(inputs):
            raise Declined(Way.AS_WRITTEN)
        weights = self._weights
        if weights is None or whereabouts(weights.memories_of(inputs)) != weights.whereabouts:
            weights = self._bind(inputs)
        passing = [in_rows_or_plain(each) if isinstance(each, Tensor) else each for each in weights.passing_of(inputs)]
        followers = self._session.devices.followers
        axes_and_sums = self._session.sites.changes, followers is not None and followers.keep_gradients
        key: Hashable = (*map(description_of, passing), Surroundings.now(), axes_and_sums)
        self._latest = self._shapes.find(key) or self._shapes.keep(key, _Shape())
        return self._latest, passing

    def _bind(self, inputs: Sequence[Any]) -> Weights:
        if (old := self._weights) is not None:
            self._moves += 1
            if self._moves > _MOST_MOVES:
                raise Unrecordable("its weights, or the inputs that it writes, move in every call")
            now = zip(old.places, *whereabouts(old.memories_of(inputs)), *old.whereabouts, strict=True)
            self._unsteady |= {place for place, *where in now if where[:2] != where[2:]}
        self.forget()

        def stays(at: int) -> bool:
            is_held = not self.trace.is_argument[at] and at not in self._unsteady
            is_plain = _torch.plain_storage(inputs[at]) is not None
            return at in self.written or isinstance(inputs[at], nn.Parameter) or (is_held and is_plain)

        places = [at for at, each in enumerate(inputs) if isinstance(each, Tensor) and stays(at)]
        if any(inputs[at].grad_fn is not None for at in self.written):
            raise Unrecordable("it writes to an input that has a gradient")
        self._weights = Weights(inputs, places, sorted(self.written), self._session.devices.followers)
        return self._weights

    def _takes_branches(self, shape: _Shape, inputs: Sequence[Any]) -> bool:
        """Whether the tensors that Python tests come out as the trace has assumed."""
        if not self.trace.truths or shape.takes_branches is not None:
            return shape.takes_branches is not False
        tested = [inputs[at] for at in self.trace.tested_inputs]
        try:
            is_taken: bool = list(map(bool, self.trace.tested(*tested))) == self.trace.truths
        except (RuntimeError, IndexError):  # Python may never reach this test, and otherwise raises at its own line
            return False
        if not any(isinstance(each, Tensor) for each in tested):
            shape.takes_branches = is_taken
        return is_taken

    def _may_record(self, shape: _Shape) -> bool:
        budget = self._owner.budget
        if budget.is_unlimited or self._owner.fuses_with is not None:
            return True
        if self._owner.when == "never":
            return False
        seconds = _RECORDING_FOR_CALL * self._owner.slow_seconds
        is_first = not self._owner.has_recorded and self._owner.has_few_shapes  # which its trace has paid for
        return len(shape.slow_seconds) >= 2 and (is_first or budget.allows(seconds, pays_soon=False))

    # Checking

    @property
    def is_rechecking(self) -> bool:
        return bool(self._latest.recordings)

    def checked(self, inputs: Sequence[Any], call: Any) -> Any:
        """Make the call as it is written, and take its fingerprint. Raises if replays have been doing otherwise."""
        followers, tally = self._session.devices.followers, self._session.tally
        with self._owner.budget.spending():
            torch.clear_autocast_cache()  # or a cast of an earlier call would pass for a tensor from nowhere
            tests, python = Fingerprinting(inputs, followers), Fingerprinting(inputs, followers)
            with tests.active():
                list(map(bool, self.trace.tested(*(inputs[at] for at in self.trace.tested_inputs))))
            before = tally.counts()
            with patched(self._session, batches=None), python.active():
                result = call()
            try:
                self._note_check(inputs, python.fingerprint(result), tests.fingerprint(None), tally.since(before))
            except Unrecordable as why:
                self._owner.refuse(str(why))
        return result

    def _note_check(self, inputs: Sequence[Any], python: Fingerprint, tests: Fingerprint, tally: Tally) -> None:
        if not tests.reads <= python.reads:
            raise Unrecordable("it branches on a tensor that it has changed")
        if python.writes_elsewhere:  # which a recording could not undo
            raise Unrecordable("it writes to a tensor that is none of its inputs")
        shape = self._latest
        if python.written.keys() - self.written:
            self.written |= python.written.keys()
            self._weights = None
            slow_seconds, (shape, _) = shape.slow_seconds, self._shape_of(inputs)
            shape.slow_seconds = slow_seconds
        if not shape.recordings:
            shape.python, shape.tally = python, tally
            tally.replayed_work = tally.work or self._owner.work_if_uncounted
        elif all(each.fingerprint.agrees_with(python) for each in shape.recordings.values()):
            shape.mismatches = 0
        else:
            shape.mismatches += 1
            if shape.mismatches < _TRIES:
                return
            self._owner.refuse("its Python has come to differ from its recording")
            raise RuntimeError(
                f"{user_line()}: {self._owner.name} has been replayed, and its Python now runs other operators, with "
                "no change that Dynamo could see. Recent steps may be wrong: run them again with --replay never, and "
                "please report this to abreast."
            )
        if self.replays >= self._next_check:
            self._next_check = self.replays + min(3 * self.replays, _MOST_BETWEEN_RECHECKS)

    # Recording and replaying

    def _replayed(self, shape: _Shape, inputs: Sequence[Any], passing: list[Any]) -> Sequence[Any]:
        start, weights, replay = time.perf_counter(), self._weights, self._replay
        assert weights is not None
        given = Given.of(inputs, weights, passing)
        buffers = self._owner.free_buffers(weights, inputs)
        if buffers is None or self._has_written_alias(weights, given):
            raise Declined(Way.AS_WRITTEN)
        recording, name = shape.recordings.get(shape.backward), None
        if recording is not None and not recording.are_outputs_alike and _torch.have_hooks(weights.of(inputs)):
            raise Declined(Way.AS_WRITTEN)  # the hook of a weight that no used output needs would be called with None
        if recording is not None and recording.may_be_captured:
            name = replay.lanes.name_for(buffers)
        if recording is None or (name is not None and recording.replayers.own.graphs_named(name) is None):
            self._prepare(shape, given, buffers)
            return self._replayed(shape, inputs, passing)

        call = ReplayedCall(recording, given, buffers, name, _Listener(self, shape))
        with self._undoing_on_error():
            results = call.forward()
        if recording.outputs:
            buffers.take(call.claim)
            if name is not None:
                replay.lanes.take(name, call.claim)
        self.replays += 1
        self._moves = 0
        self.judge(shape, time.perf_counter() - start)
        return results

    def _has_written_alias(self, weights: Weights, given: Given) -> bool:
        """Programs take the passing inputs for memory of their own."""
        if not weights.written:
            return False
        return not weights.written_storages.isdisjoint(storage_ids(x.untyped_storage() for x in given.memories.own))

    def _prepare(self, shape: _Shape, given: Given, buffers: GradientBuffers) -> None:
        """Make the recording that is lacking, or else its graphs."""
        assert self._weights is not None and shape.python is not None
        self._session.devices.roll_call()  # an earlier error is the script's, and must not pass for ours
        if buffers.own.tensors and (buckets := self._session.gradients.buckets) is not None:
            buckets.clear()  # the buffers take their place
        with self._owner.budget.spending(), self._undoing_on_error(is_final=True), buffers.keeping_values():
            if (recording := shape.recordings.get(shape.backward)) is not None:
                lanes = self._replay.lanes
                if (reason := lanes.capture(lanes.name_for(buffers), recording, given, buffers)) is not None:
                    recording.may_be_captured = False
                    self._owner.explain(f"it is replayed step by step, with no CUDA graph, since {reason}")
                return
            options = self._owner.fuses_with
            self._owner.note_recording()
            try:
                recording = Recording(
                    self._session, self.trace, self._weights, given, buffers, shape.python, shape.backward, options
                )
            except DiffersFromPython:
                shape.python, shape.mismatches = None, shape.mismatches + 1
                if shape.mismatches < _TRIES:  # the Python may have been filling a cache
                    raise Declined(Way.CHECKED, given.inputs) from None
                raise
            recording.may_be_captured &= self._owner.when != "never"
            shape.is_fused |= options is not None
            recording.forward_tally, shape.mismatches, shape.backward = shape.tally, 0, recording.backward
            shape.recordings[recording.backward] = recording

    @contextmanager
    def _undoing_on_error(self, *, is_final: bool = False) -> Iterator[None]:
        """The real Python then runs, and meets any error of the script's at its own line."""
        try:
            yield
        except (Declined, FollowerLost):
            raise
        except Exception as error:
            if (followers := self._session.devices.followers) is not None:
                followers.stream.forgive()
            if sys.flags.dev_mode:  # for whoever works on abreast
                traceback.print_exception(error)
            self._owner.forget()
            if is_out_of_memory(error):
                self._replay.give_back_memory()
            if is_final or is_out_of_memory(error):
                raise Unrecordable(reason_for(error)) from None
            raise Declined(Way.AS_WRITTEN) from None

    def judge(self, shape: _Shape, seconds: float, *, is_forward: bool = True) -> None:
        """Count the host's time for a replayed forward, or for a backward that could not be replayed."""
        if self._owner.budget.is_unlimited or shape.is_fused:
            return
        saved = -seconds
        if is_forward:
            shape.uses += 1
            steps = STEP_FOR_FORWARD if torch.is_grad_enabled() else 1
            saved = steps * (statistics.median(shape.slow_seconds) - seconds - self._owner.guard_seconds)
        shape.saved_seconds += saved
        self._owner.budget.note_saving(saved)
        if shape.uses >= _USES_TO_JUDGE and shape.saved_seconds <= 0:
            shape.is_slower, shape.recordings = True, {}
            self._owner.explain("its replays were no faster")

    @contextmanager
    def meeting(self, shape: _Shape, obstacle: Obstacle, call: ReplayedCall, backward: Backward) -> Iterator[None]:
        start = time.perf_counter()
        with ORDER:
            if obstacle is Obstacle.OTHER_BACKWARD:
                if backward in shape.recordings or len(shape.recordings) < _MOST_BACKWARDS:
                    shape.backward = backward
            elif obstacle is Obstacle.GRADIENTS_HELD:
                self._owner.replace_buffers(call.buffers, Copying(min(call.buffers.copying + 1, Copying.ALWAYS)))
            elif obstacle is Obstacle.OUT_OF_MEMORY:
                self._replay.give_back_memory()
                self._owner.refuse("it ran out of memory")
        yield
        if obstacle is Obstacle.UNFORESEEN or shape.uses > _USES_TO_JUDGE // 2:  # the others are soon learned
            self.judge(shape, time.perf_counter() - start, is_forward=False)


@dataclass
class _Listener:
    calls: TracedCalls
    shape: _Shape

    def meeting(self, obstacle: Obstacle, call: ReplayedCall, backward: Backward) -> Any:
        return self.calls.meeting(self.shape, obstacle, call, backward)
