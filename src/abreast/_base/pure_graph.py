"""What replay needs of a graph that Dynamo has captured."""

from collections.abc import Callable, Sequence
from typing import Any

Finish = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]


class PureGraph:
    """A function of tensors and numbers that has no effect but its results, its draws and writes to its inputs."""

    def __init__(self, graph: Callable[..., Sequence[Any]], finish: Finish | None, is_argument: list[bool]) -> None:
        # `graph` gives results that share no memory. `finish` takes its inputs and results, and makes any views.
        self.graph, self.finish = graph, finish
        self.is_argument = is_argument  # for each input: whether the caller passed it, and no module holds it
        # The graph holds only where `tested`, given the inputs at these places, returns tensors of these truths.
        self.tested: Callable[..., Sequence[Any]] = tuple
        self.tested_inputs: list[int] = []
        self.truths: list[bool] = []
