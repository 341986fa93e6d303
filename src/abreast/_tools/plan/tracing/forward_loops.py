"""Generating, sampling and predicting call a model thousands of times with no backward pass, and may grow all along.

Only such a loop's first rounds are traced. After those the model's calls are skipped while the loop itself runs on, so
its length is counted whatever ends it. Where even that is slow, a loader or `for` that knows its length is cut short.
`stretching` then gives the last traced rounds the sizes of the real last ones.
"""

import builtins
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from abreast._base.frames import Line, in_users_code, stack, user_line
from abreast._base.patching import patched, wrapped
from abreast._tools.plan.tracing.extrapolation import differences
from abreast._tools.plan.tracing.largest_example import IndexedData, largest_among
from abreast._tools.plan.tracing.loop_hooks import FORWARD_LOOPS
from abreast._tools.plan.tracing.memory_recorder import MemoryRecorder
from abreast._tools.plan.tracing.skipped_calls import Imitation, Shapes, growth_in, shapes_of
from abreast._tools.plan.tracing.stretching import SAMPLED_ROUNDS, ForwardLoop, stretched
from abreast._tools.plan.tracing.trace import Trace
from abreast._tools.plan.tracing.windows import Windows
from abreast._torch import loaders

LONG_LOOP = 4000  # operators, beyond which a loop is not worth following in every trace
_TRACED_ROUNDS, _TRACED_LIGHT_ROUNDS = 8, 64
_LIGHT_ROUND = 50  # operators
_LEAST_BEFORE_BACKWARD = 20_000  # operators that are traced of a loop with a graph, which a backward pass may need
_MOST_BEFORE_CUT = 12_000  # operators


@dataclass
class _Call:
    place: int  # the same for calls of one module from one stack
    shapes: Shapes
    at: int  # its first operation
    imitation: Imitation | None = None
    windows: Windows | None = None


@dataclass
class _Repeats:
    """Of one place, with the same calls between them each time."""

    line: Line
    period: int = 0
    calls: list[int] = field(default_factory=list)


class _Round(NamedTuple):
    """The moment at which an iterator was asked for a value."""

    at: int
    calls: int


