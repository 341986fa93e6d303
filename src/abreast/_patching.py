"""Temporary changes to other people's modules and classes."""

from collections.abc import Iterator
from contextlib import contextmanager

_ABSENT = object()


@contextmanager
def patched(owner: object, **attributes: object) -> Iterator[None]:
    """Set attributes on a module or class, then put back exactly what it had, inherited or not."""
    before = {name: vars(owner).get(name, _ABSENT) for name in attributes}
    for name, value in attributes.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)
