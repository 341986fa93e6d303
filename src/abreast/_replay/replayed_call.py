"""One replayed call, from its forward to its backward.

To autograd it is one node for the whole backward, behind one small node for each output. Whatever its recording did not
foresee runs operator by operator: the graph is pure, so backward can run it again, as a checkpoint would.
"""

import enum
import functools
import itertools
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.errors import is_out_of_memory
from abreast._base.frames import user_line
from abreast._base.order import ORDER
from abreast._comm import copies
from abreast._replay.draws import CardState, keeping_generators, move_card_to
from abreast._replay.gradient_buffers import GradientBuffers
from abreast._replay.recording import Backward, Given, Recording, aliases_of
from abreast._replay.replayer import BACKWARD, FORWARD, Fixed, GraphName
from abreast._replay.surroundings import autocast_now
from abreast._replay.values import Form, memories_of
from abreast._torch import functions, settings
from abreast._torch.holders import storages_of

_FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have already been "
    "freed). Specify retain_graph=True if you need to backward through the graph a second time."
)
_MODIFIED = "one of the variables needed for gradient computation has been modified by an inplace operation"
_PASSED_BY = (
    "a second derivative passes through the output of a replayed call, and that output has a hook, or its own gradient "
    "is asked for. Use --replay never."
)


class Pass:
    """What the running calls of backward have been asked for."""

    for_some_inputs: ClassVar[list[Sequence[Any]]] = []  # the inputs of each that names some

    @classmethod
    def noting(cls, run: Any) -> Any:
        if not (inputs := run.args[4] if len(run.args) > 4 else run.keywords.get("inputs")):
            return run()
        cls.for_some_inputs.append(inputs)
        try:
            return run()
        finally:
            cls.for_some_inputs[:] = [each for each in cls.for_some_inputs if each is not inputs]

    @classmethod
    def inner_inputs(cls) -> list[Any]:
        """Those that are no leaves."""
        inputs = itertools.chain.from_iterable(cls.for_some_inputs)
        return [each for each in inputs if not (isinstance(each, Tensor) and each.is_leaf)]


class Obstacle(enum.Enum):
    """Why a backward is not replayed."""

    UNFORESEEN = enum.auto()
    OTHER_BACKWARD = enum.auto()  # than the one that was recorded
    GRADIENTS_HELD = enum.auto()  # the script still has those that the last one left in the buffers
    OUT_OF_MEMORY = enum.auto()


class Listener(Protocol):
    def meeting(self, obstacle: Obstacle, call: "ReplayedCall", backward: Backward) -> AbstractContextManager[None]:
        """The context in which a backward runs operator by operator."""


class Claim:
    """A lane and a set of buffers are taken for as long as this lives."""


