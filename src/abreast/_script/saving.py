"""`torch.save` on N ranks: one rank writes the file, whole or not at all, and then every rank can read it."""

import contextlib
import functools
import io
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import torch

from abreast._devices.ranks import Ranks
from abreast._patching import patched
from abreast._split.tally import Reason, Why
from abreast._split.tensor import gather_within

_PLAIN_FILES = (io.FileIO, io.BufferedWriter, io.BufferedRandom)


@contextlib.contextmanager
def saving_once(ranks: Ranks) -> Iterator[None]:
    stock = torch.save

    @functools.wraps(stock)
    def save(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        def write(target: Any) -> None:
            stock(obj, target, *args, **kwargs)

        identity = _identity(f)
        if identity is None or not ranks.can_meet:
            _write(f, write)
        else:
            gather_within(obj, Why("torch.save", Reason.LEAVES_TORCH))
            _write_once(ranks, f, identity, write)

    with patched(torch, save=save), patched(torch.serialization, save=save):
        yield


def _identity(target: Any) -> Hashable | None:
    """What tells whether two ranks mean the same file. Memory, and streams with a state, are each rank's own."""
    if isinstance(target, str | os.PathLike):
        return os.path.realpath(target)
    if type(target) in _PLAIN_FILES and target.seekable():
        with contextlib.suppress(OSError):
            status = os.fstat(target.fileno())
            return status.st_dev, status.st_ino
    return None


def _write_once(ranks: Ranks, target: Any, identity: Hashable, write: Callable[[Any], None]) -> None:
    is_open = not isinstance(target, str | os.PathLike)
    if is_open:
        target.flush()
    writer = ranks.exchange(identity).index(identity)  # ranks name different files if the name is a temporary one
    outcome: int | Exception = 0
    if writer == ranks.rank:
        try:
            _write(target, write)
            outcome = target.tell() if is_open else 0
        except Exception as error:
            outcome = error
    outcomes = ranks.exchange(outcome if isinstance(outcome, int) else _sendable(outcome))
    # Every rank raises, so that the script's `except` keeps them together.
    for each in (outcome, *outcomes):
        if isinstance(each, Exception):
            raise each
    if is_open:
        target.seek(outcomes[writer])


def _write(target: Any, write: Callable[[Any], None]) -> None:
    """A job that is ended meanwhile must leave the earlier checkpoint as it was."""
    path = Path(os.path.realpath(target)) if isinstance(target, str | os.PathLike) else None
    is_replaceable = path is not None and (not path.exists() or (path.is_file() and os.access(path, os.W_OK)))
    if path is None or not is_replaceable or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        write(target)
        return
    with tempfile.TemporaryDirectory(prefix=".abreast-", dir=path.parent) as folder:
        draft = Path(folder, Path(target).name)  # torch names the archive's contents after the file
        write(draft)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)


def _sendable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error
