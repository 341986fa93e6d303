"""flash-attn and torch's `varlen_attn`, both through stand-ins for their kernels."""

import pytest
import torch
from comparing import SESSIONS, assert_split_and_same, assert_whole_and_same
from stand_ins import flash_attn_interface as flash
from stand_ins.flash_attn_3_and_4 import Release3, Release4
from support import splitting
from torch.nn.attention import varlen

from abreast._split.tally import Reason

pytestmark = pytest.mark.usefixtures("float64")


def options(slopes=None, dropout_p=0.0):
    return dropout_p, None, True, (-1, -1), 0.0, slopes, False, False


def tracked(*size):
    return torch.randn(size, requires_grad=True)


def starts(*offsets):
    return torch.tensor(offsets, dtype=torch.int32)


@pytest.mark.parametrize("session", SESSIONS)
@pytest.mark.parametrize("slopes", [None, (4,), (3, 4)])
def test_a_batch_is_split_with_its_slopes(session, slopes):
    rest = *options(slopes and torch.rand(slopes)), True
    for function, sizes in [
        (flash.FlashAttnFunc, [(3, 4, 4, 2), (3, 5, 2, 2), (3, 5, 2, 2)]),
        (flash.FlashAttnKVPackedFunc, [(3, 4, 4, 2), (3, 5, 2, 2, 2)]),
        (flash.FlashAttnQKVPackedFunc, [(3, 4, 3, 4, 2)]),
    ]:
        tensors = [tracked(*size) for size in sizes]
        cuts = dict.fromkeys(range(len(sizes)), ())
        assert_split_and_same(session, lambda *each: function.apply(*each, *rest), tensors, cuts)  # noqa: B023


@pytest.mark.parametrize("session", SESSIONS)
@pytest.mark.parametrize(
    "cut",
    [(0, (0, 5, 12)), (0, (0, 7, 12)), (0, (0, 6, 12), True), (0, (0, 1, 12)), (0, (0, 12, 12))],
    ids=["between", "within", "one example", "within the first", "none"],
)
def test_sequences_of_variable_length_stay_on_one_device_each(session, cut):
    of_queries, of_keys, slopes = starts(0, 0, 3, 5, 11, 12), starts(0, 1, 4, 8, 14, 16), torch.rand(5, 2)
    both = of_queries, of_keys, 6, 6, *options(slopes)
    assert_split_and_same(
        session,
        lambda q, k, v: flash.FlashAttnVarlenFunc.apply(q, k, v, *both, None, True) + q,
        [tracked(12, 2, 2), tracked(16, 1, 2), tracked(16, 1, 2)],
        {0: cut, 1: (), 2: ()},
    )
    assert_split_and_same(
        session,
        lambda q, kv: flash.FlashAttnVarlenKVPackedFunc.apply(q, kv, *both, True),
        [tracked(12, 2, 2), tracked(16, 2, 1, 2)],
        {0: cut},
    )
    assert_split_and_same(
        session,
        lambda qkv: flash.FlashAttnVarlenQKVPackedFunc.apply(qkv, of_queries, 6, *options(), True),
        [tracked(12, 3, 2, 2)],
        {0: cut},
    )


@pytest.mark.parametrize("session", SESSIONS)
def test_offsets_that_are_written_between_calls_are_read_again(session):
    def twice(qkv):
        offsets = starts(0, 2, 6)
        first = flash.FlashAttnVarlenQKVPackedFunc.apply(qkv, offsets, 4, *options(), True)
        offsets[1] = 4
        return first, flash.FlashAttnVarlenQKVPackedFunc.apply(qkv, offsets, 4, *options(), True)

    assert_split_and_same(session, twice, [tracked(6, 3, 2, 2)], {0: ()})


def test_one_long_sequence_is_not_counted_as_split():
    def attend(qkv):
        return flash.FlashAttnVarlenQKVPackedFunc.apply(qkv, starts(0, 6), 6, *options(), True)

    assert_whole_and_same(attend, [tracked(6, 3, 2, 2)], {0: ()}, Reason.ONE_ROW)


