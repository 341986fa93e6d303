"""From a whole tensor to a split one. Each device is sent only its own rows."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from abreast._base.geometry import Cut, Window, densified, local_window
from abreast._split.axis_choice import Site
from abreast._split.layout import Element, Layout, cut_layout
from abreast._split.storage import RowStorage
from abreast._split.tensor import wrap

if TYPE_CHECKING:
    from abreast._split.session import Session


def cut_copy(session: "Session", tensor: Tensor, axis: int, cut: Cut, origin: Site | None = None) -> Tensor:
    """A split copy, through which gradients flow."""
    size, stride = tuple(tensor.shape), tensor.stride()
    if 0 in stride:
        stride = tuple(range(len(size), 0, -1))
    window = densified(size, stride)
    layout = cut_layout(session, window, Element(tensor.dtype, tensor.device), axis, cut)
    return copy_as(layout, tensor, origin)


def copy_as(layout: Layout, tensor: Tensor, origin: Site | None = None) -> Tensor:
    """Likewise, with the layout of a dense split tensor."""
    session, window = layout.session, layout.window
    dtype, home = layout.element[:2]
    parts = [
        torch.empty_strided(each.size, each.stride, dtype=dtype, device=session.devices.place(home, slot))
        for slot, each in enumerate(layout.windows)
    ]
    bands: Any = layout.held_as
    remote = session.devices.make(_blank_part, window, layout.axis, layout.cut, dtype, home)
    return wrap(layout, RowStorage(session, parts, remote, bands, origin), parts).copy_(tensor)


def _blank_part(
    device: int, window: Window, axis: int, cut: Cut, dtype: torch.dtype, home: torch.device
) -> list[Tensor]:
    size, stride, _ = local_window(window, axis, cut, device)
    return [torch.empty_strided(size, stride, dtype=dtype, device=home)]
