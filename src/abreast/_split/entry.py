"""Where splitting starts: a whole input is cut for the one call in which it meets a weight.

The script's own tensor is never replaced, so what `forward` does to it in place still reaches the caller.
"""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import is_
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._base.geometry import Cut
from abreast._base.order import ORDER
from abreast._base.patching import patched
from abreast._base.trees import tensors_in
from abreast._comm import copies
from abreast._comm.capture import Capture
from abreast._ops.operators import Operator, aten, operator_of
from abreast._ops.rules.entries import (
    ADDING_PRODUCTS,
    ENTRIES,
    WRITING_PRODUCTS,
    Entry,
    GraphEntry,
    WeightUse,
    is_weight,
)
from abreast._split.axis_choice import Site
from abreast._split.cut_copy import cut_copy
from abreast._split.cut_inputs import note_original
from abreast._split.plans.operands import Place
from abreast._split.plans.samples.attention import WITHIN_SAMPLES
from abreast._split.plans.samples.recut import recut_both_ways
from abreast._split.shortcuts import extension_for
from abreast._split.storage import RowStorage
from abreast._split.tally import Reason, Why
from abreast._split.tensor import SplitTensor, can_be_split, is_in_sample, is_split
from abreast._split.wrapper import WrapperTensor, is_ordinary, whole_copy
from abreast._torch import calling, redispatching
from abreast._torch.virtual_cards import on_cards

if TYPE_CHECKING:
    from abreast._split.session import Session

_LEAST_SAMPLE_ROWS = 2  # on each device
_ATTENTION = aten.scaled_dot_product_attention.default

# Given a call's weight, if it has one, and its arguments: the session that splits it, or None to leave it alone.
SessionFor = Callable[[Tensor | None, Sequence[Any]], "Session | None"]


def handlers(session_for: SessionFor) -> dict[Any, Callable[..., Any]]:
    """Return a handler for each operator at which splitting can start, to be given to `redispatching.handling`."""
    found = {op: _handler(session_for, operator_of(op), entry) for op, entry in ENTRIES.items()}
    found |= {out: _writing(handler, out) for op, handler in found.items() if (out := WRITING_PRODUCTS.get(op))}
    found |= {
        op: _adding(found[ADDING_PRODUCTS[op]], handler) for op, handler in found.items() if op in ADDING_PRODUCTS
    }
    return {op: _beneath_transforms(op, handler) for op, handler in found.items()}


def _beneath_transforms(op: Any, handler: Callable[..., Any]) -> Callable[..., Any]:
    """Let a call under `torch.func` pass. It comes back unwrapped, with a mapped axis as one more that can be cut."""
    going_on = redispatching.going_on(_torch.ENTRY_KEY_NAME, op)

    def handle(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        return going_on(keys, *args, **kwargs) if _torch.is_under_torch_func() else on_cards(handler, *args, **kwargs)

    return handle


def _writing(product: Callable[..., Tensor], op: Any) -> Callable[..., Any]:
    """A product with `out=` is split as any other, and then copied."""
    stock = _torch.passing_on(op)

    def handle(*args: Any, out: Tensor, **kwargs: Any) -> Any:
        tensors = list(tensors_in(args))
        dtype = next((each for each in args if isinstance(each, torch.dtype)), None)
        is_tracked = torch.is_grad_enabled() and any(each.requires_grad for each in (*tensors, out))
        is_alike = all((dtype or each.dtype, each.device) == (out.dtype, out.device) for each in tensors)
        is_split_or_cut = any(isinstance(each, SplitTensor) or is_weight(each) for each in tensors)
        if is_tracked or not is_alike or not is_split_or_cut or is_traced():
            return stock(*args, out=out, **kwargs)
        with _without_autocast(out):
            result = product(*args, **kwargs)
        return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)

    return handle


def _adding(product: Callable[..., Tensor], in_place: Callable[..., Tensor]) -> Callable[..., Any]:
    """So is one that is added into a whole tensor, as a chunked loss does with its gradients."""

    def handle(total: Tensor, left: Tensor, right: Tensor, **kwargs: Any) -> Tensor:
        fits = left.dim() == right.dim() == total.dim() > 1 and total.shape == (*left.shape[:-1], right.shape[-1])
        is_tracked = torch.is_grad_enabled() and any(each.requires_grad for each in (total, left, right))
        is_split_or_cut = is_split(left) or is_split(right) or is_weight(right)
        if is_split(total) or not is_split_or_cut or not fits or is_tracked or is_traced():
            return in_place(total, left, right, **kwargs)
        with _without_autocast(total):
            return total.copy_(product(total, left, right, **kwargs))

    return handle


def _without_autocast(written: Tensor) -> AbstractContextManager[Any]:
    """It leaves alone every operator that writes."""
    return torch.autocast(written.device.type, enabled=False) if written.is_cpu or written.is_cuda else nullcontext()


