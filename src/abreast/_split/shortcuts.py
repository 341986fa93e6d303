"""Hands the C++ extension, where there is one, the calls that it can take over from Python."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from abreast._base.caches import MOST_PLANS
from abreast._base.patching import shared
from abreast._base.simulated import Simulated
from abreast._comm import copies
from abreast._comm.devices import Devices
from abreast._comm.errands import Errands
from abreast._comm.followers import Followers
from abreast._comm.instructions import Remote
from abreast._split import extension
from abreast._split.storage import RowStorage, SumStorage
from abreast._split.tensor import SplitTensor
from abreast._torch.cuda_runtime import current_stream
from abreast._torch.redispatching import writers

if TYPE_CHECKING:
    from abreast._split.session import Session


@functools.cache
def connected_extension() -> extension.Extension | None:
    if (loaded := extension.load()) is not None:
        loaded.connect(SplitTensor, RowStorage, SumStorage, Remote)
    return loaded


def extension_for(devices: Devices) -> extension.Extension | None:
    """C++ cannot see virtual cards."""
    return connected_extension() if devices.suits_extension and Simulated.current is None else None


def outlet_for(followers: Followers) -> extension.Outlet | None:
    """Through which the extension writes instructions, if every follower's can read them."""
    if followers.outlet is None and followers.have_extension and (helper := extension_for(followers)) is not None:
        followers.outlet = helper.outlet(Errands(followers))
    return followers.outlet if Simulated.current is None else None  # type: ignore[no-any-return]


def teach(session: "Session", op: Any, recipe: Any, stored: Callable[..., None] | None) -> None:
    helper, followers = connected_extension(), session.devices.followers
    assert helper is not None
    if not session.side_streams.are_in_use:
        home = recipe.parts[0].layout.element.device if hasattr(recipe, "parts") else None
        stream = current_stream(home.index) if home is not None and home.type == "cuda" else None
        helper.learn(op, recipe, stored, stream, followers.outlet if followers else None)
    if helper.known() > MOST_PLANS:
        helper.forget(MOST_PLANS * 7 // 8)  # finding the least used takes a look at all


def holding(registrations: object) -> AbstractContextManager[object]:
    """The extension's kernels stay for as long as what it has returned."""
    stack = ExitStack()
    stack.callback([registrations].clear)
    return stack


@shared
@contextmanager
def asking_before_writing() -> Iterator[None]:
    """Have the kernels that write with no request for a pointer, or that resize, ask for one first."""
    with ExitStack() as stack:
        for key, ops in writers().items():
            if (helper := connected_extension()) is None:
                stack.enter_context(copies.asking_before_writing(key, ops))
            else:
                stack.enter_context(holding(helper.ask_before_writing(key, ops)))
        yield


@contextmanager
def passing_entries(devices: Devices, ops: Iterable[Any]) -> Iterator[None]:
    """Once these operators have their handlers: let the extension answer for them where no cut is needed."""
    helper = extension_for(devices)
    fronts = [] if helper is None else list(map(helper.front_entry, ops))
    try:
        yield
    finally:
        fronts.clear()
        if helper is not None:
            helper.forget(0)
