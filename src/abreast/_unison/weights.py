"""Now and then the ranks compare the weights that they train. Whatever has differed between them ends up there."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from abreast._devices.fingerprints import has_fingerprint
from abreast._devices.ranks import Ranks
from abreast._split.tensor import is_ordinary

_STEPS_PER_COMPARISON = 16
_WEIGHTS_PER_COMPARISON = 16


def comparing_weights(ranks: Ranks) -> Any:
    steps: Counter[int] = Counter()  # of the optimizers with this many weights

    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not ranks.can_meet:
            return
        weights: list[Tensor] = [weight for group in optimizer.param_groups for weight in group["params"]]
        steps[len(weights)] += 1
        turn, rest = divmod(steps[len(weights)] - 1, _STEPS_PER_COMPARISON)
        if rest:
            return
        stride = len(weights) // _WEIGHTS_PER_COMPARISON + 1 if turn else 1  # at first all, and later a few in turn
        for weight in weights[turn % stride :: stride]:
            if is_ordinary(weight) and has_fingerprint(weight):
                ranks.fingerprints.add(weight, "weights")
        ranks.fingerprints.compare()

    return register_optimizer_step_post_hook(after_step)
