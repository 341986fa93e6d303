"""Runs a captured graph once on split tensors, only to learn how each operator is split. The results are dropped."""

import operator as python
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch
from torch import Tensor, fx, nn

from abreast import _torch
from abreast._base.order import ORDER
from abreast._base.patching import patched
from abreast._ops.operators import OWN_NAMESPACES, aten, operator_of
from abreast._ops.repeatable import repeatable
from abreast._ops.rules.entries import GRAPH_ENTRIES
from abreast._split.axis_choice import Site
from abreast._split.compile import eager
from abreast._split.compile.forms import Form, form_of, is_local_view
from abreast._split.dispatch import plan_for
from abreast._split.plans.recipes import RowRecipe
from abreast._split.session import Session
from abreast._split.shard.sharded_tensor import ShardedTensor
from abreast._split.tally import Tally
from abreast._split.tensor import SplitTensor, is_split
from abreast._split.wrapper import is_ordinary
from abreast._torch.compiling import is_seeded_draw

_RESHAPES = (aten.view.default, aten._unsafe_view.default)


class Way(Enum):
    GIVEN = "an input or a constant"
    EAGER = "runs through dispatch, as it would without the compiler"
    COMPILED = "every device does its share with no collective"
    VIEW = "is made again wherever it is needed"


@dataclass
class Fact:
    way: Way
    form: Form | None = None  # of a result that is one tensor
    recipe: RowRecipe | None = None  # None where all is whole
    work: int = 0
    leaves: frozenset[str] = field(default_factory=frozenset)  # the kinds of input that it descends from


