"""Random numbers must not make the replicas differ from one device: it gets their draws, joined."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abreast._tools.check.replay.closeness import off_the_cards, row_axis
from abreast._tools.check.replay.source_spots import Spot, user_spot

_aten: Any = torch.ops.aten


class Draws:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._of_replicas: dict[int, list[tuple[Any, Tensor]]] = {}
        self._replayed = 0
        self._shared: list[Spot] = []

    @property
    def shared(self) -> list[Spot]:
        """Where one noise is drawn for all rows. A single number is a decision, such as to skip a layer."""
        is_aligned = len(self._of_replicas) > 1 and {*map(len, self._of_replicas.values())} == {self._replayed}
        return self._shared if is_aligned else []

    @property
    def count(self) -> int:
        return self._replayed + sum(map(len, self._of_replicas.values()))

    @property
    def counts(self) -> dict[int, int]:
        """How many draws each replica has made. A draw's seed depends on how many came before it."""
        return {replica: len(own) for replica, own in self._of_replicas.items()}

    def draw(self, replica: int | None, call: str, op: Any, run: Callable[[], Any]) -> Any:
        if "attention" in op.name():  # on the CPU, these leave dropout to other operators
            return run()
        if op.overloadpacket is _aten.bernoulli_ and not call.startswith("bernoulli"):
            return run().fill_(1)  # a dropout mask, which can keep everything
        own = [] if replica is None else self._of_replicas.setdefault(replica, [])
        # So that a draw that all rows share is the same in every replica, and every time.
        generators = [torch.default_generator, *torch.cuda.default_generators]
        states = [generator.get_state() for generator in generators]
        for generator in generators:
            generator.manual_seed(self._seed * 100_003 + (self._replayed if replica is None else len(own)))
        try:
            result = run()
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
        if not isinstance(result, Tensor):
            return result
        if replica is None:
            return self._replay(op, result)
        own.append((op, result.clone()))
        return result

    def rewind(self) -> None:
        self._shared = []
        self._replayed = 0

    def _replay(self, op: Any, result: Tensor) -> Tensor:
        index, self._replayed = self._replayed, self._replayed + 1
        parts = [own[index][1] for _, own in sorted(self._of_replicas.items()) if own[index:] and own[index][0] is op]
        if not parts:
            return result
        axis = row_axis(result.shape, [part.shape for part in parts])
        with off_the_cards():
            if parts[0].shape == result.shape:
                result.copy_(parts[0])
                self._shared += filter(None, [user_spot() if result.numel() > 1 else None])
            elif axis is not None and op.overloadpacket is not _aten.randperm:  # two permutations do not make one
                result.copy_(torch.cat(parts, axis))
        return result
