"""A tensor with a shape and strides but no memory of its own, as split tensors are, and those that `--fit` defers.

It lives beneath autograd, so hooks, custom Functions, checkpointing and gradients of any order need no code here. But
some methods reach a tensor's memory without going through an operator, and would find none. This class defines them.
"""

import copy
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.geometry import blank_like
from abreast._base.simulated import seeing_cards
from abreast._split.subclasses import blend, unblended
from abreast._split.tally import Reason, Why
from abreast._torch import modes

_as_subclass = Tensor.as_subclass
_alias = _torch.kernel(torch.ops.aten.alias.default)
ASSIGNING = Why("Tensor.data", Reason.WRITES_WHOLE)


def _on_plain(name: str, *, shares_memory: bool = True) -> Callable[..., Any]:
    """The plain tensor's method of this name."""
    why = Why(f"Tensor.{name}", Reason.LEAVES_TORCH)

    def method(self: "WrapperTensor", *args: Any, **kwargs: Any) -> Any:
        plain = (self._plain_alias(why) if shares_memory else self._plain_values(why)).detach()
        others = [each._plain_values(why) if isinstance(each, WrapperTensor) else each for each in args]
        result = seeing_cards(getattr(plain.requires_grad_(self.requires_grad), name))(*others, **kwargs)
        return self if result is plain else result

    return method


def _as_number(name: str) -> Callable[..., Any]:
    """`torch.tensor` and its kin convert the items of a list with tensor subclasses turned off."""
    stock = getattr(Tensor, name)

    def method(self: "WrapperTensor") -> Any:
        with modes.with_subclass_dispatch():
            return stock(self)

    return method


