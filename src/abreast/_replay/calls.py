"""What the calls of a module and those of a compiled graph have in common: their slow way, refusal and buffers."""

import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from abreast._base.frames import Line, user_line
from abreast._base.replay_choice import When
from abreast._replay.gradient_buffers import Copying, GradientBuffers
from abreast._replay.traced_calls import TracedCalls, Way
from abreast._replay.weights import Weights

if TYPE_CHECKING:
    from abreast._replay.replay import Replay

_MOST_CALLS_AT_ONCE = 4  # that wait for their backward. Each has buffers as large as the weights.


class Calls:
    def __init__(self, replay: "Replay", name: str, when: When) -> None:
        self.replay, self.name, self.when, self.budget = replay, name, when, replay.budgets[when]
        self.is_refused = self.has_recorded = False
        self.slow_seconds = self.guard_seconds = 0.0  # of the latest call
        self.work_if_uncounted = 0
        self._traced: list[TracedCalls] = []  # the latest to hold comes first
        self._buffers: dict[Hashable, list[GradientBuffers]] = {}
        self._copying = Copying.NEVER

    @property
    def fuses_with(self) -> Mapping[str, Any] | None:
        """Inductor's options, if the next recording is to be given to it."""
        return None

    @property
    def has_few_shapes(self) -> bool:
        """Whether one recording would serve a good share of the calls."""
        return False

    def note_recording(self) -> None:
        self.replay.session.tally.first_recordings += not self.has_recorded
        self.has_recorded = True

    def call_slowly(
        self,
        traced: TracedCalls | None,
        way: Way,
        inputs: Sequence[Any],
        call: Callable[[], Any],
        weights: Iterable[Any],
    ) -> Any:
        """Make a call that `traced` has declined, or for which there is no trace."""
        self.replay.before_slow_call()
        if traced is not None and way is Way.CHECKED:
            if traced.is_rechecking and self.replay.lanes.make_way():
                self._buffers = {}
            return traced.checked(inputs, call)

        session = self.replay.session
        start, work = time.perf_counter(), session.tally.work
        result = call()
        self.slow_seconds = time.perf_counter() - start
        if traced is not None and way is Way.AS_WRITTEN:
            traced.note_slow_call(self.slow_seconds)
        home = next((each.device for each in weights if isinstance(each, Tensor)), torch.device("cpu"))
        self.budget.note_slow_call(self.slow_seconds, (session.tally.work - work) // session.devices.count, home)
        return result

    def refuse(self, reason: str, line: Line | None = None) -> None:
        self.is_refused, self._traced, self._buffers = True, [], {}
        self.explain(reason, line)

    def explain(self, reason: str, line: Line | None = None) -> None:
        """Tell the report why calls are not replayed."""
        self.replay.session.tally.not_replayed.setdefault(self.name, (line or user_line(), reason))

    def forget(self) -> None:
        self._buffers = {}
        for traced in self._traced:
            traced.forget()

    def free_buffers(self, weights: Weights, inputs: Sequence[Any]) -> GradientBuffers | None:
        """A set that no other call is using, if there may be one."""
        followers = self.replay.session.devices.followers
        key = weights.trained_key, followers is not None and followers.keep_gradients
        if (sets := self._buffers.get(key)) is None:
            if len(self._buffers) >= _MOST_CALLS_AT_ONCE:
                del self._buffers[next(iter(self._buffers))]
            sets = self._buffers[key] = []
        for buffers in sets:
            if not buffers.is_taken:
                return buffers
        if len(sets) >= _MOST_CALLS_AT_ONCE:
            self.explain(f"more than {_MOST_CALLS_AT_ONCE} of its calls wait for their backward")
            return None
        sets.append(GradientBuffers(weights.trained_of(weights.of(inputs)), followers, self._copying))
        return sets[-1]

    def replace_buffers(self, buffers: GradientBuffers, copying: Copying) -> None:
        """Leave these to the script, which holds some."""
        self._copying = max(self._copying, copying)
        for sets in self._buffers.values():
            sets[:] = [each for each in sets if each is not buffers]
