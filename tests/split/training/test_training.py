"""Every scenario equals plain PyTorch on one device, and was really split: in one process, with followers, on cards."""

import functools
import os
import pickle
from pathlib import Path

import pytest
import scenarios
import torch
from support import ON_CPU, assert_same, leading, on_real_cards, run_command, splitting, splitting_over_cards

import abreast

TESTS = str(Path(__file__).parents[2])
each_scenario = pytest.mark.parametrize("name", scenarios.SCENARIOS)


@functools.cache
def on_one_device(name, device="cpu"):
    return scenarios.run(name, device).result


def check(name, outcome, device="cpu"):
    result, split_share, gathers = outcome
    assert_same(result, on_one_device(name, device), scenarios.SCENARIOS[name].tolerance)
    assert split_share > 0.99
    assert bool(gathers) == scenarios.SCENARIOS[name].gathers


def outcomes_of(folder, *arguments, environment=ON_CPU):
    path = os.pathsep.join(filter(None, [TESTS, environment.get("PYTHONPATH")]))
    done = run_command(folder, "run", *arguments, env={**environment, "PYTHONPATH": path, "ABREAST_CHECK_MIRRORS": "1"})
    assert done.returncode == 0, done.stderr
    return pickle.loads((folder / "outcomes.pickle").read_bytes())


@pytest.fixture(scope="module")
def on_virtual_cards(tmp_path_factory):
    with abreast.simulate(1):
        return outcomes_of(tmp_path_factory.mktemp("virtual"), "-n", 3, "--simulate", scenarios.__file__, "cuda")


@pytest.fixture(scope="module")
def on_cards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cards")
    return outcomes_of(folder, "-n", 2, scenarios.__file__, "cuda", environment=on_real_cards(2))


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
@pytest.mark.parametrize("count", [2, 3, pytest.param(4, marks=pytest.mark.slow)])
def test_with_followers(name, count):
    with leading(count):
        outcome = scenarios.run(name)
    check(name, outcome)


@pytest.mark.slow
@pytest.mark.simulate(1)
@each_scenario
def test_with_followers_on_virtual_cards(on_virtual_cards, name):
    result, split_share, _ = on_virtual_cards[name]
    assert_same(result, scenarios.run(name, "cuda").result, scenarios.SCENARIOS[name].tolerance, check_device=False)
    assert split_share > 0.99


@pytest.mark.gpu
@each_scenario
def test_with_followers_on_real_cards(on_cards, name):
    check(name, on_cards[name], "cuda")
