"""What dropout adds to a forward and backward on split tensors, beside plain PyTorch on one device's rows and on all.

Run it under `abreast run -n 2`, on the CPU, on cards or on the stand-in. Times are the least of several rounds.
"""

import time

import torch
import torch.nn.functional as F
from torch import nn

import abreast

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
CALLS, ROUNDS = 10, 7


def attention(x, p):
    heads = x.unflatten(2, (-1, 64)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=p).transpose(1, 2).flatten(2)


LAYERS = nn.LSTM(256, 256, 2, batch_first=True).to(DEVICE)


def recurrent(x, p):
    LAYERS.dropout = p
    return LAYERS(x.float())[0]


def elementwise(x, p):
    return F.dropout(x, p)


CASES = {
    "Dropout of 4,096 numbers": (elementwise, (8, 2, 256)),
    "Dropout of 8 million": (elementwise, (32, 1024, 256)),
    "Attention, 8 × 4 heads × 256 tokens": (attention, (8, 256, 256)),
    "LSTM of two layers, 8 × 16 tokens": (recurrent, (8, 16, 256)),
}


def seconds(kind, shape, p):
    stem, x = nn.Linear(8, shape[-1]).to(DEVICE, DTYPE), torch.ones(*shape[:-1], 8, device=DEVICE, dtype=DTYPE)
    calls, times = 1 if DEVICE == "cpu" and x.numel() > 2**16 else CALLS, []
    for _ in range(ROUNDS):
        start, y = time.perf_counter(), stem(x)
        for _ in range(calls):
            y = kind(y, p)
        (loss := y.sum()).backward()
        loss.item()
        times.append((time.perf_counter() - start) / calls)
    return min(times)


def main():
    devices = abreast.explain().devices
    print("| Milliseconds a call, with dropout (without) | Plain, one device's rows | Plain, all rows | abreast |")
    print("|---|---|---|---|")
    for name, (kind, shape) in CASES.items():
        alone = abreast.lead_only(seconds)
        columns = (alone, (shape[0] // devices, *shape[1:])), (alone, shape), (seconds, shape)
        cells = [f"{1e3 * run(kind, size, 0.1):.3g} ({1e3 * run(kind, size, 0.0):.3g})" for run, size in columns]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
