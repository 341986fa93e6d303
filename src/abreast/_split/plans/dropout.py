"""Dropout on a split tensor: each device draws masks for its own rows, from a stream of its own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from abreast._devices.interface import Devices
from abreast._rules.operators import Call
from abreast._split.plans.operands import Plan, Signature
from abreast._split.plans.rows import Around, RowPlan

_PHILOX_STEP = 4  # CUDA's generator advances in multiples of this


@dataclass
class DropoutPlan:
    signature: Signature
    draws: Callable[[Call], Any]
    split: RowPlan
    exact: Plan

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        session = self.signature.session
        if not self.draws(Call(self.signature.operator, args, kwargs)):
            return self.split(args, kwargs)
        if session.same_dropout or not session.in_dropout:
            return self.exact(args, kwargs)
        return self.split(args, kwargs, own_streams(args[0].device, session.devices))


def own_streams(where: torch.device, devices: Devices) -> Around:
    """Seed each device from the shared generator, which advances by the same amount whatever the cut."""
    if where.type == "cuda":
        generator = torch.cuda.default_generators[where.index]
        # Drawing a number on the card would make the host wait for it.
        seed = hash((generator.initial_seed(), generator.get_offset()))
        generator.set_offset(generator.get_offset() + _PHILOX_STEP)
    else:
        generator = torch.default_generator
        seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_())

    def on_stream(device: int, kernel: Callable[[list[Any]], Any], row: list[Any]) -> Any:
        is_elsewhere = devices.spans_cards and where.type == "cuda"
        own = torch.cuda.default_generators[devices.place(where, device).index] if is_elsewhere else generator
        before = own.get_state()
        try:
            own.manual_seed(hash((seed, device)))
            return kernel(row)
        finally:
            own.set_state(before)

    return on_stream
