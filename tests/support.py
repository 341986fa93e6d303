"""What many tests need: parts in one process, split copies, and the command."""

import atexit
import contextlib
import functools
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

import abreast
from abreast._base.geometry import Cut
from abreast._comm.cards import Cards
from abreast._comm.one_process import OneProcess
from abreast._replay.replay import replaying_all
from abreast._run.execution import Ending
from abreast._run.follower import virtual_card
from abreast._run.job import Job, Program
from abreast._run.joining import followers_of
from abreast._run.launch import start_crew
from abreast._split.cut_copy import cut_copy
from abreast._split.session import Session

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "abreast"]
ON_CPU = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}


def on_real_cards(ranks):
    """The environment for so many ranks. If the machine has fewer cards, they all share the first."""
    if torch.cuda.device_count() >= ranks:
        return dict(os.environ)
    path = [str(ROOT / "tests/card/sharing"), os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, path))}


class CountingDevices(OneProcess):
    def __init__(self, count):
        super().__init__(count)
        self.events = []

    def all_reduce(self, parts, remote=None, **_):
        self.events.append(("reduce", parts[0].numel(), parts[0].dtype))
        wait = super().all_reduce(parts)
        return lambda: self.events.append(("wait",)) or wait()

    def all_gather(self, parts, lengths, remote=None):
        self.events.append(("gather", sum(lengths)))
        return super().all_gather(parts, lengths)

    @property
    def collectives(self):
        return [event[0] for event in self.events if event[0] in ("reduce", "gather")]


def splitting(parts=2, **options):
    return Session(CountingDevices(parts), **options).active()


@contextlib.contextmanager
def own_followers(count, *, simulate=False):
    """So many devices, of which this process leads the others. Every mirror is checked at every use."""
    job, crew = Job(Program(""), (count,), simulate=simulate), start_crew([count])
    with followers_of(job, crew, None, Ending()) as devices, virtual_card() if simulate else contextlib.nullcontext():
        devices.mirrors.are_checked = True
        yield devices


@functools.cache
def followers(count):
    """Shared by all tests that leave them alive, since they take seconds to start."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(own_followers(count))


@contextlib.contextmanager
def followers_on(kind, *, cards):
    """The two shared CPU ranks, or so many virtual GPUs with the first as the default device."""
    if kind == "cpu":
        yield followers(2)
        return
    with own_followers(cards, simulate=True) as devices, torch.device("cuda"):
        yield devices


@contextlib.contextmanager
def leading(count=2, devices=None, **options):
    with Session(devices or followers(count), **options).active() as session:
        yield session
        session.devices.roll_call()


@contextlib.contextmanager
def replaying(count=2, devices=None):
    """As `abreast run --replay always` does."""
    with leading(count, devices) as session, replaying_all(session, "always"):
        yield session


@contextlib.contextmanager
def on_virtual_cards(count=2):
    """New tensors are made on the first."""
    with abreast.simulate(count), torch.device("cuda"):
        yield


def splitting_over_cards(count=2, **options):
    """As `abreast run --one-process` does."""
    return Session(Cards(range(count)), **options).active()


class Cuts:
    in_sample = False  # unless a call of `split` says


def split(tensor, axis=0, bounds=None, in_sample=False):
    """A split copy, through which gradients flow."""
    session = Session.current
    cut = Cut(tuple(bounds)) if bounds else Cut.even(tensor.shape[axis], session.devices.count)
    return cut_copy(session, tensor, axis, cut._replace(in_sample=in_sample or Cuts.in_sample))


def plain(tree):
    return tree_map_only(torch.Tensor, lambda tensor: abreast.whole(tensor.detach()), tree)


def assert_same(actual, expected, tolerance=1e-9, **options):
    torch.testing.assert_close(
        plain(actual), plain(expected), rtol=tolerance, atol=tolerance, equal_nan=True, **options
    )


def assert_sees(seen, expected, tolerance=1e-9):
    """For lists of tensors and other values."""
    assert len(seen) == len(expected)
    for ours, theirs in zip(seen, expected, strict=True):
        if isinstance(theirs, torch.Tensor):
            assert_same(ours, theirs, tolerance)
        else:
            assert ours == theirs


def write_script(folder, source, name="train.py"):
    (folder / name).write_text(textwrap.dedent(source).lstrip("\n"))
    return name


def run_command(folder, *arguments, **options):
    options = {"env": ON_CPU, "stdin": None if "input" in options else subprocess.DEVNULL, "timeout": 300, **options}
    return subprocess.run([*COMMAND, *map(str, arguments)], cwd=folder, capture_output=True, text=True, **options)


def run_script(folder, source, *flags, **options):
    return run_command(folder, "run", *flags, write_script(folder, source), **options)


def default_interrupt():
    """A shell that starts the tests in the background makes them ignore Ctrl-C."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
