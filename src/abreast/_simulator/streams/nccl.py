"""Gloo forgives much that NCCL does not, so on virtual cards this stands in for `ProcessGroupNCCL`.

Like that, it connects at its first collective, works on a stream of its own, and has a `wait` that only orders streams.
A result is garbage until something that has waited for it runs. Where NCCL would hang or corrupt memory because the
processes disagree on a collective, this raises. The bytes travel by gloo.
"""

import _thread
import datetime
import functools
import queue
import threading
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from abreast import _torch
from abreast._simulator.machine import CPU, Machine
from abreast._simulator.stream_order import LateWork, StreamName
from abreast._simulator.streams.interrupts import defer_interrupts, indivisible, stop_deferring
from abreast._torch import collectives, modes

_TYPES = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
_TYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_GLANCE_SECONDS, _SECONDS_TO_END = 0.05, 2
_GARBAGE = 0xFF  # NaN, in every floating-point type


class Work:
    """One collective. `sent` has a tensor or None for each process, and `takes_from` says who sends to this one."""

    def __init__(
        self,
        group: "Nccl",
        agreed: str,
        sent: Sequence[Tensor | None],
        takes_from: Sequence[int],
        like: Tensor,
        store: Callable[[Tensor], object],
    ) -> None:
        self.agreed, self.store = agreed, store
        self.sent_bytes = [0 if each is None else each.nbytes for each in sent]
        pieces = [each.reshape(-1).view(torch.uint8) for each in sent if each is not None]
        self.sent = torch.cat([torch.empty(0, dtype=torch.uint8), *pieces])
        self.received = torch.empty(len(takes_from), like.numel(), dtype=like.dtype)
        self.received_bytes = [like.nbytes * (rank in takes_from) for rank in range(len(sent))]
        self.has_arrived = threading.Event()
        self.kept: Sequence[Tensor] = ()  # from the allocator, until a stream has waited
        self.results: Sequence[Tensor] = ()  # for as long as the work lives
        self.end: Any = None
        self._group = group

    def is_completed(self) -> bool:
        return self.has_arrived.is_set() or self._group.is_aborted

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        self._group.wait_for(self)
        return True


def _capturable(collective: Callable[..., Any]) -> Callable[..., Any]:
    start = indivisible(collective)

    def call(group: "Nccl", /, *args: Any) -> Any:
        graph = group._machine.capturing()
        return start(group, *args) if graph is None else graph.collective(functools.partial(start, group), args)

    return call


