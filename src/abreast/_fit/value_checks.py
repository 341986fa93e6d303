"""On the CPU a bad value raises at its line, and a script may catch that. So such a call must not be put off."""

from collections.abc import Callable, Iterable

from torch import Tensor

from abreast._ops.operators import Call, aten
from abreast._ops.rules.notation import Table, named

# For each index of a call: its values, the least that is allowed, and one more than the most.
_Ranges = Iterable[tuple[Tensor, int, int]]
_RANGES: Table[Callable[[Call], _Ranges]] = Table()


def _along_dim(call: Call) -> _Ranges:
    return [(call.index, 0, call.self.shape[call.dim] if call.self.dim() else 1)]


def _of_labels(call: Call) -> _Ranges:
    labels = (
        call.target.masked_fill(call.target == call.ignore_index, 0) if type(call.target) is Tensor else call.target
    )
    return [(labels, 0, call.self.shape[min(1, call.self.dim() - 1)])]


def _of_each_axis(call: Call) -> _Ranges:
    pairs = zip(call.indices, call.self.shape, strict=False)
    return [(index, -length, length) for index, length in pairs if index is not None]


_RANGES.add(aten.embedding, lambda call: [(call.indices, 0, len(call.weight))])
_RANGES.add([aten.nll_loss_forward, aten.nll_loss2d_forward], _of_labels)
_RANGES.add(named("gather scatter scatter_add scatter_reduce index_select index_add index_copy index_fill"), _along_dim)
_RANGES.add([aten.index.Tensor, *named("index_put _index_put_impl")], _of_each_axis)


def may_refuse_its_values(call: Call) -> bool:
    """Whether a call checks what is yet to be computed, or has an index at hand that is out of range."""
    if call.operator.packet is aten.binary_cross_entropy:
        return True
    ranges = _RANGES.find(call.operator)
    return ranges is not None and any(
        type(index) is Tensor and index.numel() and not least <= int(index.min()) <= int(index.max()) < limit
        for index, least, limit in ranges(call)
    )