class ReplayedCall:
    def __init__(
        self,
        recording: Recording,
        given: Given,
        buffers: GradientBuffers,
        name: GraphName | None,
        listener: Listener,
    ) -> None:
        self.recording, self.buffers = recording, buffers
        self.claim: Claim | None = Claim()
        self.hooked_outputs: set[int] = set()  # by the script
        self._given: Given | None = given
        self._name, self._listener = name, listener
        self._card_state = CardState.of(recording.weights.home)
        self._cpu_state = torch.default_generator.get_state() if recording.cpu_draws else None
        self._saved: tuple[Any, Any] | None = None  # by the lead's forward, and by the followers'
        self._outputs: dict[int, weakref.ref[Tensor]] = {}
        self._freed_outputs: set[int] = set()
        self._seeds: dict[int, Tensor] = {}
        self._backward = -1
        self._is_observed = False

    # Forward

    def forward(self) -> list[Any]:
        """Hold `ORDER`. If it raises, the call has had no effect."""
        recording, given = self.recording, self._given
        assert given is not None
        weights, replayers = recording.weights, recording.replayers
        if weights.written and (recording.outputs or self._name is None):
            self._snapshot = weights.snapshot(given.weights)
        state = self._card_state
        own = [self._name, Fixed(given.weights), recording.own_passing(given), state]
        theirs = [self._name, given.mirrors, given.memories.remotes, state and list(state)]
        split = sum(isinstance(each, Form) and each.layout is not None for each in recording.results)
        try:
            (saved, *memories), remotes = replayers.act(FORWARD, own, theirs, 1 + split)
            if self._name is None:  # only a program that runs step by step is likely to fail
                replayers.roll_call()
                weights.keep_mirrors(given.weights)
        except Exception:
            if weights.written and self._name is None:
                self._snapshot.restore()
            self._rewind_generators()
            raise
        finally:
            weights.forget_written(given.weights)
        self._saved = saved, remotes[0] if remotes else None
        self._apply_side_effects(given, memories)

        with _torch.as_kernels_run():
            each_own, each_remote = iter(memories), iter(remotes[1:])
            results = [each.build(each_own, each_remote) if type(each) is Form else each for each in recording.results]
        return self._tracked(results, given) if recording.outputs else results

    def _apply_side_effects(self, given: Given, memories: list[Tensor]) -> None:
        recording, followers = self.recording, self.recording.replayers.followers
        if recording.card_draws:
            move_card_to(recording.weights.home, self._card_state, recording.card_draws)  # type: ignore[arg-type]
        if recording.cpu_draws:
            torch.default_generator.set_state(memories.pop())
        if recording.changed_versions:
            torch.autograd.graph.increment_version([given.weights[at] for at in recording.changed_versions])
        if recording.weights.written and followers is not None:
            followers.stream.relied_on = followers.stream.started_on_cards
        recording.session.tally.add(recording.forward_tally)

    def _rewind_generators(self) -> None:
        if self._card_state is not None:
            move_card_to(self.recording.weights.home, self._card_state)
        if self._cpu_state is not None:
            torch.default_generator.set_state(self._cpu_state)

    def _tracked(self, results: list[Any], given: Given) -> list[Any]:
        """Give the results their place in autograd's graph, and note what backward must find unchanged."""
        recording = self.recording
        with _torch.as_kernels_run():
            token = torch.empty(0, device=recording.weights.home)
            cut = [given.inputs[at] for at in recording.cut_inputs]
            self._cut_inputs = [(x, x.clone(), record) for x, record in zip(cut, copies.watch(cut), strict=True)]
        token = functions.apply(_Whole, self, [token], *recording.wanted_of(given.inputs))
        for at, output in recording.outputs.items():
            parents = [results[parent] for parent in output.parents]
            results[at] = functions.apply(_node_named(output.node_name), self, at, [results[at]], token, *parents)
            self._outputs[at] = weakref.ref(results[at])
        self._watched = [*recording.watched_of(given.inputs), *(results[at].detach() for at in recording.saved_outputs)]
        self._versions = functions.versions_of(self._watched)
        return results

    # Backward

    def seed(self, at: int, gradient: Tensor | None) -> list[Tensor | None]:
        """Take an output's gradient. Returns those of its parents, if anyone could tell that they were missing."""
        if self._backward != _torch.backward_id():
            self._backward, self._seeds = _torch.backward_id(), {}
            inner = {parent for each in self.recording.outputs.values() for parent in each.parents}
            self._is_observed = bool(inner) and (any(map(self._is_watched, inner)) or bool(Pass.inner_inputs()))
        parents = self.recording.outputs[at].parents
        if gradient is None:
            return [None] * len(parents)
        if self._given is None or at in self._freed_outputs:
            raise RuntimeError(_FREED)
        self._seeds[at] = gradient
        return self._gradients_of_parents(at, gradient) if self._is_observed and parents else [None] * len(parents)

    def backward(self) -> Sequence[Tensor | None]:
        """Return the gradients of the inputs that have one, once every output has been given its own."""
        recording, seeds, self._seeds = self.recording, self._seeds, {}
        if not seeds:
            return [None] * len(recording.wanted)
        backward = Backward(frozenset(seeds), autocast_now())
        obstacle = self._obstacle(backward)
        if obstacle is None:
            try:
                with ORDER:
                    gradients: Sequence[Tensor | None] = self._replay_backward(seeds)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                obstacle = Obstacle.OUT_OF_MEMORY
        self._saved = self.claim = None
        if obstacle is not None:
            with self._listener.meeting(obstacle, self, backward):
                gradients = self._gradients_of_inputs(seeds)
        if not functions.keeps_graph() and not Pass.for_some_inputs:
            self._freed_outputs.update(*(recording.outputs[at].entangled for at in seeds))
            if len(self._freed_outputs) == len(recording.outputs):
                self._given, self._watched, self._cut_inputs = None, [], []
        return gradients

    def _obstacle(self, backward: Backward) -> Obstacle | None:
        """Why the recorded backward cannot stand for this one."""
        recording, given = self.recording, self._given
        assert given is not None
        changed = self._changed_places()
        if any(at in recording.saved_inputs or at < 0 for at in changed):
            raise RuntimeError(f"{_MODIFIED}: a call of a module has saved it.")
        if self._saved is None or self._is_observed or torch.is_grad_enabled() or _torch.transforms_are_active():
            return Obstacle.UNFORESEEN
        if backward != recording.backward:
            return Obstacle.OTHER_BACKWARD
        if not self.buffers.are_free():
            return Obstacle.GRADIENTS_HELD
        if self._name is not None and recording.replayers.own.graphs_named(self._name) is None:
            return Obstacle.UNFORESEEN
        is_as_recorded = settings.kernel_settings() == recording.surroundings.kernels
        return None if is_as_recorded and not self._rewritten_inputs() else Obstacle.UNFORESEEN

    def _changed_places(self) -> list[int]:
        """Of the inputs that an operator has written since the forward. An output that was saved counts as -1."""
        if (versions := functions.versions_of(self._watched)) == self._versions:
            return []
        places = [*self.recording.watched, *[-1] * len(self.recording.saved_outputs)]
        return [at for at, now, then in zip(places, versions, self._versions, strict=True) if now != then]

    def _are_weights_in_place(self) -> bool:
        assert self._given is not None
        return storages_of(self.recording.weights.memories_of(self._given.inputs)) == self._given.storages

    def _rewritten_inputs(self) -> dict[int, Tensor]:
        """The earlier values of the inputs that were cut, and then written past their counters, as through `.data`."""
        found = {}
        for at, (tensor, before, record) in zip(self.recording.cut_inputs, self._cut_inputs, strict=True):
            if not (record and copies.record_of(tensor) is record) and not torch.equal(tensor, before):
                found[at] = before
        return found

    def _replay_backward(self, seeds: dict[int, Tensor]) -> list[Tensor | None]:
        recording, given, buffers = self.recording, self._given, self.buffers
        assert given is not None and self._saved is not None
        weights, replayers, state = recording.weights, recording.replayers, self._card_state
        with torch.no_grad():
            conformed = [form.conform(seeds[at]) for at, form in recording.seeds.items()]
        with _torch.as_kernels_run():
            passing = memories_of(conformed)
        tensors, mirrors = given.weights, given.mirrors
        if self._are_weights_in_place():
            mirrors = weights.on_followers(given.inputs, given.storages)  # they may have been written through `.data`
        else:
            tensors = [each.new_empty(0).set_(storage) for each, storage in zip(tensors, given.storages, strict=True)]

        own = [self._name, Fixed(tensors), passing.own, state, buffers.own, self._saved[0]]
        theirs = [self._name, mirrors, passing.remotes, state and list(state), buffers.remote, self._saved[1]]
        split = sum(form.layout is not None for form in recording.gradients.values())
        may_draw = self._name is None and (recording.card_draws or recording.cpu_draws)  # as a checkpoint does
        with keeping_generators(weights.home) if may_draw else nullcontext():
            memories, remotes = replayers.act(BACKWARD, own, theirs, split)
        replayers.roll_call()  # a backward that fails must leave no gradients
        if self._name is None:
            weights.keep_mirrors(given.weights)
        recording.session.tally.add(recording.backward_tally)

        with _torch.as_kernels_run():
            each_own, each_remote = iter(memories), iter(remotes)
            found = {at: form.build(each_own, each_remote) for at, form in recording.gradients.items()}
        handed = buffers.hand_out(weights.trained_of(weights.of(given.inputs)), recording.filled)
        found.update(zip(recording.filled_places, handed, strict=True))
        return list(map(found.get, recording.wanted))

    # Operator by operator

    def _gradients_of_parents(self, at: int, gradient: Tensor) -> list[Tensor | None]:
        """Only what flows from this output to each, and not through another."""
        parents, received = self.recording.outputs[at].parents, {}  # type: ignore[var-annotated]

        def receive(parent: int, gradient: Tensor) -> Tensor:
            received[parent] = gradient
            return torch.zeros_like(gradient)

        results, _ = self._forward_again()
        with ExitStack() as hooks:  # a second derivative will pass through these results again
            for parent in parents:
                hooks.enter_context(results[parent].register_hook(functools.partial(receive, parent)))
            starts, create_graph = [results[parent] for parent in parents], torch.is_grad_enabled()
            torch.autograd.grad(results[at], starts, gradient, create_graph=create_graph, allow_unused=True)
        return self._guarded(list(map(received.get, parents)), results)

    def _gradients_of_inputs(self, seeds: dict[int, Tensor]) -> Sequence[Tensor | None]:
        results, twins = self._forward_again()
        ends, starts = [results[at] for at in seeds], self.recording.wanted_of(twins)
        with ExitStack() as hooks:
            # Each seed then holds all that flows into its output, as the script's hooks have left it.
            for at, seed in seeds.items() if self._is_observed else ():
                hooks.enter_context(results[at].register_hook(lambda _, seed=seed: seed))
            options: Any = {"create_graph": torch.is_grad_enabled(), "allow_unused": True}
            gradients = torch.autograd.grad(ends, starts, list(seeds.values()), **options)
        return self._guarded(gradients, results)

    def _guarded(self, gradients: Sequence[Tensor | None], results: Sequence[Any]) -> list[Tensor | None]:
        """A second derivative passes through these results, and not the script's. It must raise if that would show."""
        if not torch.is_grad_enabled():
            return list(gradients)
        call = weakref.ref(self)

        def passing(at: int, gradient: Tensor | None) -> None:
            if gradient is not None and (alive := call()) is not None and alive._is_watched(at):
                raise RuntimeError(f"{user_line()}: {_PASSED_BY}")

        for at in self._outputs:
            results[at].register_hook(functools.partial(passing, at))
        outputs = [output for reference in self._outputs.values() if (output := reference()) is not None]
        return [
            functions.apply(_Guard, each, *outputs) if each is not None and each.requires_grad else each
            for each in gradients
        ]

    def _is_watched(self, at: int) -> bool:
        return at in self.hooked_outputs or ((output := self._outputs[at]()) is not None and output.retains_grad)

    def _forward_again(self) -> tuple[Sequence[Any], list[Any]]:
        """Return the graph's results, and the inputs that they descend from."""
        recording, given = self.recording, self._given
        assert given is not None
        if self._changed_places() or not self._are_weights_in_place():
            raise RuntimeError(
                f"{user_line()}: this backward needs a replayed call to be run again, and {_MODIFIED}. "
                "Change its inputs and weights after backward, or use --replay never."
            )
        inputs, rewritten = list(given.inputs), self._rewritten_inputs()
        if recording.weights.written:
            for at, values in zip(recording.weights.written, self._snapshot.values(), strict=True):
                place = recording.weights.places[at]
                inputs[place] = values.requires_grad_(inputs[place].requires_grad)
        for at, before in rewritten.items():
            inputs[at] = before.clone().requires_grad_(inputs[at].requires_grad)
        twins = aliases_of(inputs)
        with keeping_generators(recording.weights.home), recording.surroundings.again(), torch.enable_grad():
            self._rewind_generators()
            results = recording.graph(*twins)
        for at in rewritten:
            twins[at].data.copy_(given.inputs[at].data)
        return results, twins


