"""How torch's optimizers choose and run their loops."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from torch.optim.optimizer import _foreach_supported_types as _for_optimizers
from torch.utils._foreach_utils import _foreach_supported_types as _for_clipping

# Each of these works element by element, and takes lists with one item for each weight.
_ELEMENTWISE = ("adadelta", "adagrad", "adam", "adamax", "asgd", "nadam", "radam", "rmsprop", "rprop", "sgd")


def elementwise_loops() -> list[tuple[ModuleType, str]]:
    """Where to find the loops that the CPU runs by default. AdamW's is Adam's."""
    return [(importlib.import_module(f"torch.optim.{name}"), f"_single_tensor_{name}") for name in _ELEMENTWISE]


@contextmanager
def fit_for_foreach(*kinds: type) -> Iterator[None]:
    """Let optimizers and clipping choose their kernels for these classes as they do for plain tensors."""
    lists: list[list[type]] = [_for_optimizers, _for_clipping]  # type: ignore[list-item]
    for known in lists:
        known.extend(kinds)
    try:
        yield
    finally:
        for known in lists:
            known[:] = [kind for kind in known if kind not in kinds]
