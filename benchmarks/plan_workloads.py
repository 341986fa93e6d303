"""The scripts of `plan_verdicts.py`: `plan_workloads.py NAME` runs one of them on a card.

None reads a value back to decide anything, since the stand-in computes none.
"""

import sys
from itertools import pairwise

import memory_models
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

STEPS = 3
WORKLOADS = {}  # by name: the function, and the GiB that each card's allocator may take


def on_card_of(gib):
    def register(function):
        WORKLOADS[function.__name__] = function, gib
        return function

    return register


def randn(*shape):
    return torch.randn(shape, device="cuda")


def randint(high, *shape):
    return torch.randint(high, shape, device="cuda")


def train(model, loss, optimizer=torch.optim.AdamW, passes=1):
    model.to("cuda")
    optimizer = optimizer([each for each in model.parameters() if each.requires_grad], 1e-4)
    for _ in range(STEPS):
        optimizer.zero_grad()
        for _ in range(passes):
            (loss() / passes).backward()
        optimizer.step()


def train_task(task):
    train(task.model, lambda: task.loss(task.model, *(each.to("cuda") for each in task.batch)))


def perceptron(*widths):
    layers = [each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.GELU())]
    return nn.Sequential(*layers[:-1])


def decoder(width, depth, words):
    return memory_models.transformer(length=1, batch=1, width=width, depth=depth, words=words).model


def next_word_loss(model, batch, length):
    tokens = randint(model[0].num_embeddings, batch, length)
    return F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())


@on_card_of(2.5)
def mlp():
    model = perceptron(256, 1024, 1024, 1024, 10)
    train(model, lambda: F.cross_entropy(model(randn(65536, 256)), randint(10, 65536)), torch.optim.SGD)


@on_card_of(2)
def resnet():
    model = memory_models.resnet(size=1, batch=1, width=32, depth=2).model
    train(model, lambda: F.cross_entropy(model(randn(128, 3, 128, 128)), randint(32, 128)))


@on_card_of(2)
def unet():
    train_task(memory_models.unet(size=128, batch=16))


@on_card_of(2.5)
def vit():
    patches, head = nn.Conv2d(3, 384, 16, 16), nn.Linear(384, 100)
    layers = nn.Sequential(*(nn.TransformerEncoderLayer(384, 6, 1536, batch_first=True) for _ in range(4)))

    def loss():
        tokens = patches(randn(128, 3, 224, 224)).flatten(2).mT
        return F.cross_entropy(head(layers(tokens).mean(1)), randint(100, 128))

    train(nn.ModuleList([patches, layers, head]), loss)


@on_card_of(4)
def gpt():
    model = decoder(256, 4, 32000)
    train(model, lambda: next_word_loss(model, 16, 1024))


class Adapted(nn.Module):
    def __init__(self, frozen, rank=8):
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)

    def forward(self, x):
        return self.frozen(x) + self.up(self.down(x))


@on_card_of(2.25)
def lora():
    model = decoder(768, 4, 4000).requires_grad_(False)
    for layer in model[1:-2]:
        layer.qkv = Adapted(layer.qkv)
    train(model, lambda: next_word_loss(model, 16, 512))


@on_card_of(1.25)
def rnn():
    embedding, lstm, head = nn.Embedding(2000, 256), nn.LSTM(256, 512, 2, batch_first=True), nn.Linear(512, 2000)

    def loss():
        tokens = randint(2000, 128, 256)
        return F.cross_entropy(head(lstm(embedding(tokens))[0]).flatten(0, 1), tokens.flatten())

    train(nn.ModuleList([embedding, lstm, head]), loss)


@on_card_of(1.5)
def gan():
    up = [each for _ in range(4) for each in (nn.ConvTranspose2d(64, 64, 4, 2, 1), nn.BatchNorm2d(64), nn.ReLU())]
    down = [each for _ in range(4) for each in (nn.Conv2d(64, 64, 4, 2, 1), nn.LeakyReLU(0.2))]
    generator = nn.Sequential(*up, nn.Conv2d(64, 3, 3, padding=1), nn.Tanh()).to("cuda")
    critic = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), *down, nn.Conv2d(64, 1, 8)).to("cuda")
    of_generator, of_critic = (torch.optim.Adam(each.parameters()) for each in (generator, critic))
    for _ in range(STEPS):
        fakes = generator(randn(96, 64, 8, 8))
        of_critic.zero_grad()
        (F.softplus(critic(fakes.detach())).mean() + F.softplus(-critic(randn(96, 3, 128, 128))).mean()).backward()
        of_critic.step()
        of_generator.zero_grad()
        F.softplus(-critic(fakes)).mean().backward()
        of_generator.step()


