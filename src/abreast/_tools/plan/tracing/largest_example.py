"""Batches are padded to their longest example, which may come at any time. So a trace looks for it, and puts it in."""

import itertools
import math
import os
import random
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

from abreast._tools.plan.tracing.executor import Executor
from abreast._torch import hollow, loaders

_SAMPLING_SECONDS = 2  # for a data set that is too slow to look through
_MOST_SECONDS = 20  # for all data sets
_MOST_LARGEST = 4
_FEWEST_EXAMPLES = 7  # a shortened loop sees all of fewer
_DEEPEST, _MOST_FIELDS = 3, 16


class Scan(NamedTuple):
    examples: int  # 0 for a stream
    seen: int
    largest: tuple[int, ...]  # the indices of those that are largest in some field, if they differ
    main_field_varies: bool = False  # the largest field, which is taken for the model's input


def _sizes(example: Any, path: tuple[Hashable, ...] = ()) -> Iterator[tuple[Hashable, int]]:
    """Of each field, since a picture's few boxes may cost more than its many pixels, and along each of its axes."""
    is_keyed = isinstance(example, Mapping) or (hasattr(example, "keys") and hasattr(example, "values"))
    if isinstance(example, torch.Tensor | np.ndarray) or hasattr(example, "getbands"):
        shape = example.shape if hasattr(example, "shape") else example.size
        yield path, math.prod(shape)
        yield from (((*path, "axis", axis), length) for axis, length in enumerate(shape))
    elif isinstance(example, str | bytes):
        yield path, len(example)
    elif len(path) < _DEEPEST and is_keyed:
        for key in example.keys():  # noqa: SIM118 (it may be no dict)
            yield from _sizes(example[key], (*path, key))
    elif isinstance(example, Sequence):
        yield path, len(example)
        if len(path) < _DEEPEST:
            for at, each in enumerate(itertools.islice(example, _MOST_FIELDS)):
                yield from _sizes(each, (*path, at))


class _Largest:
    def __init__(self) -> None:
        self.seen = 0
        self._most: dict[Hashable, tuple[int, int]] = {}  # each size's highest value, and its example
        self._least: dict[Hashable, int] = {}

    def add(self, index: int, example: Any) -> None:
        for field, size in _sizes(example):
            self._most[field] = max(self._most.get(field, (-1, 0)), (size, index))
            self._least[field] = min(self._least.get(field, size), size)
        self.seen += 1

    def main_field_varies(self) -> bool:
        field = max(self._most, key=self._most.__getitem__, default=None)
        return field is not None and self._most[field][0] > self._least[field]

    def indices(self) -> tuple[int, ...]:
        """Those that exceed the smallest by most come first."""
        spreads = [(size - self._least[field], index) for field, (size, index) in self._most.items()]
        return tuple(dict.fromkeys(index for spread, index in sorted(spreads, reverse=True) if spread))[:_MOST_LARGEST]


def largest_among(batches: Sequence[Any]) -> tuple[int, ...] | None:
    """The indices of a list's largest members. None if it is too long to look through, or may name files."""
    if batches and isinstance(batches[0], str | os.PathLike):
        return None
    largest, deadline = _Largest(), time.process_time() + _SAMPLING_SECONDS
    for index, batch in enumerate(batches):
        largest.add(index, batch)
        if time.process_time() > deadline:
            return None
    return largest.indices()


class IndexedData:
    """A loop that takes its examples by index, with no loader, is shortened as any other, and may miss the largest."""

    def __init__(self) -> None:
        self._largest: dict[tuple[int, int], tuple[int, ...] | None] = {}

    def largest_in(self, candidates: Iterable[Callable[[], Any]]) -> list[int] | None:
        """The indices that are worth visiting. None if no candidate holds examples that may differ in size."""
        found = []
        for candidate in candidates:
            with suppress(Exception):  # it may be a name that has no value yet
                found += [self._of(candidate())]
        return None if all(each == () for each in found) else [index for each in found for index in each or ()]

    def _of(self, data: Any) -> tuple[int, ...] | None:
        if not isinstance(data, list | tuple | Dataset) or _is_one_tensor(data) or _length(data) < _FEWEST_EXAMPLES:
            return ()
        if (key := (id(data), _length(data))) not in self._largest:
            self._largest[key] = None if isinstance(data, Dataset) else largest_among(data)
        return self._largest[key]


def _length(dataset: Any) -> int:
    return 0 if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) else len(dataset)


def _is_one_tensor(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return _is_one_tensor(dataset.dataset)
    return type(dataset) in (TensorDataset, torch.Tensor) or (type(dataset) is np.ndarray and dataset.dtype != object)


class Scans:
    """Data sets are told apart by their lengths."""

    def __init__(self, known: dict[int, Scan], executor: Executor, *, scans_new: bool) -> None:
        self.found = dict(known)
        self.seconds = 0.0
        self._executor, self._scans_new = executor, scans_new
        self._batches = itertools.count()

    def _scan(self, dataset: Any) -> Scan:
        if not (count := _length(dataset)) or _is_one_tensor(dataset):
            return Scan(count, count, ())
        largest, start = _Largest(), time.process_time()
        with suppress(Exception):  # its keys may be no numbers
            for index in random.Random(0).sample(range(count), min(count, 1 << 20)):
                largest.add(index, self._executor.for_shapes(dataset.__getitem__, index))
                spent, left = time.process_time() - start, _MOST_SECONDS - self.seconds
                if spent > _SAMPLING_SECONDS and spent * count / largest.seen > left:
                    break
        self.seconds += time.process_time() - start
        return Scan(count, largest.seen, largest.indices(), largest.main_field_varies())

    def _next_indices(self, stock: Callable[[Any], Any], iterator: Any) -> Any:
        indices, dataset = stock(iterator), loaders.dataset_of(iterator)
        if (count := _length(dataset)) not in self.found and self._scans_new:
            self.found[count] = self._scan(dataset)
        if count not in self.found or not (largest := self.found[count].largest):
            return indices
        turn = next(self._batches) % len(largest)  # for batches that have no room for them all
        wanted = [*largest[turn:], *largest[:turn]]
        if not isinstance(indices, list):
            return wanted[0] if isinstance(indices, int) else indices
        if hollow.batch_size_of(iterator) is None:  # a sampler of its own may give long examples smaller batches
            return next((each for each in loaders.index_batches(iterator) if wanted[0] in each), indices)
        return [*wanted, *(each for each in indices if each not in wanted)][: len(indices)]

    def installed(self) -> AbstractContextManager[None]:
        """Every batch gets the largest examples."""
        return loaders.around_indices(lambda stock: lambda iterator: self._next_indices(stock, iterator))
