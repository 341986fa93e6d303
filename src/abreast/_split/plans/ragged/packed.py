"""Packed sequences. Their rows are in the order of time, so each device first fetches those of its own sequences."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.geometry import Cut, own_rows, resized
from abreast._base.simulated import seeing_cards
from abreast._ops.operators import Call, aten
from abreast._ops.rules.random import DROPOUT
from abreast._split.plans.by_index.exchange import Lookup, selected
from abreast._split.plans.dropout import can_draw_apart
from abreast._split.plans.samples.parts import Local, Parts, kept_cut
from abreast._split.plans.samples.recut import recut
from abreast._split.tensor import is_split, values

_SEQUENCES = "input", "output", "grad_output"
_STATES = "hx", "cx", "grad_hy", "grad_cy"


class _Order(NamedTuple):
    """The rows in another order: those of each device's sequences together, packed by themselves."""

    sequences: Cut
    rows: Cut
    batch_sizes: list[list[int]]  # on each device
    taken: Tensor  # the place of each row in the packed order

    @classmethod
    def of(cls, call: Call, sequences: Cut) -> "_Order":
        starts, sizes, taken = [0, *accumulate(call.batch_sizes)], [], []
        for a, b in pairwise(sequences.bounds):
            sizes.append([min(size, b) - a for size in call.batch_sizes if size > a])
            taken += [start + a + at for start, size in zip(starts, sizes[-1], strict=False) for at in range(size)]
        rows = Cut((0, *accumulate(map(sum, sizes))))
        return cls(sequences, rows, sizes, torch.tensor(taken, device="cpu"))

    def own_rows(self, local: Local, packed: Any) -> Parts:
        if is_split(packed) and packed.split_layout.axis == 0 and packed.split_layout.cut.repeats == 1:
            return local.rows(selected(local, Lookup(packed, 0, [self.taken]), self.rows))
        return local.rows(recut(local, values(packed, local.why)[self.taken], 0, self.rows))

    def packed(self, local: Local, parts: Parts) -> Tensor:
        return selected(local, Lookup(local.split(parts, 0, self.rows, (2, 1)), 0, [self.taken.argsort()]))

    def states(self, local: Local, parts: Parts) -> Tensor:
        return local.split(parts, 1, self.sequences, (3, 2, 1))


def forward(local: Local, call: Call) -> Any:
    sizes = call.batch_sizes
    if not sizes or sizes[0] < max(local.count, 2):
        return NotImplemented
    if DROPOUT[call.operator.packet](call) and not can_draw_apart(local.session, has_own_state=True):
        return NotImplemented
    states = [each for each in (call.hx, call.cx) if each is not None]
    is_valid = sizes == sorted(sizes, reverse=True) and sizes[-1] > 0 and call.input.shape[:-1] == (sum(sizes),)
    if not is_valid or any(each.dim() != 3 or each.shape[1] != sizes[0] for each in states):
        return NotImplemented
    order = _Order.of(call, Cut.even(sizes[0], local.count))
    output, hidden, cell, reserve, buffer = _on_each(local, call, order, {}, list(range(5)))
    if call.weight_buf is None and (followers := local.session.devices.followers) and buffer.remote:
        followers.mirrors.adopt_results(buffer.own, [buffer.remote])  # every device has packed the weights alike
    last_cell = cell.own[0] if call.cx is None else order.states(local, cell)
    return (
        order.packed(local, output),
        order.states(local, hidden),
        last_cell,
        local.kept(reserve, order.sequences),
        buffer.own[0],
    )


def backward(local: Local, call: Call) -> Any:
    if not call.batch_sizes or (sequences := kept_cut(call.reserve)) is None:
        return NotImplemented
    order, count = _Order.of(call, sequences), len(call.weight) * call.output_mask[3]
    wanted = [0, 1, *([] if call.cx is None else [2]), *range(3, 3 + count)]
    of_input, of_hidden, *others = _on_each(local, call, order, {"reserve": local.own(call.reserve)}, wanted)
    of_cell = None if call.cx is None else order.states(local, others.pop(0))
    return order.packed(local, of_input), order.states(local, of_hidden), of_cell, list(map(local.summed, others))


