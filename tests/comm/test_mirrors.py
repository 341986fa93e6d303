"""However a whole tensor is written, the followers compute with what it holds now."""

import contextlib
import ctypes
import multiprocessing
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_same, leading, plain, split
from torch import nn

import abreast
from abreast import _torch
from abreast._comm import copies
from abreast._split.tensor import is_split

pytestmark = pytest.mark.usefixtures("float64")
SHAPE = 20, 30
WRITES = {}


def way(function):
    """Each yields a weight, and then writes to it each time that it is resumed."""
    WRITES[function.__name__] = function
    return function


def weight_of(tensor=None):
    return nn.Parameter(torch.randn(SHAPE) if tensor is None else tensor, requires_grad=False)


def repeating(weight, write):
    yield weight
    while True:
        write()
        yield weight


@way
def in_place(folder):
    return repeating(weight := weight_of(), lambda: weight.add_(1))


@way
def data(folder):
    return repeating(weight := weight_of(), lambda: weight.data[3, 4:].mul_(2))


@way
def new_data(folder):
    return repeating(weight := weight_of(), lambda: setattr(weight, "data", torch.randn(SHAPE)))


@way
def fused_optimizer(folder):
    weight = weight_of().requires_grad_()
    weight.grad, one = torch.randn(SHAPE), [torch.ones(())]
    states = [torch.zeros(SHAPE)], [torch.zeros(SHAPE)]
    options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0.0, "eps": 1e-8}
    options |= {"amsgrad": False, "maximize": False}
    return repeating(weight, lambda: torch._fused_adam_([weight.data], [weight.grad], *states, [], one, **options))


@way
def numpy_view_made_before(folder):
    array = (weight := weight_of()).numpy()
    return repeating(weight, lambda: np.add(array, 1, out=array))


@way
def numpy_view_made_after(folder):
    yield (weight := weight_of())
    array = weight.numpy()
    yield from repeating(weight, lambda: np.add(array, 1, out=array))


@way
def numpys_own_memory(folder):
    array = np.ones(SHAPE)
    return repeating(weight_of(torch.from_numpy(array)), lambda: np.add(array, 1, out=array))


@way
def second_map_of_a_file(folder):
    writer = np.memmap(folder / "weight", np.float64, "w+", shape=SHAPE)
    mapped = torch.from_file(str(folder / "weight"), shared=True, size=writer.size).view(SHAPE)
    return repeating(weight_of(mapped), lambda: np.add(writer, 1, out=writer))


@way
def dlpack_export(folder):
    yield (weight := weight_of())
    alias = torch.from_dlpack(weight)
    yield from repeating(weight, lambda: alias.add_(1))


@way
def dlpack_capsule(folder):
    yield (weight := weight_of())
    alias = torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight))
    yield from repeating(weight, lambda: alias.add_(1))


@way
def dlpack_import(folder):
    source = torch.randn(SHAPE)
    return repeating(weight_of(torch.from_dlpack(source)), lambda: source.add_(1))


@way
def another_process(folder):
    def write():
        child = multiprocessing.get_context("fork").Process(target=weight.add_, args=[1])
        child.start()
        child.join()

    yield (weight := weight_of())
    weight.share_memory_()
    yield from repeating(weight, write)


def overwrite(pointer):
    (ctypes.c_double * 600).from_address(pointer)[599] += 1


@way
def kernel_that_asks_for_the_pointer(folder):
    """As C++ does, which passes our patch by."""
    return repeating(weight := weight_of(), lambda: overwrite(torch._C.TensorBase.data_ptr(weight)))


@way
def kernel_that_keeps_the_pointer(folder):
    pointer = (weight := weight_of()).data_ptr()
    return repeating(weight, lambda: overwrite(pointer))


@way
def write_hidden_by_a_lazy_clone(folder):
    return repeating(weight := weight_of(), lambda: torch._lazy_clone(weight.add_(1)))


@contextlib.contextmanager
def unchecked(count=2):
    """As users run."""
    with leading(count) as session:
        session.devices.mirrors.are_checked = False
        try:
            yield session.devices
        finally:
            session.devices.mirrors.are_checked = True


