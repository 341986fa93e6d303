"""What scripts do around their operators. Each case runs on plain tensors and through a follower, and must agree."""

import contextlib
import copy
import ctypes
import gc
import threading

import pytest
import torch
from support import assert_same, leading, run_script
from torch import nn
from torch.utils.checkpoint import checkpoint

from abreast._base.order import ORDER
from abreast._fit.budget import Fit
from abreast._fit.fitter import Fitter
from abreast._split.shard.sharding import sharding

pytestmark = pytest.mark.usefixtures("float64")
CASES = []


def case(function):
    CASES.append(function)
    return function


def mlp(width=8):
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 4))


def backward(model, look=lambda hidden: None):
    look(hidden := model[:2](torch.randn(6, 8)))
    model[2:](hidden).square().mean().backward()


def gradients(model):
    return [each.grad for each in model.parameters()]


def fail(*_):
    raise torch.OutOfMemoryError


@case
def gradients_in_one_buffer_outlast_a_failed_backward():
    model = mlp()
    sizes = [each.numel() for each in model.parameters()]
    flat = torch.zeros(sum(sizes))
    for weight, piece in zip(model.parameters(), flat.split(sizes), strict=True):
        weight.grad = piece.view_as(weight)
    with pytest.raises(torch.OutOfMemoryError):
        backward(model, lambda hidden: hidden.register_hook(fail))
    seen = flat.clone()
    flat.zero_()
    backward(model)
    return seen, flat, gradients(model)


@case
def two_weights_have_one_gradient():
    model = mlp()
    model[0].weight.grad = model[2].weight.grad = torch.ones(8, 8)
    backward(model)
    assert model[0].weight.grad is model[2].weight.grad
    return gradients(model)


@case
def a_hook_sees_a_kept_gradient_grow():
    backward(model := mlp())
    kept, seen = model[4].weight.grad, []
    backward(model, lambda hidden: hidden.register_hook(lambda _: seen.append(kept.clone())))
    return seen, kept


@case
def a_view_of_a_gradient_is_taken_after_a_failed_backward():
    backward(model := mlp())
    with pytest.raises(torch.OutOfMemoryError):
        backward(model, lambda hidden: hidden.register_hook(fail))
    row = model[4].weight.grad[0]
    for _ in range(2):
        backward(model)
    return row, gradients(model)


@case
def two_threads_accumulate_into_one_model():
    model, x = mlp(), torch.randn(6, 8)
    model(x)

    def accumulate():
        for _ in range(20):
            model(x + model[0].bias.detach()).square().mean().backward()

    thread = threading.Thread(target=accumulate)
    thread.start()
    accumulate()
    thread.join()
    return gradients(model)


@case
def an_input_is_written_before_backward():
    model, x = mlp(), torch.randn(6, 8)
    first, second = (model(x).square().mean() for _ in range(2))
    x.data.mul_(2)
    first.backward()
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.backward()
    return gradients(model)[0]


@case
def what_cpu_gives_is_ordinary_and_still_the_same_tensor():
    output = (model := mlp())(torch.randn(6, 8))
    assert type(output.cpu()) is torch.Tensor
    output.cpu().mul_(3)
    output.sum().backward()
    return output, gradients(model)


@case
def a_sum_meets_an_infinite_factor():
    return mlp()(torch.randn(6, 8)).detach().mul(torch.randn(6, 1)).sum(0) * torch.tensor(torch.inf)


@case
def a_bad_index_stops_the_forward_at_its_line():
    model = nn.Sequential(nn.Embedding(9, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))
    with pytest.raises(IndexError):
        model(torch.tensor([0, 1, 2, 9]))
    model(torch.arange(4)).sum().backward()
    return model.state_dict(), gradients(model)


class Record:
    def __init__(self, tensor, log):
        self.tensor, self.log, self.cycle = tensor, log, self

    def __del__(self):
        self.log += [self.tensor.sum(0).tolist(), self.tensor]


@case
def finalizers_read_and_keep_outputs():
    model, log, before = mlp(), [], gc.get_threshold()
    gc.set_threshold(3, 1000, 1000)
    try:
        for _ in range(5):
            Record(model(torch.randn(6, 8)).detach(), log)
            backward(model)
    finally:
        gc.set_threshold(*before)
    gc.collect()
    assert len(log) == 10
    return sum(torch.as_tensor(each).sum() for each in log)


