"""Watches a program on virtual GPUs, reports each fault, and lets the program go on as it would on one device."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from abreast import _torch
from abreast._base.frames import in_users_code
from abreast._base.patching import patched
from abreast._base.trees import tensors_in
from abreast._simulator.machine import CPU, Machine
from abreast._tools.check.causes.backward_faults import IdleWeights, JoinedOutputs
from abreast._tools.check.causes.checkpoint_keys import Checkpoints
from abreast._tools.check.causes.last_batch import Loaders
from abreast._tools.check.causes.lost_state import LostState
from abreast._tools.check.causes.per_replica_outputs import Twins
from abreast._tools.check.causes.wrapper_misuse import Wrappers
from abreast._tools.check.causes.wrong_device import Strays
from abreast._tools.check.findings import Finding, Kind
from abreast._tools.check.replay.argument_repairs import mapped, nodes
from abreast._tools.check.replay.forward_pass import Current, claim, name_of
from abreast._tools.check.replay.identity_map import ByIdentity
from abreast._tools.check.replay.origins import Origins
from abreast._tools.check.replay.snapshot import Snapshot
from abreast._tools.check.replay.source_spots import Findings, Spot, finding, frames, some_spot
from abreast._tools.check.replay.trial import STOCK_FORWARD, Trial, WrapperCall, call_alone
from abreast._tools.check.replay.turns import KnownWaits
from abreast._tools.check.wrapper_call import Inquiry, Site
from abreast._torch import replicas

_CALLS_PER_SITE = 4  # in one step, after which only new shapes are checked


class Examiner:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.findings = Findings()
        self.origins = Origins(machine)
        self.current = Current()
        self.wrappers = Wrappers(self.findings, self.origins)
        self.loaders = Loaders()
        self._checkpoints = Checkpoints(self.findings)
        self._stack = ExitStack()
        self.lost = LostState(self.findings, self.origins, self.current, self._stack)
        self.if_read = ByIdentity[Finding]()  # a finding for each tensor that must not be read again
        self.on_snapshot: Callable[[Snapshot], object] = lambda snapshot: None  # of the state before a call
        self.known_waits: KnownWaits = set()
        self.compared = 0  # calls of a wrapper
        self._twins = Twins(self.findings)
        self.on_trial: Callable[[Trial], None] = self._twins.watch
        self._strays = Strays(machine, self.origins)
        self._joined = JoinedOutputs(self.findings)
        self._idle = IdleWeights(self.findings, self.origins)
        self._sites: defaultdict[Any, Site] = defaultdict(Site)
        self._checked_sizes: set[Any] = set()

    # What the virtual GPUs tell their observer

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], perform: Callable[..., Any]) -> Any:
        forward = self.current.forward
        if forward is None and self.current.is_checking:
            return perform(func, args, kwargs)
        inputs = tensors_in((*args, *kwargs.values()))
        if forward is not None:
            result = forward.call(func, args, kwargs, perform)
            self.origins.note(inputs, tensors_in([result]), forward.token, forward.card)
            return result
        if func is torch.autograd.grad:
            self._joined.differentiating(*args[:2])
        elif func is Tensor.retain_grad:
            self._joined.keeping_gradient(args[0])
        if self.if_read:
            self.findings.add(*(self.if_read[each] for each in inputs if each in self.if_read))
        if self._twins.are_among(inputs):
            result = self._twins.call(name_of(func), args, kwargs, lambda *both: perform(func, *both))
        else:
            result = perform(func, args, kwargs)
        self.origins.note(inputs, tensors_in([result]), None, CPU)
        return result

    def operator(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        if (forward := self.current.forward) is not None:
            return forward.operator(op, args, kwargs, run)
        result = run()
        if self.current.token is not None:
            claim(op, result, self.current.token)
        return result

    def refused(self, error: Exception, tensors: Sequence[Tensor]) -> None:
        forward = self.current.forward
        if forward is None and self.current.is_checking and _torch.backward_id() < 0:
            return
        if forward is not None and forward.replica is None and forward.trial.returned is not None:
            return  # the replicas have been here
        with patched(self.current, forward=None, is_checking=True):
            found = self._strays.explain(error, tensors, forward)
        if forward is None:
            self.findings.add(*found)
        else:
            forward.trial.strays += found

    # Calls of a wrapper

    def _forward(self, wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (forward := self.current.forward) is not None and forward.replica is None:
            return call_alone(wrapper, args, kwargs)  # one wrapper inside another
        if forward is not None or not wrapper.device_ids:
            return STOCK_FORWARD(wrapper, *args, **kwargs)
        spot = some_spot()
        self.wrappers.note_call(wrapper)
        with patched(self.current, is_checking=True):
            self.wrappers.place(wrapper)
        if len(wrapper.device_ids) == 1 or self._is_opaque(wrapper, spot):
            with patched(self.current, is_inside=True):
                return STOCK_FORWARD(wrapper, *args, **kwargs)
        site = self._sites[id(wrapper.module), spot, wrapper.training]
        sizes = id(site), tuple(each.shape[:1] for _, each in nodes((args, kwargs)) if isinstance(each, Tensor))
        site.calls += 1
        with patched(self.current, is_checking=True):
            if self._is_lazy(wrapper, spot) or (site.calls > _CALLS_PER_SITE and sizes in self._checked_sizes):
                output = call_alone(wrapper, args, kwargs)
            else:
                self._checked_sizes.add(sizes)
                with closing(Inquiry(WrapperCall(self, wrapper, args, kwargs, spot), site)) as inquiry:
                    trial = inquiry.conclude()
                    self.on_trial(trial)
                    output = trial.output
                self.compared += 1
            if wrapper.output_device != wrapper.device_ids[0]:
                card = wrapper.output_device
                output = mapped(output, lambda _, each: each.to(card) if isinstance(each, Tensor) else each)
            self._joined.note(outputs := [each for _, each in nodes(output) if isinstance(each, Tensor)])
            if torch.is_grad_enabled():
                self._idle.note(wrapper.module, spot, outputs)
        return output

    def _is_opaque(self, wrapper: Any, spot: Spot) -> bool:
        is_opaque = type(wrapper).gather is not nn.DataParallel.gather
        if is_opaque:
            name = type(wrapper).__name__
            self.findings.note(
                f"{spot}: {name} joins outputs in its own way, so it was run but not compared with one device."
            )
        return is_opaque

    def _is_lazy(self, wrapper: Any, spot: Spot) -> bool:
        is_lazy = any(map(nn.parameter.is_lazy, wrapper.module.parameters()))
        if is_lazy:
            message, why = (
                "the model has lazy layers with no weights yet",
                "They cannot be replicated, so this raises RuntimeError.",
            )
            fix = "run one batch through the model before wrapping it."
            self.findings.add(finding(Kind.REPLICA_CRASH, spot, None, message, why, fix))
        return is_lazy

    def _named_parameters(self, stock: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        forward = self.current.forward
        if forward is None or not replicas.is_replica(module):
            return stock(module, *args, **kwargs)
        copies = list(replicas.named_copies(module, *args, **kwargs))
        if forward.trial.options.has_parameters:
            return iter(copies)
        if copies and not any(each.error for each in forward.trial.passes):
            stack = list(frames())
            asker = next(each for each in stack if each.f_code is not nn.Module.parameters.__code__)
            spot = next((Spot.of(each) for each in stack[: len(stack) - forward.depth] if in_users_code(each)), None)
            forward.trial.asked_for_parameters.append((spot, module, Spot.of(asker)))
        return stock(module, *args, **kwargs)

    def _call_module(self, stock: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        current = self.current
        if not (current.is_checking or current.is_inside) and _torch.backward_id() < 0:
            self.wrappers.called_outside(module)
        return stock(module, *args, **kwargs)

    def _before_step(self, optimizer: torch.optim.Optimizer, *arguments: object) -> None:
        self._idle.before_step(optimizer)
        for site in self._sites.values():
            site.calls = 0

    def finish(self) -> None:
        """Add the findings that only the end of the program decides."""
        self.wrappers.finish()
        self._checkpoints.finish()

    @contextmanager
    def watching(self) -> Iterator[None]:
        def method(name: str, replacement: Callable[..., Any]) -> Callable[..., Any]:
            stock = getattr(nn.Module, name)
            return functools.wraps(stock)(
                lambda module, /, *args, **kwargs: replacement(stock, module, *args, **kwargs)
            )

        def forward(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._forward(wrapper, args, kwargs)

        def data_parallel(
            module: nn.Module,
            inputs: Any,
            device_ids: Any = None,
            output_device: Any = None,
            dim: int = 0,
            module_kwargs: Any = None,
        ) -> Any:
            args = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
            wrapper = nn.DataParallel(module, device_ids, output_device, dim)
            try:
                return wrapper(*args, **module_kwargs or {})
            finally:
                self.wrappers.forget(module)  # its parts may be called directly in other places

        with self._stack as stack:
            stack.enter_context(patched(self.machine, observer=self))
            stack.enter_context(self.origins.recording())
            stack.enter_context(self.wrappers.watching())
            stack.enter_context(self.loaders.watching())
            stack.enter_context(self._checkpoints.watching())
            stack.enter_context(patched(nn.DataParallel, forward=forward))
            stack.enter_context(patched(nn.parallel, data_parallel=data_parallel))
            stack.enter_context(
                patched(
                    nn.Module,
                    __call__=method("__call__", self._call_module),
                    named_parameters=method("named_parameters", self._named_parameters),
                )
            )
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            yield
