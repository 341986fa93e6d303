"""A captured graph as a list of steps: compiled segments, and between them the operators that need dispatch."""

import operator as python
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch import fx

from abreast import _torch
from abreast._ops.operators import operator_of
from abreast._ops.rules.entries import ENTRIES
from abreast._split.compile import eager
from abreast._split.compile.rehearsal import Fact, Rehearsal, Way
from abreast._split.compile.segment import Segment
from abreast._split.session import Session
from abreast._split.tally import Reason, Why
from abreast._torch.compiling import Options, is_seeded_draw

Step = fx.Node | Segment

# A segment ends once it has made gradients, or read gathered weights, of so many bytes. Each is compiled by itself.
SEGMENT_BYTES, _MOST_SEGMENTS = 25 << 20, 16


class StagedGraph:
    def __init__(self, session: Session, rehearsal: Rehearsal, options: Options) -> None:
        self._session = session
        self._facts = facts = rehearsal.facts
        self._constants = rehearsal.constants
        self._sites = rehearsal.sites
        *nodes, self._output = rehearsal.graph.nodes
        self._inputs = [node for node in nodes if facts[node].way is Way.GIVEN and node not in self._constants]
        nodes = _needed(nodes, self._output)
        self._steps: list[Step] = []
        self._viewed: set[fx.Node] = set()
        for stage, members in sorted(_stages(nodes, facts).items()):
            if stage % 2:
                inside = set(members)
                outputs = [node for node in members if self._is_needed_outside(node, inside)]
                self._steps += [Segment(session, facts, members, outputs, options)] if outputs else []
            else:
                self._steps += [step for node in members for step in (*self._views_for(node), node)]
        self._steps += self._views_for(self._output)
        last_uses = {node: at for at, step in enumerate(self._steps) for node in _reads(step)}
        self._frees: list[list[fx.Node]] = [[] for _ in self._steps]
        for node in last_uses.keys() - self._output.all_input_nodes:
            self._frees[last_uses[node]].append(node)
        gradients = set(self._output.all_input_nodes if rehearsal.is_backward else ())
        self._gradients = [[node for node in _makes(step) if node in gradients] for step in self._steps]
        # What runs eagerly under an entry's name is counted there.
        self._work = [
            (Why(operator_of(node.target).name, Reason.NO_WEIGHT), facts[node].work, _is_split(node, facts))
            for node in nodes
            if facts[node].work and (facts[node].way is Way.COMPILED or node.target not in ENTRIES)
        ]

    @property
    def is_outdated(self) -> bool:
        return any(site.axis != axis for site, axis in self._sites.items())

    def _is_needed_outside(self, node: fx.Node, inside: set[fx.Node]) -> bool:
        return any(
            self._is_needed_outside(user, inside)
            if user in self._facts and self._facts[user].way is Way.VIEW
            else user not in inside
            for user in node.users
        )

    def _views_for(self, node: fx.Node) -> Iterator[fx.Node]:
        for view in node.all_input_nodes:
            if self._facts[view].way is Way.VIEW and view not in self._viewed:
                self._viewed.add(view)
                yield from (*self._views_for(view), view)

    def run(self, inputs: list[Any]) -> list[Any]:
        values = dict(zip(self._inputs, inputs, strict=True)) | self._constants
        inputs.clear()
        for step, frees, gradients in zip(self._steps, self._frees, self._gradients, strict=True):
            if isinstance(step, Segment):
                given = [values[node] for node in step.inputs]
                for node in frees:
                    del values[node]
                values.update(zip(step.outputs, step.run(given), strict=True))
            else:
                values[step] = self._run_eagerly(step, values)
                for node in frees:
                    del values[node]
            for node in gradients:
                if len(node.users) == 1:
                    values[node] = self._session.gradients.passes.early(values[node])
        self._count()
        return list(fx.map_arg(self._output.args[0], values.__getitem__))  # type: ignore[arg-type]

    def _run_eagerly(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)  # type: ignore[misc]
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def _count(self) -> None:
        tally = self._session.tally
        for why, work, is_split in self._work:
            if is_split:
                tally.ran_split(work)
            elif _torch.is_intercepting():
                tally.ran_whole(why, work)
        for site in self._sites:
            site.feeds_work |= any(is_split for _, _, is_split in self._work)


