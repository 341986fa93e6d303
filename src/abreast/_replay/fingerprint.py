"""Dynamo has faults that nobody has listed. So its graph must run the same operators as the real Python does.

Each stretch of memory gets a hash of how it came to be: the operator, its numbers, and the hashes of its tensors. That
needs no values, so it waits for no card, and it does not depend on the order of operators that are independent.
"""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.order import ORDER
from abreast._base.simulated import Simulated
from abreast._base.trees import tensors_in
from abreast._comm.followers import Followers
from abreast._comm.parcels import checksum, parcel_of
from abreast._ops.operators import Operator, aten, operator_of
from abreast._ops.repeatable import repeatable
from abreast._replay.watching import has_subclasses, spelled_out, touches_no_values, written_by
from abreast._split.repeats import run_repeated
from abreast._split.tensor import is_split
from abreast._torch import modes
from abreast._torch.holders import StorageName, name_of_storage
from abreast._torch.virtual_cards import on_cards


class Fingerprint(NamedTuple):
    memories: frozenset[int]  # the last hash of each that was made
    returned_memories: frozenset[int]
    returned: frozenset[int]  # the hashes of the tensors that were returned, with their windows
    written: dict[int, int]  # the last hash of each input that was written, by its place
    reads: frozenset[int]  # of the tensors whose values Python has read, with those values
    draws: int
    writes_elsewhere: bool  # to memory that is no input, and that it has not made

    def agrees_with(self, python: "Fingerprint") -> bool:
        """Whether this graph does what the real Python did. It also returns what Python has only stored."""
        has_results = python.returned <= self.returned and self.returned_memories <= python.memories
        return has_results and (self.written, self.draws) == (python.written, python.draws)


@dataclass
class _Memory:
    history: int
    start: int = 0  # an input's offset, which differs from call to call
    is_known: bool = True


class Fingerprinting(modes.OperatorMode):
    """It sees a call's own operators, on whole and split tensors, and not those into which plans turn them."""

    def __init__(self, inputs: Sequence[Any], followers: Followers | None) -> None:
        super().__init__()
        self._followers = followers
        self._inputs = {
            at: (each, _Memory(hash(("input", at)), int(each.storage_offset())))
            for at, each in enumerate(inputs)
            if isinstance(each, Tensor)
        }
        # Two inputs may share their storage. So these and their views are known by identity, and all else by storage.
        self._of_inputs = {id(tensor): (tensor, memory) for tensor, memory in self._inputs.values()}
        self._of_storages: dict[StorageName, _Memory] = {
            name_of_storage(tensor): memory for tensor, memory in self._inputs.values()
        }
        self._reads: set[int] = set()
        self._draws = 0
        self._writes_elsewhere = False

    def active(self) -> AbstractContextManager[None]:
        return modes.operator_mode(self)

    def fingerprint(self, returned: Any) -> Fingerprint:
        results = [each for each in _torch.tree_leaves(returned) if isinstance(each, Tensor)]
        made = [each for each in results if id(each) not in self._of_inputs]
        return Fingerprint(
            frozenset(each.history for each in self._of_storages.values()),
            frozenset(self._memory_of(each).history for each in made),
            frozenset(hash(self._described(each)) for each in made),
            {at: memory.history for at, (_, memory) in self._inputs.items() if memory.history != hash(("input", at))},
            frozenset(self._reads),
            self._draws,
            self._writes_elsewhere,
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = operator_of(op), kwargs or {}
        if operator.composite_kernel is not None:
            return spelled_out(self, operator, types, args, kwargs)
        result = self._run(operator, types, args, kwargs)
        with modes.no_function_modes():
            self._note(operator, args, kwargs, result)
        return result

    def _run(self, operator: Operator, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Followers repeat no operator that a dispatch mode is yet to see, so this one has them do it."""
        is_virtual_move = Simulated.current is not None and "device" in kwargs
        if has_subclasses(types) or self._followers is None or operator.op not in repeatable() or is_virtual_move:
            return operator.op(*args, **kwargs)
        with ORDER:
            return on_cards(run_repeated, self._followers, operator, [*args, *kwargs.values()], list(kwargs))

    def _note(self, operator: Operator, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        results = tensors_in([result])
        if touches_no_values(operator):
            if args and id(args[0]) in self._of_inputs:
                self._of_inputs |= {id(each): (each, self._of_inputs[id(args[0])][1]) for each in results}
            return
        if operator.packet is aten.lift_fresh:
            is_plain = _torch.plain_storage(result) is not None
            call = hash((result.shape, result.dtype, is_plain and on_cards(_checksum_of, result)))
        else:
            options = {name: value for name, value in kwargs.items() if name != "pin_memory"}
            call = hash((operator.op, torch.is_grad_enabled(), self._described([args, sorted(options.items())])))
        if torch.Tag.nondeterministic_seeded in operator.op.tags:
            call = self._draws = hash((call, self._draws))
        if operator.gives_python_value:
            self._reads.add(hash((call, repr(result))))

        for at, tensor in enumerate(written_by(operator, args, kwargs)):
            memory = self._memory_of(tensor)
            memory.history = hash((call, "written", at))
            memory.is_known |= operator.packet is aten.copy_ and is_split(tensor)  # this is how an input is cut
            self._writes_elsewhere |= not memory.is_known
        for at, tensor in enumerate(results):
            self._of_storages.setdefault(name_of_storage(tensor), _Memory(hash((call, at))))

    def _memory_of(self, tensor: Tensor) -> _Memory:
        if (known := self._of_inputs.get(id(tensor))) is not None:
            return known[1]
        return self._of_storages.setdefault(name_of_storage(tensor), _Memory(0, is_known=False))

    def _described(self, value: Any) -> Hashable:
        if isinstance(value, list | tuple):
            return tuple(map(self._described, value))
        if not isinstance(value, Tensor):
            return repr(value)  # by which 1 differs from 1.0, and -1 from -2 in its hash
        if name_of_storage(value) is None:
            return value.layout
        memory, is_tracked = self._memory_of(value), value.requires_grad and torch.is_grad_enabled()
        strides = tuple(step for length, step in zip(value.shape, value.stride(), strict=True) if length > 1)
        return memory.history, value.shape, strides, value.storage_offset() - memory.start, value.dtype, is_tracked


def _checksum_of(literal: Tensor) -> int:
    return checksum(parcel_of(literal).memory)
