"""`torch.cuda` and `torch.accelerator`, answering as N cards."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from abreast._base.patching import patched
from abreast._simulator.generators import Generator
from abreast._simulator.machine import Machine, Properties
from abreast._simulator.streams.graphs import virtual_graphs
from abreast._simulator.streams.handles import Event, Stream
from abreast._simulator.streams.nccl import Nccl
from abreast._torch import collectives, cuda_runtime
from abreast._torch.cuda_runtime import card_index

_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
_BYTE_FIGURES = ("allocated_bytes", "active_bytes", "requested_bytes", "reserved_bytes")
_OTHER_FIGURES = ("allocation", "active", "segment", "inactive_split", "inactive_split_bytes")


class Runtime:
    def __init__(self, machine: Machine, generators: Sequence[torch.Generator]) -> None:
        self.count = machine.count
        self.generators = generators
        self._machine = machine

    def current(self) -> int:
        return self._machine.thread.card

    def exchange(self, card: int) -> int:
        if card < 0:
            return card
        previous, self._machine.thread.card = self.current(), self._machine.card(card)
        return previous

    def properties(self, card: int) -> Properties:
        return self._machine.properties

    def memory_figures(self, card: int) -> dict[str, Any]:
        """There is no cache, so what is reserved is what is allocated."""
        memory = self._machine.memory[self._machine.card(card)]
        zeros = dict.fromkeys(["current", "peak", "allocated", "freed"], 0)
        live = {**zeros, "current": memory.allocated, "peak": memory.peak}
        return {
            **{name: {"all": live, "large_pool": live, "small_pool": zeros} for name in _BYTE_FIGURES},
            **{name: dict.fromkeys(["all", "large_pool", "small_pool"], zeros) for name in _OTHER_FIGURES},
            **dict.fromkeys(["oversize_allocations", "oversize_segments"], zeros),
            **dict.fromkeys(["num_ooms", "num_alloc_retries"], 0),
        }

    def free_and_total(self, card: int) -> tuple[int, int]:
        total = self._machine.properties.total_memory
        return total - self._machine.memory[self._machine.card(card)].allocated, total

    def reset_peak(self, card: int) -> None:
        memory = self._machine.memory[self._machine.card(card)]
        memory.peak = memory.allocated

    def synchronize(self, card: int) -> None:
        self._machine.refuse_while_capturing("synchronize")
        self._machine.order.synchronize(self._machine.card(card))

    def is_capturing(self) -> bool:
        return self._machine.capturing() is not None

    def record_stream(self, tensor: Tensor, stream: Stream) -> None:
        if self._machine.races is not None:
            self._machine.races.record_stream(tensor, stream.name)

    def stream(self, card: int) -> Stream:
        return Stream(card, stream_id=int(self._machine.order.stream_on(card).number))

    def set_stream(self, stream: Stream | None) -> None:
        if stream is not None:
            self._machine.order.current.by_card[stream.device_index] = stream.name
            self.exchange(stream.device_index)


def _legacy_type(name: str) -> type:
    """`torch.cuda.FloatTensor` and its kin, as constructors and in `isinstance`."""
    on_cpu = getattr(torch, name)

    class Kind(type):
        def __call__(cls, *args: Any, device: Any = None) -> Any:
            return on_cpu(*args).cuda(device)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, Tensor) and instance.is_cuda and instance.dtype is on_cpu.dtype

    return Kind(name, (), {"__module__": "torch.cuda", "dtype": on_cpu.dtype, "is_cuda": True})


@contextmanager
def cuda_answers(machine: Machine, generators: Sequence[torch.Generator]) -> Iterator[None]:
    runtime = Runtime(machine, generators)

    def graph(*args: object, **kwargs: object) -> None:
        machine.cannot_simulate("torch.cuda.CUDAGraph", "a graph replays a real card's kernels")

    with ExitStack() as stack:
        for patch in (
            cuda_runtime.answering(runtime),
            patched(torch, Generator=Generator, Stream=Stream, Event=Event),
            patched(
                torch.cuda,
                Stream=Stream,
                Event=Event,
                current_stream=lambda device=None: runtime.stream(card_index(device)),
                default_stream=lambda device=None: Stream(device, stream_id=0),
                set_stream=runtime.set_stream,
                make_graphed_callables=graph,
                **{f"{name}Tensor": _legacy_type(f"{name}Tensor") for name in _TYPES},
            ),
            patched(Tensor, record_stream=lambda tensor, stream: runtime.record_stream(tensor, stream)),
            collectives.having_nccl(functools.partial(Nccl, machine)),
            virtual_graphs() if machine.chooses_card_kernels else patched(torch.cuda.CUDAGraph, __new__=graph),
            # Or recurrent layers would ask cuDNN to pack their weights.
            patched(torch.backends.cudnn, is_acceptable=lambda tensor: False),
        ):
            stack.enter_context(patch)
        yield
