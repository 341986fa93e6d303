"""A recorded call holds what it reads. If that were a gathered weight, a step would hold them all on the card.

So it holds the sharded weight, and gathers that when it runs. A weight that is written meanwhile leaves it a copy.
"""

import functools
import weakref

from abreast._base.geometry import Window
from abreast._fit.values import Value
from abreast._split.layout import Element, layout_of
from abreast._split.shard.paging.paged_tensor import bring_up_to_date
from abreast._split.shard.sharded_tensor import ShardedTensor, as_sharded
from abreast._split.shard.share_storage import ShareStorage
from abreast._split.tensor import wrap


class ShardedRoots:
    def __init__(self) -> None:
        self._values: weakref.WeakValueDictionary[int, Value] = weakref.WeakValueDictionary()  # by their storages' ids

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._values.values())

    def root(self, tensor: ShardedTensor) -> Value:
        storage = tensor.split_storage
        if (value := self._values.get(id(storage))) is None:
            bring_up_to_date(storage.source().share())  # which may need recorded calls, and so cannot wait for them
            window, element = Window((storage.length,), (1,)), Element(storage.dtype, tensor.device)
            flat = as_sharded(wrap(layout_of(storage.session, window, element, "shares"), storage))
            value = self._values[id(storage)] = Value(None, flat.nbytes, flat)
            storage.readers[id(self)] = functools.partial(self._keep_copy, id(storage), weakref.ref(value))
        return value

    def _keep_copy(self, key: int, reference: "weakref.ref[Value]") -> None:
        if (value := reference()) is not None and value.memory is not None:
            del self._values[key]
            value.memory = value.memory.clone()
            copy: ShareStorage = value.memory.split_storage  # type: ignore[attr-defined]
            bring_up_to_date(copy.share())
