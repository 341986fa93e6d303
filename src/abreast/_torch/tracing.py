"""Dynamo as a proof that a module's call is one pure graph, for as long as some guards hold.

No frame hook is installed, so the script's own `torch.compile` keeps its caches and its settings. A call that is not a
single graph is refused. Where Dynamo would take a liberty with Python's meaning, it is made to guard or to refuse.
"""

import builtins
import functools
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo import config, convert_frame, source, symbolic_convert, utils, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import builder
from torch._dynamo.variables import torch as torch_variables
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.utils.checkpoint import checkpoint

from abreast._base.frames import Line, is_users
from abreast._base.patching import around, patched, wrapped
from abreast._torch.calling import stock_calls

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
_PURE_MODULES = ("torch", "_operator", "operator", "math", "builtins", "einops")
# What these do to autograd, to streams or to generators would not outlast the recording.
_IMPURE_NAMES = ("register_hook", "retain_grad", "backward", "grad", "requires_grad_", "manual_seed", "record_stream")
_IMPURE_MODULES = ("torch._dynamo", "torch.cuda", "torch.distributed", "torch.random", "torch._functorch")
_NEVER_TRUE = [  # while a trace is used
    getattr(kind, "is_current_stream_capturing", None) or object()
    for kind in (torch.cuda, torch.xpu, torch.accelerator)
]
_numbers = itertools.count()

# Calls that were made while tracing, with what they gave. Each is made again before the trace is used.
Answers = list[tuple[Callable[[], Any], Any]]


class NotOneGraph(Exception):
    """A call cannot be shown to be a pure graph."""

    def __init__(self, reason: str, line: Line | None = None) -> None:
        super().__init__(reason)
        self.line = line


def _call(module: Any, args: Any, kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def _branch(tensor: Tensor, truth: bool) -> None:
    """Marks a place in a graph where Python has tested a tensor, and what it found."""


class Tracer:
    """Traces calls of like modules. A length that differs from an earlier call's is left open in the next trace."""

    def __init__(self) -> None:
        self._code = _call.__code__.replace(co_name=f"call_{next(_numbers)}")  # by which Dynamo remembers shapes

    def trace(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any], test: "Test") -> "Trace":
        """Prove that this call is one graph, without making it. Raises NotOneGraph."""
        function = FunctionType(self._code, {"__builtins__": builtins, "__name__": __name__})
        answers: Answers = []
        try:
            with _as_plain_python(test, answers):
                captured = convert_frame.fullgraph_capture(function, (module, args, kwargs))
                guards = captured.graph_capture_output.build_guards(self._code).guard_manager
        except NotOneGraph:
            raise
        except Exception as error:
            raise NotOneGraph(_reason_for(error), _line_of(error)) from None
        if captured.backend_input is None:
            raise NotOneGraph("it runs no operator")
        return Trace(captured, function, guards, answers)


# Runs a graph that ends in tensors of one element, and returns their truth values.
Test = Callable[[Callable[..., Sequence[Tensor]], Sequence[Any]], list[bool]]


