"""Dynamo's and Inductor's private parts. Import this only once the script has imported `torch._dynamo`."""

import contextvars
import functools
import gc
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import eval_frame, output_graph, trace_rules
from torch._dynamo.variables import builder
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.weak import WeakIdKeyDictionary

from abreast._base.patching import around, patched, wrapped
from abreast._torch import not_intercepting
from abreast._torch.calling import OwnTrace
from abreast._torch.capturing import is_capturing

_C: Any = torch._C
Options = Mapping[str, Any]  # Inductor's
# Takes a graph of aten operators, and whether it is a backward. The result takes a list of inputs, which it may empty.
GraphCompiler = Callable[[fx.GraphModule, Options, bool], Callable[[list[Any]], Any]]

# A replayed CUDA graph would overwrite parts that the script still holds, and frozen weights would hide from the cut.
_NEVER = {"triton.cudagraphs": False, "freezing": False, "cpp_wrapper": False}
# Padding is chosen by timing, which the parts' shapes would not bear out. Both are done for the parts, later.
_ON_WHOLE_SHAPES = {"shape_padding": False, "pattern_matcher": False}


def in_place_of_inductor(backend_for: Callable[[Options], Any]) -> AbstractContextManager[None]:
    """Every other backend would read a split tensor's memory, and is turned off."""
    stock = eval_frame._optimize

    def optimize(rebuild: Any, backend: Any = "inductor", **others: Any) -> Any:
        if getattr(backend, "compiler_name", backend) != "inductor":
            if is_capturing():
                return stock(rebuild, backend, **others)
            return stock(rebuild, backend, **{**others, "disable": True})
        # Our own patches can break a graph that is whole on one device.
        others |= {"nopython": False, "dynamic": False}
        return stock(rebuild, backend_for(getattr(backend, "config", {})), **others)

    return patched(eval_frame, _optimize=optimize)


def around_backends(compile_graph: Callable[..., Any]) -> AbstractContextManager[None]:
    """It is given what calls the script's backend, whether that is Inductor, the graph and its inputs."""
    stock = output_graph.OutputGraph.call_user_compiler

    def call_user_compiler(captured: Any, *args: Any, **kwargs: Any) -> Any:
        if OwnTrace.is_under_way:
            return stock(captured, *args, **kwargs)
        own = captured.compiler_fn

        @functools.wraps(own)
        def backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
            is_inductor = getattr(own, "_compiler_name", None) == "inductor"
            return compile_graph(functools.partial(own, graph, inputs), is_inductor, graph, inputs)

        with patched(captured, compiler_fn=backend):
            return stock(captured, *args, **kwargs)

    torch._dynamo.reset_code_caches()
    return patched(output_graph.OutputGraph, call_user_compiler=call_user_compiler)


@functools.cache
def never_trace(package: Path, nor_what_it_calls: Path) -> None:
    trace_rules.SKIP_DIRS.append(f"{package}/")
    trace_rules._recompile_re()
    codes = [each.__code__ for each in gc.get_objects() if type(each) is FunctionType]
    never_trace_within([code for code in codes if code.co_filename.startswith(f"{nor_what_it_calls}/")])


def trace_through(file: str) -> None:
    """An exception to `never_trace`, for a wrapper that stands between the script's code and a module's."""
    trace_rules.get_legacy_mod_inlinelist().add(file)


def never_trace_within(codes: list[CodeType]) -> None:
    frames = _C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    while codes:
        frames.set_code_exec_strategy(code := codes.pop(), strategy)
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]


class _WithHistory(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor, results: list[Tensor]) -> Tensor:
        return results[0]


def _hollow_twin(tensor: Tensor, storages: dict[int, Any], storage_of: Callable[[Any], object]) -> Tensor:
    """A plain tensor with no memory, that is like `tensor` in all that tracing asks."""
    number = tensor.item() if tensor.is_cpu and tensor.dim() == 0 else None  # tracing reads these
    with torch.inference_mode(tensor.is_inference()), torch.set_grad_enabled(True), _C._DisableTorchDispatch():
        key = id(storage_of(tensor))
        if key not in storages:
            storages[key] = _C._construct_storage_from_data_pointer(0, tensor.device, 1 << 60)
        twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        twin.set_(storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())
        _C._set_conj(twin, tensor.is_conj())
        _C._set_neg(twin, tensor.is_neg())
        if number is not None:
            twin = torch.tensor(number, dtype=tensor.dtype, device="cpu")
        if isinstance(tensor, torch.nn.Parameter):
            return Tensor._make_subclass(torch.nn.Parameter, twin, tensor.requires_grad)
        if tensor.is_leaf:
            return twin.requires_grad_(tensor.requires_grad)
        with_history: Tensor = _WithHistory.apply(torch.empty(0, requires_grad=True), [twin])
        return with_history


