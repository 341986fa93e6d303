"""Where splitting can start: the functions in which a weight meets an input. They are also where work is counted."""

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import Any, NamedTuple

from torch import Tensor, nn, strided

from abreast import _torch
from abreast._ops.operators import PRODUCTS, aten

_LEAST_COMPUTED_WORK = 1 << 16  # multiply-adds, of a product that is cut though neither operand is a parameter
_MUCH = 4  # times as long, or as large


class WeightUse(NamedTuple):
    """A weight and an input."""

    weight: Tensor
    position: int  # of the input, among the arguments
    axes: tuple[int, ...]  # those of the input that can be cut, the likeliest first
    within: int | None = None  # the input's index, if it stands in a list
    along: Sequence[tuple[int, int]] = ()  # the position and axis of other arguments that have the input's rows
    sample_axes: tuple[int, ...] = ()  # to cut if there are fewer examples than devices, the best first
    is_computed: bool = False  # no operand is a parameter, so one only stands for a weight


class Entry(NamedTuple):
    """Both functions take the positional arguments. `work` takes the result first, and gives multiply-adds."""

    weight_use: Callable[..., WeightUse | None]
    work: Callable[..., int]
    is_recurrent: bool = False


def _nothing(*_: Any) -> Any:
    return None


def _no_work(*_: Any) -> int:
    return 0


def is_weight(tensor: Tensor) -> bool:
    return isinstance(_torch.view_base(tensor), nn.Parameter)


def _leading(x: Tensor, last: int = 1) -> tuple[int, ...]:
    """The batch is usually outermost in memory, even after a transpose."""
    axes = range(x.dim() - last)
    if x.is_nested or x.layout is not strided or x.shape[:1] == (1,):  # whose stride says nothing
        return tuple(axes)
    return tuple(sorted(axes, key=lambda axis: -(x.stride()[axis] or inf)))


def _convolution(x: Tensor, weight: Tensor, *_: Any) -> WeightUse:
    positions = range(max(x.dim() - weight.dim() + 2, 0), x.dim())
    return WeightUse(weight, 0, (0,) if x.dim() == weight.dim() else (), sample_axes=tuple(positions))


def _any_convolution(x: Tensor, weight: Tensor, *_: Any) -> WeightUse:
    """`torch.func` spells the others in this one, and so does their second derivative."""
    return _convolution(x, weight)._replace(is_computed=not is_weight(weight))


def _by_token(weight: Tensor, position: int, axes: tuple[int, ...], within: int | None = None) -> WeightUse:
    return WeightUse(weight, position, axes, within, sample_axes=axes)


def _convolution_work(y: Tensor, x: Tensor, weight: Tensor, *_: Any) -> int:
    return y.numel() * prod(weight.shape[1:])


def _any_convolution_work(y: Tensor, x: Tensor, weight: Tensor, *options: Any) -> int:
    is_transposed = options[4]
    return _convolution_work(x if is_transposed else y, x, weight)


def _product(left: Tensor, right: Tensor, first: int = 0) -> WeightUse | None:
    if is_weight(right):
        return _by_token(right, first, _leading(left))
    if is_weight(left):
        return WeightUse(left, first + 1, (*_leading(right, 2), right.dim() - 1) if right.dim() > 1 else ())
    return _computed_product(left, right, first)


def _computed_product(left: Tensor, right: Tensor, first: int) -> WeightUse | None:
    """Label a matrix product's axes as einsum would. The batch axes are matched from the right."""
    if not (left.dim() and right.dim()) or left.is_nested or right.is_nested:
        return None
    left_labels = [*range(2 - left.dim(), 0), "m", "k"][-left.dim() :]
    right_labels = [*range(2 - right.dim(), 0), "k", "n"][: right.dim()]
    use = _computed([left, right], [left_labels, right_labels], summed={"k"})
    return use and use._replace(position=first + use.position)


def _computed(tensors: Sequence[Tensor], labels: Sequence[Sequence[Any]], summed: set[Any]) -> WeightUse | None:
    """Guess which operand of a large product is the input. Another then stands for its weight.

    It is one with an axis that is much longer than any of the others', or else the first of those with most axes.
    Its axes that a much smaller weight lacks come first: that is likelier to serve a batch than to have one.
    """
    lengths = _lengths(tensors, labels)
    if prod(lengths.values()) < _LEAST_COMPUTED_WORK or all(lengths[label] < 2 for label in summed):
        return None

    def likelihood(at: int) -> tuple[bool, int]:
        others = max(max(each.shape, default=1) for index, each in enumerate(tensors) if index != at)
        return any(lengths[label] > _MUCH * others for label in labels[at]), tensors[at].dim()

    at, other, *_ = sorted(range(len(tensors)), key=likelihood, reverse=True)
    x, weight = tensors[at], tensors[other]
    axes = [axis for axis in _leading(x, 0) if labels[at][axis] not in summed and x.shape[axis] > 1]
    if _MUCH * weight.numel() <= x.numel():
        shared = {label for label, length in zip(labels[other], weight.shape, strict=True) if length > 1}
        axes.sort(key=lambda axis: labels[at][axis] in shared)
    return WeightUse(weight, at, tuple(axes), is_computed=True) if axes else None


