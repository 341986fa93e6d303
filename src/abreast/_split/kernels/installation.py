"""Where calls meet their rules: in `Function.apply`, and in the functions of a library once it has been imported."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from types import MethodType
from typing import Any

from abreast._base.import_hooks import Patcher, patching_imports
from abreast._base.patching import wrapped
from abreast._split.kernels.calls import Kernel
from abreast._split.kernels.libraries.attention import FLASH_ATTN, VARLEN_ATTN
from abreast._split.kernels.libraries.bitsandbytes import BITSANDBYTES
from abreast._split.kernels.libraries.flex_attention import FLEX_ATTENTION
from abreast._split.kernels.libraries.known import Known
from abreast._split.kernels.libraries.liger import LIGER
from abreast._split.kernels.libraries.trl import TRL
from abreast._split.kernels.rules import FunctionRule, in_place_of
from abreast._torch import functions

FUNCTION_RULES: dict[type, FunctionRule] = {}  # by autograd Function

_FUNCTIONS = {"bitsandbytes": BITSANDBYTES, "torch.nn.attention.varlen": {"varlen_attn": VARLEN_ATTN}}


def rule_of(function: type) -> FunctionRule | None:
    if function not in FUNCTION_RULES and (known := _known(function.__module__, function.__name__)) is not None:
        FUNCTION_RULES[function] = known.rule_for(function)
    return FUNCTION_RULES.get(function)


def _known(module: str, name: str) -> Known | None:
    if module.startswith("liger_kernel.ops."):
        return LIGER.get(name)
    if module.startswith("trl.kernels."):
        return TRL.get(name)
    # Releases 2 and 3 have several names for their package, or none.
    is_flash_attn = f".{module}".endswith((".flash_attn_interface", ".flash_attn.cute.interface"))
    return FLASH_ATTN.get(name) if is_flash_attn else None


def _apply(stock: Callable[..., Any], function: type, /, *args: Any, **kwargs: Any) -> Any:
    if (rule := rule_of(function)) is None:
        return stock(function, *args, **kwargs)
    return rule.call(functools.partial(stock, function), args, kwargs)


def _ruled(known: Known, function: Callable[..., Any]) -> Callable[..., Any]:
    return in_place_of(function, known.rule_for(function))


def _patches(known: Mapping[str, Known], module: Any) -> Iterator[AbstractContextManager[None]]:
    yield wrapped(
        module, **{name: functools.partial(_ruled, each) for name, each in known.items() if name in vars(module)}
    )


def _flex_patches(module: Any) -> Iterator[AbstractContextManager[None]]:
    for name, known in FLEX_ATTENTION.items():
        if (op := getattr(module, name, None)) is not None:
            kind: Any = type(op)
            yield wrapped(kind, __call__=functools.partial(_ruled_operator, known, name, op))


def _ruled_operator(known: Known, name: str, op: Any, stock: Callable[..., Any]) -> Callable[..., Any]:
    kernel = Kernel(name, functools.partial(functions.call_higher_order, name))
    rule = known.rule_for(MethodType(stock, op), kernel)

    @functools.wraps(stock)
    def call(op: Any, /, *args: Any, **kwargs: Any) -> Any:
        return rule.call(functools.partial(stock, op), args, kwargs)

    return call


@contextmanager
def kernels_by_rules() -> Iterator[None]:
    libraries: list[tuple[str, Patcher]] = [
        (name, functools.partial(_patches, known)) for name, known in _FUNCTIONS.items()
    ]
    libraries.append((functions.FLEX_OPERATORS, _flex_patches))
    with functions.around_apply(_apply), patching_imports(libraries):
        yield
