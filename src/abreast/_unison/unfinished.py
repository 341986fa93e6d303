"""A checkpoint that is being replaced is never the only one, whenever and however its writer is stopped.

A rank lists such writes in the job's folder, so that the launcher can clear up after one that was killed.
"""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from abreast._frames import printable

T = TypeVar("T")


class Unfinished:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._numbers = itertools.count()

    def replace(self, target: Any, write: Callable[[Any], T]) -> T:
        """Let `write` make a draft, and give that the target's name once it is complete."""
        path = Path(os.path.realpath(target))
        if not _is_replaceable(path):
            return write(target)
        folder = path.with_name(f".abreast-{secrets.token_hex(6)}")
        draft = folder / Path(target).name  # writers take a format, or an archive's name, from the file's
        listing = self._list({"draft": str(folder)})
        try:
            folder.mkdir()
            result = write(str(draft))
            if draft.exists():
                if path.exists():
                    shutil.copymode(path, draft)
                draft.replace(path)
            return result
        except Exception as error:
            if folder.is_dir() and (obstacle := _obstacle(draft)) is not None:
                error.add_note(f"abreast: {printable(str(target))} could not be written: {obstacle}.")
            raise
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            listing.unlink(missing_ok=True)

    def set_aside(self, target: Any) -> Callable[[bool], None] | None:
        """For a file that the script will write bit by bit, and may read meanwhile.

        Returns what to call, with whether the new file is complete, when the earlier one is no longer needed.
        """
        path = Path(os.path.realpath(target))
        if not (path.is_file() and _is_replaceable(path)) or (status := path.stat()).st_nlink > 1 or not status.st_size:
            return None
        earlier = path.with_name(f".abreast-earlier-{path.name}")
        listing = self._list({"path": str(path), "earlier": str(earlier)})
        try:
            path.replace(earlier)
        except OSError:  # its name is too long, or it is a mount of its own
            listing.unlink(missing_ok=True)
            return None
        with contextlib.suppress(OSError):  # opening it will raise that again
            path.touch()
            path.chmod(stat.S_IMODE(status.st_mode))

        def settle(is_complete: bool) -> None:
            earlier.unlink(missing_ok=True) if is_complete else _put_back(path, earlier)
            listing.unlink(missing_ok=True)

        return settle

    def _list(self, entry: dict[str, str]) -> Path:
        """Before anything is touched, and until all is done: an exception can come between any two lines."""
        listing = self._folder / f"unfinished-{os.getpid()}-{next(self._numbers)}"
        with contextlib.suppress(OSError):
            listing.write_text(json.dumps(entry))
        return listing


def clear_up(folder: Path) -> None:
    """Once the ranks have ended."""
    for listing in folder.glob("unfinished-*"):
        with contextlib.suppress(OSError, ValueError):
            entry = json.loads(listing.read_text())
            if "draft" in entry:
                shutil.rmtree(entry["draft"])
            else:
                _put_back(Path(entry["path"]), Path(entry["earlier"]))


def _obstacle(draft: Path) -> str | None:
    """On a full disk, torch speaks only of an unexpected position."""
    try:
        with draft.open("ab") as file:
            file.write(bytes(1 << 20))
    except OSError as error:
        return error.strerror
    return None


def _is_replaceable(path: Path) -> bool:
    is_writable = not path.exists() or (path.is_file() and os.access(path, os.W_OK))
    return is_writable and path.parent.is_dir() and os.access(path.parent, os.W_OK)


def _put_back(path: Path, earlier: Path) -> None:
    if not earlier.exists():
        return
    message = f"{path} was not written to its end, so its earlier version is back."
    with contextlib.suppress(OSError):
        if path.stat().st_size:
            message += f" The new part is in {path.replace(path.with_name(f'{path.name}.incomplete')).name}."
    earlier.replace(path)
    os.write(2, f"abreast: {printable(message)}\n".encode())
