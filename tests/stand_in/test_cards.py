"""Which cards a job opens, however they are chosen, and what the script is told when one fails."""

import contextlib
import socket
import subprocess
import sys

import pytest
from support import write_script

from stand_in.running import RUN, assert_ran_in_step, environment, outcome_in, python, run

pytestmark = pytest.mark.stand_in

TRAINING = """
    import os, time
    {prelude}
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    try:
        for step in range({steps}):
            optimizer.zero_grad()
            loss = model(torch.zeros(8, 8, device="cuda")).square().mean()
            loss.backward()
            optimizer.step()
            loss.item()
    except RuntimeError as error:
        time.sleep(2)  # long enough for every watchdog to look
        print("caught", error)
    finally:
        print("finally")
"""


def training(prelude="", steps=3):
    return TRAINING.format(prelude=prelude, steps=steps)


def choosing(cards):
    return training(f"os.environ['CUDA_VISIBLE_DEVICES'] = '{cards}'")


def uuid_of(card):
    return "GPU-" + "-".join(f"{card + 1:02x}" * length for length in (4, 2, 2, 2, 6))


def assert_trained_on(cards, outcome):
    assert_ran_in_step(outcome, len(cards))
    assert outcome.cards == cards and outcome.output == "finally\n"
    assert f"100% of the work was split over {len(cards)} ranks" in outcome.errors


def test_cards_that_are_named_by_uuid(tmp_path):
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(map(uuid_of, [3, 1, 2]))}
    assert_trained_on([3, 1, 2], run(tmp_path, training(), variables=variables))


def test_a_script_that_takes_the_second_card_leaves_the_first_to_a_follower(tmp_path):
    assert_trained_on([1, 0], run(tmp_path, training("import torch; torch.cuda.set_device(1)"), "-n", 2))


def test_followers_keep_to_the_cards_that_the_script_chooses(tmp_path):
    assert_trained_on([2, 3], run(tmp_path, choosing("2,3"), "-n", 2))


def test_a_script_that_chooses_too_few_cards_is_told_so_and_no_other_is_opened(tmp_path):
    outcome = run(tmp_path, choosing("2,3"), "-n", 3)
    assert "caught the script sets CUDA_VISIBLE_DEVICES=2,3, which leaves no card for follower 2" in outcome.output
    assert outcome.opened == [[2], [3]]


def test_an_allocator_that_the_script_chooses_too_late_gets_the_fix(tmp_path):
    outcome = run(tmp_path, training("os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'backend:cudaMallocAsync'"), "-n", 2)
    assert outcome.status == 1, outcome.errors
    assert "on the command line: PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync abreast run" in outcome.errors


def test_that_fix_works(tmp_path):
    variables = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    assert_trained_on([0, 1], run(tmp_path, training(), "-n", 2, variables=variables))


def test_under_torchrun_the_tasks_of_a_machine_share_out_its_cards(tmp_path):
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"
    arguments = *torchrun, "--master-port", _free_port(), *RUN, write_script(tmp_path, training())
    assert_trained_on([0, 1, 2, 3], python(tmp_path, *arguments, variables={"HOME": str(tmp_path)}))


def test_slurms_tasks_each_bring_the_card_that_they_were_given(tmp_path):
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_GPUS_PER_TASK": "1"}
    step |= {"SLURM_STEP_NODELIST": "127.0.0.1", "MASTER_PORT": str(_free_port()), "HOME": str(tmp_path)}
    command = [sys.executable, *RUN, write_script(tmp_path, training())]
    with contextlib.ExitStack() as stack:
        tasks = []
        for rank, card in enumerate("31"):
            own = {**step, "SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank), "CUDA_VISIBLE_DEVICES": card}
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            tasks.append(
                stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=environment(tmp_path, own), **options))
            )
            stack.callback(tasks[-1].kill)
        texts = [task.communicate(timeout=200) for task in tasks]
    assert_trained_on([3, 1], outcome_in(tmp_path, max(task.returncode for task in tasks), *texts[0]))


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("assert 0 40", "device-side assert triggered"),
        ("assert 1 40", "follower 1"),
        ("nccl 0 40", "a collective failed"),
        ("hang 0 40", "a collective has hung"),
    ],
)
def test_a_card_or_link_that_fails_raises_in_the_script(tmp_path, fault, cause):
    variables = {"ABREAST_STALL_SECONDS": "0.25" if "hang" in fault else "30"}
    outcome = run(tmp_path, training(steps=10**6), "-n", 2, fault=fault, variables=variables)
    assert "caught" in outcome.output and cause in outcome.output, outcome.output + outcome.errors
    assert outcome.output.endswith("finally\n") and outcome.status >= 0, outcome.errors
    assert "Exception in thread" not in outcome.errors


def test_a_busy_card_gets_one_sentence(tmp_path):
    outcome = run(tmp_path, training(), "-n", 2, fault="busy 1 0")
    assert "caught follower 1 cannot use its card: another process has that card to itself" in outcome.output
    assert "Traceback" not in outcome.errors
