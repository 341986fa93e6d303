"""Train a DDPM: a UNet that learns to predict the noise in an image. An ordinary script for one GPU.

    python examples/ddpm.py --size 32 --steps 200
    abreast plan --gpu a10g examples/ddpm.py --size 512

The images are coloured discs, drawn on the fly. Nothing here knows of abreast.
"""

import argparse
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

TIMESTEPS = 1000


class Discs(Dataset):
    def __init__(self, size, count):
        self.size, self.count = size, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        x, y, radius, *colour = torch.rand(6, generator=torch.Generator().manual_seed(index)).tolist()
        axis = torch.linspace(0, 1, self.size)
        inside = (axis - x) ** 2 + (axis[:, None] - y) ** 2 < (0.1 + 0.3 * radius) ** 2
        return 2 * torch.tensor(colour)[:, None, None] * inside - 1


class Block(nn.Module):
    def __init__(self, inputs, outputs, time_width):
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))
        self.second = nn.Sequential(nn.GroupNorm(32, outputs), nn.SiLU(), nn.Conv2d(outputs, outputs, 3, padding=1))
        self.time = nn.Linear(time_width, outputs)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x, time):
        return self.skip(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.GroupNorm(32, width)
        self.qkv = nn.Conv2d(width, 3 * width, 1)
        self.out = nn.Conv2d(width, width, 1)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).flatten(2).mT.chunk(3, dim=2)
        scores = (q @ k.mT * x.shape[1] ** -0.5).softmax(dim=-1)
        return x + self.out((scores @ v).mT.reshape(x.shape))


class UNet(nn.Module):
    """Three levels, with attention at a quarter of the resolution."""

    def __init__(self, width):
        super().__init__()
        self.width, time_width = width, 4 * width
        self.time = nn.Sequential(nn.Linear(width, time_width), nn.SiLU(), nn.Linear(time_width, time_width))
        self.enter = nn.Conv2d(3, width, 3, padding=1)

        def blocks(*pairs):
            return nn.ModuleList(Block(a * width, b * width, time_width) for a, b in pairs)

        self.down = nn.ModuleList([blocks((1, 1), (1, 1)), blocks((1, 1), (1, 1))])
        self.shrink = nn.ModuleList(nn.Conv2d(width, width, 3, stride=2, padding=1) for _ in self.down)
        self.middle = blocks((1, 2), (2, 2))
        self.attention = Attention(2 * width)
        self.up = nn.ModuleList([blocks((3, 1), (1, 1)), blocks((2, 1), (1, 1))])
        self.leave = nn.Conv2d(width, 3, 1)

    def forward(self, x, timesteps):
        half = self.width // 2
        angles = timesteps[:, None] * torch.exp(-math.log(10000) * torch.arange(half, device=x.device) / half)
        time = self.time(torch.cat([angles.sin(), angles.cos()], dim=1))
        x, skips = self.enter(x), []
        for level, shrink in zip(self.down, self.shrink, strict=True):
            for block in level:
                x = block(x, time)
            skips.append(x)
            x = shrink(x)
        x = self.middle[1](self.attention(self.middle[0](x, time)), time)
        for level in self.up:
            x = torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], dim=1)
            for block in level:
                x = block(x, time)
        return self.leave(x)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=256, help="of the images' sides; a multiple of 4")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--width", type=int, default=128, help="a multiple of 32")
    parser.add_argument("--steps", type=int, default=10000)
    parser.add_argument("--amp", action="store_true", help="train in mixed precision")
    parser.add_argument("--accumulate", type=int, default=1, help="batches in each step")
    parser.add_argument("--out", type=Path, default=Path("ddpm.pt"))
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = UNet(args.width).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
    scaler = torch.amp.GradScaler(device, enabled=args.amp)
    signal = torch.cumprod(1 - torch.linspace(1e-4, 0.02, TIMESTEPS, device=device), dim=0)
    data = Discs(args.size, args.steps * args.accumulate * args.batch_size)

    for index, images in enumerate(DataLoader(data, args.batch_size, shuffle=True, num_workers=2), start=1):
        images = images.to(device)
        timesteps = torch.randint(TIMESTEPS, (len(images),), device=device)
        noise = torch.randn_like(images)
        kept = signal[timesteps][:, None, None, None]
        with torch.autocast(device, torch.float16, enabled=args.amp):
            loss = F.mse_loss(model(kept.sqrt() * images + (1 - kept).sqrt() * noise, timesteps), noise)
        scaler.scale(loss / args.accumulate).backward()
        if index % args.accumulate == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            print(f"step {index // args.accumulate}: loss {loss.item():.4f}")
    torch.save(model.state_dict(), args.out)


if __name__ == "__main__":
    main()
