"""Steps that are counted on the stand-in. Run as a script, this prints all counts, so one job serves many tests."""

import contextlib
import functools
import json
import os
import signal
import sys
import threading

import torch
import torch.nn.functional as F
from step_contender import step_of
from step_workloads import WORKLOADS
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import abreast
from abreast._ops.generators import default_generator
from abreast._replay.replay import replaying_all
from abreast._split.session import Session
from abreast._split.tally import Reason
from stand_in.counts import counting

SCENARIOS = {}


def scenario(function):
    return SCENARIOS.setdefault(function.__name__, function)


def steady(step, model):
    """The counts of a step once the first are over."""
    for _ in range(4):
        step()
    tally = Session.current.tally
    gathers, split, whole = tally.gathers.total(), tally.split_work, tally.whole_total
    earlier = tally.whole_work.copy()
    with counting() as counts:
        step()
    return {
        **vars(counts),
        "weight_bytes": sum(each.nbytes for each in model.parameters()),
        "gathers": tally.gathers.total() - gathers,
        "has_run_all_rows": any(why.reason is Reason.ALL_ROWS for _, why in tally.whole_work - earlier),
        "is_split": tally.split_work > split and tally.whole_total - whole <= (tally.split_work - split) / 100,
    }


def training(model, loss_of, **options):
    optimizer = torch.optim.AdamW(model.cuda().parameters(), **options)

    def step():
        optimizer.zero_grad()
        loss_of().backward()
        optimizer.step()

    return steady(step, model)


@scenario
def models():
    counts = {}
    for name, workload in WORKLOADS.items():
        for fused, scaled in [(True, False), (True, True), (False, True)]:
            model, batch = workload()
            step = functools.partial(step_of(model.cuda(), fused=fused, scaled=scaled), *map(torch.Tensor.cuda, batch))
            counts[f"{name} {fused} {scaled}"] = steady(step, model)
    return counts


@scenario
def replayed_models():
    counts = {}
    for name in ("resnet50", "gpt2"):
        model, batch = WORKLOADS[name]()
        step = functools.partial(step_of(model.cuda()), *map(torch.Tensor.cuda, batch))
        with replaying_all(Session.current, "always"):
            counts[name] = steady(step, model)
    return counts


@scenario
def small_weights_under_autocast():
    """Biases are in a group of their own, as they are where they have no weight decay."""
    model, x = nn.Sequential(*(nn.Linear(16, 16) for _ in range(8))).cuda(), torch.zeros(8, 16).cuda()
    model[0].requires_grad_(False)
    groups = [{"params": [getattr(layer, name) for layer in model[1:]]} for name in ("weight", "bias")]
    optimizer = torch.optim.AdamW(groups, fused=True)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            model(x).float().square().mean().backward()
        optimizer.step()

    return steady(step, model)


@scenario
def weight_norm_with_a_fused_optimizer():
    model, x = nn.utils.parametrizations.weight_norm(nn.Linear(256, 256)), torch.zeros(8, 256).cuda()
    return training(model, lambda: model(x).square().mean(), fused=True)


def recurrent_decoder(dropout, is_mixed):
    model, x = nn.GRU(256, 256, 2, batch_first=True, dropout=dropout), torch.zeros(8, 1, 256).cuda()

    def loss_of():
        y, state = x, None
        with torch.autocast("cuda", enabled=is_mixed):
            for _ in range(20):
                y, state = model(y, state)
        return y.float().square().mean()

    return training(model, loss_of)


@scenario
def recurrent_decoders():
    return {f"{dropout} {mixed}": recurrent_decoder(dropout, mixed) for dropout in (0, 0.1) for mixed in (False, True)}


@scenario
def packed_sequences():
    model, x = nn.LSTM(256, 256, 2, dropout=0.1), torch.zeros(5, 4, 256).cuda()
    return training(model, lambda: model(nn.utils.rnn.pack_padded_sequence(x, [5, 4, 2, 1]))[0].data.square().mean())


@scenario
def offsets_after_dropout():
    """How far each kind moves the generator: on whole tensors, on split ones, and in the replay of a CUDA graph."""
    generator = default_generator(torch.device("cuda", 0))
    layer, x = nn.Linear(1024, 1024).cuda().half(), torch.zeros(8, 1001, 1024).cuda().half()
    kinds = {"dropout": F.dropout}
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        kinds[backend.name] = functools.partial(attend_with_dropout, backend)

    def moved_by(work):
        before = generator.get_offset()
        work()
        return generator.get_offset() - before

    moves = {name: [moved_by(lambda y=y, f=kind: f(y)) for y in (x, layer(x))] for name, kind in kinds.items()}

    model = nn.Sequential(layer, nn.Dropout(), nn.Linear(1024, 8).cuda().half(), nn.Dropout())
    slow = moved_by(lambda: model(x))
    with replaying_all(Session.current, "always"):
        moves["graph"] = [slow, [moved_by(lambda: model(x)) for _ in range(3)][-1]]
    assert abreast.explain().replayed_share
    return {"moves": moves, "seekable": list(Session.current.seekable_kernels.values())}


