"""How a program starts its collectives, and waits for them. Only the lead keeps watch meanwhile."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from abreast import _torch
from abreast._comm.followers import Followers
from abreast._comm.groups import Groups
from abreast._comm.interpreter import CollectiveFailed


class Links:
    """A follower's."""

    def __init__(self, groups: Groups) -> None:
        self.groups = groups

    def start(self, works: list[Any], method: str, is_on_streams: bool, args: Sequence[Any]) -> None:
        """Start a collective and add its work to the list, with no room for an interrupt between the two."""
        start = functools.partial(getattr(self.groups.group(is_on_streams=is_on_streams), method), *args)
        self._call(functools.partial(works.extend, map(operator.call, [start])))

    def wait(self, work: Any, is_on_streams: bool) -> None:
        if work is not None:
            self._call(work.wait)

    def _call(self, call: Callable[[], object]) -> None:
        try:
            with _torch.outside_dispatch_modes():  # gloo's threads would inherit those of virtual GPUs
                call()
        except RuntimeError as error:
            self._fail(error)

    def _fail(self, error: RuntimeError) -> NoReturn:
        raise CollectiveFailed(error) from None


class LeadLinks(Links):
    def __init__(self, followers: Followers) -> None:
        super().__init__(followers.groups)
        self._stream = followers.stream

    def wait(self, work: Any, is_on_streams: bool) -> None:
        if is_on_streams or work is None:
            return super().wait(work, is_on_streams)
        self._stream.unfinished.append(work)
        self._stream.wait_for([work, 0], is_on_streams)

    def _fail(self, error: RuntimeError) -> NoReturn:
        self._stream.collective_failed(str(error))
