"""Every operator on a split tensor comes here, so it does little: describe the call, look up its plan, apply it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast._base.caches import MOST_PLANS, RecentlyUsed
from abreast._base.order import ORDER
from abreast._comm.capture import Capture
from abreast._ops.keys import key_of
from abreast._ops.operators import operator_of
from abreast._split.cuda_graphs import is_captured, run_captured
from abreast._split.plans.planner import Planned, make_plan
from abreast._split.shortcuts import connected_extension, teach
from abreast._split.tensor import SplitTensor

_plans: RecentlyUsed[Planned] = RecentlyUsed(MOST_PLANS)
_NO_KEYWORDS: Mapping[str, Any] = {}


def forget_plans() -> None:
    _plans.clear()
    if (helper := connected_extension()) is not None:
        helper.forget(0)


def _tensor_key(tensor: Any) -> Any:
    kind = type(tensor)
    if isinstance(tensor, SplitTensor):
        layout = tensor.split_layout
        is_pending = layout.held_as is None and tensor.split_storage.is_open  # type: ignore[attr-defined]
        return layout if kind is SplitTensor and not is_pending else (kind, layout, is_pending)
    if tensor.layout is torch.strided and not tensor.is_nested:
        return kind, tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    return Tensor


def plan_for(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Planned:
    key = key_of(op, args, kwargs, _tensor_key)
    return _plans.find(key) or _plans.keep(key, make_plan(operator_of(op), args, kwargs))


def dispatch(cls: type, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> Any:
    kwargs = kwargs or _NO_KEYWORDS
    with ORDER:
        if Capture.is_under_way and is_captured(op, args, kwargs):
            return run_captured(op, args, kwargs)
        plan = plan_for(op, args, kwargs)
        result = plan.run(args, kwargs)
    if plan.teaches is not None and (recipe := plan.recipe) is not None:
        teach(plan.teaches, op, recipe, plan.stored)
    return result


SplitTensor.__torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment]
