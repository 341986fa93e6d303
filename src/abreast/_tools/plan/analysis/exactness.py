"""Whether a remedy keeps the answer depends on the script, so a plan claims it only where the trace shows it."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from abreast._tools.plan.tracing.trace import Kind, Operation, Phase, Trace
from abreast._tools.plan.tracing.traced_run import Run
from abreast._tools.plan.tracing.training_phases import STEPS

_FORWARDS = Phase.FORWARD, Phase.RECOMPUTATION


class Exactness(NamedTuple):
    answer: Literal["yes", "unknown", "no"]
    reason: str = ""


EXACT, INEXACT = Exactness("yes"), Exactness("no")


def worst(*found: Exactness) -> Exactness:
    """With all the reasons against."""
    answers = {each.answer for each in found}
    if answers <= {"yes"}:
        return found[0] if found else EXACT
    reasons = dict.fromkeys(each.reason for each in found if each.answer != "yes")
    return Exactness("no" if "no" in answers else "unknown", " ".join(reasons))


def place_of(operation: Operation) -> str:
    module = operation.site.module
    return f"{operation.call.name} of {operation.site.line}{f', in {module}' * bool(module)}"


class _State(NamedTuple):
    """Something that a module's forward changes, and that outlasts the call."""

    changed_by: Operation
    storage: int
    is_sure: bool  # or it may be a result that the script hands back


def _states(run: Run) -> Iterator[_State]:
    trace, start = run.trace, run.entrance.at if run.entrance else 0
    forward = [each for each in trace.operations[start:] if each.phase is Phase.FORWARD and each.site.module]
    last_steps = {(each.site, each.call.operator): each.step for each in forward}
    for operation in forward:
        yield from (_State(operation, index, True) for index in operation.writes if _lasts(trace, index, operation))
        for index in set(operation.reads) - {None}:
            maker = trace.operations[(storage := trace.storages[index or 0]).born]
            is_replaced = last_steps.get((maker.site, maker.call.operator), -1) > maker.step  # unlike a table made once
            if index in maker.makes and maker.phase in _FORWARDS and maker.step < operation.step and is_replaced:
                yield _State(maker, index or 0, storage.kind is Kind.WEIGHTS)


def _lasts(trace: Trace, index: int, writer: Operation) -> bool:
    storage = trace.storages[index]
    return storage.kind in (Kind.WEIGHTS, Kind.OTHER) or trace.operations[storage.born].step < writer.step


def _against(states: list[_State], consequence: str) -> list[Exactness]:
    if (state := max(states, key=lambda each: each.is_sure, default=None)) is None:
        return []
    what = "changes the model's state" if state.is_sure else "makes a tensor that the next step reads"
    return [
        Exactness(
            "no" if state.is_sure else "unknown", f"Forward {what}, at {place_of(state.changed_by)}. {consequence}"
        )
    ]


def _for_want_of_steps(run: Run) -> list[Exactness]:
    reason = "Two steps were not traced, so state that one hands to the next may have gone unseen."
    return [Exactness("unknown", reason)] * (run.steps < STEPS)


def of_repeating_forward(run: Run) -> Exactness:
    """Of calling the model several times in a step, as accumulation does."""
    found = _against(list(_states(run)), "Each chunk would do so.") + _for_want_of_steps(run)
    if changed := run.changed_by_forward:
        found.append(Exactness("unknown", f"Forward changes {changed}, and each chunk would."))
    return worst(*found)


def of_recomputing(checkpointed: Run) -> Exactness:
    again = [each for each in checkpointed.trace.operations if each.phase is Phase.RECOMPUTATION]
    modules, read = {each.site.module for each in again}, {index for each in again for index in each.reads}
    states = [each for each in _states(checkpointed) if each.changed_by.site.module in modules or each.storage in read]
    found = _against(states, "Recomputing would do so twice in each step.") + _for_want_of_steps(checkpointed)
    if draw := next((each for each in again if each.call.is_random and "generator" in each.call.arguments), None):
        found.append(
            Exactness("no", f"Recomputing would draw other numbers from its own generator at {place_of(draw)}.")
        )
    if changed := checkpointed.changed_by_backward:
        found.append(Exactness("unknown", f"Recomputing changes {changed} once more."))
    return worst(*found)