class Rehearsal:
    """`graph` is the captured one, with nodes added where an input is cut or a sum is needed whole."""

    def __init__(self, session: Session, module: fx.GraphModule, inputs: Sequence[Any], *, is_backward: bool) -> None:
        self.graph = fx.Graph()
        self.facts: dict[fx.Node, Fact] = {}
        self.constants: dict[fx.Node, Any] = {}
        self.sites: dict[Site, int | None] = {}  # with the axis that each has chosen
        self.is_backward = is_backward
        self._session = session
        self._cuts = not is_backward and _torch.is_intercepting()
        self._values: dict[fx.Node, Any] = {}
        self._added: dict[tuple[Any, fx.Node], fx.Node] = {}
        cards = sorted({each.device.index for each in inputs if isinstance(each, Tensor) and each.is_cuda})
        with (
            torch.random.fork_rng(cards),
            patched(session, tally=Tally()),
            torch.no_grad(),
            _torch.not_intercepting(),
        ):
            self._go_through(module, iter(inputs))
        self._values.clear()

    def _go_through(self, module: fx.GraphModule, inputs: Any) -> None:
        copies: dict[fx.Node, fx.Node] = {}
        last_uses = {argument: node for node in module.graph.nodes for argument in node.all_input_nodes}
        for node in module.graph.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)  # type: ignore[arg-type]
            if node.op == "output":
                self.graph.output(args[0])  # type: ignore[index]
            elif node.op == "call_function":
                copies[node] = self._prepare(node.target, list(args), kwargs)  # type: ignore[arg-type]
            else:
                is_input = node.op == "placeholder"
                value = next(inputs) if is_input else python.attrgetter(str(node.target))(module)
                copies[node] = given = self.graph.placeholder(node.name)
                leaves = {"weight" if isinstance(value, nn.Parameter) else "data"} if is_input else set()
                self.facts[given] = Fact(Way.GIVEN, form_of(value), leaves=frozenset(leaves))
                self._values[given] = value
                if not is_input:
                    self.constants[given] = value
            for argument in node.all_input_nodes:
                if last_uses[argument] is node:
                    self._values.pop(copies[argument], None)

    def _prepare(self, target: Any, args: list[Any], kwargs: Mapping[str, Any]) -> fx.Node:
        if target in _RESHAPES and not _can_view(self._values[args[0]], args[1]):
            # The trace's strides are a guess, which a kernel need not keep.
            args[0] = self._add(aten.clone.default, [args[0]], {"memory_format": torch.contiguous_format})
        if self._cuts and (entry := GRAPH_ENTRIES.get(target)) is not None and entry.weight is not None:
            self._cut_at(target, args, entry.weight, entry.input)
        if isinstance(target, _torch.OpOverload) and not target.is_view:
            given: list[fx.Node] = []
            fx.map_arg((args, kwargs), given.append)  # type: ignore[arg-type]
            if any(is_split(self._values[each]) for each in given):
                args, kwargs = fx.map_arg((args, kwargs), self._summed)  # type: ignore[arg-type, assignment]
        return self._add(eager.SPELLED_OUT.get(target, target), args, kwargs)

    def _summed(self, node: fx.Node) -> fx.Node:
        """Beside rows, sums and sharded weights are needed whole. A step for that lets the operator be compiled."""
        value = self._values[node]
        if isinstance(value, ShardedTensor):  # anew for each use, so that the copy need not last
            return self._add(eager.gathered, [node], {})
        if not isinstance(value, SplitTensor) or value.split_layout.held_as is not None:
            return node
        return self._once(eager.added_up, node)

    def _once(self, function: Callable[..., Any], node: fx.Node) -> fx.Node:
        if (function, node) not in self._added:
            self._added[function, node] = self._add(function, [node], {})
        return self._added[function, node]

    def _cut_at(self, target: Any, args: list[Any], weight_at: int, input_at: int) -> None:
        x, weight = args[input_at], args[weight_at]
        if self.facts[weight].leaves != {"weight"} or "data" not in self.facts[x].leaves or is_split(self._values[x]):
            return
        # A product's input has been flattened, and the batch is one of the axes that it had before.
        is_flat = x.target in _RESHAPES and self._shape(x.args[0])[-1:] == self._shape(x)[-1:]
        source = x.args[0] if is_flat else x
        if (eager.Cutter, source) not in self._added:
            value = self._values[x].view(self._shape(source))
            cutter = eager.Cutter(self._session, target, value, self._values[weight])
            self._values.setdefault(source, value)
            self._added[eager.Cutter, source] = self._add(cutter.cut, [source], {})
            self.sites[cutter.site] = cutter.site.axis
        cut = self._added[eager.Cutter, source]
        args[input_at] = self._prepare(aten.view.default, [cut, x.args[1]], {}) if is_flat else cut

    def _shape(self, node: fx.Node) -> tuple[int, ...]:
        form = self.facts[node].form
        assert form is not None
        return form.window.size

    def _add(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> fx.Node:
        node = self.graph.call_function(target, tuple(args), dict(kwargs))
        values, keywords = fx.map_arg((node.args, node.kwargs), self._values.__getitem__)  # type: ignore[misc]
        result, way, recipe = self._run(node, values, keywords)
        entry = GRAPH_ENTRIES.get(target)
        work = 0 if entry is None else entry.work(result[0] if isinstance(result, tuple) else result, *values)
        leaves = frozenset().union(*(self.facts[each].leaves for each in node.all_input_nodes))
        self.facts[node] = Fact(way, form_of(result), recipe, work, leaves)
        self._values[node] = result
        return node

    def _run(self, node: fx.Node, args: Any, kwargs: Any) -> tuple[Any, Way, RowRecipe | None]:
        target: Any = node.target
        if target is python.getitem:
            return target(*args), self.facts[node.all_input_nodes[0]].way, None
        if not isinstance(target, _torch.OpOverload):
            return target(*args, **kwargs), Way.EAGER, None
        operator = operator_of(target)
        if operator.written:  # only the script's own tensors are written, and that must happen once
            return args[0], Way.EAGER, None
        tensors = [each for each in _torch.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if not any(isinstance(each, SplitTensor) for each in tensors):
            result = target(*args, **kwargs)
            way = self._way_when_whole(target, tensors, result)
            return result, Way.EAGER if way is Way.COMPILED and self._is_repeated(node) else way, None
        if any(isinstance(each, ShardedTensor) for each in tensors):
            return target(*args, **kwargs), Way.EAGER, None
        if operator.is_view:
            result = target(*args, **kwargs)
            return result, Way.VIEW if is_local_view(target, args, kwargs, result) else Way.EAGER, None
        args, kwargs = _as_dispatched(args), {name: _as_dispatched(value) for name, value in kwargs.items()}
        plan = plan_for(target, args, kwargs)
        with ORDER, _torch.beneath_autograd():
            result = plan.run(args, kwargs)
        recipe = plan.recipe
        if not isinstance(recipe, RowRecipe) or not recipe.is_pure or self._is_leads_own(target):
            return result, Way.EAGER, None
        return result, Way.COMPILED, recipe

    def _is_leads_own(self, op: Any) -> bool:
        """Someone else's operator is not registered on a follower, whose compiler would need that."""
        return self._session.devices.followers is not None and op.namespace not in OWN_NAMESPACES

    def _is_repeated(self, node: fx.Node) -> bool:
        """Followers repeat a weight's cast if it is dispatched. Out of a compiled kernel it would be sent each step."""
        is_of_weights = {leaf for each in node.all_input_nodes for leaf in self.facts[each].leaves} == {"weight"}
        return is_of_weights and self._session.devices.followers is not None and node.target in repeatable()

    def _way_when_whole(self, op: Any, tensors: Sequence[Tensor], result: Any) -> Way:
        results = [each for each in _torch.tree_leaves(result) if each is not None]
        if self._is_leads_own(op) or not all(isinstance(x, Tensor) and _is_usual(x) for x in (*tensors, *results)):
            return Way.EAGER
        if operator_of(op).is_view:
            return Way.VIEW if op is not aten.as_strided.default else Way.EAGER
        if is_seeded_draw(op):
            return Way.COMPILED
        if torch.Tag.nondeterministic_seeded in op.tags or torch.Tag.dynamic_output_shape in op.tags:
            return Way.EAGER
        # Each follower tunes its own kernels, and a whole tensor must be equal on all devices to the last bit.
        may_vary = tensors and tensors[0].is_cuda and self._session.devices.followers is not None
        return Way.EAGER if may_vary and torch.Tag.pointwise not in op.tags and op not in _EXACT else Way.COMPILED


_EXACT = (aten._to_copy.default, aten.clone.default, aten.cat.default, aten.embedding.default)


def _as_dispatched(value: Any) -> Any:
    """A graph has lists of a class of its own, which a plan's key would not look into."""
    return list(map(_as_dispatched, value)) if isinstance(value, list | tuple) else value


def _is_usual(tensor: Tensor) -> bool:
    return is_ordinary(tensor) and not (tensor.is_conj() or tensor.is_neg())


def _can_view(tensor: Tensor, size: Sequence[int]) -> bool:
    try:
        torch.empty_strided(tensor.shape, tensor.stride(), device="meta").view(size)
    except (RuntimeError, ValueError):
        return False
    return True