def attend_with_dropout(backend, x):
    heads = x.unflatten(2, (16, 64)).transpose(1, 2)
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1)


@scenario
def ctc():
    model, x, targets = nn.Linear(16, 16), torch.zeros(8, 20, 16).cuda(), torch.ones(8, 4, dtype=torch.long).cuda()
    return training(model, lambda: F.ctc_loss(model(x).log_softmax(2).transpose(0, 1), targets, [20] * 8, [4] * 8))


@contextlib.contextmanager
def followers_stopped():
    """Yields a function that lets them go on, and says whether they were still stopped. They wait for ten seconds."""
    processes, is_stopped = Session.current.devices.stream.crew.processes, threading.Lock()

    def go_on():
        if was_stopped := is_stopped.acquire(blocking=False):
            for process in processes:
                os.kill(process.pid, signal.SIGCONT)
        return was_stopped

    for process in processes:
        os.kill(process.pid, signal.SIGSTOP)
    (timer := threading.Timer(10, go_on)).start()
    yield go_on
    timer.cancel()


@scenario
def with_stopped_followers():
    """Whether the lead gets through forward, and through backward to the first layer, without hearing from anyone."""
    model = nn.Sequential(*(each for _ in range(4) for each in (nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)))).cuda()
    x, arrived = torch.zeros(8, 4, 2, 2).cuda(), []
    training(model, lambda: model(x).square().mean())
    model.zero_grad()
    with followers_stopped() as go_on:
        hidden = model[0](x)
        hidden.register_hook(lambda _: arrived.append(go_on()))
        model[1:](hidden).square().mean().backward()
    return arrived


@scenario
def instructions_of_batch_norm():
    """How many frames the lead writes for one layer, forward and backward."""
    writer, norm = Session.current.devices.stream.crew.instructions, nn.BatchNorm2d(4).cuda()
    x = nn.Conv2d(4, 4, 1).cuda()(torch.zeros(8, 4, 2, 2).cuda()).detach().requires_grad_()

    def frames(call):
        memory, start, size = writer.mapping
        place, result, count = writer.written, call(), 0
        while place < writer.written:
            at = start + place % size
            place, count = place + 8 + sum(memory[at : at + 8].cast("I")), count + 1
        return result, count

    for _ in range(2):
        y, forward = frames(lambda: norm(x))
        _, backward = frames(lambda y=y: torch.autograd.grad(y, [x, *norm.parameters()], y))
    return [forward, backward]


def captured(work):
    """As torch's manual says to: after a warm-up on a side stream."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            work()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph), counting() as counts:
        result = work()
    return graph, result, counts


@scenario
def own_cuda_graph():
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)).cuda()
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    x = nn.Linear(8, 64).cuda()(torch.zeros(8, 8).cuda()).detach()  # it is split, as a loader's batch is

    def step():
        optimizer.zero_grad()
        (y := model(x.mul_(2))).square().mean().backward()
        optimizer.step()
        return y.detach()

    graph, y, capture = captured(step)
    model(x)
    graph.replay()
    with counting() as after:
        is_split_again = type(model(x)) is not torch.Tensor
    return {
        "collectives": capture.collectives,
        "is_whole": type(y) is torch.Tensor,
        "sent_after_replay": after.broadcast_bytes >= model[0].weight.nbytes,
        "is_split_again": is_split_again,
        "report": str(abreast.explain()),
    }


@scenario
def graphed_callable():
    model, x = nn.Linear(64, 64).cuda(), torch.zeros(8, 64).cuda()
    head = nn.Linear(64, 64).cuda()
    graphed = torch.cuda.make_graphed_callables(model, (x.clone().requires_grad_(),))
    with counting() as counts:
        head(graphed(head(x))).square().mean().backward()
    return {"replays": counts.graph_launches, "captured": counts.captured_collectives}


@scenario
def peak_of_activations():
    model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(64))).cuda(), torch.zeros(1 << 16, 256).cuda()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    model(x).square().mean().backward()
    return (torch.cuda.max_memory_allocated() - before) / (64 * x.nbytes)


if __name__ == "__main__":
    print(json.dumps({name: SCENARIOS[name]() for name in sys.argv[1:] or SCENARIOS}))
