"""Only a real card shows how its kernels number their draws. One card holds every part here."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, split, splitting
from torch.nn.attention import SDPBackend, sdpa_kernel

from abreast._split.tensor import is_split

pytestmark = pytest.mark.gpu


def drawn(call, x):
    torch.manual_seed(0)
    result = call(leaf := x.detach().requires_grad_())
    return result, torch.autograd.grad(result.float().sin().sum(), leaf), torch.rand(2, device="cuda")


def seekable_kernels(call, x, axis=0, tolerance=1e-2):
    expected = drawn(call, x)
    with splitting(3) as session:
        actual = drawn(lambda x: call(split(x, axis)), x)
        assert is_split(actual[0])
        assert_same(actual, expected, tolerance)
    return list(session.seekable_kernels.values())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("shape", "axis"), [((7, 32), 0), ((7, 1000, 1024), 0), ((1000, 7, 1024), 1)])
def test_dropout_is_one_cards_and_seeks(dtype, shape, axis):
    assert seekable_kernels(F.dropout, torch.randn(shape, dtype=dtype, device="cuda"), axis) == [True]


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
@pytest.mark.parametrize("length", [50, 1024])
def test_attention_is_one_cards_and_torchs_own_kernels_seek(backend, length):
    def attend(x):
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return F.scaled_dot_product_attention(x, x, x, dropout_p=0.3, is_causal=True)

    (seeks,) = seekable_kernels(attend, torch.randn(7, 4, length, 64, device="cuda").half(), tolerance=3e-2)
    if not seeks and backend == "CUDNN_ATTENTION":
        pytest.xfail("the masks are right, and every device has run all rows")
    assert seeks
