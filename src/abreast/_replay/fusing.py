"""Gives the stretches of a program between its collectives to Inductor. Each becomes one step."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast._base.geometry import Window, is_dense
from abreast._base.trees import leaves, mapped, tensors_in
from abreast._comm import copies
from abreast._ops.operators import own_operator
from abreast._replay.program import Collective, Step, View
from abreast._torch import inductor

_MOST_EARLY_BYTES = 25 << 20  # that collectives bring ahead of one stretch. Under `--shard` those are weights.


@own_operator("(Tensor seed, int[] size, str kind, int[] bounds) -> Tensor")
def compiled_draw(seed: Tensor, size: list[int], kind: str, bounds: list[int]) -> Tensor:
    """A recorder sees this operator, and could not see the compiled kernel within."""
    return inductor.draw(seed, size, kind, tuple(bounds))


def fused(options: inductor.Options, steps: Sequence[Step], lasting: set[int]) -> list[Step]:
    """`lasting` are the slots that are read after these steps."""
    stretches: list[Step | _Stretch] = []
    stretch, drawn = _Stretch(), set[int]()
    for step in steps:
        # The lead makes whole masks and deals them out. That can go ahead of a stretch, unless it is a part of it.
        if is_drawing := step.op is compiled_draw or (step.read and step.read <= drawn):
            drawn.update(each.slot for each in step.made_as)
        is_fusible = not is_drawing and _is_fusible(step)
        if not (stretch.can_take(step) if is_fusible else stretch.can_follow(step)):
            stretches.append(stretch)
            stretch = _Stretch()
        if is_fusible:
            stretch.take(step)
        else:
            stretches.append(step)
            stretch.early_bytes += _bytes_of(step) if stretch.steps and type(step.call) is Collective else 0

    read_later, result = set(lasting), []
    for each in reversed([*stretches, stretch]):
        if isinstance(each, Step):
            result.append(each)
        else:
            result += [each.compiled(options, read_later)] if len(each.steps) > 1 else each.steps
        read_later |= each.read
    return result[::-1]


def _is_fusible(step: Step) -> bool:
    """Whether it is one of torch's operators, and has no effect but new, dense tensors on one device."""
    if step.op is None or step.op.namespace != "aten" or torch.Tag.nondeterministic_seeded in step.op.tags:
        return False
    if step.written or not step.made or None in step.made or len({each.device for each in step.made_as}) > 1:
        return False
    is_move = step.is_on_host and any(each.device.type != "cpu" for each in _views_in(step))
    windows = [each.window for each in step.made_as]
    return not is_move and all(
        is_dense(size, stride) and not offset and 0 not in size for size, stride, offset in windows
    )


def _views_in(step: Step) -> list[View]:
    return [each for each in leaves([*step.args, *step.kwargs.values()]) if type(each) is View]


def _bytes_of(step: Step) -> int:
    return sum(math.prod(each.window.size) * each.dtype.itemsize for each in _views_in(step))


class _Stretch:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.read: set[int] = set()
        self.early_bytes = 0
        self._made: dict[int, View] = {}

    def can_take(self, step: Step) -> bool:
        own = [(each, self._made[each.slot]) for each in _views_in(step) if each.slot in self._made]
        return all(view.dtype is made.dtype and _slicing(view.window, made.window) for view, made in own)

    def can_follow(self, step: Step) -> bool:
        """Whether a step that came after it can run before it."""
        written = step.written if callable(step.call) else step.read
        is_independent = self._made.keys().isdisjoint(step.read) and self.read.isdisjoint(written)
        return is_independent and self.early_bytes < _MOST_EARLY_BYTES

    def take(self, step: Step) -> None:
        self.steps.append(step)
        self.read |= step.read
        self._made.update((each.slot, each) for each in step.made_as)

    def compiled(self, options: inductor.Options, read_later: set[int]) -> Step:
        given = leaves([[*step.args, *step.kwargs.values()] for step in self.steps])
        outside = (x for x in given if isinstance(x, Tensor) or (type(x) is View and x.slot not in self._made))
        inputs = {_key_of(each): each for each in outside}
        results = [view for slot, view in self._made.items() if slot in read_later]

        def run(*tensors: Tensor) -> list[Tensor]:
            known, memories = dict(zip(inputs, tensors, strict=True)), {}  # type: ignore[var-annotated]

            def find(value: View | Tensor) -> Tensor:
                if (key := _key_of(value)) not in known:
                    known[key] = _slicing(value.window, self._made[value.slot].window)(memories[value.slot])  # type: ignore[union-attr,misc]
                return known[key]

            for step in self.steps:
                args, values = mapped([list(step.args), list(step.kwargs.values())], (View, Tensor), find)  # type: ignore[arg-type]
                made = tensors_in([step.op(*args, **dict(zip(step.kwargs, values, strict=True)))])
                for view, tensor in zip(step.made_as, made, strict=True):
                    known[view] = tensor
                    memories[view.slot] = tensor.permute(_outermost_first(view.window)).reshape(-1)
            return [memories[each.slot].contiguous() for each in results]

        windows = [Window.of(each) if isinstance(each, Tensor) else each.window for each in inputs.values()]
        forms = [(*window[:2], each.dtype, each.device) for window, each in zip(windows, inputs.values(), strict=True)]
        call = functools.partial(_run, inductor.kernels_for(run, forms, options), [each.window for each in results])
        is_on_host = any(step.is_on_host for step in self.steps)
        return Step(call, [list(inputs.values())], made=[each.slot for each in results], is_on_host=is_on_host)


def _key_of(value: View | Tensor) -> Any:
    return value if type(value) is View else id(value)


def _run(kernels: Callable[[list[Tensor]], Any], windows: Sequence[Window], inputs: list[Tensor]) -> list[Tensor]:
    memories = copies.only_reading(list(filter(copies.record_of, inputs)), kernels, inputs)
    return [memory.as_strided(*window[:2]) for memory, window in zip(memories, windows, strict=True)]


def _outermost_first(window: Window) -> list[int]:
    return sorted(range(len(window.size)), key=lambda axis: -window.stride[axis])


def _slicing(window: Window, memory: Window) -> Callable[[Tensor], Tensor] | None:
    """Return what takes a window from flat memory by reshapes and slices, if they can. `as_strided` would not fuse."""
    axes = [axis for axis in _outermost_first(window) if window.size[axis] > 1 and window.stride[axis]]
    strides = [math.prod(memory.size), *(window.stride[axis] for axis in axes), 1]
    lengths = [*(window.size[axis] for axis in axes), 1]
    shape, slices = [], []
    for outer, stride, length in zip(strides, strides[1:], lengths, strict=False):
        start = window.offset % outer // stride
        if outer % stride or start + length > outer // stride or 0 in window.size:
            return None
        shape.append(outer // stride)
        slices.append(slice(start, start + length))
    order = [*(axes.index(axis) for axis in sorted(axes)), len(axes)]
    distinct = [length if axis in axes else 1 for axis, length in enumerate(window.size)]
    return lambda flat: flat.view(shape)[tuple(slices)].permute(order).reshape(distinct).expand(window.size)
