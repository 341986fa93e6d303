"""A function has no schema to say what it writes, draws or reads besides its arguments. So the lead watches."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.frames import user_line
from abreast._ops.generators import default_generator
from abreast._split.kernels.tapes import Tape
from abreast._split.tensor import parts_of
from abreast._torch import functions


class Guard:
    """For one call. `copied` are the arguments that had to be cut for it, and `wholes` those that are not in rows."""

    def __init__(self, name: str, copied: Sequence[int], wholes: Sequence[int], seen_whole: set[int]) -> None:
        self._name, self._copied, self._wholes, self._seen_whole = name, copied, wholes, seen_whole

    def before(self, tensors: Sequence[Any], home: torch.device) -> None:
        self._home, self._draws = home, _draws(home)
        # A write through a pointer shows only in the values. Weights are large, so each is looked at once.
        self._values = {at: tensors[at].data.clone() for at in self._wholes if at not in self._seen_whole}
        self._values |= {at: parts_of(tensors[at])[0].clone() for at in self._copied}

    def after(self, tape: Tape) -> list[int]:
        """Returns the copies that were written to."""
        changed = [at for at, before in self._values.items() if not have_same_bits(before, tape.given[at])]
        if any(at in changed or functions.writes_to(tape.given[at]) for at in self._wholes):
            self._refuse("writes to a tensor that each device has whole. Let it return a sum, or take its rule away.")
        self._seen_whole.update(self._wholes)
        if _draws(self._home) != self._draws:
            self._refuse("draws random numbers, which differ from one device's. Pass them in, or take its rule away.")
        tensors = [each for each in tape.made if isinstance(each, Tensor)]
        if any(map(_torch.has_own_dispatch, tensors)) or _reaches_other_leaves(tensors, tape):
            self._refuse("uses a weight or a split tensor that is not among its arguments. Pass it as one.")
        return changed

    def _refuse(self, what: str) -> NoReturn:
        raise RuntimeError(f"{user_line()}: {self._name} has a rule, and {what}")


def have_same_bits(one: Tensor, other: Tensor) -> bool:
    one, other = (each.detach().resolve_conj().resolve_neg().reshape(-1).contiguous() for each in (one, other))
    return torch.equal(*(each.as_strided(each.shape, (1,)).view(torch.uint8) for each in (one, other)))


def _draws(home: torch.device) -> object:
    on_card = default_generator(home).get_offset() if home.type == "cuda" else None
    return torch.default_generator.get_state().numpy().tobytes(), on_card


def _reaches_other_leaves(tensors: Sequence[Tensor], tape: Tape) -> bool:
    seen: set[Any] = {entry.node for entry in tape.entries if entry is not None}
    nodes: list[Any] = [each.grad_fn for each in tensors]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            if type(node) is _torch.AccumulateGrad:
                return True
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return False
