"""A script that insists on torch.distributed computes what it would as the only rank of a real group, and is split."""

import contextlib
import copy
import os
import subprocess
import sys
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn
from support import ON_CPU, assert_same, leading, replaying, run_command, run_script, splitting, write_script
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import abreast
from abreast._base.errors import UsageError
from abreast._base.patching import patched
from abreast._run.world_of_one import world_of_one
from abreast._split.tensor import is_split

pytestmark = pytest.mark.usefixtures("float64")


@contextlib.contextmanager
def in_group(backend, **options):
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"), patched(sys, excepthook=sys.excepthook):
        dist.init_process_group(backend, **options)
        try:
            yield
        finally:
            dist.destroy_process_group()


def in_real_group(function):
    torch.manual_seed(0)
    with in_group("gloo", store=dist.HashStore(), rank=0, world_size=1):
        return function()


def in_world_of_one(function):
    torch.manual_seed(0)
    with world_of_one(), in_group("nccl"):
        return function()


FUNCTIONAL = torch.ops._c10d_functional
COLLECTIVES = {
    "all_reduce": lambda out, x: dist.all_reduce(out.copy_(x), dist.ReduceOp.MAX),
    "broadcast": lambda out, x: dist.broadcast(out.copy_(x), 0),
    "reduce": lambda out, x: dist.reduce(out.copy_(x), 0),
    "all_gather": lambda out, x: dist.all_gather([out], x),
    "all_gather_into_tensor": lambda out, x: dist.all_gather_into_tensor(out, x),
    "reduce_scatter_tensor": lambda out, x: dist.reduce_scatter_tensor(out, x),
    "gather": lambda out, x: dist.gather(x, [out]),
    "scatter": lambda out, x: dist.scatter(out, [x]),
    "all_to_all_single": lambda out, x: dist.all_to_all_single(out, x),
    "in a new group": lambda out, x: dist.all_gather([out], x, dist.new_group([0], backend="gloo")),
    "as compiled": lambda out, x: out.copy_(
        FUNCTIONAL.wait_tensor(FUNCTIONAL.all_reduce(x, "sum", dist.group.WORLD.group_name))
    ),
    "by its future": lambda out, x: out.copy_(dist.all_reduce(x, async_op=True).get_future().wait()[0]),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collective_gives_one_ranks_result_and_gathers_nothing(name, mode):
    def results():
        x = torch.randn(6, 4)
        with mode():
            given = x, nn.Linear(4, 4)(x)
            outputs = list(map(torch.zeros_like, given))
            for out, each in zip(outputs, given, strict=True):
                COLLECTIVES[name](out, each)
        return outputs

    expected = in_real_group(results)
    with splitting():
        actual = in_world_of_one(results)
        assert is_split(actual[1]) and not abreast.explain().gathers
    assert_same(actual, expected)


def test_the_group_has_the_name_that_was_asked_for_and_no_socket():
    def look():
        dist.barrier()
        dist.all_gather_object(gathered := [None], {"step": 1})
        dist.new_group(backend="gloo")
        place = dist.get_rank(), dist.get_world_size(), os.environ["LOCAL_RANK"]
        return dist.get_backend(), place, gathered, len(psutil.Process().net_connections())

    sockets = len(psutil.Process().net_connections())
    assert in_world_of_one(look) == ("nccl", (0, 1, "0"), [{"step": 1}], sockets)


@pytest.mark.parametrize("options", [{"init_method": "tcp://127.0.0.1:1"}, {"store": dist.HashStore()}, {}])
def test_a_script_that_gives_its_rank_still_finds_no_launcher(options):
    with world_of_one(), in_group("gloo", rank=0, world_size=1, **options):
        assert "RANK" not in os.environ


def test_what_needs_another_rank_is_refused():
    with world_of_one(), mock.patch.dict(os.environ, RANK="0", WORLD_SIZE="4"), pytest.raises(UsageError, match="4"):
        dist.init_process_group("nccl")
    with pytest.raises(UsageError, match="send, recv"):
        in_world_of_one(lambda: dist.irecv(torch.ones(1), 0))


def trained(prepare=lambda ddp: None, **options):
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8))
    model = DistributedDataParallel(net, **options)
    prepare(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for step in range(6):
        with contextlib.nullcontext() if step % 2 or options.get("static_graph") else model.no_sync():
            (features,) = dist.nn.all_gather(model(torch.randn(6, 4)))
            features.square().mean().backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict(), copy.deepcopy(model).eval()(torch.ones(2, 4))


@pytest.mark.parametrize("session", [leading, replaying])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"find_unused_parameters": True, "gradient_as_bucket_view": True},
        {"static_graph": True},
        {"prepare": lambda ddp: ddp.register_comm_hook(None, fp16_compress_hook)},
    ],
    ids=lambda options: next(iter(options), "plain"),
)
def test_ddp_trains_as_on_one_rank(options, session):
    with mock.patch.object(dist.nn, "all_gather", lambda x: [x]):  # gloo cannot differentiate it
        expected = in_real_group(lambda: trained(**options))
    with session():
        actual = in_world_of_one(lambda: trained(**options))
        report = abreast.explain()
        assert_same(actual, expected)
    assert report.split_share == 1 and not report.gathers
    assert (report.replayed_share > 0) == (session is replaying)


