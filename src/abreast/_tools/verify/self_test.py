"""`abreast verify` with no script. An owner of several GPUs should learn from one command whether all works there."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from abreast._base.replay_choice import When
from abreast._base.words import amount
from abreast._fit.budget import Fit
from abreast._run.job import Program
from abreast._tools.verify import beside_ddp
from abreast._tools.verify.own_models import fit_budget
from abreast._tools.verify.runs import RunFailed, Runs
from abreast._tools.verify.verification import Failure, OneDevice, Result, Verdict, verify


@dataclass
class SelfTest:
    outcomes: dict[str, list[Result] | Failure] = field(default_factory=dict)  # by the flags of `abreast run`
    times: dict[str, beside_ddp.Times | RunFailed] = field(default_factory=dict)  # by contender

    @property
    def verdicts(self) -> set[Verdict]:
        each = [[outcome] if isinstance(outcome, Failure) else outcome for outcome in self.outcomes.values()]
        has_failed = isinstance(self.times.get("abreast"), RunFailed)
        return {result.verdict for results in each for result in results} | {*[Verdict.DIFFERENT] * has_failed}


def self_test(
    ranks: int, cards: tuple[int, ...], steps: int, say: Callable[[str], None], replay: When = "auto"
) -> tuple[SelfTest, Runs]:
    """Replay is tested on cards, where it takes CUDA graphs, and elsewhere only if it is asked for."""
    runs = Runs(Program("abreast._tools.verify.own_models", (str(ranks),), is_module=True), steps, cards)
    runs = dataclasses.replace(runs, replay=replay if cards or replay == "always" else "never")
    budget = fit_budget(torch.device("cuda" if cards else "cpu"))
    variants = {
        "run": runs,
        "run --shard": dataclasses.replace(runs, shard=True),
        f"run --memory {amount(budget).replace(' ', '')}": dataclasses.replace(runs, fit=Fit(budget)),
    }
    test, one_device = SelfTest(), OneDevice(runs)
    for flags, variant in variants.items():
        outcome = test.outcomes[flags] = verify(variant, ranks, say, one_device)
        if isinstance(outcome, Failure) and variant is runs:
            return test, runs
    for name, times_of in {"abreast": beside_ddp.times_of_abreast, "DDP": beside_ddp.times_of_ddp}.items():
        if ranks > 1:
            say(f"timing {name}")
            try:
                test.times[name] = times_of(dataclasses.replace(runs.job(ranks), replay="never"))
            except RunFailed as failed:
                test.times[name] = failed
    return test, runs
