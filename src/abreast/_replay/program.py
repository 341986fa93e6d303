"""One device's program for a recorded call: plain operators and collectives, on numbered stretches of memory.

A tensor is a window on such a *slot*, so a view needs no step. A slot is freed after its last use.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast._base.errors import is_out_of_memory
from abreast._base.geometry import Window
from abreast._base.trees import leaves, mapped, tensors_in
from abreast._replay.links import Links

Slots = dict[int, Any]


class Unrecordable(Exception):
    """A call cannot be replayed. The message says why."""


def reason_for(error: Exception) -> str:
    """Word an error of the lead's or of a follower's for the report."""
    if is_out_of_memory(error):
        return "it ran out of memory"
    _, is_refusal, reason = str(error).rpartition(f"{Unrecordable.__name__}: ")
    return reason if is_refusal or isinstance(error, Unrecordable) else f"recording failed: {reason[:200]!r}"


class View(NamedTuple):
    slot: int
    dtype: torch.dtype
    window: Window
    device: torch.device
    is_as_made: bool = False  # whether it is the very tensor that a step has put in the slot


class Collective(NamedTuple):
    method: str  # of a process group
    is_on_streams: bool


class Wait(NamedTuple):
    collective: int  # its number within the half
    is_on_streams: bool


@dataclass
class Step:
    call: Callable[..., Any] | Collective | Wait
    args: Sequence[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    made: Sequence[int | None] = ()  # for each tensor that it returns, the slot if that is new
    gives_one: bool = False  # whether it returns one new tensor, and no tuple or list
    written: Sequence[int] = ()
    is_kept: bool = False  # though nothing reads its results
    is_on_host: bool = False  # which a CUDA graph cannot hold
    op: Any = None  # if it is an operator, with a view of each new tensor that it returns
    made_as: Sequence[View] = ()
    offsets: tuple[int, int] | None = None  # of the card's generator, before and after, from where the call began

    @functools.cached_property
    def read(self) -> set[int]:
        return {each.slot for each in leaves([*self.args, *self.kwargs.values()]) if type(each) is View}


class Notes(NamedTuple):
    """What a recorder has seen of a forward, or of a backward."""

    inputs: Sequence[int]
    steps: Sequence[Step]
    results: Sequence[View]


# Takes a half's steps and the slots that outlast them, and returns fewer steps that do the same.
Fuse = Callable[[Sequence[Step], set[int]], list[Step]]


class Half:
    """The forward of a program, or its backward."""

    def __init__(self, notes: Notes, needed_later: set[int], fuse: Fuse | None) -> None:
        """`needed_later` are the slots that must outlast it."""
        self.inputs, self.results = notes.inputs, notes.results
        self.steps, self.needed = _without_dead_steps(notes, needed_later)
        lasting = needed_later | {each.slot for each in notes.results}
        self.steps = self.steps if fuse is None else fuse(self.steps, lasting)
        self.collectives = [step for step in self.steps if type(step.call) is Collective]
        self.has_collectives_on_card = not all(step.is_on_host for step in self.collectives)
        self.written = {slot for step in self.steps for slot in step.written}
        self.seeks: list[int] = []  # the offsets from which the card's generator starts anew
        self._takes = list(map(_getter, notes.results))
        self._lasting = needed_later
        self._actions = self._actions_for_steps(lasting)

    def run(
        self, slots: Slots, inputs: Iterable[Tensor], links: Links, works: list[Any], seek: Callable[[int], object]
    ) -> list[Tensor]:
        """`works` gets each collective as it starts. `seek` is given each number of `seeks` in turn."""
        slots.update(zip(self.inputs, inputs, strict=True))
        for call, template, takes, kwargs, made, freed, offset in self._actions:
            args = template.copy()
            for at, take in takes:
                args[at] = take(slots)
            if offset is not None:
                seek(offset)
            if type(made) is int:
                slots[made] = call(*args, **kwargs)
            elif type(call) is Collective:
                links.start(works, *call, args)
            elif type(call) is Wait:
                links.wait(works[call.collective], call.is_on_streams)
                works[call.collective] = None  # or it would keep its tensors
            elif made:
                slots.update(zip(made, tensors_in([call(*args, **kwargs)]), strict=True))
                slots.pop(None, None)  # type: ignore[call-overload]
            else:
                call(*args, **kwargs)
            for slot in freed:
                del slots[slot]
        results = [take(slots) for take in self._takes]
        for slot in slots.keys() - self._lasting:
            del slots[slot]
        return results

    def take_part(self, links: Links, works: list[Any]) -> None:
        """After a failure, join the remaining collectives with zeros, so that no other device waits for ever."""
        for at, step in enumerate(self.collectives):
            assert isinstance(step.call, Collective)
            if at >= len(works):
                links.start(works, *step.call, mapped(step.args, View, _zeros_like))
            links.wait(works[at], step.call.is_on_streams)
            works[at] = None

    def _actions_for_steps(self, lasting: set[int]) -> list[tuple[Any, ...]]:
        last_uses = {slot: at for at, step in enumerate(self.steps) for slot in (*step.made, *step.read)}
        freed: list[list[int]] = [[] for _ in self.steps]
        for slot, at in last_uses.items():
            if slot is not None and slot not in lasting:
                freed[at].append(slot)

        actions, offset = [], None
        for step, its_freed in zip(self.steps, freed, strict=True):
            seek = None
            if step.offsets is not None:
                if step.offsets[0] != offset:
                    self.seeks.append(seek := step.offsets[0])
                offset = step.offsets[1]
            call, args, kwargs = _with_tensors_by_position(step)
            takes = [(at, _getter(each)) for at, each in enumerate(args) if _has_views(each)]
            actions.append((call, args, takes, kwargs, step.made[0] if step.gives_one else step.made, its_freed, seek))
        return actions


class Program:
    def __init__(self, forward: Notes, backward: Notes | None, fuse: Fuse | None) -> None:
        self.backward = None if backward is None else Half(backward, set(), fuse)
        saved = set() if backward is None or self.backward is None else self.backward.needed - set(backward.inputs)
        self.forward = Half(forward, saved, fuse)
        if self.forward.needed - set(forward.inputs):
            raise Unrecordable("it reads a tensor that is none of its inputs")
        self.saved = saved
        self.halves = [half for half in (self.forward, self.backward) if half is not None]
        self.can_be_captured = not any(step.is_on_host for half in self.halves for step in half.steps)


def _without_dead_steps(notes: Notes, needed_later: set[int]) -> tuple[list[Step], set[int]]:
    """Also returns the slots that must be filled beforehand. Plans try kernels out, and those trials end here."""
    inputs = set(notes.inputs)
    needed, kept = needed_later | {each.slot for each in notes.results}, []
    for step in reversed(notes.steps):
        is_read = not needed.isdisjoint(step.made) or not needed.isdisjoint(step.written)
        if step.is_kept or is_read or not inputs.isdisjoint(step.written):
            needed.difference_update(step.made)
            needed |= step.read
            kept.append(step)
    return kept[::-1], needed


def _with_tensors_by_position(step: Step) -> tuple[Any, list[Any], dict[str, Any]]:
    """A step's call, its arguments and its keywords, where no keyword stands for a tensor."""
    names = [name for name, value in step.kwargs.items() if _has_views(value)]
    if not names:
        return step.call, list(step.args), step.kwargs

    def call(*args: Any, **kwargs: Any) -> Any:
        return step.call(*args[len(names) :], **dict(zip(names, args, strict=False)), **kwargs)  # type: ignore[operator]

    others = {name: value for name, value in step.kwargs.items() if name not in names}
    return call, [*map(step.kwargs.get, names), *step.args], others


def _has_views(value: Any) -> bool:
    return any(type(each) is View for each in leaves(value))


def _getter(value: Any) -> Callable[[Slots], Any]:
    if not _has_views(value):
        return lambda slots: value
    if type(value) is not View:
        getters = list(map(_getter, value))
        return lambda slots: [each(slots) for each in getters]
    if value.is_as_made:
        return operator.itemgetter(value.slot)
    slot, dtype, (size, stride, offset) = value[:3]

    def view(slots: Slots) -> Any:
        if (memory := slots[slot]).dtype is dtype:
            return memory.as_strided(size, stride, offset)
        return memory.new_empty(0, dtype=dtype).set_(memory.untyped_storage(), offset, size, stride)

    return view


def _zeros_like(view: View) -> Tensor:
    return torch.zeros(view.window.size, dtype=view.dtype, device=view.device)
