"""What split tensors need from whatever holds their parts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor


class Devices(ABC):
    """`count` devices, of which this process holds those in `held`. A list of parts has one for each of `held`."""

    spans_cards = False  # whether this process's parts of one tensor lie on different cards

    def __init__(self, count: int, held: tuple[int, ...], description: str) -> None:
        self.description = description
        self.count = count
        self.held = held
        self.varying_device: str | None = None  # the type on which a kernel can give each process other bits
        self.digest = 0  # of every operator that has run split; equal in all processes while they agree

    @property
    def can_meet(self) -> bool:
        """Whether every process passes this point, so that a collective can start here."""
        return True

    @abstractmethod
    def all_reduce(self, parts: Sequence[Tensor]) -> Callable[[], object]:
        """Start to add every device's flat part into `parts[0]`. Returns the function that waits for the sum."""

    @abstractmethod
    def all_gather(self, parts: Sequence[Tensor], lengths: Sequence[int]) -> Sequence[Tensor]:
        """Every device's flat part, given how many elements each has."""

    def place(self, home: torch.device, slot: int) -> torch.device:
        """Where the part in this slot of `held` lies, for a tensor that the script sees on `home`."""
        return home

    def bring(self, whole: Tensor, home: torch.device, slot: int) -> Tensor:
        """A whole tensor, where this slot's share of an operator that runs on `home` can read it."""
        return whole

    def forget_copies(self, wholes: Iterable[Tensor]) -> None:  # noqa: B027
        """Free what `bring` has kept of tensors that are about to change."""

    def note_values(self, tensor: Tensor, *, is_first: bool) -> None:  # noqa: B027
        """Say that a whole tensor is about to be cut, and so must hold the same values in every process."""

    def take_leads(self, whole: Tensor) -> None:  # noqa: B027
        """Overwrite a contiguous tensor, which every process has computed, with the first process's."""

    def kernel_failed(self, operator: str, error: Exception) -> None:  # noqa: B027
        """Say that an operator raised on this process's part, which it may not have done on the others'."""
