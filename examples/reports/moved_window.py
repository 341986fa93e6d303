"""A Parameter that is moved as it is made. On a GPU that leaves a plain tensor, which nn.DataParallel never moves."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


class Synthesiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = nn.Linear(4, 32)
        self.window = nn.Parameter(torch.hann_window(32), requires_grad=False).to(device)

    def forward(self, batch):
        batch["audio"] = self.decoder(batch["pitch"]) * self.window
        return batch


torch.manual_seed(0)
model = nn.DataParallel(Synthesiser().to(device))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
pitch, recording = torch.rand(64, 4).to(device), torch.rand(64, 32).to(device)
for _ in range(5):
    loss = (model({"pitch": pitch})["audio"] - recording).abs().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
