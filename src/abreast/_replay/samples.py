"""A recording must give the values of the run that it was made from. A few numbers of each result stand for them."""

from collections.abc import Sequence

import torch
from torch import Tensor

_SAMPLES = 256  # of each tensor, at least
_PERIOD = 7


def samples_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    samples = []
    for tensor in tensors:
        flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).detach().reshape(-1)
        samples.append(flat[:: len(flat) // _SAMPLES | 1].to(torch.float64, copy=True))
    return samples


def are_close(found: Sequence[Tensor], expected: Sequence[Tensor], precision: float) -> bool:
    """Kernels that add in no fixed order may differ by this share of a tensor's size, or of a typical tensor's."""
    if [each.shape for each in found] != [each.shape for each in expected]:
        return False
    pairs = [pair for pair in zip(found, expected, strict=True) if len(pair[0])]
    if not pairs:
        return True
    home = pairs[0][0].device
    ours, theirs = (
        torch.nn.utils.rnn.pad_sequence([pair[at].to(home) for pair in pairs], batch_first=True).nan_to_num(0, 0, 0)
        for at in (0, 1)
    )
    sizes = theirs.abs().amax(1, keepdim=True)
    return bool(((ours - theirs).abs() <= precision * (sizes + sizes.mean())).all())


def fill_with_pattern(seeds: Sequence[Tensor]) -> None:
    """Give flat tensors values that are the same in every trial, and that no symmetry cancels."""
    for seed in seeds:
        for start in range(_PERIOD):
            seed[start::_PERIOD].fill_((start - 2.5) / 64)
