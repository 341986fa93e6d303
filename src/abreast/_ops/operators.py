"""What an operator's schema says, and its arguments by name."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from abreast import _torch
from abreast._torch import OpOverload
from abreast._torch.redispatching import count_of_dispatch_modes

aten: Any = torch.ops.aten

OWN_NAMESPACES = ("aten", "prims", "abreast")  # whose operators every process has
PRODUCTS = aten.mm, aten.addmm, aten.bmm, aten.baddbmm  # on cards these take an `out_dtype`
RECURRENT_MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")  # in the order of cuDNN's numbers for them
# One kernel on a card, virtual ones too, though a CPU build of torch knows only how to spell them in others.
FUSED_ON_CARDS = frozenset({aten._fused_rms_norm.default})

# Schemas leave these out.
_UNDECLARED_VIEWS = {
    aten._unsafe_view: aten.view,
    aten.unsafe_split: aten.split,
    aten.unsafe_split_with_sizes: aten.split_with_sizes,
}
_UNDECLARED_WRITES = {aten.native_batch_norm, aten.cudnn_batch_norm, aten.batch_norm_update_stats}
_ONLY_METADATA = (aten.set_, aten._unsafe_view, aten.is_same_size, aten._has_same_storage_numel, aten.is_set_to)


class Operator:
    def __init__(self, op: OpOverload) -> None:
        schema = _torch.schema(op)
        self.op = op
        self.packet = op.overloadpacket
        self.name = str(self.packet)
        self.kernel = _torch.kernel(op)
        self.composite_kernel = None if op in FUSED_ON_CARDS else _torch.composite_kernel(op)
        self.is_view = op.is_view or self.packet in _UNDECLARED_VIEWS
        self.makes_nested_view = self.packet in (aten._nested_view_from_jagged, aten._nested_view_from_buffer)
        self.changes_shape = torch.Tag.inplace_view in op.tags
        self.has_out = any(argument.is_out for argument in schema.arguments)
        self.names = [argument.name for argument in schema.arguments]
        self.defaults = {argument.name: argument.default_value for argument in schema.arguments}
        self.tensor_names = [argument.name for argument in schema.arguments if "Tensor" in str(argument.type)]
        self.written = {a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write}
        self.result_count = len(schema.returns)
        self.returns_first = len(schema.returns) == 1 and schema.returns[0].alias_info is not None
        self.maybe_written = {"running_mean", "running_var"} if self.packet in _UNDECLARED_WRITES else set()
        # If a gradient were found to overflow, the optimizer's step would be skipped, so none is taken to be.
        self.surely_written = self.written - {"found_inf"}
        name = self.packet.__name__
        only_reshapes = self.changes_shape and not name.startswith("resize")
        self.moves_no_data = only_reshapes or self.packet in _ONLY_METADATA or op.namespace == "profiler"
        self.reads_no_values = name.endswith("_like") or name.startswith("new_")
        self.gives_python_value = torch.Tag.data_dependent_output in op.tags
        self.shape_depends_on_values = torch.Tag.dynamic_output_shape in op.tags

    @property
    def plain_view(self) -> Any:
        """The ordinary view that an unsafe or in-place one amounts to."""
        if self.changes_shape:
            return getattr(aten, self.packet.__name__.removesuffix("_"))
        return _UNDECLARED_VIEWS.get(self.packet, self.kernel)


operator_of = functools.cache(Operator)


class Call:
    """One call of an operator. Its attributes are the arguments, named as in the schema, with their defaults."""

    def __init__(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        vars(self).update(operator.defaults)
        vars(self).update(zip(operator.names, args, strict=False))
        vars(self).update(kwargs)
        self.operator = operator
        self._args = args
        self._kwargs = kwargs

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{self.operator.op} has no argument {name}")

    def get(self, name: str, default: Any = None) -> Any:
        return vars(self).get(name, default)

    @property
    def first(self) -> Any:
        return vars(self)[self.operator.names[0]]

    @property
    def given(self) -> dict[str, Any]:
        return {**dict(zip(self.operator.names, self._args, strict=False)), **self._kwargs}

    @property
    def keywords(self) -> list[str]:
        return list(self._kwargs)

    def again(self, /, **changes: Any) -> Any:
        """Call the operator with some arguments changed."""
        # What was given by position stays so: a function mode looks there for the tensor that a result is to be like.
        args = [changes.pop(name, given) for name, given in zip(self.operator.names, self._args, strict=False)]
        return self.operator.kernel(*args, **{**self._kwargs, **changes})


def bound(kernel: Callable[..., Any], row: Sequence[Any], keywords: Sequence[str]) -> Callable[[], Any]:
    """The call of a kernel on a row of arguments, the last of which have these keywords.

    It is a builtin, which no interrupt can keep from starting.
    """
    if not keywords:
        return functools.partial(kernel, *row)
    count = len(row) - len(keywords)
    return functools.partial(kernel, *row[:count], **dict(zip(keywords, row[count:], strict=True)))


_library = torch.library.Library("abreast", "DEF")
OWN_FUNCTIONS: dict[Any, Callable[..., Any]] = {}
ON_CARDS: dict[Any, Callable[..., Any]] = {}


def own_operator(signature: str, *tags: torch.Tag) -> Callable[[Callable[..., Any]], Any]:
    """Make a function into an operator, so that it can have a rule and run on each device's part."""

    def define(function: Callable[..., Any]) -> Any:
        _library.define(function.__name__ + signature, tags=tags)
        _library.impl(function.__name__, function, "CompositeExplicitAutograd")
        op = getattr(torch.ops.abreast, function.__name__).default
        OWN_FUNCTIONS[op] = function
        return op

    return define


def on_cards(op: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give one of those a function of its own for CUDA."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _library.impl(op, function, "CUDA")
        ON_CARDS[op] = function
        return function

    return register


def kernel_for(op: Any, like: torch.Tensor) -> Callable[..., Any]:
    """What runs one of our own operators on tensors like this one. Unless someone must see the call, it is not made."""
    if type(like) is not torch.Tensor or count_of_dispatch_modes():
        return _torch.kernel(op)
    return ON_CARDS[op] if like.is_cuda else OWN_FUNCTIONS[op]
