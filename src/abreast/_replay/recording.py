"""Making a recording: the graph and its backward run once through the ordinary plans, while every device takes notes.

That run leaves no trace. It works on copies of the passing inputs, and the weights, generators and counts are put back.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from abreast import _torch
from abreast._base.patching import patched
from abreast._base.pure_graph import PureGraph
from abreast._comm.instructions import Remote
from abreast._ops.operators import aten
from abreast._replay.devices import Replayers
from abreast._replay.draws import CardState, keeping_generators
from abreast._replay.fingerprint import Fingerprint, Fingerprinting
from abreast._replay.gradient_buffers import GradientBuffers
from abreast._replay.gradient_store import GradientStore
from abreast._replay.outputs import Output, outputs_of
from abreast._replay.program import Unrecordable
from abreast._replay.replayer import TRIAL, Fixed, GraphName
from abreast._replay.surroundings import Autocast, Surroundings, autocast_as
from abreast._replay.values import Form, Memories, in_rows_or_plain, is_misaligned, memories_of
from abreast._replay.weights import Weights, picker
from abreast._split.cut_inputs import originals_apart, saved_originals
from abreast._split.session import Session
from abreast._split.shortcuts import connected_extension
from abreast._split.tally import Tally
from abreast._torch.functions import writes_to
from abreast._torch.holders import name_of_storage, storages_of


class Backward(NamedTuple):
    """What a recorded backward is for."""

    seeded: frozenset[int]  # the outputs that are given a gradient
    autocast: Autocast


class DiffersFromPython(Unrecordable):
    def __init__(self) -> None:
        super().__init__("Dynamo's graph does not run the operators that its Python does")


class Given(NamedTuple):
    """A call's inputs, as programs take them."""

    inputs: Sequence[Any]
    weights: Sequence[Tensor]  # their memories
    storages: list[UntypedStorage]  # which a graph reads, though the script should drop them
    mirrors: Remote | None
    passing: list[Any]  # in rows or plain, and numbers
    memories: Memories

    @classmethod
    def of(cls, inputs: Sequence[Any], weights: Weights, passing: list[Any]) -> "Given":
        with _torch.as_kernels_run():
            memories = memories_of([each for each in passing if isinstance(each, Tensor)])
        storages = storages_of(fixed := weights.memories_of(inputs))
        return cls(inputs, fixed, storages, weights.on_followers(inputs, storages), passing, memories)


