"""What a run says once its steps have settled, and of its time."""

import re
import time

import pytest
import torch
from support import leading, run_script
from torch import nn
from torch.utils.data import DataLoader

import abreast
from abreast._fit.work import CARD_RATES
from abreast._run import early_report
from abreast._run.early_report import Step, pace_of
from abreast._run.step_clock import Spent, StepClock


@pytest.fixture
def report_of(monkeypatch, capfd):
    monkeypatch.setattr(early_report, "LEAST_SECONDS", 0)

    def train(model, passes):
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        with leading() as session, early_report.reporting_early(session):
            for step in range(12):
                optimizer.zero_grad()
                passes(step)
                optimizer.step()
        report = capfd.readouterr().err
        assert report.count("abreast:") == 1 and report.startswith("abreast: after 8 steps, ")
        return report

    return train


def test_it_gives_the_gathers_of_one_step_and_leaves_out_those_of_the_first(report_of):
    model = nn.Linear(4, 8)

    def passes(step):
        y = model(torch.ones(16, 4))
        y.sum().backward()
        (y.flip(0) if step == 0 else y).detach().tolist()

    report = report_of(model, passes)
    assert "100% of the work was split" in report and "aten.flip" not in report
    assert "Tensor.tolist, 512 bytes a step" in report and "A step gathers 512 B, and takes" in report
    assert 96 <= sum(map(int, re.findall(r"(\d+)% ", report.partition(" ms: ")[2].splitlines()[0]))) <= 102


@pytest.mark.parametrize(("rows", "accumulation", "is_told"), [(1, 3, True), (1, 1, False), (2, 3, False)])
def test_batches_of_one_that_are_accumulated_should_become_a_larger_batch(report_of, rows, accumulation, is_told):
    model = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)

    def passes(step):
        for _ in range(accumulation):
            model(torch.randn(rows, 16, 8)).square().mean().backward()

    assert ("accumulates 3 batches" in report_of(model, passes)) == is_told


def test_single_rows_that_run_whole_should_become_a_larger_batch(report_of):
    model = nn.Linear(4, 4)
    report = report_of(model, lambda step: [model(torch.ones(1, 4)).sum().backward() for _ in range(3)])
    assert "What would help most: A step accumulates 3 batches" in report


def test_a_large_batch_beside_a_single_row_is_not_told_to_grow(report_of):
    model = nn.Linear(4, 4)

    def passes(step):
        for _ in range(3):
            (model(torch.ones(128, 4))[torch.randperm(128)] + model(torch.ones(1, 4))).sum().backward()

    assert "accumulat" not in report_of(model, passes).replace("or accumulate", "")


def test_with_two_optimizers_a_step_is_an_iteration(report_of):
    model, critic, iterations = nn.Linear(4, 4), nn.Linear(4, 1), []
    optimizer = torch.optim.SGD(critic.parameters(), 1e-3)

    def passes(step):
        time.sleep(0.1)
        critic(model(torch.ones(8, 4))).sum().backward()
        optimizer.step()
        iterations.append(abreast.explain())

    report = report_of(model, passes)
    assert int(re.search(r"takes (\d+) ms", report)[1]) >= 100
    assert ["A step gathers" in str(each) for each in iterations].index(True) == 7


def test_time_in_a_loader_is_put_down_to_loading():
    loader = DataLoader(range(3), collate_fn=lambda rows: time.sleep(0.01))
    with (clock := StepClock()).running():
        list(loader)
    assert clock.read()[Spent.LOADING] >= 3e7


@pytest.mark.parametrize(
    ("seconds", "work", "advice", "last_advice"),
    [
        ({Spent.REST: 0.004}, 1e6, "One device is probably faster", ""),
        ({Spent.REST: 0.1, Spent.LOADING: 0.2}, 1e12, "num_workers=16", ""),
        ({Spent.REST: 0.1, Spent.COMMUNICATION: 0.1}, 1e12, "", "a larger batch"),
        ({Spent.REST: 2.0}, 1e12, "", ""),  # large products on a slow card
    ],
)
def test_advice_follows_where_the_time_went(seconds, work, advice, last_advice):
    pace = pace_of(Step(seconds, work, 500, 1, 0, False), devices=4, workers=8, rates=CARD_RATES)
    for said, expected in ((pace.advice, advice), (pace.last_advice, last_advice)):
        assert expected in said and bool(said) == bool(expected)


@pytest.mark.slow
def test_a_tiny_policy_hears_early_and_at_the_end_that_one_device_would_be_faster(tmp_path):
    source = """
        import sys, torch, abreast._run.early_report
        from torch import nn

        abreast._run.early_report.LEAST_SECONDS = 0
        policy = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))
        optimizer = torch.optim.Adam(policy.parameters())
        for _ in range(20):
            actions = torch.distributions.Categorical(logits=policy(torch.randn(128, 4)))
            optimizer.zero_grad()
            (actions.log_prob(actions.sample()) * torch.randn(128) - actions.entropy()).mean().backward()
            optimizer.step()
        print("ended", file=sys.stderr)
    """
    early, _, last = run_script(tmp_path, source).stderr.partition("ended")
    assert early.count("after 8 steps") == early.count("abreast:") == 1
    for report in (early, last):
        assert "100% of the work was split" in report and "One device is probably faster" in report
