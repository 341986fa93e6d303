"""When recorded calls are run: when the script reads a value, and when backward ends."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.order import ORDER
from abreast._fit.deferred_tensor import DeferredTensor, settled
from abreast._fit.graph import Graph, NoRoom
from abreast._fit.memory_accounting import MemoryAccount
from abreast._fit.outcome import Choice
from abreast._fit.step_tally import StepTally
from abreast._fit.values import Value
from abreast._ops.operators import Operator, aten
from abreast._split.set_aside import SetAside
from abreast._torch import deferring

_SMALL_SHARE = 1 / 16  # of the budget, which the script's own results may take
_LARGE_SHARE = 1 / 4


class Owner(Protocol):
    def is_in_backward(self) -> bool: ...

    def backward_ends(self, keeps_graph: bool) -> None:
        """Its gradients have yet to be computed."""

    def searching(self) -> None: ...

    def step_ended(self, steps: "Steps", choice: Choice, has_backward: bool) -> None: ...

    def refuse(self, steps: "Steps", choice: Choice) -> NoReturn:
        """The choice has the least that a step needs."""


class Steps(Graph):
    def __init__(self, room: MemoryAccount, owner: Owner) -> None:
        super().__init__(room)
        self.is_in_backward, self._owner = owner.is_in_backward, owner
        self._backwards: set[int] = set()
        self._leaves: dict[int, Tensor] = {}
        self._set_aside = SetAside()

    def read(self, values: Sequence[Value], spare: int = 0, *, is_for_effects: bool = False) -> None:
        if any(value.memory is None for value in values) or self.held_bytes() + spare > self.room.aim:
            # The gradients so far need what backward has let go of, and will never be cheaper.
            in_backward = self.is_in_backward() and not is_for_effects
            self._compute_one_of([[*values, *(self._gradients() if in_backward else ())]], spare)

    def searching(self) -> None:
        self._owner.searching()

    def _gradients(self) -> list[Value]:
        return [value for value in self.live_values() if value.node is not None and value.node.is_gradient]

    def _compute_one_of(self, options: Sequence[Sequence[Value]], spare: int) -> None:
        for required in options:
            try:
                return self.compute(required, spare)
            except NoRoom as error:
                search, room, held = error.search, error.room, error.held
        self._give_up(held + search.least_room(room), held + search.plain.peak)

    def _give_up(self, least: int, plain_peak: int) -> NoReturn:
        room = self.room
        least = max(least, room.needs.lasting_bytes + room.needs.temporary_bytes)
        self.tally = StepTally()
        self._owner.refuse(self, Choice(room.budget, max(plain_peak, least), room.budget_for(least), fits=False))

    def in_backward(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
        """Notices backward's progress. Returns the operator's result if it has dealt with it."""
        if torch.is_grad_enabled():  # a recomputation, or a gradient that is itself to be differentiated
            return None
        if (number := _torch.backward_id()) not in self._backwards:
            self._backwards.add(number)
            keeps_graph = deferring.keeps_graph()
            _torch.at_end_of_backward(lambda: self._end_backward(number, keeps_graph))
        if type(node := _torch.running_node()) is not _torch.AccumulateGrad:
            return None
        leaf = self._leaves[id(node.variable)] = node.variable
        is_set_aside = operator.op is aten.add_.Tensor and not kwargs and self._set_aside.add(leaf, *args) is not None
        return args[0] if is_set_aside else None

    def _end_backward(self, number: int, keeps_graph: bool) -> None:
        with ORDER:
            self._backwards.discard(number)
            if _torch.running_node() is not None and self._backwards:  # it ran inside another, as a checkpoint's can
                return
            self._backwards.clear()
            self._owner.backward_ends(keeps_graph)
            self.finish_backward(keeps_graph)

    def finish_backward(self, keeps_graph: bool) -> None:
        leaves, set_aside, self._leaves, self._set_aside = self._leaves, self._set_aside, {}, SetAside()
        try:
            self._finish(self._gradients(), settles_all=not keeps_graph)
        except Exception:  # on one device, a step whose forward fails has no backward
            for leaf in leaves.values():
                leaf.grad = set_aside.behind(leaf) if isinstance(leaf.grad, DeferredTensor) else leaf.grad
            raise
        for leaf in leaves.values():
            if isinstance(gradient := leaf.grad, DeferredTensor) and not gradient.requires_grad:
                set_aside.make_plain(leaf, settled(gradient).detach())
        del leaves, set_aside
        gradient = None
        self._check_optimizer()
        self._end(has_backward=True)

    def end_inference(self, outputs: Sequence[Tensor]) -> None:
        """No backward will follow these results of a model. Large ones, such as logits, may never be needed whole."""
        cells = [each.deferred_cell for each in outputs if isinstance(each, DeferredTensor)]
        cells = [cell for cell in cells if cell.graph is self and not cell.is_settled]
        self.held_bytes()  # so that the budget is known
        cells = [cell for cell in cells if not 0 < self.room.aim * _LARGE_SHARE < cell.nbytes]
        self._compute_one_of([[cell.value for cell in cells if cell.value is not None]], 0)
        for cell in dict.fromkeys(cells):
            self.settle(cell)
        if not self.cells.listed():
            self._end(has_backward=False)

    def _finish(self, gradients: list[Value], *, settles_all: bool) -> None:
        """What the script still holds is computed too, unless it is larger than the weights that it would need.

        Such a value stays recorded, and the optimizer's step then leaves it a copy of the old weights.
        """
        self.held_bytes()  # so that the budget is known
        allowance = self.room.aim * _SMALL_SHARE + self.root_bytes() * settles_all
        others = sorted(
            set(self.live_values()).difference(gradients),
            key=lambda value: (value.nbytes, value.node and value.node.serial),
        )
        small = [value for value in others if (allowance := allowance - value.nbytes) >= 0]
        tiny = [value for value in small if value.nbytes <= self.room.aim * _SMALL_SHARE**3]
        options = [[*gradients, *small], *[[*gradients, *tiny]] * (len(tiny) < len(small))]
        self._compute_one_of(options, self.room.needs.temporary_bytes)
        rest = [each for each in others if each.memory is None] if settles_all and self.tally.is_plain else []
        if rest and self.held_bytes() + 2 * sum(each.nbytes for each in rest) < self.room.aim:
            self._compute_one_of([rest], 0)
        settles_all &= all(value.memory is not None for value in others)
        chosen = {*gradients, *small}
        cells = [
            cell
            for cell in self.cells.listed()
            if cell.value is not None
            and cell.value.memory is not None
            and (settles_all or cell.value in chosen or cell.value.node is None)
        ]
        for values in (chosen, gradients, others, small, tiny, rest, options):
            values.clear()
        for cell in cells:
            self.settle(cell)

    def _check_optimizer(self) -> None:
        room = self.room
        if room.needs.future_state_bytes:
            room.look_again(surely=True)
        if room.paged is not None:
            room.make_room(self.held_bytes() + room.paged.step_working_bytes + room.needs.temporary_bytes)
        stale = min(self.root_bytes(), room.needs.weight_bytes)
        needed = self.held_bytes() + room.needs.temporary_bytes + stale
        self.tally.add_peak(needed)
        if room.needs.future_state_bytes and needed > room.budget:
            self._give_up(needed, self.tally.plain_peak)

    def _end(self, *, has_backward: bool) -> None:
        tally, self.tally = self.tally, StepTally()
        self._owner.step_ended(self, tally.choice(self.room.budget), has_backward)
