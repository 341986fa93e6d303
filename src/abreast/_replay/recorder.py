"""Each device writes its own program, by noting what it does while the ordinary plans run a call's graph.

So no plan has a second implementation, and a replay runs the very kernels that the ordinary path would.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.geometry import Window, reach_of
from abreast._base.patching import around, patched, wrapped
from abreast._base.simulated import Simulated
from abreast._base.trees import mapped, tensors_in
from abreast._comm.parcels import bytes_of, is_lazy
from abreast._comm.recording import TransferRecorder
from abreast._ops.generators import default_generator
from abreast._ops.operators import OWN_NAMESPACES, Operator, aten, operator_of
from abreast._replay.draws import CardState, drawing_on_cpu
from abreast._replay.program import Collective, Notes, Step, Unrecordable, View, Wait
from abreast._replay.watching import has_subclasses, spelled_out, touches_no_values, written_by
from abreast._torch import modes
from abreast._torch.holders import StorageName, name_of_storage
from abreast._torch.virtual_cards import on_cards

_COPIES = (aten._to_copy, aten.copy_)
_clone = _torch.kernel(aten.clone.default)


class Recorder(modes.OperatorMode, TransferRecorder):
    """It never raises within an operator, which would leave the devices out of step. `finish` does."""

    def __init__(self, home: torch.device, card_state: CardState | None) -> None:
        super().__init__()
        self.precision = 0.0  # the share by which two runs may differ, given the coarsest type of any result
        self._home, self._card_state = home, card_state
        self._slots: dict[StorageName, int] = {}
        self._count = 0
        self._as_made: dict[int, tuple[torch.dtype, Window]] = {}
        self._constants: set[int] = set()
        self._made_by_card: set[int] = set()  # and lying on the CPU, as the seeds of fused attention do
        self._cpu_states: dict[bytes, Tensor] = {}
        self._first_cpu_state: Tensor | None = None
        self._share_state: Callable[[Tensor], object] = len
        self._inputs: list[int] = []
        self._steps: list[Step] = []
        self._collectives: list[_NotedWork] = []
        self._failure: str | None = None
        self._is_paused = False

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(patched(TransferRecorder, current=self))
            stack.enter_context(wrapped(Tensor, tolist=around(self._reading), numpy=around(self._reading)))
            stack.enter_context(modes.operator_mode(self))
            yield

    def paused(self) -> Any:
        return patched(self, _is_paused=True)

    def declare(self, inputs: Sequence[Tensor]) -> None:
        """Add to the inputs of the half that is being recorded. Those that share their memory share a slot."""
        for name in map(name_of_storage, inputs):
            if self._slots.get(name) not in self._inputs:
                self._slots[name] = self._new_slot()
            self._inputs.append(self._slots[name])

    def finish(self, results: Sequence[Tensor]) -> Notes:
        """End a half."""
        for work in self._collectives:  # a CUDA graph must end with every stream joined
            work.note_wait()
        notes = Notes(self._inputs, self._steps, list(map(self._view, results)))
        self._inputs, self._steps, self._collectives = [], [], []
        if self._failure is not None:
            raise Unrecordable(self._failure)
        return notes

    def start_from(self, cpu_state: Tensor, share: Callable[[Tensor], object]) -> None:
        """On the lead: the first state of the CPU's generator, and how to send the followers one."""
        self._first_cpu_state, self._share_state = self.learn_cpu_state(cpu_state), share

    def has_used_cpu_generator(self) -> bool:
        """If so, its first state becomes the forward's last input."""
        if (slot := self._slots.get(name_of_storage(self._first_cpu_state))) is not None:  # type: ignore[arg-type]
            self._inputs.append(slot)
        return slot is not None

    def cpu_state(self) -> Tensor:
        """The tensor that holds the present state of the CPU's generator in a replay too."""
        state = torch.default_generator.get_state()
        return self._cpu_states.get(bytes(bytes_of(state)), state)

    def learn_cpu_state(self, state: Tensor) -> Tensor:
        self._cpu_states[bytes(bytes_of(state))] = state
        return state

    def share_cpu_generator(self) -> None:
        self._share_state(self.cpu_state())

    def is_constant(self, tensor: Tensor) -> bool:
        return self._slots.get(name_of_storage(tensor)) in self._constants

    def watching(self, group: Any) -> Any:
        return _NotedGroup(self, group)

    def call_in_place(self, function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        view = self._view(tensor)
        self._steps.append(Step(function, [view], written=[view.slot]))
        with self.paused():
            return function(tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = operator_of(op), kwargs or {}
        if self._is_paused:
            return op(*args, **kwargs)
        if operator.composite_kernel is not None:
            return spelled_out(self, operator, types, args, kwargs)
        if has_subclasses(types):  # the plans run first, and their operators come back here
            simulated = Simulated.current
            return NotImplemented if simulated is None else simulated.pass_down(self, op, types, args, kwargs)
        if touches_no_values(operator):
            return op(*args, **kwargs)

        may_draw = torch.Tag.nondeterministic_seeded in op.tags
        before = (self.cpu_state(), self._card_offset()) if may_draw else None
        sizes = _sizes_of(written_by(operator, args, kwargs))
        result = op(*args, **kwargs)
        try:
            on_cards(self._note, operator, args, kwargs, result, before, sizes)
        except Unrecordable as why:
            self._failure = self._failure or str(why)
        return result

    def _note(self, operator: Operator, args: Any, kwargs: Any, result: Any, before: Any, sizes: list[int]) -> None:
        given, results = tensors_in([*args, *kwargs.values()]), tensors_in([result])
        if any(each.is_meta for each in (*given, *results)):  # plans work out views on these
            return
        if any(name_of_storage(each) is None or is_lazy(each) or each.is_quantized for each in (*given, *results)):
            raise Unrecordable(f"{operator.name} meets a sparse, nested or conjugated tensor")
        if operator.op.namespace not in OWN_NAMESPACES:
            raise Unrecordable(f"{operator.name} is not one of torch's own operators")
        if operator.packet is aten.lift_fresh:
            return self._note_literal(result)

        is_constant = all(map(self.is_constant, given)) or operator.reads_no_values
        if _reads_values(operator, args, kwargs):
            if not is_constant:
                raise Unrecordable(f"the host must read values for {operator.name}")
            for each in results:
                self._note_literal(each)
            return

        written = written_by(operator, args, kwargs)
        if sizes != _sizes_of(written):
            raise Unrecordable(f"{operator.name} resizes a tensor")
        step = self._step_for(operator, args, kwargs, given, results)
        step.written = [self._view(each).slot for each in written]
        step.made = [None if name_of_storage(each) in self._slots else self._add(each) for each in results]
        step.op, step.made_as = operator.op, list(map(self._view, results))
        step.gives_one = isinstance(result, Tensor) and step.made[0] is not None
        step.is_kept = not results and not written  # as an assertion is
        if before is not None and self._note_draw(step, *before):
            is_constant = False
        changed = {slot for slot in (*step.made, *step.written) if slot is not None}
        if is_constant:
            self._constants |= changed
        else:
            self._constants -= changed
        if not step.is_on_host:
            self._made_by_card |= {slot for slot, each in zip(step.made, results, strict=False) if slot and each.is_cpu}
        self._steps.append(step)

    def _step_for(self, operator: Operator, args: Any, kwargs: Any, given: list[Tensor], results: list[Tensor]) -> Step:
        """On a card, constants that lie on the CPU are written into the step, since a CUDA graph cannot read them."""
        card = next((each.device for each in (*results, *given) if each.is_cuda), None)
        is_copy = operator.packet in _COPIES
        is_on_host = card is None or (is_copy and results[0].is_cpu)
        if card is not None and card != self._home:
            raise Unrecordable("it uses a second card")

        def argument(tensor: Tensor) -> Any:
            nonlocal is_on_host
            if is_on_host or tensor.is_cuda:
                return self._view(tensor)
            if self.is_constant(tensor):
                return tensor.detach().to(card) if is_copy or tensor.dim() else tensor.detach().clone()
            is_on_host = self._view(tensor).slot not in self._made_by_card
            return self._view(tensor)

        keywords = {name: mapped(value, Tensor, argument) for name, value in kwargs.items()}
        if keywords.get("device") is not None and results:  # on virtual cards, C++ knows only the CPU
            keywords["device"] = results[0].device
        positional = mapped(list(args), Tensor, argument)
        return Step(operator.kernel, positional, keywords, is_on_host=is_on_host)

    def _note_literal(self, tensor: Tensor) -> None:
        """For values that no operator has made, and that are the same in every replay."""
        slot, length = self._add(tensor), tensor.untyped_storage().nbytes() // tensor.itemsize
        values = tensor.detach().as_strided((length,), (1,), 0).clone()
        self._as_made[slot] = tensor.dtype, Window((length,), (1,))
        self._constants.add(slot)
        self._steps.append(Step(_clone, [values], made=[slot], gives_one=True, is_on_host=tensor.is_cpu))

    def _note_draw(self, step: Step, cpu_state: Tensor, offset: int | None) -> bool:
        """Returns whether the operator has drawn."""
        if offset is not None and (after := self._card_offset()) != offset:
            assert after is not None
            step.offsets = offset, after
            return True
        if bytes_of(state := torch.default_generator.get_state()) == bytes_of(cpu_state):
            return False
        assert callable(step.call)
        step.call, step.args = functools.partial(drawing_on_cpu, step.call), [self._view(cpu_state), *step.args]
        step.made, step.gives_one = [*step.made, self._add(self.learn_cpu_state(state))], False
        step.is_on_host = True
        return True

    def _card_offset(self) -> int | None:
        if self._card_state is None:
            return None
        return default_generator(self._home).get_offset() - self._card_state.offset

    def note_collective(self, group: Any, method: str, /, *args: Any) -> Any:
        work = getattr(group, method)(*args)
        views = on_cards(mapped, list(args), Tensor, self._view)
        is_on_streams = not isinstance(group, torch.distributed.ProcessGroupGloo)
        step = Step(Collective(method, is_on_streams), views, is_kept=True, is_on_host=not is_on_streams)
        self._constants -= step.read
        self._steps.append(step)
        wait = Step(Wait(len(self._collectives), is_on_streams), views, is_kept=True)
        self._collectives.append(noted := _NotedWork(work, functools.partial(self._steps.append, wait)))
        if work is None:  # it has run on the current stream
            noted.note_wait()
        return work and noted

    def _reading(self, stock: Callable[..., Any], tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """These read a tensor's memory with no operator."""
        slot = self._slots.get(name_of_storage(tensor))
        if slot is not None and slot not in self._constants:
            self._failure = self._failure or "its work is divided by the values of an index or a mask"
        return stock(tensor, *args, **kwargs)

    def _new_slot(self) -> int:
        self._count += 1
        return self._count

    def _add(self, tensor: Tensor) -> int:
        slot = self._slots[name_of_storage(tensor)] = self._new_slot()
        self._as_made[slot] = tensor.dtype, Window.of(tensor)
        if tensor.is_floating_point() or tensor.is_complex():
            self.precision = max(self.precision, torch.finfo(tensor.dtype).eps ** 0.5)
        return slot

    def _view(self, tensor: Tensor) -> View:
        """A tensor that was never seen gets a slot that nothing fills, which matters only if its reader is needed."""
        name, window = name_of_storage(tensor), Window.of(tensor)
        slot = self._slots.get(name) or self._slots.setdefault(name, self._new_slot())
        return View(slot, tensor.dtype, window, tensor.device, self._as_made.get(slot) == (tensor.dtype, window))


def memory_of(tensor: Tensor) -> Tensor:
    """A flat view from a tensor's first element to its last."""
    return tensor.as_strided((reach_of(Window.of(tensor)),), (1,))


def _sizes_of(tensors: Sequence[Tensor]) -> list[int]:
    return [storage.nbytes() for storage in map(_torch.plain_storage, tensors) if storage is not None]


def _reads_values(operator: Operator, args: Any, kwargs: Any) -> bool:
    if operator.op is aten.index.Tensor:
        return any(each.dtype in (torch.bool, torch.uint8) for each in tensors_in(args[1]))
    is_sized = kwargs.get("output_size") is not None
    return operator.gives_python_value or (operator.shape_depends_on_values and not is_sized)


class _NotedGroup:
    def __init__(self, recorder: Recorder, group: Any) -> None:
        self._recorder, self._group = recorder, group

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._recorder.note_collective, self._group, method)


class _NotedWork:
    def __init__(self, work: Any, note_wait: Callable[[], None]) -> None:
        self._work, self._note_wait = work, [note_wait]

    def is_completed(self) -> bool:
        return self._work is None or bool(self._work.is_completed())

    def wait(self, *timeout: Any) -> None:
        if self._work is not None:
            self._work.wait(*timeout)
        self._work = None  # or the recorder would keep its tensors
        self.note_wait()

    def note_wait(self) -> None:
        while self._note_wait:
            self._note_wait.pop()()