def _handler(session_for: SessionFor, operator: Operator, entry: Entry) -> Callable[..., Any]:
    def handle(*args: Any, **kwargs: Any) -> Any:
        row = list(args)
        # A subclass's `__torch_function__` has seen this call already, and will give the result its class.
        with _torch.not_intercepting(), _torch.without_subclass_functions():
            weight_use = None if torch.jit.is_tracing() else entry.weight_use(*args)
            session = session_for(None if weight_use is None else weight_use.weight, args)
            if session is None or _torch.is_faking():
                return operator.kernel(*args, **kwargs)
            reason = Reason.NO_WEIGHT if weight_use is None else cut_input(session, operator, weight_use, row)
            run: Callable[..., Any] = _recurrent if entry.is_recurrent else _plainly
            if operator.op in WITHIN_SAMPLES and any(map(is_in_sample, tensors_in(row))) and not is_traced():
                run = WITHIN_SAMPLES[operator.op]
            elif operator.op is _ATTENTION and len(row) > 3 and type(row[3]) is Tensor:
                run = _masked
            session.thread.ran_all_rows = False
            result = run(session, operator, row, kwargs)
        if torch.jit.is_tracing():
            return result
        if session.thread.ran_all_rows:
            session.thread.ran_all_rows = False
            session.tally.ran_whole(Why(operator.name, Reason.ALL_ROWS), entry.work(result, *args))
            return result
        is_new_cut = not all(map(is_, row, args))
        # A computed product may itself make a weight, so only later work shows that its cut was of use.
        shows_use = not (is_new_cut and weight_use is not None and weight_use.is_computed)
        count_work(session, operator, entry, args, result, reason, shows_use=shows_use)
        if (helper := extension_for(session.devices)) is not None and isinstance(_first(result), SplitTensor):
            never_cuts = reason in (None, Reason.NO_WEIGHT) and not is_new_cut
            if never_cuts and (run is _plainly or (run is _recurrent and not row[0].is_cuda)):
                helper.learn_entry(operator.op, session, entry.work(result, *args))
        return result

    return handle


def _plainly(session: "Session", operator: Operator, row: list[Any], kwargs: dict[str, Any]) -> Any:
    return operator.kernel(*row, **kwargs)


def _masked(session: "Session", operator: Operator, row: list[Any], kwargs: dict[str, Any]) -> Any:
    """Torch converts and pads a mask anew in each layer. Knowing where it came from, its rows need travel only once."""
    try:
        session.thread.attention_mask = row[3]
        return operator.kernel(*row, **kwargs)
    finally:
        session.thread.attention_mask = None


def _recurrent(session: "Session", operator: Operator, row: list[Any], kwargs: dict[str, Any]) -> Any:
    """On a card, torch reads the weights' addresses, so those must be plain tensors."""
    if not row[0].is_cuda:
        return operator.kernel(*row)
    weights = make_weights_plain(operator, row)
    with patched(session.thread, recurrent_weights=weights):
        return copies.only_reading(weights, operator.kernel, *row)


def make_weights_plain(operator: Operator, row: list[Any]) -> list[Tensor]:
    """Put plain copies of a recurrent layer's weights into its row of arguments, and return them."""
    at, why = operator.names.index("params"), Why(operator.name, Reason.LEAVES_TORCH)
    row[at] = weights = [whole_copy(each, why) if isinstance(each, WrapperTensor) else each for each in row[at]]
    return weights


def allow_unpacked_weights() -> None:
    """A single layer's weights, and gathered ones, are not packed as cuDNN would like. The script cannot help that."""
    warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


def _first(result: Any) -> Any:
    return next((each for each in result if each is not None), None) if isinstance(result, tuple) else result


def count_work(
    session: "Session",
    operator: Operator,
    entry: Entry | GraphEntry,
    args: Any,
    result: Any,
    reason: Reason | None,
    *,
    shows_use: bool = True,
) -> None:
    """Add a call's work to the tally. With `shows_use`, also credit the cut that its result descends from.

    A call on the meta device, by which a library finds shapes, is no work.
    """
    first = _first(result)
    if first is None or first.is_nested or first.is_meta or not (work := entry.work(result, *args)):
        return
    if not isinstance(first, SplitTensor):
        was_split = any(isinstance(each, SplitTensor) for each in args)
        reason = Reason.CAPTURED if Capture.is_under_way else Reason.MIXES_ROWS if was_split or not reason else reason
        session.tally.ran_whole(Why(operator.name, reason), work)
        return
    session.tally.ran_split(work)
    if shows_use and isinstance(first.split_storage, RowStorage) and first.split_storage.origin is not None:
        first.split_storage.origin.feeds_work = True


