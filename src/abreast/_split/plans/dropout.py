"""Dropout on split tensors. Each device draws its own rows of the masks that one device would, so nothing travels."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from abreast._base.geometry import Bands, Window, is_dense
from abreast._base.simulated import Simulated
from abreast._ops import dropout_kernels as kernels
from abreast._ops.operators import OWN_FUNCTIONS, Call, aten, operator_of
from abreast._ops.rules.notation import Axes
from abreast._split.layout import Element, cut_layout
from abreast._split.plans.choice import Choice, axis_of
from abreast._split.plans.draws import AmongZeros, Masks, SeekToRows, drawing_from, generator_state
from abreast._split.plans.operands import Plan, Signature
from abreast._split.plans.routines import Rows
from abreast._split.plans.rows import RowPlan
from abreast._split.plans.whole import WholePlan
from abreast._split.storage import RowStorage
from abreast._split.tensor import parts_of, wrap

if TYPE_CHECKING:
    from abreast._split.session import Session

_FUSED = operator_of(aten.native_dropout.default).kernel


def dropout_plan(signature: Signature, call: Call, axes: Axes, choice: Choice, otherwise: Plan) -> Plan:
    """For a call that draws masks, or whose forward did. `otherwise` draws them on the lead alone."""
    if signature.operator.packet in (aten.native_dropout, aten.bernoulli_):
        is_in_place = bool(signature.operator.written)
        fits = not is_in_place or (call.generator is None and is_dense(call.self.shape, call.self.stride()))
        return _MaskPlan(signature, call.first, otherwise) if fits and call.first.numel() else otherwise
    masks = _seeking(signature, call, choice) or AmongZeros(
        choice.cut,
        {operand._replace(layout=None): axis for operand, axis in choice.axes.items()},
        [axis_of(term, choice.label) for term in axes.outputs],
        fill=int(signature.operator.packet is aten.multinomial),
    )
    # A backward finds its place in the masks by the offset that its forward has kept.
    needs_none = isinstance(masks, SeekToRows) and signature.operator.name.endswith("_backward")
    split = RowPlan(signature, axes, choice, functools.partial(WholePlan, signature), None if needs_none else masks)
    return split if needs_none else _FusedPlan(signature, split, masks, otherwise)


def _can_seek(session: "Session", key: Hashable, trial: Callable[[], bool], *, is_known: bool = True) -> bool:
    """Each kernel is tried once. `abreast plan` has no values, and so goes by `is_known`."""
    if session.same_dropout:
        return False
    if Simulated.current is not None and Simulated.current.cards.card_planned is not None:
        return is_known
    if key not in session.seekable_kernels:
        session.seekable_kernels[key] = trial()
    return session.seekable_kernels[key]


def _seeking(signature: Signature, call: Call, choice: Choice) -> SeekToRows | None:
    """Fused attention draws for one head after another, so a device's heads must lie together."""
    if (query := call.get("query")) is None or query.is_meta or choice.cut.repeats > 1:
        return None
    if choice.label != "b" and (choice.label != "h" or len(query) > 1):
        return None
    op = getattr(aten, signature.operator.packet.__name__.removesuffix("_backward")).default
    heads = query.shape[1] if choice.label == "b" else 1
    offsets = heads * kernels.offsets_per_head(op, query.shape[2], call.key.shape[2])
    if any(bound * offsets % kernels.OFFSET_STEP for bound in choice.cut.bounds):
        return None
    key, trial = (op, query.dtype, query.shape[-1]), functools.partial(kernels.can_seek_in_attention, op, query)
    is_known = op is not aten._scaled_dot_product_cudnn_attention.default
    return SeekToRows(choice.cut, offsets) if _can_seek(signature.session, key, trial, is_known=is_known) else None


class _FusedPlan:
    """For attention, recurrent layers and sampling, whose kernels keep their draws to themselves."""

    def __init__(self, signature: Signature, split: RowPlan, masks: Masks, otherwise: Plan) -> None:
        self._signature, self._split, self._masks, self._otherwise = signature, split, masks, otherwise
        is_recurrent = signature.operator.packet is aten._cudnn_rnn
        self._state = signature.place_of("dropout_state") if is_recurrent else None
        self._is_rehearsed = False

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        session = self._signature.session
        is_forward = not self._signature.operator.name.endswith("_backward")
        if is_forward and not can_draw_apart(session, has_own_state=self._state is not None):
            return self._otherwise(args, kwargs)
        if self._state is not None and not self._is_rehearsed and args[self._state.position] is not None:
            # In a plan's first run the lead goes first, and its followers would be sent a state that has moved on.
            self._state.put(rehearsed := list(args), self._state.get(args).clone())
            self._split(rehearsed, kwargs)
            self._is_rehearsed = True
        session.thread.ran_all_rows |= isinstance(self._masks, AmongZeros)
        return self._split(args, kwargs)


