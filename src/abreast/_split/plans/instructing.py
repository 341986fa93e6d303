"""The followers' side of a call that is split by rows: their routine, and what they are given for each call."""

import functools
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

from abreast._base.geometry import without_repeats
from abreast._comm.foreign_kernels import foreign_kernel
from abreast._comm.instructions import Remote
from abreast._comm.mirrors import Source
from abreast._ops.operators import OWN_NAMESPACES
from abreast._split.layout import Element
from abreast._split.plans.draws import Masks
from abreast._split.plans.operands import Operand, Place, Signature
from abreast._split.plans.routines import (
    Blank,
    CutArguments,
    OperatorRoutine,
    Rows,
    Step,
    cut_rows,
    own_length,
)
from abreast._split.plans.stand_ins import STAND_IN_ROWS
from abreast._split.plans.takes import Need, why_gathered
from abreast._split.tensor import values

_MOST_MIRRORED_FOR_ROWS = 128  # elements, up to which one message for all followers beats one for each


class NotSent(Exception):
    """The followers cannot run someone else's operator."""


class Instructor:
    def __init__(
        self,
        signature: Signature,
        needs: Mapping[Operand, Need],
        cut: CutArguments,
        written: Sequence[Place],
        masks: Masks | None,
    ) -> None:
        followers, operator = signature.session.devices.followers, signature.operator
        assert followers is not None
        self._signature, self._followers, self._cut, self._written = signature, followers, cut, written
        self._masks = masks
        self._is_foreign = operator.op.namespace not in OWN_NAMESPACES
        self._gives: list[tuple[Place, Callable[[Any], Any]]] = []
        self._takes: list[tuple[Place, Step]] = []
        self.dealt: list[tuple[Place, Callable[[Any], Remote]]] = []
        for operand, need in needs.items():
            give, take = self._handover(operand, need)
            self._gives += [(operand.place, give)] if give else []
            self._takes += [(operand.place, take)] if take else []
        self._takes += [(place, functools.partial(own_length, axis, cut.cut)) for place, axis in cut.sizes]
        self._expect([])

    def _handover(self, operand: Operand, need: Need) -> tuple[Callable[[Any], Any] | None, Step | None]:
        """What the lead sends for an argument, and what a follower makes of that."""
        why = why_gathered(operand, need, self._signature)
        whole = None if operand.layout is None else functools.partial(values, why=why)
        if need in (Need.OWN, Need.PART):
            assert operand.layout is not None
            return _remote_of, Rows(operand.layout).of_part if need is Need.PART else None
        if need in (Need.SHAPE, Need.ONCE):
            blank = Blank(Element(operand.dtype, operand.device), operand.shape, operand.stride)
            return _nothing, blank.empty if need is Need.SHAPE else blank.zeros
        if need is Need.WHOLE:
            return whole, None
        axis = self._cut.operands[operand]
        rows = functools.partial(cut_rows, axis, self._cut.cut)
        is_small = prod(without_repeats(operand.shape, operand.stride)) <= _MOST_MIRRORED_FOR_ROWS
        if is_small or not operand.stride[axis] or operand.device.type == "meta":
            return whole, rows
        followers, cut, thread = self._followers, self._cut.cut, self._signature.session.thread
        is_mask, kernel = operand.name in ("attn_bias", "attn_mask"), self._signature.operator.name

        def deal(tensor: Any) -> Remote:
            whole, others = values(tensor, why), range(1, followers.count)
            source = Source(thread.attention_mask, kernel) if is_mask and thread.attention_mask is not None else None
            return followers.deal_once(whole, (axis, cut), lambda: [rows(whole, device) for device in others], source)

        self.dealt.append((operand.place, deal))
        return deal, None

    def _expect(self, keeps: Sequence[Step | None]) -> None:
        signature, cut = self._signature, self._cut
        is_small = min(map(cut.cut.rows, range(self._followers.count))) < STAND_IN_ROWS
        operands = {operand._replace(layout=None): axis for operand, axis in cut.operands.items()}
        self._results = sum(keep is not None for keep in keeps)
        self._routine = OperatorRoutine(
            signature.operator.name,
            None if self._is_foreign else signature.operator.op,
            signature.keywords,
            self._takes,
            keeps,
            cut._replace(operands=operands) if is_small else None,
            self._masks,
        )

    def prepare(self) -> Remote | None:
        """Returns the followers' function for someone else's operator. Raises NotSent."""
        if not self._is_foreign:
            return None
        if (function := foreign_kernel(self._followers, self._signature.operator.op, self._signature.home)) is None:
            raise NotSent
        return function

    def run(self, given: Sequence[Any], state: bytes, own: Callable[[], Any] | None) -> tuple[list[Remote], Any]:
        function, row = self.prepare(), list(given)
        for place, give in self._gives:
            place.put(row, give(place.get(given)))
        written = [place.get(given).split_storage for place in self._written] if self._written else ()
        for storage in written:
            storage.copy = None
        remotes = [storage.remote for storage in written]
        # Finding the line costs as much as a kernel, and one with masks has no recipe to spare it that.
        given, names_line = [row, state, function], self._masks is None
        return self._followers.run(self._routine, given, self._results, remotes, own, names_line=names_line)

    def run_first(self, given: Sequence[Any], state: bytes, keeps: Sequence[Step | None]) -> list[Remote]:
        """Once the lead's own kernel has shown what the results are like."""
        self._expect(keeps)
        remotes, _ = self.run(given, state, None)
        if self._is_foreign and remotes and not self._written:
            fault = self._followers.fault_of(remotes[0])
            if fault is not None and fault.kind in ("AttributeError", "ImportError", "ModuleNotFoundError"):
                self.forgive()
                raise NotSent  # it has reached for something that only the script's process has
        return remotes

    def forgive(self) -> None:
        self._followers.stream.forgive()


def _remote_of(tensor: Any) -> Any:
    return tensor.split_storage.remote


def _nothing(tensor: object) -> None:
    return None
