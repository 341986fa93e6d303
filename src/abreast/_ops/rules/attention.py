"""Fused attention, for the CPU and CUDA's three kernels. It is split by examples, by heads or by queries."""

from abreast._ops.operators import Call, aten
from abreast._ops.rules.notation import Axes, Rule, Table, rule_for, spelled
from abreast._ops.rules.random import DROPOUT

_CPU = aten._scaled_dot_product_flash_attention_for_cpu
_FLASH = aten._scaled_dot_product_flash_attention
_EFFICIENT = aten._scaled_dot_product_efficient_attention
_CUDNN = aten._scaled_dot_product_cudnn_attention

# What each tensor is like: queries, keys, the mask or the log-sum-exp.
_FORWARDS = {
    _CPU: "Q, K, K, M -> Q, L",
    _FLASH: "Q, K, K -> Q, L, own",
    _EFFICIENT: "Q, K, K, M -> Q, L, own",
    _CUDNN: "Q, K, K, M -> Q, L, own",
}
_BACKWARDS = {
    _CPU: "Q, Q, K, K, Q, L, M -> Q, K",
    _FLASH: "Q, Q, K, K, Q, L, own, own, own, own -> Q, K",
    _EFFICIENT: "Q, Q, K, K, M, Q, L, own, own -> Q, K, K, Q",
    _CUDNN: "Q, Q, K, K, Q, L, own, own, M, own, own -> Q, K",
}
_FORMS = _FORWARDS | {getattr(aten, f"{op.__name__}_backward"): form for op, form in _BACKWARDS.items()}
DROPOUT.add(list(_FORMS), lambda call: call.dropout_p)


def _spelled(call: Call, **terms: str) -> Axes:
    return spelled(call, _FORMS[call.operator.packet].translate(str.maketrans(terms)))  # type: ignore[arg-type]


@rule_for(list(_FORMS))
def by_examples_or_heads(call: Call) -> Axes:
    heads = "h" if call.query.shape[1] == call.key.shape[1] else "_"
    return _spelled(call, **dict.fromkeys("QKL", f"b {heads}"), M=f"* b {heads} _ _")


def _by_queries(call: Call) -> Axes | None:
    """A kernel may pad its log-sum-exp, which therefore has no rows. So this is no rule for a chunk.

    A causal kernel takes its first query for the first of all, as it is only where dropout has it run on all rows.
    """
    return None if call.is_causal and not call.dropout_p else _spelled(call, Q="_ _ q", K="_", L="own", M="* _ _ q _")


BY_QUERIES: Table[Rule] = Table(dict.fromkeys(_FORMS, _by_queries))


def _mask(call: Call) -> list[str]:
    """A mask of type 0 is shared by all examples."""
    return [] if call.mask_type == 0 else ["b"]


# What `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` run in eval mode.
@rule_for(aten._native_multi_head_attention)
def multi_head(call: Call) -> Axes:
    return Axes({**spelled(call, "b, b, b -> b").inputs, "mask": _mask(call)}, [["b"]])


@rule_for(aten._transformer_encoder_layer_fwd)
def encoder_layer(call: Call) -> Axes:
    return Axes({"src": ["b"], "mask": _mask(call)}, [["b"]])
