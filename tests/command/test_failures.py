"""A job that goes wrong ends promptly, with one account of why."""

import pytest
from jobs import running, survivors
from support import run_script, write_script

from abreast._devices.ledger import RUNNING, Ledger, Note

START = """
import os, signal, time, torch
from abreast._split.session import Session
rank, layer = Session.current.devices.rank, torch.nn.Linear(4, 3)
y = layer(torch.randn(6, 4))
"""


def test_an_exception_gives_one_traceback_with_the_whole_shapes(tmp_path):
    done = run_script(tmp_path, START + "print('before')\ntorch.nn.Linear(5, 2)(y)")
    assert (done.returncode, done.stdout) == (1, "before\n")
    assert done.stderr.count("Traceback") == 1
    assert done.stderr.splitlines()[1].endswith('train.py", line 6, in <module>')
    assert done.stderr.endswith("mat1 and mat2 shapes cannot be multiplied (6x3 and 5x2)\n")
    assert "abreast/_" not in done.stderr


def test_an_error_in_the_last_ranks_rows_is_shown_as_the_scripts_own(tmp_path):
    done = run_script(tmp_path, START + "torch.nn.Embedding(5, 2)(torch.arange(6)).sum().item()")
    assert done.returncode == 1
    assert done.stderr.count("Traceback") == 1
    assert 'train.py", line 5' in done.stderr
    assert "IndexError: index out of range" in done.stderr


def test_a_script_cannot_catch_an_error_that_only_one_rank_had(tmp_path):
    source = "try:\n    torch.nn.Embedding(5, 2)(torch.arange(6))\nexcept IndexError:\n    pass\nprint(y.sum().item())"
    done = run_script(tmp_path, START + source)
    assert (done.returncode, done.stdout) == (1, "")
    assert "On rank 1, train.py:6: aten.embedding raised IndexError" in done.stderr


def test_ranks_that_part_are_ended_with_their_lines(tmp_path):
    source = "wide = torch.nn.Linear(3, 9000)(y)\nif rank:\n    wide.sum(0).tolist()\nelse:\n    print(y.sum().item())"
    done = run_script(tmp_path, START + source)
    assert (done.returncode, done.stdout) == (1, "")
    assert "rank 0 is at train.py:9\n  rank 1 is at train.py:7\n" in done.stderr


def test_ranks_whose_data_differ_give_no_answer(tmp_path):
    source = "x = torch.randn(6, 4) * 100 ** rank\n"
    done = run_script(tmp_path, START + source + "print(torch.nn.Linear(4, 3)(x).sum().item())")
    assert (done.returncode, done.stdout) == (1, "")
    assert "Something before that differs between processes" in done.stderr


def test_a_killed_rank_ends_the_job(tmp_path):
    done = run_script(tmp_path, START + "if rank:\n    os.kill(os.getpid(), signal.SIGKILL)\nprint(y.sum().item())")
    assert (done.returncode, done.stdout) == (137, "")
    assert done.stderr.startswith("abreast: rank 1 was ended by signal 9")


def test_what_ranks_cannot_do_gets_one_sentence(tmp_path):
    done = run_script(tmp_path, START + "torch.distributed.init_process_group('gloo')")
    assert done.returncode == 2
    assert done.stderr.startswith("abreast: train.py:5 calls init_process_group, but `abreast run`")
    assert "Traceback" not in done.stderr


def test_a_call_that_needs_a_plain_tensor_stops_with_its_line_and_the_fix(tmp_path):
    done = run_script(tmp_path, START + "torch.Tensor.data_ptr(y)")
    assert done.returncode == 1
    assert 'train.py", line 5' in done.stderr
    assert done.stderr.endswith("Give it abreast.whole(tensor).\n")


def test_another_thread_cannot_start_a_gather(tmp_path):
    source = (
        "from concurrent.futures import ThreadPoolExecutor\nThreadPoolExecutor().submit(lambda: y.tolist()).result()"
    )
    done = run_script(tmp_path, START + source)
    assert done.returncode == 1
    assert "train.py:6: a split tensor was read in another thread" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("x += rank * (step == 5)", "train.py:10: rank 1 has other inputs than the lead"),
        ("layer.bias.data += rank * (step == 5)", "train.py:11: rank 1 has other weights than the lead"),
    ],
)
def test_values_that_part_later_end_the_job_too(tmp_path, change, message):
    source = f"""optimizer = torch.optim.SGD(layer.parameters(), 0.1)
for step in range(40):
    x = torch.randn(6, 4)
    {change}
    optimizer.zero_grad()
    layer(x).sum().backward()
    optimizer.step()
print("done")"""
    done = run_script(tmp_path, START + source)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.count(message) == 1


@pytest.mark.timeout(120)
def test_a_killed_launcher_leaves_no_rank_behind(tmp_path):
    source = "print('ready')\ntry:\n    while True:\n        (y * 2).sum().item()\nfinally:\n    print('finally')"
    with running(tmp_path, "run", write_script(tmp_path, START + source), TMPDIR=str(tmp_path)) as job:
        assert job.stdout.readline() == "ready\n"
        job.kill()
        assert job.stdout.read() == "finally\n"
        assert survivors(tmp_path) == []


def test_the_ledger_finds_the_first_note_on_which_ranks_differ(tmp_path):
    ledger = Ledger.create(tmp_path / "ledger", 3)
    for number in range(3000):
        for rank in range(3):
            ledger.write(rank, Note(number, RUNNING, "agreed.py:1"))
    ledger.write(0, Note(1, RUNNING, "first.py:1"))
    assert ledger.first_disagreement() is None
    ledger.write(2, Note(2, RUNNING, "first.py:2"))
    for rank in (0, 2):
        ledger.write(rank, Note(rank, RUNNING, "later.py:1"))
    assert {rank: note.line for rank, note in ledger.first_disagreement().items()} == {0: "first.py:1", 2: "first.py:2"}
