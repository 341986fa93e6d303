"""`abreast plan --gpu cpu` against the CPU allocator's real peak, as torch's profiler records it.

python benchmarks/plan_cpu.py [--quick] [MODEL ...]
"""

import argparse
import functools
import gc
from pathlib import Path

import plan_models
import torch
from torch.profiler import ProfilerActivity, profile

from abreast._memory.cards import card_named
from abreast._memory.replay import Budget, peak_of
from abreast._memory.run import Variant
from abreast._memory.runner import with_runner
from abreast._script.job import Program

SETTINGS = [("adamw",), ("sgd", "checkpoint"), ("sgd",), ("adamw", "checkpoint")]


@functools.cache
def is_kernel(name):
    """An operator that is spelled in terms of others is not one."""
    if not name.startswith("aten::") or (packet := getattr(torch.ops.aten, name[6:], None)) is None:
        return False
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    overloads = [getattr(packet, each) for each in packet.overloads()]
    known = [each for each in overloads if torch._C._dispatch_has_kernel(each.name())]
    return not all(each.has_kernel_for_dispatch_key(composite) for each in known)


def measured(work):
    """The peak between operators, and the peak with their scratch."""
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    live = between = most = 0

    def visit(events, in_kernel):
        nonlocal live, between, most
        for event in sorted(events, key=lambda each: each.start_time_ns):
            if event.name == "[memory]":
                live += event.extra_fields.alloc_size
                most = max(most, live)
            visit(event.children, in_kernel or is_kernel(event.name))
            if not in_kernel:
                between = max(between, live)

    visit(profiler.profiler.kineto_results.experimental_event_tree(), False)
    return between, most


def predicted(programs, gpu="cpu"):
    """The plan's first trace of each, without the further ones for growth and remedies."""
    card = card_named(gpu)

    def work(runner):
        peaks = []
        for program in programs:
            run = runner.first(Variant(program))
            runner.expect_more(run)
            peaks.append(peak_of(run.trace, Budget(card)))
        return peaks

    return with_runner(card, work)


def compare(cases):
    """For each, the measured and the predicted peak between operators, then the same with scratch."""
    peaks = predicted([Program(str(Path(plan_models.__file__)), case) for case in cases])
    for case, peak in zip(cases, peaks, strict=True):
        between, most = measured(functools.partial(plan_models.train, *case))
        yield case, between, peak.between_operators, most, peak.allocated


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="two of the four settings for each model")
    parser.add_argument("models", nargs="*", default=[each.__name__ for each in plan_models.MODELS])
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Run | Between operators, MiB | Error | With scratch, MiB | Error |\n|---|---|---|---|---|")
    cases = [(name, *each) for name in options.models for each in SETTINGS[: 2 if options.quick else 4]]
    for case, between, our_between, most, our_most in compare(cases):
        errors = f"{our_between / between - 1:+.1%}", f"{our_most / most - 1:+.1%}"
        print(f"| {' '.join(case)} | {between / 2**20:.1f} | {errors[0]} | {most / 2**20:.1f} | {errors[1]} |")


if __name__ == "__main__":
    main()
