"""Your one-GPU training script, on N GPUs, with the same answer and no rewrite."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from abreast._run.fit_function import fit as fit
    from abreast._run.lead_only import is_lead as is_lead
    from abreast._run.lead_only import lead_only as lead_only
    from abreast._run.parallel.data_parallel import DataParallel as DataParallel
    from abreast._run.parallel.parallelize import parallelize as parallelize
    from abreast._simulator.simulation import simulate as simulate
    from abreast._split.by_hand import split as split
    from abreast._split.by_hand import whole as whole
    from abreast._split.explain import explain as explain
    from abreast._split.user_rules import rule as rule
    from abreast._tools.check.check_model import check as check
    from abreast._tools.plan.plan_function import plan as plan

__version__ = "0.1.0"
_HOMES = {
    "DataParallel": "abreast._run.parallel.data_parallel",
    "check": "abreast._tools.check.check_model",
    "explain": "abreast._split.explain",
    "fit": "abreast._run.fit_function",
    "is_lead": "abreast._run.lead_only",
    "lead_only": "abreast._run.lead_only",
    "parallelize": "abreast._run.parallel.parallelize",
    "plan": "abreast._tools.plan.plan_function",
    "simulate": "abreast._simulator.simulation",
    "rule": "abreast._split.user_rules",
    "split": "abreast._split.by_hand",
    "whole": "abreast._split.by_hand",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `abreast --help` and a mistyped command should not cost.
    if name not in _HOMES:
        raise AttributeError(f"module 'abreast' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
