"""Your one-GPU training script, on N GPUs, with the same answer and no rewrite."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from abreast._diagnose.model import check as check
    from abreast._explain import explain as explain
    from abreast._explain import whole as whole
    from abreast._user_rules import rule as rule
    from abreast._virtual.simulation import simulate as simulate

_HOMES = {
    "check": "abreast._diagnose.model",
    "explain": "abreast._explain",
    "simulate": "abreast._virtual.simulation",
    "rule": "abreast._user_rules",
    "whole": "abreast._explain",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `abreast --help` and a mistyped command should not cost.
    if name not in _HOMES:
        raise AttributeError(f"module 'abreast' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
