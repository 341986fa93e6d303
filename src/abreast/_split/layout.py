"""All that planning needs to know about a split tensor, as one object that hashes by identity."""

import functools
from collections.abc import Hashable
from math import prod
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.caches import MOST_PLANS
from abreast._base.dtypes import summed_as
from abreast._base.geometry import Bands, Cut, Window, bands_of, local_window, locate, viewed

if TYPE_CHECKING:
    from abreast._split.session import Session


class Element(NamedTuple):
    """How a tensor reads its storage's bytes."""

    dtype: torch.dtype
    device: torch.device
    conjugate: bool = False
    negative: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> "Element":
        return cls(tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg())

    def view(self, memory: Tensor, window: Window) -> Tensor:
        view = viewed(memory, self.dtype, window)
        if self.conjugate or self.negative:
            _torch.set_lazy_bits(view, self.conjugate, self.negative)
        return view


class PerDevice(NamedTuple):
    """How the operator that made a per-device tensor was split. Its backward must be split in the same way."""

    label: Hashable
    cut: Cut


HeldAs = Bands | PerDevice | Literal["shares"] | None


class Layout:
    """`held_as` tells the storage's kind: bands for rows, `PerDevice`, shares under `--shard`, or None for a sum."""

    __slots__ = (
        *("arguments", "axis", "cut", "element", "held_as", "is_lazy", "session", "summed_bytes", "window", "windows"),
    )

    def __init__(self, session: "Session", window: Window, element: Element, held_as: HeldAs) -> None:
        self.session = session
        self.window = window
        self.element = element
        self.held_as = held_as
        self.is_lazy = element.conjugate or element.negative
        self.summed_bytes = prod(window.size) * summed_as(element.dtype).itemsize
        self.arguments = (*window, None, element.dtype, torch.strided, element.device)  # those of `make_wrapper`
        self.axis: int | None = None  # set, with the cut and each held device's window, if one axis carries the split
        self.cut: Cut | None = None
        self.windows: list[Window] = []
        if isinstance(held_as, Bands) and (found := locate(window, element.dtype.itemsize, held_as)):
            self.axis, self.cut = found
            self.windows = [local_window(window, *found, device) for device in session.devices.held]

    @property
    def in_sample(self) -> bool:
        return isinstance(self.held_as, Bands) and self.held_as.in_sample and 0 not in self.window.size


# Sharing equal layouts lets like layers share their plans. A layout that has dropped out only costs a new plan.
layout_of = functools.lru_cache(maxsize=MOST_PLANS)(Layout)


def cut_layout(session: "Session", window: Window, element: Element, axis: int, cut: Cut) -> Layout:
    """The layout of a new dense tensor with this cut."""
    return layout_of(session, window, element, bands_of(window, element.dtype.itemsize, axis, cut))
