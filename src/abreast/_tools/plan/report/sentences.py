"""The sentences and tables of a plan, which the terminal and the page share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from abreast._base.words import amount
from abreast._fit import outcome
from abreast._tools.plan.report.figures import MOST_ROWS, Basis, Share

if TYPE_CHECKING:
    from abreast._tools.plan.report.results import Growth, Plan, Remedy

Table = list[list[str]]  # its first row is its heading
_BASES = {
    Basis.SCALED: ", scaled from traces at two batches",
    Basis.ASSUMED: ", an estimate: the script could not be run with another batch",
}


def kind_name(kind: str) -> str:
    return kind.replace("_", " ")


def verdict(plan: Plan) -> str:
    where = f"the {plan.gpu}" if plan.gpus == 1 else f"each of {plan.gpus} ranks on the {plan.gpu}"
    where += " with --fit" * (plan.fit is not None and plan.fit.has_remedies and plan.fit.fits)
    return f"{'Does not fit' if not plan.fits else 'Probably fits' if plan.unseen else 'Fits'} on {where}"


def figures(plan: Plan) -> str:
    peak = f"{amount(plan.peak_allocated_bytes)} allocated and {amount(plan.peak_reserved_bytes)} reserved at the peak"
    peak += " before it grows" * (plan.leak is not None and plan.peak_allocated_bytes < plan.usable_bytes)
    return f"{peak}, against {amount(plan.usable_bytes)} usable of {amount(plan.total_bytes)}."


def trouble(plan: Plan) -> str:
    """What goes wrong after the first steps."""
    if (leak := plan.leak) is not None:
        fate = f"runs out of memory at about step {leak.out_of_memory_at:,}"
        fate = f"It {fate}" if leak.runs_out else f"It would run {fate.removeprefix('runs ')}, of {leak.steps:,}"
        cause = f"each step adds {amount(leak.bytes_per_step)}, which the result of {leak.line} holds on to"
        return f"{fate}: {cause}. {leak.fix}"
    if plan.runs_out_before_model_at is not None:
        return f"It runs out of memory at {plan.runs_out_before_model_at}, before the model is first called."
    if (rounds := plan.rounds) is not None and rounds.out_of_memory_at is not None:
        fate = "runs out of memory" if rounds.out_of_memory_at <= rounds.count else "would run out of memory"
        cause = f": each adds {amount(rounds.cache_bytes_per_round)} to a cache" * bool(rounds.cache_bytes_per_round)
        return f"The loop at {rounds.line} {fate} at about round {rounds.out_of_memory_at:,}{cause}."
    if rounds is not None and rounds.cache_bytes_per_round and not plan.fits:
        return f"Each round of the loop at {rounds.line} adds {amount(rounds.cache_bytes_per_round)} to a cache."
    worst = max(plan.phases, key=lambda each: each.peak_allocated_bytes, default=None)
    if plan.fits or worst is None or worst.name == "training":
        return ""
    fix = " Put it under torch.no_grad()." if "gradients" in worst.name else " Give it a smaller batch, or use --fit."
    return f"The highest peak is in {worst.name}, at {worst.line}.{fix}"


def extent(plan: Plan) -> str:
    close = " This is a close call: 5% of the memory decides it, and a plan can be that far off."
    return " ".join(filter(None, [plan.covers, _untraced_rounds(plan), plan.unseen])) + close * plan.is_close


def _untraced_rounds(plan: Plan) -> str:
    if (rounds := plan.rounds) is None or rounds.count == rounds.traced:
        return ""
    length = f"{'at least ' * (not rounds.is_complete)}{rounds.count:,} rounds"
    return f"The loop at {rounds.line} has {length}: {rounds.traced} were traced, and the rest are extrapolated."


def phases(plan: Plan) -> Table:
    rows = ([each.name, amount(each.peak_allocated_bytes), each.line] for each in plan.phases)
    return [["By phase", "Peak", "Line"], *rows]


def outlook(plan: Plan) -> str:
    sentences = []
    if not plan.fits and plan.peak_allocated_bytes <= plan.usable_bytes and not (plan.leak and plan.leak.runs_out):
        sentences.append("The free memory would be in pieces too small to use.")
    if plan.max_batch is not None and plan.max_batch >= MOST_ROWS - 1:
        sentences.append(f"No batch that was tried is too large. The script's batch is {plan.batch}.")
    elif plan.max_batch is not None:
        largest = f"The largest batch that fits is {plan.max_batch}" if plan.max_batch else "Not even one example fits"
        sentences.append(f"{largest}{_BASES.get(plan.max_batch_basis, '')}. The script's batch is {plan.batch}.")
    if plan.fits_on:
        sentences.append(f"As it is, it would fit on the {plan.fits_on}.")
    return " ".join(sentences)


def place_of_peak(plan: Plan) -> str:
    peak = plan.peak
    phase = "the optimizer's step" if peak.phase == "optimizer" else peak.phase
    return f"The peak is in {phase}, at {peak.operator} of {peak.line}{f', in {peak.module}' * bool(peak.module)}."


def shares(plan: Plan, heading: str, held: list[Share]) -> Table:
    total = plan.peak_allocated_bytes
    return [
        [heading, "Held", "Share"],
        *([each.name, amount(each.bytes), f"{each.bytes / total:.0%}"] for each in held),
    ]


def kinds(plan: Plan) -> list[Share]:
    shown = (each for each in plan.breakdown.items() if each[1] or (plan.trains and each[0] not in ("cache", "other")))
    return [Share(kind_name(kind), nbytes) for kind, nbytes in shown]


def main_lines(plan: Plan, count: int) -> list[Share]:
    return [each for each in plan.by_line[:count] if each.bytes >= plan.peak_allocated_bytes / 200]


def main_modules(plan: Plan, count: int) -> list[Share]:
    """Modules that do not contain one another. A large one gives way to its parts, unless those are many."""
    inner: dict[str, list[Share]] = {}
    for each in plan.by_module:
        inner.setdefault(each.name.rpartition(".")[0], []).append(each)
    shown, waiting = [], list(inner.get("", []))
    while waiting:
        parts = inner.get((each := waiting.pop()).name, [])
        if each.bytes > plan.peak_allocated_bytes / 3 and 0 < len(parts) < 3 * count:
            own = each.bytes - sum(part.bytes for part in parts)
            shown += [Share(f"{each.name} (itself)", own)] * (own > 0)
            waiting += parts
        else:
            shown.append(each)
    shown.sort(key=lambda each: -each.bytes)
    rest = plan.peak_allocated_bytes - sum(each.bytes for each in shown[:count])
    return shown[:count] + [Share("(the rest)", rest)] * (rest > 0)


def tensors(plan: Plan, count: int) -> Table:
    rows = [
        [
            f"{each.dtype}{list(each.shape)}",
            f"{each.count} × {amount(each.bytes)}",
            kind_name(each.kind),
            each.line,
            each.module,
        ]
        for each in plan.largest_tensors[:count]
    ]
    return [["Largest tensors", "Held", "Kind", "Line", "Module"], *rows]


def sizes(growth: Growth) -> Table:
    heading = [growth.dimension.capitalize(), "Allocated", "Reserved", "Fits"]
    rows = [
        [
            f"{each.size}{' (now)' * (each.size == growth.size)}{' (scaled)' * (each.basis is Basis.SCALED)}",
            amount(each.peak_allocated_bytes),
            amount(each.peak_reserved_bytes),
            _yes(each.fits),
            *(amount(term.bytes[at]) for term in growth.faster_terms[:1]),
        ]
        for at, each in enumerate(growth.sizes)
    ]
    return [heading + [f"One tensor of {term.name}" for term in growth.faster_terms[:1]], *rows]


def terms(growth: Growth) -> list[str]:
    doubling = f"Doubling the {growth.dimension} multiplies the input by {2**growth.input_power}"
    return [
        f"{doubling}, and the {term.name} at {term.line}{f' ({term.module})' * bool(term.module)} by {2**term.power}."
        for term in growth.faster_terms
    ] or [f"{doubling}, and nothing large grows faster."]


def remedy_cells(remedy: Remedy) -> list[str]:
    cost = f"+{remedy.extra_flops_share:.0%}" if remedy.extra_flops_share >= 0.005 else "none"
    return [
        remedy.name,
        amount(remedy.peak_allocated_bytes),
        _yes(remedy.fits),
        cost,
        remedy.exactness,
        f"{remedy.time_ratio:.1f}×",
    ]


REMEDY_HEADING = ["Remedy", "Allocated", "Fits", "Extra FLOPs", "Exact", "Time"]


def advice(remedy: Remedy) -> str:
    """Beside how to apply it."""
    return f"{remedy.note} {f'The figure is{_BASES[remedy.basis][1:]}.' if remedy.basis in _BASES else ''}".strip()


def other_remedies(plan: Plan) -> dict[str, list[Remedy]]:
    """Those that are not known to help, under their headings."""
    groups: dict[str, list[Remedy]] = {}
    for each in plan.remedies:
        if not each.helps:
            heading = "What could not be tried" if each.basis is Basis.NOT_TRACED else "What would not help"
            groups.setdefault(heading, []).append(each)
    return groups


def why_not(remedy: Remedy, plan: Plan) -> str:
    is_same = amount(remedy.peak_allocated_bytes) == amount(plan.peak_allocated_bytes)
    return remedy.note + ("" if is_same else f" The peak would be {amount(remedy.peak_allocated_bytes)}.")


def _yes(condition: bool) -> str:
    return "yes" if condition else "no"


def with_fit(plan: Plan) -> str:
    if plan.fit is None:
        return ""
    if plan.fit.fits:
        return f"With --fit: {outcome.chosen(plan.fit)}"
    lasting = sum(plan.breakdown.get(kind, 0) for kind in ("weights", "gradients", "optimizer_state"))
    return f"With --fit, {outcome.refusal(plan.fit, lasting, is_cpu=plan.gpu == 'CPU', asked=None)}"
