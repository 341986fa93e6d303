"""The private parts by which `torch.compile` gets our backend. Import this only after `torch._dynamo`."""

import functools
import gc
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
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
from abreast._torch.calling import OwnTrace
from abreast._torch.capturing import is_capturing

_C: Any = torch._C


def in_place_of_inductor(backend_for: Callable[[Mapping[str, Any]], Any]) -> AbstractContextManager[None]:
    """Every other backend would read a split tensor's memory, and is turned off."""
    stock = eval_frame._optimize

    def optimize(rebuild: Any, backend: Any = "inductor", **others: Any) -> Any:
        if getattr(backend, "compiler_name", backend) != "inductor":
            if is_capturing():
                return stock(rebuild, backend, **others)
            return stock(rebuild, backend, **{**others, "disable": True})
        others |= {"nopython": False}  # our own patches can break a graph that is whole on one device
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


def is_held_by_module(graph_input: object) -> bool:
    return getattr(graph_input, "_dynamo_static_input_type", None) is not None
