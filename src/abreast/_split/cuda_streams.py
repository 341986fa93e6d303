"""A script orders its own work between CUDA streams. Gathers and sums are ours, so we order those."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.trees import tensors_in
from abreast._torch.cuda_runtime import current_raw_stream, current_stream


def stream_of(tensor: Tensor) -> Any:
    """The stream on which work on this tensor is now issued, or None on the CPU."""
    return current_stream(tensor.get_device()) if tensor.is_cuda else None


def follow(stream: Any, tensor: Tensor) -> None:
    """Let work on `tensor` that is issued from now on wait for what `stream` has been given so far."""
    if stream is not None and (current := stream_of(tensor)) is not stream and current != stream:
        current.wait_stream(stream)
        tensor.record_stream(current)


class SideStreams:
    """The allocator must be told of every stream that uses a part. Autograd would tell it of the wrapper instead."""

    are_in_use = False  # until one is, there is nothing to tell

    def note_use(self, home: torch.device, args: Iterable[Any]) -> None:
        self.are_in_use = self.are_in_use or bool(current_raw_stream(home.index))
        for tensor in tensors_in(args) if self.are_in_use else ():
            for part in tensor.split_storage.parts if hasattr(tensor, "split_storage") else ():
                if part.is_cuda and not _torch.has_own_dispatch(part):
                    part.record_stream(stream_of(part))