def _on_each(local: Local, call: Call, order: _Order, kept: dict[str, Parts], wanted: list[int]) -> list[Parts]:
    given = {name: value for name, value in call.given.items() if value is not None}
    tensors: dict[str, Any] = {name: order.own_rows(local, given[name]) for name in _SEQUENCES if name in given}
    for name in filter(given.__contains__, _STATES):
        tensors[name] = local.rows(recut(local, given[name], 1, order.sequences).contiguous())
    if DROPOUT[call.operator.packet](call):
        return _on_all_rows(local, call, order, tensors, kept, wanted)
    changes = [{"batch_sizes": sizes} for sizes in order.batch_sizes]
    return local.call(call, {**tensors, **kept, "dropout": 0.0, "dropout_state": None}, changes, wanted)


def _on_all_rows(
    local: Local, call: Call, order: _Order, tensors: dict[str, Parts], kept: dict[str, Parts], wanted: list[int]
) -> list[Parts]:
    """cuDNN draws one device's masks only for all sequences together. So each device puts its own among zeros."""
    of_sequences = 0, order.taken, order.rows
    of_states = 1, torch.arange(order.sequences.length, device="cpu"), order.sequences
    places = {name: of_sequences if name in _SEQUENCES else of_states for name in tensors}
    wholes = {name: local.one(_among_zeros, parts, *places[name]) for name, parts in tensors.items()}
    results = local.call(call, {**wholes, **kept}, [{}] * local.count, wanted)
    local.session.thread.ran_all_rows = True
    with_rows = [of_sequences, of_states, *[of_states] * (call.cx is not None)]
    own = [local.one(_own_rows, parts, *place) for parts, place in zip(results, with_rows, strict=False)]
    return [*own, *results[len(own) :]]


def _among_zeros(device: int, part: Tensor, axis: int, places: Tensor, cut: Cut) -> list[Tensor]:
    own = own_rows(places, 0, cut, device).to(part.device, non_blocking=True)
    return [part.new_zeros(resized(part.shape, axis, len(places))).index_copy_(axis, own, part)]


def _own_rows(device: int, whole: Tensor, axis: int, places: Tensor, cut: Cut) -> list[Tensor]:
    return [whole.index_select(axis, own_rows(places, 0, cut, device).to(whole.device, non_blocking=True))]


def packing() -> dict[Any, Callable[..., Any]]:
    """Torch spells both ways in slices and a whole buffer. Here it only works out which row goes where."""
    stock_pack, stock_pad = map(
        _torch.passing_on, (aten._pack_padded_sequence.default, aten._pad_packed_sequence.default)
    )

    def pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> Any:
        if not _suits(padded) or padded.dim() < 3:
            return stock_pack(padded, lengths, batch_first)
        outer, inner = padded.shape[:2]
        places, batch_sizes = stock_pack(
            torch.arange(outer * inner, device="cpu").view(outer, inner), lengths, batch_first
        )
        return padded[places // inner, places % inner], batch_sizes

    def pad(rows: Tensor, batch_sizes: Tensor, batch_first: bool, value: Any, length: int) -> Any:
        if not _suits(rows):
            return stock_pad(rows, batch_sizes, batch_first, value, length)
        places, lengths = stock_pad(torch.arange(len(rows), device="cpu"), batch_sizes, True, -1, length)
        is_padding = (places < 0).reshape(*places.shape, *[1] * (rows.dim() - 1))
        padded = rows[places.contiguous()].masked_fill(is_padding.to(rows.device, non_blocking=True), value)
        by_time = padded.transpose(0, 1).contiguous()
        return by_time.transpose(0, 1) if batch_first else by_time, lengths

    return {
        aten._pack_padded_sequence.default: seeing_cards(pack),
        aten._pad_packed_sequence.default: seeing_cards(pad),
    }


def _suits(tensor: Tensor) -> bool:
    return is_split(tensor) and not torch.jit.is_tracing()
