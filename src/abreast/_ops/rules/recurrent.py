"""Fused recurrent layers and cells. The others are spelled in terms of products, and need no rule."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast._ops.operators import Call, aten
from abreast._ops.rules.notation import Axes, rule, rule_for, spelled
from abreast._ops.rules.random import WHOLE_DROPOUT

rule(aten.mkldnn_rnn_layer, "_ b, _, _, _, _, b, b -> _ b, b, b, own")
rule(
    aten.mkldnn_rnn_layer_backward,
    "_ b, _, _, _, _, b, b, _ b, b, b, _ b, b, b, own -> _ b, sum, sum, sum, sum, b, b",
)

rule(aten._thnn_fused_lstm_cell, "b, b, b -> b")
rule(aten._thnn_fused_gru_cell, "b, b, b -> b")
rule(aten._thnn_fused_lstm_cell_backward_impl, "b, b, b, b, b -> b, b, sum")
rule(aten._thnn_fused_gru_cell_backward, "b, b -> b, b, b, sum")


def _sequence(call: Call) -> str:
    return "b" if call.batch_first else "_ b"


# cuDNN's dropout has a state of its own, which cannot be split. Once made, it is passed to calls with no dropout too.
WHOLE_DROPOUT.add(
    [aten._cudnn_rnn, aten._cudnn_rnn_backward], lambda call: call.train * (call.num_layers - 1) * call.dropout
)


@rule_for(aten._cudnn_rnn)
def cudnn(call: Call) -> Axes | None:
    x = _sequence(call)
    return spelled(call, f"{x}, _, _, _ b, _ b -> {x}, _ b, _ b, own, same") if not call.batch_sizes else None


@rule_for(aten._cudnn_rnn_backward)
def cudnn_backward(call: Call) -> Axes | None:
    x = _sequence(call)
    notation = f"{x}, _, _, _ b, _ b, {x}, {x}, _ b, _ b, _, own -> {x}, _ b, _ b, sum"
    return spelled(call, notation) if not call.batch_sizes else None


def layer_by_layer(
    layer: Callable[..., Any], between: Callable[[Tensor], Tensor], x: Tensor, state: Any, weights: Any, count: int
) -> list[Tensor]:
    """A stack of recurrent layers, from `layer(x, state, weights)`. An LSTM's state is a pair."""
    states: Sequence[Tensor] = [state] if isinstance(state, Tensor) else state
    directions, per_layer, finals = len(states[0]) // count, len(weights) // count, []
    for at in range(count):
        own = [each[at * directions : (at + 1) * directions] for each in states]
        own_weights = weights[at * per_layer : (at + 1) * per_layer]
        x, *final = layer(between(x) if at else x, own[0] if isinstance(state, Tensor) else own, own_weights)
        finals.append(final)
    return [x, *(torch.cat(each) for each in zip(*finals, strict=True))]


def with_dropout_between(call: Call, again: Callable[..., Any]) -> Any:
    """`torch.lstm` and its kin, with torch's dropout in place of cuDNN's. `again` stands for `call.again`."""

    def layer(x: Tensor, state: Any, weights: Any) -> Any:
        return again(**{call.operator.names[0]: x}, hx=state, params=weights, num_layers=1, dropout=0.0)

    def between(x: Tensor) -> Tensor:
        return torch.dropout(x, call.dropout, call.train)

    return tuple(layer_by_layer(layer, between, call.first, call.hx, call.params, call.num_layers))
