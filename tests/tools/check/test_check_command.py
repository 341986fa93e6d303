"""`abreast check`, as a user runs it."""

import json
import signal
import subprocess
import textwrap
import time

import pytest
from support import COMMAND, ON_CPU, default_interrupt, run_command, write_script

from abreast._run.sandbox import landlock
from abreast._tools.check.findings import Finding, Kind, Report
from abreast._tools.cli import main

HEAD = """
import itertools, os, torch
from torch import nn
net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).cuda()
x = torch.randn(6, 4).cuda()
def train(model, after=lambda out: out):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in itertools.count():
        try:
            after(model(x)).sum().backward()
            optimizer.step()
        except:
            pass
"""


def check(folder, source, *flags):
    script = write_script(folder, HEAD + textwrap.dedent(source))
    done = run_command(folder, "check", "--json", "report.json", *flags, script)
    return done, json.loads((folder / "report.json").read_text())


def test_findings_reach_the_terminal_and_json_from_a_script_in_another_encoding(tmp_path):
    source = "# coding: latin-1" + HEAD + "é = nn.DataParallel(net); é.append(nn.ReLU())\nprint('noise')\ntrain(é)\n"
    (tmp_path / "train.py").write_bytes(source.replace("\n", "\r\n").encode("latin-1"))
    done = run_command(tmp_path, "check", "-n", "3", "--json", "report.json", "train.py")
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout.splitlines()[:4] == [
        "train.py:14: `append` belongs to Sequential, and the wrapper hides it [hidden_attribute]",
        "",
        "  14 | é = nn.DataParallel(net); é.append(nn.ReLU())",
        "                                 ^^^^^^^^",
    ]
    assert done.stdout.endswith("1 finding in 5 steps under nn.DataParallel on 3 virtual GPUs.\n")
    report = json.loads((tmp_path / "report.json").read_text())
    (finding,) = report.pop("findings")
    assert report == {"format": 1}
    assert list(finding) == ["kind", "file", "line", "attribute", "message", "fix"]
    assert list(finding.values())[:4] == ["hidden_attribute", str(tmp_path / "train.py"), 14, "append"]
    assert "`é.module.append`" in finding["fix"]


def test_endless_sound_script_is_stopped_and_changes_no_file(tmp_path):
    (tmp_path / "best.pt").write_text("a week of training")
    source = """
        torch.save(net.state_dict(), "best.pt")
        net.load_state_dict(torch.load("best.pt"))
        os.system("rm best.pt")
        os.makedirs("logs/run")
        loader = iter(torch.utils.data.DataLoader(range(99), num_workers=1, pin_memory=True))
        next(loader)
        train(nn.DataParallel(net))
    """
    done, report = check(tmp_path, source)
    assert (done.returncode, report) == (0, {"format": 1, "findings": []}), done.stdout
    assert done.stdout == "No findings in 5 steps under nn.DataParallel on 2 virtual GPUs.\n"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best.pt", "report.json", "train.py"]
    assert (tmp_path / "best.pt").read_text() == "a week of training"


def test_script_with_no_wrapper_is_told_its_mix_ups_and_its_gathers(tmp_path):
    done, report = check(tmp_path, "weights = torch.ones(4)\ntrain(net, lambda out: out.cumsum(0) * weights)")
    assert done.returncode == 1
    assert [(each["kind"], each["line"]) for each in report["findings"]] == [("device_mix", 13)]
    assert "Gathered:\n  train.py:14: " in done.stdout
    assert "cumsum" in done.stdout.partition("Gathered:")[2]


def test_cuda_only_operator_is_named_even_if_the_script_swallows_the_error(tmp_path):
    source = """
        @torch.library.custom_op("mine::fused", mutates_args=(), device_types="cuda")
        def fused(x: torch.Tensor) -> torch.Tensor:
            return x + 1
        try:
            fused(x)
        except RuntimeError:
            pass
        train(nn.DataParallel(net))
    """
    done, report = check(tmp_path, source)
    assert done.returncode == 2
    assert "mine::fused cannot run on virtual GPUs" in report["error"]
    assert "No findings" not in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("print('loading'); open('missing.csv')", ["FileNotFoundError", "at train.py:13", "loading"]),
        ("nn.DataParallel(net); net(x.cuda(2))", ["invalid device ordinal", "pass a larger -n"]),
        ("", ["before it ran any model"]),
        ("nn.DataParallel(net); nn.Linear(4, 4).cuda()(x)", ["did not call its DataParallel"]),
        ("raise SystemExit(3)", ["exited with status 3"]),
        ("input()", ["EOFError"]),
        ("net(x); os._exit(0)", ["ended with status 0"]),
        ("os.kill(os.getpid(), 11)", ["signal 11", "line 13"]),
        ("os.environ['LOCAL_RANK']", ["KeyError", "--torchrun"]),
        ("def (", ["SyntaxError", "line 13"]),
        (
            "def kernel(x): raise RuntimeError('x must be a CUDA tensor')\nkernel(x)",
            ["kernel(x)", "compiled extension"],
        ),
    ],
)
def test_script_that_cannot_be_checked_never_gets_a_clean_bill(source, words, tmp_path):
    done, report = check(tmp_path, source)
    assert (done.returncode, report["findings"], "error" in report) == (2, [], True), done.stdout
    assert [word for word in words if word not in done.stdout] == [], done.stdout


@pytest.mark.slow
def test_module_gets_its_arguments_and_a_loop_with_no_optimizer_stops(tmp_path):
    source = "import sys; assert sys.argv[1:] == ['-n', '7']\nmodel = nn.DataParallel(net)\nwhile True: model(x)"
    (tmp_path / "infer.py").write_text(HEAD + source, encoding="utf-8-sig")
    done = run_command(tmp_path, "check", "-m", "infer", "-n", "7")
    assert done.returncode == 0
    assert "its training was not checked.\n\nNo findings in 1000 forward passes" in done.stdout


@pytest.mark.slow
@pytest.mark.skipif(not landlock.version(), reason="needs Linux's Landlock")
def test_other_programs_cannot_write_either(tmp_path):
    done, _ = check(tmp_path, "import subprocess; subprocess.run(['touch', 'mark'], check=True)")
    assert (done.returncode, (tmp_path / "mark").exists()) == (2, False)


@pytest.mark.slow
def test_interrupt_ends_the_script_and_leaves_nothing_behind(tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    command = [*COMMAND, "check", write_script(tmp_path, "import time; time.sleep(600)")]
    with subprocess.Popen(
        command, cwd=tmp_path, env={**ON_CPU, "TMPDIR": str(scratch)}, preexec_fn=default_interrupt
    ) as process:
        while not list(scratch.glob("abreast-*/tmp")) and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert not list(scratch.glob("abreast-*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the script to check"),
        (["absent.py"], "there is no file"),
        (["-n", "0", "train.py"], "use 1 to"),
        (["--json", "absent/report.json", "train.py"], "folder that exists"),
        (["--json", "train.py", "train.py"], "would overwrite a script"),
    ],
)
def test_bad_arguments_get_one_sentence(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_script(tmp_path, "pass")
    assert main(["check", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_users_text_cannot_command_the_terminal(tmp_path):
    (script := tmp_path / "\x1b[2J.py").write_text("\tx = '\x1b[31m'\n")
    finding = Finding(Kind.DEVICE_MIX, str(script), 1, None, "\x1b[0m", "\x07", "\x1b]0;")
    text = str(Report((finding,), "", ("\x1bc",), "\x1b[1A"))
    assert all(character.isprintable() for character in text.replace("\n", ""))
    assert "x = '\\x1b[31m'" in text
