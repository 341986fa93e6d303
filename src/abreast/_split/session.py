"""One stretch of a program during which work is split over a set of devices."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from abreast import _torch
from abreast._devices.interface import Devices
from abreast._patching import patched
from abreast._split.entry import handlers
from abreast._split.gradients import Gradients
from abreast._split.native import whole_for_native_code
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
        self.gradients = Gradients()

    @contextmanager
    def active(self) -> Iterator["Session"]:
        """Cut whole inputs where they meet a weight. Tensors that were split stay usable afterwards."""
        with (
            patched(Session, current=self),
            patched(Tensor, data=data_property, as_subclass=as_subclass),
            register_optimizer_step_post_hook(self._after_step),
            _torch.intercepting(handlers(self)),
            whole_for_native_code(),
        ):
            yield self

    def _after_step(self, *_: object) -> None:
        self.devices.digest += 1  # a step that fails on one rank alone, out of memory say, must not go unnoticed
        self.sites.review()
