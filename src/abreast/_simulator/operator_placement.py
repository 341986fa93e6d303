"""Beneath autograd: check each operator's arguments as CUDA would, run it on the CPU, and place its results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.trees import tensors_in
from abreast._ops.operators import FUSED_ON_CARDS
from abreast._simulator import mixing
from abreast._simulator.generators import Generators
from abreast._simulator.machine import CPU, Machine
from abreast._simulator.streams.launches import note_launch
from abreast._torch import modes

_CONVOLUTION = torch.ops.aten.convolution.default
_HALVES = (torch.float16, torch.bfloat16)


class Facts(NamedTuple):
    op: Any
    run: Callable[..., Any]
    composite: Callable[..., Any] | None
    names: tuple[str, ...]
    is_random: bool
    is_view: bool
    is_lift: bool  # announces a tensor that was made from Python data
    gives_indices: bool  # of a sparse tensor, whose place is kept with its values
    is_mutable: bool
    is_foreach: bool  # many operators in one: each item of its lists goes with the same item of the others
    names_device: bool


@functools.cache
def facts_of(op: Any) -> Facts:
    schema = _torch.schema(op)
    names = tuple(argument.name for argument in schema.arguments)
    return Facts(
        op,
        _torch.kernel(op),
        _torch.composite_kernel(op),
        names,
        is_random=torch.Tag.nondeterministic_seeded in op.tags or "generator" in names,
        is_view=op.is_view,
        is_lift=op is torch.ops.aten.lift_fresh.default,
        gives_indices=schema.name.endswith("indices"),
        is_mutable=schema.is_mutable,
        is_foreach=schema.name.startswith("aten::_foreach_"),
        names_device="device" in names,
    )


class Operators(modes.OperatorMode):
    def __init__(self, machine: Machine, generators: Generators, calls: Any, card_kernels: dict[Any, Any]) -> None:
        super().__init__()
        self._machine = machine
        self._generators = generators
        self._calls = calls
        self._card_kernels = card_kernels

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        machine, kwargs = self._machine, kwargs or {}
        if not machine.is_on or (types and _torch.is_faking()):  # a thread may outlive the simulation
            return op(*args, **kwargs)
        facts = facts_of(op)
        if machine.order.due:
            machine.order.catch_up()
        composite = None if self._card_kernels and op in FUSED_ON_CARDS else facts.composite
        if op is _CONVOLUTION and torch.jit.is_tracing():
            composite = modes.traced_convolution
        if types and (composite is None or any(each.is_nested for each in tensors_in(args))):
            return self._to_subclass(op, types, args, kwargs)
        with modes.no_function_modes():
            # These arrive whole under inference_mode.
            if composite is not None:
                spelled = functools.partial(self._card_kernels.get(op, composite), *args, **kwargs)
                with modes.resumed_autocast():
                    return modes.in_operator_mode(self, spelled)
            if facts.is_lift and (call := machine.thread.call) is not None and call.target is None:
                self._place([modes.storage_of(args[0])], None)
            if facts.is_view and not facts.is_lift:
                view = facts.run(*args, **kwargs)
                if facts.gives_indices or getattr(view, "is_sparse", False):  # its transpose is a copy
                    machine.put(modes.storage_of(view), machine.place_of(args[0]))
                return view
            if machine.graph is not None and (graph := machine.capturing()) is not None and not facts.is_lift:
                return graph.operator(op, args, kwargs, functools.partial(self._run, facts), self._generators.defaults)
            if machine.observer is not None:
                return machine.observer.operator(op, args, kwargs, lambda: self._run(facts, args, kwargs))
            result = self._run(facts, args, kwargs)
            if machine.races is not None or machine.order.host_waits is not None:
                note_launch(machine, op, args, kwargs, result)
            return result

    def pass_down(self, mode: modes.OperatorMode, op: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a subclass's or a composite operator for a mode above this one, which sees the operators within."""
        composite = facts_of(op).composite
        if composite is None or op in FUSED_ON_CARDS:
            return self._to_subclass(op, types, args, kwargs, mode)
        with modes.no_function_modes(), modes.resumed_autocast():
            spelled = functools.partial(self._card_kernels.get(op, composite), *args, **kwargs)
            return modes.in_operator_mode(mode, spelled)

    def _to_subclass(
        self, op: Any, types: Any, args: Any, kwargs: dict[str, Any], mode: modes.OperatorMode | None = None
    ) -> Any:
        """A wrapper such as the split tensor lies above the cards: its own code sees them, and obeys their rules."""
        machine, call = self._machine, self._machine.thread.call
        if getattr(kwargs.get("device"), "type", None) == "cpu":
            named = None if call is None else call.target
            place = machine.place_of(tensors_in(args)[0]) if named is None else named
            kwargs = {**kwargs, "device": machine.devices[place]}
        ask = functools.partial(self._ask_subclasses, op, types, args, kwargs)
        with _torch.with_function_modes():  # a composite operator under inference_mode has turned them off
            return self._calls.in_callback(functools.partial(modes.in_operator_mode, mode or self, ask))

    def _ask_subclasses(self, op: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for kind in types:
            if (result := kind.__torch_dispatch__(op, types, args, kwargs)) is not NotImplemented:
                for each in tensors_in([result])[:1]:  # its parts may have ended on another card
                    self._machine.thread.last_place = self._machine.place_of(each)
                return result
        return NotImplemented

    def _run(self, facts: Facts, args: Any, kwargs: dict[str, Any]) -> Any:
        machine, call = self._machine, self._machine.thread.call
        if facts.is_lift:
            return facts.run(*args)
        if facts.is_foreach:
            return self._run_each(facts, args, kwargs)
        storages = list(map(modes.storage_of, tensors_in((*args, *kwargs.values()) if kwargs else args)))
        place = self._common_place(facts, args, kwargs, storages)
        if facts.names_device and call is not None and call.target is not None:
            place = call.target
        if place is not None:
            machine.thread.last_place = place
        if facts.is_random:
            result = self._generators.draw(place, functools.partial(self._compute, facts, place=place), args, kwargs)
        else:
            result = self._compute(facts, args, kwargs, place)
        if place != CPU:
            made = [result] if isinstance(result, Tensor) else tensors_in([result])
            self._place_results(facts, made, storages, place)
        return result

    def _run_each(self, facts: Facts, args: Any, kwargs: dict[str, Any]) -> Any:
        places = []
        for item in range(len(args[0])):
            row = [each[item] if isinstance(each, list | tuple) and item < len(each) else each for each in args]
            places.append(self._common_place(facts, row, kwargs, list(map(modes.storage_of, tensors_in(row)))))
        results = self._compute(facts, args, kwargs, places[0] if places else CPU)
        for result, place in zip(results or (), places, strict=False):
            self._place([modes.storage_of(result)], place)
        return results

    def _common_place(self, facts: Facts, args: Any, kwargs: dict[str, Any], storages: list[Any]) -> int | None:
        """Where the operator runs, or None if nothing says."""
        key = self._machine.key
        places, any_is_loose = set(), False
        for storage in storages:
            tag = getattr(storage, key, None)
            if tag is None:
                places.add(CPU)
            elif tag.is_loose:
                any_is_loose = True
            else:
                places.add(tag.place)
        if len(places) > 1:
            return self._place_of_mixed(facts, args, kwargs)
        if not places or (any_is_loose and CPU in places):
            return None
        return places.pop()

    def _place_of_mixed(self, facts: Facts, args: Any, kwargs: dict[str, Any]) -> int:
        machine = self._machine
        operands = [
            mixing.Operand(name, tensor, machine.place_of(tensor))
            for name, value in [*zip(facts.names, args, strict=False), *kwargs.items()]
            for tensor in tensors_in([value])
            if not machine.is_loose(modes.storage_of(tensor))
        ]
        cards = [each.place for each in operands if each.place != CPU]
        # Autograd's own formulas move gradients with `.to`, which C++ takes for a no-op. They are never at fault.
        is_formula = machine.thread.call is None and _torch.backward_id() >= 0
        if not is_formula and (mismatch := mixing.mismatch(facts.op, operands)) is not None:
            machine.refuse(RuntimeError(mismatch.message), [each.tensor for each in mismatch.operands])
            return machine.thread.card if machine.thread.card in cards else cards[0]
        return cards[0]

    def _compute(self, facts: Facts, args: Any, kwargs: dict[str, Any], place: int | None) -> Any:
        try:
            return self._machine.compute(facts.op, args, kwargs, place)
        except (RuntimeError, NotImplementedError) as error:
            lacks_kernel = "with arguments from the 'CPU' backend" in str(error) or "no kernel" in str(error).lower()
            lacks_half = any(f"not implemented for '{name}'" in str(error) for name in ("Half", "BFloat16"))
            if place == CPU or not (lacks_kernel or lacks_half):
                raise
            halves = [each.dtype for each in tensors_in(args) if each.dtype in _HALVES]
            if lacks_kernel or facts.is_mutable or not halves:
                self._machine.cannot_simulate(facts.op.name(), "it has no kernel for the CPU")
        # Cards have half-precision kernels that the CPU lacks. Most compute in float32 anyway.
        wide = _torch.tree_map_only(Tensor, lambda x: x.float() if x.dtype in _HALVES else x, args)
        result = facts.run(*wide, **kwargs)
        return _torch.tree_map_only(Tensor, lambda x: x.to(halves[0]) if x.dtype is torch.float32 else x, result)

    def _place_results(self, facts: Facts, made: Sequence[Tensor], given: list[Any], place: int | None) -> None:
        machine = self._machine
        storages = list(map(modes.storage_of, made))
        if facts.is_mutable and place is not None:
            for storage in storages:
                tag = getattr(storage, machine.key, None)
                has_grown = tag is not None and tag.holds_memory and tag.nbytes < storage.nbytes()  # by `out=`
                if tag is not None and (tag.is_loose or has_grown):
                    machine.put(storage, place if tag.is_loose else tag.place)
        if facts.op.overloadpacket is not torch.ops.aten.set_:
            self._place([each for each in storages if not any(each is other for other in given)], place)

    def _place(self, storages: list[Any], place: int | None) -> None:
        machine, thread = self._machine, self._machine.thread
        for storage in storages:
            machine.put(storage, thread.last_place if place is None else place, is_loose=place is None)
        if place is None and thread.call is not None:
            thread.call.loose += storages
