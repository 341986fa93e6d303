"""Running an operator without its data, unless the data is known, small and cheap.

Values that come from the script's data and from no weight are computed, since code branches on masks, lengths and
labels. All others are left unknown.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._base.errors import UsageError
from abreast._base.frames import Line, stack, user_line
from abreast._base.patching import patched
from abreast._base.trees import leaves, tensors_in
from abreast._ops.costs.allocator import MIB
from abreast._ops.costs.card_models import Card
from abreast._ops.costs.descriptions import Described, describe
from abreast._ops.costs.shapes import Given, Made, layout_of, mapped, results_of
from abreast._ops.keys import key_of
from abreast._ops.operators import Operator, operator_of
from abreast._tools.plan.tracing.guesses import Guesses
from abreast._tools.plan.tracing.hollow_tensors import hollow_storage, hollow_tensor, is_unknown, mark_unknown
from abreast._tools.plan.tracing.selections import Guess, is_mask, selected, stand_ins
from abreast._torch.hollow import own_storage
from abreast._torch.modes import storage_of

aten = torch.ops.aten
_SMALL_BYTES = MIB // 4
_MOST_COMPUTED_BYTES = 32 * MIB  # of one result, but for integers on the host, which may be a whole corpus
_MOST_LIGHT_ELEMENTS = 2**14  # so that not even their outer product is huge
_MOST_LIVE_BYTES = 512 * MIB
_MOST_COMPUTED_FLOPS = 10**9
_MOST_BYTES_TRIED = 1024 * MIB  # of the arguments of an operator that has no meta kernel
# The value of one operand at which the other does not matter. So `too_long | is_end` ends a loop that generates.
_DECIDED_BY = {aten.bitwise_or.Tensor: True, aten.logical_or.default: True}
_DECIDED_BY |= {aten.bitwise_and.Tensor: False, aten.logical_and.default: False}


class Executor:
    def __init__(self, card: Card, guesses: Guesses) -> None:
        self._card, self._guesses = card, guesses
        self._described: dict[Any, Described] = {}
        self._live_bytes = 0
        self._wants_shapes = self._examples_need_values = self._has_guessed_shape = False
        self.selections: dict[Line, bool] = {}  # where a shape depended on values, and whether those were known

    def for_shapes(self, load: Callable[[int], Any], index: int) -> Any:
        """Load an example without computing its large tensors, unless its shapes turn out to depend on them."""
        if not self._examples_need_values:
            reads, self._has_guessed_shape = self._guesses.reads, False
            with suppress(Exception), patched(self, _wants_shapes=True), patched(self._guesses, read_at={}):
                example = load(index)
                if reads == self._guesses.reads and not self._has_guessed_shape:
                    return example
            self._examples_need_values = True
        return load(index)

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], on_host: bool) -> tuple[Any, Any, list[Tensor]]:
        """The result, the call's description if it touched counted memory, and its tensor arguments."""
        operator, kernel = operator_of(op), _torch.kernel(op)
        if operator.moves_no_data:
            return kernel(*args, **kwargs), None, []
        values = [*args, *kwargs.values()]
        tensors = tensors_in(values)
        # A float may decide a shape here, as a scale factor does.
        key = key_of(op, args, kwargs, _tensor_key), *(each for each in leaves(values) if type(each) is float)
        if _is_on_meta(tensors, kwargs):
            return kernel(*args, **kwargs), None, []
        is_known = not any(map(_is_unknown, tensors))
        if not is_known and op in _DECIDED_BY and (decided := _decided(_DECIDED_BY[op], *args)) is not None:
            args, is_known = decided, True
        if operator.gives_python_value:
            return kernel(*args, **kwargs) if is_known else self._guess(op, tensors[0]), None, []
        is_counted = self._card.is_cpu or not on_host
        if is_known and not is_counted and _is_light(operator, tensors):
            return kernel(*args, **kwargs), None, []
        is_selection = operator.shape_depends_on_values and (op is not aten.index.Tensor or any(map(is_mask, args[1])))
        self._has_guessed_shape |= is_selection and not is_known
        if is_selection and is_counted:
            values = args[1] if op in (aten.index.Tensor, aten.masked_select.default) else args[0]
            self.selections[user_line()] = not any(_is_unknown(each) for each in leaves(values) if each is not None)
        if (described := self._described.get(key)) is None:
            results = self._results(op, args, kwargs, tensors, is_selection, is_known)
            if results is NotImplemented:
                return *self._try(op, args, kwargs, tensors, is_known), tensors
            described = describe(op, args, kwargs, results, self._card)
            if not is_selection:
                self._described[key] = described
        if (is_known or operator.reads_no_values) and self._is_affordable(described, on_host, is_known):
            try:
                return self._counted(kernel(*args, **kwargs), described), described, tensors
            except RuntimeError:
                if on_host:  # and not for want of a card's kernel
                    raise
        result = mapped(described.results, (Made, Given), lambda each: _hollow(each, tensors))
        if isinstance(result, Tensor) and result.dtype is torch.bool:
            self._guesses.follow_condition(op, args, kwargs, result)
        for position in described.written:
            mark_unknown(storage_of(tensors[position]))
        return result, described, tensors

    def _guess(self, op: Any, tensor: Tensor) -> Any:
        if op is aten._local_scalar_dense.default:
            return self._guesses.read(tensor)
        return True  # `equal` and `allclose` stand in assertions

    def _length_guess(self, op: Any) -> Guess:
        return functools.partial(self._guesses.loops.length, op.name())

    def _results(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor], selects: bool, is_known: bool
    ) -> Any:
        if not operator_of(op).result_count:
            return None
        if "sparse" in op.name() or any(each.layout is not torch.strided or each.is_nested for each in tensors):
            written = operator_of(op).surely_written and tensors[0].layout is torch.strided
            return Given(0, layout_of(tensors[0]), False) if written else NotImplemented
        if selects:
            return NotImplemented if is_known else selected(op, args, self._length_guess(op)) or NotImplemented
        try:
            return results_of(op, args, kwargs)
        except (NotImplementedError, RuntimeError) as error:
            if isinstance(error, NotImplementedError) or is_known or "meta" in str(error).lower():
                return NotImplemented
            raise

    def _try(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor], is_known: bool
    ) -> tuple[Any, Described]:
        """Learn the results' layouts by running the operator."""
        operator, strided = operator_of(op), [each for each in tensors if each.layout is torch.strided]
        if is_known:
            result = op(*args, **kwargs)
        elif operator.surely_written and op.overloadpacket.__name__.endswith("_"):
            result = args[0]
        elif operator.surely_written or sum(each.nbytes for each in strided) > _MOST_BYTES_TRIED:
            raise UsageError(
                f"{user_line()}: {op} cannot be traced without its data, since it has no meta kernel. "
                "Give it one with torch.library.register_fake."
            )
        else:
            result = op(*stand_ins(op, args, self._length_guess(op)), **kwargs)
        if not is_known:
            # The lengths of a packed sequence follow from lengths that the host knows.
            for each in leaves(result)[: 1 if op is aten._pack_padded_sequence.default else None]:
                if isinstance(each, Tensor):
                    mark_unknown(storage_of(each))

        def made(tensor: Tensor) -> Made | None:
            storage = storage_of(tensor)
            if any(storage is storage_of(each) for each in tensors):
                return None
            return Made(layout_of(tensor if tensor.layout is torch.strided else torch.empty(0)), storage.nbytes())

        return result, describe(op, args, kwargs, mapped(result, Tensor, made), self._card)

    def _is_affordable(self, described: Described, on_host: bool, is_known: bool) -> bool:
        if described.call.flops > _MOST_COMPUTED_FLOPS:
            return False
        nbytes = sum(each.nbytes for each in described.made)
        if nbytes <= _SMALL_BYTES:
            return True
        is_float = described.made[0].layout.dtype.is_floating_point
        if is_float and (not on_host or not is_known or self._wants_shapes or is_making_module()):
            return False
        is_small = nbytes <= _MOST_COMPUTED_BYTES or (on_host and not is_float)
        return is_small and self._live_bytes + nbytes <= _MOST_LIVE_BYTES

    def _counted(self, result: Any, described: Described) -> Any:
        if (nbytes := sum(each.nbytes for each in described.made)) > _SMALL_BYTES:
            self._live_bytes += nbytes
            weakref.finalize(storage_of(leaves(result)[0]), self._release, nbytes)
        return result

    def _release(self, nbytes: int) -> None:
        self._live_bytes -= nbytes

    def copy_of(self, storage: Any) -> Any:
        """A hollow copy, or None if a real one can be afforded."""
        is_wanted = not is_unknown(storage) and storage.nbytes() <= _SMALL_BYTES
        return None if is_wanted else hollow_storage(storage.nbytes())


