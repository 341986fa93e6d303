"""What only a card would show: its own operators, NCCL and streams, through followers on strict virtual GPUs."""

import contextlib
import copy
import sys
import warnings
from collections import Counter
from unittest import mock

import batch_norms
import pytest
import torch
import torch.nn.functional as F
from support import ROOT, assert_same, leading, own_followers, plain, split
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import rnn

sys.path.append(str(ROOT / "tests/split/models"))

from table import IRREGULAR, MOSTLY_SPLIT

import abreast
from abreast._simulator.kernels import stand_ins
from abreast._simulator.machine import Machine, Properties
from abreast._split.session import Session
from abreast._split.shard.sharding import sharding
from abreast._split.tally import Reason
from abreast._split.tensor import is_split


@pytest.fixture(scope="module", params=[2, pytest.param(3, marks=pytest.mark.slow)])
def devices(request):
    with own_followers(request.param, simulate=True) as devices:
        devices.open_cards(torch.device("cuda"))
        yield devices


@pytest.fixture(autouse=True)
def _on_the_card(devices):
    torch.manual_seed(0)
    with torch.device("cuda"), warnings.catch_warnings(action="ignore"):
        yield


def results_and_gradients(call, module, *inputs):
    module, inputs = copy.deepcopy(module), [each.clone().requires_grad_() for each in inputs]
    result = call(module, *inputs)
    return result, torch.autograd.grad(result.float().sin().sum(), [*inputs, *module.parameters()])


@pytest.mark.parametrize("backend", [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], ids=lambda b: b.name)
@pytest.mark.parametrize("mask", ["LS", "1LS", "11LS", "B11S", "BHLS", "1HLS"])
@pytest.mark.parametrize("sizes", ["all equal the devices", "batch equals length", "all differ"])
def test_attention_is_split_whatever_its_mask_and_however_sizes_coincide(backend, mask, sizes, devices):
    batch, heads, length = {"all differ": (5, 2, 7), "batch equals length": (4, 2, 4)}.get(sizes, [devices.count] * 3)
    bias = torch.randn([{"B": batch, "H": heads, "1": 1}.get(axis, length) for axis in mask]).half()
    inputs = torch.randn(3, batch, heads, length, 8).half()

    def attend(cut):
        with sdpa_kernel(backend):
            call = lambda _, *inputs: F.scaled_dot_product_attention(*map(cut, inputs), bias)  # noqa: E731
            return results_and_gradients(call, nn.Identity(), *inputs)

    expected = attend(torch.clone)
    with leading(devices=devices) as session:
        actual = attend(split)
        assert is_split(actual[0]) and not session.tally.gathers
        assert_same(actual, expected, 2e-3)


@pytest.mark.parametrize("rows", [1, 2, 5])
def test_affine_instance_norm_gathers_nothing(rows, devices):
    norm, x = nn.InstanceNorm3d(3, affine=True).double(), torch.randn(rows * 2, 3, 2, 2, 2).double()
    nn.init.normal_(norm.weight)
    expected = results_and_gradients(nn.Module.__call__, norm, x)
    with leading(devices=devices) as session:
        actual = results_and_gradients(lambda norm, x: norm(split(x)), norm, x)
        assert is_split(actual[0]) and not session.tally.gathers
        assert_same(actual, expected)


@pytest.mark.parametrize("case", batch_norms.CASES, ids=str)
def test_batch_norm_takes_the_fused_kernels_of_sync_batch_norm(case, devices, monkeypatch):
    ran, stock = set(), stand_ins._run_stand_in
    monkeypatch.setattr(stand_ins, "_run_stand_in", lambda *call: ran.add(call[0].op.__name__) or stock(*call))
    with leading(devices=devices) as session:
        batch_norms.assert_as_on_one_device(case, session)
    steps = "stats", "gather_stats_with_counts", "elemt", "backward_reduce", "backward_elemt"
    steps = steps[1:2] if case.idle == 0 else steps  # a lead with no rows only pools the statistics
    assert ran >= {f"batch_norm_{step}.default" for step in steps}


