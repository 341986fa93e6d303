"""Runs a script as `python` would, with fixed seeds, and stops it after its first steps.

Most public scripts print no gradients, and some have no flag that ends them early. Plain Python, `abreast run` and
DDP's ranks all start this file, which writes what it saw to `--out`.
"""

import argparse
import collections.abc
import functools
import gc
import math
import os
import pickle
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from abreast._base.patching import around, wrapped
from abreast._replay import traced_calls
from abreast._run.child import leave
from abreast._run.execution import become_bare_python, execute
from abreast._run.follower import virtual_card
from abreast._split.explain import explain
from abreast._split.session import Session
from abreast._split.tally import Tally
from abreast._tools.cli.program_arguments import add_program_arguments, program_of
from abreast._tools.verify.entropy import repeatable
from abreast._tools.verify.rounding_noise import RoundingNoise
from abreast._tools.verify.sketch import WHY
from abreast._tools.verify.step_recorder import StepRecorder
from abreast._torch.loaders import LoaderIterator
from abreast._torch.modes import finish_importing


class TrafficRecorder(StepRecorder):
    """Also notes the bytes that the latest step has gathered, and has exchanged in place of a gather."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.traffic: Counter[str] = Counter()
        self._so_far: Counter[str] = Counter()
        self.work: list[tuple[int, int]] = []  # after each step: how much training has been replayed, of how much
        self._replayed = 0
        self._begin_training()  # or it would gather the models' outputs until the first backward pass

    def _advance(self) -> None:
        super()._advance()
        if Session.current is not None:
            tally = Session.current.tally
            gathered = sum(nbytes for (_, why), nbytes in tally.gathered_bytes.items() if why.operator != WHY.operator)
            so_far = Counter(gathered=gathered, exchanged=tally.exchanged_bytes)
            self.traffic, self._so_far = so_far - self._so_far, so_far
            self.work.append((self._replayed, tally.split_training + tally.whole_training))

    def count_replay(self, add: Callable[[Tally, Tally], None], total: Tally, replayed: Tally) -> None:
        self._replayed += replayed.split_training + replayed.whole_training
        add(total, replayed)

    def replayed_share(self) -> float:
        """Of the later half of the steps."""
        (replayed_before, before), (replayed, work) = self.work[len(self.work) // 2 - 1], self.work[-1]
        return (replayed - replayed_before) / max(work - before, 1)


def hand_in(figures: object, out: Path) -> NoReturn:
    if Session.current is not None:
        Session.current.devices.roll_call()  # a follower's error arrives late
    out.write_bytes(pickle.dumps(figures))
    leave(0)


def run(options: argparse.Namespace) -> None:
    process, program = os.getpid(), program_of(options, "run")
    become_bare_python()
    execute(program)
    if os.getpid() == process:
        raise SystemExit(f"The script ended before step {options.steps}.")


def record(options: argparse.Namespace) -> None:
    def stop() -> NoReturn:
        (seen,) = recorder.records()
        shares = {"share": explain().training_share or 0.0, "replayed": recorder.work and recorder.replayed_share()}
        hand_in((seen, {**shares, **recorder.traffic}), options.out)

    nudge = RoundingNoise(options.nudge) if options.nudge else None
    recorder = TrafficRecorder(options.steps, stop, nudge)
    with recorder.watching(), wrapped(Tally, add=around(recorder.count_replay)), nudge or nullcontext():
        run(options)


def finish_ddp() -> None:
    if not any(type(each) is DistributedDataParallel for each in gc.get_objects()):
        raise SystemExit("The script has not used DDP, so its ranks trained apart.")
    with suppress(RuntimeError):  # the other rank may have passed it and left
        torch.distributed.barrier()


def time_steps(options: argparse.Namespace) -> None:
    ends: list[float] = []

    def after_step(*_: object) -> None:
        ends.append(time.perf_counter())
        if len(ends) == options.steps:
            if "RANK" in os.environ and Session.current is None:
                finish_ddp()
            hand_in(ends, options.out)

    with register_optimizer_step_post_hook(after_step):
        run(options)


def time_on_stand_in(options: argparse.Namespace) -> None:
    """Note the host's time for each step, without loading, which only the cores decide."""
    seconds: list[float] = []
    started, loading = time.perf_counter(), 0.0

    def load(stock: Callable[..., Any], iterator: Any) -> Any:
        nonlocal loading
        start = time.perf_counter()
        batch = stock(iterator)
        loading += time.perf_counter() - start
        return batch

    def after_step(*_: object) -> None:
        nonlocal started, loading
        seconds.append(time.perf_counter() - started - loading)
        started, loading = time.perf_counter(), 0.0
        if len(seconds) == options.steps:
            hand_in((seconds, explain()), options.out)

    # The stand-in moves no values, which DDP's comparison of the ranks' models needs.
    DistributedDataParallel.__init__ = functools.partialmethod(DistributedDataParallel.__init__, init_sync=False)
    with wrapped(LoaderIterator, __next__=around(load)), register_optimizer_step_post_hook(after_step):
        run(options)


def restore_old_names() -> None:
    """Some repositories use names that torch and NumPy have since dropped."""
    sys.modules["torch._six"] = SimpleNamespace(inf=math.inf, container_abcs=collections.abc)
    np.float = float


def on_virtual_card(stack: ExitStack) -> None:
    """Under torchrun. C++ sees a virtual card's tensors on the CPU, so gloo must take the place of NCCL."""

    def with_gloo(stock: Callable[..., None], /, backend: object = None, **options: Any) -> None:
        stock("gloo", **options)

    stack.enter_context(virtual_card())
    stack.enter_context(wrapped(torch.distributed, init_process_group=around(with_gloo)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--nudge", type=int, default=0, help="move every sum by this many last bits")
    parser.add_argument("--time", action="store_true", help="note only when each step ends")
    parser.add_argument("--stand-in", action="store_true", help="note only the host's time for each step")
    parser.add_argument("--simulate", action="store_true", help="give plain Python a virtual GPU")
    add_program_arguments(parser)
    options = parser.parse_args()
    del sys.path[0]  # its files would shadow the script's
    finish_importing()
    restore_old_names()
    traced_calls.FIRST_RECHECK_IN_TESTS = traced_calls.FIRST_RECHECK  # or one would take a fifth of these few steps
    with ExitStack() as stack:
        if options.simulate:
            on_virtual_card(stack)
        stack.enter_context(repeatable(0))
        (time_on_stand_in if options.stand_in else time_steps if options.time else record)(options)


if __name__ == "__main__":
    main()
