"""Recording and judging, with every run in this process."""

import contextlib

import numpy as np
import pytest
import torch
from support import splitting
from torch import nn

from abreast._run.job import Program
from abreast._tools.verify.record import Kind, Part, Record
from abreast._tools.verify.rounding_noise import RoundingNoise
from abreast._tools.verify.runs import RunFailed, Runs
from abreast._tools.verify.sketch import sketch_of
from abreast._tools.verify.speed import Speed, advice
from abreast._tools.verify.step_recorder import StepRecorder
from abreast._tools.verify.verdict_text import text_of_script
from abreast._tools.verify.verification import Verdict, verify


class Stopped(BaseException):
    pass


class InProcess:
    """Stands in for `Runs`. The script is a function that is told how many devices there are."""

    job = Runs(Program("train.py"), 4, ()).job

    def __init__(self, script):
        self.script, self.nudges = script, []

    def run(self, ranks, nudge=0):
        def stop():
            raise Stopped

        self.nudges.append(nudge)
        mode = RoundingNoise(nudge) if nudge else None
        recorder = StepRecorder(4, stop, mode)
        torch.manual_seed(0)
        with splitting(ranks) if ranks > 1 else contextlib.nullcontext():
            with contextlib.suppress(Stopped), recorder.watching(), mode or contextlib.nullcontext():
                self.script(ranks)
            return recorder.records()


def outcome_of(script):
    outcome = verify(InProcess(script), 2, lambda doing: None)
    return outcome[0] if isinstance(outcome, list) else outcome


def training(dtype=torch.float32, autocast=False, error=0.0, from_step=1, rows=8):
    def script(ranks):
        model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3)).to(dtype)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(1, 100):
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=autocast):
                model(torch.randn(rows, 6, dtype=dtype)).square().mean().backward()
            if ranks > 1 and step >= from_step:
                model[0].bias.grad *= 1 + error
            optimizer.step()

    return script


@pytest.mark.parametrize(
    ("options", "name", "error"),
    [({"dtype": torch.float64}, "float64", 1e-10), ({}, "float32", 1e-3), ({"autocast": True}, "bfloat16", 0.3)],
)
def test_what_counts_as_rounding_depends_on_the_dtype(options, name, error):
    sound = outcome_of(training(**options))
    assert (sound.verdict, sound.comparison.precision.name, sound.many.split_share) == (Verdict.SAME, name, 1)
    assert sound.comparison.steps == [1, 2, 3, 4] and sound.comparison.rows[1, Kind.GRADIENT].noise > 0
    broken = outcome_of(training(**options, error=error, from_step=3))
    first = broken.comparison.excesses[0]
    assert broken.verdict is Verdict.DIFFERENT
    assert (first.place.step, first.reading.name) == (3, "the gradient of Sequential.0.bias")


@pytest.mark.parametrize("side", [1, -1])
def test_a_relu_that_rounding_tips_over_is_no_finding(side):
    def script(ranks):
        model = nn.Linear(1, 1, bias=False)
        nn.init.ones_(model.weight)
        rounding = 1 + side * 2.0**-20 * (ranks > 1)
        (model(torch.tensor([[1.5]] + [[2.0]] * 15)) * rounding - 1.5 - side * 2.0**-21).relu().sum().backward()

    runs = InProcess(script)
    (result,) = verify(runs, 2, lambda doing: None)
    assert result.comparison.rows[1, Kind.GRADIENT].difference > 0.01
    assert result.verdict is Verdict.SAME and runs.nudges[-2:] == [64, -64]


def test_a_script_that_does_not_repeat_itself_gets_no_verdict():
    seeds = iter(range(9))
    result = outcome_of(lambda ranks: (torch.manual_seed(next(seeds)), training()(ranks)))
    assert result.verdict is Verdict.UNKNOWN


def test_a_run_of_nans_gets_no_verdict():
    result = outcome_of(lambda ranks: nn.Linear(2, 2)(torch.full([4, 2], torch.nan)).square().sum().backward())
    assert result.verdict is Verdict.UNKNOWN


def test_ranks_that_stop_sooner_or_fail_are_a_finding():
    def script(ranks):
        model = nn.Linear(2, 2)
        for _ in range(4 - ranks):
            model(torch.randn(4, 2)).sum().backward()

    def failing(ranks):
        if ranks > 1:
            raise RunFailed(1, "")
        script(ranks)

    assert outcome_of(script).comparison.excesses[0].place.step == 3
    assert outcome_of(failing).verdict is Verdict.DIFFERENT


def test_a_script_that_does_not_train_is_judged_by_its_outputs():
    @torch.inference_mode()
    def script(ranks):
        nn.Linear(4, 4)(torch.randn(6, 4) * ranks)

    assert outcome_of(script).comparison.excesses[0].reading.name == "the output of Linear"
    assert outcome_of(lambda ranks: None).verdict is Verdict.UNKNOWN


def test_every_optimizer_has_its_steps_also_with_a_closure():
    def script(ranks):
        models = nn.Linear(3, 3), nn.Linear(3, 3)
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
        while True:
            for model, optimizer in zip(models, optimizers, strict=True):
                optimizer.step(lambda model=model: model(torch.randn(4, 3)).square().sum().backward())

    result = outcome_of(script)
    assert result.verdict is Verdict.SAME
    assert [place.step for place in result.one.readings if place.kind is Kind.LOSS] == [1, 1, 2, 2, 3, 3, 4, 4]


def test_a_verdict_admits_that_nothing_was_split():
    assert "same. But nothing was split" in text_of_script(outcome_of(training(rows=1)), InProcess.job(2))


def test_a_sketch_sees_one_wrong_element_and_errors_that_would_cancel():
    zeros = torch.zeros(1100, 1000)
    one, swapped = zeros.clone(), zeros.clone()
    one[-1, -1], swapped[0], swapped[1] = 3, 1, -1
    assert np.linalg.norm(sketch_of(one).sums) == 3
    assert np.linalg.norm(sketch_of(swapped).sums) == pytest.approx(swapped.norm().item(), rel=0.2)


@pytest.mark.parametrize(
    ("largest", "gain", "expected"),
    [
        (Part.LOADING, 1.1, "Try num_workers=8"),
        (Part.OURS, 1.1, "A larger batch"),
        (Part.KERNELS, 3.8, "8 GPUs might reach 7.6×"),
        (Part.COMMUNICATION, 1.1, "Try -n 2"),
        (Part.REST, 0.5, "one device is faster"),
    ],
)
def test_advice_follows_where_the_time_went(largest, gain, expected):
    speed = Speed(gain, 1, 8, {part: float(part is largest) for part in Part})
    text = " ".join(advice(speed, Record(split_share=1, workers=2), 4, own_cards=True))
    assert expected in text
    assert ("workers" in text) == (largest is Part.LOADING)
