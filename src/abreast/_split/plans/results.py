"""From each device's result of an operator to the one tensor that the script sees."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from abreast._base.geometry import Window, conformed, densified, packed, resized, stretched
from abreast._comm.followers import Followers
from abreast._ops.rules.notation import Held
from abreast._ops.rules.notation import Term as Labels
from abreast._split.axis_choice import Site
from abreast._split.layout import Element, Layout, PerDevice, cut_layout, layout_of
from abreast._split.plans import recipes
from abreast._split.plans.choice import Choice, axis_of
from abreast._split.plans.routines import Rows, Step, Term, as_it_is
from abreast._split.storage import RowStorage, SumStorage
from abreast._split.tensor import kept, wrap
from abreast._split.wrapper import is_ordinary

if TYPE_CHECKING:
    from abreast._split.session import Session

# Given the results of the devices that this process holds, the cut from which they descend, and what followers keep.
Join = Callable[[Sequence[Any], Site | None, Sequence[Any]], Any]


class CannotSplit(Exception):
    """The kernel did not do what its rule expects."""


class Joiner:
    """Learns how to join results from a sample: what the kernel gave for `rows` rows.

    Every device must settle on the same strides. With `contiguous`, the sample's are not trusted to be those.
    """

    def __init__(
        self, session: "Session", choice: Choice, rows: int, wholes: Sequence[Tensor], *, contiguous: bool
    ) -> None:
        self._wholes = wholes
        self._session = session
        self._choice = choice
        self._rows = rows
        self._contiguous = contiguous
        self.layouts: list[Layout | recipes.Join | None] = []  # of the results, as a recipe has them
        self.keeps: list[Step | None] = []  # how a follower keeps each result, if it does
        self.is_simple = True  # whether those say all that there is to joining

    def learn(self, sample: Any, terms: Sequence[Labels], combine: Callable[[Tensor], Tensor] | None) -> Join:
        if isinstance(sample, tuple | list):
            self.is_simple &= isinstance(sample, tuple)
            joins = [self.learn(each, [terms[min(at, len(terms) - 1)]], combine) for at, each in enumerate(sample)]
            kind = type(sample)
            return lambda results, origin, remotes: kind(
                [join(each, origin, remotes) for join, each in zip(joins, zip(*results, strict=True), strict=True)]
            )
        if terms[0] is Held.SAME and (followers := self._session.devices.followers) and self._is_new(sample):
            return self._mirrored(followers)
        if terms[0] is Held.SAME or not isinstance(sample, Tensor):
            self.layouts.append(None)
            self.keeps.append(None)
            return lambda results, origin, remotes: results[0]
        if terms[0] is Held.OWN:
            held_as, at = PerDevice(*self._choice[:2]), self._keep(as_it_is)
            self.layouts.append(functools.partial(kept, self._session, held_as))
            return lambda results, origin, remotes: kept(self._session, held_as, results, remotes[at])
        if not is_ordinary(sample):
            raise CannotSplit
        size, element = tuple(sample.shape), Element.of(sample)
        stride = packed(size, range(len(size), 0, -1)) if self._contiguous else sample.stride()
        axis = axis_of(terms[0], self._choice.label)
        has_rows = axis is not None and size[axis : axis + 1] == (self._rows,)
        self.is_simple &= axis is not None or combine is None or sample.is_contiguous()
        if 0 in size:
            size = resized(size, axis, self._choice.cut.length) if axis is not None and has_rows else size
            self.layouts.append(lambda results, remote: results[0].new_empty(size))
            self.keeps.append(None)
            return lambda results, origin, remotes: results[0].new_empty(size)
        if axis is None:
            return self._combined(combine) if combine else self._summed(size, stride, element)
        if not has_rows:
            raise CannotSplit
        whole = resized(size, axis, self._choice.cut.length)
        if self._contiguous:
            window = Window(whole, packed(whole, stride))
        elif self._rows == 1:  # a single row's stride says nothing, and the batch is nearly always outermost
            window = Window(whole, packed(whole, resized(stride, axis, sample.numel() + 1)))
        else:
            window = stretched(size, stride, axis, whole[axis])
        return self._split(window, element, axis)

    def _is_new(self, sample: Any) -> bool:
        """Whether it is more than a number, and no argument. cuDNN packs a recurrent layer's weights into one such."""
        if not (self._wholes and isinstance(sample, Tensor) and sample.numel() > 1):
            return False
        return not any(sample.untyped_storage() is each.untyped_storage() for each in self._wholes)

    def _mirrored(self, followers: Followers) -> Join:
        self.layouts.append(None)
        self.is_simple, at = False, self._keep(as_it_is)

        def join(results: Sequence[Tensor], origin: Site | None, remotes: Sequence[Any]) -> Tensor:
            if followers.are_alike and not followers.mirrors.has_entire(results[0]):
                followers.mirrors.adopt_results(results, [remotes[at]])
            return results[0]

        return join

    def _keep(self, step: Step) -> int:
        """Returns the result's place among those that followers keep."""
        self.keeps.append(step)
        return sum(keep is not None for keep in self.keeps) - 1

    def _split(self, window: Window, element: Element, axis: int) -> Join:
        session = self._session
        layout = cut_layout(session, window, element, axis, self._choice.cut)
        self.layouts.append(layout)
        bands: Any = layout.held_as
        windows, at = layout.windows, self._keep(Rows(layout).as_part)
        has_empty = any(0 in each.size for each in windows)

        def join(results: Sequence[Tensor], origin: Site | None, remotes: Sequence[Any]) -> Tensor:
            if has_empty:
                results = [r.new_empty(w.size) if 0 in w.size else r for r, w in zip(results, windows, strict=True)]
            parts = list(map(conformed, results, windows))
            return wrap(layout, RowStorage(session, parts, remotes[at], bands, origin), parts)

        return join

    def _summed(self, size: tuple[int, ...], stride: tuple[int, ...], element: Element) -> Join:
        session, cut = self._session, self._choice.cut
        window = densified(size, stride)
        layout = layout_of(session, window, element, None)
        self.layouts.append(layout)
        term = Term(window, [device for device in range(session.devices.count) if not cut.rows(device)])
        at = self._keep(term.as_part)

        def join(results: Sequence[Tensor], origin: Site | None, remotes: Sequence[Any]) -> Tensor:
            terms = list(map(term.as_part, results, session.devices.held))
            return wrap(layout, SumStorage(session, terms, element.dtype, remotes[at]))

        return join

    def _combined(self, combine: Callable[[Tensor], Tensor]) -> Join:
        devices, cut, at = self._session.devices, self._choice.cut, self._keep(_in_order)
        busy = [device for device in range(devices.count) if cut.rows(device)]

        def join(results: Sequence[Tensor], remote: Any) -> Tensor:
            own = [_in_order(result).view(torch.uint8) for result in results]
            pieces = devices.all_gather(own, [own[0].numel()] * devices.count, remote)
            if not isinstance(pieces, Tensor) or len(busy) < len(pieces):
                pieces = torch.stack([pieces[device] for device in busy])
            return combine(pieces.view(results[0].dtype).view(-1, *results[0].shape))

        self.layouts.append(join)
        return lambda results, origin, remotes: join(results, remotes[at])


def _in_order(result: Tensor, device: int = 0) -> Tensor:
    return result.reshape(-1).contiguous()
