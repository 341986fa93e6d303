"""The remedies that only a script which trains can use."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import torch

from abreast._ops.costs.layouts import Layout
from abreast._tools.plan.analysis.exactness import (
    INEXACT,
    Exactness,
    of_recomputing,
    of_repeating_forward,
    worst,
)
from abreast._tools.plan.analysis.largest_batch import Batches
from abreast._tools.plan.analysis.remedies import Remedies, fused
from abreast._tools.plan.analysis.replay import fits, peak_of
from abreast._tools.plan.analysis.row_mixing import of_chunking_loss
from abreast._tools.plan.analysis.study import Study
from abreast._tools.plan.analysis.with_fit import Fitted
from abreast._tools.plan.report.figures import Basis
from abreast._tools.plan.report.results import Remedy
from abreast._tools.plan.tracing import rewrites, treatments
from abreast._tools.plan.tracing.blocks import blocks_of, spelled
from abreast._tools.plan.tracing.trace import Kind, Operation
from abreast._tools.plan.tracing.traced_run import Run
from abreast._tools.plan.tracing.training_phases import Training

_HALVES = (torch.float16, torch.bfloat16)
_FUSED_OPTIMIZERS = {"Adam", "AdamW", "SGD", "Adagrad"}
_CHECKPOINT = "block.forward = functools.partial(torch.utils.checkpoint.checkpoint, block.forward, use_reentrant=False)"
_OWN_TERMS: dict[tuple[str | None, str], str] = {
    ("Trainer", "chunks"): "TrainingArguments' gradient_accumulation_steps",
    ("Trainer", "checkpointing"): "TrainingArguments(..., gradient_checkpointing=True)",
    ("Trainer", "half"): "TrainingArguments(..., HALF=True)",
    (
        "Accelerate",
        "chunks",
    ): "Accelerator's gradient_accumulation_steps, with the step in accelerator.accumulate(model),",
    ("Accelerate", "half"): 'Accelerator(mixed_precision="HALF")',
    ("Lightning", "chunks"): "Trainer's accumulate_grad_batches",
    ("Lightning", "half"): 'Trainer(precision="HALF-mixed")',
}


class TrainingRemedies(Remedies):
    _lasting = "weights, gradients and state"

    def __init__(self, study: Study, fitting: Callable[[], Fitted | str] | None) -> None:
        super().__init__(study, fitting)
        self._blocks = blocks_of(self._trace)
        self._checkpointing, self._checkpoint_line = self._way_to_checkpoint()
        self._exactly_checkpointed: Run | None = None
        self._pending_checkpoint = self._checkpointing and study.start(treatments=[self._checkpointing])
        halves_lead = sum(
            each.call.flops * (1 if _is_half(each.call.tensors) else -1) for each in self._trace.operations
        )
        treatment = functools.partial(treatments.autocast, self._half)
        self._pending_half = None if halves_lead > 0 else study.start(treatments=[treatment])

    def _own(self) -> Iterator[Remedy]:
        yield self._checkpoint()
        yield self._autocast()
        yield self._8_bit()
        yield self._accumulation()
        if self._batches is not None:
            yield self._chunks(self._batches)
        if self._run.optimizers and self._run.optimizers <= _FUSED_OPTIMIZERS:
            apply, trace = (
                f"torch.optim.{min(self._run.optimizers)}(..., fused=True)",
                rewrites.with_fused_optimizer(self._trace),
            )
            if (remedy := self._remedy("fused optimizer", trace, apply, basis=Basis.REWRITTEN)).helps:
                yield remedy

    def _in_addition(self, found: list[Remedy]) -> Iterator[Remedy]:
        if not self._study.peak.fits and not any(each.fits and each.exact and each.gpus == 1 for each in found):
            yield from filter(None, [self._together(self._batches)])

    def _way_to_checkpoint(self) -> tuple[Callable[[Training], None] | None, str]:
        modules = self._trace.modules
        if self._run.recomputes:
            return None, "The script recomputes activations already."
        if (switch := self._run.checkpoint_switch) is not None:
            line = _OWN_TERMS.get((self._run.framework, "checkpointing"), f"model.{switch}()")
            return functools.partial(treatments.checkpoint_by_switch, switch), line
        if len(self._blocks) > 1 or (self._blocks and not self._is_sequential()):
            treatment = functools.partial(treatments.checkpoint_blocks, [each.name for each in self._blocks])
            return treatment, f"for block in {spelled(self._blocks, self._trace)}: {_CHECKPOINT}"
        if self._is_sequential():
            segments = treatments.segments_for(sum(name.count(".") == 1 for name in modules))
            line = f"torch.utils.checkpoint.checkpoint_sequential(model, {segments}, x, use_reentrant=False)"
            return treatments.checkpoint_segments, line
        return None, "The model has no blocks that could be recomputed one at a time."

    def _is_sequential(self) -> bool:
        return any(each.class_name == "Sequential" and "." not in name for name, each in self._trace.modules.items())

    def _checkpoint(self) -> Remedy:
        if not self._pending_checkpoint:
            return self._no_remedy("checkpointing", self._checkpoint_line)

        def make(run: Run) -> Remedy:
            exact = of_recomputing(run)
            self._exactly_checkpointed = run if exact.answer == "yes" else None
            return self._remedy("checkpointing", run.trace, self._checkpoint_line, exact=exact)

        return self._awaited("checkpointing", self._pending_checkpoint, make)

    def _autocast(self) -> Remedy:
        name = "bf16" if self._half is torch.bfloat16 else "fp16"
        if self._pending_half is None:
            return self._no_remedy(name, "Most of the work is in half precision already.", exact=INEXACT)
        device = "cpu" if self._study.budget.card.is_cpu else "cuda"
        apply = f'with torch.autocast("{device}", {self._half}): around the model and the loss'
        apply = _OWN_TERMS.get((self._run.framework, "half"), apply).replace("HALF", name).replace("fp16-", "16-")
        note = "This card has no bf16, and fp16 needs a torch.amp.GradScaler too." * (name == "fp16")
        why_not = "Weights, gradients, state, norms and softmax stay in float32, and the casts are copies."
        return self._awaited(
            name,
            self._pending_half,
            lambda run: self._remedy(name, run.trace, apply, note, why_not=why_not, exact=INEXACT),
            exact=INEXACT,
        )

    def _8_bit(self) -> Remedy:
        name, kind = "8-bit state", next(iter(sorted(self._run.optimizers)), "")
        if not any(each.kind is Kind.OPTIMIZER_STATE for each in self._trace.storages):
            return self._no_remedy(name, "The optimizer keeps no state.", exact=INEXACT)
        kind = kind if kind in ("Adam", "SGD", "RMSprop", "Adagrad") else "AdamW"
        apply = f"optimizer = bitsandbytes.optim.{kind}8bit(model.parameters(), ...)"
        why_not = "The optimizer's state is a small part of the peak."
        trace = rewrites.with_8_bit_state(self._trace)
        return self._remedy(name, trace, apply, why_not=why_not, exact=INEXACT, basis=Basis.REWRITTEN)

    def _accumulation(self) -> Remedy:
        why_not = (
            "At an unchanged batch it saves nothing: each pass holds the same activations, and the gradients stay."
        )
        trace = self._trace if self._run.is_accumulating else rewrites.with_accumulation(self._trace)
        if peak_of(trace, self._study.budget).allocated < self._study.peak.allocated:
            trace = self._trace  # the script keeps its gradients through forward as it is
        remedy = self._remedy("accumulation", trace, "", exact=INEXACT, basis=Basis.REWRITTEN)
        return dataclasses.replace(remedy, helps=False, note=why_not)

    def _counts(self, batches: Batches) -> list[int]:
        """Into how many equal chunks the batch divides, leaving a row for each rank."""
        most = batches.own // self._study.variant.ranks
        return [count for count in range(2, most + 1) if batches.own % count == 0]

    @functools.cached_property
    def _of_chunks(self) -> Exactness:
        return self._of_one_rank(lambda run: worst(of_chunking_loss(run), of_repeating_forward(run)))

    def _chunk_line(self, batches: Batches, count: int) -> str:
        setting = (batches.knob.setting if batches.knob else "a batch of {}").format(batches.own // count)
        if (own := _OWN_TERMS.get((self._run.framework, "chunks"))) is not None:
            return f"Use {setting}, and multiply {own} by {count}"
        return f"Use {setting}, call (loss / {count}).backward(), and step once in {count} batches"

    def _chunks(self, batches: Batches) -> Remedy:
        if not (counts := self._counts(batches)):
            return self._no_remedy("chunks", "Each card has a single example already.")
        budget = self._study.budget
        enough = (n for n in counts if fits(rewrites.with_accumulation(batches.estimated(batches.own // n)), budget))
        count = next(enough, counts[-1])
        trace, basis = batches.at(batches.own // count, may_run=not self._study.is_large)
        line, draws = self._chunk_line(batches, count), any(_is_drawn_in_model(each) for each in self._trace.operations)
        note = "Dropout would draw other masks." * draws
        trace = trace if self._run.is_accumulating else rewrites.with_accumulation(trace)
        return self._remedy("chunks", trace, line, note, exact=self._of_chunks, basis=basis, repeats=0, passes=count)

    def _together(self, batches: Batches | None) -> Remedy | None:
        """The exact remedies for one card, with no more chunks than it takes."""
        has_checkpoint = self._exactly_checkpointed is not None
        steps = ["fused attention"] * bool(self._attentions) + ["checkpointing"] * has_checkpoint
        treated = [self._checkpointing] if has_checkpoint else []
        trace = fused((self._exactly_checkpointed or self._run).trace)
        budget, repeats, line = self._study.budget, 1, "Each as its own entry says"
        lasting = (Kind.WEIGHTS, Kind.GRADIENTS, Kind.OPTIMIZER_STATE)
        fixed = sum(
            each.nbytes for each in trace.storages if each.kind in lasting and each.dies >= len(trace.operations)
        )
        if fixed >= budget.nbytes:
            return None
        if batches is not None and not fits(trace, budget) and self._of_chunks.answer == "yes":
            needed = (peak_of(trace, budget).allocated - fixed) / (budget.nbytes - fixed)
            counts = self._counts(batches)
            for count in [each for each in counts if each >= needed][:2] or counts[-1:]:
                if isinstance(run := batches.run_at(batches.own // count, treatments=treated), Run):
                    trace, repeats = rewrites.with_accumulation(fused(run.trace)), count
                    line = f"Each as its own entry says, but with {count} chunks. {self._chunk_line(batches, count)}"
                    if fits(trace, budget):
                        break
        steps += ["chunks"] * (repeats > 1)
        if len(steps) < 2:
            return None
        basis = Basis.REWRITTEN if self._attentions else Basis.TRACED
        return self._remedy(" + ".join(steps), trace, line, basis=basis, repeats=repeats, passes=repeats)


def _is_drawn_in_model(operation: Operation) -> bool:
    is_drawn = operation.call.is_random and operation.call["dropout_p"] != 0 and operation.call["dropout"] != 0
    return is_drawn and bool(operation.site.module) and "attention" not in operation.call.name


def _is_half(tensors: list[Layout]) -> bool:
    return bool(tensors) and tensors[0].dtype in _HALVES
