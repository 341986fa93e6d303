"""Choosing a plan. In order: a view, a rule that gathers nothing, a composition, a rule that gathers, whole."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.trees import tensors_in
from abreast._ops.arithmetic import is_arithmetic
from abreast._ops.operators import OWN_NAMESPACES, Call, Operator, aten
from abreast._ops.rules.attention import BY_QUERIES
from abreast._ops.rules.notation import COMPOSITIONS
from abreast._ops.rules.pointwise import rule_of
from abreast._ops.rules.random import DROPOUT
from abreast._ops.rules.reductions import HALF_PRECISION
from abreast._split.layout import PerDevice
from abreast._split.plans import ragged
from abreast._split.plans.batch_norm import batch_norm_plan
from abreast._split.plans.by_index import boxes, lookups
from abreast._split.plans.choice import choose
from abreast._split.plans.dropout import dropout_plan
from abreast._split.plans.masks import mask_plan
from abreast._split.plans.operands import Plan, Signature
from abreast._split.plans.recipes import Recipe
from abreast._split.plans.recurrent import casting_on_followers
from abreast._split.plans.rows import RowPlan
from abreast._split.plans.samples import planning
from abreast._split.plans.sums import SumPlan, sum_plan
from abreast._split.plans.views import ViewPlan, reshape_in_place, view_of_whole
from abreast._split.plans.whole import WholePlan
from abreast._split.plans.wide_sums import WideSumPlan, widened_sum
from abreast._split.shortcuts import extension_for, outlet_for
from abreast._split.tally import Reason
from abreast._split.tensor import SplitTensor, is_in_sample, kept
from abreast._split.wrapper import is_ordinary

if TYPE_CHECKING:
    from abreast._split.session import Session

_COPIES = (aten.clone, aten._to_copy)
_WITH_RECIPES = (RowPlan, ViewPlan, SumPlan, WideSumPlan)


class Planned(NamedTuple):
    run: Plan
    core: Plan  # `run`, without what looks after subclasses and gradients
    teaches: "Session | None" = None  # set if the extension is to be taught the recipe
    stored: Callable[[Tensor, SplitTensor | None], None] | None = None  # for a call that stores a leaf's gradient

    @property
    def recipe(self) -> Recipe | None:
        """Known once the plan has run."""
        return self.core.recipe if isinstance(self.core, _WITH_RECIPES) else None


def make_plan(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Planned:
    tensors = [each for each in _torch.tree_leaves([args, kwargs]) if isinstance(each, Tensor)]
    if all(type(each) is Tensor or type(each).__torch_function__ is _torch.no_torch_function for each in tensors):
        return _make_plan(operator, args, kwargs)
    # A subclass's own code has had its turn above autograd, and must not meet the parts.
    with _torch.without_subclass_functions():
        planned = _make_plan(operator, args, kwargs)

    def run(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with _torch.without_subclass_functions():
            return planned.run(args, kwargs)

    return planned._replace(run=run)


def _make_plan(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Planned:
    plan: Plan
    if any(hasattr(type(each), "as_sharded") for each in tensors_in([*args, *kwargs.values()])):
        plan = lambda args, kwargs: NotImplemented  # noqa: E731 (it will come back as a sharded tensor)
        return Planned(plan, plan)
    if (composite := operator.composite_kernel) is not None:  # these arrive whole in inference mode
        plan = functools.partial(_spelled_out, composite)
        return Planned(plan, plan)
    if operator.changes_shape:
        plan = functools.partial(reshape_in_place, operator)
        return Planned(plan, plan)
    signature = Signature(operator, args, kwargs)
    if operator.makes_nested_view:
        plan = functools.partial(view_of_whole, operator)
    elif operator.is_view and isinstance(args[0], SplitTensor):
        plan = ViewPlan(operator, args, kwargs)
    else:
        plan = _computing_plan(signature, Call(operator, args, kwargs), [*args, *kwargs.values()])
    if operator.op is aten._cudnn_rnn.default and args[3] is not None and args[3].dtype in HALF_PRECISION:
        plan = functools.partial(casting_on_followers, signature.session, plan)
    gradients, is_on_cards = signature.session.gradients, signature.home.type == "cuda" and not operator.is_view
    ordered = functools.partial(_noting_streams, signature, plan) if is_on_cards else plan
    if is_awaited := isinstance(plan, RowPlan) and _must_fail_at_once(signature):
        ordered = functools.partial(_awaiting_followers, signature, plan)
    watched = gradients.watch(operator, ordered)
    stored = None if watched is ordered else gradients.stored
    is_taught = not is_awaited and _suits_extension(signature, plan)
    return Planned(watched, plan, signature.session if is_taught else None, stored)


def _must_fail_at_once(signature: Signature) -> bool:
    """A card's kernels fail late under plain Python too. On the CPU a script may catch the error at its line."""
    if signature.home.type != "cpu" or signature.session.devices.followers is None:
        return False
    is_backward = "_backward" in signature.operator.name  # whose indices have passed the forward
    return not is_backward and not is_arithmetic(signature.operator, [each.dtype for each in signature.operands])


