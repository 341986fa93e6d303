"""A diffusion autoencoder: an encoder turns an image into a code, and a UNet denoises the image given that code.

This is an ordinary script for one device. Run it with `python`, or with `abreast run -n 2` in its place.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from monai.inferers import DiffusionInferer
from monai.networks.nets import DiffusionModelUNet
from monai.networks.schedulers import DDIMScheduler
from PIL import Image
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp"}
TIMESTEPS = 1000
SHOWN = 12  # images in the picture of reconstructions


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.skip: nn.Module = nn.Identity()
        if stride != 1 or inputs != outputs:
            self.skip = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.skip(x))


def resnet(full: bool, code: int) -> nn.Sequential:
    """ResNet-18, or a small one that does not shrink its input at once."""
    widths, depth = ((64, 128, 256, 512), 2) if full else ((16, 32), 1)
    stem = nn.Conv2d(1, widths[0], 7, 2, 3, bias=False) if full else nn.Conv2d(1, widths[0], 3, 1, 1, bias=False)
    layers = [stem, nn.BatchNorm2d(widths[0]), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1) if full else nn.Identity()]
    inputs = widths[0]
    for width in widths:
        for _ in range(depth):
            layers.append(ResidualBlock(inputs, width, stride=1 if width == inputs else 2))
            inputs = width
    grid = 1 if full else 4  # a shallow net does not see enough of the image to do without places
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(grid), nn.Flatten(), nn.Linear(inputs * grid**2, code))


class DiffusionAutoencoder(nn.Module):
    def __init__(self, full: bool = False) -> None:
        super().__init__()
        code = 512 if full else 32
        self.semantic_encoder = resnet(full, code)
        self.unet = DiffusionModelUNet(
            spatial_dims=2,
            in_channels=1,
            out_channels=1,
            channels=(128, 256, 256) if full else (32, 64),
            attention_levels=(False, True, True) if full else (False, False),  # the middle block always attends
            num_res_blocks=1,
            num_head_channels=64 if full else 32,
            norm_num_groups=32 if full else 8,
            with_conditioning=True,
            cross_attention_dim=code,
        )


def denoising_loss(model: DiffusionAutoencoder, inferer: DiffusionInferer, images: Tensor) -> Tensor:
    noise = torch.randn_like(images)
    timesteps = torch.randint(TIMESTEPS, (len(images),), device=images.device)
    code = model.semantic_encoder(images)
    guess = inferer(images, model.unet, noise, timesteps, condition=code.unsqueeze(1))
    return F.mse_loss(guess, images)


def make_inferer() -> DiffusionInferer:
    # Predicting the image, not the noise, makes the code matter from the first steps on.
    return DiffusionInferer(DDIMScheduler(TIMESTEPS, prediction_type="sample"))


def load_images(folder: Path | None, size: int) -> Tensor:
    """Grey images in [-1, 1]."""
    if folder is None:
        digits = torch.from_numpy(load_digits().images).unsqueeze(1) / 16
        return F.interpolate(digits, size, mode="bilinear").to(torch.get_default_dtype()) * 2 - 1
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    if len(paths) < 2:
        raise SystemExit(f"{folder} holds {len(paths)} images, and training needs at least 2")
    pixels = np.stack([np.asarray(Image.open(path).convert("L").resize((size, size))) for path in paths])
    return torch.from_numpy(pixels).unsqueeze(1) / 127.5 - 1


@torch.no_grad()
def reconstruct(model: DiffusionAutoencoder, inferer: DiffusionInferer, images: Tensor) -> tuple[Tensor, Tensor]:
    """The images under heavy noise, and what the model makes of that, given their codes."""
    model.eval()
    scheduler = inferer.scheduler
    scheduler.set_timesteps(10)
    scheduler.timesteps = scheduler.timesteps[scheduler.timesteps <= 0.3 * TIMESTEPS]
    noisy = scheduler.add_noise(images, torch.randn_like(images), scheduler.timesteps[:1])
    code = model.semantic_encoder(images).unsqueeze(1)
    return noisy, inferer.sample(noisy, model.unet, conditioning=code, verbose=False)


def save_picture(batches: list[Tensor], path: Path) -> None:
    rows = [np.concatenate(list(images[:, 0].cpu().numpy()), axis=1) for images in batches]
    picture = Image.fromarray(((np.concatenate(rows).clip(-1, 1) + 1) * 127.5).astype(np.uint8))
    zoom = max(1, 192 // picture.height)
    picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of images (default: scikit-learn's digits)")
    parser.add_argument("--full", action="store_true", help="channels 128/256/256 and a ResNet-18, at 64 pixels")
    parser.add_argument("--size", type=int, help="pixels a side, a multiple of 4 (default: 16, or 64 with --full)")
    parser.add_argument("--steps", type=int, default=90)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--float64", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/diffusion_autoencoder"))
    options = parser.parse_args()

    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64 if options.float64 else torch.float32)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    images = load_images(options.data, options.size or (64 if options.full else 16))
    loader = DataLoader(TensorDataset(images), min(options.batch, len(images)), shuffle=True, drop_last=True)
    model = DiffusionAutoencoder(options.full).to(device)
    inferer = make_inferer()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4 if options.full else 3e-3)

    batches = (batch for _ in range(options.steps) for (batch,) in loader)
    progress = tqdm(range(options.steps), desc="training")
    for _, batch in zip(progress, batches, strict=False):
        optimizer.zero_grad()
        loss = denoising_loss(model, inferer, batch.to(device))
        loss.backward()
        optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.4f}", refresh=False)

    options.out.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), options.out / "checkpoint.pt")
    originals = images[:SHOWN].to(device)
    noisy, reconstructions = reconstruct(model, inferer, originals)
    save_picture([originals, noisy, reconstructions], options.out / "reconstructions.png")
    print(f"reconstruction error {F.mse_loss(reconstructions, originals).item():.4f}")
    print(f"wrote checkpoint.pt and reconstructions.png (rows: original, noisy, reconstructed) to {options.out}")


if __name__ == "__main__":
    main()
