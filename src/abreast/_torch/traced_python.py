"""Dynamo takes liberties with Python's meaning, which a compiled script accepts and a plain one must not notice.

Here each becomes a guard or a refusal. Python is also told that nothing is being compiled, so that it takes its usual
branches, and a branch on the values of an input becomes a test that is made before each replay.
"""

import functools
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo import config, symbolic_convert, utils, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import builder
from torch._dynamo.variables import torch as torch_variables
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
from torch._guards import TracingContext
from torch._subclasses.meta_utils import MetaTensorDescriber

from abreast._base.frames import Line, is_own, is_users
from abreast._base.patching import around, patched, wrapped
from abreast._torch.calling import stock_calls
from abreast._torch.traced_graphs import NotOneGraph, ancestors_as_function, branch

_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later would be ignored
    "skip_tensor_guards_with_matching_dict_tags": False,  # or a weight that is frozen later would
    "skip_guards_on_constant_func_defaults": False,
    "trace_numpy": False,  # or NumPy's draws and types would become torch's
    "specialize_float": True,  # or a number that changes would become a tensor, and round otherwise
    "rewrite_assert_with_torch_assert": False,
    "enable_dynamo_decompositions": False,
    "capture_autograd_function": False,  # or what a custom backward reads would be frozen
    "capture_func_transforms": False,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "allow_rnn": False,
    "replay_side_effects": True,
    "reorderable_logging_functions": set(),
    "ignore_logging_functions": set(),
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "use_lazy_graph_module": False,
    "record_runtime_overhead": False,
    "run_gc_after_compile": False,
}
_NEVER_TRUE = [  # while a trace is used
    getattr(kind, "is_current_stream_capturing", None) or object()
    for kind in (torch.cuda, torch.xpu, torch.accelerator)
]

# Calls that were made while tracing, with what they gave. Each is made again before the trace is used.
Answers = list[tuple[Callable[[], Any], Any]]
# Runs a graph that ends in tensors of one element, and returns their truth values.
Test = Callable[[Callable[..., Sequence[Tensor]], Sequence[Any]], list[bool]]


@contextmanager
def as_plain_python(test: Test, answers: Answers) -> Iterator[None]:
    not_compiling = {function: each and False for function, each in torch_variables.tracing_state_functions().items()}
    unfinished: dict[Any, dict[ContextVar[Any], list[Any]]] = {}  # for each attempt at the trace
    with ExitStack() as stack:
        for context in (
            config.patch({name: value for name, value in _SETTINGS.items() if hasattr(config, name)}),
            _silence(),
            _leaving_no_weak_references(),
            stock_calls(),
            patched(torch.cuda, set_rng_state=lambda *_: None),  # to put it back would seed cuDNN's dropout anew
            utils.get_metrics_context(),
            utils.dynamo_timed("replay"),
            torch_function_mode_stack_state_mgr,
            torch.set_grad_enabled(torch.is_grad_enabled()),
            patched(torch_variables, tracing_state_functions=lambda: not_compiling),
            wrapped(symbolic_convert.InstructionTranslatorBase, step=around(functools.partial(_step, test))),
            wrapped(WrapperUserFunctionVariable, call_function=around(functools.partial(_call_wrapper, answers))),
            wrapped(variables.misc.LoggingLoggerVariable, call_method=around(functools.partial(_log, answers))),
            wrapped(builder.VariableBuilder, _wrap=around(functools.partial(_wrap, answers, unfinished))),
            # Marks on a tensor's axes are for the script's own compiler, and their guards are a tenth of all.
            patched(torch._C._dynamo.guards.GuardManager, add_dimension_marking_guard=lambda *_: None),
            patched(variables.misc.RandomVariable, call_method=_refuse_draw),
            patched(variables.user_defined, call_random_fn=_refuse_draw),
        ):
            stack.enter_context(context)
        yield
    if unfinished and any(unfinished.popitem()[1].values()):
        raise NotOneGraph("it leaves a context variable set")


