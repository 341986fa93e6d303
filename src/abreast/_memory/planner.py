"""From a script to its plan."""

import shlex

from abreast._errors import UsageError
from abreast._memory.batches import Batches
from abreast._memory.breakdown import Breakdown
from abreast._memory.cards import COMMON_CARDS, Card
from abreast._memory.doubts import doubts
from abreast._memory.growth import growth_of
from abreast._memory.remedies import Remedies
from abreast._memory.replay import fits
from abreast._memory.run import Variant
from abreast._memory.runner import with_runner
from abreast._memory.study import Study
from abreast._report.plan import Basis, Plan
from abreast._script.job import Program


def plan_of(program: Program, card: Card, ranks: int) -> Plan:
    return with_runner(card, lambda runner: _plan(Study(runner, Variant(program, ranks), card)))


def _plan(study: Study) -> Plan:
    run, peak, budget, program = study.run, study.peak, study.budget, study.variant.program
    if not peak.allocated:
        advice = "" if budget.card.is_cpu else " on a GPU. For a script that trains on the CPU, pass `--gpu cpu`"
        raise UsageError(f"the script put no tensor{advice or ' in memory'}.")
    if not run.trace.modules and not run.backward_passes and not run.steps:
        raise UsageError("the script ended before it ran any model, so there is nothing to plan.")
    with_other_guesses = study.start(guesses_otherwise=True) if run.guessed_at else None
    remedies = Remedies(study) if run.backward_passes or run.steps else None
    pending_growth = None if run.inputs is None else growth_of(study, run.inputs)
    batches = None if run.inputs is None else Batches(study, run.inputs)
    if remedies is not None and batches is not None:
        remedies.consider(batches)
    max_batch, basis = (None, Basis.NOT_TRACED) if batches is None else batches.largest()
    growth = None if pending_growth is None else pending_growth()
    ranked = () if remedies is None else remedies.ranked()
    notes = list(doubts(study, with_other_guesses))
    if growth is None and run.inputs is not None and run.inputs.size is not None:
        notes.append(
            f"There is no table of sizes, since the script could not be run with another than {run.inputs.size}."
        )
    others = () if peak.fits or budget.card.is_cpu else COMMON_CARDS
    breakdown = Breakdown(study.trace, peak)
    return Plan(
        command=shlex.join(["-m"] * program.is_module + [program.target, *program.arguments]),
        gpu=budget.card.name,
        gpus=budget.ranks,
        total_bytes=budget.card.total_bytes,
        usable_bytes=budget.nbytes,
        fits=peak.fits,
        peak_allocated_bytes=peak.allocated,
        peak_reserved_bytes=peak.reserved,
        peak_between_operators_bytes=peak.between_operators,
        peak=breakdown.moment_of_peak(),
        fits_on=next((each.name for each in others if fits(study.trace, budget._replace(card=each))), None),
        batch=None if batches is None else batches.own,
        max_batch=max_batch,
        max_batch_basis=basis,
        breakdown=breakdown.by_kind(),
        by_module=breakdown.by_module(),
        by_line=breakdown.by_line(),
        largest_tensors=breakdown.largest_tensors(),
        growth=growth,
        remedies=ranked,
        notes=tuple(notes),
        timeline=breakdown.timeline(),
    )
