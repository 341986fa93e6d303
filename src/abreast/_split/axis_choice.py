"""Which axis to cut where splitting starts. Any choice is exact, so it is learned from what gets gathered."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._base.caches import MOST_PLANS, RecentlyUsed

# A gather of one byte for so many multiply-adds costs a card a few percent. Another axis may cost a whole step to try.
_WORK_FOR_A_BYTE = 100_000
_MOST_COMPUTED = 1024


class Site:
    """A place where a weight meets a whole input."""

    def __init__(self, axes: Sequence[int]) -> None:
        self.gathered_bytes = 0  # of tensors that descend from this cut, since the last review
        self.feeds_work = False
        self.settled = False
        self.has_met_batch = False  # with an example for every device
        self.within_samples: dict[Hashable, Site | None] = {}  # by the input's shape
        self._axes = axes
        self._costs: dict[int, int] = {}
        self._choices: list[tuple[int, int | None]] = [(-1, axes[0])]

    @property
    def axis(self) -> int | None:
        # A recomputation must cut as its forward did, even if an optimizer has stepped in between.
        now = _torch.forward_clock()
        return next(axis for since, axis in reversed(self._choices) if since <= now)

    @property
    def latest_axis(self) -> int | None:
        return self._choices[-1][1]

    def review(self, work: int) -> bool:
        """Choose the axis for the next step, after one of this much work. Returns whether the choice is final."""
        tried = self.latest_axis
        if tried is None or self.gathered_bytes <= (work / _WORK_FOR_A_BYTE if self.feeds_work else 0):
            return True
        self._costs[tried], self.gathered_bytes = self.gathered_bytes, 0
        untried = [axis for axis in self._axes if axis not in self._costs]
        choice = untried[0] if untried else min(self._costs, key=self._costs.__getitem__)
        # A cut that saved no work, like that of a position embedding, is not worth its gather.
        self._choices.append((_torch.forward_clock(), choice if self.feeds_work else None))
        return not untried or not self.feeds_work


class AxisChoices:
    def __init__(self) -> None:
        # By id, since `swap_tensors` refuses what has a weak reference. One that is used again only inherits a choice.
        self._of_parameters: RecentlyUsed[dict[Hashable, Site]] = RecentlyUsed(MOST_PLANS)
        self._of_shapes: dict[Hashable, Site] = {}  # for weights that are computed anew in each step
        self._of_computed: RecentlyUsed[Site] = RecentlyUsed(_MOST_COMPUTED)  # for products that have no weight
        self._to_review: set[Site] = set()
        self._reviewed_work = 0
        self.changes = 0  # how often a site has chosen another axis
        self.has_met_batch = False  # whether any input has had an example for every device
        self.has_met_fewer = False  # and whether any has not
        self._is_in_batch = False  # whether the latest cut was between examples
        self.likeliest: int | None = None  # the axis that new sites try first, if the script has named the batch's

    def at(self, operator: str, weight: Tensor, axes: tuple[int, ...]) -> Site:
        base = _torch.view_base(weight)
        known = self._of_shapes
        if isinstance(base, nn.Parameter):
            known = self._of_parameters.find(id(base)) or self._of_parameters.keep(id(base), {})
        return self._find(known, operator, weight.shape, axes)

    def named(self, operator: str, shape: Sequence[int], axes: tuple[int, ...]) -> Site:
        """For a weight that is known only by its shape."""
        return self._find(self._of_shapes, operator, shape, axes)

    def computed(
        self, operator: str, shape: Sequence[int], axes: tuple[int, ...], is_models: Callable[[], bool]
    ) -> Site | None:
        """For a product that has no weight. None unless it is part of a model, or one like it has been.

        Such a cut is more often wrong than others, so it learns from its gathers also where nothing trains.
        """
        if (site := self._of_computed.find(key := (operator, shape, axes))) is None:
            if not is_models():
                return None
            site = self._of_computed.keep(key, Site(axes))
        if not site.settled:
            self._to_review.add(site)
            if site.gathered_bytes and not torch.is_grad_enabled() and _torch.backward_id() < 0:
                self._review(site, work=0)
        return site

    @property
    def cuts_computed(self) -> bool:
        """Whether any product that has no weight has been cut, and to some use."""
        return any(site.feeds_work for site in self._of_computed.values())

    def note_batch(self, site: Site) -> None:
        site.has_met_batch = self._is_in_batch = True

    def within_sample(self, site: Site, shape: Sequence[int], axis: int, *, is_map: bool) -> Site | None:
        """For an input with too few examples. None if it is more likely something that a batch shares, like positions.

        The first answer stands, since a recomputation must cut as its forward did.
        """
        if shape not in site.within_samples:
            site.within_samples[shape] = Site([axis]) if is_map or site.has_met_batch or not self._is_in_batch else None
        if (inner := site.within_samples[shape]) is None or inner.axis is None:
            return None
        self._is_in_batch = False
        if not inner.settled:
            self._to_review.add(inner)
        return inner

    def _find(self, known: dict[Hashable, Site], operator: str, shape: Sequence[int], axes: tuple[int, ...]) -> Site:
        key = operator, shape, axes
        site = known.get(key) or known.setdefault(key, Site(sorted(axes, key=lambda axis: axis != self.likeliest)))
        if not site.settled:
            self._to_review.add(site)
        return site

    def review(self, split_work: int) -> None:
        """Learn from the step that has just ended. `split_work` is a running count, which may start again."""
        work, self._reviewed_work = max(split_work - self._reviewed_work, 0), split_work
        while self._to_review:  # another thread may be adding to it
            self._review(self._to_review.pop(), work)

    def _review(self, site: Site, work: int) -> None:
        before = site.latest_axis
        site.settled = site.review(work)
        self.changes += site.latest_axis != before
