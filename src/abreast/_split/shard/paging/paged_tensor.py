"""The paged tensor: a share that passes for a flat tensor on the card, wherever its elements are.

So whatever works on shares works on these, on the lead as on a follower. Elementwise operators are queued, and any
other is given the elements to read.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.order import ORDER
from abreast._base.signals import uninterrupted
from abreast._base.simulated import seeing_cards
from abreast._base.trees import leaves, mapped, tensors_in
from abreast._comm.parcels import with_memory
from abreast._ops.operators import Operator, aten, bound, operator_of
from abreast._split.shard.elementwise_operators import UNSCALE, is_elementwise, is_elementwise_on_lists, item_of
from abreast._split.shard.paging.pager import Page, Pager
from abreast._split.shard.paging.queues import Operation, enqueue, run_queues
from abreast._torch import deferring, with_function_modes

P = ParamSpec("P")
T = TypeVar("T")


def paging(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function's operators run as they are given, and its tensors usable outside inference mode."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        with uninterrupted(), ORDER, _torch.inference_mode(False), deferring.as_in_a_kernel(), with_function_modes():
            return seeing_cards(function)(*args, **kwargs)  # type: ignore[no-any-return]

    return run


class PagedTensor(Tensor):
    __slots__ = ("page",)
    page: Page

    __torch_function__ = _torch.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(operator_of(op), args, kwargs or {})

    def with_memory(self) -> Tensor:
        return on_card(self)


def _blank(pager: Pager, length: int, dtype: torch.dtype) -> PagedTensor:
    tensor: PagedTensor = _torch.make_wrapper(PagedTensor, (length,), (1,), 0, None, dtype, torch.strided, pager.card)
    _torch.forbid_data_pointer(tensor)
    tensor.page = Page(pager, length, dtype)
    tensor.page.holder = weakref.ref(tensor)
    return tensor


@paging
def paged(pager: Pager, share: Any) -> Tensor:
    """Take over a share that lies on the pager's card. One that `--fit` has put off is taken once it is computed."""
    if isinstance(share, PagedTensor) or share.device != pager.card or len(share) < 2:
        return share  # type: ignore[no-any-return]
    tensor = _blank(pager, len(share), share.dtype)
    if _torch.has_own_dispatch(share):
        tensor.page.fill = share.when_computed(functools.partial(_fill, weakref.ref(tensor.page)))
    else:
        pager.store(tensor.page, share)
    return tensor


@paging
def _fill(reference: "weakref.ref[Page]", memory: Tensor) -> None:
    if (page := reference()) is None:
        return
    page.fill = None
    if page.queue is not None and page.queue.is_ready and page.holder() is None:
        # It is only to be added to an earlier gradient, and so need never leave the card.
        page.pager.keep(page, memory)
        page.pager.lend(page)
        run_queues(page.pager, [page.queue])
    else:
        page.pager.store(page, memory)


@paging
def on_card(share: Tensor) -> Tensor:
    """Return a plain tensor with a share's elements, to be read at once."""
    if not isinstance(share, PagedTensor):
        return share
    bring_up_to_date(share)
    return share.page.pager.on_card(share.page)


@paging
def bring_up_to_date(share: Tensor, *, for_writing: bool = False) -> None:
    """Run the queued operators that write to a share, and with `for_writing` those that read it too."""
    if isinstance(share, PagedTensor):
        if (page := share.page).fill is not None:
            page.fill()
        if page.queue is not None and (page.is_stale or for_writing):
            run_queues(page.pager, [page.queue])


@paging
def prefetch(shares: Sequence[Tensor]) -> None:
    if pages := [each.page for each in shares if isinstance(each, PagedTensor)]:
        pages[0].pager.prefetch(pages)


def each_on_card(shares: Sequence[Tensor]) -> Iterator[Tensor]:
    for at, share in enumerate(shares):
        memory = on_card(share)
        prefetch(shares[at + 1 : at + 64])
        yield memory
        del memory


@paging
def run_queued(pager: Pager) -> None:
    run_queues(pager, list(pager.queues))


@paging
def _dispatch(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    pager = next(each.page.pager for each in tensors_in([*args, *kwargs.values()]) if isinstance(each, PagedTensor))
    if operator.op is aten.new_empty.default and len(args[1]) == 1 and kwargs.get("device") in (None, pager.card):
        return _blank(pager, args[1][0], kwargs.get("dtype") or args[0].dtype)
    if is_elementwise_on_lists(operator):
        return _on_lists(pager, operator, args, kwargs)
    if is_elementwise(operator) and kwargs.get("device") in (None, pager.card, torch.device(pager.card.type)):
        return _queued(pager, operator, args, kwargs)
    given = dict(zip(operator.names, args, strict=False)) | dict(kwargs)
    assert not any(isinstance(each, PagedTensor) for each in tensors_in(map(given.get, operator.written)))
    return bound(operator.kernel, mapped(list(given.values()), PagedTensor, on_card), list(kwargs))()


def _on_lists(pager: Pager, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    results: list[Tensor] = []
    for at in range(len(args[0])):
        item = item_of(operator, args, at)
        is_paged = any(isinstance(each, PagedTensor) for each in tensors_in(item))
        results += (_queued(pager, operator, item, kwargs) if is_paged else operator.kernel(*item, **kwargs)) or []
    return results if operator.result_count else None


def _queued(pager: Pager, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    given = dict(zip(operator.names, args, strict=False)) | dict(kwargs)
    row, written = list(given.values()), tensors_in(given[name] for name in given if name in operator.written)
    pages = [each.page for each in tensors_in(row) if isinstance(each, PagedTensor)]
    length = pages[0].length
    if type(_torch.running_node()) is not _torch.AccumulateGrad:  # which alone need not wait for its gradient
        for page in pages:
            if page.fill is not None:
                page.fill()
    # The script may change a plain tensor before the queue runs. A number can be copied, and a long one cannot wait.
    plain = [each for each in tensors_in(row) if not isinstance(each, PagedTensor)]
    can_wait = operator.packet is not UNSCALE and all(each.shape != (length,) for each in plain)

    def noted(tensor: Tensor) -> Page | Tensor:
        if isinstance(tensor, PagedTensor):
            return tensor.page
        return with_memory(tensor).clone() if can_wait else with_memory(tensor)

    def without_elements(value: Page | Tensor) -> Tensor:
        return value.blank(0) if isinstance(value, Page) else value[:0] if value.shape == (length,) else value

    row, result = mapped(row, Tensor, noted), None
    if operator.result_count:  # the kernel says what it would make, and raises its errors at their line
        result = bound(operator.kernel, mapped(row, (Page, Tensor), without_elements), list(kwargs))()
    result = None if written else mapped(result, Tensor, lambda each: _blank(pager, length, each.dtype))
    writes = [each.page for each in written if isinstance(each, PagedTensor)]
    makes = [each.page for each in leaves(result) if each is not None]
    writes_others = not can_wait and len(writes) < len(written)
    queue = enqueue(pager, Operation(operator, row, list(kwargs), writes, makes, writes_others))
    if not can_wait:
        run_queues(pager, [queue])
    if written and operator.result_count:
        return written[0] if len(written) == 1 else tuple(written)
    return result
