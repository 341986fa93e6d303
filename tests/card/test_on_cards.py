"""Programs give one card's answer through followers and real NCCL, with every mirror checked."""

import functools
import subprocess
import sys

import card_cases
import pytest
import torch
from support import COMMAND, assert_sees, on_real_cards
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.gpu
RANKS = {"models": 2, "features": 3, "narrow": 2, "replay": 2}


@pytest.fixture(scope="module")
def outcomes_of(tmp_path_factory):
    @functools.cache
    def outcomes(group):
        folder, ranks = tmp_path_factory.mktemp(group), RANKS[group]
        when = "always" if group == "replay" else "never"
        split = [*COMMAND, "run", "-n", str(ranks), "--replay", when, card_cases.__file__, group, "split"]
        environment = {**on_real_cards(ranks), "ABREAST_CHECK_MIRRORS": "1"}
        with subprocess.Popen([sys.executable, card_cases.__file__, group, "plain"], cwd=folder):
            done = subprocess.run(split, cwd=folder, env=environment, capture_output=True, text=True)
        has_failed = done.returncode or "no CUDA graph" in done.stderr
        return done.stderr if has_failed else [torch.load(folder / name) for name in ("split", "plain")]

    return outcomes


def check(outcomes, name, tolerance):
    assert not isinstance(outcomes, str), outcomes
    (actual, work), (expected, _) = (each[name] for each in outcomes)
    if isinstance(expected, str) and "ModuleNotFoundError" in expected:
        pytest.skip(expected.splitlines()[-1])
    assert not isinstance(expected, str), expected
    assert not isinstance(actual, str), actual
    assert_sees(tree_leaves(actual), tree_leaves(expected), tolerance)
    assert work["split"]
    return work


@pytest.mark.parametrize("name", card_cases.GROUPS["models"])
def test_models(outcomes_of, name):
    # Llama's norms and T5's softmax are in float32, and a card adds up a row by another path when there are fewer.
    check(outcomes_of("models"), name, 1e-6 if name.startswith(("llama", "t5")) else 1e-9)


@pytest.mark.parametrize("name", card_cases.GROUPS["features"])
def test_features(outcomes_of, name):
    check(outcomes_of("features"), name, 1e-9)


@pytest.mark.parametrize("name", card_cases.GROUPS["replay"])
def test_replay(outcomes_of, name):
    assert check(outcomes_of("replay"), name, 1e-9)["replayed"]


@pytest.mark.parametrize("name", card_cases.GROUPS["narrow"])
def test_in_narrow_types(outcomes_of, name):
    check(outcomes_of("narrow"), name, 1e-4 if name == "liger" else 1e-2)
