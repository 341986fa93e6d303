"""The lead's side of a function that runs on each device's rows, forward and backward.

It is one node of the script's graph. The gradient of an argument in rows is split, and that of a whole one is a pending
sum. No rule is looked up here: the caller says how each argument is cut.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._base.frames import user_line
from abreast._base.geometry import Cut, Window, conventional, local_window, packed, resized
from abreast._base.order import ORDER
from abreast._base.simulated import seeing_cards
from abreast._comm import copies
from abreast._comm.capture import Capture
from abreast._comm.foreign_kernels import foreign_kernel, library_function
from abreast._comm.instructions import Remote
from abreast._split.kernels import tapes
from abreast._split.kernels.guards import Guard
from abreast._split.kernels.tapes import Each, Form, Made, Manner, Slot, Tape, memory_of, replaced
from abreast._split.layout import Element, Layout, cut_layout, layout_of
from abreast._split.plans.routines import Rows
from abreast._split.plans.samples.parts import order_of
from abreast._split.plans.samples.recut import recut_both_ways
from abreast._split.storage import RowStorage, SumStorage
from abreast._split.tally import Reason, Why, least_work
from abreast._split.tensor import SplitTensor, is_split, parts_of, values, wrap
from abreast._split.wrapper import is_ordinary
from abreast._torch import functions

if TYPE_CHECKING:
    from abreast._split.session import Session

_CONSTANTS = (int, float, bool, str, complex, type(None), torch.dtype, torch.device, torch.Size, Each)
_TAPES = "abreast_tapes"


class RunsWhole(Exception):
    """Raised before anything has run."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class Along(NamedTuple):
    axis: int
    cut: Cut

    def fits(self, tensor: Any) -> bool:
        return is_split(tensor) and (tensor.split_layout.axis, tensor.split_layout.cut) == self


class Joined(Enum):
    SUM = "sum"
    SAME = "same"


Join = Along | Joined


@dataclass(frozen=True, eq=False)
class InRows:
    """An argument of which each device gets its own rows. Any other tensor is needed whole."""

    tensor: Any
    along: Along


@dataclass(frozen=True)
class Kernel:
    name: str
    function: Callable[..., Any]
    is_shipped: bool = True  # and so known to be a library's, to draw nothing, and to write only to its own scratch
    seen_whole: set[int] = field(default_factory=set)  # the arguments that `Guard` has found it to leave alone


def is_traced() -> bool:
    is_captured = torch.jit.is_tracing() or torch.compiler.is_compiling() or _torch.is_faking() or Capture.is_under_way
    return is_captured or _torch.transforms_are_active() or functions.is_in_forward_mode()


def run_on_rows(kernel: Kernel, args: Any, kwargs: Any, joins: Sequence[Join], work: int | None = None) -> Any:
    """Some argument must be `InRows` and split. The last of `joins` serves all further results. Raises RunsWhole."""
    given: list[Tensor] = []
    alongs: list[Along | None] = []
    are_constants = True

    def slot(value: Any) -> Any:
        nonlocal are_constants
        if isinstance(value, Made):
            return value
        if not isinstance(value, InRows | Tensor):
            are_constants &= type(value) in _CONSTANTS or (kernel.is_shipped and isinstance(value, type))
            return value
        tensor, along = (value.tensor, value.along) if isinstance(value, InRows) else (value, None)
        for at, other in enumerate(given):
            if other is tensor and alongs[at] == along:
                return Slot(at)
        given.append(tensor)
        alongs.append(along)
        return Slot(len(given) - 1)

    arguments = replaced((tuple(args), dict(kwargs)), slot)
    with _torch.without_subclass_functions():
        call = _Call(kernel, given, alongs, joins, least_work(given) if work is None else work)
        call.send(arguments, are_constants=are_constants)
        tensors = [
            each if along is None else _in_rows(call.session, each, along)
            for each, along in zip(given, alongs, strict=True)
        ]
        if not kernel.is_shipped:
            copied = [at for at, each in enumerate(tensors) if each is not given[at]]
            wholes = [at for at, along in enumerate(alongs) if along is None]
            call.guard = Guard(kernel.name, copied, wholes, kernel.seen_whole)
        outputs = _OnRows.apply(call, *tensors)
        return call.finish(given, tensors, dict(zip(call.places, outputs, strict=True)))


