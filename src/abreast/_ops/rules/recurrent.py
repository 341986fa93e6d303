"""Fused recurrent layers and cells. The others are spelled in terms of products, and need no rule."""

from abreast._ops.operators import Call, aten
from abreast._ops.rules.notation import Axes, rule, rule_for, spelled
from abreast._ops.rules.random import DROPOUT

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


DROPOUT.add([aten._cudnn_rnn, aten._cudnn_rnn_backward], lambda call: call.train * (call.num_layers - 1) * call.dropout)


@rule_for(aten._cudnn_rnn)
def cudnn(call: Call) -> Axes | None:
    x = _sequence(call)
    return spelled(call, f"{x}, _, _, _ b, _ b -> {x}, _ b, _ b, own, same") if not call.batch_sizes else None


@rule_for(aten._cudnn_rnn_backward)
def cudnn_backward(call: Call) -> Axes | None:
    x = _sequence(call)
    notation = f"{x}, _, _, _ b, _ b, {x}, {x}, _ b, _ b, _, own -> {x}, _ b, _ b, sum"
    return spelled(call, notation) if not call.batch_sizes else None