def cut_input(session: "Session", operator: Operator, weight_use: WeightUse, row: list[Any]) -> Reason | None:
    """Put a split input into `row`, or say why not."""
    place = Place(weight_use.position, weight_use.within)
    x = place.get(row)
    axis = x.split_layout.axis if isinstance(x, SplitTensor) and x.split_layout.session is session else None
    if Capture.is_under_way:
        return Reason.CAPTURED
    if weight_use.is_computed and any(map(is_split, tensors_in(row))):
        return None
    if is_in_sample(x) and x.split_layout.session is session and not weight_use.along:
        is_wrong = axis is not None and axis not in (*weight_use.axes, *weight_use.sample_axes)
        if is_wrong and (axis := _sample_axis(session, x, weight_use)) is not None and not is_traced():
            place.put(row, recut_both_ways(session, x, axis, Cut.even(x.shape[axis], session.devices.count, True)))
        return None
    if axis not in weight_use.axes:
        if (obstacle := _obstacle(session, x, weight_use)) is not None:
            return obstacle
        if axis is not None and not weight_use.along:
            return None  # the operator's rule may have a use for this cut too
        if (site := _site_of(session, operator, weight_use, x)) is None:
            return Reason.NO_WEIGHT
        if (axis := site.axis) is None:
            return Reason.GATHERED_AT_ONCE
        examples, count = x.shape[axis] if weight_use.axes else 1, session.devices.count
        if examples < count and is_split(weight_use.weight) and not is_weight(weight_use.weight):
            return None  # each example has kernels of its own, so the batch is in the weight
        session.sites.has_met_fewer |= examples < count
        within = _sample_axis(session, x, weight_use) if examples < count else None
        is_map = within not in weight_use.axes
        if within is not None and (inner := session.sites.within_sample(site, x.shape, within, is_map=is_map)):
            x = cut_copy(session, x, within, Cut.even(x.shape[within], count, True), inner)
        elif examples < 2:
            return Reason.ONE_ROW
        else:
            x = cut_at(session, site, x, axis)
        if examples >= count:
            session.sites.note_batch(site)
        note_original(x, place.get(row))
        place.put(row, x)
    for position, axis in weight_use.along:
        states = row[position]
        if isinstance(states, Tensor):
            row[position] = _cut_like(x, states, axis)
        else:
            row[position] = [_cut_like(x, state, axis) for state in states]
    return None


def _site_of(session: "Session", operator: Operator, weight_use: WeightUse, x: Tensor) -> Site | None:
    """None for a product that is no model's, such as a metric's or an optimizer's. Its result stays ordinary."""
    weight, axes = weight_use.weight, weight_use.axes or weight_use.sample_axes
    if not weight_use.is_computed:
        return session.sites.at(operator.name, weight, axes)
    if x.is_cpu and torch.cuda.is_initialized():  # the model is on the cards
        return None

    def is_models() -> bool:
        if _torch.backward_id() >= 0 and not torch.is_grad_enabled():  # a whole gradient, as after a gather
            return session.sites.cuts_computed
        return (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)) or calling.is_in_model_call()

    return session.sites.computed(operator.name, weight.shape, axes, is_models)


def _sample_axis(session: "Session", x: Tensor, weight_use: WeightUse) -> int | None:
    least = _LEAST_SAMPLE_ROWS * session.devices.count
    return next((axis for axis in weight_use.sample_axes if x.shape[axis] >= least), None)


def is_traced() -> bool:
    is_recorded = torch.jit.is_tracing() or torch.compiler.is_compiling() or Capture.is_under_way
    return is_recorded or _torch.transforms_are_active()


def cut_at(session: "Session", site: Site, x: Tensor, axis: int) -> Tensor:
    session.sites.has_met_batch |= x.shape[axis] >= session.devices.count
    if session.batches is not None and not (axis or x.requires_grad):
        with ORDER:
            if (rows := session.batches.as_split(x, site)) is not None:
                return rows
    return cut_copy(session, x, axis, Cut.even(x.shape[axis], session.devices.count), site)


def _obstacle(session: "Session", x: Tensor, weight_use: WeightUse) -> Reason | None:
    if is_traced():
        return Reason.TRACED
    unusual = next((each for each in (x, weight_use.weight) if not _is_usual(each)), None)
    if unusual is not None and not _torch.has_own_dispatch(unusual):
        return Reason.NOT_DENSE
    if unusual is not None or not (type(x) is nn.Parameter or can_be_split(type(x))):
        return Reason.SUBCLASS
    # A DataLoader's worker inherits the handlers, and has no part in collectives.
    if x.is_meta or _torch.is_zeros_without_memory(x) or os.getpid() != session.process:
        return Reason.UNUSUAL_INPUT
    if not session.devices.can_cut(x):
        return Reason.ON_CPU
    if is_weight(x):
        return Reason.NO_WEIGHT
    return None if (weight_use.axes or weight_use.sample_axes) and x.numel() else Reason.ONE_ROW


def _is_usual(tensor: Tensor) -> bool:
    return isinstance(tensor, WrapperTensor) or is_ordinary(tensor)


def _cut_like(x: SplitTensor, state: Tensor, axis: int) -> Tensor:
    """Recurrent kernels add into their product with the state in place, so a whole state would gather the input."""
    layout = x.split_layout
    assert layout.cut is not None
    fits = isinstance(state, SplitTensor) and (state.split_layout.axis, state.split_layout.cut) == (axis, layout.cut)
    if fits or state.shape[axis : axis + 1] != (layout.cut.length,) or not state.numel():
        return state
    return cut_copy(layout.session, state, axis, layout.cut, x.split_storage.origin)  # type: ignore[attr-defined]
