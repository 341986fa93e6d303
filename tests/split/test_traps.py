"""What goes around the dispatcher, or misleads it. Each works as on a plain tensor, or stops and says what to do."""

import copy
import ctypes
import gc
import io
import itertools
import multiprocessing
import pickle
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch.utils.dlpack
from support import assert_same, split, splitting
from torch import nn

from abreast._split import dispatch
from abreast._split.native import advice_for
from abreast._split.tensor import is_split

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore")]
TRAPS = {}


def trap(function):
    """A function of a [6, 4] tensor. What it returns, and the tensor afterwards, must not depend on the split."""
    TRAPS[function.__name__] = function


@trap
def data_is_assigned(x):
    other, view = torch.zeros(6, 4), x[:, 1]
    other.data = x.data
    x.mul_(2)
    x.data = x.data.sign().T
    return other, view, x.shape


@trap
def data_is_assigned_a_plain_tensor(x):
    other = torch.ones(3, dtype=torch.float32)
    x.data = other
    x.add_(1)
    return other, x * 2


@trap
def numpy_shares_memory_both_ways(x):
    array = x.numpy()
    array[5] = 7
    doubled = x * 2
    x[:, 0].zero_()
    return doubled, array.tolist(), np.asarray(x.sum(0)).tolist()


@trap
def dlpack_shares_memory(x):
    torch.from_dlpack(x).add_(1)
    torch.from_dlpack(torch.utils.dlpack.to_dlpack(x[:, 1:])).mul_(2)
    return np.from_dlpack(x + 1).tolist()


@trap
def a_kernel_writes_through_the_pointer(x):
    y = torch.empty_like(x)
    ctypes.memmove(y.data_ptr(), x.data_ptr(), x.nbytes)
    return y + x, x[1].data_ptr() - x.data_ptr()


@trap
def storage_is_shared(x):
    other = torch.empty(0).set_(x.untyped_storage(), 4, (2, 4), (4, 1)).fill_(3)
    return other, x.untyped_storage().nbytes(), x.storage()[5], x.is_set_to(x.view(6, 4)), x.is_set_to(x.clone())


@trap
def set_takes_another_tensors_memory(x):
    other, source = torch.empty(0).set_(x), torch.arange(5.0)
    other.add_(1)
    before = x.clone()
    x.set_(source).mul_(2)
    return before, source


@trap
def shape_changes_in_place(x):
    view = x.view(6, 2, 2)
    x.unsqueeze_(0).transpose_(1, 2).squeeze_(0).add_(1)
    view.as_strided_((3, 2), (8, 1), 1).mul_(2)
    return view, x.stride(), x.clone().resize_(2, 5), x.t().clone().resize_(30)[:24]


@trap
def out_resizes(x):
    out = x * 2
    torch.cat([x, x], out=out.resize_(0))
    return out, torch.mm(x, x.T, out=torch.empty(0))


@trap
def views_carry_a_dtype_and_lazy_bits(x):
    z = torch.view_as_complex(x.view(6, 2, 2))
    z.conj().imag.mul_(2).add_(1)
    return z.conj() @ z.T[:, :2], z.conj().resolve_conj(), x.view(torch.int32) + 0, x.sum(0).view(torch.float32).shape


@trap
def copies_are_independent(x):
    file = io.BytesIO()
    torch.save([x, x[:, 1]], file)
    file.seek(0)
    copies = [copy.deepcopy(x), pickle.loads(pickle.dumps(x)), *torch.load(file), torch.tensor(x)]
    x.zero_()
    copies[2].add_(1)
    return copies


@trap
def python_functions_are_applied(x):
    assert x.apply_(lambda value: value + 1) is x
    return x.map_(x * 2, lambda a, b: a * b).map2_(x + 1, x + 2, lambda a, b, c: a + b - c)


@trap
def it_is_printed_and_converted(x):
    one = x[:, 0].sum()
    words = f"{x} {one:.3f} {x[2, 1]:.2f} {x.type()} {(x.requires_grad_() * 2)[:2]!r}"
    return [ord(letter) for letter in words], float(one), int(one), bool(one), x.tolist(), len(x), list(x)


@trap
def equal_is_not_pointwise(x):
    other = x.clone()
    other[5, 0] = 0
    return torch.equal(x, other), torch.equal(x, x * 1), torch.allclose(x, other), 0.0 in other


@trap
def inference_mode_copies_where_reshape_must(x):
    with torch.inference_mode():
        x.T.reshape(-1).zero_()
        x.reshape(3, 8)[0].zero_()
        total = F.layer_norm(x, [4]).square().sum()
    return total.item()


