"""The script tells us of few of its tensors and optimizers, so they are found among all of Python's objects."""

import gc
from itertools import compress
from typing import Any


def live_objects(*kinds: type) -> list[Any]:
    """Return the instances of these classes. No Python code runs for each object, since there may be a million."""
    wanted, waiting = set(), list(kinds)
    while waiting:
        wanted.add(id(kind := waiting.pop()))
        waiting += type.__subclasses__(kind)
    objects = gc.get_objects()
    return list(compress(objects, map(wanted.__contains__, map(id, map(type, objects)))))
