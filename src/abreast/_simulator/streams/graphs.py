"""`torch.cuda.CUDAGraph`, as strict as a card's, and with real values.

A capture computes nothing, and refuses what makes the host wait. Addresses and the CPU's numbers are frozen. A replay
overwrites its results, and whatever the other graphs of its pool have freed.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.geometry import Window
from abreast._base.patching import patched
from abreast._base.trees import mapped, tensors_in
from abreast._ops.operators import Call, operator_of
from abreast._simulator.generators import CardGenerator
from abreast._simulator.machine import CPU, Machine
from abreast._simulator.streams.launches import COPIES, blocks_host
from abreast._torch import modes
from abreast._torch.backward_calls import calling_thread
from abreast._torch.holders import is_storage_held

_pool_numbers = itertools.count(1)


def new_pool() -> tuple[int, int]:
    return 0, next(_pool_numbers)


class _Address(NamedTuple):
    """Where a tensor lay at the capture. A graph does not keep the memory that it was given."""

    storage: Callable[[], Any]
    dtype: torch.dtype
    window: Window

    def tensor(self) -> Tensor:
        if (storage := self.storage()) is None:
            raise torch.AcceleratorError("CUDA error: an illegal memory access: a graph uses a tensor that was freed")
        with _beneath_cards():
            size, stride, offset = self.window
            return torch.empty(0, dtype=self.dtype).set_(storage, offset, size, stride)


class _Work:
    def __init__(self, graph: "Graph") -> None:
        self.real: Any = None
        self._graph = weakref.ref(graph)

    def wait(self) -> None:
        if (graph := self._graph()) is not None:
            graph.join(self)


class Graph:
    def __init__(self, keep_graph: bool = False) -> None:
        assert Machine.current is not None
        self._machine = Machine.current
        self.thread: int | None = None  # that is capturing
        self._pool: Any = None
        self.reset()

    def reset(self) -> None:
        self._steps: list[Callable[[], object]] | None = None
        self._made: dict[int, Any] = {}  # the storages in its pool, by id
        self._used: set[int] = set()
        self._indices: set[int] = set()  # of `_made`, those that hold whole numbers
        self._unjoined: set[_Work] = set()

    def pool(self) -> Any:
        return self._pool

    def register_generator_state(self, generator: CardGenerator) -> None:
        """Any generator can be captured, as from torch 2.14."""

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global", **options: Any) -> None:
        machine = self._machine
        if not machine.order.stream_on(machine.thread.card).number:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if machine.graph is not None or self._steps is not None:
            raise RuntimeError("A capture is under way, or this CUDAGraph already owns a captured graph.")
        machine.order.catch_up()
        self._steps, self._pool = [], pool or new_pool()
        machine.pools.setdefault(self._pool, weakref.WeakSet()).add(self)
        machine.graph, self.thread = self, calling_thread()

    def capture_end(self) -> None:
        self._machine.graph = None
        for storage in self._made.values():
            if id(storage) not in self._indices:  # a later capture may try a kernel on these
                _fill_with_garbage(storage)
        if self._unjoined:
            raise torch.AcceleratorError("CUDA error: capturing stream has unjoined work")

    def replay(self) -> None:
        if self._steps is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        self._machine.order.catch_up()
        for other in self._machine.pools[self._pool]:
            for key, storage in other._made.items() if other is not self else ():
                if key not in self._used and not is_storage_held(storage):
                    _fill_with_garbage(storage)
        with _torch.as_kernels_run():
            for step in self._steps:
                step()

    def operator(self, op: Any, args: Any, kwargs: Any, run: Callable[[Any, Any], Any], generators: Any) -> Any:
        """Capture an operator. `run` is used only to learn what its results are like."""
        machine, operator = self._machine, operator_of(op)
        call, given = Call(operator, args, kwargs), tensors_in([*args, *kwargs.values()])
        target = machine.thread.call and machine.thread.call.target
        is_on_card = any(machine.place_of(each) != CPU for each in given) or target not in (None, CPU)
        if operator.moves_no_data or not is_on_card:
            return run(args, kwargs)
        on_host = [each for each in given if machine.place_of(each) == CPU and not self._is_own(each)]
        is_pinned = all(hasattr(modes.storage_of(each), f"{machine.key}_pinned") for each in on_host)
        if blocks_host(operator, call, on_host) or (operator.packet in COPIES and (not is_pinned or target == CPU)):
            machine.refuse_while_capturing(f"{operator.name} makes the host wait")

        written = tensors_in(map(call.get, operator.written | operator.maybe_written))
        written = [each for each in written if not self._is_own(each)]
        before = [each.clone() for each in written]
        generator = generators[machine.thread.card]
        with generator.standing_still():
            result = run(args, kwargs)
        for tensor, values in zip(written, before, strict=True):
            tensor.copy_(values)

        is_blank = "empty" in operator.name  # which launches nothing
        known = {id(modes.storage_of(each)) for each in given}
        for tensor in (results := tensors_in([result])):
            if id(storage := modes.storage_of(tensor)) not in known:
                self._made[id(storage)] = storage
                if not tensor.is_floating_point():
                    self._indices.add(id(storage))
                if is_blank:  # with values that no later kernel will refuse
                    tensor.fill_(int(tensor.is_floating_point()))
        frozen = {id(each): each.clone() for each in on_host if operator.packet not in COPIES}
        arguments = mapped([list(args), list(kwargs.values())], Tensor, lambda x: frozen.get(id(x), self._address(x)))
        named = {"device": machine.devices[machine.place_of(results[0])]} if "device" in kwargs and results else {}
        step = functools.partial(_run, op, arguments, list(kwargs), named, list(map(self._address, results)))
        if torch.Tag.nondeterministic_seeded in op.tags:
            step = functools.partial(generator.drawing_from, generator.captured_state, step)
        if not is_blank:
            self._add(step)
        return result

    def collective(self, start: Callable[..., Any], args: Sequence[Any]) -> _Work:
        work, addresses = _Work(self), mapped(list(args), Tensor, self._address)

        def step() -> None:
            with _torch.outside_dispatch_modes():
                work.real = start(*mapped(addresses, _Address, _Address.tensor))

        self._unjoined.add(work)
        self._add(step)
        return work

    def join(self, work: _Work) -> None:
        def step() -> None:
            real, work.real = work.real, None
            if real is not None:
                real.wait()

        self._unjoined.discard(work)
        self._add(step)

    def _add(self, step: Callable[[], object]) -> None:
        assert self._steps is not None
        self._steps.append(step)

    def _is_own(self, tensor: Tensor) -> bool:
        """Whether a graph of this pool has made it. A card would keep such a number, as attention's seed, itself."""
        return any(id(modes.storage_of(tensor)) in each._made for each in self._machine.pools[self._pool])

    def _address(self, tensor: Tensor) -> _Address:
        self._used.add(id(storage := modes.storage_of(tensor)))
        return _Address(weakref.ref(storage), tensor.dtype, Window.of(tensor))


def _run(op: Any, arguments: Any, names: list[str], named: dict[str, Any], results: list[_Address]) -> None:
    args, values = mapped(arguments, _Address, _Address.tensor)
    made = tensors_in([op(*args, **dict(zip(names, values, strict=True)) | named)])
    for address, tensor in zip(results, made, strict=True):
        if modes.storage_of(tensor) is not address.storage():
            address.tensor().copy_(tensor)


def _fill_with_garbage(storage: Any) -> None:
    with _beneath_cards():
        torch.empty(0, dtype=torch.uint8).set_(storage).fill_(0xFF)  # NaN, in every floating-point type


@contextmanager
def _beneath_cards() -> Iterator[None]:
    with modes.no_function_modes(), modes.no_dispatch_modes(), _torch.as_kernels_run():
        yield


@contextmanager
def virtual_graphs() -> Iterator[None]:
    kind = type("CUDAGraph", (Graph,), {"__module__": "torch.cuda.graphs"})  # a class to patch, as torch's own is
    with (
        patched(torch.cuda, CUDAGraph=kind, graph_pool_handle=new_pool),
        patched(torch.cuda.graphs, CUDAGraph=kind),
        patched(torch.cuda.graph, default_capture_stream=None),
    ):
        yield
