"""One device's dropout masks, drawn in parts by torch's own kernels.

A card's kernel draws for an element by its place in the tensor, counted from the generator's offset. So a device gets
its rows of the whole mask by seeking to their place. That leans on how each kernel numbers its elements, which is
tried on the card before its first use. Where it fails, and on the CPU, a device draws the whole mask.
"""

import functools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from abreast._base.geometry import Window, is_dense, reach_of
from abreast._ops.generators import default_generator, restoring, seek
from abreast._ops.operators import aten, own_operator

T = TypeVar("T")

OFFSET_STEP = 4  # a generator's offset is a multiple of this, and a thread draws so many numbers at once
_VECTOR_BYTES = 16  # the most that a thread of dropout's kernel loads at once
_ALIGNMENT = 32  # elements. A tensor of any other length or start takes a kernel that numbers them otherwise.
_MOST_DRAWN = 1 << 26  # elements at once, unless they are all the device's own


def drawing_ahead(card: torch.device, skipped: int, total: int, draw: Callable[[], T]) -> T:
    """Draw after `skipped` offsets, and leave the card's generator after `total`."""
    generator = default_generator(card)
    start = generator.get_offset()
    if skipped:
        seek(generator, start + skipped)
    try:
        return draw()
    finally:
        seek(generator, start + total)


# The kernel of `torch.dropout`


class Rounds(NamedTuple):
    """All of a card's threads draw together, in rounds. A mask can be entered where a round starts."""

    threads: int
    length: int  # of a round, in elements

    @classmethod
    def of(cls, like: Tensor) -> "Rounds":
        threads = threads_of(torch.cuda.get_device_properties(like.device))
        return cls(threads, threads * max(OFFSET_STEP, _VECTOR_BYTES // like.itemsize))

    def stretch(self, like: Tensor, p: float, start: int, stop: int, skips_to: int) -> Tensor:
        """Return these elements of a flat mask. The generator is left after `skips_to` of them."""
        first = start - start % self.length
        blank = _blank(like, Window((rounded_up(stop - first, _ALIGNMENT),), (1,)))
        draw = functools.partial(_fused_mask, blank, p)
        return drawing_ahead(like.device, first // self.threads, self.offsets(skips_to), draw)[
            start - first : stop - first
        ]

    def offsets(self, elements: int) -> int:
        """How far a mask of this length moves the generator."""
        return rounded_up(elements, OFFSET_STEP * self.threads) // self.threads


def threads_of(properties: Any) -> int:
    """How many threads a card with these properties runs at once."""
    return int(properties.multi_processor_count * properties.max_threads_per_multi_processor)


def rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step


def _blank(like: Tensor, window: Window) -> Tensor:
    memory = torch.empty(window.offset + reach_of(window), dtype=like.dtype, device=like.device)
    return memory.as_strided(*window)


def _fused_mask(blank: Tensor, p: float) -> Tensor:
    mask: Tensor = aten.native_dropout.default(blank, p, True)[1]
    return mask


def goes_by_rounds(window: Window) -> bool:
    """Whether a tensor on a card takes the kernel that `Rounds` describes."""
    is_aligned = not prod(window.size) % _ALIGNMENT and not window.offset % _ALIGNMENT
    return is_aligned and is_dense(window.size, window.stride)


def can_seek_in_dropout(like: Tensor) -> bool:
    """Try whether stretches of a mask come out as in the whole, on this tensor's card and in its type."""
    rounds, generator = Rounds.of(like), default_generator(like.device)
    length = 2 * rounds.length + _ALIGNMENT
    with restoring(generator):
        whole, end = _fused_mask(_blank(like, Window((length,), (1,))), 0.5), generator.get_offset()

    def agrees(start: int, stop: int) -> bool:
        with restoring(generator):
            part = rounds.stretch(like, 0.5, start, stop, length)
            return generator.get_offset() == end and torch.equal(part, whole[start:stop])

    return agrees(0, 1000) and agrees(rounds.length + 5, length)


@own_operator(
    "(Tensor like, float p, str kernel, int[] size, int[] stride, int offset, int period, int start, int stop)"
    " -> Tensor",
    torch.Tag.nondeterministic_seeded,
)
def mask_bands(
    like: Tensor,
    p: float,
    kernel: str,
    size: Sequence[int],
    stride: Sequence[int],
    offset: int,
    period: int,
    start: int,
    stop: int,
) -> Tensor:
    """Draw as a kernel would for a whole tensor. Return the mask's memory from `start` to `stop` in each period.

    `kernel` is "bernoulli", "fused", or "seek" for the fused one in stretches. `like` gives the type and the device.
    """
    periods, window = prod(size) // period, Window(tuple(size), tuple(stride), offset % _ALIGNMENT)
    bands = torch.empty(periods, stop - start, dtype=torch.bool, device=like.device)
    if like.is_meta:
        return bands.view(-1)
    if kernel != "seek":
        blank = _blank(bands if like.is_cpu else like, window) if kernel == "bernoulli" else _blank(like, window)
        whole = blank.bernoulli_(p) if kernel == "bernoulli" else _fused_mask(blank, p)
        return bands.copy_(whole.as_strided(bands.shape, (period, 1), whole.storage_offset() + start)).view(-1)
    rounds, step = Rounds.of(like), max(_MOST_DRAWN // period, 1)
    for first in range(0, periods, step):
        some, is_last = bands[first : first + step], first + step >= periods
        ends = first * period + start, (first + len(some) - 1) * period + stop
        some.copy_(rounds.stretch(like, p, *ends, periods * period * is_last).as_strided(some.shape, (period, 1)))
    return bands.view(-1)


# The kernels of fused attention


def offsets_per_head(op: Any, query_length: int, key_length: int) -> int:
    """How far the generator moves for each head of each example."""
    return 32 if op is aten._scaled_dot_product_flash_attention.default else query_length * key_length


def can_seek_in_attention(op: Any, query: Tensor) -> bool:
    """Try whether a later example gets the masks that it has in the batch, with this query's card, type and width."""
    heads, lengths, generator = 2, (72, 136, 136), default_generator(query.device)
    with restoring(generator):
        inputs = [torch.randn(3, heads, n, query.shape[-1], dtype=query.dtype, device=query.device) for n in lengths]
        others = [] if op is aten._scaled_dot_product_flash_attention.default else [None, True]
        per_example, start = heads * offsets_per_head(op, *lengths[:2]), generator.get_offset()
        with restoring(generator):
            whole, end = op(*inputs, *others, 0.5)[0], generator.get_offset()
        seek(generator, start + per_example)
        part = op(*(each[1:] for each in inputs), *others, 0.5)[0]
        return end == start + 3 * per_example and torch.allclose(part, whole[1:], rtol=0.02, atol=0.02)
