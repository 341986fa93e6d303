"""On the CPU, torch's optimizers step a large weight one block at a time.

They make ten passes over a weight and its state, with temporaries as large. A block stays in the processor's cache
through all of them, and its temporaries need no new pages. The arithmetic is the same.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from abreast._geometry import flat, is_dense
from abreast._patching import patched
from abreast._torch.optimizers import elementwise_loops

BLOCK_BYTES = 1 << 19  # for each thread


@contextmanager
def stepping_in_blocks(most_blocks: int | None = None) -> Iterator[None]:
    """`most_blocks` of each weight are stepped. A trace has no data, and needs only the first few to find the peak."""
    with ExitStack() as stack:
        for module, name in elementwise_loops():
            stack.enter_context(patched(module, **{name: _in_blocks(getattr(module, name), most_blocks)}))
        yield


def _in_blocks(loop: Callable[..., None], most_blocks: int | None) -> Callable[..., None]:
    @functools.wraps(loop)
    def step(*args: Any, **options: Any) -> None:
        if torch.compiler.is_compiling() or torch.is_grad_enabled():
            return loop(*args, **options)
        nbytes = BLOCK_BYTES * torch.get_num_threads()
        large = [at for at, weight in enumerate(args[0]) if weight.nbytes > 2 * nbytes and weight.is_cpu]
        lists = [each for each in args if isinstance(each, list) and each] if large else []
        if any(len(each) != len(args[0]) for each in lists):
            return loop(*args, **options)
        blocks = {at: found for at in large if (found := _blocks([each[at] for each in lists], nbytes))}
        if not blocks:
            return loop(*args, **options)
        rest = [at for at in range(len(args[0])) if at not in blocks]
        given = {
            id(each): [each[at] for at in rest]
            + [block for found in blocks.values() for block in found[position][:most_blocks]]
            for position, each in enumerate(lists)
        }
        loop(*(given.get(id(each), each) for each in args), **options)
        for each in lists:  # SGD hands its new buffers back in the list
            for at, item in zip(rest, given[id(each)], strict=False):
                each[at] = item
        return None

    return step


def _blocks(tensors: Sequence[Any], nbytes: int) -> list[Sequence[Tensor]] | None:
    """Of a weight, its gradient and its state. All but one block get a copy of a counter, which the loop will bump."""
    weight = tensors[0]
    if not all(type(each) in (Tensor, nn.Parameter) and each.layout is torch.strided for each in tensors):
        return None
    if weight.is_complex() or not is_dense(weight.shape, weight.stride()):
        return None
    if any(each.dim() and (each.shape != weight.shape or each.stride() != weight.stride()) for each in tensors):
        return None
    length = nbytes // weight.itemsize
    count = -(-weight.numel() // length)
    return [
        flat(each).split(length) if each.dim() else [each, *(each.clone() for _ in range(count - 1))]
        for each in tensors
    ]
