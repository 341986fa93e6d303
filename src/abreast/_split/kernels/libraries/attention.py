"""flash-attn 2, 3 and 4, and torch's `varlen_attn`.

flash-attn is split at its autograd Functions, and not at the operators beneath them: the packed forms have those write
into a `torch.empty`, which is whole. A batch of variable lengths is cut between its sequences.
"""

import bisect
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor

from abreast._base.geometry import Cut, Window
from abreast._base.words import words
from abreast._comm import copies
from abreast._split.kernels.calls import Along, InRows, Kernel, RunsWhole, run_on_rows
from abreast._split.kernels.libraries.known import Known, split_by_names, with_defaults
from abreast._split.kernels.rules import Arguments
from abreast._split.kernels.tapes import Each, Made
from abreast._split.plans.samples.recut import recut_both_ways
from abreast._split.tally import Reason, Why
from abreast._split.tensor import is_split, values

_QUERIES, _KEYS = ("q", "qkv", "query"), ("k", "v", "kv", "key", "value")
# Options that name examples or tokens by their place in the whole batch, or that ask for more results.
_UNSPLIT = words("""return_softmax return_aux block_table page_table seqused_q seqused_k qv q_descale k_descale
    v_descale gather_kv_indices score_mod score_mod_bwd mask_mod aux_tensors aux_scalars block_sparse_tensors
    block_sparse_tensors_bwd scheduler_metadata seqlen_k_per_split""")
_QUERY_STARTS, _KEY_STARTS = ("cu_seqlens_q", "cu_seqlens", "cu_seq_q"), ("cu_seqlens_k", "cu_seq_k")


def _named(given: dict[str, Any], names: Sequence[str]) -> list[str]:
    return [name for name in names if name in given]


def _checked(arguments: Arguments) -> dict[str, Any]:
    given = with_defaults(arguments)
    if given.get("dropout_p"):
        raise RunsWhole(Reason.OWN_DRAWS)
    if any(given.get(name) is not None and given[name] is not False for name in _UNSPLIT):
        raise RunsWhole(Reason.NO_RULE)
    return given


def _has_slopes_for_each(given: dict[str, Any]) -> bool:
    return given.get("alibi_slopes") is not None and given["alibi_slopes"].dim() == 2


def _width(query: Tensor) -> int:
    """The multiply-adds for one query and one key."""
    return 2 * query.shape[-2] * query.shape[-1]


def _by_batch(kernel: Kernel, arguments: Arguments) -> Any:
    given = _checked(arguments)
    names = _named(given, (*_QUERIES, *_KEYS))
    query, key = given[names[0]], given[names[-1]]
    if min(query.dim(), key.dim()) < 4:
        raise RunsWhole(Reason.NO_RULE)
    terms = dict.fromkeys([*names, *["alibi_slopes"] * _has_slopes_for_each(given)], "b")
    return split_by_names(kernel, arguments, terms, "b", len(query) * query.shape[1] * key.shape[1] * _width(query))


