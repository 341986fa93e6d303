"""The lead decides for every device which lane a call takes, when graphs are captured, and when they make way."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch

from abreast._base.order import ORDER
from abreast._comm.capture import Capture
from abreast._comm.followers import Followers
from abreast._comm.stream import FollowerLost
from abreast._replay.gradient_buffers import GradientBuffers
from abreast._replay.program import reason_for
from abreast._replay.recording import Given, Recording
from abreast._replay.replayer import Fixed, GraphName, Replayer, clear_lanes
from abreast._torch.graphs import after_running_out_of_memory

_GROWTH = 1.05  # a pool cannot join its blocks, so a lane starts anew for a call that is this much larger
_POOL_FOR_SAVED = 1.5  # a pool's bytes, as a multiple of what its forward leaves
_SPARE = 0.1  # of a card's memory
_MOST_GRAPHS_TO_REDO = 4


@dataclass
class _Lane:
    user: Callable[[], object] = lambda: None  # a weak reference to the claim on it
    nbytes: int = 0


class Lanes:
    """Hold `ORDER` to use it."""

    has_run_out: ClassVar[bool] = False  # whether an allocation has failed since the graphs last made way

    def __init__(self, followers: Followers | None) -> None:
        self._followers = followers
        self._lanes: list[_Lane] = []

    @property
    def nbytes(self) -> int:
        """About how much the graphs hold on each card."""
        return int(_POOL_FOR_SAVED * sum(lane.nbytes for lane in self._lanes))

    def name_for(self, buffers: GradientBuffers) -> GraphName:
        """Of the graphs for the next call, in the first lane that is free."""
        for number, lane in enumerate(self._lanes):
            if lane.user() is None:
                return [number, buffers.number]
        self._lanes.append(_Lane())
        return [len(self._lanes) - 1, buffers.number]

    def take(self, name: GraphName, claim: object) -> None:
        self._lanes[name[0]].user = weakref.ref(claim)

    def capture(self, name: GraphName, recording: Recording, given: Given, buffers: GradientBuffers) -> str | None:
        """All devices capture the graphs of this name and find them right, or none has any. Returns why not."""
        replayers, lane, home = recording.replayers, self._lanes[name[0]], recording.weights.home
        is_larger = recording.nbytes > _GROWTH * lane.nbytes
        if Capture.has_been_scripts:  # whose workspaces a capture of ours would free
            return "the script has graphs of its own"
        if not (self._has_room_for(recording.nbytes - lane.nbytes, home) if is_larger else _has_spare_memory(home)):
            return "the card has too little memory to spare"
        _watch_memory()
        try:
            recording.try_out(None, given, buffers, is_reference=True)
            if is_larger:
                self._clear([name[0]])
                lane.nbytes = recording.nbytes
                torch.cuda.empty_cache()  # what the ordinary path has left cannot serve a graph
            replayers.tell("capture", [name, Fixed(given.weights), buffers.own], [name, given.mirrors, buffers.remote])
            replayers.roll_call()
            recording.try_out(name, given, buffers, is_reference=False)
        except FollowerLost:
            raise
        except BaseException as error:
            replayers.tell("drop_graphs")
            if self._followers is not None:
                self._followers.stream.forgive()
            if not isinstance(error, Exception):
                raise
            return reason_for(error)
        return None

    def make_way(self) -> bool:
        """Give the graphs' memory to a call that runs operator by operator, if they are soon captured again."""
        graphs = sum(len(each) for lane in Replayer.lanes.values() for each in lane.graphs.values())
        if graphs > _MOST_GRAPHS_TO_REDO or any(lane.user() is not None for lane in self._lanes):
            return False
        if graphs:
            with ORDER:
                self.clear()
                torch.cuda.empty_cache()
        return True

    def clear(self) -> None:
        self._clear(list(range(len(self._lanes))))
        self._lanes, Lanes.has_run_out = [], False

    def _clear(self, numbers: list[int]) -> None:
        clear_lanes(0, numbers)
        if self._followers is not None and self._followers.stream.is_sound:
            self._followers.run(clear_lanes, [numbers])

    def _has_room_for(self, nbytes: int, card: torch.device) -> bool:
        """Beside all that has run so far, which may have to run operator by operator again."""
        free, total = torch.cuda.mem_get_info(card)
        unused = free + torch.cuda.memory_reserved(card) - torch.cuda.max_memory_allocated(card)
        return unused - self.nbytes - _POOL_FOR_SAVED * nbytes > _SPARE * total


@functools.cache
def _watch_memory() -> None:
    after_running_out_of_memory(functools.partial(setattr, Lanes, "has_run_out", True))


def _has_spare_memory(card: torch.device) -> bool:
    """A pool grows with each shape that fits none of its blocks."""
    free, total = torch.cuda.mem_get_info(card)
    return free > _SPARE * total