FOR_TORCHRUN = """
    import os, torch, torch.distributed as dist
    from torch import nn
    from torch.utils.data import DataLoader, DistributedSampler

    card = int(os.environ["LOCAL_RANK"])
    has_card = torch.cuda.is_available()
    device = torch.device("cuda", card) if has_card else torch.device("cpu")
    dist.init_process_group("nccl" if has_card else "gloo", device_id=device if has_card else None)
    torch.manual_seed(dist.get_rank())
    net = nn.Sequential(nn.Linear(128, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 1)).double()
    if has_card:
        torch.cuda.set_device(card)
        net = nn.SyncBatchNorm.convert_sync_batchnorm(net)
    model = nn.parallel.DistributedDataParallel(net.to(device), [card] if has_card else None)
    optimizer, data = torch.optim.SGD(model.parameters(), 0.01), torch.randn(48, 128).double()
    for x in DataLoader(data, 8, sampler=DistributedSampler(data)):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        dist.all_reduce(loss := loss.detach(), dist.ReduceOp.SUM)
    dist.barrier()
    print(f"{loss.item() / dist.get_world_size():.9f}")
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def under_torchrun(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    command = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    options = {"cwd": folder, "env": {**ON_CPU, "GLOO_SOCKET_IFNAME": "lo"}, "text": True}
    return subprocess.check_output([*command, "--local-addr=127.0.0.1", write_script(folder, FOR_TORCHRUN)], **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    ["", "--simulate", "--simulate --replay always", "--shard", "--simulate --memory 3MiB", "--one-process --simulate"],
)
def test_the_command_prints_what_torchrun_does(tmp_path, under_torchrun, flags):
    done = run_script(tmp_path, FOR_TORCHRUN, "--torchrun", *flags.split())
    assert done.stdout == under_torchrun, done.stderr
    assert done.stderr.count("Its batch is the global one") == 1
    assert "100% of the work was split" in done.stderr and "Nothing was gathered" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("verify --simulate", "Verdict: same. The difference is within rounding, with 100% of the work split"),
        ("plan --gpu a10g -n 2", "Fits on"),
        ("check", "100% of the work"),
    ],
)
def test_the_tools_take_it_too_and_name_the_flag_without_it(tmp_path, command, words):
    script = write_script(tmp_path, FOR_TORCHRUN)
    without = run_command(tmp_path, *command.split(), script)
    assert without.returncode == 2 and "put --torchrun before its name" in without.stdout + without.stderr
    done = run_command(tmp_path, *command.split(), "--torchrun", script)
    assert done.returncode == 0 and words in done.stdout, done.stdout + done.stderr


def test_a_script_that_only_looks_for_a_launcher_finds_none_and_its_error_names_the_flag(tmp_path):
    source = """
        import os, torch
        print(torch.distributed.is_initialized(), "RANK" in os.environ)
        assert "WORLD_SIZE" in os.environ
    """
    done = run_script(tmp_path, source, "-n", 1)
    assert done.stdout == "False False\n"
    assert done.stderr.endswith("put --torchrun before its name.\n")
