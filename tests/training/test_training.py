"""Every scenario equals plain PyTorch on one device, and was really split: in one process, on ranks, on a card."""

import functools
import os
import pickle
from pathlib import Path

import pytest
import scenarios
import torch
from support import ON_CPU, assert_same, run_command, splitting, splitting_over_cards

from abreast._devices.network import Network
from abreast._script.job import Job, Program
from abreast._script.launch import launch

TESTS = str(Path(__file__).parents[1])
each_scenario = pytest.mark.parametrize("name", scenarios.SCENARIOS)


@functools.cache
def on_one_device(name, device="cpu"):
    return scenarios.run(name, device).result


def check(name, outcome, device="cpu"):
    result, split_share, gathers = outcome
    assert_same(result, on_one_device(name, device), scenarios.SCENARIOS[name].tolerance)
    assert split_share > 0.99
    assert bool(gathers) == scenarios.SCENARIOS[name].gathers


def outcomes_in(folder, ranks):
    return [pickle.loads((folder / f"rank{rank}.pickle").read_bytes()) for rank in range(ranks)]


def with_tests_on_path(environment):
    return {**environment, "PYTHONPATH": os.pathsep.join(filter(None, [TESTS, environment.get("PYTHONPATH")]))}


@pytest.fixture(scope="module", params=[2, 3, pytest.param(4, marks=pytest.mark.slow)], ids="{} ranks".format)
def on_ranks(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    done = run_command(folder, "run", "-n", request.param, scenarios.__file__, "cpu", env=with_tests_on_path(ON_CPU))
    assert done.returncode == 0, done.stderr
    return outcomes_in(folder, request.param)


@pytest.fixture(scope="module", params=["two gloo ranks on one card", "one NCCL rank on each of two cards"])
def on_cards(request, tmp_path_factory):
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    if "NCCL" in request.param and torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    folder = tmp_path_factory.mktemp("cards")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("PYTHONPATH", with_tests_on_path(os.environ)["PYTHONPATH"])
        job = Job(Program(scenarios.__file__, ("cuda",)), Network((2,)), (cards[0], cards["NCCL" in request.param]))
        assert launch(job) == 0
    return outcomes_in(folder, 2)


@each_scenario
@pytest.mark.parametrize("parts", [2, 3, 4])
def test_in_one_process(name, parts):
    with splitting(parts):
        outcome = scenarios.run(name)
    check(name, outcome)


def check_over_cards(name, count):
    expected = scenarios.run(name, "cuda").result
    with splitting_over_cards(count):
        result, split_share, gathers = scenarios.run(name, "cuda")
    assert_same(result, expected, scenarios.SCENARIOS[name].tolerance)
    assert split_share > 0.99
    assert bool(gathers) == scenarios.SCENARIOS[name].gathers


@each_scenario
@pytest.mark.simulate(3)
def test_in_one_process_on_virtual_cards(name):
    check_over_cards(name, 3)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
@each_scenario
def test_in_one_process_on_real_cards(name):
    check_over_cards(name, 2)


@each_scenario
def test_on_ranks(on_ranks, name):
    lead, *others = (outcomes[name] for outcomes in on_ranks)
    check(name, lead)
    for other in others:
        assert_same(other[0], lead[0], tolerance=0)


@pytest.mark.gpu
@each_scenario
def test_on_cards(on_cards, name):
    for outcomes in on_cards:
        check(name, outcomes[name], "cuda")
