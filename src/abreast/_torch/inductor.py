"""Inductor's private parts: its capture of a graph, its random draws, and its kernels for a plain function."""

import contextvars
import functools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch import config as autograd_config
from torch._inductor import inductor_prims
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from abreast._base.order import works_for_holder
from abreast._torch import not_intercepting

Options = Mapping[str, Any]
Boxed = Callable[[list[Any]], Any]  # takes a list of inputs, which it may empty
Form = tuple[Sequence[int | None], Sequence[int], torch.dtype, torch.device]  # sizes, of which None is any, and strides

# Replay has CUDA graphs of its own, and frozen weights would hide from the cut.
_NEVER = {"triton.cudagraphs": False, "freezing": False, "cpp_wrapper": False}
# Padding is chosen by timing, which the parts' shapes would not bear out. Both are done for the parts, later.
_ON_WHOLE_SHAPES = {"shape_padding": False, "pattern_matcher": False}


def _uncached() -> Any:
    """This cache skips the compiler that we pass. The one beneath it, of kernels, stays on."""
    return autograd_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)


def differentiate(
    graph: fx.GraphModule, inputs: Sequence[Any], options: Options, compiler: Callable[[fx.GraphModule, bool], Boxed]
) -> Any:
    """Do what Inductor does to a captured graph, up to its kernels. `compiler` gets each half, and if it is a backward.

    Operators stay as eager mode has them. Only random draws take Inductor's form.
    """

    def inner(aten_graph: fx.GraphModule, examples: Any, *, is_backward: bool = False, **others: Any) -> Any:
        run: Any = functools.partial(compiler(aten_graph, is_backward))
        run._boxed_call = True
        return run

    with torch._inductor.config.patch(dict(options)):
        table = select_decomp_table()
    seeded = torch.Tag.nondeterministic_seeded
    draws = {op: how for op, how in table.items() if seeded in getattr(op, "tags", ())}
    with _uncached(), autograd_config.patch(force_non_lazy_backward_lowering=True):
        made: Any = compile_fx(graph, inputs, inner, {**options, **_NEVER, **_ON_WHOLE_SHAPES}, draws)  # type: ignore[arg-type]
    return autograd_config.patch(check_custom_op_aliasing=False)(made)  # or its first call would run other operators


def own_operators_by(compiled_draw: Callable[..., Tensor]) -> dict[Any, Callable[..., Tensor]]:
    """Their eager kernels draw other numbers than their compiled ones. These draw the compiled ones'."""
    most = torch.iinfo(torch.int64)
    return {
        inductor_prims.seeds: lambda count, device: torch.randint(most.min, most.max, [count], device=device),
        inductor_prims.lookup_seed: lambda seeds, at: seeds[at].clone(),
        inductor_prims.random: lambda size, seed, kind, **_: compiled_draw(seed, size, kind, []),
        inductor_prims.randint: lambda low, high, size, seed: compiled_draw(seed, size, "randint", [low, high]),
        inductor_prims.force_stride_order: lambda tensor, stride: tensor,
    }


def draw(seed: Tensor, size: Sequence[int], kind: str, bounds: tuple[int, ...]) -> Tensor:
    """Each number depends only on the seed and on its place, so one kernel serves every shape."""
    count = math.prod(size)
    (numbers,) = _drawing(kind, bounds, seed.device)([seed, seed.expand(max(count, 2))])
    return (numbers if count > 1 else numbers[:count].clone()).view(size)  # type: ignore[no-any-return]


@functools.cache
def _drawing(kind: str, bounds: tuple[int, ...], device: torch.device) -> Boxed:
    def numbers(seed: Tensor, like: Tensor) -> list[Tensor]:
        size = [like.shape[0]]
        return [inductor_prims.randint(*bounds, size, seed) if bounds else inductor_prims.random(size, seed, kind)]

    return kernels_for(numbers, [((), (), torch.int64, device), ((None,), (0,), torch.int64, device)], {})


def kernels_for(function: Callable[..., list[Tensor]], forms: Sequence[Form], options: Options) -> Boxed:
    """Compile a function of plain tensors. The result empties the list that it is given, and frees each input early."""
    made = []

    def inner(*args: Any, **kwargs: Any) -> Any:
        made.append(compile_fx_inner(*args, **kwargs))
        return made[-1]

    own_card = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def compile_it() -> None:
        works_for_holder.set(True)  # timing a kernel waits for the card, and may capture a graph
        if own_card is not None:  # a new thread starts on the first card
            torch.cuda.set_device(own_card)
        with torch.no_grad(), _uncached(), not_intercepting():
            with FakeTensorMode(allow_non_fake_inputs=True, shape_env=(shapes := ShapeEnv())):
                fakes = [
                    torch.empty_strided([_any(shapes) if n is None else n for n in size], stride, dtype=kind, device=at)
                    for size, stride, kind, at in forms
                ]
                graph = make_fx(function)(*fakes)
            graph.graph.eliminate_dead_code()
            graph.recompile()
            compile_fx(graph, fakes, inner, {**options, **_NEVER})

    drawn = random.getstate()  # compiling may time kernels on random data
    # This thread is inside another compiled call, whose modes and dispatch keys a new thread does not have.
    with torch.random.fork_rng([] if own_card is None else [own_card]), ThreadPoolExecutor(1) as thread:
        thread.submit(contextvars.copy_context().run, compile_it).result()
    random.setstate(drawn)
    kernels: Boxed = made[0]
    return kernels


def _any(shapes: Any, typical: int = 1 << 20) -> Any:
    source = torch._dynamo.source.ConstantSource("length")
    symbol = shapes.create_symbol(typical, source, torch.fx.experimental.symbolic_shapes.DimDynamic.DYNAMIC)
    return shapes.create_symintnode(symbol, hint=typical, source=source)