@contextmanager
def posing_as(card: torch.device) -> Iterator[None]:
    """Tell the traced Python that every tensor lies on this card, though its fake lies on the CPU."""

    def specialize(stock: Any, fake: Tensor) -> Any:
        return {**stock(fake), "device": card}

    def on_cpu(value: Any) -> Any:
        names_card = isinstance(value, torch.device | str) and str(value).startswith("cuda")
        return torch.device("cpu") if names_card else value

    def run_node(stock: Any, tracer: Any, node: fx.Node, args: Any, kwargs: Any, module: Any) -> Any:
        if node.target == "cuda":
            return args[0]
        return stock(tracer, node, *fx.node.map_aggregate((args, kwargs), on_cpu), module)  # type: ignore[misc]

    with (
        wrapped(variables.TensorVariable, specialize=lambda stock: staticmethod(around(specialize)(stock))),
        wrapped(utils, run_node=around(run_node)),
        patched(torch.accelerator, is_available=lambda: False),  # or Dynamo would follow its streams
    ):
        yield


@contextmanager
def _leaving_no_weak_references() -> Iterator[None]:
    """`swap_tensors` refuses a weight that has one."""
    made = []

    def init(stock: Any, holder: Any, *args: Any, **kwargs: Any) -> None:
        stock(holder, *args, **kwargs)
        made.append(holder.lookup_tensor if isinstance(holder, MetaTensorDescriber) else holder.tensor_to_context)

    try:
        with wrapped(TracingContext, __init__=around(init)), wrapped(MetaTensorDescriber, __init__=around(init)):
            yield
    finally:
        for by_tensor in made:
            by_tensor.clear()


@contextmanager
def _silence() -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in list(logging.root.manager.loggerDict) if name.startswith("torch")]
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for logger in loggers:
            stack.enter_context(patched(logger, disabled=True))
        yield


def _refuse_draw(*args: object, **kwargs: object) -> None:
    raise NotOneGraph("it draws from Python's own generator", _current_line())


def _step(test: Test, stock: Callable[[Any], bool], translator: Any) -> bool:
    """Trace one instruction. If it tests a tensor, go the way that Python would, and mark that in the graph."""
    stack, at = translator.stack, translator.instruction_pointer
    if at is None or not stack or not _tests_top(translator.instructions[at], stack) or not stack[-1].is_tensor():
        return stock(translator)
    tensor, depth = stack[-1], len(stack)
    stack[-1] = variables.ConstantVariable.create(_truth_of(tensor, translator.output, test))
    goes_on = stock(translator)
    if translator.instructions[at].opname.endswith("_OR_POP") and len(stack) == depth:  # `a or b` gives a itself
        stack[-1] = tensor
    return goes_on


def _tests_top(instruction: Any, stack: list[Any]) -> bool:
    name = instruction.opname
    if name == "CALL" and instruction.arg == 1:
        return any(getattr(each.realize(), "fn", None) is bool for each in stack[-3:-1])
    return name in ("UNARY_NOT", "TO_BOOL") or "_IF_TRUE" in name or "_IF_FALSE" in name


def _truth_of(tensor: Any, output: Any, test: Test) -> bool:
    node = tensor.as_proxy().node
    function, placeholders = ancestors_as_function([node])
    if output.current_tracer is not output.root_tracer or not all("grapharg" in each.meta for each in placeholders):
        raise NotOneGraph("it branches on a tensor's values", _current_line())
    values = [each.meta["grapharg"].example for each in placeholders]
    if any(isinstance(each, nn.Parameter) for each in values):  # to test it beforehand would cost a forward
        raise NotOneGraph("it branches on values that the weights decide", _current_line())
    (truth,) = test(function, [each.node.hint if isinstance(each, torch.SymInt) else each for each in values])
    output.create_proxy("call_function", branch, (tensor.as_proxy(), truth), {})
    return truth


