"""One call of a wrapper, run twice from the same state: under stock DataParallel, and then on one device."""

import contextlib
import functools
import itertools
import random
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from abreast._base.patching import patched
from abreast._tools.check.findings import Finding
from abreast._tools.check.replay.argument_repairs import Arguments, Repair, Way, nodes, on_card
from abreast._tools.check.replay.closeness import TOLERANCES, is_close
from abreast._tools.check.replay.cross_row_operators import Blame, Mixer, Mixers
from abreast._tools.check.replay.forward_pass import Pass
from abreast._tools.check.replay.joined_draws import Draws
from abreast._tools.check.replay.output_differences import Output, Verdict, compare
from abreast._tools.check.replay.replica_trace import ReplicaTrace
from abreast._tools.check.replay.shared_objects import Shared, SharedObject, WriteWatcher
from abreast._tools.check.replay.snapshot import Snapshot
from abreast._tools.check.replay.source_spots import Spot, frames
from abreast._tools.check.replay.turns import Pause, Turns

if TYPE_CHECKING:
    from abreast._tools.check.examiner import Examiner

STOCK_FORWARD = nn.DataParallel.forward
_seeds = itertools.count(1)


class WrapperCall:
    def __init__(self, examiner: "Examiner", wrapper: Any, args: Any, kwargs: Any, spot: Spot) -> None:
        self.examiner = examiner
        self.wrapper = wrapper
        self.model: nn.Module = wrapper.module
        self.spot = spot
        self.arguments = Arguments(self.model, args, kwargs, wrapper.dim)
        self.weights = {id(each): name for name, each in (*self.model.named_parameters(), *self.model.named_buffers())}
        self.take_snapshot()
        self.seed = next(_seeds)
        self._python_state = random.getstate()
        self._numpy_state: Any = np.random.get_state()

    def take_snapshot(self) -> None:
        self.examiner.lost.drop_reported(self.model)
        self.snapshot = Snapshot(self.model, self.arguments.named())
        self.shared = Shared(self.model, self.snapshot.routes, self.arguments.tensors.values())
        self.examiner.on_snapshot(self.snapshot)

    def reseed(self) -> bool:
        """Put Python's and NumPy's generators back. Returns whether they had been used."""
        were_used = random.getstate() != self._python_state
        were_used |= not all(map(np.array_equal, np.random.get_state(), self._numpy_state))
        random.setstate(self._python_state)
        np.random.set_state(self._numpy_state)
        return were_used

    def on_one_device(self) -> Any:
        return call_alone(self.wrapper, *self.arguments.both)


def call_alone(wrapper: Any, args: Any, kwargs: Any) -> Any:
    if type(wrapper).scatter is nn.DataParallel.scatter:
        args, kwargs = on_card((args, kwargs), wrapper.device_ids[0])
    else:  # a subclass may unpack its own kind of batch
        (args,), (kwargs,) = wrapper.scatter(args, kwargs, wrapper.device_ids[:1])
    with torch.cuda.device(wrapper.device_ids[0]):
        return wrapper.module(*args, **kwargs)


class Options(NamedTuple):
    repairs: tuple[Repair, ...] = ()
    is_traced: bool = False
    has_parameters: bool = False  # replicas list their copies as parameters
    with_gradients: bool = False
    pauses: tuple[Pause, ...] = ()  # without any, each replica ends before the next begins
    private: tuple[SharedObject, ...] = ()  # each replica has its own contents for these


class Symptoms(NamedTuple):
    """Ordered from the gravest, so that less is better."""

    crashes: bool
    loses_rows: bool
    misshapen: int
    differing: int
    repeated: int


