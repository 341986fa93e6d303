"""Every case equals plain PyTorch on one device, while each rank holds only its share."""

import json
import os
import pickle
from pathlib import Path

import pytest
import sharded_training
import torch
from support import ON_CPU, assert_same, on_real_cards, run_command

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
each_case = pytest.mark.parametrize("name", sharded_training.CASES)


def sharded_run(folder, *arguments, environment=ON_CPU):
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), environment.get("PYTHONPATH")]))
    done = run_command(
        folder, "run", "--shard", *arguments, env={**environment, "PYTHONPATH": path, "ABREAST_CHECK_MIRRORS": "1"}
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def on_ranks(folder, device, *flags, **options):
    sharded_run(folder, *flags, sharded_training.__file__, device, **options)
    outcomes, split_share = pickle.loads((folder / "outcomes.pickle").read_bytes())
    assert split_share > 0.7  # one optimizer multiplies whole matrices
    return outcomes


def check(name, outcomes, ranks, device):
    result, held = outcomes[name]
    expected = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, sharded_training.run(name, device)[0])
    assert_same(result, expected, 3e-2 if "bfloat16" in name else 1e-9)
    assert held < 1.01 / ranks


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(
    scope="module",
)
def on_cpu(tmp_path_factory):
    return on_ranks(tmp_path_factory.mktemp("ranks"), "cpu", "-n", 4)


@pytest.fixture(scope="module")
def on_virtual_cards(tmp_path_factory):
    return on_ranks(tmp_path_factory.mktemp("virtual"), "cuda", "-n", 3, "--simulate")


@pytest.fixture(scope="module")
def on_cards(tmp_path_factory):
    return on_ranks(tmp_path_factory.mktemp("cards"), "cuda", "-n", 2, environment=on_real_cards(2))


@each_case
def test_on_the_cpu(on_cpu, name):
    check(name, on_cpu, 4, "cpu")


@pytest.mark.slow
@pytest.mark.simulate(1)
@each_case
def test_on_virtual_cards(on_virtual_cards, name):
    check(name, on_virtual_cards, 3, "cuda")


@pytest.mark.gpu
@each_case
def test_on_real_cards(on_cards, name):
    check(name, on_cards, 2, "cuda")


@pytest.mark.slow
def test_pytorchs_samples_of_every_operator(tmp_path):
    report = json.loads(sharded_run(tmp_path, Path(__file__).with_name("sharded_samples.py"), 2).splitlines()[-1])
    assert report["wrong"] == []
    assert report["stayed sharded"] > 300
