"""Stand-ins for the Functions of flash-attn 3 and 4, under those releases' module names and with their parameters."""

import torch
from stand_ins.flash_attn_interface import _batched, _Kernel, attend_each


# fmt: off
class Release3:
    class FlashAttnFunc(_Kernel):
        __module__ = "flash_attn_interface"

        @staticmethod
        def forward(ctx, q, k, v, softmax_scale, causal, qv=None, q_descale=None, k_descale=None, v_descale=None,
                    window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None,
                    deterministic=False, sm_margin=0, return_softmax=False):
            scale = 1 if q_descale is None else q_descale[:, None, :, None]
            return _Kernel.run(ctx, lambda q, k, v: _batched(q * scale, k, v, causal), q, k, v)

    class FlashAttnVarlenFunc(_Kernel):
        __module__ = "flash_attn_interface"

        @staticmethod
        def forward(ctx, q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, max_seqlen_q, max_seqlen_k,
                    softmax_scale, causal, qv=None, q_descale=None, k_descale=None, v_descale=None,
                    window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None,
                    deterministic=False, sm_margin=0, return_softmax=False):
            return _Kernel.run(ctx, lambda *each: attend_each(*each, cu_seqlens_q, cu_seqlens_k, causal), q, k, v)


class _WithSums(_Kernel):
    """Release 4 also returns a number for each head and query, with the heads first."""

    @staticmethod
    def run(ctx, compute, *tensors):
        result = _Kernel.run(ctx, compute, *tensors)
        sums = result.logsumexp(-1).transpose(-1, -2).contiguous()
        ctx.mark_non_differentiable(sums)
        return result, sums

    @staticmethod
    def backward(ctx, gradient, of_sums):
        return _Kernel.backward(ctx, gradient)


class Release4:
    class FlashAttnFunc(_WithSums):
        __module__ = "flash_attn.cute.interface"

        @staticmethod
        def forward(ctx, q, k, v, qv=None, gather_kv_indices=None, softmax_scale=None, causal=False,
                    window_size=(None, None), learnable_sink=None, softcap=0.0, num_splits=1, pack_gqa=None,
                    deterministic=False, score_mod=None, score_mod_bwd=None, mask_mod=None, aux_tensors=None,
                    aux_scalars=None, block_sparse_tensors=None, block_sparse_tensors_bwd=None, return_lse=False):
            def compute(q, k, v, sinks):
                return _batched(q, k, v, causal) * torch.sigmoid(sinks)[:, None]

            return _WithSums.run(ctx, compute, q, k, v, learnable_sink)

        @staticmethod
        def backward(ctx, gradient, of_sums):
            of_q, of_k, of_v, of_sinks, *others = _Kernel.backward(ctx, gradient)
            return of_q, of_k, of_v, *others[:5], of_sinks, *others[5:]

    class FlashAttnVarlenFunc(_WithSums):
        __module__ = "flash_attn.cute.interface"

        @staticmethod
        def forward(ctx, q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, seqused_q=None, seqused_k=None,
                    max_seqlen_q=None, max_seqlen_k=None, min_seqlen_k=None, gather_kv_indices=None, page_table=None,
                    softmax_scale=None, causal=False, window_size=(None, None), learnable_sink=None, softcap=0.0,
                    num_splits=1, pack_gqa=None, deterministic=False, score_mod=None, score_mod_bwd=None,
                    mask_mod=None, block_sparse_tensors=None, aux_tensors=None, aux_scalars=None, return_lse=False,
                    scheduler_metadata=None, seqlen_k_per_split=None, disable_scheduler_metadata=False):
            return _WithSums.run(ctx, lambda *each: attend_each(*each, cu_seqlens_q, cu_seqlens_k, causal), q, k, v)