def _in_rows(session: "Session", tensor: Tensor, along: Along) -> Any:
    return tensor if along.fits(tensor) else recut_both_ways(session, tensor, *along)


class _Tapes(NamedTuple):
    own: list[Tape]
    remote: Remote | None
    wholes: list[Tensor]
    storages: list[Any]  # of the split arguments that backward reads, and may overwrite


class _OnRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: "_Call", *tensors: Tensor) -> Any:
        with ORDER, _torch.not_repeating(), _torch.not_intercepting():
            kept, outputs, saved = call.forward(tensors)
        # Saved as a tensor, the tapes end with backward, and a checkpoint drops and remakes them.
        holder = torch.empty(0, device="cpu")
        ctx.call, ctx.kept = call, None
        if functions.gives_back_what_is_saved():
            setattr(holder.untyped_storage(), _TAPES, kept)
        else:
            ctx.kept, saved = kept, []
        ctx.save_for_backward(holder, *saved)  # the others, so that torch objects if the script writes to them
        ctx.set_materialize_grads(False)
        untracked = [each for at, each in zip(call.places, outputs, strict=True) if at not in kept.own[0].exits]
        ctx.mark_non_differentiable(*untracked)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if torch.is_grad_enabled() or _torch.transforms_are_active():
            raise RuntimeError(
                f"{user_line()}: {ctx.call.kernel.name} ran on each device's rows, and its backward cannot be "
                "differentiated or vectorised. Give it abreast.whole(tensor)."
            )
        holder = ctx.saved_tensors[0]
        kept = ctx.kept or getattr(holder.untyped_storage(), _TAPES)
        if not functions.keeps_graph():
            ctx.kept = None
        with _torch.without_subclass_functions():
            return None, *seeing_cards(ctx.call.backward)(kept, gradients)


