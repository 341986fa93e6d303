"""The split tensor, the plans that run operators on it, and where splitting starts."""

from abreast._split import dispatch  # noqa: F401  (gives the tensor its `__torch_dispatch__`)
