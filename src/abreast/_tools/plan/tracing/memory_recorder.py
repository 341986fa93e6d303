"""A virtual card that computes no data, and writes down what is done to its memory."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.frames import user_line
from abreast._base.trees import leaves
from abreast._ops.costs.card_models import Card
from abreast._ops.costs.descriptions import Described
from abreast._ops.costs.layouts import KernelCall, Layout
from abreast._ops.costs.scratch import PRODUCTS, blas_workspaces
from abreast._ops.costs.shapes import Given, Made, layout_of
from abreast._simulator.machine import CPU, Machine, Properties
from abreast._tools.plan.tracing.executor import Executor
from abreast._tools.plan.tracing.guesses import Guesses
from abreast._tools.plan.tracing.hollow_tensors import is_unknown, mark_unknown
from abreast._tools.plan.tracing.trace import Kind, Operation, Phase, Site, Storage
from abreast._torch import hollow
from abreast._torch.modes import storage_of

WORKSPACE_MODULE = "(library workspaces)"
_MOST_OPERATIONS = 500_000
_LIKELIHOODS = "nll_loss_forward", "nll_loss2d_forward"
_END = KernelCall("abreast.end.default", {}, ())


class _Life:
    """It hangs on a storage, and dies with it."""

    __slots__ = ("_operations", "index", "record")

    def __init__(self, index: int, record: Storage, operations: list[Operation]) -> None:
        self.index, self.record, self._operations = index, record, operations

    def __del__(self) -> None:
        self.record.dies = max(len(self._operations), self.record.born + 1)


class MemoryRecorder:
    def __init__(self, card: Card) -> None:
        self.card = card
        self.guesses = Guesses()
        self.executor = Executor(card, self.guesses)
        self.operations: list[Operation] = []
        self.storages: list[Storage] = []
        self.cache_emptied_at: list[int] = []
        self.modules = [""]  # the names of those that are running
        self.guesses.is_in_model = lambda: len(self.modules) > 1
        self.step = 0
        self.is_stepping = False
        self.when_full: Callable[[], None] = lambda: None
        self.ignored_targets: dict[int, list[int] | None] = {}  # by a mean likelihood's operation, if they are known
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._sites: dict[Site, Site] = {}
        self._sites_of_nodes: dict[int, Site] = {}
        self._workspaces: set[tuple[str, bool]] = set()

    def compute(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], place: int | None) -> Any:
        on_host = place == CPU or self.card.is_cpu
        result, described, tensors = self.executor.run(op, args, kwargs, on_host)
        if described is not None and (self.card.is_cpu or not on_host) and os.getpid() == self._process:
            with self._lock:
                if described.call.name in _LIKELIHOODS:
                    self.ignored_targets[len(self.operations)] = _ignored(tensors[1], described.call["ignore_index"])
                self._record(described, tensors, result)
                if (last := self.operations[-1]).phase is Phase.FORWARD:
                    self.guesses.loops.count(last.site)
                if len(self.operations) == _MOST_OPERATIONS:
                    self.when_full()
        return result

    def _record(self, described: Described, tensors: list[Tensor], result: Any) -> None:
        site, phase = self._whereabouts()
        reads = tuple(self._read(tensor, site) for tensor in tensors)
        makes: list[int | None] = []
        for expected, tensor in zip(leaves(described.results), leaves(result), strict=False):
            is_new = isinstance(expected, Made | Given) and isinstance(tensor, Tensor)
            is_new = is_new and not hasattr(storage := _storage(tensor), "abreast_life")
            # An `out=` that has grown has a new storage. The target of a copy may be the host's.
            has_grown = is_new and hasattr(storage, "abreast_is_hollow") and described.call.name != "copy_"
            is_new = is_new and (isinstance(expected, Made) or self.card.is_cpu or has_grown)
            makes.append(self._add(storage, expected.layout, site) if is_new else None)
        if not self.card.is_cpu and described.call.name in PRODUCTS:
            self._add_workspaces(described.call, site, phase)
        offsets = tuple(int(tensor.storage_offset()) if tensor.layout is torch.strided else 0 for tensor in tensors)
        writes = tuple(index for position in described.written if (index := reads[position]) is not None)
        self.operations.append(Operation(described.call, reads, offsets, writes, tuple(makes), site, phase, self.step))

    def _whereabouts(self) -> tuple[Site, Phase]:
        node = _torch.running_node()
        if node is not None and len(self.modules) == 1 and not torch.is_grad_enabled():
            return self._sites_of_nodes.get(hollow.node_number(node)) or self._site(), Phase.BACKWARD
        site = self._site(None if node is None else self._sites_of_nodes.get(hollow.node_number(node)))
        if self.is_stepping and len(self.modules) == 1 and not torch.is_grad_enabled():
            return site, Phase.OPTIMIZER
        self._sites_of_nodes.setdefault(hollow.nodes_made() - 1, site)
        return site, Phase.FORWARD if node is None else Phase.RECOMPUTATION

    def _site(self, of_node: Site | None = None) -> Site:
        site = Site(user_line(), self.modules[-1] or (of_node.module if of_node else ""))
        return self._sites.setdefault(site, site)

    def _read(self, tensor: Tensor, site: Site) -> int | None:
        storage = _storage(tensor)
        if (life := getattr(storage, "abreast_life", None)) is not None:
            return int(life.index)
        # Made from Python data, with no operator. A number that torch has wrapped is not worth a record.
        is_counted = self.card.is_cpu and tensor.dim() and tensor.layout is torch.strided and storage.resizable()
        return self._add(storage, layout_of(tensor), site) if is_counted else None

    def _add(self, storage: Any, layout: Layout, site: Site) -> int:
        record = Storage(storage.nbytes(), layout, site, len(self.operations))
        storage.abreast_life = _Life(len(self.storages), record, self.operations)
        self.storages.append(record)
        return len(self.storages) - 1

    def _add_workspaces(self, call: KernelCall, site: Site, phase: Phase) -> None:
        in_backward = phase in (Phase.BACKWARD, Phase.RECOMPUTATION)  # which has a thread of its own on a card
        for library, nbytes in blas_workspaces(self.card).items():
            if (library, in_backward) not in self._workspaces and (library == "cuBLAS" or call.name == "addmm"):
                self._workspaces.add((library, in_backward))
                layout, owner = Layout(torch.uint8, (nbytes,), (1,)), Site(site.line, WORKSPACE_MODULE)
                self.storages.append(Storage(nbytes, layout, owner, len(self.operations)))

    def placed(self, storage: Any, place: int) -> None:
        life = getattr(storage, "abreast_life", None)
        if life is not None:
            life.record.nbytes = 0 if place == CPU else storage.nbytes()
        elif place != CPU and os.getpid() == self._process:
            with self._lock:
                self._add(storage, Layout(torch.uint8, (storage.nbytes(),), (1,)), self._site())

    def label(self, tensor: Tensor, kind: Kind, module: str | None) -> None:
        if (life := getattr(storage_of(tensor), "abreast_life", None)) is not None:
            life.record.kind = kind
            if module is not None:
                life.record.site = life.record.site._replace(module=module)

    def forget(self, tensor: Tensor) -> None:
        """Take it to need no memory, and to have no known values."""
        mark_unknown(storage := storage_of(tensor))
        if (life := getattr(storage, "abreast_life", None)) is not None:
            life.record.nbytes = 0

    def index_of(self, tensor: Tensor) -> int | None:
        """Of its storage in the trace."""
        life = getattr(storage_of(tensor), "abreast_life", None)
        return None if life is None else int(life.index)

    def end(self) -> None:
        """Give what was made after the last operator a moment at which it is alive."""
        self.operations.append(Operation(_END, (), (), (), (), self._site(), Phase.FORWARD, self.step))


def _ignored(targets: Tensor, ignored: int) -> list[int] | None:
    """The positions of those that a loss leaves out, if the targets are known."""
    is_known = not is_unknown(_storage(targets))
    return (targets.flatten() == ignored).nonzero().flatten().tolist() if is_known else None


def _storage(tensor: Tensor) -> Any:
    return hollow.own_storage(tensor) if tensor.layout is torch.strided else storage_of(tensor)


class HollowMachine(Machine):
    """One card, or none for a plan by the CPU's rules. It is an ordinary virtual one until it is given a recorder."""

    def __init__(self, card: Card) -> None:
        super().__init__(0 if card.is_cpu else 1, any_card_is_own=not card.is_cpu)
        self.chooses_card_kernels = True
        self.card_planned = card
        self.recorder: MemoryRecorder | None = None
        if card.capability is not None:
            self.properties = Properties(card.name, *card.capability, card.total_bytes)

    def compute(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], place: int | None) -> Any:
        if self.recorder is None:
            return super().compute(op, args, kwargs, place)
        return self.recorder.compute(op, args, kwargs, place)

    def copy_storage(self, storage: Any, clone: Callable[[Any], Any]) -> Any:
        copy = None if self.recorder is None else self.recorder.executor.copy_of(storage)
        return super().copy_storage(storage, clone) if copy is None else copy

    def put(self, storage: Any, place: int, *, is_loose: bool = False, holds_memory: bool = True) -> None:
        super().put(storage, place, is_loose=is_loose, holds_memory=holds_memory)
        is_final = self.count and holds_memory and not is_loose
        if is_final and self.recorder is not None and storage is not None and storage.device.type == "cpu":
            self.recorder.placed(storage, place)
