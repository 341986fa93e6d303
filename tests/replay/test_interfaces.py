"""Replay through each command and function that has it."""

import subprocess
import sys

import pytest
import torch
from loops import Net, train
from seeing import seen_in
from support import ON_CPU, assert_sees, replaying, run_command, write_script
from torch import nn

import abreast

SCRIPT = """
    import sys, torch
    from torch import nn

    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    layers = [layer for _ in range(int(sys.argv[2])) for layer in (nn.Linear(128, 128), nn.Tanh())]

    class Net(nn.Sequential):
        def forward(self, x):
            return super().forward(x) / 2

    model = Net(*layers, nn.BatchNorm1d(128), nn.Dropout(0.1), nn.Linear(128, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for _ in range(int(sys.argv[1])):
        optimizer.zero_grad()
        (loss := model(torch.randn(6, 128)).square().mean()).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=True)
        optimizer.step()
    print(f"{loss:.8f} {norm:.8f}")
    never_closed = open("log.txt", "w")
    never_closed.write("kept")
"""


def assert_replays_and_prints_the_same(folder, flags, *arguments):
    script = write_script(folder, SCRIPT)
    expected = subprocess.run([sys.executable, script, *arguments], cwd=folder, env=ON_CPU, capture_output=True)
    done = run_command(folder, "run", *flags.split(), script, *arguments)
    assert done.stdout == expected.stdout.decode() != "", done.stderr
    assert "of the work was replayed" in done.stderr and "Not replayed" not in done.stderr
    assert "Warning" not in done.stderr and (folder / "log.txt").read_text() == "kept"
    assert "-n 1" in flags or "100% of the work was split" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["-n 1", "-n 3 --shard"])
def test_run(tmp_path, flags):
    assert_replays_and_prints_the_same(tmp_path, f"{flags} --replay always", "12", "2")


@pytest.mark.slow
def test_verify_compares_replayed_steps_too(tmp_path):
    done = run_command(tmp_path, "verify", write_script(tmp_path, SCRIPT), 20, 2)
    assert done.returncode == 0 and "of the work was replayed" in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("spread", [abreast.parallelize, abreast.DataParallel])
def test_a_model_that_is_spread_from_plain_python(spread, float64):
    def loop(spread):
        model = Net(nn.Dropout(0.2), forward=lambda net, x: net.head(net.body[:2](x)))
        yield from list(train(spread(model)))[:-1]
        yield list(model.parameters())

    with abreast.simulate(2, followers=True), torch.device("cuda"):
        expected = seen_in(lambda: loop(lambda model: model))
        assert_sees(seen_in(lambda: loop(lambda model: spread(model, replay="always"))), expected)
        assert abreast.explain().split_share == 1 and abreast.explain().replayed_share > 0.5


def test_another_word_is_refused():
    with pytest.raises(ValueError, match="replay='sometimes' must be 'auto', 'always' or 'never'"):
        abreast.parallelize(nn.Linear(2, 2), replay="sometimes")


@pytest.mark.parametrize("row", [0, -1])
def test_a_bad_index_on_any_device_raises_at_its_line_and_replay_goes_on(row, float64):
    model, tokens = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 2)), torch.arange(4)
    with replaying() as session:
        for _ in range(3):
            model(tokens).sum().backward()
        with pytest.raises(IndexError, match="index out of range"):
            model(tokens.index_fill(0, torch.tensor(row), 99))
        before = session.tally.replayed_work
        seen = [model(tokens) for _ in range(3)]
        assert session.tally.replayed_work > before
        assert_sees(seen, [model[1](model[0].weight[:4])] * 3)
