"""A training step's time on the stand-in for CUDA, where kernels take none and so all of it is the host's.

It needs a CUDA build of torch. A step is bf16 autocast, clipping and fused AdamW. With --card it runs on a real card.
"""

import argparse
import contextlib
import os
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Client
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from race import Contender, Track, race, ratios
from torch import Tensor, nn
from workloads import LowRank, WithLabels, Workload, bottlenecks

import abreast

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import stand_in
from stand_in.counts import counting


def resnet50() -> Workload:
    return Workload(bottlenecks(64, (3, 4, 6, 3)), (torch.randn(16, 3, 64, 64), torch.randint(1000, (16,))))


def gpt2() -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_embd=128, n_head=2, use_cache=False))
    return Workload(WithLabels(model), (torch.randint(1000, (8, 128)),))


def lora_llama() -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(hidden_size=128, intermediate_size=256, num_attention_heads=2, use_cache=False)
    model = LlamaForCausalLM(config).requires_grad_(False)
    for attention in (layer.self_attn for layer in model.model.layers):
        attention.q_proj, attention.v_proj = LowRank(attention.q_proj, 8), LowRank(attention.v_proj, 8)
    return Workload(WithLabels(model), (torch.randint(1000, (8, 128)),))


def unet() -> Workload:
    from diffusers import UNet2DModel

    class Denoiser(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.unet = UNet2DModel(block_out_channels=(32, 64, 64, 128))

        def forward(self, images: Tensor, timesteps: Tensor) -> Tensor:
            return F.mse_loss(self.unet(images, timesteps).sample.float(), images)

    return Workload(Denoiser(), (torch.randn(8, 3, 32, 32), torch.randint(1000, (8,))))


WORKLOADS = {each.__name__: each for each in (resnet50, gpt2, lora_llama, unet)}


def step_of(model: nn.Module, batch: list[Tensor], *, fused: bool = True, scaled: bool = False) -> Callable[[], float]:
    """`scaled` is float16 with a GradScaler, in place of bfloat16."""
    weights = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-4, fused=fused, foreach=not fused)
    scaler = torch.amp.GradScaler(enabled=scaled)

    def step() -> float:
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


def contend(contender: str, workload: str, ranks: int, address: str) -> None:
    from contender import one_part

    torch.manual_seed(0)
    model, batch = WORKLOADS[workload]()
    if contender.startswith("ddp"):
        torch.cuda.set_device(rank := int(os.environ["RANK"]))
        dist.init_process_group("nccl")
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model) if contender == "ddp-sync" else model
        model = nn.parallel.DistributedDataParallel(model.cuda(), gradient_as_bucket_view=True, init_sync=False)
        batch = tuple(each.chunk(ranks)[rank] for each in batch)
    step = step_of(model.cuda(), [each.cuda() for each in batch])
    with Client(address) as driver, one_part() if contender == "one-part" else contextlib.nullcontext():
        while steps := driver.recv():
            start = time.perf_counter()
            for _ in range(steps):
                step()
            driver.send((time.perf_counter() - start, steps))
        if contender in ("abreast", "one-part"):
            assert abreast.explain().split_share > 0.9
        with counting() if "LD_PRELOAD" in os.environ else contextlib.nullcontext(argparse.Namespace()) as counts:
            step()
        driver.send(vars(counts))
    if dist.is_initialized():
        dist.destroy_process_group()


def on_stand_in(workloads: list[str], ranks: int, rounds: int) -> None:
    if not stand_in.is_possible():
        raise SystemExit("The stand-in needs a build of torch for CUDA 13.")
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update(stand_in.environment(cards=ranks))
    print(f"{ranks} ranks on the stand-in, torch {torch.__version__}\n")
    print("| Model | DDP, ms | abreast, ms | Ratio (quartiles) | Collectives | Bytes broadcast |\n" + "|---" * 6 + "|")
    for workload in workloads:
        peers = ["ddp", "ddp-sync"] if workload == "resnet50" else ["ddp"]
        done = race([*peers, "abreast"], workload, Track("cuda", "bf16", ranks), rounds, "step_time.py")
        counts = done["abreast"].figures[0]
        for peer in peers:
            title = workload + ", DDP with SyncBatchNorm" * (peer == "ddp-sync")
            _print_row(title, done[peer], done["abreast"], counts["collectives"], f"{counts['broadcast_bytes']:,}")


def on_card(workloads: list[str], rounds: int) -> None:
    """One card cannot show the speed of two ranks. It shows what split tensors cost, with every row in one part."""
    print("| Model | Plain, ms | In one part, ms | Ratio (quartiles) |\n" + "|---" * 4 + "|")
    for workload in workloads:
        _print_row(
            workload, *race(["one", "one-part"], workload, Track("cuda", "bf16", 1), rounds, "step_time.py").values()
        )


def _print_row(title: str, peer: Contender, ours: Contender, *others: object) -> None:
    low, middle, high = statistics.quantiles(ratios(ours, peer), method="inclusive")
    times = [f"{1e3 * statistics.median(each.times):.1f}" for each in (peer, ours)]
    print(
        "|", " | ".join(map(str, [title, *times, f"{middle:.2f} ({low:.2f} to {high:.2f})", *others])), "|", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("-n", type=int, default=2, help="ranks (default: 2)")
    parser.add_argument("--rounds", type=int, default=8, help="turns that each contender takes (default: 8)")
    parser.add_argument("--card", action="store_true", help="on one real card, beside the plain step")
    options = parser.parse_args()
    if options.card:
        on_card(options.workloads, options.rounds)
    else:
        on_stand_in(options.workloads, options.n, options.rounds)


if __name__ == "__main__":
    contend(sys.argv[1], sys.argv[2], int(sys.argv[5]), sys.argv[6]) if sys.argv[3:4] == ["cuda"] else main()