def _is_on_meta(tensors: list[Tensor], kwargs: dict[str, Any]) -> bool:
    if kwargs and kwargs.get("device") is not None:
        return bool(kwargs["device"].type == "meta")
    return bool(tensors) and tensors[0].is_meta


def _is_unknown(tensor: Tensor) -> bool:
    if tensor.requires_grad or type(tensor) is nn.Parameter:
        return True
    return is_unknown(own_storage(tensor) if tensor.layout is torch.strided else storage_of(tensor))


def _decided(deciding: bool, *operands: Tensor) -> list[Tensor] | None:
    """Known operands that give the same result, if the known one decides it."""
    known = next((each for each in operands if not _is_unknown(each)), None)
    if known is None or max(each.nbytes for each in operands) > _SMALL_BYTES:
        return None
    if not (known.dtype is torch.bool and known.all() if deciding else not known.any()):
        return None
    return [each if each is known else torch.zeros_like(each) for each in operands]


def _is_light(operator: Operator, tensors: list[Tensor]) -> bool:
    """Most of a data set's work. It is not worth describing, since its shapes and numbers seldom repeat."""
    elements = sum(each.numel() for each in tensors)
    return bool(tensors) and not operator.reads_no_values and elements < _MOST_LIGHT_ELEMENTS


def is_making_module() -> bool:
    makers = (frame.f_locals.get("self") for frame in stack() if frame.f_code.co_name == "__init__")
    return any(isinstance(each, nn.Module) for each in makers)


def _tensor_key(tensor: Tensor) -> Any:
    return (tensor.dtype, tensor.size(), tensor.stride()) if tensor.layout is torch.strided else Tensor


def _hollow(result: Made | Given, tensors: list[Tensor]) -> Tensor:
    if isinstance(result, Made):
        return hollow_tensor(result.layout, result.nbytes)
    tensor, layout = tensors[result.position], result.layout
    if result.is_alias:
        return tensor.as_strided(layout.shape, layout.stride)
    if tensor.size() != layout.shape:  # by `resize_` or `out=`
        storage = own_storage(tensor)
        is_enough = storage.nbytes() >= layout.extent
        tensor.set_(storage if is_enough else hollow_storage(layout.extent), 0, layout.shape, layout.stride)
    return tensor
