"""Parameters' gradients: reduced in buckets while backward goes on, and plain tensors when it ends.

A gradient arrives as a pending sum, which reads as the whole gradient at any time. So nothing here is needed for the
answer: it starts the all-reduces early, and spares the optimizer the cost of split tensors. Where the script has shown
that it accumulates over several backward passes, the sums stay pending until the last.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import islice
from typing import Any, Protocol

from torch import Tensor, nn

from abreast import _torch
from abreast._base.order import ORDER
from abreast._comm.devices import Devices
from abreast._ops.operators import Operator, aten
from abreast._split.accumulation import Accumulation
from abreast._split.buckets import LastingBuckets
from abreast._split.plans.operands import Plan
from abreast._split.plans.sums import is_pending
from abreast._split.set_aside import SetAside
from abreast._split.storage import Buckets, Reduction, RowStorage, SumStorage
from abreast._split.tally import Reason, Why
from abreast._split.tensor import SplitTensor, exposed, is_split, values
from abreast._torch.backward_calls import calling_thread

BUCKET_BYTES = 8 << 20
ALONE_BYTES = 4 << 20  # a gradient this large is reduced where it lies, and not copied into a bucket
FACTOR_ON_CARDS = 3  # for both. A card copies a whole bucket in less time than the host takes to start a collective.

# Autograd stores a gradient with one of these.
_STORES = (aten.detach, aten.clone, aten.copy_, aten.add_, aten.add)
_WHY = Why("backward", Reason.GRADIENT)


class Shares(Protocol):
    """What becomes of gradients under `--shard`."""

    def of(self, weight: Tensor, gradient: Tensor) -> Tensor | None: ...
    def take_from(self, weight: Tensor) -> None: ...
    def early(self, gradient: Tensor) -> Tensor | None: ...

    def at_once(self, weight: Tensor, gradient: Tensor) -> Tensor: ...

    def apart(self, weights: Sequence[Tensor]) -> AbstractContextManager[None]: ...


class GradientSums:
    """Starts the all-reduce of pending gradients, a bucket at a time."""

    def __init__(self, buckets: Buckets | None) -> None:
        self._buckets = buckets
        self._members: dict[SumStorage, None] = {}  # in order. Several gradients can be views of one sum.
        self._nbytes = 0

    def add(self, gradient: SplitTensor) -> None:
        storage = gradient.split_storage
        if type(storage) is not SumStorage or not storage.is_open or storage in self._members:
            return
        nbytes, factor = gradient.split_layout.summed_bytes, 1 if storage.stream is None else FACTOR_ON_CARDS
        if nbytes >= factor * ALONE_BYTES:
            Reduction([storage], of_gradients=True)
            return
        self._members[storage] = None
        self._nbytes += nbytes
        if self._nbytes >= factor * BUCKET_BYTES:
            self.start()

    def add_early(self, gradient: Tensor, shares: Shares | None) -> Tensor:
        """Start on a pending gradient that autograd has not seen yet. Returns what to give autograd for it."""
        if shares is not None and (sharded := shares.early(gradient)) is not None:
            return sharded
        self.add(gradient)  # type: ignore[arg-type]
        return gradient

    def start(self) -> None:
        """Start on the gradients so far, though their bucket is not full."""
        members, self._members, self._nbytes = self._members, {}, 0
        alike: dict[Hashable, list[SumStorage]] = defaultdict(list)
        for storage in members:
            if storage.is_open:  # or a hook has read it
                term = storage.parts[0]
                alike[term.device, term.dtype, storage.dtype].append(storage)
        for sums in alike.values():
            Reduction(sums, of_gradients=True, buckets=self._buckets)


class Gradients:
    """Each thread that calls backward has passes of its own, so that none touches another's gradients."""

    def __init__(self, devices: Devices, after_step_by_hand: Callable[[], None]) -> None:
        self.devices, self.after_step_by_hand = devices, after_step_by_hand
        self.shares: Shares | None = None
        self.buckets = None if devices.followers is None else LastingBuckets(devices.followers)
        self._of_threads: dict[int, BackwardPasses] = {}

    @property
    def passes(self) -> "BackwardPasses":
        """Those of the thread for which this code is running."""
        thread = calling_thread()
        return self._of_threads.get(thread) or self._of_threads.setdefault(thread, BackwardPasses(self))

    def watch(self, operator: Operator, plan: Plan) -> Plan:
        """Make a plan notice when it stores a leaf's gradient."""
        if operator.packet not in _STORES:
            return plan
        adds_in_place = operator.op is aten.add_.Tensor

        def run(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            node = _torch.running_node()
            if type(node) is not _torch.AccumulateGrad:
                return plan(args, kwargs)
            if adds_in_place and not kwargs and is_pending(args[1]) and self.passes.set_aside(node.variable, *args):
                return args[0]
            self.stored(node.variable, None)
            result = plan(args, kwargs)
            if isinstance(result, SplitTensor):
                self.stored(node.variable, result)
            return result

        return run

    def stored(self, leaf: Tensor, gradient: SplitTensor | None) -> None:
        """Note that autograd is storing a leaf's gradient. It is given None before a kernel, and then the result."""
        if gradient is not None:
            self.passes.arrived(leaf, gradient)
        elif leaf.grad is not None:
            self.passes.before_adding()


class BackwardPasses:
    """The gradients of one thread's backward passes, until they are plain."""

    def __init__(self, gradients: Gradients) -> None:
        self._gradients, self._devices, self._buckets = gradients, gradients.devices, gradients.buckets
        self._unshared: list[Tensor] = []  # weights, whose gradient cannot be replaced while autograd is storing it
        self._sums = GradientSums(self._buckets)
        self._leaves: dict[int, Tensor] = {}
        self._set_aside = SetAside()
        self._deferred: list[SplitTensor] = []
        self.arrivals: list[int] = []  # the ids of the latest backward's leaves, in their gradients' order
        self._backward = -1
        self._accumulation = Accumulation()
        self._is_last_pass = True
        self._is_holding_over = False  # whether an earlier pass has left the gradients of `_leaves` pending

    @property
    def _shares(self) -> Shares | None:
        return self._gradients.shares

    @property
    def is_last_pass(self) -> bool:
        return self._accumulation.is_last_pass

    def early(self, gradient: Tensor) -> Tensor:
        """A compiled graph hands over its gradients only when it ends. Returns what it should, for this one."""
        if not (is_pending(gradient) and self._accumulation.is_only_pass and self._devices.are_reachable):
            return gradient
        with ORDER:
            self._finish_with_backward()
            return self._sums.add_early(gradient, self._shares)

    def before_step(self, optimizer: object) -> None:
        if self._devices.are_reachable and _torch.backward_id() < 0:
            with ORDER:
                self._settle()
                self._accumulation.stepped(optimizer)

    def _settle(self) -> None:
        """Make plain what was left pending for a later pass."""
        if self._is_holding_over:
            self._is_holding_over = False
            for leaf in self._leaves.values():
                if self._is_sharded(leaf):
                    self._unshared.append(leaf)
                elif isinstance(gradient := leaf.grad, SplitTensor):
                    self._sums.add(gradient)
            self._make_plain()

    def set_aside(self, leaf: Tensor, gradient: Tensor, addend: Tensor) -> bool:
        """Put off adding a pending sum into a plain gradient, unless someone could tell. Returns whether it has."""
        self._finish_with_backward()
        is_in_bucket = self._buckets is not None and self._buckets.holds(gradient)
        if (stand_in := self._set_aside.add(leaf, gradient, addend, own_aliases=is_in_bucket)) is not None:
            self.arrived(leaf, stand_in)
        return stand_in is not None

    def before_adding(self) -> None:
        """What is added to an earlier gradient cannot be taken back, so the forward must be known to have worked."""
        with ORDER:
            self._finish_with_backward()
            self._devices.read_roll_calls()

    def arrived(self, leaf: Tensor, gradient: SplitTensor) -> None:
        with ORDER:
            self._finish_with_backward()
            self._leaves[id(leaf)] = leaf
            if not self._is_last_pass:
                return
            parts = gradient.split_storage.parts
            if self._shares is not None and self._is_sharded(leaf):
                self._share_out()
                self._unshared.append(leaf)
            elif parts and type(parts[0]) is not Tensor and _torch.has_own_dispatch(parts[0]):
                self._deferred.append(gradient)  # by --fit, which computes them all when backward ends
            else:
                self._sums.add(gradient)

    def _is_sharded(self, leaf: Tensor) -> bool:
        return self._shares is not None and isinstance(leaf, SplitTensor) and isinstance(leaf, nn.Parameter)

    def _share_out(self) -> None:
        while self._unshared and self._shares is not None:
            self._shares.take_from(self._unshared.pop(0))

    def _finish_with_backward(self) -> None:
        if self._backward != _torch.backward_id():
            self._devices.start_roll_call(
                functools.partial(_take_back, self._leaves, len(self._leaves), self._set_aside)
            )
            self._backward = _torch.backward_id()
            _torch.at_end_of_backward(self._finish)
            if self._is_holding_over and any(_was_read(leaf.grad) for leaf in self._leaves.values()):
                self._accumulation.was_read_early()
            self._is_holding_over, self._is_last_pass = False, self._accumulation.is_last_pass

    def _finish(self) -> None:
        self._backward = -1
        if (outer := _torch.running_node()) is not None:  # this backward ran inside another, as a checkpoint's can

            def resume(*_: object) -> None:
                hook.remove()
                with ORDER:
                    self._finish_with_backward()

            hook = outer.register_hook(resume)
            return
        with ORDER:
            self._accumulation.passed()
            if self._accumulation.seems_by_hand:
                self._gradients.after_step_by_hand()
            if self._is_last_pass:
                return self._make_plain()
            self._is_holding_over = True
            try:
                self._devices.roll_call()
            except Exception:
                with suppress(Exception):  # the same again, but it clears away what was spoiled
                    self._settle()
                raise
            # The script may hold a gradient that was set aside, and is about to read an input's.
            if self._set_aside or not all(isinstance(leaf, nn.Parameter) for leaf in self._leaves.values()):
                self._settle()

    def _make_plain(self) -> None:
        with suppress(Exception):  # what it leaves pending fails again below
            self._share_out()
        while self._deferred:
            self._sums.add(self._deferred.pop(0))
        leaves, set_aside = self._leaves, self._set_aside
        self._leaves, self._set_aside = {}, SetAside()
        self._devices.forget_copies(leaves.values())
        self.arrivals = list(leaves)
        self._sums.start()
        failure = None
        try:
            self._devices.read_roll_calls()
        except Exception as error:
            failure = error
        for leaf in leaves.values():
            gradient = leaf.grad
            if not isinstance(gradient, SplitTensor) or gradient.requires_grad:
                continue
            before = set_aside.behind(leaf) if set_aside else None
            try:
                if (
                    before is not None
                    or type(gradient.split_storage) is SumStorage
                    or _is_weights_in_rows(leaf, gradient)
                ):
                    with _torch.beneath_autograd():  # which makes it no view
                        plain = exposed(gradient, _WHY) if is_split(gradient) else values(gradient, _WHY)
                    set_aside.make_plain(leaf, plain)
            except Exception as error:  # as on one device, a backward that fails leaves only gradients that can be read
                leaf.grad, failure = before, failure or error
        if self._buckets is not None:
            self._buckets.end_pass()
        if failure is not None:
            try:
                raise failure
            finally:
                del failure  # or its traceback would keep this step's memory until the collector runs


def _is_weights_in_rows(leaf: Tensor, gradient: SplitTensor) -> bool:
    """An input's gradient stays in rows, and a sharded weight's in shares."""
    return isinstance(leaf, nn.Parameter) and isinstance(gradient.split_storage, RowStorage)


def _take_back(leaves: dict[int, Tensor], earlier: int, set_aside: SetAside) -> None:
    """On one device a forward that fails has no backward, so leave the gradients as they were before this one."""
    for leaf in islice(leaves.values(), earlier, None):
        leaf.grad = set_aside.behind(leaf)


def _was_read(gradient: Tensor | None) -> bool:
    storage = getattr(gradient, "split_storage", None)
    return isinstance(storage, SumStorage) and not storage.is_open
