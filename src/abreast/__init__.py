"""Your one-GPU training script, on N GPUs, with the same answer and no rewrite."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from abreast._explain import explain, whole

__all__ = ["explain", "whole"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `abreast --help` and a mistyped command should not cost.
    if name not in __all__:
        raise AttributeError(f"module 'abreast' has no attribute {name!r}")
    from abreast import _explain

    return getattr(_explain, name)
