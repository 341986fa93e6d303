"""Faults end the job with their cause, and signals let the script save."""

import os
import pty
import signal
import subprocess
import sys
import time

import faults
import pytest
import torch
from jobs import errors, running, survivors
from support import run_script, write_script

from abreast._script.health import memory_warning
from abreast._unison.unfinished import Unfinished, clear_up

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
QUICK = ("killed", "Ctrl-C")


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, id=name, marks=[] if name in QUICK else [pytest.mark.slow])
        for seed, name in enumerate(faults.FAULTS)
    ],
)
def test_a_fault_ends_the_job_with_its_cause_and_spares_the_checkpoints(seed, tmp_path):
    assert faults.inject(seed, tmp_path)[0] == list(faults.FAULTS)[seed]


HANGS = {
    # A signal's handler or a finalizer can run, and hang, while the main thread holds one of our locks.
    "while it receives": "with Session.current.devices.decisions._receiving: hang()",
    "while it sends": "with Session.current.devices.decisions.links[1]._sending: hang()",
    "in a collection": "cycle = Hangs(); cycle.itself = cycle; del cycle; gc.collect()",
}


@pytest.mark.slow
@pytest.mark.parametrize("place", HANGS)
def test_a_hung_lead_is_named_at_its_line_and_still_saves(place, tmp_path):
    source = f"""
        import gc, time, torch
        from abreast._split.session import Session

        def hang(): time.sleep(1000)

        class Hangs:
            def __del__(self): hang()

        layer = torch.nn.Linear(4, 3)
        try:
            if Session.current.devices.rank == 0:
                {HANGS[place]}
            layer(torch.randn(6, 4)).sum().item()
        finally:
            torch.save(layer.state_dict(), "finally.pt")
    """
    with running(tmp_path, "run", write_script(tmp_path, source), ABREAST_STALL_SECONDS="2") as job:
        assert job.wait(120) == 1
    assert "rank 0 has stalled near train.py:4:" in errors(tmp_path)
    assert list(torch.load(tmp_path / "finally.pt")) == ["weight", "bias"], errors(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_slow_worker_is_no_stall_but_a_handler_that_hangs_meanwhile_is(victim, tmp_path):
    source = f"""
        import os, signal, time, torch

        def hang(*_): time.sleep(1000)

        class Slow:
            def __len__(self): return 2
            def __getitem__(self, index):
                if index == {victim}:
                    time.sleep(8)
                    os.kill(rank_process, signal.SIGVTALRM)
                    time.sleep(1000)
                return torch.ones(4)

        rank_process = os.getpid()
        signal.signal(signal.SIGVTALRM, hang)
        list(torch.utils.data.DataLoader(Slow(), num_workers=2))
    """
    with running(tmp_path, "run", write_script(tmp_path, source), ABREAST_STALL_SECONDS="2") as job:
        assert job.wait(60) == 1
    assert f"rank {victim} has stalled near train.py:3:" in errors(tmp_path)


@pytest.mark.slow
def test_an_excuse_lapses_while_a_hung_rank_holds_a_lock(tmp_path):
    source = """
        import time, torch
        from abreast._split.session import Session
        from abreast._unison.calls import Calls

        if Session.current.devices.rank == 1:
            with Calls.current.at_length():
                time.sleep(1)
                Session.current.devices.decisions._receiving.acquire()
                time.sleep(1)
            time.sleep(1000)
        torch.nn.Linear(4, 3)(torch.randn(6, 4)).sum().item()
    """
    with running(tmp_path, "run", write_script(tmp_path, source), ABREAST_STALL_SECONDS="2") as job:
        assert job.wait(60) == 1
    assert "rank 1 has stalled near train.py:10:" in errors(tmp_path)


HANDLERS = """
    import signal, time, torch
    from abreast._split.session import Session

    model, seen = torch.nn.Linear(4, 3), []
    signal.signal(signal.SIGUSR1, lambda number, frame: seen.append((step, y.sum().item(), frame.f_code.co_filename)))
    signal.signal(signal.SIGTERM, lambda *_: seen.append("stop"))
    step, y = 0, model(torch.randn(6, 4))
    print("training", flush=True)
    while "stop" not in seen:
        step, y = step + 1, model(torch.randn(6, 4))
        y.sum().backward()
        y.mean().item()
    # The other rank comes to `input` only after the lead has been interrupted there.
    for wait in (lambda: time.sleep(1000), lambda: (time.sleep(0.7 * Session.current.devices.rank), input())):
        try:
            print("waiting", flush=True)
            wait()
        except KeyboardInterrupt:
            torch.save(y, "y.pt")
    everybodys = Session.current.devices.exchange((step, seen))
    print(everybodys[0] == everybodys[1], len(seen), seen[0][2] == __file__)
"""


def test_every_rank_runs_the_scripts_handler_at_the_same_point(tmp_path):
    with running(tmp_path, "run", write_script(tmp_path, HANDLERS), stdin=subprocess.PIPE) as job:
        assert job.stdout.readline() == "training\n", errors(tmp_path)
        job.send_signal(signal.SIGUSR1)
        job.terminate()
        for _ in range(2):
            assert job.stdout.readline() == "waiting\n", errors(tmp_path)
            job.send_signal(signal.SIGINT)
        assert (job.stdout.read(), job.wait()) == ("True 2 True\n", 0), errors(tmp_path)
    assert torch.load(tmp_path / "y.pt").shape == (6, 3)


@pytest.mark.slow
def test_a_lead_that_is_long_at_its_own_work_or_ignores_a_signal_has_not_stalled(tmp_path):
    source = """
        import signal, time, torch, abreast
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        layer = torch.nn.Linear(4, 3)
        print("ready", "." * 200_000, sep="\\n")
        abreast.lead_only(time.sleep)(6)
        layer(torch.randn(6, 4)).sum().item()
        if abreast.is_lead():
            time.sleep(6)
        print(layer(torch.randn(6, 4)).sum().item() != 0)
    """
    with running(tmp_path, "run", write_script(tmp_path, source), ABREAST_STALL_SECONDS="2") as job:
        assert job.stdout.readline() == "ready\n"
        job.terminate()
        time.sleep(6)  # as a pager would
        assert (job.stdout.read().lstrip("."), job.wait()) == ("\nTrue\n", 0), errors(tmp_path)


@pytest.mark.slow
def test_a_disk_that_is_really_full_spares_the_earlier_checkpoint(tmp_path):
    source = """
        import torch
        layer = torch.nn.Linear(4, 3)
        try:
            for rows in (1000, 100_000):
                torch.save(layer(torch.randn(rows, 4)), "small/y.pt")
        except RuntimeError:
            print(len(torch.load("small/y.pt")))
        with open("small/y.pt", "wb") as file:
            file.write(bytes(2_000_000))
    """
    (tmp_path / "small").mkdir()
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("cannot mount a small disk")
    shell = 'mount -t tmpfs -o size=1m none small && "$@"; cp small/y.pt .'
    with running(
        tmp_path, "run", write_script(tmp_path, source), before=["unshare", "-rm", "sh", "-c", shell, "-"]
    ) as job:
        assert job.stdout.read() == "1000\n", errors(tmp_path)
        job.wait()
    assert "No space left on device" in errors(tmp_path)
    assert len(torch.load(tmp_path / "y.pt")) == 1000


def test_the_launcher_puts_back_a_file_whose_writer_was_killed(tmp_path, capfd):
    (path := tmp_path / "model.bin").write_bytes(b"earlier")
    settle = Unfinished(tmp_path).set_aside(path)
    path.write_bytes(b"la")
    clear_up(tmp_path)
    assert (path.read_bytes(), (tmp_path / "model.bin.incomplete").read_bytes()) == (b"earlier", b"la")
    assert "its earlier version is back" in capfd.readouterr().err
    settle(True)


@pytest.mark.slow
def test_the_debugger_prints_a_split_tensor_at_a_terminal(tmp_path):
    source = """
        import sys, torch
        y = torch.nn.functional.linear(torch.arange(4.0).view(4, 1), torch.nn.Parameter(torch.ones(1, 1)))
        breakpoint()
        z = y * int(input("factor: "))
        if sys.stdin.isatty():
            print("sum", z.sum().item())
    """
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"p y.T\nn\n3\np z.T\nc\n")
    with running(tmp_path, "run", write_script(tmp_path, source), stdin=terminal) as job:
        shown = job.stdout.read()
        assert job.wait() == 0, errors(tmp_path)
    assert [shown.count(each) for each in ("[[0., 1., 2., 3.]]", "[[0., 3., 6., 9.]]", "sum 18.0")] == [1, 1, 1]
    assert "100% of the work was split" in errors(tmp_path)
    assert survivors(tmp_path) == []


def test_copies_that_approach_the_hosts_memory_get_a_warning():
    twice = [os.getpid()] * 2
    assert memory_warning(twice, available=1 << 50) is None
    assert memory_warning(twice[:1], available=1 << 20) is None
    assert "each rank holds its own copy of what the script loads: 2 × " in memory_warning(twice, available=1 << 26)


@pytest.mark.slow
def test_a_script_that_chooses_a_card_is_told_why_it_cannot(tmp_path):
    source = "import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '3'\nos.system('echo \"[$CUDA_VISIBLE_DEVICES]\"')"
    done = run_script(tmp_path, source)
    assert (done.returncode, done.stdout) == (0, "[]\n")
    assert done.stderr.count("train.py:2 sets CUDA_VISIBLE_DEVICES=3, which would put every rank on the same") == 1
