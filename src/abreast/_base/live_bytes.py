"""A running total of the memory that some objects stand for, which falls as they die."""

import weakref
from typing import Generic, TypeVar

T = TypeVar("T")


class LiveBytes(Generic[T]):
    def __init__(self) -> None:
        self._sizes: dict[weakref.ref[T], int] = {}
        self._dead: list[weakref.ref[T]] = []  # a finalizer written in Python could swallow a Ctrl-C
        self._nbytes = 0

    def __contains__(self, member: T) -> bool:
        return weakref.ref(member) in self._sizes

    def add(self, member: T, nbytes: int) -> None:
        self._sizes[weakref.ref(member, self._dead.append)] = nbytes
        self._nbytes += nbytes

    def discard(self, member: T) -> None:
        self._nbytes -= self._sizes.pop(weakref.ref(member), 0)

    @property
    def nbytes(self) -> int:
        while self._dead:
            self._nbytes -= self._sizes.pop(self._dead.pop(), 0)
        return self._nbytes

    def listed(self) -> list[T]:
        """The members that are alive, in the order in which they were added."""
        return [member for reference in list(self._sizes) if (member := reference()) is not None]
