"""A job that goes wrong ends promptly, with one account of why."""

from support import run_script

START = """
import torch
layer = torch.nn.Linear(4, 3)
y = layer(torch.randn(6, 4))
"""


def test_an_exception_gives_one_traceback_with_the_whole_shapes(tmp_path):
    done = run_script(tmp_path, START + "print('before')\ntorch.nn.Linear(5, 2)(y)")
    assert (done.returncode, done.stdout) == (1, "before\n")
    assert done.stderr.count("Traceback") == 1
    assert done.stderr.splitlines()[1].endswith('train.py", line 5, in <module>')
    assert done.stderr.endswith("mat1 and mat2 shapes cannot be multiplied (6x3 and 5x2)\n")
    assert "abreast/_" not in done.stderr


def test_an_error_in_what_the_script_never_reads_still_fails_it(tmp_path):
    done = run_script(tmp_path, START + "torch.nn.Embedding(5, 2)(torch.arange(6))")
    assert done.returncode == 1
    assert done.stderr.endswith(
        "IndexError: train.py:4: aten.embedding failed on follower 1: index out of range in self\n"
    )


def test_a_world_of_several_ranks_gets_one_sentence(tmp_path):
    done = run_script(tmp_path, START + "torch.distributed.init_process_group('gloo', rank=0, world_size=8)")
    assert done.returncode == 2
    assert done.stderr.startswith("abreast: train.py:4 asks for a world of 8 ranks")
    assert "Traceback" not in done.stderr


def test_a_call_that_needs_a_plain_tensor_stops_with_its_line_and_the_fix(tmp_path):
    done = run_script(tmp_path, START + "torch.Tensor.data_ptr(y)")
    assert done.returncode == 1
    assert 'train.py", line 4' in done.stderr
    assert done.stderr.endswith("Give it abreast.whole(tensor).\n")
