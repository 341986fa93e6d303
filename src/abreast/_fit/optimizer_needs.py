"""An optimizer makes its state in its first step, when it is too late to make room. So that is foreseen."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

# The tensors of each weight's size that an optimizer keeps.
_STATES = {"Adam": 2, "AdamW": 2, "NAdam": 2, "RAdam": 2, "Adamax": 2, "Adadelta": 2, "Rprop": 2}
_STATES |= {"RMSprop": 1, "Adagrad": 1, "ASGD": 1}


class OptimizerNeeds(NamedTuple):
    weight_bytes: int = 0  # of those that train, and so of their gradients too
    state_bytes: int = 0
    future_state_bytes: int = 0  # of those, what has yet to be made
    temporary_bytes: int = 0  # that a step makes in passing

    @property
    def lasting_bytes(self) -> int:
        return 2 * self.weight_bytes + self.state_bytes


def needs_of(
    optimizers: Iterable[Optimizer], size_of: Callable[[Tensor], int], *, is_cpu: bool, unknown_states: int = 0
) -> OptimizerNeeds:
    """`size_of` gives a weight's bytes on the device. An optimizer from outside torch has `unknown_states`."""
    weights = state = future = temporary = 0
    for optimizer in optimizers:
        classes = type(optimizer).__mro__
        kind = next((each.__name__ for each in classes if each.__name__ in _STATES), "")
        is_torchs = any(each.__module__.startswith("torch.optim") and each is not Optimizer for each in classes)
        for group in getattr(optimizer, "param_groups", ()):
            sizes = [size_of(each) for each in group["params"] if each.requires_grad]
            states = _STATES.get(kind, 0) + sum(bool(group.get(each)) for each in ("amsgrad", "momentum", "centered"))
            states = states if kind or is_torchs else max(states, unknown_states)
            weights += sum(sizes)
            state += states * sum(sizes)
            future += states * sum(sizes) * (not optimizer.state)
            is_foreach = group.get("foreach") or (group.get("foreach") is None and not is_cpu)
            passing = 0 if group.get("fused") else sum(sizes) if is_foreach else 3 * max(sizes, default=0)
            is_bare = not kind and not group.get("weight_decay") and not group.get("nesterov")
            temporary = max(temporary, 0 if is_bare else passing)
    return OptimizerNeeds(weights, state, future, temporary)
