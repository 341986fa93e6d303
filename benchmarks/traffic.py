"""Bytes that each rank sends in a step, under hand-written DDP and under abreast, on the CPU. It needs Linux.

Sockets are counted by the kernel. Shared memory is counted by abreast, once for each rank that reads a byte.
"""

import argparse
import contextlib
import os
import socket
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from once import figures_of, hand_in
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset
from workloads import WORDS, Classifier, LanguageModel, Workload

from abreast._split.session import Session

WARM_UP_STEPS, STEPS = 3, 16  # ranks compare their weights once in 16 steps
ROWS = 4  # of each rank
_BYTES_SENT = struct.Struct("200xQQ")  # in the kernel's `tcp_info`: all that it sent, and how much of that twice


class Case(NamedTuple):
    make: Callable[[int], Workload]
    passes: int = 1  # backward passes in a step
    is_loaded: bool = False


def mlp(rows: int) -> Workload:
    layers = [layer for _ in range(2) for layer in (nn.Linear(1024, 1024), nn.ReLU())]
    return Workload(Classifier(*layers, nn.Linear(1024, 10)), (torch.randn(rows, 1024), torch.randint(10, (rows,))))


def transformer(rows: int) -> Workload:
    return Workload(LanguageModel(64, 8), tuple(torch.randint(WORDS, (2, rows, 8))))


def batch_norm(rows: int) -> Workload:
    layers = [nn.Conv2d(3, 64, 8, 8)]
    layers += [layer for _ in range(8) for layer in (nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1))]
    model = Classifier(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    return Workload(model, (torch.randn(rows, 3, 32, 32), torch.randint(10, (rows,))))


CASES = {
    "MLP": Case(mlp),
    "MLP, 4 passes a step": Case(mlp, passes=4),
    "transformer": Case(transformer),
    "BatchNorm, from a DataLoader": Case(batch_norm, is_loaded=True),
}


def sent_bytes() -> int:
    total = Session.current.devices.shared_bytes if Session.current else 0
    for name in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if str(name.readlink()).startswith("socket:"):
                with socket.socket(fileno=os.dup(int(name.name))) as own:
                    sent, again = _BYTES_SENT.unpack(
                        own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_SENT.size)
                    )
                    total += sent - again
    return total


def collectives() -> int:
    ranks = Session.current and Session.current.devices
    return ranks.ledger.latest(ranks.rank) if ranks else 0


def count(case: Case, ranks: int) -> dict[str, float]:
    torch.manual_seed(0)
    model, batch = case.make(ROWS * ranks)
    figures = {"batch": sum(tensor.nbytes for tensor in batch) * case.passes}
    figures["weights"] = sum(weight.nbytes for weight in model.parameters())
    if dist.is_initialized():
        model = DistributedDataParallel(model)
        batch = [tensor.chunk(ranks)[dist.get_rank()] for tensor in batch]
    batches: Iterator = iter([batch] * (WARM_UP_STEPS + STEPS) * case.passes)
    if case.is_loaded:
        examples = TensorDataset(*(torch.cat([tensor] * (WARM_UP_STEPS + STEPS)) for tensor in batch))
        batches = iter(DataLoader(examples, len(batch[0]), num_workers=0 if dist.is_initialized() else ranks))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for step in range(WARM_UP_STEPS + STEPS):
        if step == WARM_UP_STEPS:
            before = sent_bytes(), collectives()
        optimizer.zero_grad()
        for left in reversed(range(case.passes)):
            with model.no_sync() if left and dist.is_initialized() else contextlib.nullcontext():
                loss = model(*next(batches))
                loss.backward()
        optimizer.step()
        loss.item()
    return figures | {"sent": (sent_bytes() - before[0]) / STEPS, "collectives": (collectives() - before[1]) / STEPS}


def train(contender: str, ranks: int) -> None:
    if contender == "ddp":
        dist.init_process_group("gloo")
    if contender == "sockets":  # as between machines
        Session.current.devices._mailbox = Session.current.devices._board = None
    hand_in({title: count(case, ranks) for title, case in CASES.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", type=int, nargs="+", default=[2, 4, 8], help="numbers of ranks (default: 2 4 8)")
    print("KiB a step, of the rank that sends most. A ratio is to DDP's bytes plus the batch's.\n")
    heads = ["case", "ranks", "weights", "batch", "DDP", "abreast", "ratio", "on sockets alone", "ratio", "collectives"]
    print("|", " | ".join([*heads, "with --shard"]), "|\n" + "|---" * (len(heads) + 1) + "|")
    for ranks in parser.parse_args().n:
        runs = {"ddp": "ddp", "shared": "abreast", "sockets": "abreast", "shard": "abreast --shard"}
        done = {name: figures_of(runs[name], ranks, [__file__, "train", name, ranks]) for name in runs}
        for title in CASES:
            sent = {name: max(rank[title]["sent"] for rank in done[name]) / 1024 for name in runs}
            ours = done["shared"][0][title]
            cells = [
                title,
                ranks,
                *(f"{each:.0f}" for each in (ours["weights"] / 1024, ours["batch"] / 1024, sent["ddp"])),
            ]
            for name in ("shared", "sockets"):
                cells += [f"{sent[name]:.0f}", f"{sent[name] / (sent['ddp'] + ours['batch'] / 1024):.3f}"]
            print("|", " | ".join(map(str, cells)), f"| {ours['collectives']:.1f} | {sent['shard']:.0f} |", flush=True)


if __name__ == "__main__":
    train(sys.argv[2], int(sys.argv[3])) if sys.argv[1:2] == ["train"] else main()
