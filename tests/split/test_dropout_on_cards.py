"""A card's kernels draw by an element's place and the generator's offset. Every device must get one card's masks."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, leading, on_virtual_cards, own_followers, split, splitting_over_cards
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import rnn

import abreast
from abreast._ops import dropout_kernels
from abreast._split.tally import Reason
from abreast._split.tensor import is_split

LONG = 1 << 17  # seven rows of four such are four rounds of a virtual card's threads


@pytest.fixture(scope="module", params=["followers", "one process"])
def on_three_cards(request):
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if request.param == "followers":
            devices = stack.enter_context(own_followers(3, simulate=True))
            stack.enter_context(torch.device("cuda"))
            yield lambda **options: leading(devices=devices, **options)
        else:
            stack.enter_context(on_virtual_cards(3))
            yield lambda **options: splitting_over_cards(3, **options)


def drawn(call, inputs, weights=()):
    """Two calls' results, their gradients, and the draws that follow."""
    torch.manual_seed(0)
    leaves = [each.detach().requires_grad_() for each in inputs]
    results = [call(*leaves), call(*leaves)]
    loss = sum(each.float().sin().sum() for each in results)
    return results, torch.autograd.grad(loss, [*leaves, *weights]), torch.rand(2)


def compare(on_cards, call, inputs, cut, weights=(), tolerance=1e-5, **options):
    """Return the session, once its results are found split and equal to one card's."""
    expected = drawn(call, inputs, weights)
    with on_cards(**options) as session:
        actual = drawn(lambda *given: call(*map(cut, given)), inputs, weights)
        session.gathered = {why.operator for _, why in session.tally.gathers} - {"aten.copy_"}  # of the inputs' cut
        assert all(map(is_split, actual[0])) and actual[0][0].stride() == expected[0][0].stride()
        assert_same(actual, expected, tolerance)
    return session


def has_run_all_rows(session):
    return any(why.reason is Reason.ALL_ROWS for _, why in session.tally.whole_work)


@pytest.mark.parametrize(
    ("axis", "length", "seeks"), [(0, LONG, True), (1, LONG, True), (0, LONG + 1, False), (0, 8, True)]
)
def test_a_device_seeks_to_its_rows_of_a_large_mask(on_three_cards, axis, length, seeks):
    with mock.patch.object(dropout_kernels, "_MOST_DRAWN", 8 * LONG):
        session = compare(on_three_cards, F.dropout, [torch.randn(7, 4, length)], lambda x: split(x, axis))
    assert list(session.seekable_kernels.values()) == [True] * seeks and not session.gathered


def test_a_kernel_that_numbers_its_elements_otherwise_draws_whole_masks(on_three_cards):
    with mock.patch.object(dropout_kernels.Rounds, "of", lambda like: dropout_kernels.Rounds(1024, 4096)):
        session = compare(on_three_cards, F.dropout, [torch.randn(7, 4096)], split)
    assert list(session.seekable_kernels.values()) == [False] and not session.gathered


def attending(backend, **options):
    def attend(query, key, value):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(query, key, value, dropout_p=0.3, **options)

    return attend


def heads(rows, count=4, length=6):
    return [torch.randn(rows, length, count, 8, dtype=torch.float16).transpose(1, 2) for _ in range(3)]


BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda each: each.name)
@pytest.mark.parametrize("rows", [2, 7])
def test_fused_attention_seeks_to_its_examples_where_its_kernel_allows(on_three_cards, backend, rows):
    session = compare(on_three_cards, attending(backend), heads(rows), split, tolerance=2e-3)
    assert has_run_all_rows(session) is (backend is SDPBackend.CUDNN_ATTENTION) and not session.gathered


@pytest.mark.parametrize("mask_shape", [(7, 1, 5, 5), (1, 3, 5, 5)])
def test_examples_that_start_between_two_offsets_run_among_zeros(on_three_cards, mask_shape):
    attend = attending(SDPBackend.EFFICIENT_ATTENTION, attn_mask=torch.randn(mask_shape, dtype=torch.float16))
    session = compare(on_three_cards, attend, heads(7, 3, 5), split, tolerance=2e-3)
    assert has_run_all_rows(session) and not session.gathered


@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize("is_causal", [False, True])
def test_one_long_example_gets_one_cards_masks(on_three_cards, count, is_causal):
    attend = attending(SDPBackend.FLASH_ATTENTION, is_causal=is_causal)
    expected = drawn(attend, inputs := heads(1, count, 12))
    with on_three_cards() as session:
        actual = drawn(lambda *given: attend(*(split(each, 2, in_sample=True) for each in given)), inputs)
        assert is_split(actual[0][0]) and has_run_all_rows(session) is (count == 1)
        assert_same(actual, expected, 4e-3)


def test_same_dropout_never_seeks(on_three_cards):
    attend = attending(SDPBackend.FLASH_ATTENTION)
    session = compare(on_three_cards, attend, heads(7), split, tolerance=2e-3, same_dropout=True)
    assert has_run_all_rows(session) and not session.seekable_kernels


def test_attentions_seeds_can_be_offloaded(on_three_cards):
    def offloaded(*inputs):
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            return attending(SDPBackend.FLASH_ATTENTION)(*inputs)

    compare(on_three_cards, offloaded, heads(7), split, tolerance=2e-3)


@pytest.mark.parametrize("rows", [2, 7])
@pytest.mark.parametrize("is_packed", [False, True])
def test_cudnns_recurrent_layers_get_one_cards_masks(on_three_cards, rows, is_packed):
    layers, lengths = nn.LSTM(4, 8, 3, dropout=0.5, bidirectional=True).double(), [5, 5, 4, 3, 3, 2, 1][-rows:]

    def recur(x):
        x = F.dropout(x)  # which must not make cuDNN seed its own anew
        if not is_packed:
            return layers(x)[0]
        return rnn.pad_packed_sequence(layers(rnn.pack_padded_sequence(x, lengths))[0])[0]

    if is_packed and rows < 3:
        pytest.skip("with fewer sequences than devices it runs whole")
    inputs = [torch.randn(5, rows, 4).double()]
    session = compare(on_three_cards, recur, inputs, lambda x: split(x, 1), list(layers.parameters()), 1e-6)
    assert has_run_all_rows(session) and not session.gathered


def test_unlike_cards_get_their_masks_from_the_lead(on_three_cards):
    expected = drawn(F.dropout, [x := torch.randn(7, 8)])
    with on_three_cards() as session, mock.patch.object(session.devices, "are_alike", False):
        actual = drawn(lambda x: F.dropout(split(x)), [x])
        assert is_split(actual[0][0]) and abreast.explain().devices == 3
        assert_same(actual, expected, 1e-6)