class Trial:
    def __init__(self, call: WrapperCall, options: Options) -> None:
        self.call = call
        self.options = options
        self.is_traced = options.is_traced
        self.token = object()
        self.draws = Draws(call.seed)
        self.tolerance = TOLERANCES[torch.float64]
        self.halves: tuple[set[torch.dtype], set[torch.dtype]] = set(), set()  # cast to in replicas, on one device
        self.strays: list[Finding] = []
        self.asked_for_parameters: list[tuple[Spot | None, nn.Module, Spot]] = []  # user's line, whose, where
        self.passes: list[Pass] = []
        self.returned: list[Any] | None = None  # by each replica
        self.rows: list[int] = []
        self.outputs: list[Output] = []
        self.error: Exception | None = None
        self.is_starved = False  # a replica was given keywords and nothing else
        self._used_other_generators = False
        self.dim = next((each.axis for each in options.repairs if each.way is Way.ALL_ALONG), call.wrapper.dim)
        self.unrepeatable: set[int] = set()  # the indices in `Snapshot.held` of what differs from run to run
        self.gradients: list[Sequence[Tensor | None]] = []

    # Under stock DataParallel

    def run_replicas(self) -> "Trial":
        call, wrapper = self.call, self.call.wrapper
        call.snapshot.restore()
        self.watcher = WriteWatcher(call.shared)
        stand_ins = {
            "scatter": self._scatter(wrapper.scatter),
            "parallel_apply": self._apply(wrapper.parallel_apply),
            "dim": self.dim,
        }
        own = dict(vars(wrapper))
        vars(wrapper).update(stand_ins)
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                patched(call.examiner.current, token=self.token),
                call.examiner.lost.forgotten(call.model),
            ):
                self.gathered = STOCK_FORWARD(wrapper, *call.arguments.both[0], **call.arguments.both[1])
        except Exception as error:
            self.error = error
        finally:
            vars(wrapper).clear()
            vars(wrapper).update(own)
        if self.options.with_gradients and self.error is None:
            self._differentiate(self.gathered)
        self.effects_of_replicas = call.snapshot.effects()
        return self

    def _scatter(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        def scatter(args: Any, kwargs: Any, cards: Sequence[int]) -> Any:
            inputs, keywords = self.call.arguments.scatter(stock, cards, self.options.repairs)
            if args and not all(inputs):
                self.is_starved = True
                inputs = tuple(filter(None, inputs))
                keywords = keywords[: len(inputs)]
            leading = self.call.arguments.leading
            firsts = [dict(nodes(pair)).get(leading or ()) for pair in zip(inputs, keywords, strict=False)]
            self.rows = [each.shape[self.dim] for each in firsts if isinstance(each, Tensor)]
            return inputs, keywords

        return scatter

    def _apply(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        def apply(replicas: Sequence[nn.Module], inputs: Any, kwargs: Any) -> Any:
            self.passes = [Pass(self, index, card) for index, card in enumerate(self.call.wrapper.device_ids)]
            del self.passes[len(replicas) :]
            turns = Turns(self.passes, self.options.pauses, self.options.private, self.call.examiner.known_waits)
            models = [self._in_turn(*each, turns) for each in zip(replicas, self.passes, strict=True)]
            self.returned = stock(models, inputs, kwargs)
            return self.returned

        return apply

    def _watched(self, model: Callable[..., Any], forward: Pass) -> Callable[..., Any]:
        current = self.call.examiner.current

        def run(*args: Any, **kwargs: Any) -> Any:
            self.call.reseed()
            forward.depth = len(list(frames()))
            with patched(current, forward=forward, is_checking=True):
                try:
                    return model(*args, **kwargs)
                except BaseException as error:
                    forward.error = error
                    raise
                finally:
                    self._used_other_generators |= forward.replica is not None and self.call.reseed()

        return run

    def _in_turn(self, model: Callable[..., Any], forward: Pass, turns: Turns) -> Callable[..., Any]:
        assert forward.replica is not None
        trace = forward.trace = ReplicaTrace(forward.replica, self.watcher, turns, self.call.spot)
        return functools.partial(trace.run, self._watched(model, forward))

    # On one device

    def run_one_device(self, *, is_stale: bool = False) -> "Trial":
        """An error here is the program's own, and ends it."""
        call = self.call
        call.snapshot.restore()
        self.alone = Pass(self, None, call.wrapper.device_ids[0])
        if self.is_traced and self.passes:
            self.alone.mixers = Mixers([each.records for each in self.passes], self.tolerance)
        self.draws.rewind()
        with call.examiner.lost.forgotten(call.model) if is_stale else contextlib.nullcontext():
            self.output = self._watched(call.on_one_device, self.alone)()
        if self.options.with_gradients and self.error is None:
            self._differentiate(self.output)
        self.effects_alone = call.snapshot.effects()
        if self.returned is not None:
            self.outputs = list(compare(self.output, self.returned, self.dim, self.rows, self.tolerance))
        return self

    def find_unrepeatable(self) -> None:
        """Run one device again, and note where it leaves other values than before, such as the time that it took."""
        earlier = self.effects_alone.containers
        later = self.run_one_device().effects_alone.containers
        self.unrepeatable = {index for index, each in later.items() if not is_close(each, earlier.get(index), 0)}

    def _differentiate(self, output: Any) -> None:
        outputs = [each for _, each in nodes(output) if isinstance(each, Tensor) and each.requires_grad]
        rows = [each for each in outputs if self.call.arguments.rows in each.shape and each.is_floating_point()]
        inputs = [*self.call.model.parameters(), *self.call.arguments.tensors.values()]
        seeds = [torch.arange(each.numel()).sin().view(each.shape).to(each) for each in rows]
        with contextlib.suppress(RuntimeError):  # nothing to differentiate, or a checkpoint that forbids `grad`
            wanted = [each for each in inputs if each.requires_grad]
            self.gradients.append(torch.autograd.grad(rows, wanted, seeds, retain_graph=True, materialize_grads=True))

    # What came of it

    @property
    def is_random(self) -> bool:
        """If so, a difference alone proves nothing: rows may have been laid out in another order than their draws."""
        return bool(self.draws.count) or self._used_other_generators

    @property
    def symptoms(self) -> Symptoms:
        def count(*verdicts: Verdict) -> int:
            return sum(each.verdict in verdicts for each in self.outputs)

        cards = len(self.call.wrapper.device_ids)
        is_turned = self.dim != self.call.wrapper.dim
        loses_rows = not is_turned and self.call.arguments.loses_rows(len(self.passes), cards, self.options.repairs)
        return Symptoms(
            self.returned is None,
            loses_rows,
            count(Verdict.MISSHAPEN),
            count(Verdict.DIFFERS, Verdict.APART),
            count(Verdict.SHARED),
        )

    @property
    def progress(self) -> int:
        return sum(each.calls for each in self.passes)

    def mixers(self, tensors: Sequence[Tensor] | None = None) -> list[Mixer]:
        """The likeliest causes of a difference in these tensors, or in any output."""
        if self.alone.mixers is None:
            return []
        if tensors is None:
            wrong = (Verdict.DIFFERS, Verdict.APART, Verdict.MISSHAPEN)
            tensors = [each.whole for each in self.outputs if each.verdict in wrong]
        found = self.alone.mixers.behind(tensors)
        sure = [each for each in found if each.blame is Blame.SURE]
        return sure or ([] if self.is_random else sorted(found, key=lambda each: each.blame)[:1])

    @property
    def first_error(self) -> BaseException | None:
        """As it was raised, and not as torch raises it again in the caller's thread."""
        return next((each.error for each in self.passes if each.error is not None), self.error)

    def crash_frames(self) -> Iterator[tuple[Any, Spot]]:
        """Innermost first, of the first replica that failed."""
        entries, entry = [], self.first_error and self.first_error.__traceback__
        while entry:
            entries.append((entry.tb_frame, Spot(entry.tb_frame.f_code, entry.tb_lasti, entry.tb_lineno)))
            entry = entry.tb_next
        return reversed(entries)

    @property
    def crash(self) -> str:
        error = self.first_error
        return traceback.format_exception_only(error)[0].strip().splitlines()[0] if error else ""
