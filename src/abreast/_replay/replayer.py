"""One device's side of a recording. The lead has a `Replayer`, and sends each follower an empty one as a routine.

A half of a program has *fixed* inputs, which stay where they are: weights, or buffers for their gradients. Its other
inputs are *passing*. These and its results are flat stretches of memory.
"""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from abreast import _torch
from abreast._comm.groups import Groups
from abreast._replay.draws import CardState, move_card_to
from abreast._replay.graphs import Form, HalfGraph, Lane
from abreast._replay.links import Links
from abreast._replay.program import Notes, Program, Slots, Unrecordable
from abreast._replay.recorder import Recorder, memory_of
from abreast._replay.samples import are_close, fill_with_pattern, samples_of
from abreast._torch.virtual_cards import on_cards

T = TypeVar("T")
FORWARD, BACKWARD, TRIAL = range(3)  # the actions that have collectives. A trial runs both halves, for samples alone.
GraphName = Sequence[int]  # a lane's number, and that of the buffers for the weights' gradients
State = Sequence[int] | None  # of the card's generator, as the call began


class Fixed:
    """Fixed inputs. A graph goes on reading a follower's first mirrors, so later ones are copied into those."""

    def __init__(self, tensors: Sequence[Tensor], earlier: "Fixed | None" = None) -> None:
        self.tensors = tensors
        self.captured: Sequence[Tensor] = tensors if earlier is None else earlier.captured
        pairs = () if earlier is None else zip(self.captured, tensors, strict=True)
        self._moved = [(_bytes_of(old), _bytes_of(new)) for old, new in pairs if old is not new]

    def update_captured(self) -> None:
        if self._moved:
            _torch.copy_each(*zip(*self._moved, strict=True))


def fix(device: int, mirrors: Sequence[Tensor], earlier: Fixed | None) -> list[Any]:
    """The routine that gives a follower its `Fixed`."""
    return [Fixed(mirrors, earlier)]


def clear_lanes(device: int = 0, numbers: Sequence[int] | None = None) -> list[Tensor]:
    """The routine that destroys the graphs of these lanes, or of all."""
    for number in list(Replayer.lanes) if numbers is None else numbers:
        Replayer.lanes.pop(number, Lane()).clear()
    return []