def _lengths(tensors: Sequence[Tensor], labels: Sequence[Sequence[Any]]) -> dict[Any, int]:
    lengths: dict[Any, int] = {}
    for tensor, own in zip(tensors, labels, strict=True):
        for label, length in zip(own, tensor.shape, strict=True):
            lengths[label] = max(length, lengths.get(label, 1))
    return lengths


def _product_work(y: Tensor, left: Tensor, *_: Any) -> int:
    return y.numel() * left.shape[-1]


def _batched_product(left: Tensor, right: Tensor, first: int = 0) -> WeightUse | None:
    """A cut along the first axis would divide the weight."""
    if left.dim() == 3 and is_weight(right):
        return _by_token(right, first, (1,))
    return _computed_product(left, right, first)


def _grouped_product(left: Tensor, right: Tensor, *_: Any) -> WeightUse | None:
    return _by_token(right, 0, (0,)) if (left.dim(), right.dim()) == (2, 3) and is_weight(right) else None


def _grouped_work(y: Tensor, left: Tensor, right: Tensor, *_: Any) -> int:
    return (left.numel() * right.shape[-1]) if left.dim() <= right.dim() else right.numel() * left.shape[-2]


def _bags(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    is_sparse: bool = False,
    *_: Any,
) -> WeightUse | None:
    return None if by_frequency or is_sparse else WeightUse(weight, 2, (0,))


def _einsum(equation: str, tensors: Sequence[Tensor]) -> WeightUse | None:
    weights = [tensor for tensor in tensors if is_weight(tensor)]
    inputs = [at for at, tensor in enumerate(tensors) if not is_weight(tensor)]
    if weights and inputs:
        return _by_token(weights[0], 1, _leading(tensors[inputs[0]]), inputs[0])
    if len(inputs) < 2 or (labels := _einsum_labels(equation, tensors)) is None:
        return None
    terms, arrow, result = equation.partition("->")
    summed = {each for each in terms if each.isalpha() and (each not in result if arrow else terms.count(each) > 1)}
    use = _computed(tensors, labels, summed)
    return use and use._replace(position=1, within=use.position)


def _einsum_labels(equation: str, tensors: Sequence[Tensor]) -> list[list[Any]] | None:
    """Return each operand's labels, with numbers for an ellipsis, or None if the equation does not fit the operands."""
    terms = [term.partition("...") for term in equation.replace(" ", "").partition("->")[0].split(",")]
    labels = [
        [*before, *range(len(before) + len(after) - tensor.dim(), 0), *after]
        for (before, _, after), tensor in zip(terms, tensors, strict=False)
    ]
    return labels if list(map(len, labels)) == [tensor.dim() for tensor in tensors] else None


def _einsum_work(y: Tensor, equation: str, tensors: Sequence[Tensor]) -> int:
    labels = _einsum_labels(equation, tensors)
    return prod(_lengths(tensors, labels).values()) if labels and len(tensors) > 1 else 0


def _recurrent(x: Tensor, state: Any, weights: Sequence[Tensor], *options: Any) -> WeightUse:
    batch_first = options[-1]
    return WeightUse(weights[0], 0, (0 if batch_first else 1,), along=[(1, 1)])


def _recurrent_work(y: Any, x: Tensor, state: Any, weights: Sequence[Tensor], *_: Any) -> int:
    return prod(x.shape[:-1]) * sum(weight.numel() for weight in weights)


def _packed(x: Tensor, batch_sizes: Tensor, state: Any, weights: Sequence[Tensor], *_: Any) -> WeightUse | None:
    """Only cuDNN takes all steps in one operator. The CPU's kernel slices the rows for each."""
    return WeightUse(weights[0], 0, (0,)) if x.is_cuda else None


def _packed_work(y: Any, x: Tensor, batch_sizes: Tensor, *others: Any) -> int:
    return _recurrent_work(y, x, *others)


def _token_work(y: Any, x: Tensor, *others: Any) -> int:
    return prod(x.shape[:-1]) * sum(each.numel() for each in others if isinstance(each, Tensor) and is_weight(each))


def _attention_work(y: Tensor, query: Tensor, key: Tensor, *_: Any) -> int:
    return (query.numel() + y.numel()) * key.shape[-2]


