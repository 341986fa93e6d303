"""From the graph that Dynamo gives to plain functions: the call's work, the tests that it assumes, and its views."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.utils.checkpoint import checkpoint

from abreast._base.frames import Line
from abreast._base.pure_graph import Finish
from abreast._torch import tree_leaves
from abreast._torch.holders import name_of_storage

_PURE_MODULES = ("torch", "_operator", "operator", "math", "builtins", "einops")
# What these do to autograd, to streams or to generators would not outlast the recording.
_IMPURE_NAMES = ("register_hook", "retain_grad", "backward", "grad", "requires_grad_", "manual_seed", "record_stream")
_IMPURE_MODULES = ("torch._dynamo", "torch.cuda", "torch.distributed", "torch.random", "torch._functorch")
_PURE_HELPERS = ("call_size", "call_storage_offset")  # of Dynamo's own


class NotOneGraph(Exception):
    """A call cannot be shown to be a pure graph."""

    def __init__(self, reason: str, line: Line | None = None) -> None:
        super().__init__(reason)
        self.line = line


def branch(tensor: Tensor, truth: bool) -> None:
    """Marks a place in a graph where Python has tested a tensor, and what it found."""


def as_function(module: fx.GraphModule) -> Callable[..., Any]:
    """Refuse what is not known to be pure, make checkpoints real ones again, and drop the examples."""
    for node in module.graph.nodes:
        if node.target is tag_activation_checkpoint:
            body = getattr(module, node.args[0].target)
            if node.kwargs.get("use_reentrant") is not False or "_checkpoint_context_fn" in body.meta:
                raise NotOneGraph("it has a reentrant or a selective checkpoint")
            as_function(body)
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
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    if isinstance(target, torch._ops.HigherOrderOperator) or name in _IMPURE_NAMES:
        return False
    if isinstance(target, str) or name in _PURE_HELPERS or getattr(target, "__module__", None) == __name__:
        return True
    module = getattr(target, "__module__", None) or getattr(target, "__objclass__", type(target)).__module__
    return module.partition(".")[0] in _PURE_MODULES and not module.startswith(_IMPURE_MODULES)


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def ancestors_as_function(ends: Sequence[fx.Node]) -> tuple[Callable[..., Any], list[fx.Node]]:
    """Return a function that computes these nodes, and the placeholders whose values it takes."""
    placeholders = ends[0].graph.find_nodes(op="placeholder") if ends else []
    symbols = {_example(each).node.expr: each for each in placeholders if isinstance(_example(each), torch.SymInt)}

    def sources(node: fx.Node) -> list[fx.Node] | None:
        """The lengths that a size follows from. The tensor that it was read off need not be computed."""
        sizes = _example(node) if isinstance(_example(node), torch.Size) else [_example(node)]
        if node.op == "placeholder" or not all(isinstance(each, torch.SymInt | int) for each in sizes):
            return None
        free = {symbol for each in sizes if isinstance(each, torch.SymInt) for symbol in each.node.expr.free_symbols}
        return [symbols[each] for each in sorted(free, key=str)] if free <= symbols.keys() else None

    needed, waiting = set(), list(ends)
    while waiting:
        if (node := waiting.pop()) not in needed:
            needed.add(node)
            waiting += node.all_input_nodes if (lengths := sources(node)) is None else lengths
    in_order = sorted(needed, key=lambda node: (node.op != "placeholder", node))
    graph, copies = fx.Graph(), {}  # type: ignore[var-annotated]
    for node in in_order:
        if node.op == "get_attr":
            raise NotOneGraph("it branches on a tensor's values")
        if (lengths := sources(node)) is None:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        else:
            size = _size_function(_example(node), [_example(each).node.expr for each in lengths])
            copies[node] = graph.call_function(size, tuple(map(copies.__getitem__, lengths)))
    graph.output([copies[node] for node in ends])
    return as_function(fx.GraphModule(nn.Module(), graph)), [node for node in in_order if node.op == "placeholder"]


def _size_function(example: Any, symbols: Sequence[Any]) -> Callable[..., Any]:
    is_shape = isinstance(example, torch.Size)
    terms = [
        each.node.expr if isinstance(each, torch.SymInt) else each for each in (example if is_shape else [example])
    ]

    def size(*lengths: int) -> Any:
        known = dict(zip(symbols, lengths, strict=True))
        numbers = [term if isinstance(term, int) else int(known.get(term) or term.subs(known)) for term in terms]
        return torch.Size(numbers) if is_shape else numbers[0]

    return size


def peel_views(graph: fx.Graph) -> Finish | None:
    """Take from a graph's results those that are views of an input or of one another, and return their bases instead.

    The function that is returned makes the views again, from the graph's inputs and its new results.
    """
    *nodes, output = graph.nodes
    placeholders, results = [node for node in nodes if node.op == "placeholder"], list(output.args[0])
    # An operator that works in place gives the very tensor that it was given.
    firsts = {id(_example(node)): node for node in reversed(nodes) if isinstance(_example(node), Tensor)}
    uses = Counter(name for node in (*placeholders, *results) for name in _storages_of(node))
    tail, copies, bases = fx.Graph(), {}, []  # type: ignore[var-annotated]
    inputs, given = tail.placeholder("inputs"), tail.placeholder("results")
    copies.update({node: tail.call_method("__getitem__", (inputs, at)) for at, node in enumerate(placeholders)})

    def again(node: fx.Node) -> fx.Node:
        is_shared = any(uses[name] > 1 for name in _storages_of(node))
        node = firsts.get(id(_example(node)), node) if is_shared else node
        if node not in copies and is_shared and _is_loose_view(node):
            copies[node] = tail.node_copy(node, again)
        elif node not in copies:
            copies[node] = tail.call_method("__getitem__", (given, len(bases)))
            bases.append(node)
        return copies[node]

    tail.output(list(map(again, results)))
    if bases == results:
        return None
    output.args = (tuple(bases),)
    module = fx.GraphModule(nn.Module(), tail)
    module.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    return as_function(module)


def _storages_of(node: fx.Node) -> set[object]:
    tensors = [each for each in tree_leaves(_example(node)) if isinstance(each, Tensor)]
    return {name_of_storage(each) for each in tensors}


def _is_loose_view(node: fx.Node) -> bool:
    """Whether it is a view that can be made later, since no gradient passes through it to the rest of the graph."""
    base = next(iter(node.all_input_nodes), None)
    if base is None or not _storages_of(node) or _storages_of(node) != _storages_of(base):
        return False
    if node.target == "detach" or not any(
        getattr(each, "requires_grad", False) for each in tree_leaves(_example(base))
    ):
        return True
    is_tracked = all(each.grad_fn is not None for each in tree_leaves(_example(node)))
    return is_tracked and all(user.op == "output" or _is_loose_view(user) for user in node.users)