@pytest.mark.parametrize("out", ["none", "fitting", "empty"])
@pytest.mark.parametrize("axis", [-2, -1], ids=["rows", "summed"])
@pytest.mark.parametrize("name", ["mm", "addmm", "bmm", "baddbmm"])
def test_a_product_in_a_wider_type_is_split_and_never_rounded(name, axis, out, devices):
    batch, is_added = (2,) * name.startswith("b"), "add" in name
    left, right, addend = torch.randn(*batch, 7, 6).half(), torch.randn(*batch, 6, 5).half(), torch.randn(*batch, 7, 5)
    expected = left.float() @ right.float() * (2 if is_added else 1) + addend * 3 * is_added
    options = {"alpha": 2, "beta": 3} if is_added else {}
    options |= {} if out == "none" else {"out": torch.empty(expected.shape if out == "fitting" else 0)}
    with leading(devices=devices) as session:
        operands = *[addend] * is_added, split(left, left.dim() + axis), right
        actual = getattr(torch, name)(*operands, out_dtype=torch.float32, **options)
        assert abreast.explain().split_share == 1 and (out != "none" or not session.tally.gathers)
        assert actual is options.get("out", actual)
        assert_same(actual, expected, 1e-5)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_one_large_example_on_each_device_needs_no_room_for_a_second(layout, devices):
    x = torch.randn(devices.count, 2, 1024, 520).contiguous(memory_format=layout)
    with leading(devices=devices):
        rows = split(x)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        result = rows.sin()
        assert torch.cuda.max_memory_allocated() - before == x[0].nbytes
        assert result.stride() == x.stride() and torch.equal(abreast.whole(result), x.sin())


@contextlib.contextmanager
def counting_host_waits():
    with mock.patch.object(Machine.current.order, "host_waits", Counter()) as waits:
        yield waits


@pytest.fixture
def _unchecked_mirrors(devices, monkeypatch):
    monkeypatch.setattr(devices.mirrors, "are_checked", False)  # the check reads each on the host


def through_packing(layers, x, batch_first):
    lengths = torch.tensor([2, 5, 1, 5, 3, 4, 2], device="cpu")
    packed = rnn.pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False)
    output, state = layers(packed)
    padded = rnn.pad_packed_sequence(output, batch_first, -1.0, total_length=6)[0]
    return padded + (state[1] if isinstance(state, tuple) else state).sum(0).unsqueeze(batch_first + 0).tile(2)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences_are_split_and_never_gathered(kind, batch_first, devices):
    layers, x = (
        kind(4, 8, 2, bidirectional=True).double(),
        torch.randn((7, 5, 4) if batch_first else (5, 7, 4)).double(),
    )
    expected = results_and_gradients(lambda layers, x: through_packing(layers, x, batch_first), layers, x)
    with leading(devices=devices) as session:
        call = lambda layers, x: through_packing(layers, split(x, 1 - batch_first), batch_first)  # noqa: E731
        actual = results_and_gradients(call, layers, x)
        assert is_split(actual[0]) and actual[0].stride() == expected[0].stride()
        assert abreast.explain().split_share == 1 and not session.tally.gathers
        assert_same(actual, expected)


@pytest.mark.usefixtures("_unchecked_mirrors")
def test_recurrent_layers_with_dropout_gather_nothing_and_the_host_does_not_wait(devices):
    layers, x = nn.LSTM(4, 8, 3, dropout=0.5, bidirectional=True).double(), torch.randn(5, 6, 4).double()
    packed = nn.utils.rnn.pack_padded_sequence(x, torch.full([6], 5, device="cpu"))
    expected = layers.eval()(x)[0]
    layers.train()(packed)  # this makes cuDNN's state
    with leading(devices=devices) as session:
        layers(packed)
        with counting_host_waits() as waits:
            dropped = layers(x)[0]
            dropped.sum().backward()
            layers(packed)
        assert not waits
        steady = layers.eval()(x)[0]
        assert is_split(dropped) and is_split(steady) and not session.tally.gathers
        assert_same(steady, expected)
        assert not torch.allclose(dropped, steady, atol=1e-3)


def test_sharded_recurrent_weights_reach_cudnn_whole(devices):
    def trained():
        torch.manual_seed(0)
        layer = nn.LSTM(64, 64).double()
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            (output := layer(torch.randn(3, 4, 64).double())[0]).square().sum().backward()
            optimizer.step()
        return output, layer

    expected = trained()[1]
    with leading(devices=devices) as session, sharding(session, devices):
        output, layer = trained()
        assert is_split(output) and layer.weight_hh_l0.split_storage.parts[0].numel() < layer.weight_hh_l0.numel()
        assert_same(list(layer.parameters()), list(expected.parameters()))


def test_a_pending_half_precision_sum_takes_under_four_bytes_a_weight(devices):
    model, held = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(8))).bfloat16(), []
    x = torch.randn(4, 1024).bfloat16().requires_grad_()
    x.register_hook(lambda _: held.append(torch.cuda.memory_allocated()))
    with leading(devices=devices):
        before = torch.cuda.memory_allocated()
        model(x).sum().backward()
    assert 2 < (held[0] - before) / (8 * 1024**2) < 4  # DDP holds a gradient and its bucket


