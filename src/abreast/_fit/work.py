"""An operator's call, with layouts in place of its tensors: what it makes, what it costs, and how to run it."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.geometry import Window, conventional, resized
from abreast._base.simulated import Simulated
from abreast._base.trees import leaves
from abreast._fit.labels import Labelling, labelling_of
from abreast._fit.tiles import for_kernel_gradient, in_onednn
from abreast._ops.costs import descriptions
from abreast._ops.costs.card_models import Card
from abreast._ops.costs.layouts import KernelCall, Layout
from abreast._ops.costs.scratch import scratch_if_kept_in_onednn, scratch_of
from abreast._ops.costs.shapes import Given, Made, mapped, results_of
from abreast._ops.operators import Call, Operator, aten, bound, operator_of
from abreast._ops.rules.notation import named
from abreast._split.layout import Element
from abreast._split.plans.operands import Place, operands_of

_NORMS = (aten.native_layer_norm, aten.native_group_norm, aten.native_batch_norm)

# Given arguments that are not contiguous, their meta kernels choose other strides than their real ones.
_OTHER_STRIDES = named("""
    channel_shuffle pixel_shuffle pixel_unshuffle max_unpool2d copysign floor_divide xlogy
    reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d
""")


class Rates(NamedTuple):
    """Of a typical device. The search depends only on their proportions."""

    flops: float
    bytes: float
    operators: float


CPU_RATES, CARD_RATES = Rates(5e10, 6e9, 3e4), Rates(3e13, 6e11, 5e4)


def rates_of(card: Card) -> Rates:
    return CPU_RATES if card.is_cpu else CARD_RATES


class View(NamedTuple):
    """How a tensor reads its storage."""

    element: Element
    window: Window

    @classmethod
    def of(cls, tensor: Tensor) -> "View":
        return cls(Element.of(tensor), Window.of(tensor))

    @property
    def layout(self) -> Layout:
        return Layout(self.element.dtype, self.window.size, self.window.stride)

    @property
    def itemsize(self) -> int:
        return self.element.dtype.itemsize

    def over(self, memory: Tensor) -> Tensor:
        return memory if hasattr(memory, "abreast_is_opaque") else self.element.view(memory, self.window)

    def blank(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes // self.itemsize, dtype=self.element.dtype, device=self.element.device)


@dataclass(eq=False)
class Work:
    operator: Operator
    card: Card
    names: list[str]  # of the arguments that are given
    keywords: list[str]
    places: list[Place]  # of its tensors
    views: Sequence[View]
    results: Sequence[View]
    form: Any  # the operator's result, with `Made` in place of each tensor
    writes_first: bool  # its result is then its first argument
    arguments: Mapping[str, Any]  # by name, with layouts
    flops: float
    labelling: Labelling | None
    updates_statistics: bool  # which are not among its `places`
    sizes: Sequence[tuple[Place, Any]] = ()  # arguments that a chunk has changed
    share: float = 1  # of a mean's terms, which this chunk has
    fraction: float = 1  # of the call's rows
    margins: tuple[tuple[int, int], int] | None = None  # that a stencil's sum leaves out, and of how many units
    overwritten: int | None = None  # the position of the tensor that is also given as `out`
    stays_in_onednn: bool = field(init=False)
    scratch: int = field(init=False)
    seconds: float = field(init=False)

    def __post_init__(self) -> None:
        row = [self.arguments[name] for name in self.names]
        for place, value in (*zip(self.places, (view.layout for view in self.views), strict=True), *self.sizes):
            place.put(row, value)
        arguments = {
            name: tuple(each) if type(each) is list else each for name, each in zip(self.names, row, strict=True)
        }
        results = tuple(view.layout for view in self.results)
        call = KernelCall(str(self.operator.op), arguments, results)
        is_tile, is_cropped = self.fraction < 1, bool(self.margins)
        of_tile = scratch_if_kept_in_onednn(call, self.card, is_cropped=is_cropped) if is_tile else None
        self.stays_in_onednn = of_tile is not None
        held, passing = of_tile or scratch_of(call, self.card)
        self.arguments = arguments
        self.scratch = sum(held) + max(passing, default=0) * (2 if self.labelling and self.labelling.is_mean else 1)
        self.scratch += sum(view.layout.nbytes for view in self.views[:2]) if self.margins else 0
        moved = sum(min(view.layout.nbytes, view.layout.extent) for view in (*self.views, *self.results))
        if self.operator.packet in _NORMS:  # they read once for the mean, once for the variance, and once to apply both
            moved += 2 * self.views[0].layout.nbytes
        rates, width = rates_of(self.card), 2 if self.results[0].itemsize > 4 else 1
        self.seconds = 1 / rates.operators + self.flops * width / rates.flops + (moved + self.scratch) / rates.bytes

    @property
    def takes_any_strides(self) -> bool:
        return self.operator.packet is aten.sum or _with_out(self.operator) is not None

    def reusable(self, reads: Sequence[int]) -> list[int]:
        """Return the positions of the tensors over which a pointwise result can be written, given their storages."""
        if _with_out(self.operator) is None:
            return []
        others = {value for value, view in zip(reads, self.views, strict=True) if view != self.results[0]}
        return [at for at, value in enumerate(reads) if value not in others]

    def overwriting(self, position: int) -> "Work":
        if position not in self._derived:
            self._derived[position] = dataclasses.replace(self, overwritten=position)
        return self._derived[position]

    def chunk(self, views: tuple[View, ...], results: tuple[View, ...], label: Hashable, is_mean: bool) -> "Work":
        """Like layers share their work, and so its chunks."""
        if (key := (views, results, label, is_mean)) not in self._derived:
            self._derived[key] = self._chunk(*key)
        return self._derived[key]

    @functools.cached_property
    def _derived(self) -> dict[Hashable, "Work"]:
        return {}

    def _chunk(self, views: Sequence[View], results: Sequence[View], label: Hashable, is_mean: bool) -> "Work":
        assert self.labelling is not None
        pairs = zip((*self.views, *self.results), (*views, *results), strict=True)
        lengths = {a: b for old, new in pairs for a, b in zip(old.window.size, new.window.size, strict=True) if a != b}
        sizes = dict(self.sizes)
        for name, labels in self.labelling.sizes.items():
            if label in labels:
                size, axis = self.arguments[name], labels.index(label)
                own = lengths.get(size, size) if isinstance(size, int) else lengths.get(size[axis], size[axis])
                sizes[Place(self.names.index(name))] = own if isinstance(size, int) else resized(size, axis, own)
        part = next((new / old for old, new in lengths.items()), 1)
        changes: dict[str, Any] = {"views": views, "results": results, "sizes": list(sizes.items())}
        share = self.share * part if is_mean else self.share
        return dataclasses.replace(self, flops=self.flops * part, share=share, fraction=self.fraction * part, **changes)

    def run(self, row: Sequence[Any], memories: Sequence[Tensor]) -> list[Tensor]:
        """`row` has the call's other arguments. Each result's memory is laid out as `results` says."""
        row = list(row)
        for place, view, memory in zip(self.places, self.views, memories, strict=True):
            tensor = view.over(memory)
            # One row can pass for channels-last by one of torch's tests and not by another.
            place.put(row, conventional(tensor) if self.fraction < 1 and view.window.size[:1] == (1,) else tensor)
        for place, size in self.sizes:
            place.put(row, size)
        if self.overwritten is not None and (writing := _with_out(self.operator)):
            row.append(self.places[self.overwritten].get(row))
            result = bound(writing.kernel, row, [*self.keywords, writing.names[-1]])()
        elif self.margins or self.stays_in_onednn:
            call = Call(self.operator, row, {})
            changes = for_kernel_gradient(call, *self.margins) if self.margins else {}
            has_data = Simulated.current is None  # a plan's trace has none to copy
            result = in_onednn(call, changes) if self.stays_in_onednn and has_data else call.again(**changes)
        else:
            result = bound(self.operator.kernel, row, self.keywords)()
        if self.writes_first:
            return [memories[0]]
        made = [each for each, form in zip(leaves(result), self._leaves, strict=True) if isinstance(form, Made)]
        made = list(map(_conformed, made, self.results))
        return made if self.share == 1 else [each.mul_(self.share) for each in made]

    @functools.cached_property
    def _leaves(self) -> list[Any]:
        return leaves(self.form)


@functools.cache
def _with_out(operator: Operator) -> Operator | None:
    """Return the overload of a pointwise operator that writes its one result into a tensor that it is given."""
    if torch.Tag.pointwise not in operator.op.tags or operator.written:
        return None
    forms = (operator_of(getattr(operator.packet, name)) for name in operator.packet.overloads())
    alike = (each for each in forms if each.has_out and each.names[:-1] == operator.names)
    found = next((each for each in alike if each.tensor_names[:-1] == operator.tensor_names), None)
    return None if found is None or torch.Tag.generated in found.op.tags else found  # those compute, and then copy


def _conformed(result: Tensor | None, view: View) -> Tensor:
    """Meta kernels do not always foresee a real kernel's strides."""
    size, stride, _ = view.window
    if result is None:
        return view.blank(view.layout.extent)
    if result.shape != size:  # such as a kernel's seeds, which only its backward reads
        result.abreast_is_opaque = True  # type: ignore[attr-defined]
        return result
    if not size:
        return result.clone()  # a mean loss lies in the storage that the unreduced loss had
    lies_so = all(n == 1 or a == b for n, a, b in zip(size, stride, result.stride(), strict=True))
    if lies_so and result.dtype is view.element.dtype and not result.is_conj() and not result.is_neg():
        return result
    return result.new_empty_strided(size, stride, dtype=view.element.dtype).copy_(result)


