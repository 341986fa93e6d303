"""Plans are kept for as many shapes as a script really has, and the least used go first."""

import pytest
import torch
from support import split, splitting
from torch import nn

from abreast._base.caches import MOST_PLANS, RecentlyUsed
from abreast._split import dispatch, shortcuts


@pytest.fixture
def planned(monkeypatch):
    """The operators for which plans have been made."""
    made, make_plan = [], dispatch.make_plan
    monkeypatch.setattr(dispatch, "make_plan", lambda *call: made.append(call[0].name) or make_plan(*call))
    dispatch.forget_plans()
    return made


def test_what_was_used_last_stays():
    cache = RecentlyUsed(2)
    cache.keep("a", 1), cache.keep("b", 2), cache.find("a"), cache.keep("c", 3)
    assert [cache.find(key) for key in "abc"] == [1, None, 3]


def test_a_call_in_steady_use_keeps_its_plan_while_others_come_and_go(monkeypatch, planned):
    monkeypatch.setattr(dispatch._plans, "size", 16)
    monkeypatch.setattr(shortcuts, "MOST_PLANS", 16)
    with splitting():
        steady = split(torch.ones(4, 3))
        for length in range(1, 100):
            steady.sin(), split(torch.ones(4, length)).cos()
        helper = shortcuts.connected_extension()
        assert len(dispatch._plans) <= 16 and (helper is None or helper.known() <= 16)
    assert (planned.count("aten.sin"), planned.count("aten.cos")) == (1, 99)


def test_the_plans_for_a_thousand_lengths_of_a_transformer_fit(planned):
    layers = (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in range(2))
    model, counts = nn.Sequential(nn.Embedding(50, 8), *layers, nn.Linear(8, 50)), []
    with splitting() as session:
        for length in (9, 10, 11, 10):
            tokens, before = torch.randint(50, (4, length)), len(planned)
            nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
            model.zero_grad()
            counts.append(len(planned) - before)
        assert session.tally.split_work
    assert 0 < 1000 * counts[2] <= MOST_PLANS and counts[3] == 0