def test_dropout_runs_whole_and_draws_what_one_device_would():
    def attend(qkv):
        return flash.FlashAttnQKVPackedFunc.apply(qkv, *options(dropout_p=0.5), True)

    assert_whole_and_same(attend, [tracked(3, 4, 3, 2, 2)], {0: ()}, Reason.OWN_DRAWS)


def test_a_release_with_a_parameter_that_the_rule_does_not_know_runs_whole():
    class FlashAttnQKVPackedFunc(flash.FlashAttnQKVPackedFunc):
        __module__ = flash.__name__

        @staticmethod
        def forward(ctx, qkv, across_batch):
            return flash._Kernel.run(ctx, lambda each: each.cumsum(0), qkv)

    tensors = [tracked(3, 4, 3, 2, 2)]
    assert_whole_and_same(lambda qkv: FlashAttnQKVPackedFunc.apply(qkv, True), tensors, {0: ()}, Reason.NO_RULE)


def test_a_batch_is_split_in_releases_3_and_4():
    tensors, cuts = [tracked(3, 4, 2, 2) for _ in range(3)], dict.fromkeys(range(3), ())
    assert_split_and_same(splitting, lambda *each: Release3.FlashAttnFunc.apply(*each, None, True), tensors, cuts)

    def with_sinks(q, k, v, sinks):
        return Release4.FlashAttnFunc.apply(q, k, v, None, None, None, True, (None, None), sinks)

    assert_split_and_same(splitting, with_sinks, [*tensors, tracked(2)], cuts)


@pytest.mark.parametrize("bounds", [(0, 5, 12), (0, 7, 12)], ids=["between", "within"])
def test_sequences_are_split_in_releases_3_and_4(bounds):
    tensors, cuts = [tracked(12, 2, 2) for _ in range(3)], dict.fromkeys(range(3), (0, bounds))
    lengths = *[starts(0, 3, 5, 11, 12)] * 2, None, None, 6, 6
    for attend in [
        lambda *each: Release3.FlashAttnVarlenFunc.apply(*each, *lengths, None, True),
        lambda *each: Release4.FlashAttnVarlenFunc.apply(*each, None, *lengths),
    ]:
        assert_split_and_same(splitting, attend, tensors, cuts)


def test_an_option_that_has_a_number_for_each_example_runs_whole():
    tensors, scales = [tracked(3, 4, 2, 2) for _ in range(3)], torch.rand(3, 2)

    def attend(*each):
        return Release3.FlashAttnFunc.apply(*each, None, True, None, scales)

    assert_whole_and_same(attend, tensors, dict.fromkeys(range(3), ()), Reason.NO_RULE)


def test_torchs_varlen_attention_is_split_between_sequences():
    def forward(q, k, v, starts_q, starts_k, *_, **__):
        unused = q.new_zeros(2)
        return flash.attend_each(q, k, v, starts_q, starts_k), q.new_zeros(q.shape[1], len(q)), *[unused] * 3

    def backward(gradient, q, k, v, out, lse, starts_q, starts_k, *_, **__):
        with torch._C._ForceDispatchKeyGuard(*keys):
            return torch.func.vjp(lambda *each: flash.attend_each(*each, starts_q, starts_k), q, k, v)[1](gradient)

    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    offsets, stock = starts(0, 3, 5, 9), varlen.varlen_attn
    with torch.library._scoped_library("aten", "IMPL") as kernels:
        kernels.impl("_flash_attention_forward", forward, "CPU")
        kernels.impl("_flash_attention_backward", backward, "CPU")
        assert_split_and_same(
            splitting,
            lambda *each: varlen.varlen_attn(*each, offsets, offsets, 4, 4),
            [tracked(9, 2, 2) for _ in range(3)],
            dict.fromkeys(range(3), (0, (0, 4, 9))),
        )
    assert varlen.varlen_attn is stock
