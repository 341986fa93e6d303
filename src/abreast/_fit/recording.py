"""An operator on deferred tensors is recorded, if its results can be foreseen and it changes nothing that is plain.

All others run at once, on values that are computed for them. So a missing case costs memory, and never the answer.
"""

import functools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.caches import MOST_PLANS, RecentlyUsed
from abreast._base.geometry import Window
from abreast._base.order import ORDER
from abreast._base.trees import leaves, mapped, tensors_in
from abreast._fit.deferred_tensor import DeferredTensor, computed, rebind, rebind_to_plain, settled, wrap
from abreast._fit.labels import LIKELIHOODS, is_slight_slice
from abreast._fit.steps import Steps
from abreast._fit.tiles import spelled_for_tiles
from abreast._fit.value_checks import may_refuse_its_values
from abreast._fit.values import Cell, Node
from abreast._fit.work import View, Work, describe
from abreast._ops.batch_norm_kernels import normalised
from abreast._ops.costs.shapes import Made
from abreast._ops.generators import default_generator
from abreast._ops.keys import key_of
from abreast._ops.operators import Call, Operator, aten, bound, operator_of
from abreast._ops.rules.losses import MEAN, SUM, reduced_likelihood
from abreast._ops.rules.notation import named
from abreast._ops.rules.reductions import HALF_PRECISION
from abreast._split.layout import Element
from abreast._split.shard.sharded_tensor import ShardedTensor
from abreast._split.tally import Reason, Why
from abreast._split.tensor import values as whole_values
from abreast._split.wrapper import is_ordinary
from abreast._torch import modes

_described: RecentlyUsed[tuple[Any]] = RecentlyUsed(MOST_PLANS)  # in a tuple, since one may be None
_FILLS = {"empty": None, "zeros": 0, "ones": 1, "full": "fill_value"}
_FACTORIES = {
    packet: fill for name, fill in _FILLS.items() for packet in named(f"{name}_like new_{name} new_{name}_strided")
}
_RESETS_STORAGE = (aten.resize_, aten.resize_as_, aten.set_)
_RANDOM = torch.Tag.nondeterministic_seeded
# Their meta kernels differ from the real ones, or they keep state of their own.
_UNFORESEEN = (
    "rnn",
    "log_sigmoid",
    "ctc_loss",
    "embedding_bag",
    "rrelu",
    "sparse",
    "nested",
    "pin_memory",
    "fft",
    "quantize_per",
    "linalg",
)


def dispatch(cls: type, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> Any:
    kwargs = kwargs or {}
    if not all(issubclass(kind, DeferredTensor) or kind is Tensor or kind is torch.nn.Parameter for kind in types):
        wrappers = filter(_torch.has_own_dispatch, tensors_in([*args, *kwargs.values()]))
        if not all(isinstance(each, DeferredTensor) or _can_be_gathered_later(each) for each in wrappers):
            return NotImplemented  # the other's own code will come back with plain tensors, or parts
    with ORDER, _torch.without_subclass_functions():
        return _dispatch(operator_of(op), args, kwargs)


def when_computed(tensor: DeferredTensor, then: Callable[[Tensor], None]) -> Callable[[], None] | None:
    """Have a gradient handed to `then` as soon as it is computed. Returns what computes it at once, unless it is."""
    cell = open_cell(tensor)
    if cell is None or cell.value is None or cell.value.memory is not None or not cell.graph.is_in_backward():
        then(settled(tensor))
        return None
    marker = _record(cell.graph, operator_of(aten.new_empty.default), [tensor, [0]], {})
    node = marker.deferred_cell.value.node
    node.then, node.has_effects = then, True
    return functools.partial(computed, marker)


DeferredTensor.__torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment]
DeferredTensor.when_computed = when_computed  # type: ignore[attr-defined]


def is_recordable(tensor: Tensor) -> bool:
    return is_ordinary(tensor) or _can_be_gathered_later(tensor)


def _can_be_gathered_later(tensor: Tensor) -> bool:
    return isinstance(tensor, ShardedTensor) and tensor.split_storage.shards.can_be_read_later


