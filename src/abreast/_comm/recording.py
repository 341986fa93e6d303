"""While a call is recorded for replay, every device must see all that travels as a collective.

So small CPU tensors do not then come with an instruction or an answer. This is what a transfer asks of the recorder.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor

from abreast._comm import instructions as code


class TransferRecorder(ABC):
    current: ClassVar["TransferRecorder | None"] = None

    @abstractmethod
    def watching(self, group: Any) -> Any:
        """Return a stand-in for a process group, which notes each collective and each wait for one."""

    @abstractmethod
    def call_in_place(self, function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        """Make a call that writes to a tensor, and note the call in place of its operators."""

    @abstractmethod
    def is_constant(self, tensor: Tensor) -> bool:
        """Whether the tensor has the same values in every replay."""

    @abstractmethod
    def share_cpu_generator(self) -> None:
        """Tell the followers the state of the CPU's generator, from which they are about to draw."""


def fits_reply(nbytes: int) -> bool:
    """Whether a CPU tensor of this size travels with a follower's answer."""
    return nbytes <= code.MOST_REPLY_BYTES and TransferRecorder.current is None
