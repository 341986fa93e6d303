"""Which rules a piece of code makes use of."""

import contextlib

import torch

from abreast._base.patching import patched
from abreast._ops.operators import aten, operator_of
from abreast._ops.rules.linear import LINEAR
from abreast._ops.rules.notation import COMPOSITIONS, RULES
from abreast._split.plans.dropout import _MaskRoutine
from abreast._split.plans.rows import RowPlan
from abreast._split.plans.sums import SumPlan
from abreast._split.tally import Reason, Tally

TABLES = {"rule": RULES, "composition": COMPOSITIONS, "linear": LINEAR}
_seen = []


def _name(kind, op):
    """An operator and its in-place twin share a rule."""
    return f"{kind} {op}".removesuffix("_")


def _note(kind, operator):
    for names in _seen:
        names.add(_name(kind, operator.op if operator.op in TABLES[kind] else operator.packet))


def _noting(composition):
    def run(call):
        result = composition(call)
        if result is not NotImplemented:
            _note("composition", call.operator)
        return result

    return run


# Plans keep the composition that they were made with, so these stay for as long as the tests run.
COMPOSITIONS.update({op: _noting(composition) for op, composition in COMPOSITIONS.items()})


@contextlib.contextmanager
def noting_rules(ran, missing=None):
    run_rows, local_terms, gathered = RowPlan._run, SumPlan._local, Tally.gathered

    def rows(plan, *arguments):
        results = run_rows(plan, *arguments)
        _note("rule", plan._signature.operator)
        return results

    run_masks = _MaskRoutine.on_rows

    def masks(routine, *arguments):
        _note("rule", operator_of(aten.native_dropout.default if routine.output else aten.bernoulli_.float))
        return run_masks(routine, *arguments)

    def terms(plan, *arguments):
        _note("linear", plan._signature.operator)
        return local_terms(plan, *arguments)

    def gather(tally, why, nbytes):
        if why.reason is Reason.NO_RULE and missing is not None:
            missing.add(why.operator)
        gathered(tally, why, nbytes)

    _seen.append(ran)
    try:
        with (
            patched(RowPlan, _run=rows),
            patched(SumPlan, _local=terms),
            patched(Tally, gathered=gather),
            patched(_MaskRoutine, on_rows=masks),
        ):
            yield
    finally:
        _seen.pop()


def _can_arrive(op):
    """Autograd spells some operators in terms of others, before any rule could see them."""
    overloads = [op] if isinstance(op, torch._ops.OpOverload) else [getattr(op, name) for name in op.overloads()]
    known = [operator_of(each) for each in overloads if torch._C._dispatch_has_kernel(each.name())]
    return any(each.composite_kernel is None and not each.has_out for each in known)


def unseen_rules(ran):
    names = {_name(kind, op) for kind, table in TABLES.items() for op in table if _can_arrive(op)}
    return sorted(names - ran)
