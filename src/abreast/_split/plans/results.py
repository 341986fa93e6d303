"""From each device's result of an operator to the one tensor that the script sees."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from abreast._geometry import Cut, Window, densified, packed, resized, stretched
from abreast._rules.notation import Held, Term
from abreast._split.layout import Element, Layout, PerDevice, cut_layout, layout_of
from abreast._split.plans.choice import Choice, axis_of
from abreast._split.sites import Site
from abreast._split.storage import PerDeviceStorage, RowStorage, SumStorage
from abreast._split.tensor import is_ordinary, wrap

if TYPE_CHECKING:
    from abreast._split.session import Session

# Given the results of the devices that this process holds, and the cut from which they descend.
Join = Callable[[Sequence[Any], Site | None], Any]


class CannotSplit(Exception):
    """The kernel did not do what its rule expects."""


class Joiner:
    """Learns how to join results from a sample: what the kernel gave for `rows` rows.

    Every rank must settle on the same strides. With `contiguous`, the sample's are not trusted to be those.
    """

    def __init__(self, session: "Session", choice: Choice, rows: int, *, contiguous: bool) -> None:
        self._session = session
        self._choice = choice
        self._rows = rows
        self._contiguous = contiguous
        self.layouts: list[Layout | None] = []  # of the results, as a recipe has them
        self.is_simple = True  # whether those say all that there is to joining

    def learn(self, sample: Any, terms: Sequence[Term], combine: Callable[[Tensor], Tensor] | None) -> Join:
        if isinstance(sample, tuple | list):
            self.is_simple &= isinstance(sample, tuple)
            joins = [self.learn(each, [terms[min(at, len(terms) - 1)]], combine) for at, each in enumerate(sample)]
            kind = type(sample)
            return lambda results, origin: kind(
                [join(each, origin) for join, each in zip(joins, zip(*results, strict=True), strict=True)]
            )
        if terms[0] is Held.OWN:
            self.is_simple = False
            return lambda results, origin: kept(self._session, PerDevice(*self._choice[:2]), results)
        if terms[0] is Held.SAME or not isinstance(sample, Tensor):
            self.layouts.append(None)
            return lambda results, origin: results[0]
        if not is_ordinary(sample):
            raise CannotSplit
        size, element = tuple(sample.shape), Element.of(sample)
        stride = packed(size, range(len(size), 0, -1)) if self._contiguous else sample.stride()
        axis = axis_of(terms[0], self._choice.label)
        has_rows = axis is not None and size[axis : axis + 1] == (self._rows,)
        self.is_simple &= 0 not in size and (axis is not None or combine is None)
        if 0 in size:
            size = resized(size, axis, self._choice.cut.length) if axis is not None and has_rows else size
            return lambda results, origin: results[0].new_empty(size)
        if axis is None:
            return self._combined(combine) if combine else self._summed(size, stride, element)
        if not has_rows:
            raise CannotSplit
        whole = resized(size, axis, self._choice.cut.length)
        window = (
            Window(whole, packed(whole, stride)) if self._contiguous else stretched(size, stride, axis, whole[axis])
        )
        return self._split(window, element, axis)

    def _split(self, window: Window, element: Element, axis: int) -> Join:
        session = self._session
        layout = cut_layout(session, window, element, axis, self._choice.cut)
        self.layouts.append(layout)
        bands: Any = layout.held_as
        windows = layout.windows
        has_empty = any(0 in each.size for each in windows)

        def join(results: Sequence[Tensor], origin: Site | None) -> Tensor:
            if has_empty:
                results = [r.new_empty(w.size) if 0 in w.size else r for r, w in zip(results, windows, strict=True)]
            parts = list(map(conformed, results, windows))
            return wrap(layout, RowStorage(session, parts, bands, origin), parts)

        return join

    def _summed(self, size: tuple[int, ...], stride: tuple[int, ...], element: Element) -> Join:
        session, cut = self._session, self._choice.cut
        window = densified(size, stride)
        layout = layout_of(session, window, element, None)
        self.layouts.append(layout)
        idle = [slot for slot, device in enumerate(session.devices.held) if not cut.rows(device)]

        def join(results: Sequence[Tensor], origin: Site | None) -> Tensor:
            terms = [conformed(result, window) for result in results]
            for slot in idle:
                terms[slot].zero_()
            return wrap(layout, SumStorage(session, terms, element.dtype))

        return join

    def _combined(self, combine: Callable[[Tensor], Tensor]) -> Join:
        devices, cut = self._session.devices, self._choice.cut

        def join(results: Sequence[Tensor], origin: Site | None) -> Tensor:
            own = [result.reshape(-1).contiguous().view(torch.uint8) for result in results]
            pieces = devices.all_gather(own, [own[0].numel()] * devices.count)
            stacked = torch.stack(_of_busy(pieces, cut)).view(results[0].dtype)
            return combine(stacked.view(-1, *results[0].shape))

        return join


def kept(session: "Session", held_as: PerDevice, results: Sequence[Any]) -> Any:
    """What each device's kernel keeps for its backward."""
    first = results[0]
    if not isinstance(first, Tensor):
        return first
    layout = layout_of(session, Window.of(first), Element.of(first), held_as)
    return wrap(layout, PerDeviceStorage(session, list(results)))


def _of_busy(pieces: Sequence[Tensor], cut: Cut) -> list[Tensor]:
    return [piece for device, piece in enumerate(pieces) if cut.rows(device)]


def conformed(result: Tensor, window: Window) -> Tensor:
    stride = result.stride()
    if stride == window.stride:
        return result
    if all(length <= 1 or a == b for length, a, b in zip(window.size, stride, window.stride, strict=True)):
        return result.as_strided(window.size, window.stride)
    return result.new_empty_strided(window.size, window.stride).copy_(result)