class Nccl:
    current: ClassVar["Nccl"]  # for a test that makes it fail

    def __init__(self, machine: Machine, store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> None:
        Nccl.current = self
        self.is_aborted = False
        self.failure: str | None = None  # set it, and the next collective fails
        self._machine, self._rank, self._size = machine, rank, size
        self._connect = lambda: collectives.gloo_group(store, rank, size, timeout)
        self._error = "SUCCESS"
        self._stream: StreamName | None = None
        self._undelivered: deque[Work] = deque()
        self._queue: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        self._has_ended = threading.Event()

    @_capturable
    def broadcast(self, tensor: Tensor, root: int) -> Work:
        if self._rank == root:
            return self._start("broadcast", root, [tensor], [], self._to_others(tensor), [])
        return self._start("broadcast", root, [], [tensor], [], [root])

    @_capturable
    def reduce(self, tensor: Tensor, root: int) -> Work:
        sent = [tensor if rank == root else None for rank in range(self._size)]
        if self._rank == root:
            return self._start("reduce", root, [tensor], [tensor], sent, range(self._size), adds=True)
        return self._start("reduce", root, [tensor], [], sent, [])

    @_capturable
    def allreduce(self, tensor: Tensor) -> Work:
        return self._start("all_reduce", 0, [tensor], [tensor], [tensor] * self._size, range(self._size), adds=True)

    @_capturable
    def alltoall_base(self, received: Tensor, sent: Tensor, from_each: list[int], to_each: list[int]) -> Work:
        if to_each:
            if (sum(from_each), sum(to_each)) != (len(received), len(sent)):
                raise ValueError("Split sizes doesn't match total dim 0 size")
            sizes = [length * received.itemsize for length in from_each]
            return self._start("all_to_all", 0, [sent], [received], sent.split(to_each), [0], uneven=sizes)
        if received.numel() != sent.numel() or len(sent) % self._size:
            raise ValueError("Tensor's dim 0 does not divide equally across group size")
        pieces = sent.view(self._size, sent.numel() // self._size).unbind()
        return self._start("all_to_all", 0, [sent], [received], pieces, range(self._size))

    @_capturable
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any) -> Work:
        (own,), root = inputs, options.rootRank
        pieces = self._roots_list(outputs, own, root)
        sent = [own if rank == root else None for rank in range(self._size)]
        return self._start("gather", root, [own], pieces, sent, range(len(pieces)))

    @_capturable
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], options: Any) -> Work:
        (own,), root = outputs, options.rootRank
        pieces = self._roots_list(inputs, own, root)
        return self._start("scatter", root, pieces, [own], pieces, [root])

    @_capturable
    def _allgather_base(self, whole: Tensor, own: Tensor, options: Any = None) -> Work | None:
        self._check_share(own, whole)
        work = self._start("all_gather", 0, [own], [whole], [own] * self._size, range(self._size))
        if options is None or options.asyncOp:
            return work
        work.wait()
        return None

    @_capturable
    def _reduce_scatter_base(self, share: Tensor, term: Tensor) -> Work:
        self._check_share(share, term)
        sent = term.view(self._size, share.numel()).unbind()
        return self._start("reduce_scatter", 0, [term], [share], sent, range(self._size), adds=True)

    def get_error(self) -> Any:
        return SimpleNamespace(name=self._error)

    def abort(self) -> None:
        self.is_aborted = True
        self._queue.put(None)

    def shutdown(self) -> None:
        stop_deferring()
        self._queue.put(None)
        if self._stream is not None:
            self._has_ended.wait(_SECONDS_TO_END)

    def wait_for(self, work: Work) -> None:
        if self.is_aborted:
            raise dist.DistBackendError("NCCL communicator was aborted")
        assert self._stream is not None
        order = self._machine.order
        order.wait(order.stream_on(self._stream.card), work.end)
        order.due.append(LateWork(work.end, work.is_completed, lambda: self._deliver_until(work)))
        work.kept = ()

    def _to_others(self, tensor: Tensor) -> list[Tensor | None]:
        return [None if rank == self._rank else tensor for rank in range(self._size)]

    def _roots_list(self, lists: list[list[Tensor]], own: Tensor, root: int) -> list[Tensor]:
        pieces = lists[0] if lists else []
        if len(lists) != (self._rank == root) or len(pieces) != self._size * len(lists):
            raise ValueError("the root must give one list with a tensor for each rank, and the others none")
        if any((each.dtype, each.shape) != (own.dtype, own.shape) for each in pieces):
            raise ValueError("invalid tensor type or size: all must be alike")
        return pieces

    def _check_share(self, share: Tensor, whole: Tensor) -> None:
        if share.dtype is not whole.dtype:
            raise TypeError("output tensor must have the same type as input tensor")
        if share.numel() * self._size != whole.numel():
            raise ValueError("one tensor's size must be world_size times the other's")

    def _stream_for(self, tensors: Sequence[Tensor]) -> StreamName:
        if self.is_aborted:
            raise dist.DistBackendError("NCCL communicator was aborted")
        cards = set(map(self._machine.place_of, tensors))
        if CPU in cards or any(each.layout is not torch.strided or _torch.has_own_dispatch(each) for each in tensors):
            raise ValueError("Tensors must be CUDA and dense")
        if not all(each.is_contiguous() for each in tensors):
            raise ValueError("Tensors must be contiguous")
        if tensors[0].dtype not in _TYPES:
            raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensors[0].dtype}")
        if self._stream is None:
            if self.failure is not None:
                raise dist.DistBackendError(self.failure)
            _thread.start_new_thread(self._carry, (self._connect(),))  # no patch of `threading` reaches it
            self._stream = StreamName(min(cards), "of NCCL")
        if cards != {self._stream.card}:
            raise dist.DistBackendError("a process has used a second card, whose communicator no peer will join")
        return self._stream

    def _start(
        self,
        name: str,
        root: int,
        read: Sequence[Tensor],
        written: Sequence[Tensor],
        sent: Sequence[Tensor | None],
        takes_from: Sequence[int],
        *,
        adds: bool = False,
        uneven: list[int] | None = None,
    ) -> Work:
        defer_interrupts()
        machine, order = self._machine, self._machine.order
        order.catch_up()
        with modes.no_function_modes(), modes.no_dispatch_modes(), _torch.beneath_autograd():
            stream = self._stream_for([*read, *written])
            order.wait(stream, order.mark(order.stream_on(stream.card)))
            if machine.races is not None:
                machine.races.launch(f"NCCL's {name}", stream, read, written)
            like = written[0] if uneven else next(each for each in (*sent, *written) if each is not None)
            targets = [each.detach().view(-1) for each in written]

            def store(received: Tensor) -> None:
                rows = received.sum(0, dtype=like.dtype) if adds else received
                for target, values in zip(targets, rows.view(len(targets), -1), strict=True):
                    target.copy_(values)

            agreed = f"{name} of {'any' if uneven else like.numel()} × {like.dtype} at root {root}"
            work = Work(self, agreed, [*sent] or [None] * self._size, takes_from, like, store)
            work.received_bytes = uneven or work.received_bytes
            for tensor, target in zip(written, targets, strict=True):
                if not any(tensor is each for each in read):
                    target.view(torch.uint8).fill_(_GARBAGE)
        work.kept, work.results, work.end = [*read, *written], written, order.mark(stream)
        self._undelivered.append(work)
        self._queue.put(work)
        return work

    def _carry(self, gloo: Any) -> None:
        """The stream's own thread. After a failure nothing arrives any more, as on a card."""
        try:
            while (work := self._queue.get()) is not None and not self._machine.order.is_stuck:
                own = torch.tensor([zlib.crc32(work.agreed.encode())] * self._size)
                gloo.alltoall_base(others := torch.empty_like(own), own, [], []).wait()
                if self.failure is not None or not torch.equal(own, others):
                    raise RuntimeError(self.failure or f"not every process has started a {work.agreed}")
                received = work.received.view(-1).view(torch.uint8)
                gloo.alltoall_base(received, work.sent, work.received_bytes, work.sent_bytes).wait()
                arrived = work.has_arrived
                del work, received  # or its tensors would outlive their last user
                arrived.set()
            while work is not None:  # the peers must not see the connection close
                work = self._queue.get()
        except RuntimeError:
            self._error = "COMM_ERROR"
        finally:
            del gloo
            self._has_ended.set()

    def _deliver_until(self, last: Work) -> None:
        while not last.is_completed():
            last.has_arrived.wait(_GLANCE_SECONDS)
        with self._machine.order.lock, modes.no_function_modes(), modes.no_dispatch_modes(), _torch.beneath_autograd():
            while last in self._undelivered:
                work = self._undelivered[0]
                if not work.has_arrived.is_set():  # an aborted kernel goes on with whatever its buffers hold
                    work.received.view(-1).view(torch.uint8).fill_(_GARBAGE)
                if work.received.numel():
                    work.store(work.received)
                self._undelivered.popleft()
                work.store, work.kept = len, ()
                work.sent = work.received = torch.empty(0)
