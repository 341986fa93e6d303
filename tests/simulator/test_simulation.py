"""What training scripts use, on virtual GPUs."""

import copy
import io
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.cuda import device_count
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import abreast
from abreast._simulator.autocast import autocast_operators
from abreast._simulator.machine import CannotSimulate
from abreast._torch import modes

SECOND = torch.device("cuda:1")


@pytest.fixture
def cards():
    with abreast.simulate(2):
        yield


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4)
        self.mix = nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.GroupNorm(2, 4))
        self.lstm = nn.LSTM(4, 4, batch_first=True)
        self.attend = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
        self.spare = nn.Linear(1, 1, bias=False).requires_grad_(False)

    def forward(self, tokens):
        hidden = self.lstm(self.mix(self.embed(tokens).mT).mT)[0]
        return checkpoint(self.attend, hidden, use_reentrant=False)


def trained(model, device, optimizer=torch.optim.AdamW, **options):
    optimizer = optimizer(model.parameters(), lr=0.01, **options)
    tokens = (torch.arange(35).view(7, 5) % 9).to(device)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(tokens).mT, tokens % 4).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return [weight.detach().cpu() for weight in model.parameters()]


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"optimizer": torch.optim.SGD, "momentum": 0.9}])
def test_training_on_a_card_gives_the_cpus_numbers(options, float64):
    model = Tagger()
    expected = trained(copy.deepcopy(model), "cpu", **options)
    with abreast.simulate(2):
        weights = trained(model.to(SECOND), SECOND, **options)
        assert {each.grad.device for each in model.parameters() if each.requires_grad} == {SECOND}
    torch.testing.assert_close(weights, expected, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("count", [2, 3])
def test_stock_data_parallel_runs_a_shard_on_each_card(count, float64):
    model, seen = Tagger(), set()
    expected = trained(copy.deepcopy(model), "cpu", torch.optim.SGD)
    model.embed.register_forward_hook(lambda module, _, out: seen.add((out.device.index, module.weight.device.index)))
    with abreast.simulate(count):
        weights = trained(nn.DataParallel(model.cuda()), "cuda", torch.optim.SGD)
    assert seen == {(card, card) for card in range(count)}
    torch.testing.assert_close(weights, expected, rtol=1e-9, atol=1e-9)


def test_gradient_crosses_cards_the_way_its_tensor_came(cards):
    first, second, seen = nn.Linear(2, 2).cuda(0), nn.Linear(2, 2).cuda(1), []
    x = torch.ones(3, 2, requires_grad=True)
    hidden = first(x.cuda(0))
    hidden.register_hook(lambda gradient: seen.append((gradient + torch.ones(2, device="cuda:0")).device))
    second(hidden.cuda(1)).sum().backward()
    assert (seen, x.grad.device.type, second.weight.grad.device) == ([torch.device(0)], "cpu", SECOND)


def test_sparse_gradients_are_on_their_card(cards):
    table = nn.Embedding(5, 2, sparse=True).cuda(1)
    table(torch.tensor([1, 3], device=SECOND)).sum().backward()
    before = table.weight.detach().clone()
    torch.optim.SparseAdam(table.parameters()).step()
    assert table.weight.grad.device == SECOND
    assert (table.weight != before).any(1).tolist() == [False, True, False, True, False]


def test_move_copies_and_staying_does_not(cards):
    x = torch.zeros(2)
    moved = x.cuda()
    moved.add_(1).cpu().add_(1)
    assert (x.tolist(), moved.tolist()) == ([0, 0], [1, 1])
    assert moved.to("cuda:0") is moved


def test_current_card_belongs_to_its_thread(cards):
    with torch.cuda.device(1), ThreadPoolExecutor() as pool:
        assert torch.ones(1, device="cuda").device == SECOND
        assert pool.submit(lambda: torch.ones(1).cuda().device.index).result() == 0
    assert (torch.cuda.current_device(), device_count(), torch.accelerator.device_count()) == (0, 2, 2)


def test_default_device_is_obeyed(cards):
    with torch.device(SECOND):
        assert nn.Linear(2, 2).weight.device == torch.tensor([1]).device == SECOND
    assert torch.ones(1).is_cpu


def test_each_card_has_a_random_stream_of_its_own(cards):
    torch.manual_seed(1)
    expected = torch.rand(8)
    torch.manual_seed(1)
    first, state = torch.rand(8, device=0).cpu(), torch.cuda.get_rng_state(0)
    assert torch.equal(torch.rand(8, device=1).cpu(), first)
    assert torch.equal(torch.rand(8), expected)
    assert not torch.equal(first, expected)
    second = F.dropout(torch.ones(64, device=0))
    torch.cuda.set_rng_state(state, 0)
    assert torch.equal(F.dropout(torch.ones(64, device=0)), second)
    assert not torch.equal(F.dropout(torch.ones(64, device=0)), second)


def test_generator_on_a_card_repeats_under_its_seed(cards):
    generator = torch.Generator("cuda").manual_seed(3)
    twin = copy.deepcopy(generator)
    assert torch.equal(*(torch.randperm(20, generator=each, device="cuda") for each in (generator, twin)))
    assert isinstance(generator, torch.Generator)
    assert generator.device.type == "cuda"


def test_streams_and_events_keep_their_bookkeeping(cards):
    stream, start, end = torch.cuda.Stream(1), *(torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    with torch.cuda.stream(stream):
        assert (torch.cuda.current_stream(), torch.cuda.current_device()) == (stream, 1)
        torch.ones(1).to("cuda", non_blocking=True).record_stream(stream)
    torch.cuda.current_stream().wait_stream(stream)
    end.record()
    torch.cuda.synchronize()
    assert torch.cuda.current_stream(1) == torch.cuda.default_stream(1)
    assert start.elapsed_time(end) > 0


def test_memory_figures_follow_live_tensors(cards):
    x = torch.ones(1000, device=SECOND)
    view, other = x[:10], x * 2
    del x, other
    assert [torch.cuda.memory_allocated(card) for card in (0, 1)] == [0, 4096]
    assert torch.cuda.max_memory_allocated(1) == 8192
    del view
    torch.cuda.reset_peak_memory_stats(1)
    torch.cuda.empty_cache()
    assert torch.cuda.max_memory_allocated(1) == 0
    assert torch.cuda.mem_get_info(1) == (torch.cuda.get_device_properties(1).total_memory,) * 2
    assert "Allocated memory" in torch.cuda.memory_summary()


def test_freeing_a_tensor_runs_no_python_that_could_swallow_ctrl_c(monkeypatch):
    monkeypatch.delenv("ABREAST_CHECK_RACES", raising=False)  # the race checker has a finalizer
    with abreast.simulate(2):
        x, called, before = torch.ones(1000, device=SECOND), [], sys.getprofile()
        sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_qualname))
        del x
        sys.setprofile(before)
        assert (called, torch.cuda.memory_allocated(1)) == ([], 0)