class _Whole(torch.autograd.Function):
    """It stands for the call's backward. Its result is a token, on which every output depends."""

    @staticmethod
    def forward(ctx: Any, call: ReplayedCall, token: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return token[0]

    @staticmethod
    def backward(ctx: Any, _: object) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.call.backward()


class _Guard(torch.autograd.Function):
    """Makes a gradient seem to depend on its call's outputs, so that autograd comes here if it is asked for theirs."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *outputs: Tensor) -> Tensor:
        ctx.outputs = list(map(weakref.ref, outputs))
        ctx.set_materialize_grads(False)
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if any(each is output() for each in Pass.inner_inputs() for output in ctx.outputs):
            raise RuntimeError(f"{user_line()}: {_PASSED_BY}")
        return gradient, *[None] * len(ctx.outputs)


@functools.cache
def _node_named(name: str) -> Any:
    """Make an output's Function. Its node is named as the one that it replaces, since printed tensors show that."""

    class Output(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, call: ReplayedCall, at: int, result: list[Tensor], *_: Tensor) -> Tensor:
            ctx.call, ctx.at = call, at
            ctx.set_materialize_grads(False)
            return result[0]

        @staticmethod
        def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
            return None, None, None, None, *ctx.call.seed(ctx.at, gradient)

    def note_hook(node: Any) -> None:
        node.call.hooked_outputs.add(node.at)

    functions.customise_nodes(Output, name, note_hook)
    return Output
