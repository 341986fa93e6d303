"""What would lower the peak, what each remedy costs, and why the others would not help: those for any script."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import torch

from abreast._base.words import amount
from abreast._fit import outcome
from abreast._tools.plan.analysis.attention_scores import attentions, with_fused_attention
from abreast._tools.plan.analysis.exactness import EXACT, Exactness
from abreast._tools.plan.analysis.largest_batch import Batches
from abreast._tools.plan.analysis.replay import EXPANDABLE, ROOMY, Budget, fits, peak_of
from abreast._tools.plan.analysis.scaling import in_proportion
from abreast._tools.plan.analysis.step_time import step_seconds
from abreast._tools.plan.analysis.study import Pending, Study
from abreast._tools.plan.analysis.with_fit import Fitted
from abreast._tools.plan.report.figures import Basis
from abreast._tools.plan.report.results import Remedy
from abreast._tools.plan.tracing import rewrites, treatments
from abreast._tools.plan.tracing.trace import Kind, Phase, Trace
from abreast._tools.plan.tracing.traced_run import Run

_LEAST_SAVING = 0.02  # of the peak
_MOST_GPUS = 8
_WITH_HALOS = 1.25  # times a part of one example, for the slabs that a layer copies
_MOST_SHARDS = 64


class Remedies(ABC):
    """Making one starts the traces that depend on no other, so that they run beside the rest of the plan."""

    _lasting: str  # what stays on the card from call to call

    def __init__(self, study: Study, fitting: Callable[[], Fitted | str] | None) -> None:
        self._study, self._trace, self._run = study, study.trace, study.run
        self._command, self._pending_fit = study.variant.program.command, fitting
        self._attentions = attentions(self._trace)
        capability = study.budget.card.capability
        self._half = torch.float16 if capability and capability < (8, 0) else torch.bfloat16
        self._one_rank = functools.cache(lambda: study.start(ranks=1)())
        self._batches: Batches | None = None
        self._pending_gpus: Callable[[], Remedy] | None = None

    @abstractmethod
    def _own(self) -> Iterator[Remedy]:
        """Those for this kind of script."""

    def _in_addition(self, found: list[Remedy]) -> Iterator[Remedy]:
        """Those that depend on what the others have reached."""
        return iter(())

    def _each(self) -> Iterator[Remedy]:
        yield self._fused_attention()
        yield from self._own()
        yield self._sharding()
        if self._pending_gpus is not None:
            yield self._pending_gpus()
        yield from self._expandable()

    def consider(self, batches: Batches) -> None:
        """Start those that depend on how the batch scales."""
        self._batches, self._pending_gpus = batches, self._more_gpus(batches)

    def ranked(self, progress: Callable[[str], None]) -> tuple[Remedy, ...]:
        """First those that fit. Among them the exact ones, on the fewest cards, at the least cost."""
        found = []
        for each in self._each():
            found.append(each)
            if each.helps:
                progress(f"{each.name} gives {amount(each.peak_allocated_bytes)}")
        found += list(self._in_addition(found))
        found += self._fit()

        def rank(remedy: Remedy) -> tuple[object, ...]:
            cost: tuple[float, ...] = (not remedy.exact, remedy.gpus) if remedy.fits else ()
            if remedy.fits and not self._study.peak.fits:
                cost += (
                    remedy.name != "--fit",
                    round(remedy.extra_flops_share, 1),
                )  # that one needs no change to the script
            return not remedy.helps, not remedy.fits, cost, remedy.peak_allocated_bytes

        return tuple(sorted(found, key=rank))

    def _remedy(
        self,
        name: str,
        trace: Trace,
        apply: str,
        note: str = "",
        *,
        why_not: str = "",
        exact: Exactness = EXACT,
        basis: Basis = Basis.TRACED,
        budget: Budget | None = None,
        repeats: float = 1,
        passes: int = 1,
    ) -> Remedy:
        """`repeats` says how many such traces do the work of one of the script's own, and `passes` on one card."""
        budget, before = budget or self._study.budget, self._study.peak
        peak = peak_of(trace, budget)
        helps = peak.allocated < (1 - _LEAST_SAVING) * before.allocated or peak.fits > before.fits
        flops = self._trace.flops
        extra = max(trace.flops * repeats - flops, 0) if flops else 0
        if peak.fits and peak.allocated > ROOMY * budget.nbytes and not (budget.is_expandable or budget.card.is_cpu):
            note = f"{note} Set {EXPANDABLE} too, or fragmentation may take the little room that is left.".strip()
        note = f"{exact.reason} {note}".strip() if helps else why_not or self._what_remains()
        figures = peak.allocated, peak.reserved, peak.fits, helps, exact.answer == "yes", budget.ranks
        costs = int(extra * self._study.variant.ranks), extra / max(flops, 1)
        time = step_seconds(trace, budget.card) * passes / step_seconds(self._trace, budget.card)
        return Remedy(name, *figures, *costs, apply, note, basis, time, exact.answer)

    def _no_remedy(self, name: str, why_not: str, *, exact: Exactness = EXACT) -> Remedy:
        return self._remedy(name, self._trace, "", why_not=why_not, exact=exact)

    def _what_remains(self) -> str:
        if self._trace.operations[self._study.peak.at].phase is Phase.OPTIMIZER:
            return "The peak is in the optimizer's step, where weights, gradients and state are all that is held."
        return "It leaves what is held at the peak as it is."

    def _awaited(
        self, name: str, pending: Pending, make: Callable[[Run], Remedy], *, exact: Exactness = EXACT
    ) -> Remedy:
        if isinstance(run := pending(), Run):
            return make(run)
        untraced = self._no_remedy(name, f"Its trace failed: {run}", exact=exact)
        return dataclasses.replace(untraced, basis=Basis.NOT_TRACED)

    def _fused_attention(self) -> Remedy:
        name, operations = "fused attention", self._trace.operations
        if not self._attentions:
            is_fused = any("scaled_dot_product" in each.call.name for each in operations)
            return self._no_remedy(name, "Attention is fused already." if is_fused else "The model has no attention.")
        softmax = max((operations[each.softmax] for each in self._attentions), key=lambda op: op.call["self"].numel)
        place = f"{softmax.site.line}, in {softmax.site.module}"
        if softmax.call["self"].dtype is torch.float64 and not self._study.budget.card.is_cpu:
            return self._no_remedy(name, "Cards have no fused attention in float64.")
        layer = self._trace.modules.get(softmax.site.module)
        if softmax.call.name == "_softmax" and layer is not None and layer.class_name == "MultiheadAttention":
            apply, note = (
                f"At {place}: pass need_weights=False",
                "By default it returns its scores, and so makes them all.",
            )
            pending = self._study.start(surroundings=treatments.without_attention_weights)
            if isinstance(run := pending(), Run):
                return self._remedy(name, fused(run.trace), apply, note)
        apply = f"At {place}: F.scaled_dot_product_attention(q, k, v), with each of [batch, heads, tokens, width]"
        note = "It fuses only if the last axis is contiguous."
        if softmax.call.name == "_safe_softmax":
            note = "scaled_dot_product_attention is called here, but holds all its scores. It fuses only with four "
            note += "axes, a contiguous width that is a multiple of 8, and as many heads of keys as of queries."
            note += " On the CPU it also needs dropout_p=0." * self._study.budget.card.is_cpu
        return self._remedy(
            name, with_fused_attention(self._trace, self._attentions), apply, note, basis=Basis.REWRITTEN
        )

    def _more_gpus(self, batches: Batches) -> Callable[[], Remedy]:
        own = self._study.variant.ranks
        inputs = self._run.inputs
        most = max(batches.own, ((inputs and inputs.size) or 0) // 2)  # an example can be cut too
        counts = [own * 2**power for power in range(1, 4) if own * 2**power <= min(most, max(_MOST_GPUS, 2 * own))]
        if not counts:
            return lambda: self._no_remedy(f"{2 * own} GPUs", "The batch has too few examples, and they cannot be cut.")

        why_not = f"Each card still holds all the {self._lasting}, and whatever has to be gathered."
        if rewrites.lasting_bytes(self._trace) > self._study.budget.nbytes and not self._run.trains:
            return lambda: self._no_remedy(f"{counts[0]} GPUs", why_not)

        def estimated(ranks: int) -> Trace:
            if ranks > batches.own:
                return in_proportion(self._trace, _WITH_HALOS * own / ranks)
            return batches.estimated(-(-batches.own * own // ranks))

        budgets = [self._study.budget._replace(ranks=count) for count in counts]
        enough = (
            each
            for each in budgets
            if fits(estimated(each.ranks), each._replace(is_expandable=each.is_expandable or each.ranks > batches.own))
        )
        budget = next(enough, budgets[-1])
        name, apply = f"{budget.ranks} GPUs", f"abreast run -n {budget.ranks} {self._command}"
        pending = self._study.start(ranks=budget.ranks)
        return lambda: self._awaited(
            name,
            pending,
            lambda run: self._remedy(
                name,
                run.trace,
                apply,
                why_not=why_not,
                budget=budget._replace(is_expandable=run.is_expandable),
                repeats=budget.ranks / own,
            ),
        )

    def _sharding(self) -> Remedy:
        own = self._study.variant.ranks
        lasting = (Kind.WEIGHTS, Kind.GRADIENTS, Kind.OPTIMIZER_STATE)
        at = self._study.peak.at
        held = sum(each.nbytes for each in self._trace.storages if each.kind in lasting and each.born <= at < each.dies)
        if held < self._study.peak.allocated / 10:
            why_not = f"It divides {self._lasting}, and those are under a tenth of the peak."
            return self._no_remedy("sharding", why_not)

        def sharded(count: int) -> tuple[Trace, Budget]:
            batches = self._batches
            trace = self._trace if batches is None else batches.estimated(own * -(-batches.own // count))
            return rewrites.with_sharding(trace, count), self._study.budget._replace(ranks=count)

        counts = [2**power for power in range(1, _MOST_SHARDS.bit_length()) if 2**power >= own]
        count = next((each for each in counts if fits(*sharded(each))), max(_MOST_GPUS, own))
        trace, budget = sharded(count)
        why_not = "Each card would still hold its activations, and gather the largest weight whole."
        apply = f"abreast run -n {count} --shard {self._command}"
        return self._remedy("sharding", trace, apply, why_not=why_not, basis=Basis.REWRITTEN, budget=budget, repeats=0)

    def _fit(self) -> Iterator[Remedy]:
        if self._pending_fit is None:
            return
        if isinstance(fitted := self._pending_fit(), str):
            yield dataclasses.replace(self._no_remedy("--fit", f"Its trace failed: {fitted}"), basis=Basis.NOT_TRACED)
        elif fitted.trace is None:
            yield self._no_remedy("--fit", f"The least that it can reach is {amount(fitted.choice.peak_bytes)}.")
        else:
            ranks, share = self._study.variant.ranks, fitted.choice.extra_flops_share
            apply = f"abreast run -n {ranks} --fit {self._command}"
            ways = "; ".join(outcome.remedies(fitted.choice))
            note = f"With no change to the script{': ' * bool(ways)}{ways}."
            remedy = self._remedy("--fit", fitted.trace, apply, budget=fitted.budget)
            note = note if remedy.helps else remedy.note
            extra = int(share * self._trace.flops * ranks)
            if seconds := fitted.choice.step_seconds:
                time = remedy.time_ratio * seconds / (seconds - fitted.choice.moving_seconds)
                remedy = dataclasses.replace(remedy, time_ratio=time)
            yield dataclasses.replace(remedy, note=note, extra_flops=extra, extra_flops_share=share)

    def _expandable(self) -> Iterator[Remedy]:
        budget = self._study.budget._replace(is_expandable=True)
        if not self._study.peak.fits and fits(self._trace, budget):
            apply, note = EXPANDABLE, "There is room, but in too many pieces."
            yield self._remedy("expandable segments", self._trace, apply, note, basis=Basis.REWRITTEN, budget=budget)

    def _of_one_rank(self, judge: Callable[[Run], Exactness]) -> Exactness:
        """A rank's trace has only its own rows."""
        run = self._run if self._study.variant.ranks == 1 else self._one_rank()
        return judge(run) if isinstance(run, Run) else Exactness("unknown", f"The trace for one card failed: {run}")


def fused(trace: Trace) -> Trace:
    return with_fused_attention(trace, attentions(trace))
