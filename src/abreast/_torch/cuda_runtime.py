"""The private functions through which torch's Python code reaches CUDA, and stand-ins for them.

Standing in at this depth leaves `torch.cuda` and `torch.accelerator` their own argument handling and errors, and
reaches callers who ran `from torch.cuda import ...` beforehand.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, Protocol

import torch

from abreast._base.patching import around, patched, wrapped


class Runtime(Protocol):
    """What CUDA would answer. Cards are given by their index."""

    count: int
    generators: Sequence[torch.Generator]

    def current(self) -> int: ...
    def exchange(self, card: int) -> int: ...
    def properties(self, card: int) -> Any: ...
    def memory_figures(self, card: int) -> dict[str, Any]: ...
    def free_and_total(self, card: int) -> tuple[int, int]: ...
    def reset_peak(self, card: int) -> None: ...
    def synchronize(self, card: int) -> None: ...
    def stream(self, card: int) -> Any: ...
    def is_capturing(self) -> bool: ...
    def set_stream(self, stream: Any) -> None: ...


def _nothing(*args: object, **kwargs: object) -> None:
    return None


def card_index(device: Any) -> int:
    """The card that `device` names, or the current one."""
    return torch.cuda._utils._get_device_index(device, optional=True)


def current_raw_stream(card: int) -> int:
    """0 for the default stream. It takes a fraction of the time that `current_stream` does."""
    return torch._C._cuda_getCurrentRawStream(card)


def current_stream(card: int) -> Any:
    """`torch.cuda.current_stream`, which takes as long as launching a kernel, in a tenth of the time."""
    return _stream_object(card, current_raw_stream(card), torch.cuda.Stream)


@functools.lru_cache(maxsize=256)
def _stream_object(card: int, raw: int, kind: type) -> Any:
    """The class tells virtual cards from real ones."""
    return torch.cuda.current_stream(card)


WAITING = ("_cuda_synchronize", "_accelerator_synchronizeDevice")
LIMITING = ("_cuda_setMemoryFraction",)
CONFIGURING = ("_accelerator_setAllocatorSettings", "_cuda_cudaCachingAllocator_set_allocator_settings")
_FREEING = ("_cuda_emptyCache", "_accelerator_emptyCache")


def around_card_calls(around: Callable[[str, Any], Any]) -> Any:
    """Replace each of those that this build has by `around(name, stock)`."""
    names = [name for name in (*WAITING, *LIMITING, *CONFIGURING, *_FREEING) if hasattr(torch._C, name)]
    return patched(torch._C, **{name: around(name, getattr(torch._C, name)) for name in names})


def call_on_current_card(name: str, args: Sequence[Any]) -> None:
    """A card's index is their only whole number."""
    getattr(torch._C, name)(*(torch.cuda.current_device() if type(each) is int else each for each in args))


@contextmanager
def answering(runtime: Runtime) -> Iterator[None]:
    idle = (
        "_cuda_emptyCache _host_emptyCache _cuda_ipc_collect _cuda_sleep _cuda_setMemoryFraction "
        "_cuda_resetAccumulatedMemoryStats _cuda_set_sync_debug_mode _cuda_get_sync_debug_mode "
        "_accelerator_emptyCache _accelerator_emptyHostCache "
        "_accelerator_resetAccumulatedStats"
    )
    bindings: dict[str, Any] = {
        **dict.fromkeys(idle.split(), _nothing),
        "_cuda_synchronize": lambda: runtime.synchronize(runtime.current()),
        "_accelerator_synchronizeDevice": runtime.synchronize,
        "_cuda_getDeviceCount": lambda: runtime.count,
        "_cuda_getDevice": runtime.current,
        "_cuda_setDevice": runtime.exchange,
        "_cuda_getArchFlags": _nothing,
        "_cuda_getCurrentRawStream": lambda card: runtime.stream(card).cuda_stream,
        "_cuda_canDeviceAccessPeer": lambda card, peer: card != peer,
        "_cuda_memoryStats": runtime.memory_figures,
        "_cuda_resetPeakMemoryStats": runtime.reset_peak,
        "_accelerator_getAccelerator": lambda: torch.device("cuda"),
        "_accelerator_getDeviceIndex": runtime.current,
        "_accelerator_setDeviceIndex": runtime.exchange,
        "_accelerator_exchangeDevice": runtime.exchange,
        "_accelerator_maybeExchangeDevice": runtime.exchange,
        "_accelerator_getStream": runtime.stream,
        "_accelerator_setStream": runtime.set_stream,
        "_accelerator_isAllocatorInitialized": lambda: True,
        "_accelerator_getDeviceStats": runtime.memory_figures,
        "_accelerator_getMemoryInfo": runtime.free_and_total,
        "_accelerator_resetPeakStats": runtime.reset_peak,
    }
    cudart = SimpleNamespace(
        cudaMemGetInfo=runtime.free_and_total, cudaProfilerStart=lambda: 0, cudaProfilerStop=lambda: 0
    )
    cudart.cudaError = SimpleNamespace(success=0)
    ranges = SimpleNamespace(**dict.fromkeys(["rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA"], _nothing))
    with ExitStack() as stack:
        for patch in (
            patched(torch._C, **bindings),
            patched(
                torch.cuda,
                _initialized=True,
                _is_in_bad_fork=lambda: False,
                _cached_device_count=runtime.count,
                _exchange_device=runtime.exchange,
                _maybe_exchange_device=functools.partial(runtime.exchange),  # Dynamo wants two different functions
                _get_device_properties=runtime.properties,
                _cudart=cudart,
                default_generators=tuple(runtime.generators),
            ),
            patched(torch.cuda.graphs, _cuda_isCurrentStreamCapturing=runtime.is_capturing),
            patched(torch.cuda.nvtx, _nvtx=ranges),
            patched(torch.nn.parallel._functions, _streams=None),
        ):
            stack.enter_context(patch)
        # It remembers which module serves the default accelerator.
        torch.get_device_module.cache_clear()
        stack.callback(torch.get_device_module.cache_clear)
        yield


def around_default_type(set_type: Callable[[Any, Any], None]) -> Any:
    """Send `torch.set_default_tensor_type` to `set_type(stock, kind)`, with a name already turned into its class."""
    return wrapped(torch._C, _set_default_tensor_type=around(set_type))


def cuda_as_default_device() -> Any:
    """Have tensors print as they do when the default tensor type is a card's."""
    return patched(torch._C, _get_default_device=lambda: "cuda")


def communicating(
    scatter: Callable[..., Any], gather: Callable[..., Any], broadcast: Callable[..., Any], group: Callable[..., Any]
) -> Any:
    return patched(
        torch._C,
        _scatter=scatter,
        _gather=gather,
        _broadcast=lambda tensor, cards: [copies[0] for copies in broadcast([tensor], cards)],
        _broadcast_coalesced=lambda tensors, cards, buffer_size: broadcast(tensors, cards),
        _group_tensors_by_device_and_dtype=group,
    )


def locating_storages(tag: Callable[[Any], str | None], restore: Callable[[Any, str], Any]) -> Any:
    """`torch.serialization.register_package`, but for a while."""
    return patched(torch.serialization, _package_registry=[(0, tag, restore), *torch.serialization._package_registry])


def validate_location(location: str) -> torch.device:
    device: torch.device = torch.serialization._validate_device(location, "cuda")
    return device


def untyped(storage: Any) -> Any:
    return getattr(storage, "_untyped_storage", storage)
