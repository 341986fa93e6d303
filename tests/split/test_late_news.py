"""The lead does not wait for its followers, nor read its settings for every operator. Nothing may be lost by that."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, leading, split, splitting
from torch import nn

from abreast._comm import followers
from abreast._torch.settings import after_each_setter, kernel_settings

BAD_IN_THE_LAST_ROW = torch.tensor([0, 1, 2, 99])


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_forward_that_fails_on_a_follower_leaves_gradients_and_running_statistics_alone(float64, has_gradients):
    model = nn.Sequential(nn.Embedding(5, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))

    def state():
        return [model[1].running_mean, model[1].running_var, *(each.grad for each in model.parameters())]

    with leading() as session:
        for _ in range(3):
            model.zero_grad()
            model(torch.arange(4)).square().sum().backward()
        model.zero_grad(set_to_none=not has_gradients)
        before = [each if each is None else each.clone() for each in state()]
        with pytest.raises(IndexError, match=r"test_late_news\.py"):
            model(BAD_IN_THE_LAST_ROW).square().sum().backward()
        assert_same(state(), before)
        model(torch.arange(4)).square().sum().backward()
        assert model[2].weight.grad.isfinite().all() and not session.tally.whole_work


def test_a_call_that_can_fail_on_its_values_names_its_own_line():
    with leading():
        for targets in [*[torch.arange(4)] * 3, BAD_IN_THE_LAST_ROW]:
            scores = split(torch.zeros(4, 5)).exp()
            try:
                F.nll_loss(scores, targets, reduction="none").exp().sum().item()
            except IndexError as error:
                failure, line = str(error), error.__traceback__.tb_lineno
    assert f"test_late_news.py:{line}" in failure


def test_a_steady_step_reads_the_settings_a_few_times_and_not_for_each_operator(monkeypatch):
    model, reads = nn.Sequential(*(nn.Linear(4, 4) for _ in range(30))), []
    monkeypatch.setattr(followers, "kernel_settings", lambda: reads.append(1) or kernel_settings())
    with leading() as session:
        for _ in range(3):
            reads.clear()
            model(torch.ones(4, 4)).sum().backward()
        assert session.tally.split_work and 1 <= len(reads) <= 4


def test_a_setting_reaches_the_followers_before_the_very_next_operator(request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    with leading():
        x = split(torch.arange(4))
        for dtype in [torch.float32] * 3 + [torch.float64]:
            torch.set_default_dtype(dtype)
            thirds = x / 3
        assert_same(thirds, torch.arange(4) / 3, 1e-15)


def _assigning(path):
    *owners, name = path.split(".")
    owner = torch.backends
    for each in owners:
        owner = getattr(owner, each)
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


SETTINGS = {
    **{
        path: _assigning(path)
        for path in """cudnn.enabled cudnn.benchmark cudnn.deterministic cudnn.allow_tf32 mkldnn.enabled
        cuda.matmul.allow_tf32 cuda.matmul.allow_bf16_reduced_precision_reduction
        cuda.matmul.allow_fp16_accumulation""".split()  # noqa: SIM905
    },
    "determinism": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_every_way_to_change_a_setting_is_heard(name):
    (read, write), heard = SETTINGS[name], []
    before, settings = read(), kernel_settings()
    with after_each_setter(lambda: heard.append(kernel_settings())):
        write(not before)
        changed = heard[-1]
        write(before)
    assert changed != settings


@pytest.mark.parametrize("session", [splitting, leading])
def test_a_half_sum_whose_terms_would_overflow_is_right_in_every_step(session):
    x = torch.tensor([[60000.0], [60000], [-60000], [-59008]]).half().repeat(1, 3)
    with session() as running:
        for _ in range(4):
            total = split(x).sum(0)
            assert total.dtype is torch.float16 and total.tolist() == [992] * 3
        assert not running.tally.gathers
