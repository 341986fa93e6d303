"""The one-device script that comparison.py ports. It trains a small model with each of four losses, in float64."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH_SIZE = 32
PADDING = -100


def mean(output, labels):
    return F.cross_entropy(output, labels[:, 0])


def padded(output, labels):
    return F.cross_entropy(output.view(-1, 4), labels.flatten(), ignore_index=PADDING)


def contrastive(output, labels):
    first, second = F.normalize(output.view(-1, 2, 16), dim=2).unbind(1)
    return F.cross_entropy(10 * first @ second.T, torch.arange(len(output), device=output.device))


def train(name, criterion, norm=nn.Identity):
    torch.manual_seed(0)
    labels = torch.randint(4, (640, 8)).masked_fill(torch.arange(8) > torch.randint(8, (640, 1)), PADDING)
    dataset = TensorDataset(torch.randn(640, 16), labels)
    loader = DataLoader(dataset, BATCH_SIZE)
    model = nn.Sequential(nn.Linear(16, 64), norm(64), nn.ReLU(), nn.Linear(64, 32))
    model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x, labels in loader:
        x, labels = x.to(device), labels.to(device)
        loss = criterion(model(x), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.save(model.state_dict(), f"{name}.pt")
    print(f"{name}: loss {loss.item():.4f}")


device = "cuda" if torch.cuda.is_available() else "cpu"
torch.set_default_dtype(torch.float64)
train("Mean over examples", mean)
train("BatchNorm", mean, nn.BatchNorm1d)
train("Mean over padded tokens", padded)
train("Contrastive", contrastive)
