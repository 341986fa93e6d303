"""What decides a call's kernels, besides its arguments. A recording holds only where all of this is the same."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from abreast._torch import settings

Autocast = tuple[torch.dtype | None, ...]  # for each of `_DEVICE_TYPES`, and None where it is off
_DEVICE_TYPES = ("cpu", "cuda")


def autocast_now() -> Autocast:
    return tuple(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in _DEVICE_TYPES)


@contextmanager
def autocast_as(state: Autocast) -> Iterator[None]:
    with ExitStack() as stack:
        for kind, wanted, now in zip(_DEVICE_TYPES, state, autocast_now(), strict=True):
            if wanted is not now:
                stack.enter_context(torch.autocast(kind, wanted, enabled=wanted is not None))
        yield


class Surroundings(NamedTuple):
    autocast: Autocast
    attention: Any
    kernels: settings.Settings
    is_inferring: bool

    @classmethod
    def now(cls) -> "Surroundings":
        is_inferring = torch.is_inference_mode_enabled()
        return cls(autocast_now(), settings.attention_choice(), settings.kernel_settings(), is_inferring)

    @contextmanager
    def again(self) -> Iterator[None]:
        """For a forward that is run again during its backward."""
        with autocast_as(self.autocast), settings.choosing_attention(self.attention):
            yield