def _call_wrapper(answers: Answers, stock: Any, wrapper: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo would look through `lru_cache`. Here the cache is asked, now and before each use of the trace."""
    function = wrapper.wrapper_obj
    if getattr(function, "_torchdynamo_orig_callable", None) is not None:
        raise NotOneGraph("it calls what the script has compiled", _current_line())
    if not hasattr(function, "cache_info") or str(function.__module__).partition(".")[0] == "torch":
        return stock(wrapper, translator, args, kwargs)
    return _asked(answers, _fixed_call(function, [*getattr(wrapper, "self_args", list)(), *args], kwargs))


def _log(answers: Answers, stock: Any, logger: Any, translator: Any, name: str, args: Any, kwargs: Any) -> Any:
    """A message does nothing if its level is turned off, or if a cache lets it out only once."""
    method, level = getattr(logger.value, name), logging.getLevelNamesMapping().get(name.upper())
    if hasattr(method, "cache_info"):
        _fixed_value(logger)
        return _asked(answers, _fixed_call(method, args, kwargs))
    if level is None or _asked(answers, functools.partial(_fixed_value(logger).isEnabledFor, level)).value:
        raise NotOneGraph("it logs a message", _current_line())
    return variables.ConstantVariable.create(None)


def _fixed_call(function: Callable[..., Any], args: Any, kwargs: Any) -> Callable[[], Any]:
    keywords = {name: _fixed_value(each) for name, each in kwargs.items()}
    return functools.partial(function, *map(_fixed_value, args), **keywords)


def _asked(answers: Answers, question: Callable[[], Any]) -> Any:
    if not variables.ConstantVariable.is_literal(answer := question()):
        raise NotOneGraph("it takes an object from an lru_cache or a context variable", _current_line())
    answers.append((question, answer))
    return variables.ConstantVariable.create(answer)


def _wrap(answers: Answers, unfinished: dict[Any, Any], stock: Any, wrapping: Any, value: Any) -> Any:
    """Teach Dynamo two things that libraries keep from it by asking whether it is at work."""
    if type(value) is ContextVar:
        wrapping.install_guards(GuardBuilder.ID_MATCH)
        settings = unfinished.setdefault(id(wrapping.tx.output), {}).setdefault(value, [])
        return _ContextVariable(value, settings, answers, source=wrapping.source)
    if any(value is each for each in _NEVER_TRUE):
        return variables.LambdaVariable(lambda: variables.ConstantVariable.create(False))
    return stock(wrapping, value)


class _ContextVariable(variables.base.VariableTracker):
    """A `ContextVar` that the call resets as often as it sets it. A token is the number of earlier settings."""

    _nonvar_fields = {"value", "settings", "answers", *variables.base.VariableTracker._nonvar_fields}  # noqa: RUF012

    def __init__(self, value: ContextVar[Any], settings: list[Any], answers: Answers, **options: Any) -> None:
        super().__init__(**options)
        self.value, self.settings, self.answers = value, settings, answers

    def python_type(self) -> type:
        return ContextVar

    def var_getattr(self, translator: Any, name: str) -> Any:
        return variables.LambdaVariable(lambda *args: self.call_method(translator, name, args, {}))

    getattro_impl = tp_getattro_impl = var_getattr  # its names in later releases

    def call_method(self, translator: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "set":
            self.settings.append(args[0])
            return variables.ConstantVariable.create(len(self.settings))
        if name == "reset":
            del self.settings[args[0].as_python_constant() - 1 :]
            return variables.ConstantVariable.create(None)
        if name != "get":
            raise NotOneGraph(f"it reads a context variable's {name}", _current_line())
        if self.settings:
            return self.settings[-1]
        return _asked(self.answers, functools.partial(self.value.get, *map(_fixed_value, args)))


def _fixed_value(variable: Any) -> Any:
    variable = variable.realize()
    if variable.is_python_constant():
        return variable.as_python_constant()
    if variable.source is None or variable.is_tensor() or not hasattr(variable, "value"):
        raise NotOneGraph("it passes what it has computed to an lru_cache", _current_line())
    install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
    return variable.value


def _current_line() -> Line | None:
    return innermost_line(TracingContext.extract_stack())


def innermost_line(frames: Sequence[Any]) -> Line | None:
    """Of a traced stack: the script's own innermost line, or else that of a library other than torch."""
    lines = [Line(each.filename, each.lineno) for each in reversed(frames) if not is_own(each.filename)]
    others = (each for each in lines if not each.file.startswith(f"{torch.__path__[0]}/"))
    return next(itertools.chain(filter(lambda line: is_users(line.file), lines), others), None)