def assert_uses_current_values(weight):
    x = torch.randn(6, SHAPE[1])
    y = F.linear(x, weight)
    assert is_split(y)
    assert_same(y, (x[:, None] * weight.detach()).sum(2))


@pytest.mark.parametrize("name", WRITES)
def test_a_write_reaches_the_followers(name, tmp_path):
    with unchecked(3):
        versions, seen = WRITES[name](tmp_path), set()
        for _ in range(4):
            assert_uses_current_values(weight := next(versions))
            seen.add(weight.sum().item())
    assert len(seen) >= 3


@pytest.mark.slow
def test_a_write_by_a_compiled_extension_reaches_the_followers(tmp_path):
    from torch.utils.cpp_extension import load_inline

    source = "#include <torch/library.h>\n#include <ATen/core/Tensor.h>\n"
    source += "void bump(const at::Tensor& w) { w.data_ptr<double>()[599] += 1; }\n"
    source += "at::Tensor twice(const at::Tensor& x) { return x.mul(2); }\n"
    source += 'TORCH_LIBRARY(mirror_test, m) { m.def("bump(Tensor w) -> ()"); m.impl("bump", c10::kCPU, bump);\n'
    source += '  m.def("twice(Tensor x) -> Tensor"); m.impl("twice", c10::kCPU, twice); }'
    load_inline("mirror_test", source, build_directory=str(tmp_path), is_python_module=False, no_implicit_headers=True)
    abreast.rule(torch.ops.mirror_test.twice, "b k -> b k")
    with unchecked():
        weight = weight_of()
        for _ in range(3):
            assert_uses_current_values(weight)
            torch.ops.mirror_test.bump(weight)
        doubled = torch.ops.mirror_test.twice(split(weight.data))
        assert is_split(doubled)
        assert_same(doubled, 2 * weight.data)


def test_what_nothing_writes_is_sent_once_and_a_batch_does_not_take_its_data_set_along():
    with unchecked() as devices:
        weight, examples = weight_of(), torch.randn(5000, SHAPE[1])
        before = devices.mirrors.sent_bytes
        for start in range(0, 100, 20):
            plain(F.linear(examples[start : start + 20], weight))
        assert devices.mirrors.sent_bytes - before == weight.nbytes + examples[:100].nbytes // 2


@pytest.mark.parametrize("seed", range(20))
def test_the_checking_mode_catches_a_write_that_is_missed_on_purpose(seed):
    chance = random.Random(seed)
    with leading(chance.choice([2, 3])):
        weights = [weight_of() for _ in range(3)]
        for weight in weights:
            assert_uses_current_values(weight)
        victim = chance.choice(weights)
        bit = ctypes.c_uint8.from_address(_torch.address_of(victim) + chance.randrange(victim.nbytes))
        bit.value ^= 1 << chance.randrange(6)
        with pytest.raises(RuntimeError, match=r"test_mirrors.py:\d+: .* shape \[30, 20\] is stale"):
            for weight in weights:
                plain(F.linear(torch.randn(6, SHAPE[1]), weight))
        assert_uses_current_values(victim)


def test_a_mirror_is_freed_with_its_tensor():
    with leading():
        assert_uses_current_values(weight := weight_of())
        held = len(copies.records)
        del weight
        assert len(copies.records) == held - 1


@pytest.mark.parametrize("trains", [False, True])
def test_an_attention_mask_travels_once_for_all_layers_and_again_when_it_is_written(trains):
    layer, x = nn.Linear(8, 8).double(), torch.randn(4, 2, 16, 8).double()
    masks = torch.rand(2, 4, 1, 16, 16) > 0.3

    def attended(layers):
        mask, y = masks[0].clone(), layer(x)
        for values in masks:
            mask.copy_(values)
            for _ in range(layers):
                y = nn.functional.scaled_dot_product_attention(y, y, y, mask)
        return y, torch.autograd.grad(y.square().sum(), layer.weight) if trains else ()

    sent = []
    with torch.set_grad_enabled(trains):
        expected = attended(3)
        with leading() as session:
            for layers in (1, 1, 3):
                before = session.devices.mirrors.sent_bytes
                actual = attended(layers)
                sent.append(session.devices.mirrors.sent_bytes - before)
            assert is_split(actual[0]) and sent[1] == sent[2] > 0
            assert_same(actual, expected)
