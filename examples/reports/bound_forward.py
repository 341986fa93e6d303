"""A model that chooses its `forward` when it is made. nn.DataParallel's replicas all call the original's."""

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self, is_residual):
        super().__init__()
        self.layer = nn.Linear(16, 16)
        self.forward = self.forward_residual if is_residual else self.forward_plain

    def forward_residual(self, x):
        return x + self.layer(x)

    def forward_plain(self, x):
        return self.layer(x)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.DataParallel(Net(is_residual=True).to(device))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
x = torch.randn(64, 16).to(device)
for _ in range(5):
    loss = F.mse_loss(model(x), x.sin())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
