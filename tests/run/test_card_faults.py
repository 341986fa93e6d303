"""What goes wrong on a machine with cards, played on virtual ones: each case gets its cause, and nothing hangs."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import ON_CPU, ROOT, run_script

import abreast
from abreast._base import limits
from abreast._comm import machine_advice
from abreast._run import launch
from abreast._run.cluster import place_of

TRAINING = """
    import os, signal, sys, time, torch, abreast
    from abreast._simulator.machine import Machine
    from abreast._simulator.streams.nccl import Nccl

    @torch.library.custom_op("test::fault", mutates_args=())
    def fault(x: torch.Tensor, strikes: bool) -> torch.Tensor:
        if strikes and not abreast.is_lead() and sys.argv[1].endswith("2"):
            import abreast._simulator.machine as machine, abreast._simulator.streams.nccl as nccl
            {fault}
        return x.clone()

    abreast.rule(fault, "b -> b")
    model = torch.nn.Linear(4, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    try:
        for step in range(4):
            optimizer.zero_grad()
            y = model(torch.randn(6, 4, device="cuda"))
            fault(y.detach(), step == 2)
            y.square().sum().backward()
            optimizer.step()
            torch.save(model.state_dict(), f"{{step}}.pt")
    finally:
        torch.save(model.state_dict(), "last.pt")
"""
STUCK = "machine.Machine.current.order.is_stuck = True"
FAULTS = {
    "a card hangs": (STUCK, "follower 2 has stalled: its card has not come to a collective"),
    "a link hangs": ("nccl.Nccl.current._queue = type(nccl.Nccl.current._queue)()", "though every follower came to it"),
    "a link fails": ("nccl.Nccl.current.failure = 'remote process exited'", "a collective failed"),
    "a follower dies within a collective": (
        f"{STUCK}; __import__('threading').Timer(1, os.abort).start(); os.write(1, b'device-side assert')",
        "follower 2 was killed by signal 6",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_collective_that_hangs_or_fails_ends_the_job_and_no_spoiled_weight_is_saved(name, tmp_path):
    fault, cause = FAULTS[name]
    environment = {**ON_CPU, "ABREAST_STALL_SECONDS": "0.25" if "hangs" in name else "30"}
    done = run_script(tmp_path, TRAINING.format(fault=fault), "--simulate", "-n", 3, env=environment)
    assert done.returncode == 1 and cause in done.stderr, done.stderr
    if "the model is spoiled" in done.stderr:
        assert not (tmp_path / "last.pt").exists()
    else:
        saved, sound = (torch.load(tmp_path / name, map_location="cpu") for name in ("last.pt", "1.pt"))
        assert all(map(torch.equal, saved.values(), sound.values()))
    assert ("device-side assert" in done.stdout) == ("dies" in name)


def with_faulty_followers(folder, source, **variables):
    """Followers run `source` as soon as their virtual card is on."""
    hook = f"""
        import contextlib, sys, time
        if "abreast follower 1" in sys.orig_argv:
            import torch
            from abreast._run import follower
            from abreast._simulator.machine import Machine, Properties
            from abreast._simulator.streams.nccl import Nccl

            def fail(text):
                def call(*args):
                    raise RuntimeError(text)
                return call

            {source}
    """
    (folder / "sitecustomize.py").write_text(textwrap.dedent(hook))
    script = "import torch; print(torch.nn.Linear(2, 2).cuda()(torch.ones(4, 2).cuda()).sum().item() * 0)"
    path = os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])
    return run_script(folder, script, "--simulate", "-n", 2, env={**ON_CPU, "PYTHONPATH": path, **variables})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "sentence"),
    [
        (
            "torch.cuda.set_device = fail('CUDA error: CUDA-capable device(s) is/are busy or unavailable')",
            "follower 1 cannot use its card: another process has that card to itself",
        ),
        ("torch.cuda.set_device = fail('CUDA error: invalid device ordinal')", "that card is not there, so give"),
        ("Nccl.gather = fail('Cuda failure: peer access is not supported')", "set NCCL_P2P_DISABLE=1"),
        ("Nccl.gather = lambda *args: time.sleep(600)", "first collective did not end within 8 seconds: set NCCL_P2P"),
    ],
    ids=["busy", "missing", "no peer access", "silent"],
)
def test_cards_that_cannot_start_get_one_sentence(source, sentence, tmp_path):
    done = with_faulty_followers(tmp_path, source, ABREAST_STALL_SECONDS="2")
    assert done.returncode == 2 and sentence in done.stderr, done.stderr
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.slow
def test_unequal_cards_work_and_are_pointed_out(tmp_path):
    done = with_faulty_followers(tmp_path, "Machine.properties = Properties('Old GPU', total_memory=2**33)")
    assert done.returncode == 0 and "and follower 1 a Old GPU (8.00 GiB)" in done.stderr, done.stderr
    assert "100% of the work was split" in done.stderr


@pytest.fixture
def four_cards(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(machine_advice, "_driver_version", lambda: 13000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**34))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return monkeypatch


def test_a_driver_that_is_too_old_leaves_the_cpu_as_it_does_for_python(four_cards, capsys):
    assert launch.place_devices(None) == (4, (0, 1, 2, 3)) and not capsys.readouterr().err
    four_cards.setattr(machine_advice, "_driver_version", lambda: 12040)
    assert launch.place_devices(None) == (2, ())
    assert "supports CUDA 12.4 and this torch needs 13.0, so the script runs on the CPU" in capsys.readouterr().err


def test_nccl_does_without_a_small_dev_shm(four_cards, capsys):
    four_cards.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**26))
    assert launch.place_devices(2) == (2, (0, 1)) and os.environ["NCCL_SHM_DISABLE"] == "1"
    assert "--shm-size" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("binding", "cards"),
    [({}, (2, 3)), ({"SLURM_GPUS_PER_TASK": "4"}, (0, 1, 2, 3)), ({"SLURM_TRES_PER_TASK": "gres/gpu=4"}, (0, 1, 2, 3))],
)
def test_cards_that_slurm_has_divided_are_not_divided_again(binding, cards, four_cards):
    task = {"STEP_NUM_TASKS": "2", "STEP_TASKS_PER_NODE": "2", "NODELIST": "a", "PROCID": "1", "LOCALID": "1"}
    place = place_of(None, None, None, {f"SLURM_{name}": value for name, value in task.items()} | binding)
    assert launch.place_devices(None, place)[1] == cards


def test_followers_see_all_cards_and_nccl_only_the_one_interface(four_cards):
    four_cards.setattr(launch, "Crew", lambda members, environment: (members, environment))
    members, environment = launch.start_crew([3], 0, (1, 2, 3))
    assert [member.arguments["card"] for member in members] == [2, 3] and "CUDA_VISIBLE_DEVICES" not in environment
    assert environment["NCCL_SOCKET_IFNAME"] == "=" + environment["GLOO_SOCKET_IFNAME"]


def test_threads_follow_a_containers_quota(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64))
    for quota, threads in [("max", 32), ("800000", 4)]:
        (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
        assert launch.threads_for_each(2) == threads


def command_after(prelude, folder):
    """`abreast run -n 2` of a script that trains on the CPU, in a process that has first run `prelude`."""
    (folder / "train.py").write_text("import torch; torch.nn.Linear(2, 2)(torch.ones(4, 2)).sum().backward()")
    main = "from abreast._tools.cli import main; sys.exit(main(['run', '-n', '2', 'train.py']))"
    code = f"import os, signal, sys, torch, torch._dynamo\n{textwrap.dedent(prelude)}\n{main}"
    return subprocess.run([sys.executable, "-c", code], cwd=folder, env=ON_CPU, capture_output=True, text=True)


@pytest.mark.slow
def test_the_script_is_the_first_to_start_cuda_and_may_do_without(tmp_path):
    prelude = """
        torch.cuda.device_count, torch.distributed.is_nccl_available = lambda: 2, lambda: True
        torch.cuda._lazy_init = torch.cuda.is_available = lambda: os._exit(9)
    """
    done = command_after(prelude, tmp_path)
    assert done.returncode == 0 and "100% of the work was split" in done.stderr, done.stderr


@pytest.mark.slow
def test_one_process_drives_the_devices_on_a_system_like_windows(tmp_path):
    prelude = """
        import filelock, psutil
        sys.modules.update(fcntl=None, resource=None)
        del os.fork, os.register_at_fork, os.killpg, os.memfd_create, signal.SIGKILL, signal.SIGHUP, signal.SIGUSR1
    """
    done = command_after(prelude, tmp_path)
    assert done.returncode == 0 and re.search("100% of the work was split over .* one process", done.stderr), (
        done.stderr
    )


# Each wait, and each word to the allocator, is taken out of a copy of the source in turn.
SOURCE = Path(abreast.__file__).parent
SAFEGUARDS = {
    "_comm/interpreter.py": (r"self\._wait\((self\._start\(.*\))\)", r"\1"),
    "_comm/stream.py": (r"work\.wait\(\)", "pass"),
    "_comm/groups.py": (r"start\(\)\.wait\(\)", "start()"),
    "_split/cuda_streams.py": (r"\w+\.(wait|record)_stream\(.*", "pass"),
    "_split/storage.py": (r"follow\(.*", "pass"),
    "_split/tensor.py": (r"part\.record_stream\(.*", "pass"),
    "_split/shard/share_storage.py": (r"follow\(.*", "pass"),
}
MUTANTS = [
    pytest.param(file, found, stand_in, id=f"{file}:{found.string.count(chr(10), 0, found.start()) + 1}")
    for file, (pattern, stand_in) in SAFEGUARDS.items()
    for found in re.finditer(pattern, (SOURCE / file).read_text())
]


def on_every_path(folder, source=SOURCE):
    script, environment = (ROOT / "tests/run/every_wait.py").read_text(), {**ON_CPU, "PYTHONPATH": str(source.parent)}
    return run_script(folder, script, "--simulate", "--shard", "-n", 2, env=environment)


def test_the_paths_that_wait_have_no_race(tmp_path):
    done = on_every_path(tmp_path)
    assert done.returncode == 0 and "100% of the work was split" in done.stderr, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("file", "found", "stand_in"), MUTANTS)
def test_the_race_checker_misses_no_safeguard_that_is_removed(file, found, stand_in, tmp_path):
    source = shutil.copytree(SOURCE, tmp_path / "source/abreast")
    (source / file).write_text(found.string[: found.start()] + found.expand(stand_in) + found.string[found.end() :])
    done = on_every_path(tmp_path, source)
    assert done.returncode and "a race" in done.stderr, done.stderr
