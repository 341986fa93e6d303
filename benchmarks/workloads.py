"""The models that are timed. Each is a module whose `forward` takes a batch and returns the loss."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WORDS = 8000


class Workload(NamedTuple):
    model: nn.Module
    batch: tuple[Tensor, ...]  # the global one


class Classifier(nn.Sequential):
    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(super().forward(x), labels)


class LanguageModel(nn.Module):
    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, width), nn.Embedding(length, width)
        layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, batch_first=True, norm_first=True)
        self.body = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
        self.head = nn.Linear(width, WORDS)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length))

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        logits = self.head(self.body(x, self.mask, is_causal=True))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def example(on_card: bool, ranks: int) -> Workload:
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import diffusion_autoencoder as script

    class Autoencoder(script.DiffusionAutoencoder):
        inferer = script.make_inferer()

        def forward(self, images: Tensor) -> Tensor:
            return script.denoising_loss(self, self.inferer, images)

    images = script.load_images(None, 64 if on_card else 16)[: 32 * ranks]
    return Workload(Autoencoder(full=on_card), (images,))


def conv_net(on_card: bool, ranks: int) -> Workload:
    layers: list[nn.Module] = []
    for inputs, outputs in [(3, 32), (32, 64), (64, 128)]:
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU()]
        layers += [nn.Conv2d(outputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    model = Classifier(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
    rows, side = (128 * ranks, 224) if on_card else (64 * ranks, 32)
    return Workload(model, (torch.randn(rows, 3, side, side), torch.randint(10, (rows,))))


def transformer(on_card: bool, ranks: int) -> Workload:
    rows, width, length = (16 * ranks, 768, 1024) if on_card else (8 * ranks, 256, 128)
    return Workload(LanguageModel(width, length), tuple(torch.randint(WORDS, (2, rows, length))))


def _mlp(width: int, depth: int, rows: int) -> Workload:
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    return Workload(Classifier(*layers, nn.Linear(width, 10)), (torch.randn(rows, width), torch.randint(10, (rows,))))


def wide_mlp(on_card: bool, ranks: int) -> Workload:
    return _mlp(8192, 4, 4096 * ranks) if on_card else _mlp(2048, 4, 128 * ranks)


def tiny_layers(on_card: bool, ranks: int) -> Workload:
    return _mlp(16, 100, 4 * ranks)


WORKLOADS: dict[str, Callable[[bool, int], Workload]] = {
    each.__name__: each for each in (example, conv_net, transformer, wide_mlp, tiny_layers)
}