def _awaiting_followers(signature: Signature, plan: Plan, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    result, devices = plan(args, kwargs), signature.session.devices
    if devices.are_reachable:
        devices.roll_call()
    return result


def _suits_extension(signature: Signature, plan: Plan) -> bool:
    devices = signature.session.devices
    if not isinstance(plan, _WITH_RECIPES) or extension_for(devices) is None:
        return False
    if devices.followers is None or isinstance(plan, ViewPlan):
        return True
    return signature.operator.op.namespace in OWN_NAMESPACES and outlet_for(devices.followers) is not None


def _noting_streams(signature: Signature, plan: Plan, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    signature.session.side_streams.note_use(signature.home, args)
    return plan(args, kwargs)


def _spelled_out(composite: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return composite(*args, **kwargs)


def _computing_plan(signature: Signature, call: Call, row: Sequence[Any]) -> Plan:
    operator, operands = signature.operator, signature.operands
    if not all(is_ordinary(operand.place.get(row)) for operand in operands if operand.layout is None):
        return WholePlan(signature, Reason.UNUSUAL_INPUT)
    if any(operand.layout is not None and operand.layout.session is not signature.session for operand in operands):
        return WholePlan(signature, Reason.OTHER_CUT)  # they come from models that were given different cards
    if _reads_only_layouts(signature, call):
        return functools.partial(_on_wrappers, operator)
    if operator.packet in _COPIES and operands[0].layout and isinstance(operands[0].layout.held_as, PerDevice):
        return functools.partial(_copy_each, operator)
    if operator.op is aten._to_copy.default and signature.home.type == "cuda" and _is_cpu(call.device):
        return WholePlan(signature, Reason.LEAVES_CARD)
    if all(operand.layout is None or operand.layout.held_as is None for operand in operands):
        return sum_plan(signature, call, row, WholePlan(signature, Reason.MIXES_ROWS))

    if (plan := planning.locating(signature, WholePlan(signature, Reason.VIEW))) is not None:
        return plan

    rule = BY_QUERIES.find(operator) if _is_cut_by_queries(call) else rule_of(operator)
    if rule is None:
        return _composed(signature, WholePlan(signature, Reason.NO_RULE))
    try:
        axes = rule(call)
    except (IndexError, ValueError):  # the arguments are invalid, and the operator had better be the one to say so
        axes = None
    if axes is None:
        return mask_plan(
            signature, call, _pooled(signature, call, _composed(signature, WholePlan(signature, Reason.MIXES_ROWS)))
        )
    choice = choose(signature, call, axes)
    if isinstance(choice, Reason):
        recut = planning.recutting(signature, call, axes, None, WholePlan(signature, choice))
        return _pooled(signature, call, _composed(signature, recut))

    draws = DROPOUT.find(operator)
    if draws is not None and draws(call):
        plan = dropout_plan(signature, call, axes, choice, _composed(signature, WholePlan(signature, Reason.DRAWS)))
        return planning.recutting(signature, call, axes, choice, plan) if choice.gathered else plan
    plan = RowPlan(signature, axes, choice, lambda reason: WholePlan(signature, reason))
    return _composed(signature, planning.recutting(signature, call, axes, choice, plan)) if choice.gathered else plan


def _pooled(signature: Signature, call: Call, otherwise: Plan) -> Plan:
    """For the commonest operators that need all rows, which have plans of their own."""
    if (widened := widened_sum(signature, call)) is not None:
        plan = _computing_plan(Signature(signature.operator, *widened), Call(signature.operator, *widened), widened[0])
        return WideSumPlan(plan, call.self.dtype) if isinstance(plan, RowPlan) else otherwise
    return batch_norm_plan(signature, call, otherwise)


def _is_cut_by_queries(call: Call) -> bool:
    query = call.get("query")
    return call.operator.packet in BY_QUERIES and is_in_sample(query) and query.split_layout.axis == 2


def _reads_only_layouts(signature: Signature, call: Call) -> bool:
    """Forward-mode differentiation asks for storages' sizes, and finds shapes on the meta device."""
    if signature.operator.op is aten._to_copy.default:
        return call.device is not None and call.device.type == "meta" != signature.home.type
    return signature.operator.packet is aten._has_same_storage_numel


def _on_wrappers(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    with _torch.without_python_dispatch():
        return operator.kernel(*args, **kwargs)


def _is_cpu(device: torch.device | None) -> bool:
    return device is not None and device.type == "cpu"


def _composed(signature: Signature, otherwise: Plan) -> Plan:
    return planning.in_own_way(signature, _by_composition(signature, _by_values(signature, otherwise)))


def _by_values(signature: Signature, otherwise: Plan) -> Plan:
    """Where indices or lengths decide what each device needs."""
    operator = signature.operator
    way = lookups.WAYS.find(operator) or ragged.WAYS.find(operator) or boxes.WAYS.get(operator.name)
    if way is None or operator.has_out:
        return otherwise
    return planning.way_plan(signature, way, otherwise)


def _by_composition(signature: Signature, otherwise: Plan) -> Plan:
    operator = signature.operator
    composition = COMPOSITIONS.find(operator)
    if composition is None or operator.has_out or all(operand.axis is None for operand in signature.operands):
        return otherwise

    def run(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = composition(Call(operator, args, kwargs))
        return otherwise(args, kwargs) if result is NotImplemented else result

    return run


def _copy_each(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What a kernel keeps for its backward can be offloaded and brought back."""
    layout = args[0].split_layout
    copies = []
    for slot, part in enumerate(args[0].split_storage.parts):
        moved = {"device": layout.session.devices.place(kwargs["device"], slot)} if kwargs.get("device") else {}
        copies.append(operator.kernel(part, **{**kwargs, **moved}))
    remote = layout.session.devices.make(_copy_own, operator.op, args[0].split_storage.remote, dict(kwargs))
    return kept(layout.session, layout.held_as, copies, remote)


def _copy_own(device: int, op: Any, part: Tensor, options: Mapping[str, Any]) -> list[Tensor]:
    return [op(part, **options)]
