"""The extension writes the commonest instructions itself. For anything rare, it asks Python through these."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from abreast._base.frames import in_users_code, user_line
from abreast._base.order import LOCK
from abreast._comm import copies
from abreast._comm import instructions as code
from abreast._comm.followers import Followers
from abreast._comm.instructions import Remote
from abreast._comm.mirrors import MOST_INLINE_BYTES
from abreast._comm.parcels import pickled


class Errands:
    def __init__(self, followers: Followers) -> None:
        self.followers, self.order, self.records = followers, LOCK, copies.records
        self.most_inline_bytes = MOST_INLINE_BYTES
        self.in_users_code: Callable[[Any], bool] = in_users_code
        self._constants: dict[Hashable, Remote] = {}

    def constant(self, value: Hashable) -> int:
        """The number under which the followers have it, for good."""
        if value not in self._constants:
            self._constants[value] = self.followers.define(pickled(value))
        return self._constants[value].number

    def line(self) -> int:
        return self.constant(tuple(user_line()))

    def mirror(self, whole: Tensor) -> tuple[Remote, tuple[int, ...], int] | None:
        """With the tensor's strides and offset in it. None where it needs none."""
        self.followers.open_cards(whole.device)
        kind, *found = self.followers.mirrors.argument(whole, held := [])  # type: ignore[var-annotated]
        return (held[0], *found[2][1:]) if kind == code.MIRROR else None

    def forgive_failure(self) -> None:
        self.followers.stream.forgive(has_lead_failed=True)

    def send_entire(self, whole: Tensor) -> bool:
        """Unless writes to it would go unnoticed."""
        if copies.can_watch(whole.untyped_storage()):
            self.followers.mirrors.entire(whole)
        return self.followers.mirrors.has_entire(whole)
