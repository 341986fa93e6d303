"""How torch's optimizers and its clipping choose their kernels."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch.nn.utils import clip_grad
from torch.optim.optimizer import _foreach_supported_types as _for_optimizers
from torch.utils._foreach_utils import _foreach_supported_types as _for_clipping

from abreast._base.patching import around, wrapped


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


def around_total_norm(call: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send the norm that `clip_grad_norm_` takes to `call(stock, *args)`. Dynamo still traces the stock function."""

    def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
        wrapper: Any = around(call)(stock)
        wrapper._torchdynamo_inline = stock
        return wrapper  # type: ignore[no-any-return]

    return wrapped(clip_grad, _get_total_norm=wrap)
