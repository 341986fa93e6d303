"""CUDA's operators are split: shown on meta tensors, and with values where there is a card."""

import batch_norms
import pytest
import torch
import torch.nn.functional as F
from cuda_calls import FUSED, RECORDED, by_examples, needs_its_forward, on_meta, recorded_call, run_fused, run_recorded
from support import assert_same, plain, split, splitting
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

from abreast._split.tensor import SplitTensor, is_split

aten = torch.ops.aten
REPLAYABLE = [record for record in RECORDED if not needs_its_forward(record)]
each_record = pytest.mark.parametrize("record", REPLAYABLE, ids=lambda record: record["op"])


def forms(tree):
    return tree_map_only(torch.Tensor, lambda tensor: (tensor.shape, tensor.dtype), tree)


@each_record
def test_a_recorded_call_gathers_nothing(record):
    op, args, kwargs = recorded_call(record, "meta")
    with on_meta(3) as session:
        result = run_recorded(record, "meta", 3)
        inputs = tree_leaves(tree_map_only(torch.Tensor, lambda tensor: by_examples(tensor, 3), args))
        tensors = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        if any(map(is_split, inputs)):
            assert type(tensors[0]) is SplitTensor
            tensors[0].clone()  # a view gathers only when it is read
    assert not session.tally.gathers
    assert forms(tree_leaves(result)[0]) == forms(tree_leaves(op(*args, **kwargs))[0])


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("parts", [2, 5, 8])
def test_a_fused_kernel_gathers_nothing_forward_or_backward(name, parts):
    with on_meta(parts) as session:
        actual, expected = run_fused(name, "meta", parts, dropout=0.1), run_fused(name, "meta")
    assert is_split(actual[0][0])
    assert not session.tally.gathers
    assert forms(actual) == forms(expected)


def test_cudnns_batch_norm_is_replaced_by_steps_with_the_same_values(float64):
    def run(op, x):
        weight, bias, running = torch.full([3], 2.0, requires_grad=True), torch.ones(3), torch.ones(2, 3)
        y = op(x, weight, bias, *running, True, 0.1, 1e-5)[0]
        return y, running, torch.autograd.grad(y.sin().sum(), [x, weight])

    x = torch.randn(7, 3, 2, 2, requires_grad=True)
    with splitting(3):
        actual = run(aten.cudnn_batch_norm, split(x))
    assert is_split(actual[0])
    assert_same(actual, run(aten.native_batch_norm, x))


def assert_near(actual, expected):
    for mine, theirs in zip(tree_leaves(plain(actual)), tree_leaves(expected), strict=True):
        if isinstance(theirs, torch.Tensor) and theirs.numel() and theirs.is_floating_point():
            torch.testing.assert_close(
                mine, theirs, rtol=0, atol=0.03 * theirs.abs().nan_to_num().max().item() + 1e-4, equal_nan=True
            )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "record", [each for each in REPLAYABLE if "attention" not in each["op"]], ids=lambda each: each["op"]
)
def test_a_recorded_call_has_one_cards_values(record):
    if record["op"] == "aten.nll_loss_backward.default" or "pool2d_with_indices_backward" in record["op"]:
        pytest.skip("its indices would have to come from a forward; the training scenarios run it")
    torch.manual_seed(0)
    op, args, kwargs = recorded_call(record, "cuda")
    expected = op(*args, **kwargs)
    torch.manual_seed(0)
    with splitting(3) as session:
        actual = run_recorded(record, "cuda", 3)
    assert not session.tally.gathers
    assert_near(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("parts", [2, 5, 8])
def test_a_fused_kernel_has_one_cards_values(name, parts):
    expected = run_fused(name, "cuda")
    with splitting(parts) as session:
        actual = run_fused(name, "cuda", parts)
    assert is_split(actual[0][0])
    assert not session.tally.gathers
    assert_near(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("case", batch_norms.CASES, ids=str)
def test_batch_norm_by_fused_steps_has_one_devices_values(case):
    with splitting(3) as session:
        batch_norms.assert_as_on_one_device(case, session)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
)
def test_fused_attention_drops_the_same_scores_forward_and_backward(backend):
    """With the identity as values, the output is the scores that were kept, and the gradient their sums."""
    query = torch.zeros(6, 1, 64, 64, dtype=torch.bfloat16, device="cuda")
    values = (query + torch.eye(64).to(query)).requires_grad_()
    with splitting(2) as session, sdpa_kernel(backend):
        kept = F.scaled_dot_product_attention(split(query), query, split(values), dropout_p=0.5)
        kept.sum().backward()
    assert not session.tally.gathers
    assert not torch.equal(kept[:3], kept[3:])
    assert_near(values.grad[..., 0], plain(kept).sum(-2))
