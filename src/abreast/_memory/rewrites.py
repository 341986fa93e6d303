"""Changes to a trace, for what PyTorch would do differently than it did while it was watched."""

import dataclasses

from abreast._memory.trace import Phase, Trace
from abreast._words import words

_IN_PLACE_UNWATCHED = words("add scatter scatter_add index_put index_add masked_scatter")


def without_watchers_copies(trace: Trace) -> Trace:
    """Autograd adds into a gradient that nothing else holds, and so do some formulas, but not under a dispatch mode."""
    storages = [dataclasses.replace(each) for each in trace.storages]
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
    operations = [
        each._replace(reads=tuple(homes.get(index, index) if index is not None else None for index in each.reads))
        if not homes.keys().isdisjoint(each.reads)
        else each
        for each in trace.operations
    ]
    for made, home in homes.items():
        at = storages[made].born
        operations[at] = operations[at]._replace(writes=(home,), makes=(None,))
    return dataclasses.replace(trace, operations=operations, storages=storages)
