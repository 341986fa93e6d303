"""Torch's bindings and composite kernels read some tensors' memory with no operator. Each must work on our tensors."""

import array
import copy
import operator
import warnings

import numpy
import pytest
import torch
import torch.nn.functional as F
from support import assert_same, leading, split
from torch import nn
from torch.nn.utils import rnn

from abreast._fit.budget import Fit
from abreast._fit.fitter import Fitter
from abreast._split.wrapper import WrapperTensor


class Mine(torch.Tensor):
    pass


def lengths(x):
    return x.long()[:, 0].flip(0)  # 4, 3, 2, 1


def numbers(x):
    return [x.sum(), x[1, 1], x.amax()]


def two(x):
    return x.long()[1, 0]


CONSTRUCTORS = {
    "tensor": torch.tensor,
    "as_tensor": torch.as_tensor,
    "asarray": torch.asarray,
    "Tensor": torch.Tensor,
    "DoubleTensor": torch.DoubleTensor,
    "subclass": Mine,
    "new": lambda data: torch.ones(1).new(data),
    "new_tensor": torch.ones(1).new_tensor,
    "numpy": lambda data: torch.from_numpy(numpy.array(data)),
}
# Each is given four rows, of which the first column counts from 1.
CALLS = {
    **{f"{name} of numbers": lambda x, make=make: make(numbers(x)) for name, make in CONSTRUCTORS.items()},
    **{f"{name} of a tensor": lambda x, make=make: make(x) for name, make in CONSTRUCTORS.items()},
    "nested list": lambda x: torch.tensor([[x[0, :1], 1.0], [2.0, x[3, 0]]]),
    "integers": lambda x: [torch.tensor(list(lengths(x))), torch.LongTensor(list(lengths(x)))],
    "truths": lambda x: torch.tensor([x.sum() > 0, x[3, 0] < 0]),
    "complex": lambda x: torch.tensor([x.sum() * 1j, x[3, 0] + 1j]),
    "ragged list": lambda x: torch.tensor(list(x)),
    "list as index": lambda x: torch.arange(9)[list(lengths(x)) * 8],
    "list as value": lambda x: operator.setitem(out := torch.zeros(4), slice(None), x[:, 0]) or out,
    "slice": lambda x: torch.arange(9)[two(x) :],
    "size": lambda x: [torch.zeros(two(x), 3), torch.zeros(torch.Size([two(x)])), x.view(two(x), -1)],
    "scalar": lambda x: [torch.full([2], x.sum()), torch.arange(two(x)), torch.ones(2).add(1, alpha=x.sum())],
    "linspace": lambda x: torch.linspace(x.amin(), x.amax(), 3),
    "python": lambda x: torch.tensor([*array.array("d", numbers(x)), *range(two(x)), round(float(x.sum()))]),
    "sparse": lambda x: torch.sparse_coo_tensor([list(lengths(x))], [*numbers(x), 1.0]).to_dense(),
    "sparse of tensors": lambda x: torch.sparse_coo_tensor(lengths(x)[None], x).to_dense(),
    "compressed": lambda x: torch.sparse_csr_tensor(torch.arange(5), lengths(x), x[:, 1], (4, 5)).to_dense(),
    "nested": lambda x: torch.nested.nested_tensor([x[:1], x]).to_padded_tensor(0),
    "as nested": lambda x: torch.nested.as_nested_tensor([x[:1], x]).to_padded_tensor(0),
    "jagged": lambda x: torch.nested.nested_tensor([x[:1], x], layout=torch.jagged).values(),
    "parameter": lambda x: [each := nn.Parameter(x), type(each) is nn.Parameter],
    "buffer": lambda x: nn.Buffer(x),
    "variable": lambda x: torch.autograd.Variable(x, requires_grad=True),
    "make subclass": lambda x: torch.Tensor._make_subclass(Mine, x).as_subclass(torch.Tensor),
    "set_": lambda x: torch.empty(0).set_(x),
    "set_ of a storage": lambda x: torch.empty(0).set_(x.untyped_storage()),
    "shared": lambda x: [(x + 0).share_memory_(), x.is_shared(), x.is_pinned(), x.is_set_to(x)],
    "dlpack": lambda x: [torch.from_dlpack(x), torch.from_numpy(numpy.from_dlpack(x))],
    "copy": lambda x: [(twin := copy.copy(x)).mul_(2), twin, x + 0],
    "cpu": lambda x: [type(x.cpu()) is torch.Tensor, x.cpu().mul_(2), x + 0],
    "pack": lambda x: rnn.pack_padded_sequence(x, lengths(x).clamp(max=3), batch_first=True).data,
    "pack a plain one": lambda x: rnn.pack_padded_sequence(torch.ones(4, 4), lengths(x)).data,
    "ctc": lambda x: F.ctc_loss(
        torch.ones(9, 4, 3).log_softmax(2), torch.ones(4, 4).long(), 2 * lengths(x), lengths(x)
    ),
    "tensor_split": lambda x: torch.arange(9).tensor_split(lengths(x).flip(0)),
    "split": lambda x: torch.arange(10).split(list(lengths(x))),
    "narrow": lambda x: torch.arange(9).narrow(0, two(x), 2),
    "repeat_interleave": lambda x: torch.arange(4).repeat_interleave(lengths(x)),
    "tensordot": lambda x: torch.tensordot(x, x, dims=two(x)),
    "quantile": lambda x: torch.arange(9.0).quantile(x[:, 0] / 4),
    "gradient": lambda x: torch.gradient(torch.arange(4.0), spacing=[x[:, 0]]),
    "cov": lambda x: torch.cov(x.T, fweights=lengths(x)),
    "histogram": lambda x: [*torch.histogram(x, x[:, 0].contiguous()), torch.histogramdd(x, 2)[0]],
    "foreach": lambda x: torch._foreach_addcmul(*[[torch.ones(1)] * 4] * 3, x[:, 0].contiguous()),
    "bags": lambda x: F.embedding_bag(torch.arange(5), torch.eye(5), lengths(x).flip(0) - 1),
    "quantize": lambda x: torch.quantize_per_tensor(x, x.amax() / 99, two(x), torch.qint8).dequantize(),
    "quantize channels": lambda x: torch.quantize_per_channel(x, x[:, 0], lengths(x), 0, torch.qint8).dequantize(),
    "fake quantize": lambda x: torch.fake_quantize_per_channel_affine(x, x[:, 0] / 9, lengths(x).int(), 0, 0, 99),
    "observer": lambda x: torch.ao.quantization.FusedMovingAvgObsFakeQuantize()(x),
    "best quantization": lambda x: torch.choose_qparams_optimized(x.flatten(), 12, 20, 0.1, 8),
    "saturate": lambda x: torch._saturate_weight_to_fp16(x + 0),
    "prune rows": lambda x: torch._rowwise_prune(x, x[:, 0] > 2, torch.int64),
    "mkldnn": lambda x: x.to_mkldnn().to_dense(),
    "sobol": lambda x: torch.quasirandom.SobolEngine(2).draw(two(x)),
    "script's number": lambda x: torch.jit.CompilationUnit("def f(x):\n  return float(x.sum())\n").f(x),
    "functionalize": lambda x: torch.func.functionalize(lambda y: y.clone().add_(1))(x),
    "vmap": lambda x: torch.vmap(torch.sum)(x),
    "dual": lambda x: torch.func.jvp(torch.sin, (x,), (x,)),
}


def outcome(call, x):
    try:
        with warnings.catch_warnings(action="ignore"):
            return call(x)
    except (TypeError, ValueError) as error:
        return len(type(error).__name__)


def rows():
    return torch.arange(1.0, 5)[:, None] + torch.tensor([0, 0.25, 0.5])


@pytest.mark.parametrize("name", CALLS)
def test_a_call_takes_a_split_tensor_as_it_does_a_plain_one(name):
    expected = outcome(CALLS[name], rows())
    with leading():
        assert_same(outcome(CALLS[name], split(rows())), expected, 1e-6)


class Calling(nn.Linear):
    def forward(self, call):
        x = F.linear(rows(), self.weight)
        assert isinstance(x, WrapperTensor)
        return outcome(call, x)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_takes_a_deferred_tensor_as_it_does_a_plain_one(name):
    expected, layer = outcome(CALLS[name], rows()), Calling(3, 3).requires_grad_(False)
    layer.weight.copy_(torch.eye(3))
    with Fitter(Fit(2**32), tell=lambda text: None).active():
        assert_same(layer(CALLS[name]), expected, 1e-6)