class Recording:
    """Hold `ORDER` to make one. Raises Unrecordable, or any error of the graph's."""

    def __init__(
        self,
        session: Session,
        trace: PureGraph,
        weights: Weights,
        given: Given,
        buffers: GradientBuffers,
        python: Fingerprint,
        backward: Backward | None,
        options: Mapping[str, Any] | None,
    ) -> None:
        """With no `backward`, it expects gradients for the last outputs, or for those of them that are numbers.

        With `options`, Inductor fuses its programs.
        """
        self.session, self.graph, self.weights = session, trace.graph, weights
        self._finish, self._options = trace.finish, options
        self.surroundings = Surroundings.now()
        self.replayers = Replayers(weights.home, session.devices.followers)
        self.replayers.own.sampled_weights = weights.written
        self.may_be_captured = weights.home.type == "cuda"
        self.forward_tally = self.backward_tally = Tally()
        self.nbytes = 0  # that a forward leaves on a card

        self.results: list[Any] = []  # a form for each tensor, and each number itself
        self.outputs: dict[int, Output] = {}
        self.backward: Backward
        self.seeds: dict[int, Form] = {}
        self.filled: list[int] = []  # the places of the buffers that backward fills
        self.gradients: dict[int, Form] = {}  # of passing inputs, by their places among all inputs
        self.changed_versions: list[int] = []  # the places of the weights whose counters the forward moves
        self.saved_inputs: set[int] = set()
        self.cut_inputs: list[int] = []  # those of which only a split copy is saved
        self.saved_outputs: list[int] = []
        self.cpu_draws = False
        self.card_draws = 0  # by how far the forward moves the card's generator

        with self._leaving_no_trace(given), self._on_the_ordinary_path(given):
            self._record(given, buffers, python, backward)
        self.wanted = sorted(set().union(*(each.inputs for each in self.outputs.values())))  # the inputs with gradients
        self.filled_places = [weights.places[weights.trained[at]] for at in self.filled]
        written = {weights.places[at] for at in weights.written}
        tensors = (at for at, each in enumerate(given.inputs) if isinstance(each, Tensor) and not each.is_inference())
        self.watched = [at for at in tensors if at not in written]  # the inputs whose counters backward compares
        self.wanted_of, self.watched_of = picker(self.wanted), picker(self.watched)
        self.are_outputs_alike = len({each.inputs for each in self.outputs.values()}) < 2

        self.replayers.roll_call()
        self.try_out(None, given, buffers, is_reference=False)

    def try_out(self, name: GraphName | None, given: Given, buffers: GradientBuffers, *, is_reference: bool) -> None:
        """Run the programs, or their graphs, for their samples alone."""
        state = CardState.of(self.weights.home)
        own = [name, Fixed(given.weights), self.own_passing(given), state, buffers.own, is_reference]
        theirs = [name, given.mirrors, given.memories.remotes, state and list(state), buffers.remote, is_reference]
        with self._leaving_no_trace(given):
            self.replayers.act(TRIAL, own, theirs)
        self.replayers.roll_call()
        if not is_reference:
            self.replayers.tell("forget_samples")

    def own_passing(self, given: Given) -> list[Tensor]:
        return [*given.memories.own, torch.default_generator.get_state()] if self.cpu_draws else given.memories.own

    @contextmanager
    def _leaving_no_trace(self, given: Given) -> Iterator[None]:
        tally = self.session.tally
        with ExitStack() as stack:
            stack.callback(self.weights.keep_mirrors, given.weights)
            stack.callback(self.weights.forget_written, given.weights)
            stack.callback(self.weights.snapshot(given.weights).restore)
            stack.callback(tally.go_back_to, tally.counts())
            stack.enter_context(keeping_generators(self.weights.home))
            yield

    @contextmanager
    def _on_the_ordinary_path(self, given: Given) -> Iterator[None]:
        """With no shortcut that a recorder would miss, and all in the thread that holds `ORDER`."""
        followers = self.session.devices.followers
        with ExitStack() as stack:
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(patched(self.session, batches=None))
            stack.enter_context(originals_apart())
            if followers is not None:
                stack.enter_context(patched(followers.mirrors, are_checked=False))
                if followers.outlet is not None and (helper := connected_extension()) is not None:
                    helper.follow(False)
                    stack.callback(helper.follow, True)
            if (shares := self.session.gradients.shares) is not None:
                stack.enter_context(shares.apart(given.inputs))
            self.weights.forget_other_copies(given.weights)
            yield

    def _record(self, given: Given, buffers: GradientBuffers, python: Fingerprint, backward: Backward | None) -> None:
        replayers, home = self.replayers, self.weights.home
        twins, memories = self._twins_of(given)
        state, cpu_state = CardState.of(home), torch.default_generator.get_state()
        allocated = torch.cuda.memory_allocated(home) if home.type == "cuda" else 0
        try:
            own = [Fixed(given.weights), memories.own, state]
            replayers.tell("begin", own, [given.mirrors, memories.remotes, state and list(state)])
            replayers.own.recorder.start_from(cpu_state, functools.partial(replayers.tell_followers, "learn_cpu_state"))
            results = self._run_forward(twins, given, python)
            self.nbytes = torch.cuda.memory_allocated(home) - allocated if home.type == "cuda" else 0
            self.card_draws = 0 if state is None else CardState.of(home).offset - state.offset  # type: ignore[union-attr]
            if self.card_draws and any(isinstance(x, Tensor) and is_misaligned(x) for x in given.passing):
                raise Unrecordable("its draws may depend on the address of an input")
            self._note_outputs(results, twins, backward)
            self._run_backward(results, twins, given, buffers)
        finally:
            replayers.own.stop_recording()
            if replayers.followers is not None and replayers.followers.stream.is_sound:
                replayers.tell_followers("stop_recording")
        self._note_what_is_saved(twins, given)

    def _twins_of(self, given: Given) -> tuple[list[Any], Memories]:
        """Aliases of the weights, which no hook is on, and copies of the other inputs. Also the copies' memories."""
        devices, twins = self.session.devices, list(given.inputs)
        with _torch.as_kernels_run():
            own = [each.clone() for each in given.memories.own]
            memories = Memories(own, [devices.make(_cloned, each) for each in given.memories.remotes])  # type: ignore[misc]
            each_own, each_remote = iter(memories.own), iter(memories.remotes)
            for place, value in zip(self.weights.passing_places, given.passing, strict=True):
                if isinstance(value, Tensor):
                    twins[place] = Form.of(value, self.session).build(each_own, each_remote)
        for place in self.weights.passing_places:
            if isinstance(twins[place], Tensor) and given.inputs[place].requires_grad:
                with torch.inference_mode(False):
                    twins[place].requires_grad_()
        return aliases_of(twins), memories

    def _run_forward(self, twins: list[Any], given: Given, python: Fingerprint) -> Sequence[Any]:
        versions, modes = list(map(writes_to, given.weights)), (Surroundings.now(), torch.is_grad_enabled())
        fingerprinting = Fingerprinting(twins, self.session.devices.followers)
        with torch.set_grad_enabled(modes[1]), autocast_as(modes[0].autocast), fingerprinting.active():
            results = self.graph(*twins)
            returned = results if self._finish is None else self._finish(twins, results)
            if (Surroundings.now(), torch.is_grad_enabled()) != modes:
                raise Unrecordable("it changes one of torch's modes for good")
        self.fingerprint = fingerprinting.fingerprint(returned)
        if not self.fingerprint.agrees_with(python):
            raise DiffersFromPython
        self.changed_versions = [at for at, each in enumerate(given.weights) if writes_to(each) != versions[at]]
        return results

    def _note_outputs(self, results: Sequence[Any], twins: list[Any], backward: Backward | None) -> None:
        storages = [name_of_storage(each) for each in results if isinstance(each, Tensor) and each.numel()]
        of_inputs = {name_of_storage(each) for each in twins if isinstance(each, Tensor)}
        if len(set(storages) - of_inputs) < len(storages):
            raise Unrecordable("it returns a view of an input, or of another result")
        self.outputs = outputs_of(results, twins)
        passing = set(self.weights.passing_places)
        if len({each.inputs & passing for each in self.outputs.values()}) > 1:
            raise Unrecordable("its results have gradients for different inputs")
        ends = self.outputs.keys() - {parent for each in self.outputs.values() for parent in each.parents}
        losses = {at for at in ends if not results[at].dim()}
        self.backward = backward or Backward(frozenset(losses or ends), (None, None))
        cut = {name_of_storage(each) for each in saved_originals()}
        self.cut_inputs = [at for at in passing if isinstance(twins[at], Tensor) and name_of_storage(twins[at]) in cut]

    def _run_backward(self, results: Sequence[Any], twins: list[Any], given: Given, buffers: GradientBuffers) -> None:
        recorder, tally, seeded = self.replayers.own.recorder, self.session.tally, sorted(self.backward.seeded)
        tensors = {at: in_rows_or_plain(each) for at, each in enumerate(results) if isinstance(each, Tensor)}
        self.results = [
            Form.of(tensors[at], self.session) if at in tensors else each for at, each in enumerate(results)
        ]
        seeds = [torch.empty_like(tensors[at], requires_grad=False) for at in seeded]
        self.seeds = {at: Form.of(seed, self.session) for at, seed in zip(seeded, seeds, strict=True)}
        with _torch.as_kernels_run():
            made, blank = memories_of(list(tensors.values())), memories_of(seeds)
        self.cpu_draws = recorder.has_used_cpu_generator()
        own = [Fixed(given.weights), [*made.own, *[recorder.cpu_state()] * self.cpu_draws], buffers.own, blank.own]
        self.replayers.tell("turn", own, [given.mirrors, made.remotes, buffers.remote, blank.remotes])

        store, before = GradientStore(buffers, self.session), tally.counts()
        states = CardState.of(self.weights.home), recorder.cpu_state()
        wanted = sorted(set().union(*(self.outputs[at].inputs for at in seeded)))
        for place, at in enumerate(self.weights.trained):
            if self.weights.places[at] in wanted:
                weight = given.inputs[self.weights.places[at]]
                twins[self.weights.places[at]].register_hook(functools.partial(store.arrived, place, weight))
        with autocast_as(self.backward.autocast), patched(GradientStore, current=store):
            ends, starts = [results[at] for at in seeded], [twins[at] for at in wanted]
            found = torch.autograd.grad(ends, starts, seeds, allow_unused=True) if wanted else ()
        if CardState.of(self.weights.home) != states[0] or recorder.cpu_state() is not states[1]:
            raise Unrecordable("its backward draws random numbers")
        with torch.no_grad():
            store.finish()
            passing = {at: each for at, each in zip(wanted, found, strict=True) if at in self.weights.passing_places}
            gradients = {at: in_rows_or_plain(each) for at, each in passing.items() if each is not None}
        self.filled, self.backward_tally = store.filled, tally.since(before)
        self.backward_tally.replayed_work = self.backward_tally.work
        self.gradients = {at: Form.of(each, self.session) for at, each in gradients.items()}
        with _torch.as_kernels_run():
            made = memories_of(list(gradients.values()))
        theirs = [made.remotes, buffers.remote, store.filled if buffers.are_mirrored else [], bool(seeded)]
        own = [made.own, buffers.own, store.filled, bool(seeded)]
        self.replayers.tell("end", [*own, self._options], [*theirs, self._options])

    def _note_what_is_saved(self, twins: list[Any], given: Given) -> None:
        """A write to what backward reads must raise, as autograd's own check would have it."""
        program, held = self.replayers.own.program, len(self.session.devices.held)
        if program.backward is not None and not program.backward.written.isdisjoint(program.forward.inputs):
            raise Unrecordable("its backward writes to a buffer")
        owners = list(self.weights.places)
        for place, value in zip(self.weights.passing_places, given.passing, strict=True):
            if isinstance(value, Tensor):
                owners += [place] * (held if hasattr(value, "split_layout") else 1)
        slots = zip(owners, program.forward.inputs, strict=False)
        self.saved_inputs = {place for place, slot in slots if slot in program.saved} | set(self.cut_inputs)

        forms = [(at, form) for at, form in enumerate(self.results) if isinstance(form, Form)]
        owners = [at for at, form in forms for _ in range(held if form.layout else 1)]
        views = zip(owners, program.forward.results, strict=False)
        self.saved_outputs = sorted({at for at, view in views if view.slot in program.saved})


def aliases_of(inputs: Sequence[Any]) -> list[Any]:
    """Gradients are taken for these, and so set off none of the inputs' hooks. Autocast keeps no cast of them."""
    with torch.enable_grad():
        return [aten.alias.default(each) if isinstance(each, Tensor) else each for each in inputs]


def _cloned(device: int, part: Tensor) -> list[Tensor]:
    return [part.clone()]
