"""A reader must know how far to trust each figure of a plan, and what it counts."""

import enum
from dataclasses import dataclass

MOST_ROWS = 2**30  # the search for the largest batch ends just below


class Basis(enum.StrEnum):
    """Where a figure comes from."""

    TRACED = "traced"  # the script was run that way
    REWRITTEN = "rewritten"  # a trace was changed to match, and replayed
    SCALED = "scaled"  # each tensor was scaled, from traces at two batches or sizes
    ASSUMED = "assumed"  # from one trace, taking all that a step makes to grow with the batch
    NOT_TRACED = "not traced"


@dataclass(frozen=True)
class Share:
    name: str
    bytes: int
