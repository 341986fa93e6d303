"""Train real models for three steps in float64, whole and split, and print how they differ and what was split."""

import argparse
import contextlib
import fnmatch
import functools
import io
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

sys.path.append(str(Path(__file__).parents[2]))

import handwritten
import published
from support import leading, on_virtual_cards, plain, splitting

import abreast
from abreast._split.session import Session
from abreast._split.tensor import SplitTensor

STEPS = 3
MOSTLY_SPLIT = [
    *(published.bert, published.gpt2, published.llama, published.llama_generate, published.t5, published.vit),
    *(published.clip, published.whisper, published.conditional_unet, published.vae, published.unet_3d_with_dice),
    *(published.resnet, handwritten.sequence_first_transformer, handwritten.lstm),
    *(handwritten.gan_with_spectral_norm_and_gradient_penalty, handwritten.vq_vae_with_ema_codebook),
    *(handwritten.ddsp_synthesiser, handwritten.lora_on_frozen_bert),
]
IRREGULAR = [
    *(handwritten.packed_sequences, handwritten.mixture_of_experts),
    *(handwritten.detector_on_a_list_of_images, handwritten.graph_network),
]
aten = torch.ops.aten
# torch counts only CUDA's kernels for attention. The CPU's take their first arguments in the same order.
_ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu: (aten._scaled_dot_product_efficient_attention, 3),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        aten._scaled_dot_product_efficient_attention_backward,
        4,
    ),
}


class Meter(TorchDispatchMode):
    """FLOPs, forward and backward, by torch's own formulas and apart from abreast's count."""

    split = total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():  # or virtual GPUs would take C++'s `device=cpu` for the script's
            result = op(*args, **(kwargs or {}))
        like, count = _ATTENTION.get(op.overloadpacket, (op.overloadpacket, len(args)))
        if op.overloadpacket in _ATTENTION:  # torch 2.11's formula needs a key and a value for every head
            args = [torch.Size([*args[0].shape[:2], *each.shape[2:]]) for each in args[:count]]
        if like in flop_registry:
            flops = flop_registry[like](*args[:count], out_val=result)
            self.total += flops
            self.split += flops * any(type(each) is SplitTensor for each in tree_leaves(result))
        return result


class Row(NamedTuple):
    weights_differ: float
    losses_differ: float
    split_share: float
    gathered_bytes: int  # in the last step
    report: str


def train(build, after_step=lambda: None):
    torch.manual_seed(0)
    model, loss_of_batch = build()
    start = [weight.detach().clone() for weight in model.parameters()]
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of_batch()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        after_step()
    assert not all(map(torch.equal, start, model.parameters()))
    return plain(list(model.state_dict().values())), torch.tensor(losses)


def losses_with_dropout(build, steps, checkpoint=None):
    """Return the losses of so many steps with dropout after every layer that has weights, and a checkpoint."""
    torch.manual_seed(0)
    model, loss_of_batch = build()
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
            module.register_forward_hook(lambda module, inputs, output: F.dropout(output, 0.1))
        for name in ("dropout", "attention_dropout", "p"):
            if type(vars(module).get(name)) is float and (name != "p" or isinstance(module, nn.Dropout)):
                setattr(module, name, 0.1)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9), []
    if checkpoint is not None:
        weights, state, generator = torch.load(io.BytesIO(checkpoint))
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        torch.set_rng_state(generator)
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_of_batch()).backward()
        optimizer.step()
        losses.append(loss.item())
    torch.save([model.state_dict(), optimizer.state_dict(), torch.get_rng_state()], file := io.BytesIO())
    return losses, file.getvalue()


def parallelized(build):
    model, loss_of_batch = build()
    abreast.parallelize(model)
    return model, loss_of_batch


def measure(build, parts, *, virtual=False, through=splitting):
    """With `virtual`, one virtual card is compared with `parallelize` on several."""
    if virtual:
        alone, together = on_virtual_cards(1), functools.partial(on_virtual_cards, parts)
    else:
        alone, together = contextlib.nullcontext(), functools.partial(through, parts)
    spread = functools.partial(parallelized, build) if virtual else build
    with warnings.catch_warnings(action="ignore"):
        with alone:
            expected, expected_losses = train(build)
        gathered = []
        with together():
            actual, losses = train(spread, lambda: gathered.append(Session.current.tally.gathered_bytes.total()))
            report = str(abreast.explain())
        # A mode makes some of torch's functions take other paths, so the run that is compared has none.
        with together(), Meter() as meter:
            train(spread)
    differences = torch.stack([(a - b).abs().max().double() for a, b in zip(actual, expected, strict=True)])
    losses_differ = ((losses - expected_losses) / expected_losses).abs().max().item()
    return Row(differences.max().item(), losses_differ, meter.split / meter.total, gathered[-1] - gathered[-2], report)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"])
    parser.add_argument("-n", type=int, default=2, help="parts")
    parser.add_argument("--virtual", action="store_true", help="use parallelize, with each part on a virtual GPU")
    parser.add_argument("--followers", action="store_true", help="give each other part to a follower")
    parser.add_argument("--explain", action="store_true", help="print what each model gathered, and why")
    options = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    print("| Model | Largest difference in a weight | FLOPs split | Bytes gathered per step |\n|---|---|---|---|")
    for build in MOSTLY_SPLIT + IRREGULAR:
        if any(fnmatch.fnmatch(build.__name__, name) for name in options.names):
            row = measure(
                build, options.n, virtual=options.virtual, through=leading if options.followers else splitting
            )
            print(
                f"| {build.__name__} | {row.weights_differ:.0e} | {row.split_share:.1%} | {row.gathered_bytes:,} |",
                flush=True,
            )
            if options.explain:
                print(row.report)


if __name__ == "__main__":
    main()