@on_card_of(2)
def dense_graph():
    """Every pair of nodes exchanges a message."""
    message, update = perceptron(64, 64, 64), perceptron(64, 64, 1)

    def loss():
        nodes = randn(8, 512, 64)
        return update(message(nodes[:, :, None] - nodes[:, None]).mean(2)).square().mean()

    train(nn.ModuleList([message, update]), loss)


@on_card_of(1.5)
def contrastive():
    model = perceptron(128, 512, 128)
    train(model, lambda: memory_models.contrastive(model, randn(8192, 128), randn(8192, 128)))


@on_card_of(1)
def accumulation():
    model = decoder(256, 4, 8000)
    train(model, lambda: next_word_loss(model, 8, 512), passes=4)


@on_card_of(2)
def autocast():
    model = decoder(512, 4, 8000)

    def loss():
        with torch.autocast("cuda", torch.bfloat16):
            return next_word_loss(model, 16, 512)

    train(model, loss)


@on_card_of(2)
def checkpointing():
    blocks = nn.ModuleList(perceptron(512, 2048, 512) for _ in range(6))

    def loss():
        x = randn(32768, 512)
        for block in blocks:
            x = x + checkpoint(block, x, use_reentrant=False)
        return x.square().mean()

    train(blocks, loss)


@on_card_of(2)
def segmentation_3d():
    def stage(inputs):
        return nn.Conv3d(inputs, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.ReLU()

    model = nn.Sequential(*stage(1), *stage(16), *stage(16), nn.Conv3d(16, 4, 1))
    train(model, lambda: F.cross_entropy(model(randn(1, 1, 192, 192, 192)), randint(4, 1, 192, 192, 192)))


@on_card_of(2.25)
def gradient_penalty():
    critic = perceptron(512, 1024, 1024, 1)

    def loss():
        x = randn(32768, 512).requires_grad_()
        (slopes,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
        return (slopes.norm(dim=1) - 1).square().mean()

    train(critic, loss)


@on_card_of(1.25)
def recommender():
    table, head = nn.Embedding(500_000, 64), perceptron(64 * 20, 512, 1)
    train(nn.ModuleList([table, head]), lambda: head(table(randint(500_000, 8192, 20)).flatten(1)).square().mean())


@on_card_of(1)
def inference_loop():
    model = memory_models.resnet(size=1, batch=1, width=32, depth=2).model.to("cuda").eval()
    with torch.no_grad():
        for _ in range(STEPS):
            model(randn(32, 3, 256, 256)).argmax(1).cpu()


class CachedAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x, cache):
        q, *new = self.qkv(x).unflatten(2, (3, 8, -1)).permute(2, 0, 3, 1, 4)
        cache[:] = [torch.cat(pair, 2) for pair in zip(cache, new, strict=True)] if cache else new
        return x + self.out(F.scaled_dot_product_attention(q, *cache).transpose(1, 2).flatten(2))


@on_card_of(1)
def generation():
    """Its first steps fit, and its cache outgrows the card."""
    layers = nn.ModuleList(CachedAttention(1024) for _ in range(2)).to("cuda")
    x, caches = randn(1024, 1, 1024), [[] for _ in layers]
    with torch.no_grad():
        for _ in range(96):
            for layer, cache in zip(layers, caches, strict=True):
                x = layer(x, cache)


@on_card_of(0.25)
def large_weights():
    model = perceptron(*[2048] * 25).to("cuda").eval()
    with torch.no_grad():
        for _ in range(STEPS):
            model(randn(64, 2048)).sum().cpu()


@on_card_of(0.625)
def large_optimizer_state():
    model = perceptron(*[2048] * 13)
    train(model, lambda: model(randn(64, 2048)).square().mean())


if __name__ == "__main__":
    WORKLOADS[sys.argv[1]][0]()
