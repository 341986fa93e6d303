"""A batch that one rank holds reaches all: its large tensors split, each rank getting only its rows."""

import io
import pickle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast._devices.ranks import Ranks
from abreast._geometry import Cut, Window
from abreast._split.layout import Element, cut_layout
from abreast._split.session import Session
from abreast._split.storage import RowStorage
from abreast._split.tensor import is_ordinary, wrap

# Labels and lengths stay whole and plain: scripts read them value by value, and they cost next to nothing.
_LEAST_SPLIT_BYTES = 1 << 14


class _Described(NamedTuple):
    dtype: torch.dtype
    window: Window
    storage: int  # its number in the batch
    axis: int | None


class _Pickler(pickle.Pickler):
    """Takes the tensors out of a batch of any type."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: dict[int, tuple[int, Tensor]] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if type(obj) is not Tensor or not obj.is_cpu or not is_ordinary(obj):
            return None
        if obj.requires_grad or obj.is_conj() or obj.is_neg() or vars(obj) or not obj.numel():
            return None
        return self.tensors.setdefault(id(obj), (len(self.tensors), obj))[0]


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors

    def persistent_load(self, number: int) -> Tensor:
        return self._tensors[number]


def _axis_of_examples(tensor: Tensor, examples: int | None) -> int | None:
    """Any choice is exact, and a wrong one costs a gather."""
    if tensor.nbytes < _LEAST_SPLIT_BYTES or not tensor.is_contiguous():
        return None
    axis = tensor.shape.index(examples) if examples in tensor.shape[:2] else 0
    return axis if tensor.shape[axis] > 1 and tensor.shape[axis] % (examples or 1) == 0 else None


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def _packed(batch: object, examples: int | None) -> tuple[bytes, list[Tensor]]:
    pickler = _Pickler(structure := io.BytesIO())
    pickler.dump(batch)
    tensors = [tensor for _, tensor in pickler.tensors.values()]
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    described, storages = [], {}
    for tensor, address in zip(tensors, addresses, strict=True):
        # Views of one storage, like a sequence and its shifted labels, must stay views of one.
        axis = _axis_of_examples(tensor, examples) if addresses.count(address) == 1 else None
        window = Window.of(tensor) if axis is None else Window(tuple(tensor.shape), _dense_strides(tensor))
        described.append(_Described(tensor.dtype, window, addresses.index(address), axis))
        if axis is None and described[-1].storage not in storages:
            memory = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
            storages[described[-1].storage] = bytearray(memory.numpy().data)
    return pickle.dumps((structure.getvalue(), described, storages), pickle.HIGHEST_PROTOCOL), tensors


def _dense_strides(tensor: Tensor) -> tuple[int, ...]:
    return torch.empty(tensor.shape, device="meta").stride()


def share_batch(session: Session, batch: object, source: int, examples: int | None, *, pin: bool) -> Any:
    """`batch` matters only on the rank `source`. That rank too gets the copy, so that all have the same strides."""
    ranks: Ranks = session.devices  # type: ignore[assignment]
    packed, originals = _packed(batch, examples) if ranks.rank == source else (None, [])
    structure, described, storages = pickle.loads(ranks.broadcast(packed, source))
    memories = {number: torch.frombuffer(data, dtype=torch.uint8).clone() for number, data in storages.items()}
    memories = {number: memory.pin_memory() if pin else memory for number, memory in memories.items()}
    tensors = []
    for number, (dtype, window, storage, axis) in enumerate(described):
        if axis is None:
            empty = torch.empty(0, dtype=dtype, device="cpu")
            tensors.append(empty.set_(memories[storage].untyped_storage(), window.offset, window.size, window.stride))
        else:
            original = originals[number] if originals else None
            tensors.append(_scattered(session, original, _Described(dtype, window, storage, axis), source, pin=pin))
    return _Unpickler(structure, tensors).load()


def _scattered(session: Session, whole: Tensor | None, described: _Described, source: int, *, pin: bool) -> Tensor:
    ranks: Ranks = session.devices  # type: ignore[assignment]
    dtype, window, _, axis = described
    assert axis is not None
    cut = Cut.even(window.size[axis], ranks.count)
    longest = torch.Size(window.size).numel() // cut.length * cut.rows(0) * dtype.itemsize
    pieces = []
    for device in range(ranks.count) if whole is not None else ():
        piece = _bytes_of(whole.narrow(axis, cut.bounds[device], cut.rows(device)))  # type: ignore[union-attr]
        pieces.append(piece if len(piece) == longest else torch.cat([piece, piece.new_zeros(longest - len(piece))]))
    own = torch.empty(longest, dtype=torch.uint8, device="cpu")
    own = own.pin_memory() if pin else own
    ranks.scatter(pieces, own, source)
    layout = cut_layout(session, window, Element(dtype, own.device), axis, cut)
    parts = [own.view(dtype).as_strided(*layout.windows[0][:2])]
    bands: Any = layout.held_as
    return wrap(layout, RowStorage(session, parts, bands, None), parts)
