"""Scripts written from the descriptions of published measurements: `plan_published.py NAME [NUMBER ...]`."""

import math
import sys

import torch
import torch.nn.functional as F
from torch import nn


def linear_and_loss(rows):
    head, _unused = (nn.Linear(4096, 128256, bias=False, dtype=torch.bfloat16).cuda() for _ in range(2))
    x = torch.randn(rows, 4096, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    labels = torch.randint(128256, (rows,), device="cuda")
    for _ in range(10):
        F.cross_entropy(head(x), labels).backward()


def loss_alone():
    logits = torch.randn(16384, 32768, device="cuda", requires_grad=True)
    labels = torch.randint(32768, (16384,), device="cuda")
    for _ in range(10):
        F.cross_entropy(logits, labels).backward()


def recipe(goes_on_in_fp16):
    """The second run starts while the first one's last output and loss still hold its model."""
    data = [[torch.randn(512, 4096, device="cuda") for _ in range(2)] for _ in range(50)]
    for is_half in (False, True)[: 1 + goes_on_in_fp16]:
        layers = [each for _ in range(3) for each in (nn.Linear(4096, 4096), nn.ReLU())]
        model = nn.Sequential(*layers[:-1]).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 1e-3, foreach=False)
        scaler = torch.amp.GradScaler(enabled=is_half)
        for x, target in data[: 1 if goes_on_in_fp16 and not is_half else None]:
            with torch.autocast("cuda", enabled=is_half):
                output = model(x)
                loss = F.mse_loss(output, target)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=False)


class Attention(nn.Module):
    def __init__(self, width, dropout, is_causal, is_fused=False):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.dropout, self.is_causal, self.is_fused = dropout, is_causal, is_fused

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        if self.is_fused:
            mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)
        else:
            scores = q @ k.mT
            if self.is_causal:
                scores.masked_fill_(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
            mixed = F.dropout((scores / 8).softmax(-1), self.dropout) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class SpelledNorm(nn.LayerNorm):
    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return self.weight * (centred / (x.var(-1, keepdim=True, unbiased=False) + self.eps).sqrt()) + self.bias


class SpelledGelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def transformer(width, attention, norm=nn.LayerNorm, gelu=nn.GELU, dropout=0.0):
    for _ in range(12):
        yield Residual(norm(width), attention(), nn.Dropout(dropout))
        yield Residual(
            norm(width), nn.Linear(width, 4 * width), gelu(), nn.Linear(4 * width, width), nn.Dropout(dropout)
        )
    yield norm(width)


def deit(width):
    patches, head = nn.Conv2d(3, width, 16, 16), nn.Linear(width, 1000)
    body = nn.Sequential(*transformer(width, lambda: Attention(width, 0.0, False)))
    tokens = nn.ParameterList([torch.zeros(1, 1, width), torch.zeros(1, 197, width)])
    optimizer = torch.optim.AdamW(nn.ModuleList([patches, body, head, tokens]).cuda().parameters(), foreach=False)
    for _ in range(10):
        images, labels = torch.randn(128, 3, 224, 224, device="cuda"), torch.randint(1000, (128,), device="cuda")
        with torch.autocast("cuda"):
            x = torch.cat([tokens[0].expand(128, -1, -1), patches(images).flatten(2).mT], 1) + tokens[1]
            loss = F.cross_entropy(head(body(x)[:, 0]), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def gpt2(stage):
    """Stage 1 is in bf16, 2 has torch's own LayerNorm and GELU too, and 3 fused attention as well."""
    layers = (nn.LayerNorm, nn.GELU) if stage > 1 else (SpelledNorm, SpelledGelu)
    body = transformer(768, lambda: Attention(768, 0.1, True, stage > 2), *layers, dropout=0.1)
    model = nn.Sequential(nn.Embedding(50257, 768), nn.Dropout(0.1), *body, nn.Linear(768, 50257, bias=False))
    model.to("cuda", torch.bfloat16 if stage else torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), fused=stage > 0)
    for _ in range(10):
        optimizer.zero_grad()
        ids = torch.randint(50257, (8, 1024), device="cuda")
        F.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
        optimizer.step()


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(int, sys.argv[2:]))
