"""Changes to a trace, to show what would be held had the run gone otherwise."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection
from itertools import accumulate

from abreast._base.words import words
from abreast._tools.plan.tracing.trace import NEVER, Kind, Phase, Storage, Trace

_LEAST_SHARDED_BYTES = 64 << 10
_IN_PLACE_UNWATCHED = words("add scatter scatter_add index_put index_add masked_scatter")


def drop_watchers_copies(trace: Trace) -> None:
    """Autograd adds into a gradient that nothing else holds, and so do some formulas, but not under a dispatch mode."""
    storages = trace.storages
    homes: dict[int, int] = {}
    for at, operation in enumerate(trace.operations):
        if operation.phase is not Phase.BACKWARD or operation.call.name not in _IN_PLACE_UNWATCHED:
            continue
        if (made := operation.makes[0]) is None or (first := operation.reads[0]) is None:
            continue
        target = storages[home := homes.get(first, first)]
        is_whole = target.nbytes == storages[made].nbytes == operation.call.tensors[0].extent
        if is_whole and target.dies == at + 1:
            target.dies, target.kind, target.site = storages[made].dies, storages[made].kind, storages[made].site
            storages[made].nbytes, homes[made] = 0, home
    trace.operations = operations = [
        each._replace(reads=tuple(homes.get(index, index) if index is not None else None for index in each.reads))
        if not homes.keys().isdisjoint(each.reads)
        else each
        for each in trace.operations
    ]
    for made, home in homes.items():
        at = storages[made].born
        operations[at] = operations[at]._replace(writes=(home,), makes=(None,))


def _resized(trace: Trace, nbytes_of: Callable[[Storage], int]) -> Trace:
    storages = [dataclasses.replace(each, nbytes=nbytes_of(each)) for each in trace.storages]
    return dataclasses.replace(trace, storages=storages)


def _is_optimizers_temporary(trace: Trace, storage: Storage) -> bool:
    return storage.kind is Kind.TEMPORARIES and trace.operations[storage.born].phase is Phase.OPTIMIZER


def with_fused_optimizer(trace: Trace) -> Trace:
    return _resized(trace, lambda each: 0 if _is_optimizers_temporary(trace, each) else each.nbytes)


def with_8_bit_state(trace: Trace) -> Trace:
    """As bitsandbytes keeps it: a byte for each element and a scale for each 256, but for small tensors."""

    def nbytes_of(storage: Storage) -> int:
        elements = storage.layout.numel
        is_quantized = storage.kind is Kind.OPTIMIZER_STATE and elements >= 4096
        return min(elements + elements // 64, storage.nbytes) if is_quantized else storage.nbytes

    return _resized(with_fused_optimizer(trace), nbytes_of)


def with_narrower(trace: Trace, kinds: Collection[Kind], bits: float, *, axes: int | None = None) -> Trace:
    """With so many bits for each element of the floating-point tensors of these kinds, unless they have fewer."""

    def nbytes_of(storage: Storage) -> int:
        layout = storage.layout
        if storage.kind not in kinds or not layout.dtype.is_floating_point or axes not in (None, len(layout.shape)):
            return storage.nbytes
        return min(int(storage.nbytes * bits / 8 / layout.dtype.itemsize), storage.nbytes)

    return _resized(trace, nbytes_of)


def with_accumulation(trace: Trace) -> Trace:
    """The gradients stay through the next forward, and each new one dies once it has been added to them."""
    storages = [dataclasses.replace(each) for each in trace.storages]
    kept: dict[object, Storage] = {}
    for each in storages:
        if each.kind is Kind.GRADIENTS and each.nbytes:
            first = kept.setdefault((each.site.module, each.layout), dataclasses.replace(each))
            each.dies = NEVER if each.born < first.dies else min(each.dies, each.born + 2)
    return dataclasses.replace(trace, storages=storages)


def lasting_bytes(trace: Trace) -> int:
    """The most that weights, gradients, optimizer state and the optimizer's temporaries take at once."""
    changes: Counter[int] = Counter()
    for each in trace.storages:
        if _is_lasting(trace, each):
            changes[each.born] += each.nbytes
            changes[each.dies] -= each.nbytes
    return max(accumulate(changes[at] for at in sorted(changes)), default=0)


def _is_lasting(trace: Trace, storage: Storage) -> bool:
    is_kept = storage.kind in (Kind.WEIGHTS, Kind.GRADIENTS, Kind.OPTIMIZER_STATE)
    return is_kept or _is_optimizers_temporary(trace, storage)


def _is_bucket(trace: Trace, storage: Storage) -> bool:
    """In which ranks add up their whole gradients."""
    made_by = trace.operations[storage.born]
    gradients = [index is not None and trace.storages[index].kind is Kind.GRADIENTS for index in made_by.reads]
    return made_by.call.name == "cat" and storage.kind is not Kind.GRADIENTS and any(gradients)


def with_sharding(trace: Trace, ranks: int) -> Trace:
    """As `--shard` holds it. The largest weight is also there whole, with its gradient and the buffer for its sum."""
    largest = max((each.nbytes for each in trace.storages if each.kind is Kind.WEIGHTS), default=0)

    def nbytes_of(storage: Storage) -> int:
        if _is_bucket(trace, storage):
            return 0
        is_sharded = _is_lasting(trace, storage) and storage.nbytes >= _LEAST_SHARDED_BYTES
        return -(-storage.nbytes // ranks) if is_sharded else storage.nbytes

    sharded = _resized(trace, nbytes_of)
    sharded.storages.append(dataclasses.replace(trace.storages[0], nbytes=3 * largest, born=0, dies=NEVER))
    return sharded
