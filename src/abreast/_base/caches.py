"""A script whose lengths vary needs plans for each length. A full cache must not lose those that are still in use."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

MOST_PLANS = 180_000  # of about 9 KB each. A transformer needs about 150 for each length.


class RecentlyUsed(Generic[T]):
    """A cache of at most `size` values, which drops the one that has been unused for longest."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._values: OrderedDict[Hashable, T] = OrderedDict()

    def __len__(self) -> int:
        return len(self._values)

    def values(self) -> list[T]:
        return list(self._values.values())

    def find(self, key: Hashable) -> T | None:
        if (value := self._values.get(key)) is not None:
            self._values.move_to_end(key)
        return value

    def keep(self, key: Hashable, value: T) -> T:
        """Returns the value."""
        self._values[key] = value
        while len(self._values) > self.size:
            self._values.popitem(last=False)
        return value

    def clear(self) -> None:
        self._values.clear()
