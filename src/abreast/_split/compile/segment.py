"""A run of operators with no collective in it, rewritten for each device's rows and compiled."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import repeat
from typing import Any

from torch import Tensor, fx

from abreast import _torch
from abreast._base.geometry import resized
from abreast._base.order import ORDER
from abreast._comm import copies
from abreast._ops.operators import aten, operator_of
from abreast._split.compile.forms import Form, local_arguments
from abreast._split.compile.rehearsal import Fact, Way
from abreast._split.compile.segment_routine import SegmentRoutine, listed
from abreast._split.plans.recipes import RowRecipe
from abreast._split.session import Session
from abreast._split.tensor import SplitTensor
from abreast._torch.compiling import Options, kernels_for


class Segment:
    """`inputs` and `outputs` are never views, so each has memory of its own."""

    def __init__(
        self,
        session: Session,
        facts: Mapping[fx.Node, Fact],
        nodes: Sequence[fx.Node],
        outputs: Sequence[fx.Node],
        options: Options,
    ) -> None:
        self.outputs = outputs
        self._options = options
        recipes = {node: recipe for node in nodes if (recipe := facts[node].recipe) is not None}
        # What is all whole runs once, also where a process holds several parts: it may draw.
        shares = [_Share(facts, nodes, outputs, slot) for slot in range(len(session.devices.held) if recipes else 1)]
        self.inputs = shares[0].inputs
        self._graphs = [share.graph for share in shares]
        self._kernels: list[Callable[[list[Tensor]], Any]] = []
        self._takes: list[Form] = [facts[node].form for node in self.inputs]  # type: ignore[misc]
        self._joins = [facts[node].form for node in outputs]
        self._keeps = [form and form.followers_keep() for form in self._joins]
        self._followers = session.devices.followers if any(self._keeps) else None
        others = range(1, session.devices.count) if self._followers else ()
        self._followers_graphs = {device: listed(_Share(facts, nodes, outputs, device).graph) for device in others}
        self._routines: dict[Hashable, SegmentRoutine] = {}  # by how the inputs lie in their storages

    def run(self, inputs: list[Any]) -> list[Any]:
        """It empties the list."""
        with ORDER:
            held = [form.held_so(value) for form, value in zip(self._takes, inputs, strict=True)]
            inputs.clear()
            rows = [list(map(Form.take, self._takes, held, repeat(slot))) for slot in range(len(self._graphs))]
            remotes = iter(self._instruct(held))
            # A segment writes to none of its inputs. Those that have no copy must be free to go early.
            wholes = [each for each in held if _torch.plain_storage(each) is not None and copies.record_of(each)]
            del held
        with _torch.not_intercepting():
            if not self._kernels:
                self._kernels = [kernels_for(*each, self._options) for each in zip(self._graphs, rows, strict=True)]
            try:
                results = copies.only_reading(wholes, self._run_kernels, rows)
            except Exception:
                if self._followers is not None:
                    with ORDER:
                        self._followers.stream.forgive()
                raise
        return [
            form and form.join(each, next(remotes, None) if keep else None)
            for form, keep, each in zip(self._joins, self._keeps, zip(*results, strict=True), strict=True)
        ]

    def _run_kernels(self, rows: list[list[Tensor]]) -> list[Any]:
        return [kernels(row) for kernels, row in zip(self._kernels, rows, strict=True)]

    def _instruct(self, held: list[Any]) -> list[Any]:
        if self._followers is None:
            return []
        key = tuple(getattr(each, "split_layout", None) for each in held)
        if (routine := self._routines.get(key)) is None:
            takes = list(map(Form.followers_take, self._takes, held))
            routine = SegmentRoutine(self._followers_graphs, dict(self._options), takes, self._keeps)
            self._routines[key] = routine
        row = [each.split_storage.remote if isinstance(each, SplitTensor) else each for each in held]
        return self._followers.run(routine, [row], sum(map(bool, self._keeps)))[0]


class _Share:
    """One device's graph."""

    def __init__(
        self, facts: Mapping[fx.Node, Fact], nodes: Sequence[fx.Node], outputs: Sequence[fx.Node], device: int
    ) -> None:
        self.graph = fx.Graph()
        self.inputs: list[fx.Node] = []
        self._facts = facts
        self._device = device
        self._local: dict[fx.Node, fx.Node] = {}
        self._start = self.graph.output(())
        with self.graph.inserting_before(self._start):
            for node in nodes:
                self._copy(node)
        self._start.args = (tuple(map(self._local.__getitem__, outputs)),)

    def _find(self, node: fx.Node) -> fx.Node:
        if node not in self._local and self._facts[node].way is Way.VIEW:
            self._copy(node)
        elif node not in self._local:
            with self.graph.inserting_before(next(each for each in self.graph.nodes if each.op != "placeholder")):
                self._local[node] = self.graph.placeholder(f"input_{len(self.inputs)}")
            self.inputs.append(node)
        return self._local[node]

    def _copy(self, node: fx.Node) -> None:
        fact = self._facts[node]
        args: Any = list(fx.map_arg(node.args, self._find))  # type: ignore[arg-type]
        kwargs: Any = dict(fx.map_arg(node.kwargs, self._find))  # type: ignore[arg-type]
        if fact.recipe is not None:
            names = operator_of(node.target).names
            in_schema = [*args, *map(kwargs.get, names[len(args) :])]
            self._follow(fact.recipe, in_schema)
            args, kwargs = in_schema[: len(args)], {name: in_schema[names.index(name)] for name in kwargs}
        elif fact.way is Way.VIEW and fact.form is not None:
            args = local_arguments(node.target, args, fact.form.local(self._device))
        self._local[node] = self.graph.call_function(node.target, tuple(args), kwargs)  # type: ignore[arg-type]

    def _follow(self, recipe: RowRecipe, arguments: list[Any]) -> None:
        assert recipe.cut is not None
        start, length = recipe.cut.bounds[self._device], recipe.cut.rows(self._device)
        for place, axis in recipe.cuts:
            rows = self.graph.call_function(aten.slice.Tensor, (place.get(arguments), axis, start, start + length))
            place.put(arguments, rows)
        for place, axis in recipe.sizes:
            size = place.get(arguments)
            place.put(arguments, length if isinstance(size, int) else list(resized(size, axis, length)))
