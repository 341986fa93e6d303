"""The models of `benchmarks/memory.py`. Each `make_` gives a model, a batch, a loss and the blocks to checkpoint."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import ddpm


class Task(NamedTuple):
    model: nn.Module
    batch: tuple
    loss: Callable  # of the model and a batch
    blocks: list
    mixes_rows: bool = False  # so that accumulation gives another answer


def unet(size=64, batch=16, width=32):
    """The example's, with attention written by hand."""
    model = ddpm.UNet(width)
    images, noise = torch.randn(2, batch, 3, size, size)
    blocks = [each for each in model.modules() if isinstance(each, ddpm.Block | ddpm.Attention)]
    data = images.clone(), torch.randint(1000, (batch,)), noise.clone()
    return Task(model, data, lambda model, x, t, noise: F.mse_loss(model(x, t), noise), blocks)


class Layer(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads = heads
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(x))


def transformer(length=256, batch=16, width=128, depth=6, words=512, dropout=0.1):
    layers = [Layer(width, 4, dropout) for _ in range(depth)]
    model = nn.Sequential(nn.Embedding(words, width), *layers, nn.LayerNorm(width), nn.Linear(width, words))
    data = torch.randint(words, (batch, length)), torch.randint(words, (batch, length))
    return Task(model, data, lambda model, x, y: F.cross_entropy(model(x).flatten(0, 1), y.flatten()), layers)


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs

        def normed(inputs, size, stride):
            return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)

        self.body = nn.Sequential(*normed(inputs, 3, stride), nn.ReLU(inplace=True), *normed(outputs, 3, 1))
        self.skip = nn.Sequential(*normed(inputs, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x):
        y = self.body(x)
        y += self.skip(x)
        return y.relu_()


def contrastive(model, first, second):
    """SimCLR's: each image is to pick its other view from the whole batch."""
    z = F.normalize(model(torch.cat([first, second])), dim=1)
    logits = (z @ z.T / 0.2).masked_fill(torch.eye(len(z), dtype=torch.bool, device=z.device), -torch.inf)
    return F.cross_entropy(logits, torch.arange(len(z), device=z.device).roll(len(first)))


def resnet(size=32, batch=64, width=16, depth=5):
    """CIFAR's ResNet-32, at a depth of 5."""
    widths = [width] + [width * 2**stage for stage in range(3) for _ in range(depth)]
    blocks = list(map(Residual, widths, widths[1:]))
    stem = nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True)
    model = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, 32))
    return Task(
        model, (torch.randn(batch, 3, size, size), torch.randn(batch, 3, size, size)), contrastive, blocks, True
    )


MODELS = {"unet": unet, "transformer": transformer, "resnet": resnet}
