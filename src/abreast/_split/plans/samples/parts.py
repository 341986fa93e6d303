"""What the devices hold between a split tensor and the next: slabs with halos, which are no tensor's parts."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.errors import is_out_of_memory
from abreast._base.geometry import Cut, Shape, Window, conventional, packed, resized
from abreast._base.trees import leaves, tensors_in
from abreast._comm import copies
from abreast._comm.instructions import Remote
from abreast._ops.operators import Call, bound
from abreast._split.axis_choice import Site
from abreast._split.layout import Element, PerDevice, cut_layout, layout_of
from abreast._split.plans.routines import Rows, Term
from abreast._split.plans.samples.routes import Spread, route_of
from abreast._split.storage import RowStorage, SumStorage
from abreast._split.tally import Reason, Why
from abreast._split.tensor import SplitTensor, kept, parts_of, values, wrap

if TYPE_CHECKING:
    from abreast._split.session import Session


class Refused(Exception):
    """By a kernel. The whole operator had better be the one to say why."""


class Parts(NamedTuple):
    own: list[Tensor]
    remote: Remote | None


def order_of(stride: Sequence[int]) -> Shape:
    return tuple(range(len(stride), 0, -1)) if 0 in stride else tuple(stride)


def kept_cut(tensor: Tensor) -> Cut | None:
    """How the forward was split, if this is what its kernels kept."""
    held_as = tensor.split_layout.held_as if isinstance(tensor, SplitTensor) else None
    return held_as.cut if isinstance(held_as, PerDevice) else None


class Local:
    """Runs routines on every device, for one call. Its results descend from `like`."""

    def __init__(self, session: "Session", like: Tensor, name: str) -> None:
        self.session, self.count = session, session.devices.count
        self.why = Why(name, Reason.MIXES_ROWS)
        self.origin: Site | None = getattr(getattr(like, "split_storage", None), "origin", None)
        self._home = like.device

    def even(self, length: int) -> Cut:
        return Cut.even(length, self.count, in_sample=True)

    def each(self, routine: Callable[..., Sequence[Tensor]], *row: Any, results: int = 1) -> list[Parts]:
        """A tensor in the row is needed whole."""
        devices = self.session.devices
        row = _replaced(row, Tensor, lambda each: values(each, self.why))
        rows = [self._on_slot(row, slot) for slot in range(len(devices.held))]

        def own() -> list[Sequence[Tensor]]:
            return [routine(device, *each) for device, each in zip(devices.held, rows, strict=True)]

        remotes: Sequence[Remote | None] = [None] * results
        if devices.followers is None:
            made = own()
        else:
            remotes, made = devices.followers.run(
                routine, _replaced(row, Parts, lambda each: each.remote), results, then=own
            )
        return [Parts([each[at] for each in made], remote) for at, remote in enumerate(remotes)]

    def one(self, routine: Callable[..., Sequence[Tensor]], *row: Any) -> Parts:
        return self.each(routine, *row)[0]

    def call(
        self, call: Call, tensors: Mapping[str, Any], changes: Sequence[Mapping[str, Any]], wanted: Sequence[int] = (0,)
    ) -> list[Parts]:
        """The operator itself, with other tensors and each device's own arguments. Gives the `wanted` results."""
        given = {**call.given, **tensors}
        form = _Form(call.operator.op, tuple(given), call.keywords, changes, wanted)
        run = functools.partial(self.each, _call, form, list(given.values()), results=len(wanted))
        read = tensors_in(value for name, value in given.items() if name not in call.operator.written)
        return copies.only_reading(read, run)

    def rows(self, tensor: Any) -> Parts:
        own = parts_of(tensor)
        return Parts(own, self.session.devices.make(_viewed, tensor.split_storage.remote, Rows(tensor.split_layout)))

    def stretches(self, whole: Tensor, axis: int, ranges: Sequence[Sequence[int]]) -> Parts:
        """Of a small tensor, which every device is sent."""
        return self.one(_stretch, whole, axis, ranges)

    def kept(self, parts: Parts, cut: Cut) -> Tensor:
        """What each device's kernel keeps for its backward."""
        return kept(self.session, PerDevice(None, cut), *parts)

    def own(self, kept: Any) -> Parts:
        return Parts(kept.split_storage.parts, kept.split_storage.remote)

    def moved(
        self, parts: Parts, size: Sequence[int], order: Shape, source: Spread, target: Spread, *, adds: bool = False
    ) -> Parts:
        route, arrived = route_of(tuple(size), order, source, target, adds), None
        if elements := sum(map(sum, route.lengths)):
            leaving = self.one(route, parts)
            arrived = Parts(*self.session.devices.all_to_all(leaving.own, route.lengths, leaving.remote))
            self.session.tally.exchanged_bytes += elements * parts.own[0].itemsize
        return self.one(route, parts, arrived)

    def fetched(self, tensor: Any, target: Spread) -> Parts:
        """Of a tensor that `is_split`."""
        source = Spread.of_cut(tensor.split_layout.axis, tensor.split_layout.cut)
        if source == target:
            return self.rows(tensor)
        return self.moved(self.rows(tensor), tensor.shape, order_of(tensor.stride()), source, target)

    def split(self, parts: Parts, axis: int, cut: Cut, order: Sequence[int] | None = None) -> SplitTensor:
        """Of new tensors. Its memory has the given order, or else that of the first."""
        first = parts.own[0]
        size = resized(first.shape, axis, cut.length)
        window = Window(size, packed(size, order or order_of(conventional(first).stride())))
        layout = cut_layout(self.session, window, Element(first.dtype, self._home), axis, cut)
        own, remote = self.one(_conformed, parts, Rows(layout))
        bands: Any = layout.held_as
        return wrap(layout, RowStorage(self.session, own, remote, bands, self.origin), own)

    def summed(self, parts: Parts) -> SplitTensor:
        first = parts.own[0]
        window = Window(tuple(first.shape), packed(first.shape, order_of(conventional(first).stride())))
        own, remote = self.one(_conformed, parts, Term(window))
        layout = layout_of(self.session, window, Element(first.dtype, self._home), None)
        return wrap(layout, SumStorage(self.session, own, first.dtype, remote))

    def _on_slot(self, row: Any, slot: int) -> Any:
        brought = _replaced(row, Tensor, lambda each: self.session.devices.bring(each, self._home, slot))
        return _replaced(brought, Parts, lambda each: each.own[slot])


