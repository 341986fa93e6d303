"""BatchNorm in training needs the whole batch's statistics, and a network has one after nearly every convolution.

So on cards it is one instruction and one all-gather each way, and no host waits in it. Every device measures its own
rows, pools the measurements of all, and goes on with its own rows. Only the lead keeps the running statistics.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from abreast._base.geometry import Window, conventional, is_dense, looks_channels_last, packed
from abreast._ops import batch_norm_kernels as kernels
from abreast._ops.operators import Call, aten, kernel_for
from abreast._split.cut_copy import cut_copy
from abreast._split.layout import Element, Layout, cut_layout, layout_of
from abreast._split.plans.operands import Plan, Signature
from abreast._split.plans.routines import Rows
from abreast._split.storage import RowStorage, SumStorage
from abreast._split.tally import Reason, Why
from abreast._split.tensor import SplitTensor, is_split, parts_of, values, wrap

_FORWARDS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default)
_BACKWARDS = (aten.native_batch_norm_backward.default, aten.cudnn_batch_norm_backward.default)


def batch_norm_plan(signature: Signature, call: Call, otherwise: Plan) -> Plan:
    """Returns `otherwise` unless this is BatchNorm in training, on an input that is not split by channel."""
    is_forward = signature.operator.op in _FORWARDS
    if not (is_forward or signature.operator.op in _BACKWARDS) or not call.get("training", call.get("train", True)):
        return otherwise
    x, gradient = call.input, call.get("grad_out", call.get("grad_output"))
    split = next((each for each in (x, gradient) if is_split(each) and each.split_layout.axis != 1), None)
    if split is None or x.dim() < 2 or x.shape != split.shape:
        return otherwise
    if x.is_meta and signature.session.devices.followers is not None:  # there would be nothing to send
        return otherwise
    if is_forward and any(isinstance(each, SplitTensor) for each in (call.running_mean, call.running_var)):
        return otherwise
    return (_ForwardPlan if is_forward else _BackwardPlan)(signature, call, split.split_layout, otherwise)


@dataclass(eq=False)
class _Pooling:
    """What every device does for one call, around the all-gather of `length` numbers from each."""

    name: str
    length: int
    dtype: torch.dtype
    inputs: Sequence[Rows]
    output: Rows
    busy: Sequence[int]  # the devices that have rows

    def followers_row(self, device: int, row: list[Any]) -> list[Any]:
        """A follower is given its whole part of each split storage, and needs the tensor's view of that."""
        for at, rows in enumerate(self.inputs):
            row[at] = rows.of_part(row[at], device)
        return row

    def _of_busy_devices(self, gathered: Tensor) -> Tensor:
        return gathered if len(self.busy) == len(gathered) else torch.stack([gathered[each] for each in self.busy])


class _Forward(_Pooling):
    def contribution(self, device: int, x: Tensor, *others: Any) -> Tensor:
        if device not in self.busy:
            return x.new_zeros(self.length, dtype=self.dtype)
        moments: Tensor = kernel_for(kernels.moments, x)(_for_kernels(x), others[-1])
        return moments

    def results(self, device: int, gathered: Tensor, *row: Any) -> list[Tensor]:
        x, weight, bias, means, variances, momentum, eps = row
        each = self._of_busy_devices(gathered)
        mean, invstd = kernel_for(kernels.pooled, x)(each, means, variances, momentum, eps)
        if device in self.busy:
            x = kernel_for(kernels.normalised, x)(_for_kernels(x), weight, bias, mean, invstd)
        return [self.output.as_part(x, device), mean, invstd]


@dataclass(eq=False)
class _Backward(_Pooling):
    count: int  # of the positions in the whole batch
    wants_input: bool

    def contribution(self, device: int, x: Tensor, gradient: Tensor, *others: Any) -> Tensor:
        if device not in self.busy:
            return x.new_zeros(self.length, dtype=self.dtype)
        sums: Tensor = kernel_for(kernels.gradient_sums, x)(_for_kernels(x), _for_kernels(gradient), *others)
        return sums

    def results(self, device: int, gathered: Tensor, *row: Any) -> list[Tensor]:
        """This device's terms of the weight's and the bias's gradients, and then its rows of the input's."""
        x, gradient, weight, mean, invstd = row
        total, products = gathered[device].chunk(2)
        terms = [products * invstd, total.clone()]
        if not self.wants_input:
            return terms
        if device in self.busy:
            rows, sums = (_for_kernels(x), _for_kernels(gradient)), gathered.sum(0)
            x = kernel_for(kernels.input_gradient, x)(*rows, weight, mean, invstd, sums, self.count)
        return [*terms, self.output.as_part(x, device)]


def _for_kernels(rows: Tensor) -> Tensor:
    """One row can be channels-last by one of torch's tests and not by another, which misleads the CPU's kernel."""
    return conventional(rows) if 1 in rows.shape and rows.is_cpu else rows


