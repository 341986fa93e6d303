"""Compiled code that reads a tensor's memory itself gets plain tensors, in place of split or deferred ones.

An operator with a kernel for its device reaches dispatch, and is gathered for there. This covers what does not:
functions bound with pybind11, operators with one C++ kernel for every purpose, higher-order operators
and DLPack capsules.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch
import torch.utils.dlpack
from torch import Tensor

from abreast import _torch
from abreast._base.containers import mapped
from abreast._base.frames import user_line
from abreast._base.patching import around, patched, shared, wrapped
from abreast._base.simulated import seeing_cards
from abreast._ops.operators import aten
from abreast._ops.rules.notation import named
from abreast._split.tally import Reason, Why, least_work
from abreast._split.tensor import SplitTensor
from abreast._split.wrapper import WrapperTensor, whole_copy
from abreast._torch.redispatching import count_of_dispatch_modes

# Torch spells these in C++ that reads its arguments' memory, before any subclass is asked.
_READERS = named("""
    choose_qparams_optimized _saturate_weight_to_fp16 _rowwise_prune fbgemm_linear_int8_weight fbgemm_linear_fp16_weight
    fbgemm_linear_int8_weight_fp32_activation fbgemm_linear_fp16_weight_fp32_activation fbgemm_linear_quantize_weight
    fbgemm_pack_gemm_matrix_fp16 fbgemm_pack_quantized_matrix _validate_sparse_coo_tensor_args