class _PlainAlias(modes.OperatorMode):
    """Answers `alias` with a plain tensor, of which autograd then makes a view of the wrapper."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not torch.ops.aten.alias.default:
            return op(*args, **kwargs or {})
        return seeing_cards(args[0]._plain_alias)(Why("Tensor.cpu", Reason.LEAVES_CARD)).detach()


class _NoMemory:
    """Hides an inherited attribute, on the class as on its instances."""

    def __get__(self, instance: object, owner: type) -> Any:
        raise AttributeError("this tensor has no memory of its own")


def _set_data(tensor: Tensor, data: Tensor) -> None:
    if isinstance(tensor, WrapperTensor):
        return tensor._assign(data)
    while isinstance(data, WrapperTensor):  # the parts of a split tensor may be deferred
        data = data._plain_alias(ASSIGNING)
    _torch.data_property.__set__(tensor, data)


# Stands in for `Tensor.data`, whose own setter swaps sizes and pointers behind the dispatcher's back.
data_property = property(_torch.data_property.__get__, _set_data)


class WrapperTensor(Tensor):
    __slots__ = ()
    _bare_class: ClassVar[type]  # of a wrapper that passes for a plain tensor, and not for a subclass
    _stands_for_plain_memory: ClassVar[bool] = False  # so that rows can be cut from it

    __module__ = "torch"  # libraries that would rather not import torch know a tensor by its class's module
    __torch_function__ = _torch.no_torch_function

    def _plain_values(self, why: Why) -> Tensor:
        """The values, outside autograd, to be read at once."""
        raise NotImplementedError

    def _plain_alias(self, why: Why) -> Tensor:
        """A tensor, outside autograd, that shares its memory with this one from now on."""
        raise NotImplementedError

    def _assign(self, data: Tensor) -> None:
        """Take the shape and memory of `data`."""
        raise NotImplementedError

    data = data_property  # type: ignore[assignment]
    tolist = _on_plain("tolist", shares_memory=False)
    numpy = _on_plain("numpy")
    data_ptr = _on_plain("data_ptr")
    const_data_ptr = _on_plain("const_data_ptr")
    untyped_storage = _on_plain("untyped_storage")
    __dlpack__ = _on_plain("__dlpack__")
    __dlpack_c_exchange_api__ = _NoMemory()
    apply_ = _on_plain("apply_")
    map_ = _on_plain("map_")
    map2_ = _on_plain("map2_")
    __bool__ = _as_number("__bool__")
    __int__ = _as_number("__int__")
    __index__ = _as_number("__index__")
    __float__ = _as_number("__float__")
    __complex__ = _as_number("__complex__")

    def cpu(self, *args: Any, **kwargs: Any) -> Any:
        """Return an ordinary tensor. On the CPU it stands for this very one, so the two share memory and gradients."""
        moved: Any = super().cpu(*args, **kwargs)
        if (
            not isinstance(moved, WrapperTensor)
            or (moved.is_leaf and moved.requires_grad)
            or torch.compiler.is_compiling()
        ):
            return moved
        with _torch.without_subclass_functions(), modes.operator_mode(_PlainAlias()):
            plain = _alias(moved)
        return moved._in_own_class(plain)

    def __copy__(self) -> Tensor:
        with _torch.without_subclass_functions():
            alias: Tensor = self.data if type(self) is self._bare_class else self.data.as_subclass(type(self))
        vars(alias).update(vars(self))
        return alias.requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        text = Tensor.__repr__(self._in_own_class(self._plain_values(Why("print", Reason.LEAVES_TORCH))))
        if self.grad_fn is not None:
            return _torch.with_suffix(text, f"grad_fn=<{type(self.grad_fn).__name__}>")
        return _torch.with_suffix(text, "requires_grad=True") if self.requires_grad else text

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.dim() == 0 else object.__format__(self, format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_leaf(Why("pickle", Reason.LEAVES_TORCH)).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # raises
        plain = self._as_leaf(Why("deepcopy", Reason.LEAVES_TORCH))
        plain.grad = self.grad
        return copy.deepcopy(plain, memo)

    def _as_leaf(self, why: Why) -> Tensor:
        return self._in_own_class(self._plain_values(why).detach()).requires_grad_(self.requires_grad)

    def _in_own_class(self, plain: Tensor) -> Tensor:
        """`plain`, with the class and attributes that this tensor would have if it were no wrapper."""
        if unblended(type(self)) not in (Tensor, self._bare_class):
            plain = as_subclass(plain, type(self))
        vars(plain).update(vars(self))
        return plain

    def as_subclass(self, cls: Any) -> Any:
        cls, bare = unblended(cls), self._bare_class
        with _torch.without_subclass_functions():
            kind = bare if cls in (Tensor, bare) else blend(cls, bare)
            alias = _alias(self) if kind else whole_copy(self, Why("Tensor.as_subclass", Reason.LEAVES_TORCH))
        if not isinstance(alias, bare):
            return _as_subclass(alias, Tensor if cls is bare else cls)
        alias.__class__ = kind
        return alias


def as_subclass(tensor: Tensor, cls: Any) -> Any:
    """Stands in for `Tensor.as_subclass`, which would give a plain tensor the class of a wrapper, if asked to."""
    if isinstance(tensor, WrapperTensor):
        return tensor._bare_class.as_subclass(tensor, cls)  # type: ignore[attr-defined]
    kind = unblended(cls)
    return _as_subclass(tensor, Tensor if issubclass(kind, WrapperTensor) else kind)


def whole_copy(tensor: WrapperTensor, why: Why) -> Tensor:
    """A plain copy, through which gradients flow."""
    with _torch.without_subclass_functions():
        tensor._plain_values(why)  # so that a gather is put down to `why`, and not to `copy_`
        plain = torch.empty_like(blank_like(tensor)).copy_(tensor)
    return plain if type(tensor) is tensor._bare_class else tensor._in_own_class(plain)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a tensor is nothing but strided memory, or stands for that, so that rows can be cut from it."""
    is_wrapper = isinstance(tensor, WrapperTensor)
    is_memory = tensor._stands_for_plain_memory if is_wrapper else not _torch.has_own_dispatch(tensor)  # type: ignore[attr-defined]
    return is_memory and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