class _Plan:
    """What the two directions share. `like` is the layout whose cut the call follows."""

    def __init__(self, signature: Signature, call: Call, like: Layout, otherwise: Plan) -> None:
        assert like.axis is not None and like.cut is not None
        self._session, self._otherwise = signature.session, otherwise
        self._axis, self._cut = like.axis, like.cut
        self._why = Why(signature.operator.name, Reason.MIXES_ROWS)
        self._is_cudnns = "cudnn" in signature.operator.name
        x = call.input
        self._channels, self._wide = x.shape[1], torch.promote_types(x.dtype, torch.float32)
        self._output = cut_layout(self._session, _output_window(x), Element(x.dtype, x.device), like.axis, like.cut)
        self._routine: Any = None

    def _in_rows(self, tensor: Any) -> Any:
        fits = is_split(tensor) and (tensor.split_layout.axis, tensor.split_layout.cut) == (self._axis, self._cut)
        return tensor if fits else cut_copy(self._session, tensor, self._axis, self._cut)

    def _routine_fields(self, length: int, split: Sequence[SplitTensor]) -> tuple[Any, Any, Any, Any, Any, Any]:
        busy = [device for device in range(self._session.devices.count) if self._cut.rows(device)]
        inputs = [Rows(each.split_layout) for each in split]
        return self._why.operator, length, self._wide, inputs, Rows(self._output), busy

    def _run(
        self,
        split: Sequence[SplitTensor],
        wholes: Sequence[Any],
        leads: Sequence[Any],
        others: Sequence[Any],
        count: int,
    ) -> tuple[list[Any], Sequence[Any]]:
        """Returns each of `count` results' parts, and its remote. A row ends in `leads` on the lead, or in `others`."""
        devices, home = self._session.devices, self._output.element.device
        wholes = [values(each, self._why) for each in wholes]
        parts = list(map(parts_of, split))
        rows = []
        for slot, device in enumerate(devices.held):
            brought = [None if each is None else devices.bring(each, home, slot) for each in wholes]
            rows.append([*(each[slot] for each in parts), *brought, *(others if device else leads)])
        followers_row = [*(each.split_storage.remote for each in split), *wholes, *others]
        results, remotes = devices.run_pooling(self._routine, rows, followers_row, count)
        return list(map(list, zip(*results, strict=True))), remotes

    def _joined(self, parts: list[Tensor], remote: Any, like: Any) -> Tensor:
        bands: Any = self._output.held_as
        return wrap(self._output, RowStorage(self._session, parts, remote, bands, like.split_storage.origin), parts)


class _ForwardPlan(_Plan):
    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        devices = self._session.devices
        if not devices.are_reachable:
            return self._otherwise(args, kwargs)
        x, weight, bias, means, variances, _, momentum, eps = args
        self._routine = self._routine or _Forward(*self._routine_fields(2 * self._channels + 1, [x]))
        leads, others = (means, variances, momentum, eps), (None, None, momentum, eps)
        (parts, (mean, *_), (invstd, *_)), remotes = self._run([x], [weight, bias], leads, others, 3)
        if devices.followers is not None and devices.followers.are_alike:
            devices.followers.mirrors.adopt_results([mean, invstd], remotes[1:])
        if x.is_cpu:  # its kernel keeps the statistics in the type of the parameters, and a card's in float32
            dtype = next(each for each in (weight, bias, means, x) if each is not None).dtype
            mean, invstd = mean.to(dtype), invstd.to(dtype)
        results = self._joined(parts, remotes[0], x), mean, invstd
        return (*results, mean.new_empty(0, dtype=torch.uint8)) if self._is_cudnns else results


class _BackwardPlan(_Plan):
    def __init__(self, signature: Signature, call: Call, like: Layout, otherwise: Plan) -> None:
        super().__init__(signature, call, like, otherwise)
        self._wanted = call.get("output_mask", [True] * 3)
        element = Element((call.input if call.weight is None else call.weight).dtype, call.input.device)
        self._term = layout_of(self._session, Window((self._channels,), (1,)), element, None)

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not self._session.devices.are_reachable:
            return self._otherwise(args, kwargs)
        split = list(map(self._in_rows, args[:2] if self._is_cudnns else args[1::-1]))  # the input, and the gradient
        weight, _, _, mean, invstd = args[2:7]
        if self._routine is None:
            count = prod(self._output.window.size) // self._channels
            self._routine = _Backward(*self._routine_fields(2 * self._channels, split), count, self._wanted[0])
        parts, remotes = self._run(split, [weight, mean, invstd], (), (), 2 + self._wanted[0])
        gradients = [self._joined(parts[2], remotes[2], split[0]) if self._wanted[0] else None]
        for terms, remote, is_wanted in zip(parts, remotes, self._wanted[1:], strict=False):
            storage = SumStorage(self._session, terms, self._term.element.dtype, remote)
            gradients.append(wrap(self._term, storage) if is_wanted else None)
        return tuple(gradients)


def _output_window(x: Tensor) -> Window:
    """As on one device, a result is channels-last if the input looks so, and otherwise contiguous."""
    size, order = tuple(x.shape), list(range(x.dim(), 0, -1))
    if (x.dim() in (4, 5) or x.is_cuda) and looks_channels_last(x):
        order[1] = 0
    stride = packed(size, order)
    is_alike = is_dense(size, x.stride()) and all(
        n == 1 or a == b for n, a, b in zip(size, stride, x.stride(), strict=True)
    )
    return Window(size, x.stride() if is_alike and x.is_cuda else stride)