class Replayer:
    name = "a replayed call"
    lanes: ClassVar[dict[int, Lane]] = defaultdict(Lane)

    def __init__(self, home: torch.device, links: Links | None = None) -> None:
        self.program: Program
        self.recorder: Recorder
        self.sampled_weights: Sequence[int] = ()  # the places of those that the forward writes
        self._home = home
        self._links: Any = links
        self._forward: Notes
        self._forms: list[list[Form]] = []  # of each half's passing inputs
        self._samples: list[Tensor] = []
        self._precision = 0.0
        self._makes_host_wait = False
        self._due: dict[int, list[Any]] = {}  # the halves that others count on, with the collectives started so far

    def __call__(self, device: int, action: str | int, /, *args: Any) -> list[Any]:
        """Carry out an action as a follower. Those that have no collectives go by the names of their methods."""
        if self._links is None:
            self._links, self._home = Links(Groups.of_follower), torch.empty(0, device=self._home).device
            self._links.groups.destroy_graphs = clear_lanes
        if isinstance(action, str):
            getattr(self, action)(*args)
            return []
        return self.act(action, *args)

    def act(self, action: int, /, *args: Any) -> list[Any]:
        self._expect(action)
        results = (self._run_forward, self._run_backward, self._try)[action](*args)
        self._due = {}
        return results  # type: ignore[no-any-return]

    def take_part(self, action: str | int) -> bool:
        """For an action that has failed, or could not start. Returns whether it has collectives."""
        if isinstance(action, str):
            return False
        if not self._due:
            self._expect(action)
        due, self._due = self._due, {}
        for half, works in due.items():
            self.program.halves[half].take_part(self._links, works)
        return any(self.program.halves[half].collectives for half in due)

    def has_collectives_on_card(self, action: int) -> bool:
        return any(self.program.halves[half].has_collectives_on_card for half in self._halves_of(action))

    def _halves_of(self, action: int) -> Sequence[int]:
        return range(len(self.program.halves)) if action == TRIAL else (action,)

    def _expect(self, action: int) -> None:
        self._due = {half: [] for half in self._halves_of(action)}
        if self.has_collectives_on_card(action):
            self._links.groups.before_collective_on_card()

    # Recording

    def begin(self, weights: Fixed, passing: Sequence[Tensor], state: State) -> None:
        self.recorder = Recorder(self._home, None if state is None else CardState(*state))
        self.recorder.declare([*weights.tensors, *passing])
        self._forms = [_forms_of(passing)]
        self._recording = ExitStack()
        self._recording.enter_context(self.recorder.active())

    def learn_cpu_state(self, state: Tensor) -> None:
        self.recorder.learn_cpu_state(state)

    def turn(self, weights: Fixed, results: Sequence[Tensor], buffers: Fixed, seeds: Sequence[Tensor]) -> None:
        """End the forward's recording, and begin the backward's. The gradients that it starts from are filled here."""
        results, seeds = list(map(memory_of, results)), list(map(memory_of, seeds))
        self._forward = self.recorder.finish(results)
        self.recorder.declare([*buffers.tensors, *seeds])
        self._forms.append(_forms_of(seeds))
        with self.recorder.paused(), _torch.as_kernels_run():
            self._samples = self._samples_of_forward(weights, results)
            fill_with_pattern(seeds)

    def end(
        self, results: Sequence[Tensor], buffers: Fixed, filled: Sequence[int], has_backward: bool, options: Any
    ) -> None:
        """`filled` are the places of the buffers that have a gradient. `options` are for Inductor, or None."""
        results = list(map(memory_of, results))
        backward, self._precision = self.recorder.finish(results), self.recorder.precision
        self.stop_recording()
        fuse = None
        if options is not None:
            from abreast._replay.fusing import fused  # which imports Inductor

            fuse = functools.partial(fused, options)
        self.program = Program(self._forward, backward if has_backward else None, fuse)
        del self._forward
        self._filled = filled
        with _torch.as_kernels_run():
            self._samples += self._samples_of_backward(buffers, results)

    def stop_recording(self) -> None:
        if vars(self).pop("recorder", None) is not None:
            self._recording.close()

    # Checking

    def _try(
        self,
        name: GraphName | None,
        weights: Fixed,
        passing: Sequence[Tensor],
        state: State,
        buffers: Fixed,
        is_reference: bool,
    ) -> list[Tensor]:
        """Run both halves. Their results must be those of the latest reference, unless they are to be the next."""
        slots, *results = self._noticing_waits(name, self._run_forward, weights, passing, state)
        samples = self._samples_of_forward(weights, results)
        if self.program.backward is not None:
            results = [torch.empty(length, dtype=dtype, device=device) for length, dtype, device in self._forms[1]]
            fill_with_pattern(results)
            for at in self._filled:  # or a step that is missing would go unnoticed
                buffers.tensors[at].zero_()
            results = self._noticing_waits(name, self._run_backward, weights, results, state, buffers, slots)
            samples += self._samples_of_backward(buffers, results)
        if is_reference:
            self._samples = samples
        elif not are_close(samples, self._samples, self._precision):
            raise Unrecordable("its recording does not give the values of its operators")
        return []

    def forget_samples(self) -> None:
        self._samples = []

    def _samples_of_forward(self, weights: Fixed, results: Sequence[Tensor]) -> list[Tensor]:
        return samples_of([*results, *(weights.tensors[at] for at in self.sampled_weights)])

    def _samples_of_backward(self, buffers: Fixed, results: Sequence[Tensor]) -> list[Tensor]:
        return samples_of([*results, *(buffers.tensors[at] for at in self._filled)])

    def _noticing_waits(self, name: GraphName | None, run: Callable[..., T], /, *args: Any) -> T:
        """Return `run(name, *args)`. A kernel that waits for its card would break a capture, and the allocator too."""
        if name is not None or self._home.type != "cuda":
            return run(name, *args)
        results: list[T] = []
        self._makes_host_wait |= _torch.makes_host_wait(lambda: results.append(on_cards(run, name, *args)))
        return results.pop()

    # CUDA graphs

    def capture(self, name: GraphName, weights: Fixed, buffers: Fixed) -> None:
        if not self.program.can_be_captured or self._makes_host_wait:
            raise Unrecordable("it has work for the host")
        lane, fixed = self.lanes[name[0]], [weights.captured, buffers.captured]
        with _torch.as_kernels_run():
            halves = lane.capture(self.program, fixed, self._forms, self._home, self._links)
        lane.graphs.setdefault(self, {})[name[1]] = halves

    def graphs_named(self, name: GraphName) -> list[HalfGraph] | None:
        return self.lanes[name[0]].graphs.get(self, {}).get(name[1])

    def drop_graphs(self) -> None:
        for lane in self.lanes.values():
            lane.graphs.pop(self, None)

    # Replaying. Each half runs by its graph, if it is given the name of one.

    def _run_forward(
        self, name: GraphName | None, weights: Fixed, passing: Sequence[Tensor], state: State
    ) -> list[Any]:
        """Returns what it has saved, and then its results."""
        slots: Slots = {}
        if name is not None:
            results = self._launch(FORWARD, name, weights, passing, state)
            return [self._graph(name, FORWARD).saved_copies(passing, results), *results]
        return [slots, *self._run_steps(FORWARD, slots, weights, passing, state)]

    def _run_backward(
        self,
        name: GraphName | None,
        weights: Fixed,
        seeds: Sequence[Tensor],
        state: State,
        buffers: Fixed,
        slots: Slots,
    ) -> list[Tensor]:
        if name is not None:
            self._graph(name, FORWARD).copy_back(slots)
            return self._launch(BACKWARD, name, weights, seeds, state)
        slots.update(zip(self.program.forward.inputs, weights.tensors, strict=False))  # a mirror may be a new one
        return self._run_steps(BACKWARD, slots, buffers, seeds, state)

    def _graph(self, name: GraphName, half: int) -> HalfGraph:
        return self.lanes[name[0]].graphs[self][name[1]][half]

    def _launch(
        self, half: int, name: GraphName, weights: Fixed, passing: Sequence[Tensor], state: State
    ) -> list[Tensor]:
        graph = self._graph(name, half)
        weights.update_captured()
        results = graph.prepare(passing, state or ())
        all_started = itertools.repeat(None, len(self.program.halves[half].collectives))
        self._due[half].extend(itertools.chain(map(operator.call, [graph.launch]), all_started))  # in one breath
        return graph.copy_results(results)

    def _run_steps(
        self, half: int, slots: Slots, fixed: Fixed, passing: Sequence[Tensor], state: State
    ) -> list[Tensor]:
        inputs = [*fixed.tensors, *(each.clone() if each.storage_offset() else each for each in passing)]
        seek = functools.partial(move_card_to, self._home, state or ())
        return self.program.halves[half].run(slots, inputs, self._links, self._due[half], seek)


def _forms_of(memories: Sequence[Tensor]) -> list[Form]:
    return [(each.numel(), each.dtype, each.device) for each in memories]


def _bytes_of(mirror: Tensor) -> Tensor:
    return mirror.new_empty(0, dtype=torch.uint8).set_(mirror.untyped_storage())
