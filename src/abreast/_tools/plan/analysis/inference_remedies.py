"""The remedies for a script that only runs forward, where weights, a cache and kept results hold the memory."""

from collections.abc import Callable, Iterator

import torch

from abreast._tools.plan.analysis.breakdown import Breakdown
from abreast._tools.plan.analysis.exactness import INEXACT
from abreast._tools.plan.analysis.largest_batch import Batches
from abreast._tools.plan.analysis.loop_growth import main_loop, rounds_of
from abreast._tools.plan.analysis.remedies import Remedies
from abreast._tools.plan.analysis.replay import fits
from abreast._tools.plan.analysis.row_mixing import of_chunking_model
from abreast._tools.plan.analysis.study import Study
from abreast._tools.plan.analysis.with_fit import Fitted
from abreast._tools.plan.report.figures import Basis
from abreast._tools.plan.report.results import Remedy
from abreast._tools.plan.tracing import rewrites, treatments
from abreast._tools.plan.tracing.stretching import ForwardLoop, stretched
from abreast._tools.plan.tracing.trace import Kind, Trace

_QUANTISED = {"8-bit weights": (8.125, "Int8WeightOnlyConfig"), "4-bit weights": (4.5, "Int4WeightOnlyConfig")}
_CACHE_BITS = 8.25  # each of these with its scales
_SHARES_OF_ROUNDS = 0.98, 0.9, 0.75, 0.5  # of those after which the card is full


def is_filled_by_cache(study: Study) -> bool:
    """Then `--fit` cannot be enough, and its search would only take time."""
    return Breakdown(study.trace, study.peak).by_kind()[Kind.CACHE] > study.budget.nbytes


class InferenceRemedies(Remedies):
    _lasting = "weights"

    def __init__(self, study: Study, fitting: Callable[[], Fitted | str] | None) -> None:
        super().__init__(study, fitting)
        has_unused_graph = self._run.has_graph and (self._run.survey.has_ended or not self._run.has_optimizer)
        treated = [treatments.without_gradients]
        self._pending_no_grad = study.start(treatments=treated) if has_unused_graph else None

    def _own(self) -> Iterator[Remedy]:
        if self._pending_no_grad is not None:
            apply, note = (
                "with torch.no_grad(): around the model",
                "No backward pass uses the graph that forward keeps.",
            )
            yield self._awaited(
                "no_grad", self._pending_no_grad, lambda run: self._remedy("no_grad", run.trace, apply, note)
            )
        if self._batches is not None:
            yield self._smaller_batch(self._batches)
        yield from self._narrower()
        yield from self._of_loop()
        if self._pending_fit is None and is_filled_by_cache(self._study):
            yield self._no_remedy("--fit", "It leaves a cache on the card, and this one alone is too large.")

    def _smaller_batch(self, batches: Batches) -> Remedy:
        name, ranks = "smaller batch", self._study.variant.ranks
        if batches.own <= ranks:
            return self._no_remedy(name, "Each card has a single example already.")
        batch = max(batches.own // 2 if self._study.peak.fits else batches.largest[0], ranks)
        trace, basis = batches.at(batch, may_run=False)
        setting, calls = (
            (batches.knob.setting if batches.knob else "a batch of {}").format(batch),
            -(-batches.own // batch),
        )
        apply, exact = f"Use {setting}, and go through the batch in {calls} parts", self._of_one_rank(of_chunking_model)
        return self._remedy(name, trace, apply, exact=exact, basis=basis, repeats=0, passes=calls)

    def _narrower(self) -> Iterator[Remedy]:
        def rewritten(name: str, trace: Trace, apply: str, why_not: str) -> Remedy:
            return self._remedy(name, trace, apply, why_not=why_not, exact=INEXACT, basis=Basis.REWRITTEN)

        weights = [each for each in self._trace.storages if each.kind is Kind.WEIGHTS]
        if sum(each.nbytes * (1 if each.layout.dtype.itemsize > 2 else -1) for each in weights) > 0:
            name, apply = (
                "bf16" if self._half is torch.bfloat16 else "fp16",
                f"model.to({self._half}), and its inputs likewise",
            )
            yield rewritten(name, rewrites.with_narrower(self._trace, list(Kind), 16), apply, "")
        for name, (bits, config) in _QUANTISED.items():
            trace = rewrites.with_narrower(self._trace, [Kind.WEIGHTS], bits, axes=2)
            apply = f"torchao.quantization.quantize_(model, {config}()), before the model is moved to the card"
            yield rewritten(name, trace, apply, "The matrices among the weights are a small part of the peak.")
        if any(each.kind is Kind.CACHE for each in self._trace.storages):
            trace = rewrites.with_narrower(self._trace, [Kind.CACHE], _CACHE_BITS)
            yield rewritten(
                "8-bit cache", trace, "Quantise what is added to the cache", "It is a small part of the peak."
            )

    def _of_loop(self) -> Iterator[Remedy]:
        rounds, leak = rounds_of(self._run, self._study.budget)
        if rounds is None or rounds.out_of_memory_at is None or (growing := main_loop(self._run)) is None:
            return
        if leak is not None:
            trace = self._stretched(growing.loop, keeps_results=False)
            apply = f"At {leak.line}: keep .item() or .detach().cpu() of the result"
            yield self._remedy("results on the host", trace, apply, basis=Basis.REWRITTEN)
        elif not self._study.peak.fits:
            for count in (int(share * rounds.out_of_memory_at) for share in _SHARES_OF_ROUNDS):
                shorter = growing.loop.with_untraced(count - growing.loop.traced)
                if shorter.untraced > 0 and fits(trace := self._stretched(shorter), self._study.budget):
                    apply = f"End the loop at {rounds.line} after {count:,} rounds"
                    yield self._remedy("shorter loop", trace, apply, exact=INEXACT, basis=Basis.REWRITTEN)
                    return

    def _stretched(self, loop: ForwardLoop, *, keeps_results: bool = True) -> Trace:
        """Up to the end of this loop, which stands in for the one that began where it does."""
        earlier = [
            each for each in self._run.forward_loops if each.end <= loop.starts[-1] and each.starts != loop.starts
        ]
        return stretched(self._run.unstretched.until(loop.starts[-1]), [*earlier, loop], keeps_results=keeps_results)[0]
