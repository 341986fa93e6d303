"""A loop that calls the parts of its model, and never its `forward`. nn.DataParallel hides them."""

import torch
import torch.nn.functional as F
from torch import nn


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.semantic_encoder = nn.Sequential(nn.Flatten(), nn.Linear(64, 8))
        self.unet = nn.Conv2d(1 + 8, 1, 3, padding=1)


def denoise(unet, noisy, code):
    return unet(torch.cat([noisy, code[:, :, None, None].expand(-1, -1, 8, 8)], dim=1))


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.DataParallel(Autoencoder().to(device))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
images = torch.rand(64, 1, 8, 8).to(device)
for _ in range(5):
    code = model.semantic_encoder(images)
    loss = F.mse_loss(denoise(model.unet, images + torch.randn(images.shape).to(device), code), images)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
