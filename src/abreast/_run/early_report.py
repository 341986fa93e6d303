"""A run of days should not say only at its end that it gained nothing. So it reports once its steps have settled.

From then on, each report also says where a step's time goes, and whether another batch or one device would be faster.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from abreast import _torch
from abreast._base.order import ORDER
from abreast._base.patching import around, patched, wrapped
from abreast._base.words import amount
from abreast._fit.work import CARD_RATES, CPU_RATES, Rates
from abreast._run.step_clock import Spent, StepClock
from abreast._run.step_watcher import Updates
from abreast._split.explain import explanation_of
from abreast._split.session import Session
from abreast._split.tally import Pace, Tally

SETTLING_STEPS, LEAST_STEPS, LEAST_SECONDS = 3, 5, 10  # the first learn the axes. A shorter run reports at its end.
_WORTH_A_CHANGE = 1 / 3  # of a step
_IDLE = 0.1  # of a step, below which the products cannot be what it waits for
_TINY = 0.25  # of the time that Python takes to issue an operator


class Step(NamedTuple):
    """The mean of several."""

    seconds: dict[Spent, float]
    work: float
    split_tensors: float  # that were made, each by an operator that followers were told of
    passes: float  # of backward, for each update by an optimizer
    gathered_bytes: float
    has_too_few_examples: bool  # whether no input has had one for every device


def pace_of(step: Step, devices: int, workers: int, rates: Rates) -> Pace:
    seconds = sum(step.seconds.values())
    shares = Counter({part: each / seconds for part, each in step.seconds.items()})
    parts = ", ".join(f"{share:.0%} {part.value}" for part, share in shares.most_common() if share >= 0.01)
    gathered = amount(step.gathered_bytes) if step.gathered_bytes else "nothing"
    text = f"A step gathers {gathered}, and takes {1000 * seconds:,.{int(seconds < 0.01)}f} ms: {parts}."
    if shares[Spent.LOADING] >= _WORTH_A_CHANGE:
        return Pace(text, f"One DataLoader feeds every device, so try num_workers={2 * max(workers, devices)}.")
    if round(step.passes) > 1 and step.has_too_few_examples:
        return Pace(
            text,
            f"A step accumulates {step.passes:.0f} batches of fewer examples than there are devices. "
            f"If memory allows, use a batch of {devices} or more in place of accumulation.",
        )
    # A slow card may also be far below the rate. But only tiny operators cost more to hand out than to run.
    alone = 2 * step.work / rates.flops
    if alone < _IDLE * seconds and alone < _TINY * step.split_tensors / rates.operators:
        return Pace(
            text,
            f"One device is probably faster, as a step's products would take it only about {1000 * alone:.2g} ms. "
            "Use -n 1, or a much larger batch.",
        )
    if shares[Spent.COMMUNICATION] >= _WORTH_A_CHANGE:
        return Pace(
            text, last_advice="Use a larger batch, or accumulate, so that there is more work for each exchange."
        )
    return Pace(text)


class _Count(NamedTuple):
    steps: int
    nanoseconds: Counter[Spent]
    remotes: int
    passes: int
    work: int
    gathered_bytes: int
    updates: int


class _Reporter:
    def __init__(self, session: Session, clock: StepClock) -> None:
        self._session, self._clock = session, clock
        self._steps = self._updates = self._passes = self._recordings = 0
        self._optimizers = Updates()
        self._settled = Tally()
        self._counts: list[_Count] = []  # once the steps have settled, and after the latest
        self._has_reported = False

    def count_pass(self, backward: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._passes += _torch.backward_id() < 0  # a checkpoint may run one inside another
        backward(*args, **kwargs)

    def after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._updates += 1
        if self._optimizers.add(optimizer) <= self._steps:
            return
        self._steps += 1
        session = self._session
        if self._steps < SETTLING_STEPS or os.getpid() != session.process:
            return
        if self._recordings != session.tally.first_recordings:
            self._recordings, self._counts = session.tally.first_recordings, []
        if not self._counts:
            self._settled = session.tally.counts()
        self._counts[1:] = [self._count()]
        first, now = self._counts[0], self._counts[-1]
        steps, seconds = now.steps - first.steps, (now.nanoseconds.total() - first.nanoseconds.total()) / 1e9
        if not self._has_reported and steps >= LEAST_STEPS and seconds >= LEAST_SECONDS:
            self._has_reported = True
            report = explanation_of(session.tally.since(self._settled), session.devices, steps)
            with suppress(OSError):
                os.write(2, f"abreast: after {now.steps} steps, {report}\n".encode())

    def _count(self) -> _Count:
        tally, followers = self._session.tally, self._session.devices.followers
        with ORDER:
            remotes = next(followers.stream.numbers) if followers else 0
            work, gathered = tally.split_work + tally.whole_total, tally.gathered_bytes.total()
        return _Count(self._steps, self._clock.read(), remotes, self._passes, work, gathered, self._updates)

    def pace(self) -> Pace:
        if not self._has_reported or len(self._counts) < 2:
            return Pace()
        first, now = self._counts
        steps = now.steps - first.steps
        step = Step(
            {part: each / 1e9 / steps for part, each in (now.nanoseconds - first.nanoseconds).items()},
            (now.work - first.work) / steps,
            (now.remotes - first.remotes) / steps - 1,  # `_count` takes a number itself
            (now.passes - first.passes) / (now.updates - first.updates),
            (now.gathered_bytes - first.gathered_bytes) / steps,
            self._session.sites.has_met_fewer and not self._session.sites.has_met_batch,
        )
        rates = CARD_RATES if torch.cuda.is_initialized() else CPU_RATES
        return pace_of(step, self._session.devices.count, self._clock.workers, rates)


@contextmanager
def reporting_early(session: Session) -> Iterator[None]:
    reporter = _Reporter(session, clock := StepClock())
    with (
        clock.running(),
        wrapped(torch.autograd, backward=around(reporter.count_pass)),
        patched(session.tally, pace=reporter.pace),
        register_optimizer_step_post_hook(reporter.after_step),
    ):
        yield