@contextmanager
def traced_as_plain(kinds: Collection[type], storage_of: Callable[[Any], object]) -> Iterator[None]:
    """Tensors of these classes are traced as if they were plain."""
    of_traces = WeakIdKeyDictionary()

    def wrap(stock: Any, self: Any, value: Any) -> Any:
        if type(value) not in kinds:
            return stock(self, value)
        variable = self.wrap_tensor(value)
        variable.as_proxy().node.type = Tensor
        return variable

    def subclass_of(stock: Any, value: Any) -> Any:
        return None if type(value) in kinds else stock(value)

    def from_tensor(stock: Any, mode: FakeTensorMode, tensor: Tensor, **options: Any) -> Any:
        if type(tensor) in kinds:
            twins, storages = of_traces.setdefault(mode, (WeakIdKeyDictionary(), {}))
            if tensor not in twins:
                twins[tensor] = _hollow_twin(tensor, storages, storage_of)
            tensor = twins[tensor]
        return stock(mode, tensor, **options)

    with (
        wrapped(builder.VariableBuilder, _wrap=around(wrap)),
        wrapped(builder, infer_subclass_type=around(subclass_of)),
        wrapped(FakeTensorMode, from_tensor=around(from_tensor)),
    ):
        yield


def _uncached() -> Any:
    """This cache skips the compiler that we pass. The one beneath it, of kernels, stays on."""
    from torch._functorch import config

    return config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)


def differentiate(graph: fx.GraphModule, inputs: Sequence[Any], options: Options, compiler: GraphCompiler) -> Any:
    """What Inductor does to a captured graph, up to the point where it would make kernels, which `compiler` does.

    Operators stay as eager mode has them. Only random draws take Inductor's form.
    """
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.decomposition import select_decomp_table

    def inner(aten_graph: fx.GraphModule, examples: Any, *, is_backward: bool = False, **others: Any) -> Any:
        compiled = compiler(aten_graph, options, is_backward)

        def run(inputs: list[Any]) -> Any:
            return compiled(inputs)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    with torch._inductor.config.patch(dict(options)):
        table = select_decomp_table()
    seeded = torch.Tag.nondeterministic_seeded
    draws = {op: how for op, how in table.items() if seeded in getattr(op, "tags", ())}
    with _uncached():
        return compile_fx(graph, inputs, inner, {**options, **_NEVER, **_ON_WHOLE_SHAPES}, draws)  # type: ignore[arg-type]


def load_own_operators() -> None:
    """Inductor's, which a graph from another process may name."""
    import torch._inductor.inductor_prims  # noqa: F401


def is_seeded_draw(op: Any) -> bool:
    """Inductor's own operators, whose eager kernels draw other numbers than their compiled ones."""
    return str(op).startswith("prims.inductor_") and "stride" not in str(op)


def kernels_for(graph: fx.Graph, inputs: Sequence[Tensor], options: Options) -> Callable[[list[Tensor]], Any]:
    """Compile a graph of plain tensors. The result empties the list that it is given, and frees each input early."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    made = []

    def inner(*args: Any, **kwargs: Any) -> Any:
        made.append(compile_fx_inner(*args, **kwargs))
        return made[-1]

    own_card = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def compile_it() -> None:
        if own_card is not None:  # a new thread starts on the first card, and a follower's graph names none
            torch.cuda.set_device(own_card)
        with FakeTensorMode(allow_non_fake_inputs=True):
            fakes = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in inputs]
        with torch.no_grad(), _uncached(), not_intercepting():
            compile_fx(fx.GraphModule(torch.nn.Module(), graph), fakes, inner, {**options, **_NEVER})

    drawn = random.getstate()  # compiling may time kernels on random data
    # This thread is inside another compiled call, whose modes and dispatch keys a new thread does not have.
    with torch.random.fork_rng({x.device.index for x in inputs if x.is_cuda}), ThreadPoolExecutor(1) as thread:
        thread.submit(contextvars.copy_context().run, compile_it).result()
    random.setstate(drawn)
    kernels: Callable[[list[Tensor]], Any] = made[0]
    return kernels