class Trace:
    """One call's graph, the guards under which it is the call, and the code that applies the call's side effects."""

    def __init__(self, captured: Any, function: Any, guards: Any, answers: Answers) -> None:
        module = captured.backend_input.graph_module
        nodes = list(module.graph.nodes)
        placeholders = [node for node in nodes if node.op == "placeholder"]
        self._guards, self._answers = guards, answers
        self._graph_name, self._globals = captured.backend_input.backend_id, function.__globals__
        self._function = FunctionType(captured.graph_capture_output.bytecode, self._globals)
        self.operators = sum(node.op.startswith("call") for node in nodes)
        # For each input: whether the caller passed it, as opposed to the module holding it.
        self.is_argument = [_is_argument(node._dynamo_source) for node in placeholders]

        branches = [node for node in nodes if node.target is _branch]
        self.truths: list[bool] = [node.args[1] for node in branches]  # that the graph has assumed
        self.tested, read = _ancestors_as_function([node.args[0] for node in branches])
        self.tested_inputs = [placeholders.index(node) for node in read]
        for node in branches:
            module.graph.erase_node(node)
        self.graph: Callable[..., Sequence[Any]] = _as_function(module)

    def holds_for(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether the guards hold. The graph's `truths` must be tested too."""
        if not self._guards.check({"module": module, "args": args, "kwargs": kwargs}):
            return False
        return all(question() == answer for question, answer in self._answers)

    def run(self, graph: Callable[..., Sequence[Any]], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Make the call, with this function in place of its graph. If that raises, the call has had no effect."""
        self._globals[self._graph_name] = graph
        try:
            return self._function(module, args, kwargs)
        finally:
            self._globals[self._graph_name] = None


def _is_argument(origin: Any) -> bool:
    return source.get_local_source_name(origin) in ("args", "kwargs")


def _as_function(module: fx.GraphModule) -> Callable[..., Any]:
    """Refuse what is not known to be pure, make checkpoints real ones again, and drop the examples."""
    for node in module.graph.nodes:
        if node.target is tag_activation_checkpoint:
            body = getattr(module, node.args[0].target)
            if node.kwargs.get("use_reentrant") is not False or "_checkpoint_context_fn" in body.meta:
                raise NotOneGraph("it has a reentrant or a selective checkpoint")
            _as_function(body)
            node.target = _checkpointed
        elif node.op == "call_module" or (node.op.startswith("call") and not _is_pure(node.target)):
            raise NotOneGraph(f"it calls {getattr(node.target, '__name__', node.target)}")
        node.meta, node.type = {}, None
    module.meta = {}
    module.recompile()
    return module.forward


def _checkpointed(body: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(body.forward, *args, **kwargs)


def _is_pure(target: Any) -> bool:
    if isinstance(target, str):
        return target not in _IMPURE_NAMES
    if isinstance(target, torch._ops.HigherOrderOperator) or getattr(target, "__name__", "") in _IMPURE_NAMES:
        return False
    module = getattr(target, "__module__", None) or getattr(target, "__objclass__", type(target)).__module__
    return module.partition(".")[0] in _PURE_MODULES and not module.startswith(_IMPURE_MODULES)


def _ancestors_as_function(ends: Sequence[fx.Node]) -> tuple[Callable[..., Any], list[fx.Node]]:
    """Return a function that computes these nodes, and the placeholders whose values it takes."""
    needed, waiting = set(), list(ends)
    while waiting:
        if (node := waiting.pop()) not in needed:
            needed.add(node)
            waiting += node.all_input_nodes
    in_order = sorted(needed, key=lambda node: (node.op != "placeholder", node))
    graph, copies = fx.Graph(), {}  # type: ignore[var-annotated]
    for node in in_order:
        if node.op == "get_attr":
            raise NotOneGraph("it branches on a tensor's values")
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in ends])
    return _as_function(fx.GraphModule(nn.Module(), graph)), [node for node in in_order if node.op == "placeholder"]


@contextmanager
def _as_plain_python(test: Test, answers: Answers) -> Iterator[None]:
    not_compiling = {function: each and False for function, each in torch_variables.tracing_state_functions().items()}
    unfinished: dict[Any, dict[ContextVar[Any], list[Any]]] = {}  # for each attempt at the trace
    with ExitStack() as stack:
        for context in (
            config.patch({name: value for name, value in _SETTINGS.items() if hasattr(config, name)}),
            _silence(),
            stock_calls(),
            utils.get_metrics_context(),
            utils.dynamo_timed("replay"),
            torch_function_mode_stack_state_mgr,
            torch.set_grad_enabled(torch.is_grad_enabled()),
            patched(torch_variables, tracing_state_functions=lambda: not_compiling),
            wrapped(symbolic_convert.InstructionTranslatorBase, step=around(functools.partial(_step, test))),
            wrapped(WrapperUserFunctionVariable, call_function=around(functools.partial(_call_wrapper, answers))),
            wrapped(variables.misc.LoggingLoggerVariable, call_method=around(functools.partial(_log, answers))),
            wrapped(builder.VariableBuilder, _wrap=around(functools.partial(_wrap, answers, unfinished))),
            patched(variables.misc.RandomVariable, call_method=_refuse_draw),
            patched(variables.user_defined, call_random_fn=_refuse_draw),
        ):
            stack.enter_context(context)
        yield
    if unfinished and any(unfinished.popitem()[1].values()):
        raise NotOneGraph("it leaves a context variable set")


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
        return any(type(each) is variables.BuiltinVariable and each.fn is bool for each in stack[-3:-1])
    return name in ("UNARY_NOT", "TO_BOOL") or "_IF_TRUE" in name or "_IF_FALSE" in name


def _truth_of(tensor: Any, output: Any, test: Test) -> bool:
    node = tensor.as_proxy().node
    function, placeholders = _ancestors_as_function([node])
    if output.current_tracer is not output.root_tracer or not all("grapharg" in each.meta for each in placeholders):
        raise NotOneGraph("it branches on a tensor's values", _current_line())
    values = [each.meta["grapharg"].example for each in placeholders]
    if any(isinstance(each, nn.Parameter) for each in values):  # to test it beforehand would cost a forward
        raise NotOneGraph("it branches on values that the weights decide", _current_line())
    (truth,) = test(function, [each.node.hint if isinstance(each, torch.SymInt) else each for each in values])
    output.create_proxy("call_function", _branch, (tensor.as_proxy(), truth), {})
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


def _reason_for(error: Exception) -> str:
    title = str(error).strip().partition("\n")[0][:100] or type(error).__name__
    return f"Dynamo cannot trace it ({title})"


def _line_of(error: Exception) -> Line | None:
    return _innermost(getattr(error, "real_stack", None) or ())


def _current_line() -> Line | None:
    return _innermost(torch._guards.TracingContext.extract_stack())


def _innermost(frames: Sequence[Any]) -> Line | None:
    """The script's own innermost line, or else a library's."""
    lines = [Line(each.filename, each.lineno) for each in reversed(frames) if each.filename != __file__]
    others = (each for each in lines if not each.file.startswith(f"{torch.__path__[0]}/"))
    return next(itertools.chain(filter(lambda line: is_users(line.file), lines), others, lines), None)