ENTRIES: dict[Any, Entry] = {
    aten.linear.default: Entry(lambda x, weight, *_: _by_token(weight, 0, _leading(x)), _product_work),
    aten.embedding.default: Entry(lambda weight, x, *_: _by_token(weight, 1, _leading(x, 0)), _no_work),
    aten.matmul.default: Entry(_product, _product_work),
    aten.mm.default: Entry(_product, _product_work),
    aten.addmm.default: Entry(
        lambda _, left, right: _product(left, right, 1), lambda y, _, *pair: _product_work(y, *pair)
    ),
    aten.bmm.default: Entry(_batched_product, _product_work),
    aten.mv.default: Entry(lambda left, right: None if is_weight(left) else _product(left, right), _product_work),
    aten.addmv.default: Entry(_nothing, lambda y, _, *pair: _product_work(y, *pair)),
    aten.convolution.default: Entry(_any_convolution, _any_convolution_work),
    aten._convolution.default: Entry(_convolution, _any_convolution_work),  # which a traced model calls
    aten.baddbmm.default: Entry(
        lambda _, left, right: _batched_product(left, right, 1), lambda y, _, *pair: _product_work(y, *pair)
    ),
    aten._grouped_mm.default: Entry(_grouped_product, _grouped_work),
    aten._scaled_mm.default: Entry(_nothing, _product_work),
    aten._scaled_mm_v2.default: Entry(_nothing, _product_work),
    aten.embedding_bag.default: Entry(_bags, _no_work),
    aten.embedding_bag.padding_idx: Entry(_bags, _no_work),
    aten.einsum.default: Entry(_einsum, _einsum_work),
    aten.scaled_dot_product_attention.default: Entry(_nothing, _attention_work),
    aten._native_multi_head_attention.default: Entry(lambda *args: WeightUse(args[5], 0, (0,)), _token_work),
    aten._transformer_encoder_layer_fwd.default: Entry(
        lambda *args: WeightUse(args[3], 0, (0,), sample_axes=(1,)), _token_work
    ),
}
for _op in (aten.conv1d, aten.conv2d, aten.conv3d):
    ENTRIES[_op.default] = ENTRIES[_op.padding] = Entry(_convolution, _convolution_work)
for _op in (aten.conv_transpose1d.default, aten.conv_transpose2d.input, aten.conv_transpose3d.input):
    ENTRIES[_op] = Entry(_convolution, lambda y, x, weight, *_: _convolution_work(x, y, weight))
for _op in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu):
    ENTRIES[_op.input] = Entry(_recurrent, _recurrent_work, is_recurrent=True)
    ENTRIES[_op.data] = Entry(_packed, _packed_work, is_recurrent=True)
for _op in (aten.lstm_cell, aten.gru_cell, aten.rnn_tanh_cell, aten.rnn_relu_cell):
    ENTRIES[_op.default] = Entry(lambda x, state, weight, *_: WeightUse(weight, 0, (0,), along=[(1, 0)]), _token_work)
WRITING_PRODUCTS = {each.default: each.out for each in (*PRODUCTS, aten.matmul)}
for _op in PRODUCTS:
    ENTRIES[_op.dtype] = Entry(_nothing, ENTRIES[_op.default].work)
    WRITING_PRODUCTS[_op.dtype] = _op.dtype_out
ADDING_PRODUCTS = {aten.addmm_.default: aten.addmm.default, aten.baddbmm_.default: aten.baddbmm.default}
for _op in ADDING_PRODUCTS:
    ENTRIES[_op] = Entry(_nothing, ENTRIES[aten.baddbmm.default].work)


def _convolution_backward_work(_: Any, grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> int:
    is_transposed, wanted = options[4], options[-1]
    return _convolution_work(x if is_transposed else grad, x, weight) * sum(wanted[:2])


# The backward of a product is products again. These are only counted.
_BACKWARD_WORK: dict[Any, Callable[..., int]] = {
    aten.convolution_backward.default: _convolution_backward_work,
    aten._cudnn_rnn_backward.default: lambda y, x, weights, *_: 2 * _recurrent_work(y, x, None, weights),
    aten.mkldnn_rnn_layer_backward.default: lambda y, x, *weights: 2 * _recurrent_work(y, x, None, weights[:2]),
}
_ATTENTIONS = "flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention"
for _name in _ATTENTIONS:
    _op = getattr(aten, f"_scaled_dot_product_{_name}_backward").default
    _BACKWARD_WORK[_op] = lambda _, *args: 5 * _attention_work(*args) // 2
ENTRIES |= {op: Entry(_nothing, work) for op, work in _BACKWARD_WORK.items()}


class GraphEntry(NamedTuple):
    """The same for a captured graph, whose operators lie beneath those, and where a weight is known by its descent."""

    work: Callable[..., int] = _no_work
    weight: int | None = None  # its position, and the input's
    input: int = 0
    axes: Callable[[Tensor], tuple[int, ...]] = _leading


GRAPH_ENTRIES: dict[Any, GraphEntry] = {
    aten.convolution.default: GraphEntry(_any_convolution_work, 1, 0, lambda x: (0,)),
    aten.embedding.default: GraphEntry(_no_work, 0, 1, lambda x: _leading(x, 0)),
    aten.mm.default: GraphEntry(_product_work, 1, 0),
    aten.addmm.default: GraphEntry(ENTRIES[aten.addmm.default].work, 2, 1),
    aten.bmm.default: GraphEntry(_product_work, 1, 0),
    aten.baddbmm.default: GraphEntry(ENTRIES[aten.baddbmm.default].work),
}
for _name in _ATTENTIONS:
    GRAPH_ENTRIES[getattr(aten, f"_scaled_dot_product_{_name}").default] = GraphEntry(_attention_work)
GRAPH_ENTRIES |= {op: GraphEntry(work) for op, work in _BACKWARD_WORK.items()}
