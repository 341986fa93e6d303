"""Under `abreast run`, `nn.DataParallel` only passes things on: the tensors are split, so the model is not copied.

The class is changed in place, so subclasses, `isinstance` and pickles keep working.
"""

from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from abreast import _torch
from abreast._patching import patched

_STOCK_INIT = nn.DataParallel.__init__
_STOCK_ATTRIBUTES = {"module", "dim", "device_ids", "output_device", "src_device_obj"}


def _init(self: Any, module: nn.Module, device_ids: Any = None, output_device: Any = None, dim: int = 0) -> None:
    _STOCK_INIT(self, module, dim=dim)  # on the one card that this rank sees


def _forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    # Stock takes inputs from the CPU. Containers are copied only then, because `forward` may fill them in.
    if self.device_ids and any(isinstance(x, Tensor) and x.is_cpu for x in _torch.tree_leaves((args, kwargs))):
        args, kwargs = _torch.tree_map_only(Tensor, lambda x: x.to(self.src_device_obj), (args, kwargs))
    return self.module(*args, **kwargs)


def _get(self: Any, name: str) -> Any:
    try:
        return nn.Module.__getattr__(self, name)
    except AttributeError:
        if name == "module" or name.startswith("__"):  # `deepcopy` asks for those on an empty object
            raise
    return getattr(self.module, name)


def _set(self: Any, name: str, value: Any) -> None:
    if name in _STOCK_ATTRIBUTES or name in vars(self) or hasattr(type(self), name) or not hasattr(self, "module"):
        nn.Module.__setattr__(self, name, value)
    else:
        setattr(self.module, name, value)


def _load(self: Any, state: dict[str, Any], prefix: str, *others: Any) -> None:
    """Take a checkpoint of the bare model too. `state` is `load_state_dict`'s own copy."""
    if not any(key.startswith(f"{prefix}module.") for key in state):
        for key in [key for key in state if key.startswith(prefix)]:
            state[f"{prefix}module.{key.removeprefix(prefix)}"] = state.pop(key)
    _torch.load_own_state(self, state, prefix, *others)


def transparent_data_parallel() -> AbstractContextManager[None]:
    methods = {"__init__": _init, "forward": _forward, "__getattr__": _get, "__setattr__": _set}
    return patched(nn.DataParallel, **methods, **{_torch.load_own_state.__name__: _load})
