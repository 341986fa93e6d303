"""The steps of a compiled program that need a collective or a decision, and so stay outside the kernels."""

from typing import Any

from torch import Tensor

from abreast._ops.operators import aten
from abreast._ops.rules.entries import GRAPH_ENTRIES
from abreast._split.entry import cut_at
from abreast._split.session import Session
from abreast._split.tally import Reason, Why
from abreast._split.tensor import is_split, values


class Cutter:
    """A place in a graph where a weight meets a whole input."""

    def __init__(self, session: Session, op: Any, x: Tensor, weight: Tensor) -> None:
        self._session = session
        self._key = str(op), weight.shape, GRAPH_ENTRIES[op].axes(x) or (0,)
        self.site = session.sites.named(*self._key)

    def cut(self, x: Tensor) -> Tensor:
        axis = self._session.sites.named(*self._key).axis
        if axis is None or is_split(x) or axis >= x.dim() or x.shape[axis] < 2 or not x.numel():
            return x
        return cut_at(self._session, self.site, x, axis)


def added_up(pending: Tensor) -> Tensor:
    return values(pending, Why("torch.compile", Reason.MIXES_ROWS))


def gathered(weight: Tensor) -> Tensor:
    return values(weight, Why("torch.compile", Reason.MIXES_ROWS))


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *options: Any) -> tuple[Any, ...]:
    mean, variance = mean.clone(), variance.clone()
    return *aten.native_batch_norm(x, weight, bias, mean, variance, *options), mean, variance


def _batch_norm_frozen(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *options: Any) -> Any:
    return aten.native_batch_norm(x, weight, bias, mean, variance, False, *options)


def _batch_norm_untracked(x: Tensor, weight: Any, bias: Any, *options: Any) -> Any:
    return aten.native_batch_norm(x, weight, bias, None, None, *options)


# Tracing gives these operators other names than eager mode does.
SPELLED_OUT: dict[Any, Any] = {
    aten._native_batch_norm_legit_functional.default: _batch_norm,
    aten._native_batch_norm_legit_no_training.default: _batch_norm_frozen,
    aten._native_batch_norm_legit.no_stats: _batch_norm_untracked,
}