def _is_split(node: fx.Node, facts: Mapping[fx.Node, Fact]) -> bool:
    results = [node, *(user for user in node.users if user.target is python.getitem)]
    return any((form := facts[each].form) is not None and form.layout is not None for each in results)


def _reads(step: Step) -> list[fx.Node]:
    return step.inputs if isinstance(step, Segment) else step.all_input_nodes


def _makes(step: Step) -> Sequence[fx.Node]:
    return step.outputs if isinstance(step, Segment) else [step]


def _travelling_bytes(node: fx.Node, fact: Fact) -> int:
    """Of a weight that is gathered, or of a sum that a kernel makes."""
    if fact.form is None:
        return 0
    is_sum = fact.way is Way.COMPILED and fact.form.layout is not None and fact.form.layout.held_as is None
    return prod(fact.form.window.size) * fact.form.itemsize if is_sum or node.target is eager.gathered else 0


def _is_on_sums(node: fx.Node, facts: Mapping[fx.Node, Fact]) -> bool:
    forms = [facts[each].form for each in (node, *node.all_input_nodes)]
    return all(form is not None and form.layout is not None and form.layout.held_as is None for form in forms)


def _starts_work(node: fx.Node, fact: Fact) -> bool:
    """Whether a new segment can begin here, without parting a gathered weight from its use."""
    uses_weight = any(each.target is eager.gathered for each in node.all_input_nodes)
    is_kernel = fact.way is Way.COMPILED and node.target is not python.getitem
    return node.target is eager.gathered or (is_kernel and not uses_weight)


def _keeps_its_turn(node: fx.Node) -> bool:
    """Whether it draws from the generator, or may write."""
    target = node.target
    if isinstance(target, _torch.OpOverload):
        draws = torch.Tag.nondeterministic_seeded in target.tags and not is_seeded_draw(target)
        return draws or _takes_seeds(node) or bool(operator_of(target).written)
    return isinstance(target, _torch.HigherOrderOperator)


def _takes_seeds(node: fx.Node) -> bool:
    return is_seeded_draw(node.target) and not node.all_input_nodes


def _needed(nodes: list[fx.Node], output: fx.Node) -> list[fx.Node]:
    """A cut leaves behind the views of the tensor that it replaced."""
    dead = set()
    for node in reversed(nodes):
        if not node.users and node.op != "placeholder" and not _keeps_its_turn(node):
            dead.add(node)
            node.graph.erase_node(node)
    return [node for node in nodes if node not in dead]


def _stages(nodes: list[fx.Node], facts: Mapping[fx.Node, Fact]) -> dict[int, list[fx.Node]]:
    """Odd stages are compiled. An eager node waits for the end of the open one, which lasts until it is needed."""
    stages: dict[int, list[fx.Node]] = defaultdict(list)
    stage_of: dict[fx.Node, int] = {}
    opened, turn, travelling = 1, 0, 0
    most = max(SEGMENT_BYTES, sum(_travelling_bytes(node, facts[node]) for node in nodes) // _MOST_SEGMENTS)
    for node in nodes:
        way = facts[node].way
        if travelling >= most and _starts_work(node, facts[node]):
            opened, travelling = opened + 2, 0
        travelling += _travelling_bytes(node, facts[node])
        stage = max((stage_of[each] for each in node.all_input_nodes), default=0)
        if way in (Way.EAGER, Way.COMPILED) and node.target is not python.getitem:
            is_compiled, keeps_turn = way is Way.COMPILED, _keeps_its_turn(node)
            writes = isinstance(node.target, _torch.OpOverload) and operator_of(node.target).written
            # What is done to a finished sum belongs right after its segment, so that it can set out.
            earliest = 0 if not is_compiled and _is_on_sums(node, facts) else opened - 1
            stage = max(stage, earliest, turn * keeps_turn, max(stages, default=0) if writes else 0)
            if _takes_seeds(node):  # alone, since only the lead may take them from the generator
                stage = max(stage, *stages, 0) + 1
            stage += stage % 2 != is_compiled
            if is_compiled or writes:
                opened = stage + (2 if _takes_seeds(node) else 1 if writes else 0)
            if keeps_turn:
                turn = stage
        stage_of[node] = stage
        if way in (Way.EAGER, Way.COMPILED):
            stages[stage].append(node)
    return stages
