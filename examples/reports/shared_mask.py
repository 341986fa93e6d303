"""One mask for a whole batch. nn.DataParallel has one row of it to hand out, so it runs one replica."""

import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(16, 16)

    def forward(self, x, mask):
        return (self.query(x) @ x.mT).masked_fill(~mask, -torch.inf).softmax(-1) @ x


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.DataParallel(Attention().to(device))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
x = torch.randn(64, 10, 16).to(device)
mask = torch.ones(1, 10, 10, dtype=torch.bool, device=device).tril()
for _ in range(5):
    output = model(x, mask)
    loss = output.square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"{len(output)} rows, loss {loss.item():.4f}")
