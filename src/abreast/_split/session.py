"""One stretch of a program during which work is split over a set of devices."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from abreast import _torch
from abreast._devices.copies import keeping_copies
from abreast._devices.interface import Devices
from abreast._patching import patched
from abreast._rules.entries import ENTRIES
from abreast._split.entry import handlers
from abreast._split.gradients import Gradients
from abreast._split.means import mean_handlers
from abreast._split.native import whole_for_native_code
from abreast._split.shortcuts import passing_entries
from abreast._split.sites import Sites
from abreast._split.tally import Tally
from abreast._split.tensor import as_subclass, data_property


class Session:
    current: ClassVar["Session | None"] = None

    def __init__(self, devices: Devices, *, same_dropout: bool = False) -> None:
        self.devices = devices
        self.same_dropout = same_dropout
        self.in_dropout = False  # whether the draws now being made are dropout's
        self.process = os.getpid()
        self.tally = Tally()
        self.sites = Sites()
        self.gradients = Gradients(devices)

    @contextmanager
    def active(self) -> Iterator["Session"]:
        """Cut whole inputs where they meet a weight. Tensors that were split stay usable afterwards."""
        entries = handlers(lambda weight, args: self, self.devices)
        with (
            patched(Session, current=self),
            register_optimizer_step_pre_hook(self.gradients.before_step),
            register_optimizer_step_post_hook(self.after_step),
            cutting(entries, spans_cards=self.devices.spans_cards),
            passing_entries(self.devices, entries.keys() & ENTRIES.keys()),
        ):
            yield self

    def before_lead_alone(self, given: object, named: object, names: Collection[str]) -> None:
        """Say what a `lead_only` function is given, what else it can reach, and the names in its code."""

    def after_step(self, optimizer: Optimizer, *_: object) -> None:
        self.devices.digest += 1  # a step that fails on one rank alone, out of memory say, must not go unnoticed
        self.sites.review()
        self.devices.forget_copies(weight for group in optimizer.param_groups for weight in group["params"])


@contextmanager
def cutting(entries: Mapping[Any, Callable[..., Any]], *, spans_cards: bool) -> Iterator[None]:
    """Install the handlers that cut inputs, and every patch that split tensors need."""
    with (
        patched(Tensor, data=data_property, as_subclass=as_subclass),
        _torch.intercepting({**entries, **(mean_handlers() if spans_cards else {})}),
        keeping_copies() if spans_cards else nullcontext(),
        whole_for_native_code(),
        _torch.checking_one_hot(),
    ):
        yield