""")
_NEED_PLAIN = [getattr(packet, overload) for packet in _READERS for overload in packet.overloads()]
_NEED_PLAIN += [aten.sparse_coo_tensor.indices]
# Given a tensor subclass, these leave their `out=` unwritten.
_NEED_PLAIN += [getattr(aten.linalg_matrix_rank, name) for name in aten.linalg_matrix_rank.overloads() if "out" in name]
_TENSOR_SPLIT = aten.tensor_split.tensor_indices_or_sections
# What torch says when C++ asks a split tensor for its memory, or for its identity.
_NO_MEMORY = ("Cannot access data pointer", "its data is not allocated yet", "python object of type SplitTensor")


class _Exposed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: WrapperTensor, why: Why) -> Tensor:
        return tensor._plain_alias(why).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def whole_alias(tensor: SplitTensor, why: Why) -> Tensor:
    """A plain tensor of the class that this one passes for. They share their memory, and gradients flow."""
    with _torch.without_subclass_functions():
        plain: Tensor = _Exposed.apply(tensor, why)
        return tensor._in_own_class(plain)


def with_whole_arguments(function: Callable[..., Any], name: str, *, computes: bool = False) -> Callable[..., Any]:
    """What the function writes into its arguments reaches the split tensors."""
    why = Why(name, Reason.LEAVES_TORCH)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = {id(leaf): leaf for leaf in _torch.tree_leaves((args, kwargs)) if isinstance(leaf, WrapperTensor)}
        if not given:
            return function(*args, **kwargs)
        plain = {key: _Exposed.apply(tensor, why) for key, tensor in given.items()}
        split = next((each for each in given.values() if isinstance(each, SplitTensor)), None)
        if computes and split is not None:
            split.split_layout.session.tally.ran_whole(why, least_work((args, kwargs)))
        histories = [tensor.grad_fn for tensor in plain.values()]
        args, kwargs = _torch.tree_map_only(WrapperTensor, lambda tensor: plain[id(tensor)], (args, kwargs))
        result = function(*args, **kwargs)
        if any(tensor.grad_fn is not history for tensor, history in zip(plain.values(), histories, strict=True)):
            raise RuntimeError(
                f"{user_line()}: {name} changed a {'deferred' if split is None else 'split'} tensor in place, and its "
                "gradient cannot follow. Give it abreast.whole(tensor), and go on with that."
            )
        originals = {id(tensor): given[key] for key, tensor in plain.items()}
        return originals.get(id(result), result)

    return call


def advice_for(error: BaseException) -> str | None:
    """For an error of code that asked a split tensor for its memory, and that we had no way to step in front of."""
    if isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY):
        return "abreast: this call needs a plain tensor, and was given a split one. Give it abreast.whole(tensor)."
    return None


def _sharing_memory(stock: Callable[..., Any]) -> Any:
    """For a constructor that makes a new tensor of a given class from another's memory."""

    @functools.wraps(stock)
    def construct(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        def plain(tensor: WrapperTensor) -> Tensor:
            alias: Tensor = seeing_cards(tensor._plain_alias)(Why(cls.__name__, Reason.LEAVES_TORCH))
            return alias.detach()

        args, kwargs = _torch.tree_map_only(WrapperTensor, plain, (args, kwargs))
        return stock(cls, *args, **kwargs)

    return staticmethod(construct)


def _constructing(stock: Callable[..., Any]) -> Any:
    """`Subclass(data)` fails where Python has made the tensor, as it does for a wrapper or under a dispatch mode."""

    @functools.wraps(stock)
    def construct(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        is_pythons = count_of_dispatch_modes() or any(isinstance(each, WrapperTensor) for each in args)
        if cls is Tensor or not is_pythons:
            return stock(cls, *args, **kwargs)
        return stock(Tensor, *args, **kwargs).as_subclass(cls)

    return staticmethod(construct)


class _Extensions:
    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._known = _torch.opaque_operators()

    def adopt_functions(self, module: ModuleType) -> None:
        for name, value in list(vars(module).items()):
            # pybind11 writes a function's signature into its docstring.
            if isinstance(value, BuiltinFunctionType) and _takes_tensors(value.__doc__ or ""):
                whole = with_whole_arguments(value, f"{module.__name__}.{name}", computes=True)
                self._stack.enter_context(patched(module, **{name: whole}))
            elif isinstance(value, ModuleType) and value.__name__.startswith(f"{module.__name__}."):
                self.adopt_functions(value)

    def adopt_operators(self) -> None:
        for name in sorted(_torch.opaque_operators() - self._known):
            self._known.add(name)
            if (op := _torch.compiled_operator(name)) is not None:
                self._stack.enter_context(_given_whole_arguments(op, name))


def _given_whole_arguments(op: Any, name: str) -> AbstractContextManager[None]:
    return _torch.intercepting_also(op, seeing_cards(with_whole_arguments(_torch.passing_on(op), name)))


def _takes_tensors(signature: str) -> bool:
    return "torch.Tensor" in signature or "at::Tensor" in signature


def _tensor_split(tensor: Tensor, indices: Tensor, dim: int = 0) -> Any:
    """It reads the memory of its indices before dispatch, while the tensor can stay split."""
    if isinstance(indices, WrapperTensor):
        indices = indices._plain_values(Why("aten.tensor_split", Reason.LEAVES_TORCH))
    return _torch.passing_on(_TENSOR_SPLIT)(tensor, indices, dim)


def _tracing_wholes(stock: Callable[..., Any]) -> Callable[..., Any]:
    """A tracer would record what a wrapper does beneath its operators."""

    def plain(tensor: Tensor) -> Tensor:
        if isinstance(tensor, WrapperTensor) and not isinstance(tensor, torch.nn.Parameter):
            return whole_copy(tensor, Why(stock.__name__, Reason.LEAVES_TORCH))
        return tensor

    @functools.wraps(stock)
    def trace(*args: Any, **kwargs: Any) -> Any:
        return stock(*mapped(args, plain), **mapped(kwargs, plain))

    return trace


def _is_extension(module: object) -> bool:
    spec = vars(module).get("__spec__") if type(module) is ModuleType else None
    return spec is not None and isinstance(spec.loader, ExtensionFileLoader) and not spec.name.startswith("torch.")


@shared
@contextmanager
def whole_for_native_code() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_torch.intercepting({}))
        extensions = _Extensions(stack)
        stock_exec, stock_load = ExtensionFileLoader.exec_module, torch.ops.load_library

        def exec_module(loader: ExtensionFileLoader, module: ModuleType) -> None:
            stock_exec(loader, module)
            if _is_extension(module):
                extensions.adopt_functions(module)
                extensions.adopt_operators()

        def load_library(path: str) -> None:
            stock_load(path)
            extensions.adopt_operators()

        def call_higher_order(stock: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
            # `flex_attention` and `torch.cond` have a dispatcher of their own, which knows neither our key nor class.
            with _torch.not_repeating():
                return with_whole_arguments(_torch.passing_on(stock), op.name(), computes=True)(op, *args, **kwargs)

        for module in filter(_is_extension, list(sys.modules.values())):
            extensions.adopt_functions(module)
        stack.enter_context(patched(ExtensionFileLoader, exec_module=exec_module))
        stack.enter_context(patched(torch.ops, load_library=load_library))
        stack.enter_context(wrapped(_torch.HigherOrderOperator, __call__=around(call_higher_order)))
        for home in (torch, torch.utils.dlpack):
            stack.enter_context(wrapped(home, to_dlpack=lambda stock: with_whole_arguments(stock, "to_dlpack")))
        stack.enter_context(wrapped(torch.nn.Parameter, __new__=_sharing_memory))
        stack.enter_context(wrapped(Tensor, __new__=_constructing, **{_torch.MAKES_SUBCLASS: _sharing_memory}))
        stack.enter_context(_torch.intercepting_also(_TENSOR_SPLIT, seeing_cards(_tensor_split)))
        for op in _NEED_PLAIN:
            stack.enter_context(_given_whole_arguments(op, str(op.overloadpacket)))
        for home, name in _torch.TRACERS:
            stack.enter_context(wrapped(home, **{name: _tracing_wholes}))
        stack.enter_context(_torch.without_script_fusers())
        yield