def _by_sequences(kernel: Kernel, arguments: Arguments) -> Any:
    given = _checked(arguments)
    (query,), keys = _named(given, _QUERIES), _named(given, _KEYS)
    tensors, starts = [given[name] for name in (query, *keys)], _named(given, (*_QUERY_STARTS, *_KEY_STARTS))
    like = next((each for each in tensors if is_split(each) and each.split_layout.axis == 0), None)
    if like is None or any(given[name] is None or given[name].is_meta for name in starts):
        raise RunsWhole(Reason.MIXES_ROWS)
    session, own_cut = like.split_layout.session, like.split_layout.cut
    why, is_watched = Why(kernel.name, Reason.LEAVES_TORCH), session.devices.copies_wholes
    of_queries, of_keys = (_on_host(values(given[name], why), is_watched) for name in (starts[0], starts[-1]))
    spans = [(of_queries, tensors[0]), *((of_keys, each) for each in tensors[1:])]
    if len(of_queries) != len(of_keys) or not all(_covers(*span) for span in spans):
        raise RunsWhole(Reason.UNUSUAL_INPUT)
    is_kept = like is tensors[0] and own_cut.repeats == 1
    edges = _edges(of_queries, (own_cut if is_kept else Cut.even(of_queries[-1], session.devices.count)).bounds)
    by_queries, by_keys = (
        Along(0, Cut(tuple(each[edge] for edge in edges), 1, own_cut.in_sample)) for each in (of_queries, of_keys)
    )
    if any(by_queries.cut.rows(device) and not by_keys.cut.rows(device) for device in range(len(edges) - 1)):
        raise RunsWhole(Reason.UNUSUAL_INPUT)
    if by_queries.cut.rows(0) == len(tensors[0]) and not by_queries.fits(like):
        raise RunsWhole(Reason.ONE_ROW)
    changes: dict[str, Any] = {query: InRows(given[query], by_queries)}
    changes |= {name: InRows(given[name], by_keys) for name in keys}
    changes |= {name: Made(_own_starts, (given[name], Each(list(pairwise(edges))))) for name in starts}
    if _has_slopes_for_each(given):
        changes["alibi_slopes"] = InRows(given["alibi_slopes"], Along(0, Cut(tuple(edges))))
    pairs = sum((b - a) * (d - c) for (a, b), (c, d) in zip(pairwise(of_queries), pairwise(of_keys), strict=True))
    own = Arguments(arguments.signature, {**arguments.arguments, **changes})  # type: ignore[arg-type]
    joins = [by_queries, by_queries._replace(axis=1)]  # release 4 also gives each head's log-sum-exp for each query
    result = run_on_rows(kernel, own.args, own.kwargs, joins, pairs * _width(tensors[0]))
    # The residual stream keeps its own cut.
    is_moved = like is tensors[0] and not by_queries.fits(like)
    if not is_moved:
        return result
    if isinstance(result, tuple):
        return recut_both_ways(session, result[0], 0, own_cut), *result[1:]
    return recut_both_ways(session, result, 0, own_cut)


def _on_host(starts: Tensor, is_watched: bool) -> list[int]:
    """Every layer is given the same, and only the first makes the host wait."""
    key = Window.of(starts), starts.dtype
    return copies.kept("host", starts, key, starts.tolist) if is_watched else starts.tolist()


def _covers(starts: list[int], tokens: Tensor) -> bool:
    is_list = len(starts) > 1 and type(starts[0]) is int and starts == sorted(starts)
    return is_list and tokens.dim() > 2 and (starts[0], starts[-1]) == (0, len(tokens))


def _edges(starts: list[int], bounds: Sequence[int]) -> list[int]:
    """Each device's first sequence: the one that starts nearest to its first row. The lead always gets some rows."""
    least = min(bisect.bisect_right(starts, 0), len(starts) - 1)
    nearest = [min(range(least, len(starts)), key=lambda at: abs(starts[at] - bound)) for bound in bounds[1:-1]]
    return [0, *nearest, len(starts) - 1]


def _own_starts(starts: Tensor, sequences: tuple[int, int]) -> Tensor:
    first, stop = sequences
    return starts[first : stop + 1] - starts[first]


_LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
# Those of all three releases, which order them differently.
_OPTIONS = f"""dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic is_grad_enabled
    attention_chunk num_splits pack_gqa num_heads_q sm_margin learnable_sink return_lse min_seqlen_k
    disable_scheduler_metadata {" ".join(_UNSPLIT)}"""
FLASH_ATTN = {
    "FlashAttnFunc": Known("q k v", _OPTIONS, _by_batch),
    "FlashAttnKVPackedFunc": Known("q kv", _OPTIONS, _by_batch),
    "FlashAttnQKVPackedFunc": Known("qkv", _OPTIONS, _by_batch),
    "FlashAttnVarlenFunc": Known("q k v", f"{_LENGTHS} {_OPTIONS}", _by_sequences),
    "FlashAttnVarlenKVPackedFunc": Known(f"q kv {_LENGTHS}", _OPTIONS, _by_sequences),
    "FlashAttnVarlenQKVPackedFunc": Known("qkv cu_seqlens max_seqlen", _OPTIONS, _by_sequences),
}
VARLEN_ATTN = Known(
    "query key value cu_seq_q cu_seq_k max_q max_k",
    "is_causal return_aux scale window_size enable_gqa seqused_k block_table num_splits",
    _by_sequences,
)