@case
def torchscript_is_frozen():
    return torch.jit.freeze(torch.jit.script(mlp().eval()))(torch.randn(6, 8)), mlp()(torch.randn(6, 8))


@case
def out_grows_a_tensor_that_the_model_has_read():
    model, bank = mlp(), torch.empty(0)
    return [model(torch.randn(6, 8)).detach() @ torch.randn(rows, 4, out=bank).T for rows in (40, 50, 60)]


@case
def weights_are_swapped_after_a_step():
    backward(model := mlp(128))
    torch.utils.swap_tensors(model[2].weight, nn.Parameter(torch.randn(128, 128) / 10))
    backward(model)
    return gradients(model)


@case
def a_weight_is_written_through_a_kept_pointer():
    model = mlp(128)
    optimizer, address = torch.optim.SGD(model.parameters(), 0.1), model[2].weight.data_ptr()
    for _ in range(3):
        backward(model)
        optimizer.step()
    ctypes.memset(address, 0, 128 * 8)
    return model(torch.randn(6, 8)), copy.deepcopy(model.state_dict())


WAYS = {
    "split": lambda session: contextlib.nullcontext(),
    "sharded": lambda session: sharding(session, session.devices),
    "fitted": lambda session: Fitter(Fit(2**33), tell=lambda text: None).active(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("script", CASES, ids=lambda each: each.__name__)
def test_it_gives_plain_pythons_answer(script, way):
    torch.manual_seed(0)
    expected = script()
    torch.manual_seed(0)
    with leading() as session, WAYS[way](session):
        assert_same(script(), expected)
        assert session.tally.split_work


class Dividing(nn.Linear):
    def forward(self, x, divisor):
        return (y := super().forward(x)) * (y.detach().long() // divisor + 1)


def test_an_error_that_fit_has_put_off_is_raised_once():
    model, x, skipped = Dividing(8, 8), torch.randn(6, 8), []
    with Fitter(Fit(2**33), tell=lambda text: None).active():
        for step in range(4):
            model.zero_grad()
            try:
                model(x, torch.full([8], int(step != 1))).sum().backward()
            except RuntimeError as error:
                skipped.append((step, error))  # whose traceback holds the step's tensors
    assert [step for step, _ in skipped] == [1]
    assert_same(model.weight.grad, torch.autograd.grad(model(x, 1).sum(), model.weight)[0])


def test_a_result_that_fit_can_no_longer_compute_fails_only_when_it_is_read():
    model, x = nn.Linear(8, 8), torch.randn(6, 8)
    model.weight.detach().numpy()  # after which no snapshot of it can be taken
    with Fitter(Fit(2**33), tell=lambda text: None).active():
        unread = model(x)
        with torch.no_grad():
            model.weight.mul_(2)
        model(x).sum().backward()
        assert_same(model.weight.grad, x.sum(0).expand(8, 8))
        with pytest.raises(RuntimeError, match="whose weight has changed since"):
            unread.tolist()


def test_a_fitted_recomputation_saves_what_its_plain_forward_did():
    block, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()).eval(), torch.randn(6, 8)
    expected = torch.autograd.grad(block(x).sum(), list(block.parameters()))
    loss = checkpoint(block, x, use_reentrant=False).sum()
    with Fitter(Fit(2**33), tell=lambda text: None).active():
        loss.backward()
    assert_same(gradients(block), list(expected))


@pytest.mark.parametrize("is_on", [False, True])
def test_the_collector_pauses_within_the_engine_and_is_left_as_it_was(is_on):
    gc.enable() if is_on else gc.disable()
    try:
        with contextlib.suppress(KeyError), ORDER:
            with ORDER:
                pass
            assert not gc.isenabled()
            raise KeyError
        assert gc.isenabled() is is_on
    finally:
        gc.enable()


def test_a_script_ends_as_under_plain_python(tmp_path):
    source = """
        import contextlib, os, torch

        class Logger:
            def __del__(self):
                print(self.output.shape[0], self.output.abs().sum().item() > 0)

        if not os.fork():
            os._exit(0)
        with contextlib.suppress(ChildProcessError):
            while True:
                print("a child has ended with", os.wait()[1])
        logger = Logger()
        logger.output = torch.nn.Linear(4, 4)(torch.ones(6, 4))
    """
    done = run_script(tmp_path, source, "-n", 2)
    assert done.stdout == "a child has ended with 0\n6 True\n" and "100% of the work" in done.stderr, done.stderr
