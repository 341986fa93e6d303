"""Taking apart what a model returns, in whatever containers its library has registered, and building it again."""

from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_unflatten as tree_unflatten
