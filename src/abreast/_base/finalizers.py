"""A script's `__del__` may read a tensor that lies in a cycle of garbage, or keep it for later.

The collector clears the weak references to everything in such a cycle before it calls any finalizer. We learn from weak
references which parts the followers may drop, so what stands behind a tensor must never count as part of that garbage.
"""

import ctypes
import gc
import inspect
from collections.abc import Callable

from abreast._base.frames import is_users

# The object is then freed only with its last reference. So it must hold nothing that leads back to its holders.
outlive_finalizers: Callable[[object], None] = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyObject_GC_UnTrack", ctypes.pythonapi)
)

_finalize = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_CallFinalizer", ctypes.pythonapi))


def run_scripts_finalizers() -> None:
    """Call the script's own `__del__` methods now. Python would do so only as it shuts down, with no followers left."""
    objects = gc.get_objects()
    methods = {kind: inspect.getattr_static(kind, "__del__", None) for kind in set(map(type, objects))}
    kinds = {
        kind
        for kind, method in methods.items()
        if inspect.isfunction(method) and is_users(method.__code__.co_filename, method.__module__)
    }
    for each in objects if kinds else ():
        if type(each) in kinds:
            _finalize(each)  # which Python then does not call again
