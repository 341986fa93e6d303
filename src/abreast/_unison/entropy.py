"""What the system would draw at random is derived from the job's secret, and so is the same on every rank.

A draw depends on its stack and on how often that has drawn. That needs no message, so it holds in other threads too.
"""

import hashlib
import os
import random
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from abreast._patching import patched
from abreast._unison.calls import Calls, Role, standing_for

_NAME_LETTERS = "abcdefghijklmnopqrstuvwxyz0123456789_"


class _Source:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._stock = os.urandom
        self._secret = hashlib.sha256(b"entropy" + calls.ranks.network.secret).digest()
        self._draws: Counter[int] = Counter()

    def urandom(self, size: int, /) -> bytes:
        role, key = self._calls.here()
        if role is Role.OWN or size < 0:
            return self._stock(size)
        self._draws[key] += 1
        return hashlib.shake_256(self._secret + f"{key} {self._draws[key]}".encode()).digest(size)

    def number(self, size: int) -> int:
        return int.from_bytes(self.urandom(size))

    def names(self) -> Iterator[str]:
        while True:
            yield "".join(_NAME_LETTERS[byte % len(_NAME_LETTERS)] for byte in self.urandom(8))


def _seeding(source: _Source, stock: Callable[..., None]) -> Any:
    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        stock(self, source.number(32) if a is None else a, version)

    return standing_for(stock, seed)


@contextmanager
def shared_entropy(calls: Calls) -> Iterator[None]:
    source = _Source(calls)
    urandom = standing_for(os.urandom, source.urandom)
    seed = _seeding(source, random.Random.seed)
    shared = random.seed.__self__  # type: ignore[attr-defined]

    def seed_torch() -> int:
        return int(torch.manual_seed(source.number(8)).initial_seed())

    def seed_card() -> None:
        torch.cuda.manual_seed(source.number(8))

    with (
        patched(os, urandom=urandom),
        patched(random.Random, seed=seed),
        patched(random, _urandom=urandom, seed=seed.__get__(shared)),  # `secrets` and numpy draw from the first
        patched(tempfile, _get_candidate_names=source.names),
        patched(uuid, uuid1=calls.agreed(uuid.uuid1)),
        patched(torch, seed=seed_torch),
        patched(torch.random, seed=seed_torch),
        patched(torch.cuda, seed=seed_card, seed_all=seed_card),
    ):
        yield
