"""Dynamo takes split and sharded tensors for plain ones. Import this only once `torch._dynamo` has been."""

from contextlib import AbstractContextManager

from abreast._split.shard.sharded_tensor import ShardedParameter, ShardedTensor
from abreast._split.tensor import SplitTensor
from abreast._torch import compiling


def traced_as_plain() -> AbstractContextManager[None]:
    kinds = SplitTensor, ShardedTensor, ShardedParameter
    return compiling.traced_as_plain(kinds, lambda tensor: tensor.split_storage)