@trap
def an_embeddings_gradient_is_scaled_by_the_whole_batchs_counts(x):
    table = nn.Embedding(2, 4, scale_grad_by_freq=True)
    table((x > 0).long()).square().sum().backward()
    return table.weight.grad


@trap
def gradients_are_sparse(x):
    table = nn.Embedding(2, 4, sparse=True)
    for _ in range(2):
        table((x > 0).long()).square().sum().backward()
    torch.optim.SparseAdam(table.parameters()).step()
    return table.weight.grad.is_sparse, table.weight.grad.to_dense(), table.weight, x.to_sparse().to_dense()


@trap
def a_sparse_matrix_mixes_rows(x):
    return torch.sparse.mm(torch.eye(6).roll(1, 0).to_sparse(), x)


@trap
def weights_are_complex(x):
    layer = nn.Linear(4, 3, dtype=torch.complex128)
    torch.fft.ifft(layer(torch.fft.fft(x))).abs().sum().backward()
    return layer.weight.grad


@trap
def images_are_channels_last(x):
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.GroupNorm(2, 4)).to(
        memory_format=torch.channels_last
    )
    y = model(x[:, None, :, None].expand(6, 3, 4, 5).contiguous(memory_format=torch.channels_last))
    y.sin().sum().backward()
    return y, y.stride(), model[0].weight.grad, model[0].weight.grad.stride()


@trap
def a_parameter_is_made_from_data(x):
    scale, rows = nn.Parameter(x.mean(0)), nn.Parameter(x.clone())
    for optimizer in (torch.optim.Adam([scale, rows], **{kind: True}) for kind in ("foreach", "fused")):
        (x * scale * rows).sum().backward()
        optimizer.step()
    assert isinstance(copy.deepcopy(rows), nn.Parameter)
    return scale, rows


@trap
def torchscript_runs(x):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    scripted, traced = torch.jit.script(model), torch.jit.trace(model, x)
    for _ in range(3):
        (scripted(x) + traced(x) + traced(torch.ones(6, 4))).square().sum().backward()
    return model[0].weight.grad


@trap
def torch_func_transforms(x):
    layer = nn.Linear(4, 2)

    def loss(weights, row):
        return torch.func.functional_call(layer, weights, row).tanh().sum()

    weights = dict(layer.named_parameters())
    per_example = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x)
    tangent = torch.func.jvp(lambda x: layer(x).softmax(0), (x,), (x.cos(),))
    return per_example, torch.func.grad(loss)(weights, x), tangent, torch.func.jacrev(layer)(x)


@trap
def forward_mode_differentiates(x):
    layer, forward = nn.Linear(4, 2), torch.autograd.forward_ad
    with forward.dual_level():
        duals = forward.make_dual(x, x.cos()), forward.make_dual(torch.ones(6, 4), x.sin())
        return [tuple(forward.unpack_dual(layer(dual).tanh().mean(0))) for dual in duals]


@trap
def a_custom_function_saves_and_marks(x):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            ctx.save_for_backward(y.clone())
            ctx.mark_dirty(y)
            return y.square_()

        @staticmethod
        def backward(ctx, gradient):
            return torch.from_numpy(2 * ctx.saved_tensors[0].numpy()) * gradient

    return torch.autograd.grad(Square.apply(x.requires_grad_() + 1).sum(), x)


@trap
def saved_tensors_are_offloaded(x):
    lstm = nn.LSTM(4, 3, batch_first=True).float()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        lstm(x.float()[:, None])[0].sum().backward()
    return lstm.weight_ih_l0.grad.round(decimals=3)


@trap
def a_subclass_takes_over(x):
    class Labelled(torch.Tensor):
        pass

    results = x.as_subclass(Labelled) * 2, x + torch.ones(4).as_subclass(Labelled)
    assert all(isinstance(result, Labelled) for result in results)
    return [result.as_subclass(torch.Tensor) for result in results]


@trap
def it_goes_through_a_process_queue(x):
    queue = multiprocessing.Queue()
    queue.put({"rows": x * 2})
    return queue.get(timeout=60), x.share_memory_().is_shared()


@trap
def it_indexes_and_sizes_other_things(x):
    counts = (x > 0).sum(1)
    return torch.arange(9).tensor_split(counts), torch.arange(6).repeat_interleave(counts), list(range(counts[2]))


