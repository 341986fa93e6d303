"""Under `auto`, no more is spent than has been lost, and what is no faster is dropped."""

import pytest
import torch
from loops import Net, train
from support import leading

import abreast
from abreast._replay import budget, modules, traced_calls
from abreast._replay.budget import Budget
from abreast._replay.replay import replaying_all

CPU = torch.device("cpu")


class Clock:
    now = 0.0

    def perf_counter(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(budget, "time", clock := Clock())
    return clock


def test_tracing_waits_until_as_much_time_has_been_lost(clock):
    account = Budget(is_unlimited=False)
    account.note_slow_call(1, 1, CPU)
    assert not account.allows(3, pays_soon=True)
    account.note_slow_call(1, 1, CPU)
    assert account.allows(3, pays_soon=True)


def test_a_device_that_is_kept_busy_loses_nothing(clock):
    account = Budget(is_unlimited=False)
    account.note_slow_call(100, 10**15, CPU)
    assert not account.allows(0.1, pays_soon=True)


def test_what_will_not_soon_pay_waits_until_the_rest_is_paid_for(clock):
    account = Budget(is_unlimited=False)
    account.note_slow_call(20, 1, CPU)
    with account.spending():
        clock.now += 10
    assert not account.allows(1, pays_soon=False)
    account.note_saving(10.5)
    assert account.allows(1, pays_soon=False)


def test_a_short_run_is_not_traced(monkeypatch):
    monkeypatch.setattr(modules.ModuleCalls, "_trace", lambda *_: pytest.fail("it was traced"))
    with leading() as session, replaying_all(session, "auto"):
        list(train(Net()))
    assert session.tally.split_work


@pytest.mark.parametrize(("slow_seconds", "is_kept"), [(10, True), (0, False)])
def test_a_recording_is_kept_only_if_it_is_faster(monkeypatch, slow_seconds, is_kept):
    note = traced_calls.TracedCalls.note_slow_call
    monkeypatch.setattr(traced_calls.TracedCalls, "note_slow_call", lambda self, _: note(self, slow_seconds))
    monkeypatch.setattr(Budget, "allows", lambda *_, **__: True)
    with leading() as session, replaying_all(session, "auto"):
        list(train(Net(), steps=120))
        report = abreast.explain()
    assert (report.replayed_share > 0.8, "Net: its replays were no faster" not in str(report)) == (is_kept, is_kept)