class _Call:
    """It lasts as long as the script's graph does, so it holds no tensors."""

    def __init__(
        self, kernel: Kernel, given: Sequence[Any], alongs: Sequence[Along | None], joins: Sequence[Join], work: int
    ) -> None:
        first, along = next(pair for pair in zip(given, alongs, strict=True) if pair[1] and is_split(pair[0]))
        assert along is not None
        self.kernel, self.session, self._alongs, self._joins = kernel, first.split_layout.session, alongs, joins
        self._devices, self._home, self._origin = self.session.devices, first.device, first.split_storage.origin
        self._work, self._why = work, Why(kernel.name, Reason.MIXES_ROWS)
        cut = next(each.cut for each in alongs if each is not None)
        self._idle = [device for device in range(self._devices.count) if not cut.rows(device)]
        self._is_differentiated = torch.is_grad_enabled()
        self._require_grad = [each.requires_grad for each in given]
        self.guard: Guard | None = None
        self.places: list[int] = []  # of the node's outputs, among the results and then the arguments
        self._check(given)

    def _check(self, given: Sequence[Any]) -> None:
        followers = self._devices.followers
        if 0 in self._idle:
            raise RunsWhole(Reason.ONE_ROW)
        if followers is not None and followers.manner is not tuple:
            raise RunsWhole(Reason.UNDER_FIT)  # a follower's parts may have no memory yet
        if not self._devices.are_reachable:
            raise RunsWhole(Reason.UNUSUAL_INPUT)
        for tensor, along in zip(given, self._alongs, strict=True):
            is_plain = isinstance(tensor, nn.Parameter) or type(tensor).__torch_function__ is _torch.no_torch_function
            if not (is_plain or type(tensor) is Tensor) or tensor.is_meta or (along and not tensor.numel()):
                raise RunsWhole(Reason.UNUSUAL_INPUT)
            if not isinstance(tensor, SplitTensor):
                if _torch.has_own_dispatch(tensor) or not is_ordinary(tensor):
                    raise RunsWhole(Reason.UNUSUAL_INPUT)
            elif tensor.split_layout.session is not self.session:
                raise RunsWhole(Reason.OTHER_CUT)
            elif any(map(_torch.has_own_dispatch, tensor.split_storage.parts)):
                raise RunsWhole(Reason.UNDER_FIT)
            elif along and getattr(tensor.split_storage, "exposed", False):
                raise RunsWhole(Reason.LEAVES_TORCH)  # what it wrote to the parts would be lost

    def send(self, arguments: Any, *, are_constants: bool) -> None:
        self._arguments, self._sent = arguments, None
        if (followers := self._devices.followers) is not None:
            # Other arguments may be of the script's own classes, and must travel as the function does.
            sent = self.kernel.function, None if are_constants else arguments
            with ORDER:
                if self.kernel.is_shipped and are_constants:
                    remote = library_function(followers, sent, self._home)
                else:
                    remote = foreign_kernel(followers, sent, self._home, self.kernel.name)
            if remote is None:
                raise RunsWhole(Reason.NOT_SENT)
            self._sent = remote, tapes.Boxed(arguments if are_constants else None)

    def _on_each(
        self,
        own: Sequence[Tape],
        step: Callable[[Tape, int, list[Tensor]], None],
        tensors: Sequence[Any],
        manner: Manner,
        routine: Callable[..., Any],
        row_with: Callable[[list[Any]], list[Any]],
        also_read: Sequence[Tensor] = (),
    ) -> tuple[Remote | None, list[Tensor]]:
        """`tensors` are whole or in rows, as `manner` says. Returns the followers' tapes, and what was read whole."""
        devices, pairs = self._devices, list(zip(tensors, manner.rows, strict=True))
        local = [
            [parts_of(each)[slot] if rows else devices.bring(each, self._home, slot) for each, rows in pairs]
            for slot in range(len(own))
        ]
        read = [each for row in local for each, rows in zip(row, manner.rows, strict=True) if not rows]

        def run_steps() -> None:
            for slot, (tape, device) in enumerate(zip(own, devices.held, strict=True)):
                if device not in self._idle:
                    with _on(devices.place(self._home, slot)):
                        step(tape, device, local[slot])

        run = functools.partial(copies.only_reading, [*read, *also_read], run_steps)
        _forget_gathered([each.split_storage for each, rows in pairs if rows])
        if devices.followers is None:
            run()
            return None, read
        row = row_with([each.split_storage.remote if rows else each for each, rows in pairs])
        return devices.followers.run(routine, row, 1, then=run)[0][0], read

    def _taken(self, tensors: Sequence[Any], alongs: Sequence[Along | None]) -> tuple[list[Any], Manner]:
        taken = [each if along else values(each, self._why) for each, along in zip(tensors, alongs, strict=True)]
        rows = [_rows_of(each.split_layout) if along else None for each, along in zip(tensors, alongs, strict=True)]
        return taken, Manner(rows, self._idle, tapes.autocast_now())

    def forward(self, tensors: Sequence[Any]) -> tuple[_Tapes, list[Tensor], list[Tensor]]:
        """Returns the tapes, the node's outputs, and those of its tensors that backward will read."""
        taken, manner = self._taken(tensors, self._alongs)
        manner = manner._replace(is_differentiated=self._is_differentiated, require_grad=self._require_grad)
        own, arguments, guard = [Tape() for _ in self._devices.held], self._arguments, self.guard
        self._arguments = self.guard = None
        if guard is not None:
            guard.before(taken, self._home)
        remote, read = self._on_each(
            own,
            lambda tape, device, row: tape.forward(device, self.kernel.function, arguments, row, manner),
            taken,
            manner,
            tapes.forward,
            lambda row: [*(self._sent or ()), row, manner],
        )
        lead, count = own[0], len(own[0].made) - len(tensors)
        written = [at for at, each in enumerate(lead.given) if self._alongs[at] and functions.writes_to(each)]
        self._changed = list(filter(lead.has_new_history, written))
        self._overwritten = {*written, *(guard.after(lead) if guard else ())} - set(self._changed)
        joins = [self._joins[min(at, len(self._joins) - 1)] for at in range(count)]
        self._all_joins: list[Any] = [*joins, *self._alongs]
        arguments_at = {id(each): at for at, each in enumerate(lead.given)}
        # What `finish` gives back: an argument, an output of the node, or a value that is no tensor.
        self._structure, self._results = lead.structure, []
        for at, result in enumerate(lead.made[:count]):
            if not isinstance(result, Tensor):
                self._check_value(result, joins[at])
                self._results.append(result)
            elif id(result) in arguments_at:
                self._results.append(Slot(count + arguments_at[id(result)]))
            else:
                self._results.append(Slot(at))
                self.places.append(at)
        self.places += [count + at for at in self._changed]
        shared = {at: lead.made[at].data.clone() for at in self.places if self._all_joins[at] is Joined.SAME}
        apart = [at for at in self.places if at not in shared]
        for tape in own:
            tape.note_exits(self.places if tape is lead else apart)
        is_read = [memory_of(each) in lead.saved if isinstance(each, Tensor) else False for each in lead.made]
        joined = self._joined(own, remote, [(at, self._all_joins[at]) for at in apart], None) | shared
        saved = [each for at, each in enumerate(tensors) if is_read[count + at] and at not in self._changed]
        storages = [each.split_storage for each in saved if is_split(each)]
        saved += [joined[at] for at in apart if is_read[at] and at < count and isinstance(joins[at], Along)]
        self._count_work(self._work)
        return _Tapes(own, remote, read, storages), [joined[at] for at in self.places], saved

    def _check_value(self, result: object, join: Join) -> None:
        if result is not None and join is not Joined.SAME:
            raise RuntimeError(
                f"{user_line()}: {self.kernel.name} gave a {type(result).__name__} where its rule has a tensor. "
                "Write `same` for a result that every device computes alike."
            )

    def _count_work(self, work: int) -> None:
        with torch.set_grad_enabled(self._is_differentiated):
            self.session.tally.ran_split(work)
        if self._origin is not None:
            self._origin.feeds_work = True

    def finish(self, given: Sequence[Tensor], tensors: Sequence[Tensor], outputs: dict[int, Tensor]) -> Any:
        """Let the script's own tensors see what the function wrote, and return its results."""
        count = len(self._results)
        for at in self._changed:
            given[at].copy_(outputs[count + at])
        for at in self._overwritten:
            if given[at] is not tensors[at]:
                given[at].data.copy_(tensors[at].data)
        found = {**outputs, **{count + at: each for at, each in enumerate(given)}}
        results = [found[each.at] if isinstance(each, Slot) else each for each in self._results]
        return functions.tree_unflatten(results, self._structure)

    def backward(self, kept: _Tapes, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        keeps_graph = functions.keeps_graph()
        incoming = {at: each for at, each in zip(self.places, gradients, strict=True) if each is not None}
        places = list(incoming)
        alongs = [join if isinstance(join := self._all_joins[at], Along) else None for at in places]
        tensors = [
            incoming[at] if along is None else _in_rows(self.session, incoming[at], along)
            for at, along in zip(places, alongs, strict=True)
        ]
        with ORDER, _torch.not_repeating(), _torch.not_intercepting():
            taken, manner = self._taken(tensors, alongs)
            _forget_gathered(kept.storages)
            remote, _ = self._on_each(
                kept.own,
                lambda tape, device, row: tape.backward(places, row, manner, keeps_graph),
                taken,
                manner,
                tapes.backward,
                lambda row: [kept.remote, places, row, manner, keeps_graph],
                kept.wholes,
            )
            wanted = [at for at, each in enumerate(kept.own[0].made) if each is not None]
            joins = [(at, self._alongs[at] or Joined.SUM) for at in wanted]
            joined = self._joined(kept.own, remote, joins, keeps_graph)
        self._count_work(2 * self._work)
        return [joined.get(at) for at in range(len(self._alongs))]

    def _joined(
        self, own: Sequence[Tape], remote: Remote | None, joins: Sequence[tuple[int, Join]], keeps_graph: bool | None
    ) -> dict[int, Tensor]:
        """`keeps_graph` is None in forward."""
        devices, session = self._devices, self.session
        layouts = [self._layout(own[0].made[at], join) for at, join in joins]
        forms = [_form_of(at, layout) for (at, _), layout in zip(joins, layouts, strict=True)]
        take: Any = tapes.take_results if keeps_graph is None else tapes.take_gradients
        options = () if keeps_graph is None else (keeps_graph,)
        held = []
        try:
            for slot, (tape, device) in enumerate(zip(own, devices.held, strict=True)):
                placed = [form._replace(device=devices.place(form.device, slot)) for form in forms]
                held.append(take(device, tape, placed, *options))
        except RuntimeError as error:
            error.add_note(f"abreast: {user_line()}: this is about {self.kernel.name}.")
            raise
        remotes: Sequence[Remote | None] = [None] * len(forms)
        if devices.followers is not None:
            remotes = devices.followers.run(take, [remote, forms, *options], len(forms))[0]
        joined: dict[int, Tensor] = {}
        for form, layout, parts, each in zip(forms, layouts, map(list, zip(*held, strict=True)), remotes, strict=True):
            bands: Any = layout.held_as
            if not form.is_sum:
                joined[form.at] = wrap(layout, RowStorage(session, parts, each, bands, self._origin), parts)
            elif 0 in layout.window.size:
                joined[form.at] = parts[0]
            else:
                joined[form.at] = wrap(layout, SumStorage(session, parts, form.dtype, each))
        return joined

    def _layout(self, leads: Tensor, join: Join) -> Layout:
        size, element = tuple(leads.shape), Element(leads.dtype, leads.device)
        order = order_of(conventional(leads.detach()).stride())
        if not isinstance(join, Along):
            return layout_of(self.session, Window(size, packed(size, order)), element, None)
        axis, cut = join
        has_rows = size[axis : axis + 1] == (cut.rows(0),)
        if has_rows:
            size = resized(size, axis, cut.length)
        if not has_rows or 0 in size:
            raise RuntimeError(
                f"{user_line()}: the rule for {self.kernel.name} is wrong: given {cut.rows(0)} rows, it gave a result "
                f"of shape {list(leads.shape)}, which does not have them on axis {axis}."
            )
        return cut_layout(self.session, Window(size, packed(size, order)), element, axis, cut)


def _on(place: torch.device) -> Any:
    """Someone else's kernel launches on the current card."""
    return torch.cuda.device(place) if place.type == "cuda" else contextlib.nullcontext()


def _forget_gathered(storages: Sequence[Any]) -> None:
    """A kernel may write through a pointer, and so leave a gathered copy stale."""
    for storage in storages:
        if not storage.exposed:
            storage.copy = None


_rows_of = functools.lru_cache(maxsize=1024)(Rows)


@functools.lru_cache(maxsize=1024)
def _form_of(at: int, layout: Layout) -> Form:
    window, axis, cut, devices = layout.window, layout.axis, layout.cut, range(layout.session.devices.count)
    windows = [window if axis is None or cut is None else local_window(window, axis, cut, each) for each in devices]
    return Form(at, windows, layout.element.dtype, layout.element.device, layout.held_as is None)