def _replaced(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    if type(value) in (list, tuple):
        return [_replaced(each, kind, replace) for each in value]
    return replace(value) if isinstance(value, kind) else value


class _Form(NamedTuple):
    op: Any
    names: Sequence[str]
    keywords: Sequence[str]
    changes: Sequence[Mapping[str, Any]]
    wanted: Sequence[int]


def _call(device: int, form: _Form, row: list[Any]) -> list[Tensor]:
    changed = [form.changes[device].get(name, value) for name, value in zip(form.names, row, strict=True)]
    try:
        result = bound(_torch.kernel(form.op), changed, form.keywords)()
    except (RuntimeError, IndexError, ValueError) as error:
        if device or is_out_of_memory(error):
            raise
        raise Refused from error
    return [result] if isinstance(result, torch.Tensor) else [leaves(result)[at] for at in form.wanted]


def _stretch(device: int, whole: Tensor, axis: int, ranges: Any) -> list[Tensor]:
    start, stop = ranges[device]
    return [whole.narrow(axis, start, stop - start)]


def _viewed(device: int, part: Tensor, rows: Rows) -> list[Tensor]:
    return [rows.of_part(part, device)]


def _conformed(device: int, result: Tensor, form: Rows | Term) -> list[Tensor]:
    return [form.as_part(result, device)]
