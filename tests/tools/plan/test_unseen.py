"""A plan says what it has not seen, and neither hangs nor makes figures up where data decides."""

import time

import pytest
from planning import line_of, planned, program, traced

from abreast._base.errors import UsageError
from abreast._tools.plan.report import listener
from abreast._tools.plan.tracing import guessed_loops, largest_example

TRAINING = """
from torch.utils.data import DataLoader
model = nn.Linear(8, 4).cuda()
optimizer = torch.optim.SGD(model.parameters())
def train(x):
    model(x.cuda()).mean().backward()
    optimizer.step()
"""


def test_example_that_is_largest_in_a_small_field_is_found(tmp_path):
    source = """
class Scenes(torch.utils.data.Dataset):
    def __len__(self):
        return 300
    def __getitem__(self, at):
        return torch.zeros(2**19 + at % 7 * 9000, 8), torch.zeros(30_000 if at == 203 else 3)
for batch in DataLoader(Scenes(), 2, collate_fn=list):
    for _, marks in batch:
        torch.outer(marks.cuda(), marks.cuda())
    train(torch.stack([points[:64] for points, _ in batch]))
"""
    plan = planned(program(tmp_path, TRAINING + source), "2GiB")
    assert not plan.fits and plan.largest_tensors[0].shape == (30_000, 30_000) and not plan.unseen


LISTED = "data = [torch.zeros(1, 8).expand(2**26 if at == 7000 else 2, 8) for at in range(9000)]\n"


@pytest.mark.parametrize("loop", ["for x in data: train(x)", "for at in range(len(data)): train(data[at])"])
def test_largest_batch_of_a_list_is_found(tmp_path, loop):
    assert not planned(program(tmp_path, TRAINING + LISTED + loop), "2GiB").fits


@pytest.mark.parametrize(
    "loop",
    [
        "for at in range(9000): train(data[at * 7 % 9000])",
        pytest.param("for x, _ in zip(data, data): train(x)", marks=pytest.mark.slow),
        pytest.param("for at in range(9000): torch.no_grad()(model)(data[at].cuda())", marks=pytest.mark.slow),
    ],
)
def test_list_that_was_only_begun_gets_no_bare_verdict(tmp_path, loop):
    assert not str(planned(program(tmp_path, TRAINING + LISTED + loop), "2GiB")).startswith("Fits")


def test_sampled_data_gets_no_bare_verdict_and_no_limit_of_a_size_that_never_varied(tmp_path, monkeypatch):
    monkeypatch.setattr(largest_example, "_SAMPLING_SECONDS", 0.05)
    source = """
class Endless(torch.utils.data.Dataset):
    def __len__(self):
        return 10**7
    def __getitem__(self, at):
        return torch.zeros(16, 8)
for x in DataLoader(Endless(), 2):
    train(x)
"""
    plan = planned(program(tmp_path, TRAINING + source))
    assert plan.fits and str(plan).startswith("Probably fits")
    assert "of 10,000,000 examples" in plan.unseen and "up to a" not in plan.unseen


LOOPS = {
    "classes": "for kind in scores.argmax(1).unique(): scores[:, 0] == kind",
    "survivors": "while len(scores): scores = scores[1:][scores[1:, 0] > scores[0, 0]]",
    "tolerance": "while scores.abs().max() > 1e-3: scores = scores / 2",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_loop_that_a_guess_keeps_going_is_ended_and_named(tmp_path, monkeypatch, loop):
    monkeypatch.setattr(guessed_loops, "_SUSPICIOUS", 600)
    source = f"""
for _ in range(2):
    train(x := torch.zeros(40_000, 8))
    scores = model(x.cuda()).detach()
    {LOOPS[loop]}
"""
    script = program(tmp_path, TRAINING + source)
    [(run, _)] = traced(script)
    assert run.steps == 2 and run.gave_up_at is None
    assert list(map(str, run.culprits.lines)) == [line_of(script, LOOPS[loop])]


def test_long_loop_that_owes_nothing_to_a_guess_leaves_the_guess_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(guessed_loops, "_SUSPICIOUS", 600)
    source = """
scores = model(torch.zeros(40_000, 8).cuda()).detach()
chosen = scores[scores[:, 0] > 0]
for _ in range(700):
    chosen = chosen + 1
"""
    [(run, _)] = traced(program(tmp_path, TRAINING + source))
    assert not run.culprits.lines and run.trace.storages[-1].layout.shape == (40_000, 4)


def test_plan_says_where_it_gave_up(tmp_path, monkeypatch):
    monkeypatch.setattr(guessed_loops, "_ENDLESS", 600)
    script = program(tmp_path, TRAINING + "y = model(torch.ones(2, 8).cuda())\nwhile True:\n    y = y + 1")
    with pytest.raises(UsageError, match=f"gave up at {line_of(script, 'y + 1')}"):
        planned(script)


def test_silence_is_broken_by_what_is_under_way(monkeypatch):
    monkeypatch.setattr(listener, "_MOST_SILENT_SECONDS", 0.02)
    said, deadline = [], time.monotonic() + 10
    with listener.never_silent(said.append) as say:
        say("counting")
        while not said[-1].endswith(" s: counting") and time.monotonic() < deadline:
            time.sleep(0.01)
    assert said[-1].endswith(" s: counting")


@pytest.mark.parametrize(
    ("given", "joined", "batch"),
    [
        ("[torch.ones(3, 9, 9).cuda() for _ in range(5)]", "self.conv(torch.stack(x))", 5),
        ("[torch.ones(3, 9 + n, 9).cuda() for n in range(5)]", "sum(self.conv(each[None]).sum() for each in x)", 5),
        ("torch.ones(3, 9, 9).cuda()", "self.conv(x)", 1),
        ("[torch.ones(7, 3, 9, 9).cuda() for _ in range(2)]", "self.conv(x[0]) - self.conv(x[1])", 7),
        ("[torch.ones(7, 9).cuda() for _ in range(5)]", "self.linear(torch.stack(x))", None),
    ],
)
def test_batch_is_the_number_of_examples_or_not_given(tmp_path, given, joined, batch):
    source = f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.conv, self.linear = nn.Conv2d(3, 4, 3), nn.Linear(9, 4)
            def forward(self, x):
                return {joined}
        Net().cuda()({given}).sum().backward()
    """
    [(run, _)] = traced(program(tmp_path, source))
    assert (run.inputs and run.inputs.batch) == batch