def _dispatch(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if operator.composite_kernel is not None:  # these arrive whole in inference mode
        return operator.composite_kernel(*args, **kwargs)
    if operator.changes_shape and isinstance(args[0], DeferredTensor):
        return _reshape_in_place(operator, args, kwargs)
    tensors = [each for each in leaves([args, list(kwargs.values())]) if isinstance(each, Tensor)]
    graphs = [cell.graph for each in tensors if (cell := open_cell(each)) is not None]
    if not graphs:
        return _run_now(operator, args, kwargs, None)
    graph = graphs[0]
    if _torch.backward_id() >= 0 and (result := graph.in_backward(operator, args, kwargs)) is not None:
        return result
    if operator.is_view:
        is_deferred = open_cell(args[0]) and not operator.makes_nested_view
        return _view(operator, args, kwargs) if is_deferred else _run_now(operator, args, kwargs, None)
    return record(graph, operator, args, kwargs)


def open_cell(tensor: object) -> Cell | None:
    return tensor.deferred_cell if isinstance(tensor, DeferredTensor) and not tensor.deferred_cell.is_settled else None


def record(graph: Steps, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    # A follower is told only the type of a device, since it has one card.
    is_here = kwargs.get("device") in (None, graph.device, torch.device(graph.device.type))
    if not is_here or kwargs.get("pin_memory") or _is_sparse(kwargs):
        return _run_now(operator, args, kwargs, None)
    if graph.device.type == "cpu" and not graph.room.is_traced and may_refuse_its_values(Call(operator, args, kwargs)):
        return _run_now(operator, args, kwargs, graph)
    if (spelled := _spelled(graph, operator, args, kwargs)) is not NotImplemented:
        return spelled
    return _record(graph, operator, args, kwargs)


def _is_sparse(kwargs: Mapping[str, Any]) -> bool:
    return kwargs.get("layout") not in (None, torch.strided)


def _spelled(graph: Steps, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """In terms that leave fewer values waiting for one another, with the same bits unless it is for tiles."""
    if (spelled := spelled_for_tiles(Call(operator, args, kwargs), graph.is_large)) is not NotImplemented:
        return spelled
    if operator.packet in _FACTORIES and not operator.has_out:
        work = work_of(graph, operator, args, kwargs)
        if work is None:
            return NotImplemented
        made, fill = _blank(graph, work.results[0]), _FACTORIES[operator.packet]
        return (
            made
            if fill is None
            else made.fill_(Call(operator, args, kwargs).get(fill) if isinstance(fill, str) else fill)
        )
    if operator.op is aten.slice_backward.default and is_slight_slice(call := Call(operator, args, kwargs)):
        if 0 <= call.end < sys.maxsize:  # counted from the back, it holds for a chunk too
            return call.again(end=min(call.end - call.input_sizes[call.dim], 0) or sys.maxsize)
        return NotImplemented
    if operator.op in LIKELIHOODS and args[3] == MEAN and args[0].dim() > 1:
        call = Call(operator, args, kwargs)
        if call.self.dtype in HALF_PRECISION or call.weight is not None:
            return reduced_likelihood(call)
        # Backward needs the count, which then does not wait for the model.
        count = (call.target != call.ignore_index).sum(dtype=call.self.dtype)
        return call.again(reduction=SUM)[0] / count, count
    # A mask is drawn whole and at once, as it would have been. Only its bits are kept.
    if operator.op is aten.bernoulli_.float and open_cell(args[0]) and _torch.has_cpu_kernels(args[0]):
        like = args[0].deferred_view
        if args[0].dtype is not torch.bool and like.layout.extent == like.layout.nbytes:
            mask = _blank(graph, View(Element(torch.bool, graph.device), like.window._replace(offset=0)))
            return args[0].copy_(operator.kernel(mask, *args[1:], **kwargs))
    if operator.op is aten.native_dropout.default and args[2] is not False and 0 < args[1] < 1:
        like = View.of(args[0])
        if like.layout.extent == like.layout.nbytes:
            mask = _record(graph, operator, [_blank(graph, like), *args[1:]], kwargs)[1]
            return aten.native_dropout_backward(args[0], mask, 1 / (1 - args[1])), mask
    return NotImplemented


def _blank(graph: Steps, view: View) -> Tensor:
    return wrap(graph.cell(view.layout.extent + view.window.offset * view.itemsize, None), view)


def _record(graph: Steps, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if operator.written and not (open_cell(args[0]) and args[0].deferred_view.itemsize == _itemsize(args[0])):
        return _run_now(operator, args, kwargs, None)
    updated = operator.maybe_written if Call(operator, args, kwargs).get("training") else ()
    readable = functools.partial(_readable, graph)
    args = [
        settled(each) if name in updated else mapped(each, Tensor, readable)
        for name, each in zip(operator.names, args, strict=False)
    ]
    kwargs = {name: mapped(each, Tensor, readable) for name, each in kwargs.items()}
    if (work := work_of(graph, operator, args, kwargs)) is None:
        return _run_now(operator, args, kwargs, graph)
    row, reads = [*args, *kwargs.values()], []
    for place in work.places:
        tensor = place.get(row)
        reads.append(tensor.deferred_cell.value if isinstance(tensor, DeferredTensor) else graph.root(tensor))
        place.put(row, None)
    sizes = [args[0].deferred_cell.nbytes] if work.writes_first else [view.layout.extent for view in work.results]
    node = Node(work, row, reads, sizes)
    values = node.values()
    graph.tally.recorded_flops += work.flops
    draws = _RANDOM in operator.op.tags and Call(operator, args, kwargs).get("dropout_p") != 0
    node.is_gradient = graph.is_in_backward() and not torch.is_grad_enabled()
    if draws:
        generator = kwargs.get("generator") or default_generator(graph.device)
        node.draws = generator, generator.get_state()
    if work.writes_first:
        args[0].deferred_cell.value = values[0]
        result = args[0]
    else:
        made = iter(zip(values, work.results, strict=True))

        def tensor_for(_: Made) -> Tensor:
            value, view = next(made)
            return wrap(graph.cell(value.nbytes, value), view)

        result = mapped(work.form, Made, tensor_for)
    if draws or work.updates_statistics:
        node.has_effects = True
        graph.read(values, is_for_effects=True)
    if work.updates_statistics and operator.packet is not aten.batch_norm_update_stats:
        _recompute_by_rows(graph, Call(operator, args, kwargs), *result)
    return result


def _recompute_by_rows(graph: Steps, call: Call, output: DeferredTensor, *statistics: DeferredTensor) -> None:
    """Once BatchNorm's statistics are known, its output is a cheaper function of each row alone."""
    mean, invstd, *_ = map(settled, statistics)
    if mean.dtype in HALF_PRECISION or call.weight is None or call.bias is None:
        return
    again = _record(graph, operator_of(normalised), [call.input, computed(call.weight), call.bias, mean, invstd], {})
    first, cell = output.deferred_cell.value, open_cell(again)
    if (
        first is not None
        and cell is not None
        and cell.value is not None
        and again.deferred_view == output.deferred_view
    ):
        output.deferred_cell.value = graph.taking_over(cell.value, first)


def _itemsize(tensor: DeferredTensor) -> int:
    """Of the type that the tensor's storage was made with."""
    value = tensor.deferred_cell.value
    if value is None or value.node is None:
        return tensor.deferred_view.itemsize
    at = next(at for at, each in enumerate(value.node.makes) if each() is value)
    return value.node.work.results[at].itemsize


def _readable(graph: Steps, tensor: Tensor) -> Tensor:
    """As one of the graph's own tensors, or a plain one that the graph can read as it is now."""
    if isinstance(tensor, DeferredTensor):
        if not tensor.deferred_cell.is_settled and tensor.deferred_cell.graph is graph:
            return tensor
        tensor = settled(tensor)
    if isinstance(tensor, ShardedTensor) and _can_be_gathered_later(tensor):
        tensor.split_storage.before_use()
        if not tensor.split_storage.is_free(even_exposed=True) or tensor.split_layout.is_lazy:  # others may write to it
            tensor = whole_values(tensor, Why("--fit", Reason.MIXES_ROWS))
    if not is_ordinary(tensor):
        return tensor
    if tensor.is_conj() or tensor.is_neg() or not graph.can_read_later(tensor):
        return tensor.resolve_conj().resolve_neg().clone()
    return tensor


def _tensor_key(tensor: Tensor) -> Hashable:
    if isinstance(tensor, DeferredTensor):
        return tensor.deferred_view
    return View.of(tensor) if is_recordable(tensor) else Tensor


def _cached(operator: Operator, args: Any, kwargs: Mapping[str, Any], extra: Any, make: Callable[[Any], Any]) -> Any:
    description = key_of(operator.op, args, kwargs, _tensor_key)
    key = description, extra
    return (_described.find(key) or _described.keep(key, (make(description),)))[0]


def work_of(graph: Steps, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Work | None:
    def make(description: Sequence[Any]) -> Work | None:
        views = [each for each in description if isinstance(each, View)]
        is_here = all(view.element.device == graph.device or not view.window.size for view in views)
        if not is_here or any(each is Tensor for each in description) or not _can_wait(operator):
            return None
        return describe(operator, args, kwargs, graph.device, graph.room.card)

    is_random = bool(
        kwargs.get("dropout_p") or (_RANDOM in operator.op.tags and Call(operator, args, kwargs).get("dropout_p"))
    )
    work: Work | None = _cached(operator, args, kwargs, (graph.device, graph.room.card, is_random), make)
    return work


def _can_wait(operator: Operator) -> bool:
    if operator.op.namespace not in ("aten", "abreast") or operator.has_out:
        return False
    if operator.written and (operator.written != {operator.names[0]} or not operator.returns_first):
        return False
    if operator.gives_python_value or any(each in operator.name for each in _UNFORESEEN):
        return False
    return not operator.shape_depends_on_values or operator.op is aten.index.Tensor


def _run_now(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], goes_on_in: Steps | None) -> Any:
    """Its results are deferred tensors too if a graph is given, so that what is made from them can be recorded."""
    given = {**dict(zip(operator.names, args, strict=False)), **kwargs}
    deferred = [each for each in leaves(list(given.values())) if isinstance(each, DeferredTensor)]
    missing = [cell for each in deferred if (cell := open_cell(each)) is not None and cell.value is not None]
    for graph in {cell.graph for cell in missing}:
        values = [cell.value for cell in missing if cell.graph is graph]
        graph.read(values, spare=max(cell.nbytes for cell in missing) * (goes_on_in is not None))
    # Someone else's operator may keep its arguments, and write to them unannounced, as collectives do.
    is_foreign = operator.op.namespace not in ("aten", "abreast") or operator.is_view or operator.changes_shape
    originals: dict[int, Tensor] = {}

    def plain(name: str, tensor: DeferredTensor) -> Tensor:
        is_written = is_foreign or name in operator.written or name in operator.maybe_written
        result: Tensor = settled(tensor) if is_written else computed(tensor)
        originals[id(result)] = tensor
        return result

    row = [mapped(value, DeferredTensor, lambda each, name=name: plain(name, each)) for name, value in given.items()]  # type: ignore[misc]
    result = bound(operator.kernel, row, list(kwargs))()
    sources = {id(modes.storage_of(each)) for each in leaves(row) if isinstance(each, Tensor)} if goes_on_in else set()

    def returned(tensor: Tensor) -> Tensor:
        if (original := originals.get(id(tensor))) is not None and operator.written:
            if original.shape != tensor.shape:  # by `out=`
                rebind_to_plain(original, tensor)  # type: ignore[arg-type]
            return original
        if goes_on_in is None or is_foreign or operator.written or not is_ordinary(tensor):
            return tensor
        if (
            tensor.device != goes_on_in.device
            or not tensor.is_floating_point()
            or id(modes.storage_of(tensor)) in sources
        ):
            return tensor
        sources.add(id(modes.storage_of(tensor)))
        value = goes_on_in.holding(tensor.as_strided((0,), (1,), 0))
        return wrap(goes_on_in.cell(value.nbytes, value), View.of(tensor))

    return mapped(result, Tensor, returned)


def _view(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    base = args[0]
    cell = base.deferred_cell

    def make(_: object) -> Any:
        element, window = base.deferred_view
        meta = torch.empty(0, dtype=element.dtype, device="meta")
        meta.set_(torch.UntypedStorage(cell.nbytes, device="meta"), window.offset, window.size, window.stride)
        _torch.set_lazy_bits(meta, element.conjugate, element.negative)
        views = operator.plain_view(meta, *mapped(list(args[1:]), Tensor, lambda each: each.to("meta")), **kwargs)
        return mapped(
            views, Tensor, lambda each: View(Element.of(each)._replace(device=element.device), Window.of(each))
        )

    views = _cached(operator, args, kwargs, cell.nbytes, make)
    # A view shares its base's version counter, which only tensors made outside inference mode have.
    if base.is_inference() is not torch.is_inference_mode_enabled():
        with _torch.inference_mode(base.is_inference()):
            return mapped(views, View, lambda view: wrap(cell, view, base))
    return mapped(views, View, lambda view: wrap(cell, view, base))


def _reshape_in_place(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    tensor: DeferredTensor = args[0]
    if operator.packet in _RESETS_STORAGE:
        rebind_to_plain(tensor, operator.kernel(*mapped(list(args), DeferredTensor, settled), **kwargs))
    else:
        rebind(tensor, _view(operator, args, kwargs))
    return tensor