def _has_foreseen_strides(operator: Operator, views: Sequence[View]) -> bool:
    """Whether a later `view` is allowed depends on them, and so does the order of a later dropout's draws."""
    layouts = [view.layout for view in views]
    if operator.packet in (aten.native_batch_norm, aten.cudnn_batch_norm):
        return layouts[0].is_packed() or layouts[0].is_channels_last
    if operator.packet is aten.convolution and views[0].element.device.type == "cpu":
        return not any(len(each.shape) == 5 and each.is_channels_last for each in layouts)
    is_doubtful = operator.packet in _OTHER_STRIDES or operator.op in (aten.div.Tensor_mode, aten.pow.Scalar)
    return not is_doubtful or all(each.is_packed() for each in layouts)


def describe(
    operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device, card: Card
) -> Work | None:
    """None if the call's results cannot be foreseen."""
    names, row = [*operator.names[: len(args)], *kwargs], [*args, *kwargs.values()]
    updated = operator.maybe_written if Call(operator, args, kwargs).get("training") else set()
    operands = list(operands_of(names, row))
    places = [operand.place for operand in operands if operand.name not in updated]
    tensors = [place.get(row) for place in places]
    views = list(map(View.of, tensors))
    on_meta = mapped(row, Tensor, lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"))
    args, kwargs = on_meta[: len(args)], dict(zip(kwargs, on_meta[len(args) :], strict=True))
    try:
        form = results_of(operator.op, args, kwargs)
    except Exception:  # the real kernel will say what is wrong, if anything is
        return None
    writes_first = bool(operator.written)
    if not writes_first and not _has_foreseen_strides(operator, views):
        return None
    made = [each for each in leaves(form) if isinstance(each, Made)]
    if not writes_first and (not made or any(isinstance(each, Given) for each in leaves(form))):
        return None
    results = [View(Element(each.layout.dtype, device), Window(*each.layout[1:])) for each in made]
    if operator.op is aten.native_dropout_backward.default and views[1].layout.extent == views[1].layout.nbytes:
        results = [results[0]._replace(window=views[1].window._replace(offset=0))]
    if operator.packet in _NORMS and _torch.has_cpu_kernels(tensors[0]):
        # The CPU keeps statistics in the type of the parameters, and meta kernels follow CUDA.
        like = Element(tensors[min(1, len(tensors) - 1)].dtype, device)
        results[1:] = [each._replace(element=like) for each in results[1:]]
    if operator.packet is aten.native_batch_norm and device.type == "cpu" and not Call(operator, args, kwargs).training:
        results[1:] = [each._replace(window=Window((0,), (1,))) for each in results[1:]]  # and there it keeps none
    call = descriptions.describe(operator.op, args, kwargs, form, card).call
    is_made = [True] if writes_first else [isinstance(each, Made) for each in leaves(form)]
    labelling = labelling_of(operator, args, kwargs, is_made)
    results = views[:1] if writes_first else results
    how = form, writes_first, call.arguments, call.flops, labelling, len(places) < len(operands)
    return Work(operator, card, names, list(kwargs), places, views, results, *how)