def test_rms_norm_is_split_as_the_one_kernel_that_it_is_on_a_card(devices):
    norm, x = nn.RMSNorm(16).double(), torch.randn(6, 16).double()
    expected = norm(x), *torch.autograd.grad(norm(x).sin().sum(), norm.weight)
    with leading(devices=devices) as session:
        result = norm(split(x))
        gradient = torch.autograd.grad(result.sin().sum(), norm.weight)
        assert is_split(result) and not session.tally.gathers
        assert_same((result, *gradient), expected)


def test_a_gather_needs_no_second_buffer(devices):
    with leading(devices=devices):
        rows = split(torch.ones(6, 1 << 14))
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        rows.data_ptr()
    assert torch.cuda.max_memory_allocated() - before == rows.nbytes


def test_an_index_that_counts_the_rows_is_known_without_a_wait_until_it_is_written(devices):
    x, labels = torch.randn(6, 300), torch.randint(300, [6])
    with leading(devices=devices) as session, mock.patch.object(devices.mirrors, "are_checked", False):
        rows, index = split(x), torch.arange(6)
        with counting_host_waits() as waits:
            picked = rows[index, labels]
        assert is_split(picked) and not waits and not session.tally.gathers
        index.data[:2] = 3
        assert_same((picked, rows[index, labels]), (x[torch.arange(6), labels], x[index, labels]))


def test_parts_sums_and_gathers_are_safe_on_a_second_stream(devices):
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    with leading(devices=devices):
        rows = split(torch.ones(6)) * 2
        side.wait_stream(main)
        with side:
            doubled, total = rows * 2, rows.sum()
            doubled.cumsum(0)  # gathered here
        del rows  # as autograd does, whose own `record_stream` finds only the wrapper
        assert (total.item(), doubled.tolist()) == (12, [4] * 6)
    torch.cuda.synchronize()


PRECISIONS = {"fp32": None, "fp16": torch.float16, "bf16": torch.bfloat16}
# CLIP compares all rows, `stft`'s backward writes into a whole tensor, and the others read values on the host.
GATHERING = {"clip", "ddsp_synthesiser", "llama_generate", *(build.__name__ for build in IRREGULAR)}
BY_INDEX = {"mixture_of_experts", "graph_network"}

QUICK = [build for build in MOSTLY_SPLIT if build.__name__ in ("llama", "resnet", "lstm", "sequence_first_transformer")]


def steps(count, build, dtype):
    """The first step's gradients, and what the last waited for and gathered."""
    torch.manual_seed(0)
    model, loss_of_batch = build()
    optimizer, gradients = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9), []
    for _ in range(count):
        gathers = Session.current.tally.gathers if Session.current else Counter()
        before = gathers.copy()
        with counting_host_waits() as waits:
            optimizer.zero_grad()
            with torch.autocast("cuda", dtype, enabled=dtype is not None):
                loss = loss_of_batch()
            loss.backward()
            optimizer.step()
        gradients.append(
            torch.cat(plain([each.grad.flatten() for each in model.parameters() if each.grad is not None]))
        )
    return gradients[0].double(), waits, gathers - before


@pytest.mark.usefixtures("_unchecked_mirrors")
@pytest.mark.parametrize(
    ("devices", "precision", "build"),
    [
        pytest.param(count, precision, build, marks=[pytest.mark.slow] * (precision != "bf16" or build not in QUICK))
        for count, precision in [(2, "bf16"), (2, "fp16"), (3, "fp32")]
        for build in MOSTLY_SPLIT + IRREGULAR
    ],
    indirect=["devices"],
    scope="module",
)
def test_a_model_has_one_cards_gradients_and_waits_and_gathers_no_activation(build, precision, devices):
    dtype = PRECISIONS[precision]
    # Of the two, only an H200 prefers cuDNN's attention.
    with mock.patch.object(Machine.current, "properties", Properties(major=9 if precision == "bf16" else 8)):
        expected, own_waits, _ = steps(2, build, dtype)
        with leading(devices=devices):
            actual = steps(1, build, dtype)[0]
        with leading(devices=devices):
            _, waits, gathers = steps(3, build, dtype)  # the first two learn the axes, and verify the followers
            report = abreast.explain()
        if (difference := (actual - expected).norm()) > (
            10 * torch.finfo(dtype).eps if dtype else 1e-4
        ) * expected.norm():
            # Rounding has tipped a ReLU. It may do as much here as it does on one card.
            assert dtype and difference <= (steps(1, build, None)[0] - expected).norm() * 2
    assert report.split_share > 0.5 or Reason.ALL_ROWS.value in str(report), report
    # Where rows are picked by index, the lead reads which of them must travel.
    reading = {line for line, what in waits if what == "aten._unique2"} if build.__name__ in BY_INDEX else set()
    assert {line for line, _ in waits} - reading <= {line for line, _ in own_waits}
    if build.__name__ not in GATHERING:
        assert not gathers, gathers
        assert waits.total() <= own_waits.total()
