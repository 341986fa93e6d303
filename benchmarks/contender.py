"""One process of one contender. It trains a workload for as many steps as it is told to, when it is told to."""

import contextlib
import os
import resource
import sys
import time
from multiprocessing.connection import Client

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import WORKLOADS

import abreast


class OperatorCount(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        return op(*args, **(kwargs or {}))


def peak_bytes(on_card: bool) -> int:
    if on_card:
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def one_part() -> contextlib.AbstractContextManager[object]:
    """All of abreast's work on the host, with every row on one device."""
    from abreast._devices.one_process import OneProcess
    from abreast._split.session import Session

    return Session(OneProcess(1)).active()


def main(contender: str, workload: str, device: str, ranks: int, address: str) -> None:
    on_card = device == "cuda"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if contender == "DDP":
        if on_card:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if on_card else "gloo")
    model, batch = WORKLOADS[workload](on_card, ranks)
    torch.optim.SGD(model.parameters())  # the first optimizer imports much of torch, which is not training's memory
    before = peak_bytes(on_card) - (0 if on_card else sum(weight.nbytes for weight in model.parameters()))
    model.to(device)
    if contender == "DDP":
        model = DistributedDataParallel(model)
        batch = tuple(tensor.chunk(ranks)[dist.get_rank()].clone() for tensor in batch)
    batch = tuple(tensor.to(device) for tensor in batch)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def timed(steps: int) -> float:
        start = time.clock_gettime(time.CLOCK_MONOTONIC)  # under abreast, `perf_counter` is the lead's on every rank
        for _ in range(steps):
            optimizer.zero_grad()
            loss = model(*batch)
            loss.backward()
            optimizer.step()
            loss.item()
        return (time.clock_gettime(time.CLOCK_MONOTONIC) - start) / steps

    with Client(address) as driver, one_part() if contender == "one part" else contextlib.nullcontext():
        while steps := driver.recv():
            driver.send(timed(steps))
        figures = {"bytes": peak_bytes(on_card) - before, "split": abreast.explain().split_share}
        if contender == "one device":
            with OperatorCount() as operators:
                model(*batch).backward()
            figures["operators"] = operators.count
        driver.send(figures)
    if contender == "DDP":
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:4], int(sys.argv[4]), sys.argv[5])