def test_scaler_skips_the_step_that_overflows(cards):
    layer, scaler = nn.Linear(4, 4).cuda(), torch.amp.GradScaler(init_scale=2.0**16)
    optimizer, moved = torch.optim.SGD(layer.parameters(), lr=0.1), []
    for _ in range(2):
        before = layer.weight.detach().clone()
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = layer(torch.ones(1, 4, device="cuda")).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(before, layer.weight))
    assert (moved, scaler.get_scale()) == ([False, True], 2.0**15)


def test_every_operator_that_cuda_autocasts_has_a_policy():
    ours = {op.name() for op in autocast_operators()}
    theirs = {
        name for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA") if "aten::" in name
    }
    assert theirs - ours <= {"aten::_cudnn_rnn"}
    assert modes.has_kernel(torch.ops.aten.mm.default, "AutocastCUDA")


@pytest.mark.parametrize("workers", [0, 1])
def test_loader_pins_its_batches(workers, cards):
    (batch,) = next(iter(DataLoader(TensorDataset(torch.ones(4)), 2, pin_memory=True, num_workers=workers)))
    assert batch.is_pinned()
    assert not batch.cuda().is_pinned()


def test_forked_worker_cannot_use_a_card(cards):
    loader = DataLoader([0], num_workers=1, collate_fn=lambda _: torch.ones(1).cuda(), multiprocessing_context="fork")
    with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess"):
        next(iter(loader))


@pytest.mark.parametrize(
    ("map_location", "device"),
    [
        (None, "cuda:1"),
        ("cpu", "cpu"),
        ("cuda", "cuda:0"),
        ({"cuda:1": "cuda:0"}, "cuda:0"),
        (lambda storage, location: storage, "cpu"),
        (lambda storage, location: storage.cuda(0), "cuda:0"),
    ],
)
def test_checkpoint_loads_where_it_is_mapped(map_location, device, cards):
    x, file = torch.arange(4.0, device=SECOND), io.BytesIO()
    torch.save([x, x[2:]], file)
    whole, view = torch.load(io.BytesIO(file.getvalue()), map_location=map_location)
    view.zero_()
    assert (str(whole.device), whole.tolist()) == (device, [0, 1, 0, 0])


