"""One contender of `host_traffic.py`, on the stand-in: `host_traffic_contender.py TASK PLACEMENT [BUDGET]`.

It prints its figures as JSON. With the placement `plain` it is an ordinary script for one card, and abreast runs that.
"""

import json
import os
import sys

import torch
from stand_in.counts import counting
from transformers import LlamaConfig, LlamaForCausalLM

SIZES = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 12}
WORDS, BATCH, LENGTH = 4096, 2, 128
STEPS = 4  # the last is counted


def plain(model, budget):
    return model.to("cuda")


def cpu_offload(model, budget):
    import accelerate

    return accelerate.cpu_offload(model, torch.device("cuda"))


def dispatch_model(model, budget):
    import accelerate

    blocks = [type(model.model.layers[0]).__name__]
    places = accelerate.infer_auto_device_map(model, {0: budget, "cpu": "1000GiB"}, no_split_module_classes=blocks)
    return accelerate.dispatch_model(model, places)


def fully_shard(model, budget):
    import torch.distributed as dist
    from torch.distributed import fsdp

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    for module in (*model.model.layers, model):
        fsdp.fully_shard(module, offload_policy=fsdp.CPUOffloadPolicy())
    return model


PLACEMENTS = {each.__name__: each for each in (plain, cpu_offload, dispatch_model, fully_shard)}


def main(task, placement, budget="0"):
    is_training = task == "training"
    model = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, use_cache=False, **SIZES)).train(is_training)
    weights = sum(each.nbytes for each in model.parameters())
    model = PLACEMENTS[placement](model, int(budget))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4) if is_training else None
    tokens = torch.randint(WORDS, (BATCH, LENGTH)).to("cuda")
    for step in range(STEPS):
        with counting() as counts, torch.set_grad_enabled(is_training):
            output = model(input_ids=tokens, labels=tokens if is_training else None)
            if step == 0:
                first_forward = torch.cuda.max_memory_allocated()
            if is_training:
                output.loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            del output
            torch.cuda.synchronize()
    figures = {
        "weights": weights,
        "first_forward": first_forward,
        "to_card": counts.bytes_to_card,
        "to_host": counts.bytes_to_host,
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
    }
    print(json.dumps(figures), flush=True)
    os._exit(0)  # autograd's thread for the card sometimes aborts a Python that is shutting down


if __name__ == "__main__":
    main(*sys.argv[1:])
