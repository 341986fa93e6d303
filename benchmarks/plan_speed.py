"""The time and the memory that whole plans take, with their growth and remedies. For Linux.

python benchmarks/plan_speed.py
"""

import contextlib
import re
import resource
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
PLANS = {
    "DDPM, 8 × 1024 × 1024": ["--gpu", "a10g", "examples/ddpm.py", "--size", "1024"],
    "Llama 7B, 4 × 2048": ["--gpu", "a100-80gb", "benchmarks/llama_7b.py"],
}


def family(process):
    yield process
    with contextlib.suppress(OSError):  # it has just ended
        for child in Path(f"/proc/{process}/task/{process}/children").read_text().split():
            yield from family(child)


def resident_bytes(process):
    """Of a process and its descendants. Pages that forks share are counted once."""
    total = 0
    for each in family(process):
        with contextlib.suppress(OSError, TypeError):
            total += 1024 * int(re.search(r"^Pss: +(\d+)", Path(f"/proc/{each}/smaps_rollup").read_text(), re.M)[1])
    return total


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main():
    print("| Plan | Wall time | CPU time | Memory |\n|---|---|---|---|")
    for name, arguments in PLANS.items():
        started, cpu_before, most = time.monotonic(), cpu_seconds(), 0
        command = [sys.executable, "-m", "abreast", "plan", *arguments]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) as plan:
            while plan.poll() is None:
                most = max(most, resident_bytes(plan.pid))
                time.sleep(0.2)
        if plan.returncode not in (0, 1):
            sys.exit(f"{name} could not be planned.")
        wall, cpu = time.monotonic() - started, cpu_seconds() - cpu_before
        print(f"| {name} | {wall:.0f} s | {cpu:.0f} s | {most / 1e9:.2f} GB |")


if __name__ == "__main__":
    main()
