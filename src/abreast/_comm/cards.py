"""One process that drives several cards, with one part on each."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.simulated import Simulated
from abreast._comm import copies
from abreast._comm.devices import Devices


class Cards(Devices):
    """The first part lies on the card that the script sees the tensor on, its *home*, as whole tensors do.

    So a mistake about devices raises on the first part just as it would on one card. Copies between cards are ordered
    by the cards' streams, and the host never waits for one.
    """

    reads_wholes_in_place = suits_extension = False
    copies_wholes = True

    def __init__(self, indices: Sequence[int]) -> None:
        count, kind = len(indices), "GPUs" if Simulated.current is None else "virtual GPUs"
        super().__init__(count, tuple(range(count)), f"{count} {kind} in one process")
        self._cards = [torch.device("cuda", index) for index in indices]
        self.are_alike = len({torch.cuda.get_device_name(index) for index in indices}) == 1
        self._orders: dict[torch.device, list[torch.device]] = {}

    def can_cut(self, tensor: Tensor) -> bool:
        return tensor.is_cuda

    def has_card(self, index: int) -> bool:
        return index < self.count

    def own_arguments(self) -> Mapping[str, Callable[[Any, int], Any]]:
        return {
            "device": lambda home, slot: home and self.place(home, slot),
            "non_blocking": lambda wanted, slot: wanted and not slot,  # the script waits for its own card alone
        }

    def launch(self, part: Tensor, kernel: Callable[[list[Any]], Any], row: list[Any]) -> Any:
        return _torch.on_card(part.get_device(), kernel, row) if part.is_cuda else kernel(row)

    def place(self, home: torch.device, slot: int) -> torch.device:
        if not slot or home.type != "cuda":
            return home
        if home.index is None:
            home = torch.device("cuda", torch.cuda.current_device())
        if home not in self._orders:
            self._orders[home] = [home, *(card for card in self._cards if card != home)]
        return self._orders[home][slot]

    def bring(self, whole: Tensor, home: torch.device, slot: int) -> Tensor:
        return copies.copy_on(self.place(home, slot), whole) if slot and whole.is_cuda else whole

    def forget_copies(self, wholes: Iterable[Tensor]) -> None:
        copies.forget(wholes)

    def all_reduce(self, parts: Sequence[Tensor], remote: object = None, **_: bool) -> Callable[[], Tensor]:
        home = parts[0].device
        # The terms change in a single call, so that an interrupt cannot leave some of them counted twice.
        others = parts[1].to(home, copy=True)
        for part in parts[2:]:
            others += part.to(home)
        parts[0].add_(others)
        return lambda: parts[0]

    def all_gather(self, parts: Sequence[Tensor], lengths: Sequence[int], remote: object = None) -> Sequence[Tensor]:
        return [part.to(parts[0].device) for part in parts]
