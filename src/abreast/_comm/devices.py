"""What split tensors need from whatever holds their parts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from abreast._comm.parcels import with_memory

if TYPE_CHECKING:
    from abreast._comm.followers import Followers
    from abreast._comm.instructions import Remote


class Pooling(Protocol):
    """A routine with an all-gather in its middle. Each device contributes `length` numbers of type `dtype`."""

    length: int
    dtype: torch.dtype

    def followers_row(self, device: int, row: list[Any]) -> list[Any]:
        """Make what a follower has been sent into its arguments."""

    def contribution(self, device: int, /, *row: Any) -> Tensor: ...

    def results(self, device: int, gathered: Tensor, /, *row: Any) -> list[Tensor]:
        """`gathered` has a row for each device's contribution. That of a follower which has failed is zeros."""


class Devices(ABC):
    """`count` devices, of which this process holds those in `held`. A list of parts has one for each of `held`.

    The other parts are with `followers`, and a `Remote` stands for them.
    """

    reads_wholes_in_place = True  # and so `bring` need not be asked
    suits_extension = True  # which moves nothing between cards
    are_alike = True  # whether a kernel gives the same bits, and draws the same numbers, on every device
    followers: "Followers | None" = None

    def __init__(self, count: int, held: tuple[int, ...], description: str) -> None:
        self.description = description
        self.count = count
        self.held = held

    @property
    def are_reachable(self) -> bool:
        """False in a forked child, which has only its parent's own parts."""
        return True

    @property
    def copies_wholes(self) -> bool:
        """Whether the other devices must be sent any whole tensor that they read."""
        return len(self.held) < self.count

    def can_cut(self, tensor: Tensor) -> bool:
        return tensor.is_cuda or tensor.is_cpu

    def has_card(self, index: int) -> bool:
        """Whether a tensor can really lie on this card. On a lead, every card's name means its own."""
        return False

    def own_arguments(self) -> Mapping[str, Callable[[Any, int], Any]]:
        """For an operator's arguments of these names, how to get each slot's value from the script's."""
        return {}

    def launch(self, part: Tensor, kernel: Callable[[list[Any]], Any], row: list[Any]) -> Any:
        """Run someone else's kernel on a part. It may launch on the current card, and not on the part's."""
        return kernel(row)

    @abstractmethod
    def all_reduce(
        self, parts: Sequence[Tensor], remote: "Remote | None" = None, *, of_gradients: bool = False
    ) -> Callable[[], Tensor]:
        """Prepare to add up every device's flat part, perhaps in place. Returns the function that waits for the sum."""

    def start(self, total: Callable[[], Tensor]) -> None:  # noqa: B027
        """Let a sum that `all_reduce` has prepared get under way."""

    def remote_of(self, total: Callable[[], Tensor]) -> "Remote | None":
        """What followers hold a finished sum under, if they have it too."""
        return None

    def apart(
        self,
        total: Callable[[], Tensor],
        summed: Tensor,
        home: torch.device,
        routine: Callable[..., Sequence[Tensor]],
        *row: Any,
    ) -> Sequence[Tensor]:
        """Return `routine(0, summed, *row)`, where `total` has given `summed`. Followers that have it do the same."""
        return routine(0, summed if summed.device == home else summed.to(home), *row)

    @abstractmethod
    def all_gather(
        self, parts: Sequence[Tensor], lengths: Sequence[int], remote: "Remote | None" = None
    ) -> Sequence[Tensor] | Tensor:
        """The bytes of every device's part, given how many each has. They may come as the rows of one new tensor."""

    def all_to_all(
        self, parts: Sequence[Tensor], lengths: Sequence[Sequence[int]], remote: "Remote | None" = None
    ) -> tuple[list[Tensor], "Remote | None"]:
        """Device a's flat part has `lengths[a][b]` elements for each device b in turn. Returns what each has got."""
        pieces = [part.split(list(own)) for part, own in zip(parts, lengths, strict=True)]
        return [torch.cat([each[slot].to(part.device) for each in pieces]) for slot, part in enumerate(parts)], None

    def run_pooling(
        self, routine: Pooling, rows: Sequence[Sequence[Any]], followers_row: Sequence[Any], results: int
    ) -> tuple[list[list[Tensor]], Sequence["Remote | None"]]:
        """Run a routine on every device. Returns the results of each held device, and those that followers keep."""
        own = [routine.contribution(device, *row) for device, row in zip(self.held, rows, strict=True)]
        as_bytes = [with_memory(each).view(torch.uint8) for each in own]
        gathered = torch.stack(list(self.all_gather(as_bytes, [len(as_bytes[0])] * self.count))).view(routine.dtype)
        each_devices = zip(self.held, own, rows, strict=True)
        made = [routine.results(device, gathered.to(like.device), *row) for device, like, row in each_devices]
        return made, [None] * results

    def make(self, routine: Callable[..., Sequence[Tensor]], *row: object) -> "Remote | None":
        """Have each follower, if there are any, keep the one tensor that `routine(device, *row)` gives it."""
        return None

    def roll_call(self) -> None:  # noqa: B027
        """Raise any error that another device has met so far."""

    def start_roll_call(self, undo: Callable[[], None]) -> None:  # noqa: B027
        """Ask the other devices for their errors so far. If they have one, the next wait calls `undo` and raises it."""

    def read_roll_calls(self) -> None:  # noqa: B027
        """Wait for the answers to `start_roll_call`, and raise any error that they hold."""

    def place(self, home: torch.device, slot: int) -> torch.device:
        """Where the part in this slot of `held` lies, for a tensor that the script sees on `home`."""
        return home

    def bring(self, whole: Tensor, home: torch.device, slot: int) -> Tensor:
        """A whole tensor, where this slot's share of an operator that runs on `home` can read it."""
        return whole

    def forget_copies(self, wholes: Iterable[Tensor]) -> None:  # noqa: B027
        """Free the other devices' copies of tensors that are about to change."""
