"""`make card`: all that one real card can tell us, in under ten minutes, written to one file.

Each part is a command. Those that take times run first and alone, and the others then run side by side. A part that
overruns the limit is stopped, and what it had printed is kept. With one card, ranks share it: see `sharing/`.

To rehearse it with no card, where every check of a value fails: python tests/stand_in python tests/card/report.py
"""

import argparse
import datetime
import fnmatch
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
MOST_LINES = 150  # of one part's output


class Part(NamedTuple):
    title: str
    arguments: tuple[str, ...]  # of Python
    takes_times: bool = False


def tests(title, *arguments, takes_times=False):
    options = "-p", "no:cacheprovider", "-p", "abreast._pytest_plugin", "-m", "gpu", "-q", "--tb=short", "-rfEs"
    return Part(title, ("-m", "pytest", *options, *arguments), takes_times)


PARTS = [
    Part("The host's time", ("benchmarks/step_time.py", "--card", "--rounds", "4", "resnet50", "gpt2"), True),
    tests("The DDPM in 21.5 GiB", "tests/fit/test_fit_command.py", takes_times=True),
    Part("The demo, and copies from the host", ("tests/card/figures.py",), True),
    tests("Training over NCCL", "tests/split/training/test_training.py"),
    tests("Sharded training over NCCL", "tests/split/shard/test_sharded_training.py"),
    tests("Models over NCCL", "tests/card/test_on_cards.py::test_models"),
    tests("CUDA graphs, compiling and dropout", "tests/card/test_on_cards.py::test_features"),
    tests("Replay, as CUDA graphs over NCCL", "tests/card/test_on_cards.py::test_replay"),
    tests("Seeking to a device's dropout masks", "tests/card/test_seeking.py"),
    tests("Half precision, Liger and bitsandbytes", "tests/card/test_on_cards.py::test_in_narrow_types"),
    tests("CUDA's operators", "tests/ops/test_cuda_operators.py"),
    tests("Virtual GPUs beside a real one", "tests/simulator", "tests/run/parallel"),
    tests("Plans beside real peaks", "tests/tools/plan/test_measured.py", "tests/tools/plan/test_allocator.py"),
    *(
        Part(
            f"Torch's operator samples in {dtype}",
            ("tests/ops/sweep.py", "--samples=1", "--device=cuda", f"--dtype={dtype}"),
        )
        for dtype in ("float64", "float32", "bfloat16")
    ),
]


def run(part, deadline):
    """Returns whether the part has passed, and its section of the report."""
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, "start_new_session": True}
        process = subprocess.Popen([sys.executable, *part.arguments], cwd=ROOT, **options)
        try:
            verdict = "failed" if process.wait(max(deadline - start, 0)) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "ran out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        lines = output.read().splitlines()[-MOST_LINES:]
    headline = f"{part.title}: {verdict}, after {time.monotonic() - start:.0f} s"
    print(headline, flush=True)
    return verdict == "passed", "\n".join([f"## {headline}", "", *(f"    {line}" for line in lines), ""])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["*"], help="patterns of the parts' titles, such as '*NCCL'")
    parser.add_argument("--out", type=Path, default=Path("card-results.md"))
    parser.add_argument("--seconds", type=float, default=570, help="the limit for all parts together")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    # The checkout need not be installed, since a machine with a card often has its own torch and no network.
    path = [str(ROOT / "src"), str(ROOT / "tests")]
    sys.path[:0] = path
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*path, os.environ.get("PYTHONPATH")]))
    os.environ |= {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}

    import torch

    from abreast._base.limits import cores
    from abreast._split import extension

    if not torch.cuda.is_available():
        sys.exit(f"{sys.executable} sees no card. Name a Python that has a CUDA build of torch: make card PYTHON=...")
    extension.build()
    cards, nccl = f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}", torch.cuda.nccl.version()
    sections = [f"# {cards}\n\ntorch {torch.__version__}, NCCL {nccl}, {cores()} cores, {datetime.date.today()}\n"]
    chosen = [part for part in PARTS if any(fnmatch.fnmatch(part.title, pattern) for pattern in options.parts)]
    are_passed = []
    for takes_times in (True, False):
        with ThreadPoolExecutor(1 if takes_times else max(cores() * 3 // 4, 1)) as pool:
            parts = [part for part in chosen if part.takes_times is takes_times]
            for is_passed, section in pool.map(lambda part: run(part, deadline), parts):
                are_passed.append(is_passed)
                sections.append(section)
                options.out.write_text("\n".join(sections))
    print(f"{sum(are_passed)} of {len(are_passed)} parts passed. See {options.out}.")
    return not (are_passed and all(are_passed))


if __name__ == "__main__":
    sys.exit(main())