@trap
def legacy_constructors_follow_it(x):
    return x.new(2, 2).zero_(), x.new([1, 2]), x.new_tensor([3]), x.type(torch.FloatTensor), torch.Tensor(x)


@pytest.mark.parametrize("function", TRAPS.values(), ids=TRAPS)
@pytest.mark.parametrize("bounds", [(0, 3, 6), (0, 5, 6, 6)], ids=str)
def test_it_behaves_as_a_plain_tensor_does(function, bounds):
    x = torch.randn(6, 4)
    with splitting(len(bounds) - 1):
        twin = split(x, bounds=bounds)
        assert is_split(twin)
        torch.manual_seed(1)
        actual = function(twin)
    torch.manual_seed(1)
    assert_same((actual, twin), (function(x), x))


@pytest.mark.parametrize("reach", [torch.Tensor.data_ptr, torch._C._to_dlpack])
def test_what_we_cannot_step_in_front_of_raises_and_gets_advice(reach):
    with splitting(), pytest.raises(RuntimeError) as raised:
        reach(split(torch.ones(4)))
    assert "abreast.whole(tensor)" in advice_for(raised.value)


@pytest.mark.parametrize("shape", [(3, 3, 3, 1), (3, 3, 1, 3), (3, 3, 2, 2), (3, 2, 1, 1), (3, 1, 2, 2)], ids=str)
def test_batch_norm_is_right_on_single_rows_whatever_the_order_in_memory(shape):
    def run(x, seed):
        y = F.batch_norm(x, None, None, weight, training=True)
        return y, torch.autograd.grad(y, [x, weight], seed)

    weight = torch.randn(shape[1], requires_grad=True)
    with splitting(3):
        for order in itertools.permutations(range(4)):
            x, seed = torch.empty_permuted(shape, order).normal_().requires_grad_(), torch.randn(shape)
            # Plain torch is itself wrong for a few of these orders.
            assert_same(run(split(x), split(seed)), run(x.flatten().view(shape), seed))


def test_a_part_dies_with_its_tensor_and_needs_no_collector():
    gc.disable()
    try:
        with splitting():
            y = split(torch.ones(6, 4)).exp()
            view, part = y.T, weakref.ref(y.split_storage.parts[0])
            assert (view * 1).shape == (4, 6)
            del y
            assert part() is not None
            del view
            assert part() is None
    finally:
        gc.enable()


def test_a_view_copies_nothing():
    with splitting() as session:
        y = split(torch.ones(6, 4))
        views = y.T, y.view(6, 2, 2)[:, 1], y.flatten(), y.expand(3, 6, 4), y.T.unsqueeze(0)
    assert all(is_split(view) and view.split_storage is y.split_storage for view in views)
    assert session.devices.events == []


def test_the_cache_of_plans_is_bounded(monkeypatch):
    monkeypatch.setattr(dispatch._plans, "size", 10)
    with splitting():
        for rows in range(2, 40):
            assert (split(torch.ones(rows)) + rows).sum() == rows * (rows + 1)
    assert len(dispatch._plans) <= 10


def test_plans_tell_a_bool_from_an_int_from_a_float():
    with splitting():
        x = split(torch.ones(4, dtype=torch.bool))
        assert [(x + one).dtype for one in (True, 1, 1.0)] == [torch.bool, torch.int64, torch.float64]


def test_sums_scaled_without_bound_are_infinite_and_not_nan():
    with splitting():
        x = split(torch.tensor([3.0, -1.0]))
        assert [(x.sum() * torch.inf).item(), (x.sum() / 0).item()] == [torch.inf, torch.inf]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("bad", [3, -100])
def test_one_hot_refuses_a_class_that_is_out_of_range(mode, bad):
    classes = torch.tensor([[0, 1], [2, 0], [1, 1], [0, 2]])
    with splitting() as session, mode():
        result = F.one_hot(split(classes), 3)
        assert is_split(result)
        assert session.devices.events == []
        assert_same(result, F.one_hot(classes, 3))
        classes[3, 1] = bad
        with pytest.raises(RuntimeError, match=f"index {bad} is out of bounds"):
            F.one_hot(split(classes), 3)


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_can_be_a_view_of_a_split_one(layout):
    x = torch.randn(6, 2, 4, requires_grad=True)

    def results(rows):
        y = torch.nested.as_nested_tensor(rows * 2, layout=layout).to_padded_tensor(0.0, (6, 3, 4))
        return y, torch.autograd.grad(y.square().sum(), x)

    expected = results(x)
    with splitting():
        rows = split(x)
        assert is_split(rows)
        assert_same(results(rows), expected)
