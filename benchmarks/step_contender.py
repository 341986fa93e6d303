"""One process of one contender in `step_time.py`. A step is bf16 autocast, clipping and fused AdamW."""

import contextlib
import functools
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from step_workloads import UNTUNED, WORKLOADS
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

import abreast
from abreast._split.session import Session

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from stand_in.counts import counting

Batches = Sequence[Sequence[Tensor]]
MOST_SECONDS_TO_SETTLE = 900
_STEPS_TO_SETTLE = 20


class Settling:
    """Follows a run under `auto` from its start, beside the time that its steps would have taken with no replay."""

    def __init__(self, steps_to_settle: int) -> None:
        self._counts: deque[tuple[int, int]] = deque([(0, 0)], maxlen=steps_to_settle + 1)
        self._slow_seconds: deque[float] = deque(maxlen=15)  # of the latest steps that were not replayed
        self._start = self._latest = time.perf_counter()
        self._without_replay = 0.0
        self.seconds = self.seconds_behind = 0.0  # the second is while a run that ended would be a tenth slower

    def is_over_after_step(self) -> bool:
        """Whether nearly all of the latest steps were replayed, and the run has caught up."""
        assert Session.current is not None
        tally, now = Session.current.tally, time.perf_counter()
        step_seconds, self._latest, self.seconds = now - self._latest, now, now - self._start
        if tally.replayed_work == self._counts[-1][0] or not self._slow_seconds:
            self._slow_seconds.append(step_seconds)
        usual = statistics.median(self._slow_seconds)  # a step that takes twice as long has traced or checked
        self._without_replay += statistics.fmean(each for each in self._slow_seconds if each < 2 * usual)
        is_behind = self.seconds > 1.1 * self._without_replay
        self.seconds_behind += step_seconds * (is_behind and tally.replayed_work > 0)

        self._counts.append((tally.replayed_work, tally.work or tally.called_work))
        (replayed_before, work_before), (replayed, work) = self._counts[0], self._counts[-1]
        is_replayed = len(self._counts) == self._counts.maxlen and replayed - replayed_before >= 0.98 * (
            work - work_before
        )
        return (is_replayed and not is_behind) or self.seconds > MOST_SECONDS_TO_SETTLE


class Turns:
    """After each step of an optimizer, whoever's loop it is in: waits until this contender is given its turn."""

    def __init__(self, address: str, steps_to_settle: int) -> None:
        self._driver = Client(address)
        self._steps_to_settle = steps_to_settle
        self._turns = self._take_turns()

    def after_step(self, *_: object) -> None:
        next(self._turns)

    def _take_turns(self) -> Iterator[None]:
        steps, settling = self._driver.recv(), Settling(self._steps_to_settle)
        while self._steps_to_settle:
            yield
            if settling.is_over_after_step():
                break
        figures: dict[str, Any] = {"settling": settling.seconds, "behind": settling.seconds_behind}
        while steps:
            start = time.perf_counter()
            for _ in range(steps):
                yield
            self._driver.send((time.perf_counter() - start, steps))
            steps = self._driver.recv()
        assert Session.current is None or Session.current.devices.count == 1 or abreast.explain().split_share > 0.9
        if "LD_PRELOAD" in os.environ:
            with counting() as counts:
                yield
            figures |= vars(counts)
        self._driver.send(figures | {"bytes": torch.cuda.max_memory_allocated()})
        raise SystemExit


def step_of(model: nn.Module, *, fused: bool = True, scaled: bool = False) -> Callable[..., float]:
    """The result takes a batch. `scaled` is float16 with a GradScaler, in place of bfloat16."""
    weights = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-4, fused=fused, foreach=not fused)
    scaler = torch.amp.GradScaler(enabled=scaled)

    def step(*batch: Tensor) -> float:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16 if scaled else torch.bfloat16):
            loss = model(*batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(weights, 1.0)
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return step


def in_own_loop(model: nn.Module, batches: Batches, kind: str) -> None:
    model.cuda()
    if kind.startswith("ddp"):
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if kind == "fsdp2":
        _shard_layers(model)
    if kind == "parallelize":
        abreast.parallelize(model)
    if kind == "ddp-graphs":
        model.compile(mode="reduce-overhead")
    step = step_of(model)
    for batch in itertools.cycle([[each.cuda() for each in batch] for batch in batches]):
        step(*batch)


def _shard_layers(model: nn.Module) -> None:
    """As FSDP2's guide has it: each member of a list of layers, and then the whole."""
    from torch.distributed.fsdp import fully_shard

    def shard_within(module: nn.Module) -> None:
        for child in module.children():
            (fully_shard if isinstance(module, nn.ModuleList | nn.Sequential) else shard_within)(child)

    shard_within(model)
    fully_shard(model)


def in_trainer(model: nn.Module, batches: Batches, kind: str) -> None:
    from transformers import Trainer, TrainingArguments

    class ByName(nn.Sequential):
        def forward(self, batch: list[Tensor]) -> dict[str, Tensor]:
            return {"loss": self[0](*batch)}

    class Rows(Trainer):
        def get_train_dataloader(self) -> Any:
            return DataLoader([{"batch": list(each)} for each in batches] * 1000, None)

    options = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "report_to": []}
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, bf16=True, max_steps=10**9, ddp_find_unused_parameters=False, **options)
        Rows(ByName(model), arguments).train()


def in_lightning(model: nn.Module, batches: Batches, kind: str) -> None:
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: list[Tensor]) -> Tensor:
            return self.model(*batch)

        def configure_optimizers(self) -> Any:  # Lightning cannot clip for a fused one
            return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 1e-4, fused=True)

    ranks = int(os.environ.get("WORLD_SIZE", 1))
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "max_epochs": -1}
    options |= {"devices": ranks, "strategy": "ddp" if ranks > 1 else "auto", "use_distributed_sampler": False}
    trainer = lightning.Trainer(precision="bf16-mixed", enable_model_summary=False, **options)
    trainer.fit(Task(), DataLoader(list(batches) * 1000, None))


LOOPS = {"own": in_own_loop, "trainer": in_trainer, "lightning": in_lightning}


def main(kind: str, entry: str, ranks: int, address: str) -> None:
    """An entry is a workload's name, a loop's, and a number of lengths."""
    from contender import one_part

    workload, loop, lengths = entry.split(",")
    torch.manual_seed(0)
    model, batch = (WORKLOADS | UNTUNED)[workload]()
    if "RANK" in os.environ:
        torch.cuda.set_device(rank := int(os.environ["RANK"]))
        dist.init_process_group("nccl")
        # The stand-in moves no values, which a check of the ranks' models needs, and so does Lightning's start.
        ddp, dist.broadcast_object_list = nn.parallel.DistributedDataParallel, lambda *_, **__: None
        ddp.__init__ = functools.partialmethod(ddp.__init__, init_sync=False)
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model) if kind == "ddp-sync" else model
        batch = tuple(each.chunk(ranks)[rank] for each in batch)
    batches = [batch, *([each[:, :-less].clone() for each in batch] for less in range(1, int(lengths)))]
    random.Random(0).shuffle(batches)
    replays = kind == "parallelize" or (kind == "abreast" and "--replay=never" not in sys.orig_argv)
    turns = Turns(address, max(_STEPS_TO_SETTLE, len(batches)) * replays)
    register_optimizer_step_post_hook(turns.after_step)
    with one_part() if kind == "one-part" else contextlib.nullcontext():
        LOOPS[loop](model, batches, kind)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[5]), sys.argv[6])
