"""The deferred tensor: it has its shape and strides, and its values are computed when something reads them.

It lives beneath autograd, so `forward` runs once, with its hooks and counters.
"""

from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.finalizers import outlive_finalizers
from abreast._base.order import ORDER
from abreast._base.simulated import seeing_cards
from abreast._fit.values import Cell
from abreast._fit.work import View
from abreast._split.tally import Why
from abreast._split.wrapper import WrapperTensor


class DeferredTensor(WrapperTensor):
    __slots__ = ("deferred_cell", "deferred_view")
    deferred_cell: Cell
    deferred_view: View
    _stands_for_plain_memory = True

    __module__ = "torch"
    # `__torch_dispatch__` is set by the recording module, which needs this class.

    def _plain_values(self, why: Why) -> Any:
        return computed(self)

    def _plain_alias(self, why: Why) -> Any:
        return settled(self)

    def _assign(self, data: Tensor) -> None:
        if isinstance(data, DeferredTensor):
            rebind(self, data)
        else:
            rebind_to_plain(self, data)

    def __reduce_ex__(self, protocol: Any) -> Any:
        settled(self)  # so that two views of one storage are still that when they are loaded
        return super().__reduce_ex__(protocol)

    def with_memory(self) -> Any:
        """For a collective, which may write to it."""
        return settled(self)


DeferredTensor._bare_class = DeferredTensor


def wrap(cell: Cell, view: View, base: Tensor | None = None) -> DeferredTensor:
    element = view.element
    tensor: DeferredTensor = _torch.make_wrapper(
        DeferredTensor, *view.window, None, element.dtype, torch.strided, element.device
    )
    if base is None:
        _torch.forbid_data_pointer(tensor)
        outlive_finalizers(cell)
    else:
        _torch.share_storage(tensor, base)
    tensor.deferred_cell, tensor.deferred_view = cell, view
    if element.conjugate or element.negative:
        _torch.set_lazy_bits(tensor, element.conjugate, element.negative)
    return tensor


def computed(tensor: Any) -> Any:
    """A plain tensor with the values, outside autograd, to be read at once."""
    if not isinstance(tensor, DeferredTensor):
        return tensor
    cell = tensor.deferred_cell
    with ORDER:
        if cell.value is None:
            cell.value = cell.graph.holding(cell.graph.blank(cell.nbytes))
        if cell.value.memory is None:
            cell.graph.read([cell.value])
        return seeing_cards(tensor.deferred_view.over)(cell.value.memory)


def settled(tensor: Any) -> Any:
    """A plain tensor, outside autograd, that shares its memory with this one from now on."""
    with ORDER:
        if isinstance(tensor, DeferredTensor) and not (cell := tensor.deferred_cell).is_settled:
            computed(tensor)
            cell.graph.settle(cell)
        return computed(tensor)


def rebind(tensor: DeferredTensor, other: DeferredTensor) -> None:
    _torch.data_property.__set__(tensor, other)
    tensor.deferred_cell, tensor.deferred_view = other.deferred_cell, other.deferred_view


def rebind_to_plain(tensor: DeferredTensor, plain: Tensor) -> None:
    graph = tensor.deferred_cell.graph
    with ORDER:
        value = graph.holding(plain.detach().as_strided((0,), (1,), 0))
    cell = Cell(graph, value.nbytes, value)
    cell.is_settled = True
    rebind(tensor, wrap(cell, View.of(plain)))
