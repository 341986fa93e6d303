import pytest
import replayed_programs
import torch
from programs import check_all
from support import followers, on_virtual_cards, own_followers

from abreast._comm.cards import Cards
from abreast._ops.operators import aten
from abreast._ops.rules.notation import RULES, spelled
from abreast._split import storage
from abreast._split.dispatch import forget_plans
from abreast._split.plans import sums

pytestmark = pytest.mark.usefixtures("float64")
QUICK = range(600)


@pytest.mark.parametrize("seeds", [QUICK, pytest.param(range(600, 3000), marks=pytest.mark.slow)], ids=str)
def test_random_programs_equal_one_device(seeds):
    made, failures = check_all(seeds)
    assert failures == {}
    assert made["split"] > 0.4 * made["tensors"]
    assert made["backwards"] > 0.5 * len(seeds)


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 150), marks=pytest.mark.slow)], ids=str)
def test_random_programs_on_virtual_cards_equal_one_card(seeds):
    with on_virtual_cards(4):
        made, failures = check_all(seeds, lambda count: Cards(range(count)))
    assert failures == {}
    assert made["split"] > 0.3 * made["tensors"]


@pytest.mark.parametrize("seeds", [range(150), pytest.param(range(150, 500), marks=pytest.mark.slow)], ids=str)
def test_random_programs_through_followers_equal_one_device(seeds):
    made, failures = check_all(seeds, followers)
    assert failures == {}
    assert made["split"] > 0.4 * made["tensors"]


def softmax_taken_for_pointwise(patch):
    patch.setitem(RULES, aten._softmax, lambda call: spelled(call, "* -> *"))


def bias_added_on_every_device(patch):
    patch.setitem(RULES, aten.addmm, lambda call: spelled(call, "* m n, m k, k n -> m n"))


def writes_that_miss_the_parts(patch):
    patch.setattr(storage.RowStorage, "whole_was_written", lambda self: None)


def whole_terms_counted_on_every_device(patch):
    local = sums.SumPlan._local
    patch.setattr(sums.SumPlan, "_local", lambda self, given, slot, device: local(self, given, slot, 0))


@pytest.mark.parametrize(
    "sabotage",
    [
        softmax_taken_for_pointwise,
        bias_added_on_every_device,
        writes_that_miss_the_parts,
        whole_terms_counted_on_every_device,
    ],
)
def test_the_quick_share_catches_a_fault_that_is_put_in_on_purpose(sabotage, monkeypatch):
    sabotage(monkeypatch)
    try:
        assert any(check_all(QUICK[start : start + 60])[1] for start in QUICK[::60])
    finally:
        forget_plans()


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 100), marks=pytest.mark.slow)], ids=str)
def test_replayed_random_programs_equal_one_device(seeds):
    failures, ran, replayed = replayed_programs.check_all(seeds, followers(2))
    assert failures == {} and replayed > ran / 3


@pytest.mark.slow
def test_they_do_as_cuda_graphs_on_virtual_cards():
    with own_followers(2, simulate=True) as devices, torch.device("cuda"):
        failures, ran, replayed = replayed_programs.check_all(range(15), devices)
    assert failures == {} and replayed > ran / 3