def can_draw_apart(session: "Session", *, has_own_state: bool) -> bool:
    """cuDNN's recurrent kernels draw from a tensor, of which each device must have a copy to move on."""
    return session.devices.are_alike and (session.devices.copies_wholes or not has_own_state)


@dataclass(eq=False)
class _MaskRoutine:
    """Gives a device its rows of the mask, after those of dropout's result if `output` is set."""

    name: str
    kernel: str
    whole: Window
    bands: Bands  # of the mask
    input: Rows
    mask: Rows
    output: Rows | None
    leads_offsets: int = 0  # of the whole, if the first device's rows are its start and need only the plain kernel

    def __call__(self, device: int, part: Tensor, p: float, state: bytes) -> list[Tensor]:
        return self.on_rows(device, self.input.of_part(part, device), p, state)

    def on_rows(self, device: int, x: Tensor, p: float, state: bytes) -> list[Tensor]:
        if self.leads_offsets and not device and type(x) is Tensor:
            return list(kernels.drawing_ahead(x.device, 0, self.leads_offsets, functools.partial(_FUSED, x, p, True)))
        # --fit must see the draw, to repeat it in place of keeping the mask. Virtual cards must see what is within.
        is_recorded = type(x) is not Tensor and Simulated.current is None
        bands, like = (kernels.mask_bands, x.new_empty(1)) if is_recorded else (OWN_FUNCTIONS[kernels.mask_bands], x)
        place = self.bands.period, *self.bands.bounds[device : device + 2]
        draw = functools.partial(bands, like, p, self.kernel, *self.whole, *place)
        mask = self.mask.of_part(drawing_from(state, device, x.device, draw), device)
        if self.output is None:
            return [mask]
        dropped = aten.native_dropout_backward.default(x, mask, 1 / (1 - p))
        return [self.output.as_part(dropped, device), mask]


class _MaskPlan:
    """For `native_dropout`, and for `bernoulli_`, in which the CPU and feature dropout spell it."""

    def __init__(self, signature: Signature, x: Any, otherwise: Plan) -> None:
        self._session, self._home, self._otherwise = signature.session, signature.home, otherwise
        self._is_fused = not signature.operator.written
        layout, whole = x.split_layout, Window.of(x)
        dense = Window.of(torch.empty_like(torch.empty_strided(*whole[:2], device="meta")))
        dtypes = [x.dtype, torch.bool] if self._is_fused else [torch.bool]
        self._layouts = [
            cut_layout(self._session, dense, Element(dtype, x.device), layout.axis, layout.cut) for dtype in dtypes
        ]
        mask: Any = self._layouts[-1]
        output = Rows(self._layouts[0]) if self._is_fused else None
        self._routine = _MaskRoutine(
            signature.operator.name, self._kernel_for(x), whole, mask.held_as, Rows(layout), Rows(mask), output
        )
        own, is_at_start = layout.windows[0], mask.held_as.periods == 1 and whole.stride == dense.stride
        if self._routine.kernel == "seek" and is_at_start and prod(own.size) and kernels.goes_by_rounds(own):
            self._routine.leads_offsets = kernels.Rounds.of(x).offsets(x.numel())

    def _kernel_for(self, x: Tensor) -> str:
        if not self._is_fused:
            return "bernoulli"
        if not (x.is_cuda and kernels.goes_by_rounds(Window.of(x))):
            return "fused"
        trial = functools.partial(kernels.can_seek_in_dropout, x)
        return "seek" if _can_seek(self._session, (aten.native_dropout, x.dtype), trial) else "fused"

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        devices, x, p = self._session.devices, args[0], args[1] if len(args) > 1 else 0.5
        if not (devices.are_alike and devices.are_reachable and 0 <= p < 1):
            return self._otherwise(args, kwargs)
        state, rows = generator_state(self._home), parts_of(x)

        def on_held_devices() -> list[list[Tensor]]:
            return [
                self._routine.on_rows(device, own, p, state) for device, own in zip(devices.held, rows, strict=True)
            ]

        remotes: Sequence[Any] = [None] * len(self._layouts)
        if devices.followers is None:
            made = on_held_devices()
        else:
            row = [x.split_storage.remote, p, state]
            remotes, made = devices.followers.run(
                self._routine, row, len(remotes), then=on_held_devices, names_line=False
            )
        results = []
        for layout, parts, remote in zip(self._layouts, map(list, zip(*made, strict=True)), remotes, strict=True):
            bands: Any = layout.held_as
            results.append(wrap(layout, RowStorage(self._session, parts, remote, bands, x.split_storage.origin), parts))
        return tuple(results) if self._is_fused else x.copy_(results[0])
