"""Run random scripts under plain Python and under `abreast run`, and compare all that they saw."""

import argparse
import functools
import json
import math
import re
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))

from support import COMMAND, ON_CPU

SCRIPT = Path(__file__).with_name("random_script.py")


def logs_of(launcher, seeds, is_steady):
    """Return each seed's log, and what was printed beside them."""
    command = [*launcher, str(SCRIPT), str(seeds.start), str(len(seeds)), str(int(is_steady))]
    done = subprocess.run(command, env=ON_CPU, capture_output=True, text=True, timeout=120 + 15 * len(seeds))
    return dict(map(json.loads, done.stdout.splitlines())), done.stderr


@functools.cache
def expected_logs(seeds, is_simulated, is_steady):
    launcher = [*COMMAND, "run", "--simulate", "-n", "1"] if is_simulated else [sys.executable]
    logs, errors = logs_of(launcher, seeds, is_steady)
    assert len(logs) == len(seeds), errors
    return logs


def is_same(actual, expected):
    if isinstance(expected, list):
        return isinstance(actual, list) and len(actual) == len(expected) and all(map(is_same, actual, expected))
    if isinstance(expected, float) and isinstance(actual, float):
        return math.isclose(actual, expected, rel_tol=1e-7, abs_tol=1e-7) or (
            math.isnan(actual) and math.isnan(expected)
        )
    return actual == expected


def first_difference(actual, expected):
    at = next(at for at, pair in enumerate(zip([*actual, None], [*expected, ""], strict=False)) if not is_same(*pair))
    actions = [each for each in expected[:at] if isinstance(each, str)]
    return f"{actual[at : at + 1]} in place of {expected[at : at + 1]}, after {actions}"


def compare(seeds, *flags):
    """Return how each seed that failed differs, and the shares of the work that were split and replayed."""
    is_steady = "always" in flags
    expected = expected_logs(seeds, "--simulate" in flags, is_steady)
    actual, errors = logs_of([*COMMAND, "run", *flags], seeds, is_steady)
    failures = {
        seed: first_difference(log, expected[seed]) for seed, log in actual.items() if not is_same(log, expected[seed])
    }
    if len(actual) < len(seeds):
        failures[seeds[len(actual)]] = f"the run ended: {errors[-2000:]}"
    shares = (re.findall(rf"([\d.]+)% of the work was {how}", errors) for how in ("split", "replayed"))
    return failures, *(float(each[-1]) / 100 if each else 0 for each in shares)


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `abreast run`.")
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options, flags = parser.parse_known_args()
    failures, split, replayed = compare(range(options.first, options.first + options.count), *flags)
    for seed, difference in failures.items():
        print(f"seed {seed}: {difference}")
    print(f"{options.count} scripts, {len(failures)} failing, {split:.0%} of the work split, {replayed:.0%} replayed.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
