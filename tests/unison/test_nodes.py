"""Jobs of several launchers: by flags, under torchrun, and in Slurm's environment."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time

import effects
import pytest
import torch
from jobs import errors, running, survivors
from support import ON_CPU, assert_same, run_command, write_script
from witness import EFFECTS, INPUT, Witness, assert_as_one_process, serving, witness

from abreast._errors import UsageError
from abreast._script.cluster import Place, place_of
from abreast._script.launch import place_ranks

TRAINING = """
    import os, sys, torch
    from torch import nn

    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(512, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())
    loader = torch.utils.data.DataLoader(torch.randn(14, 512), 7, shuffle=True, num_workers=2)
    if os.path.exists("state.pt"):
        loads = [model.load_state_dict, optimizer.load_state_dict, torch.set_rng_state]
        for load, state in zip(loads, torch.load("state.pt")):
            load(state)
    print([name for name in os.environ if "RANK" in name], os.environ.get("SLURM_NTASKS"), flush=True)
    try:
        for epoch in range(int(sys.argv[1])):
            for x in loader:
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
    finally:
        torch.save([model.state_dict(), optimizer.state_dict(), torch.get_rng_state()], "state.pt")
"""
SLURM = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_NTASKS": "7",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
    "SLURM_STEP_NODELIST": "gpu[03-04,9],cpu1",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),3",
}


def test_srun_tells_each_task_its_place_and_a_batch_script_is_one_node():
    assert place_of(None, None, None, SLURM) == Place(7, 5, "gpu03", 15007, True, 3, 1)
    assert place_of(None, None, "[::1]:9", SLURM)[2:4] == ("::1", 9)
    assert place_of(1, None, None, SLURM) is None
    assert place_of(None, None, None, {name: SLURM[name] for name in SLURM if "STEP" not in name}) is None


def test_launchers_on_one_machine_divide_its_cards(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 6)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert place_ranks(None, place_of(None, None, None, SLURM)) == (2, ("2", "3"))


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ((2, None, None), "need all of --nnodes"),
        ((None, None, "a:1"), "needs --nnodes"),
        ((2, 2, "a:1"), "not one of 2 nodes"),
        ((2, 0, "a"), "is not HOST:PORT"),
        ((0, None, None), "use 1 or more"),
    ],
)
def test_mistaken_flags_get_one_sentence(flags, advice):
    with pytest.raises(UsageError, match=advice):
        place_of(*flags, {})


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def folders(tmp_path):
    for name in "01":
        (tmp_path / name).mkdir()
        write_script(tmp_path / name, TRAINING)
    return [tmp_path / name for name in "01"]


@pytest.fixture(scope="module")
def two_epochs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    subprocess.run([sys.executable, write_script(folder, TRAINING), "2"], cwd=folder, env=ON_CPU, check=True)
    return torch.load(folder / "state.pt")[0]


@pytest.fixture
def machines():
    """Two network namespaces, joined by a cable. Yields the words that put a command on each."""
    names = [f"abreast{os.getpid()}-{node}" for node in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("cannot make network namespaces")
    steps = [f"netns add {names[1]}", f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}"]
    for node, name in enumerate(names):
        steps += [f"-n {name} {each}" for each in (f"addr add 192.0.2.{node + 1}/24 dev cable", "link set cable up")]
        steps.append(f"-n {name} link set lo up")
    try:
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@contextlib.contextmanager
def two_nodes(folders, *arguments, machines=((), ()), counts=(1, 1), **options):
    master = "192.0.2.1:29500" if "ip" in machines[0] else f"127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as stack:
        flags = [("run", "-n", counts[k], "--nnodes", 2, "--node-rank", k, "--master", master) for k in range(2)]
        yield [
            stack.enter_context(running(folders[k], *flags[k], *arguments, before=machines[k], **options))
            for k in range(2)
        ]


@pytest.mark.slow
def test_two_machines_resume_a_checkpoint_that_only_the_first_has(machines, folders, two_epochs):
    assert run_command(folders[0], "run", "train.py", 1).returncode == 0
    with two_nodes(folders, "train.py", 1, machines=machines, counts=(1, 2)) as jobs:
        assert [(job.stdout.read(), job.wait()) for job in jobs] == [("[] None\n", 0), ("", 0)], errors(folders[0])
    assert "100% of the work was split over 3 ranks on the CPU, in 2 nodes" in errors(folders[0])
    for folder in folders:
        assert_same(torch.load(folder / "state.pt")[0], two_epochs)


@pytest.mark.slow
def test_a_cut_link_ends_the_job_on_both_machines_and_the_script_saves(machines, folders):
    shared = [[*machine, "env", "-C", str(folders[0])] for machine in machines]
    with two_nodes(folders, "train.py", 10**6, machines=shared, ABREAST_STALL_SECONDS="8") as jobs:
        assert jobs[0].stdout.readline() == "[] None\n", errors(folders[0])
        time.sleep(2)
        subprocess.run([*machines[1], "ip", "link", "set", "cable", "down"], check=True)
        assert [job.wait(60) for job in jobs] == [1, 1]
        assert [survivors(folder) for folder in folders] == [[], []]
    for node, folder in enumerate(folders):
        assert f"node {1 - node} has not been heard for 4 seconds" in errors(folder)
    assert (folders[0] / "state.pt").exists()


@pytest.fixture(scope="module")
def plain_effects(tmp_path_factory):
    return witness(tmp_path_factory.mktemp("plain"), ["REPEATABLE"])


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [True, False], ids=["shared folder", "a folder each"])
def test_side_effects_are_one_processs_on_two_nodes(folders, plain_effects, is_shared):
    prefixes = [(), ("env", "-C", str(folders[0]))] if is_shared else [(), ()]
    with (
        serving() as (environment, hits),
        two_nodes(folders, EFFECTS, "REPEATABLE", machines=prefixes, stdin=subprocess.PIPE, **environment) as jobs,
    ):
        printed = jobs[0].communicate(INPUT)[0]
        assert [job.wait() for job in jobs] == [0, 0], errors(folders[0])
    ours = Witness(json.loads(printed), folders[0], hits)
    assert hits == plain_effects.hits
    # A DataLoader's worker writes on its own node.
    for name in effects.REPEATABLE.keys() - (set() if is_shared else {"loaders"}):
        assert_as_one_process(ours, plain_effects, name)
    assert (folders[1] / "appending/log.txt").exists() != is_shared


@pytest.mark.slow
def test_under_torchrun_each_process_is_a_rank_and_plain_python_resumes(folders, two_epochs):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    with running(folders[0], "-m", "abreast", "run", "train.py", 1, command=torchrun) as job:
        assert (job.stdout.read(), job.wait()) == ("[] None\n", 0), errors(folders[0])
    assert errors(folders[0]).count("100% of the work was split over 2 ranks") == 1
    subprocess.run([sys.executable, "train.py", "1"], cwd=folders[0], env=ON_CPU, check=True)
    assert_same(torch.load(folders[0] / "state.pt")[0], two_epochs)


@pytest.mark.slow
def test_under_srun_a_signal_to_one_task_lets_the_lead_save(folders):
    step = {**SLURM, "SLURM_NTASKS": "2", "SLURM_STEP_NODELIST": "localhost", "MASTER_PORT": str(free_port())}
    with (
        running(folders[0], "run", "train.py", 10**6, **{**step, "SLURM_PROCID": "0"}) as lead,
        running(folders[1], "run", "train.py", 10**6, **{**step, "SLURM_PROCID": "1"}) as other,
    ):
        assert lead.stdout.readline() == "[] 1\n", errors(folders[0])
        time.sleep(1)
        other.terminate()
        assert (lead.wait(60), other.wait(60)) == (143, 143), errors(folders[0]) + errors(folders[1])
    assert (folders[0] / "state.pt").exists()


@pytest.mark.slow
def test_nodes_with_different_scripts_do_not_start(folders):
    write_script(folders[1], TRAINING.replace("seed(0)", "seed(1)"))
    with two_nodes(folders, "train.py", 1) as jobs:
        assert [job.wait(60) for job in jobs] == [2, 2]
    assert all("nodes 0 and 1 differ in the script's checksum" in errors(folder) for folder in folders)