def test_checkpoint_names_its_card_as_a_real_one_would():
    file = io.BytesIO()
    with abreast.simulate(2):
        torch.save(torch.ones(1, device=SECOND), file)
    with abreast.simulate(1), pytest.raises(RuntimeError, match="Attempting to deserialize object on CUDA device 1"):
        torch.load(io.BytesIO(file.getvalue()))


def test_operator_with_only_a_cuda_kernel_is_named(cards):
    operator = torch.library.custom_op(
        "virtual::only_cuda", lambda x: x + 1, mutates_args=(), device_types="cuda", schema="(Tensor x) -> Tensor"
    )
    with pytest.raises(CannotSimulate, match="virtual::only_cuda cannot run on virtual GPUs"):
        operator(torch.ones(1, device="cuda"))


def test_compiled_and_scripted_code_runs(cards):
    layer, x = nn.Linear(2, 2).cuda(1), torch.ones(3, 2, device=SECOND)
    for form in (torch.compile(layer), torch.jit.script(layer)):
        assert torch.equal(form(x), layer(x))


def test_leaving_restores_everything():
    def everything():
        owners = [module for name, module in sys.modules.items() if name.startswith("torch") and module is not None]
        owners += [torch.Tensor, torch.UntypedStorage, torch.cuda.CUDAGraph, threading.Thread, nn.Module]
        return {(id(owner), name): value for owner in owners for name, value in list(vars(owner).items())}

    def use():
        with abreast.simulate(2):
            torch.cuda.set_device(1)
            with torch.autocast("cuda"):
                kept = nn.DataParallel(nn.Linear(2, 2).cuda(0))(torch.ones(2, 2))
                raise KeyError(kept)

    with pytest.raises(KeyError):
        use()  # so that torch's own first-use imports are over
    before = everything()
    with pytest.raises(KeyError) as raised:
        use()
    after, kept = everything(), raised.value.args[0]
    assert [key for key in before | after if before.get(key) is not after.get(key)] == []
    assert kept.is_cpu
    assert (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()) == (0, 0)
    with abreast.simulate(2):
        assert (kept.is_cpu, torch.cuda.current_device()) == (True, 0)


def test_thread_that_outlives_the_simulation_is_back_on_the_cpu():
    with ThreadPoolExecutor(1) as pool:
        with abreast.simulate(1):
            x = pool.submit(lambda: torch.ones(1).cuda()).result()
        assert pool.submit(lambda: (x + torch.ones(1)).numpy().tolist()).result() == [2]


@pytest.mark.parametrize("count", [0, -1, 2.0, "2", True, 1000])
def test_bad_count_is_refused(count):
    with pytest.raises(RuntimeError, match="whole number of GPUs"), abreast.simulate(count):
        pass


def test_nesting_is_refused(cards):
    with pytest.raises(RuntimeError, match="cannot be nested"), abreast.simulate(3):
        pass
    assert torch.cuda.device_count() == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_traced_convolution_is_no_constant():
    model, (example, other) = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)).eval(), torch.randn(2, 3, 2, 5, 5)
    expected = model(other)
    with abreast.simulate(1), torch.no_grad():
        result = torch.jit.trace(model.cuda(), example.cuda(), check_trace=False)(other.cuda())
        assert result.is_cuda
        torch.testing.assert_close(result.cpu(), expected)


def test_tracing_with_fake_tensors_is_refused_on_a_card_and_works_on_the_cpu():
    model, x = nn.Linear(4, 2), torch.randn(3, 4)
    with abreast.simulate(1):
        torch.testing.assert_close(torch.export.export(model, (x,)).module()(x + 1), model(x + 1))
        with pytest.raises(CannotSimulate, match="move the model to the CPU first"):
            torch.export.export(model.cuda(), (x.cuda(),))
        with pytest.raises(CannotSimulate, match="cond cannot run on virtual GPUs"):
            torch.cond(x.cuda().sum() > 0, model, model, (x.cuda(),))


def test_jagged_and_transposed_sparse_tensors_stay_on_their_card():
    layer, values = nn.Linear(4, 2), torch.randn(6, 4)
    expected = layer(values)
    with abreast.simulate(2):
        jagged = torch.nested.nested_tensor_from_jagged(values.to(SECOND), torch.tensor([0, 2, 6]).to(SECOND))
        result = layer.to(SECOND)(jagged).values()
        assert result.device == torch.eye(3).to_sparse().to(SECOND).t().device == SECOND
        torch.testing.assert_close(result.cpu(), expected)
