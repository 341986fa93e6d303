"""From the sizes and shapes that a loop's last rounds had, to those of a later round."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from abreast._ops.costs.layouts import Layout, Scratch


def extrapolated(values: Sequence[Any], rounds: int) -> Any:
    """Continue each whole number within `values`, which are one for each round, for so many more rounds.

    A number that does not grow as a line or a parabola keeps its last value.
    """
    last = values[-1]
    if any(type(each) is not type(last) for each in values):
        return last
    if isinstance(last, tuple) and all(len(each) == len(last) for each in values):
        parts = [extrapolated(each, rounds) for each in zip(*values, strict=True)]
        return type(last)(*parts) if isinstance(last, Layout | Scratch) else tuple(parts)
    if type(last) is not int:
        return last
    slopes = differences(values)
    bends = set(differences(slopes)) or {0}
    if len(bends) > 1 or min(slopes) <= 0 or (bend := bends.pop()) < 0:
        return last
    return last + rounds * slopes[-1] + bend * rounds * (rounds + 1) // 2


def differences(numbers: Sequence[int]) -> list[int]:
    return [after - before for before, after in pairwise(numbers)]
