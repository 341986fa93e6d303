"""What `abreast plan` reports. The fields are the keys of its JSON, and figures are for each device."""

import dataclasses
import json
from dataclasses import dataclass

from abreast._fit.outcome import Choice
from abreast._tools.plan.report.figures import Basis, Share
from abreast._tools.plan.report.page import page_of
from abreast._tools.plan.report.text import text_of


@dataclass(frozen=True)
class Tensors:
    """Those that are alike, and come from one line."""

    bytes: int  # of each
    count: int
    dtype: str
    shape: tuple[int, ...]
    kind: str
    line: str
    module: str  # the innermost that holds them all


@dataclass(frozen=True)
class Moment:
    operator: str
    phase: str
    line: str
    module: str
    breakdown: dict[str, int]


@dataclass(frozen=True)
class Size:
    size: int
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    fits: bool
    basis: Basis


@dataclass(frozen=True)
class Term:
    name: str
    line: str
    module: str
    power: int  # of the size
    bytes: tuple[int, ...]  # of one such tensor, at each size


@dataclass(frozen=True)
class Growth:
    dimension: str
    size: int  # the script's own
    input_power: int
    sizes: tuple[Size, ...]
    faster_terms: tuple[Term, ...]
    largest_size: int  # that fits, by scaling, or 0


@dataclass(frozen=True)
class Remedy:
    name: str
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    fits: bool
    helps: bool
    exact: bool
    gpus: int
    extra_flops: int  # in each step, on all cards
    extra_flops_share: float
    apply: str
    note: str  # a caveat, or why it does not help
    basis: Basis
    time_ratio: float = 1  # a rough estimate of a step's, on each card
    exactness: str = "yes"  # or "no" or "unknown". `exact` is true only for the first.


@dataclass(frozen=True)
class Stage:
    name: str
    line: str
    peak_allocated_bytes: int


@dataclass(frozen=True)
class Leak:
    bytes_per_step: int
    line: str
    out_of_memory_at: int  # a step of its loop
    steps: int  # that the loop has, or is taken to have
    runs_out: bool
    fix: str


@dataclass(frozen=True)
class Rounds:
    """Of the loop of forwards that matters most."""

    line: str
    count: int
    traced: int  # the others follow from their growth
    is_complete: bool  # or the loop has more
    cache_bytes_per_round: int
    out_of_memory_at: int | None  # a round


@dataclass(frozen=True, repr=False)
class Plan:
    command: str
    gpu: str
    gpus: int
    total_bytes: int
    usable_bytes: int
    fits: bool
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    peak_between_operators_bytes: int
    peak: Moment
    fits_on: str | None  # where it does not fit: the smallest common card on which it would
    batch: int | None
    max_batch: int | None
    max_batch_basis: Basis
    breakdown: dict[str, int]
    by_module: tuple[Share, ...]
    by_line: tuple[Share, ...]
    largest_tensors: tuple[Tensors, ...]
    growth: Growth | None
    remedies: tuple[Remedy, ...]
    notes: tuple[str, ...]
    timeline: tuple[Moment, ...]
    fit: Choice | None = None
    covers: str = ""
    is_close: bool = False
    phases: tuple[Stage, ...] = ()
    leak: Leak | None = None
    unseen: str = ""  # what the verdict does not cover, and could need more
    trains: bool = True
    rounds: Rounds | None = None
    runs_out_before_model_at: str | None = None  # a line

    def to_json(self) -> str:
        return json.dumps({"format": 1, **dataclasses.asdict(self)}, indent=1) + "\n"

    def to_html(self) -> str:
        return page_of(self)

    def __repr__(self) -> str:
        return text_of(self)
