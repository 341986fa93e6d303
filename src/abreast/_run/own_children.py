"""Followers are children of the script's process, so a loop that waits until no child is left would never end."""

import errno
import os
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from abreast._base.patching import around, wrapped


def waiting_only_for_own_children(followers: Collection[int]) -> AbstractContextManager[None]:
    """`followers` are their process ids."""

    def for_any_child(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        listings = Path("/proc/self/task").glob("*/children")
        children = {int(child) for listing in listings for child in listing.read_text().split()}
        if children and children.issubset(followers):
            raise ChildProcessError(errno.ECHILD, os.strerror(errno.ECHILD))
        return stock(*args, **kwargs)

    def for_a_child(stock: Callable[..., Any], /, pid: int, options: int) -> Any:
        return for_any_child(stock, pid, options) if pid == -1 else stock(pid, options)

    any_child, a_child = around(for_any_child), around(for_a_child)
    return wrapped(os, wait=any_child, wait3=any_child, waitpid=a_child, wait4=a_child)
