"""Which bytes an operator touches on which stream, and whether the host has to wait for it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abreast._base.trees import tensors_in
from abreast._ops.operators import Call, Operator, aten, operator_of
from abreast._simulator.machine import CPU, Machine
from abreast._torch import modes

COPIES = (aten.copy_, aten._to_copy)


def note_launch(machine: Machine, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
    operator, order = operator_of(op), machine.order
    call = Call(operator, args, kwargs)
    given = {name: tensors_in([call.get(name)]) for name in operator.tensor_names}
    written = [each for name in operator.written | operator.maybe_written for each in given.get(name, ())]
    written += [] if operator.returns_first else tensors_in([result])
    read = [] if operator.reads_no_values else [each for tensors in given.values() for each in tensors]
    if operator.moves_no_data:
        return
    places = {id(each): machine.place_of(each) for each in (*read, *written)}
    streams = [order.stream_on(card) for card in sorted(set(places.values()) - {CPU})]
    is_between_cards = len(streams) > 1 and operator.packet in COPIES
    if is_between_cards:  # torch makes both cards' streams wait for each other, before and after
        _meet(machine, streams)
    if machine.races is not None:
        for stream in streams:
            own = ([each for each in tensors if places[id(each)] == stream.card] for tensors in (read, written))
            machine.races.launch(operator.name, stream, *own)
    if is_between_cards:
        _meet(machine, streams)
    on_host = [each for each in (*read, *written) if places[id(each)] == CPU]
    on_host = [each for each in on_host if not machine.is_loose(modes.storage_of(each))]
    if streams and blocks_host(operator, call, on_host):
        order.host_wait(order.mark(streams[0]), operator.name)


def _meet(machine: Machine, streams: Sequence[Any]) -> None:
    marks = list(map(machine.order.mark, streams))
    for stream, marked in zip(streams, reversed(marks), strict=True):
        machine.order.wait(stream, marked)


def blocks_host(operator: Operator, call: Call, on_host: Sequence[Tensor]) -> bool:
    if operator.packet in COPIES:
        return any(each.numel() for each in on_host) and not call.non_blocking
    if operator.op is aten.index.Tensor:
        return any(each is not None and each.dtype is torch.bool for each in call.indices)
    return operator.gives_python_value or (operator.shape_depends_on_values and call.get("output_size") is None)