class ForwardLoops:
    def __init__(self, recorder: MemoryRecorder) -> None:
        self._recorder = recorder
        self.loops: list[ForwardLoop] = []  # those with rounds that were not traced
        self.lines: set[Line] = set()  # of the user's, on the stacks of calls that repeat
        self.is_long = False
        self.skips_calls = True
        self.awaits_backward: Callable[[], bool] = lambda: False
        self.skipping: ForwardLoop | None = None
        self._short_loops: list[ForwardLoop] = []
        self._calls: list[_Call] = []
        self._places: dict[Hashable, int] = {}
        self._repeats: dict[int, _Repeats] = {}
        self._first_call = 0  # since the last backward pass
        self._first_uses: dict[int, tuple[int, int]] = {}  # of each place since then: its operation, and its count
        self._period = 0  # of the loop that is being skipped
        self._has_graph = False
        self._next_look = 2 * _MOST_BEFORE_CUT  # operators into a skipped loop
        self._loaders: WeakKeyDictionary[Any, tuple[list[_Round], int | None]] = WeakKeyDictionary()

    @property
    def call_starts(self) -> list[int]:
        return [each.at for each in self._calls]

    @property
    def count(self) -> int:
        return len(self._calls)

    def _now(self) -> int:
        return len(self._recorder.operations)

    def meet(self, model: nn.Module, given: Sequence[Any]) -> None:
        """Note a call that is about to be made, and decide whether it will be skipped."""
        frames = list(stack(sys._getframe(1)))  # with its own, the list would keep every caller's tensors in a cycle
        key = id(model), torch.is_grad_enabled(), *((id(each.f_code), each.f_lasti) for each in frames)
        call = _Call(self._places.setdefault(key, len(self._places)), shapes_of(given), self._now())
        if self.skipping is not None and self._growth(call, self.count) is None:
            self._stop_skipping()
        self._calls.append(call)
        first, uses = self._first_uses.get(call.place, (call.at, 0))
        self._first_uses[call.place] = first, uses + 1
        if uses == SAMPLED_ROUNDS:
            self.lines |= {Line(each.f_code.co_filename, each.f_lineno) for each in frames if in_users_code(each)}
        if uses == _TRACED_ROUNDS:
            self._first_uses[call.place] = call.at, uses + 1
        elif uses > _TRACED_ROUNDS:
            self.is_long |= call.at - first > LONG_LOOP + self._least_operations()
        if self.skipping is None:
            self._follow(call)

    def answer(self, run: Callable[[], Any], given: Sequence[Any]) -> Any:
        """The result of the call that was last met."""
        call, at = self._calls[-1], self.count - 1
        if (loop := self.skipping) is not None:
            return self._skip(loop, call, at, given)
        repeats = self._repeats[call.place]
        if not self.skips_calls or not self._is_near_skipping(repeats):
            return run()
        with Windows(lambda: self._recorder.modules[-1]) as call.windows:
            result = run()
        call.imitation = Imitation(result, given)
        if (outdated := at - 2 * repeats.period) >= 0:
            self._calls[outdated].imitation = None
        return result

    def is_counting_in_vain(self) -> bool:
        """Whether a loop that shows no end has been counted for long, and its length could not change the verdict."""
        if (loop := self.skipping) is None or loop.growing_rounds or self._now() - loop.starts[-1] < self._next_look:
            return False
        self._next_look = self._now() - loop.starts[-1] + _MOST_BEFORE_CUT
        trace = Trace(self._recorder.operations, self._recorder.storages).until(loop.starts[-1])
        _, [added] = stretched(trace, [loop])
        is_over = added.results_per_round * loop.untraced > self._recorder.card.total_bytes
        return not added.cache_per_round and (is_over or not added.results_per_round)

    def interrupt(self) -> None:
        """A backward pass or an optimizer's step ends every loop of forwards."""
        self._stop_skipping()
        for repeats in self._repeats.values():
            self._keep_short_loop(repeats)
        self._repeats, self._first_uses, self._first_call, self._has_graph = {}, {}, self.count, False

    def end(self, *, has_ended: bool) -> list[ForwardLoop]:
        """All loops, each after those within it."""
        if (loop := self.skipping) is not None and not has_ended:
            loop.is_complete = loop.rounds_left > 0
            self._stop_skipping(loop.rounds_left)
        self.interrupt()
        loops = list(self.loops)
        for short in self._short_loops:
            if not any(each.starts[0] <= short.end and short.starts[0] <= each.end for each in loops):
                loops.append(short)
        return loops

    def _follow(self, call: _Call) -> None:
        at, repeats = self.count - 1, self._repeats.get(call.place) or _Repeats(user_line())
        period = at - repeats.calls[-1] if repeats.calls else 0
        self._has_graph |= torch.is_grad_enabled()
        if len(repeats.calls) > 1 and self._order(at - period, at) != self._order(*repeats.calls[-2:]):
            self._keep_short_loop(repeats)
            repeats = _Repeats(repeats.line, calls=repeats.calls[-1:])
        repeats.period = period
        repeats.calls.append(at)
        self._repeats[call.place] = repeats
        if self._is_near_skipping(repeats, within=0) and self._can_be_skipped(repeats):
            self.skipping, self._period = self._loop_of(repeats), period
            self.skipping.first_skipped_call = at
            for earlier, last in zip(
                *(self._calls[each : each + period] for each in repeats.calls[-3:-1]), strict=True
            ):
                assert earlier.windows is not None and last.windows is not None
                self.skipping.windows |= last.windows.rounds_until_full(earlier.windows)
            self.loops.append(self.skipping)
            if self._growth(call, at) is None:
                self.loops.pop()
                self.skipping = None

    def _order(self, start: int, stop: int) -> list[int]:
        return [each.place for each in self._calls[start:stop]]

    def _least_operations(self) -> int:
        return _LEAST_BEFORE_BACKWARD * (self._has_graph and self.awaits_backward())

    def _is_near_skipping(self, repeats: _Repeats, within: int = 2) -> bool:
        """Whether enough rounds will have been traced after so many more."""
        if (rounds := len(repeats.calls) - 1) < 2:
            return False
        each = self._calls[repeats.calls[-1]].at - self._calls[repeats.calls[-2]].at
        enough = _TRACED_LIGHT_ROUNDS if each <= _LIGHT_ROUND else _TRACED_ROUNDS
        return rounds + within >= max(enough, self._least_operations() // max(each, 1))

    def _can_be_skipped(self, repeats: _Repeats) -> bool:
        rounds = [self._calls[each : each + repeats.period] for each in repeats.calls[-1 - SAMPLED_ROUNDS : -1]]
        return all(call.imitation is not None for each in rounds[-2:] for call in each) and _are_steady(rounds)

    def _loop_of(self, repeats: _Repeats) -> ForwardLoop:
        return ForwardLoop(repeats.line, [self._calls[each].at for each in repeats.calls], end=self._now())

    def _keep_short_loop(self, repeats: _Repeats) -> None:
        if len(repeats.calls) > SAMPLED_ROUNDS:
            self._short_loops.append(loop := self._loop_of(repeats))
            loop.end = loop.starts[-1]

    def _models(self, at: int) -> tuple[_Call, _Call]:
        """The two last traced calls that a skipped one repeats."""
        assert self.skipping is not None and self.skipping.first_skipped_call is not None
        first = self.skipping.first_skipped_call
        last = first - self._period + (at - first) % self._period
        return self._calls[last - self._period], self._calls[last]

    def _growth(self, call: _Call, at: int) -> int | None:
        """None if the call is not the one that the skipped loop would make next."""
        earlier, last = self._models(at)
        growth = growth_in(call.shapes, earlier.shapes, last.shapes) if call.place == last.place else None
        previous = self._calls[at - self._period].shapes
        is_smaller = any(new < old for new, old in zip(sum(call.shapes, ()), sum(previous, ()), strict=False))
        return None if is_smaller else growth

    def _skip(self, loop: ForwardLoop, call: _Call, at: int, given: Sequence[Any]) -> Any:
        (earlier, last), growth = self._models(at), self._growth(call, at)
        assert earlier.imitation is not None and last.imitation is not None and loop.first_skipped_call is not None
        if (at - loop.first_skipped_call) % self._period == 0:
            loop.counted_starts.append(call.at)
            loop.rounds_left = max(loop.rounds_left - 1, 0)
        if growth:
            loop.growing_rounds = max(loop.growing_rounds or 0, growth)
            # A cache that the model extends in place stops growing only because its calls are skipped.
            loop.still_grows = growth == 1 or growth >= len(loop.counted_starts) - 1
        # Arguments that do not grow say nothing of a result that does, since the model may keep a cache of its own.
        growth = len(loop.counted_starts) if earlier.shapes == last.shapes else growth
        return last.imitation.result(earlier.imitation, growth or 0, given, self._recorder.forget)

    def _stop_skipping(self, rounds_left: int = 0) -> None:
        if (loop := self.skipping) is not None and loop.first_skipped_call is not None:
            loop.end, loop.rounds_left = self._now(), rounds_left
            self.skipping = None
            for call in self._calls[loop.first_skipped_call - 2 * self._period : loop.first_skipped_call]:
                call.imitation = None
                self._repeats.pop(call.place, None)

    def _cuts(self, rounds: list[_Round], left: int, *, is_loader: bool = False) -> ForwardLoop | None:
        """Note that an iterator is asked for its next value. If it should give no more, return its loop."""
        rounds.append(_Round(self._now(), self.count))
        recent = rounds[-1 - SAMPLED_ROUNDS :]
        if len(rounds) <= SAMPLED_ROUNDS + 1 or recent[0].calls < self._first_call:
            return None
        if (loop := self.skipping) is not None and set(differences([each.calls for each in recent])) == {self._period}:
            most = 2 * _MOST_BEFORE_CUT if loop.growing_rounds and loop.still_grows else LONG_LOOP  # it may be cropped
            if self._now() - loop.starts[-1] < most and not is_loader:
                loop.rounds_left = left  # for a script that fails on a skipped call's result
                return None
            self._stop_skipping(left)
            return loop
        is_due = is_loader and len(rounds) > _TRACED_ROUNDS
        spent = self._now() - rounds[0].at
        if not left or spent < self._least_operations() or not (is_due or spent > _MOST_BEFORE_CUT):
            return None
        calls = [self._calls[start.calls : stop.calls] for start, stop in pairwise(recent)]
        if not calls[0] or len({frozenset(call.place for call in each) for each in calls}) > 1:
            return None
        self._stop_skipping()
        line = next(iter(self._repeats.values())).line if self._repeats and is_loader else user_line()
        loop = ForwardLoop(line, [each.at for each in rounds], end=self._now(), rounds_left=left)
        loop.has_unseen_inputs = loop.varies = not _are_steady(calls)
        self.loops.append(loop)
        self._repeats = {}
        return loop

    def values(self, site: int, given: Iterable[Any], *indexed: Callable[[], Any]) -> Iterable[Any]:
        """Those of a `for` in which a model is called. If it is cut short, it still gives its largest."""
        values = getattr(given, "iterable", given)  # as a progress bar has them
        if isinstance(values, Sized) and not isinstance(values, DataLoader):
            with suppress(TypeError, OverflowError):
                return self._values(given, values, len(values), indexed)
        return given

    def _values(
        self, given: Iterable[Any], values: Any, length: int, indexed: Iterable[Callable[[], Any]]
    ) -> Iterator[Any]:
        rounds: list[_Round] = []
        for done, value in enumerate(given):
            if (loop := self._cuts(rounds, length - done)) is not None:
                if isinstance(values, list | tuple) and (largest := largest_among(values)) is not None:
                    loop.has_unseen_inputs = False
                    yield from (values[at] for at in largest)
                elif not isinstance(values, range | Tensor) or IndexedData().largest_in(indexed) is not None:
                    loop.has_unseen_inputs = True
                return
            yield value

    def _next_batch(self, stock: Callable[[Any], Any], iterator: Any) -> Any:
        if iterator not in self._loaders:
            self._loaders[iterator] = [], loaders.batches_in_epoch(iterator)
        rounds, length = self._loaders[iterator]
        if length is not None and (loop := self._cuts(rounds, length - len(rounds), is_loader=True)) is not None:
            loop.has_unseen_inputs = False  # the scan of its data set speaks for those
            del self._loaders[iterator]
            raise StopIteration
        try:
            return stock(iterator)
        except StopIteration:
            del self._loaders[iterator]  # persistent workers use it again
            raise

    @contextmanager
    def cutting_short(self) -> Iterator[None]:
        with (
            patched(builtins, **{FORWARD_LOOPS: self}),
            wrapped(loaders.LoaderIterator, __next__=lambda stock: lambda iterator: self._next_batch(stock, iterator)),
        ):
            yield


def _are_steady(rounds: list[list[_Call]]) -> bool:
    """Whether every length in these rounds' arguments has stayed, or grown by the same amount each time."""
    shapes = [[shape for call in each for shape in call.shapes] for each in rounds]
    if len({tuple(map(len, each)) for each in shapes}) > 1:
        return False
    lengths = zip(*([length for shape in each for length in shape] for each in shapes), strict=True)
    return all(len(set(slopes := differences(each))) == 1 and slopes[0] >= 0 for each in lengths)
