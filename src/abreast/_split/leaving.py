"""Two ways out of the script's process, a file and a fork, after which it is too late to gather."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from abreast import _torch
from abreast._base.patching import around, wrapped
from abreast._split.session import Session
from abreast._split.storage import RowStorage, SumStorage
from abreast._split.tally import Reason, Why
from abreast._split.tensor import gather_within

SAVING = Why("torch.save", Reason.LEAVES_TORCH)


@contextmanager
def saving_gathered() -> Iterator[None]:
    """`torch.save` empties its file first. If a follower has died, it must fail before that."""

    def save(stock: Callable[..., None], /, obj: object, *args: Any, **kwargs: Any) -> None:
        gather_within(obj, SAVING)
        stock(obj, *args, **kwargs)

    with wrapped(torch, save=around(save)), wrapped(torch.serialization, save=around(save)):
        yield


@contextmanager
def gathering_before_forks(session: Session) -> Iterator[None]:
    """A loader's worker may read features that a model has made. It could not read a card's on one device either."""
    sessions = [session]

    def gather() -> None:
        if not sessions or not sessions[0].devices.are_reachable:
            return
        for storage in sessions[0].with_followers():
            if all(part.is_cpu and not _torch.has_own_dispatch(part) for part in storage.parts):
                with suppress(Exception):  # whoever reads it will be told
                    if isinstance(storage, SumStorage):
                        storage.whole(SAVING)
                    elif isinstance(storage, RowStorage) and storage.copy is None:
                        storage.gather()

    os.register_at_fork(before=gather)
    try:
        yield
    finally:
        sessions.clear()
