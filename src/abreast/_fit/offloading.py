"""Weights, gradients and optimizer state may not fit the card, whatever becomes of the activations.

That is known when a model is moved there, when an optimizer is given its weights, or at the latest when the model is
called. The weights are then sharded as they stand, and their shares are paged. A run that fits is never touched.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from abreast._base.limits import free_memory, left_under_ulimits
from abreast._base.live_objects import live_objects
from abreast._base.order import ORDER
from abreast._base.patching import around, patched, wrapped
from abreast._comm.one_process import OneProcess
from abreast._fit import outcome
from abreast._fit.deferred_tensor import DeferredTensor, settled
from abreast._fit.memory_accounting import MemoryAccount
from abreast._fit.optimizer_needs import needs_of
from abreast._fit.outcome import DoesNotFit
from abreast._split.session import Session
from abreast._split.shard.late_sharded import can_be_sharded_late, shard_in_place
from abreast._split.shard.no_followers import NoFollowers
from abreast._split.shard.paged_loading import loading_paged
from abreast._split.shard.paged_shards import PagedShards
from abreast._split.shard.sharded_tensor import is_worth_sharding
from abreast._split.shard.sharding import sharding
from abreast._torch import modes

_CROWDED = 0.95  # of what tensors may take, beyond which too little is left for activations
_LARGEST_LOADED = 1 / 8  # of the same, for a tensor that is paged without being known as a weight
_GROWTH_TOLD = 1.25
_USUAL_STATES = 2


class Offloading:
    def __init__(
        self,
        room_on: Callable[[torch.device], MemoryAccount],
        takes: Callable[[nn.Module], bool],
        tell: Callable[[str], None],
    ) -> None:
        self.paged: PagedShards | None = None
        self.on_start: Callable[[torch.device], None] = lambda card: None
        self._room_on, self._takes, self._tell = room_on, takes, tell
        self._modules: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()  # trainable weights
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._is_whole_script = True
        self._told_bytes = 0
        self._patches = ExitStack()

    @contextmanager
    def active(self, *, is_whole_script: bool) -> Iterator[None]:
        self._is_whole_script = is_whole_script
        if not is_whole_script:
            self._optimizers.update(live_objects(Optimizer))
        moving = {"to": around(self._to), "cuda": around(self._cuda)}
        with (
            wrapped(nn.Module, **moving),
            wrapped(Optimizer, add_param_group=around(self._add_param_group)),
            wrapped(nn.Parameter, __new__=lambda stock: staticmethod(functools.partial(self._new_parameter, stock))),
            loading_paged(self._before_loading) if is_whole_script else nullcontext(),
            self._patches,
        ):
            yield

    def before_call(self, module: nn.Module, card: torch.device, trainable: int) -> None:
        """`trainable` counts the weights that this call will give a gradient."""
        if self._modules.get(module, -1) < trainable:
            is_news = trainable or not self._modules  # weights that only infer were counted as they came
            self._modules[module] = trainable
            if is_news:
                self._review(card, trained=module if trainable else None)

    def _to(self, stock: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        device, dtype, *_ = modes.parse_to(*args, **kwargs)
        with self._moving(module, device, dtype) if device is not None and device.type == "cuda" else nullcontext():
            return stock(module, *args, **kwargs)

    def _cuda(self, stock: Callable[..., Any], module: nn.Module, /, device: Any = None) -> Any:
        with self._moving(module, "cuda" if device is None else device, None):
            return stock(module, device)

    def _moving(self, module: nn.Module, device: Any, dtype: torch.dtype | None) -> AbstractContextManager[None]:
        weights = [each for each in module.parameters() if not nn.parameter.is_lazy(each) and each.is_cpu]
        if not weights or not self._takes(module):
            return nullcontext()
        self._modules.setdefault(module, 0)
        moving = {id(each): each.numel() * (dtype or each.dtype).itemsize for each in weights}
        self._review(torch.empty(0, device=device).device, moving)
        if self.paged is None:
            return nullcontext()
        self._shard(weights)
        pager = self.paged.pager
        pager.capacity = min(pager.capacity, pager.limit - 2 * max(moving.values()))  # one arrives while one leaves
        return patched(pager, coming_bytes=pager.kept_bytes + pager.host_bytes + sum(moving.values()))

    def _add_param_group(self, stock: Callable[..., None], optimizer: Optimizer, /, param_group: Any) -> None:
        stock(optimizer, param_group)
        self._optimizers.add(optimizer)
        if (weight := next((each for each in optimizer.param_groups[-1]["params"] if each.is_cuda), None)) is not None:
            self._review(weight.device)

    def _new_parameter(self, stock: Any, cls: Any, /, data: Any = None, requires_grad: bool = True) -> Any:
        data = settled(data) if isinstance(data, DeferredTensor) else data
        if self.paged is None and self._is_whole_script and is_worth_sharding(data) and data.is_cuda:
            self._before_loading(data.device, data.nbytes)  # a model is being built there, and the next may be as large
        return stock(cls, data, requires_grad)

    def _before_loading(self, card: torch.device, nbytes: int) -> PagedShards | None:
        """Before a tensor of so many bytes is put on the card. Returns the shards, if it is to be paged."""
        room, needed = self._room_on(card), torch.cuda.memory_allocated(card) + nbytes
        if nbytes > max(room.limit * _LARGEST_LOADED, self.paged.pager.largest_bytes if self.paged else 0):
            room.make_room(room.in_use(()) + nbytes)  # it may be a data set, all of which would come for each batch
            return None
        if self.paged is None and needed > _CROWDED * room.limit:
            self._start(room, needed)
            self._tell(outcome.offloaded_while_loading(room.budget))
        return self.paged

    def _review(self, card: torch.device, moving: Mapping[int, int] = {}, trained: nn.Module | None = None) -> None:
        """Start if the weights on a card, with those that are `moving` there, need it."""

        def size_of(weight: Tensor) -> int:
            is_here = not nn.parameter.is_lazy(weight) and weight.device == card and not weight.is_sparse
            return moving.get(id(weight)) or (weight.nbytes if is_here else 0)

        weights: dict[int, Tensor] = {id(each): each for module in list(self._modules) for each in module.parameters()}
        optimizers = list(self._optimizers)
        if self._is_whole_script:
            weights |= {id(each): each for optimizer in optimizers for each in _weights_of(optimizer)}
        needs = needs_of(
            optimizers, lambda each: size_of(each) * (id(each) in weights), is_cpu=False, unknown_states=_USUAL_STATES
        )
        by_hand = sum(size_of(each) for each in trained.parameters() if each.requires_grad) if trained else 0
        weight_bytes = sum(map(size_of, weights.values()))
        lasting = weight_bytes + max(needs.weight_bytes, by_hand) + needs.state_bytes
        room, session = self._room_on(card), Session.current
        if self.paged is None:
            needed = lasting + needs.temporary_bytes
            if session is not None and session.shards is not None:  # a recorded step holds the gathered weights
                needed = needed // session.devices.count + weight_bytes
            if needed <= _CROWDED * room.limit:
                return
        holders = 1 if session is None or session.devices.followers is None else session.devices.count
        on_host = max(lasting // holders - room.limit, 0) * min(room.ranks, holders)
        _check_host(room, on_host - sum(moving.values()) - (self.paged.host_bytes if self.paged else 0), on_host)
        if self.paged is None:
            self._start(room, lasting)
        if lasting > _GROWTH_TOLD * self._told_bytes:
            self._told_bytes = lasting
            self._tell(outcome.offloaded(lasting, room.budget, on_host, trains=lasting > weight_bytes))
        assert self.paged is not None
        self.paged.trains |= lasting > weight_bytes
        self._shard([each for each in weights.values() if size_of(each) and each.is_cuda])

    def _start(self, room: MemoryAccount, needed: int) -> None:
        session = Session.current or Session(OneProcess(1))
        room.expect(needed)
        if (shards := session.shards) is None:
            followers = session.devices.followers or NoFollowers()
            is_wanted = (lambda data: data.is_cuda) if self._is_whole_script else (lambda data: False)
            shards = self._patches.enter_context(sharding(session, followers, is_wanted))
        self.paged = room.paged = PagedShards(shards, room.device, room.limit)
        self.paged.pager.before_host_grows = lambda nbytes: _check_host(room, nbytes, nbytes + room.paged.host_bytes)  # type: ignore[union-attr]
        self._patches.enter_context(self.paged.active())
        self.on_start(room.device)
        if self._is_whole_script:
            self._shard([each for each in live_objects(nn.Parameter) if type(each) is nn.Parameter and each.is_cuda])

    def _shard(self, weights: list[Any]) -> None:
        """With their gradients, and whatever state an optimizer has for them."""
        assert self.paged is not None
        states = [optimizer.state for optimizer in self._optimizers]
        with ORDER:
            for weight in filter(can_be_sharded_late, weights):
                kept = [each for state in states if weight in state for each in state[weight].values()]
                gradient, weight.grad = weight.grad, None
                for each in (weight, gradient, *kept):
                    if isinstance(each, Tensor) and can_be_sharded_late(each):
                        shard_in_place(self.paged.shards, each)
                weight.grad = gradient


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _check_host(room: MemoryAccount, further: int, in_all: int) -> None:
    if not room.is_traced and further > (free := min([free_memory(), *left_under_ulimits()])):
        raise DoesNotFit(outcome.host_too_small(in_all, in_all - further + max(free, 0), room.budget))
