"""Follows one replica line by line, so that a write has its line and the replica can be paused beside it."""

import sys
from collections import Counter
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from abreast._base.frames import in_users_code, module_name, stack
from abreast._tools.check.replay.shared_objects import Point, Write, WriteWatcher
from abreast._tools.check.replay.source_spots import Spot
from abreast._tools.check.replay.turns import Turns


def _is_followed(frame: FrameType) -> bool:
    """Whether the user wrote this code. The methods that Python generates, as for a named tuple, have no file."""
    is_generated = frame.f_code.co_filename == "<string>" and module_name(frame) != "__main__"
    return not is_generated and in_users_code(frame)


class ReplicaTrace:
    def __init__(self, replica: int, watcher: WriteWatcher, turns: Turns, caller: Spot) -> None:
        """`caller` is blamed for what a library writes with no line of the user's above it."""
        self.watcher = watcher
        self._replica = replica
        self._turns = turns
        self._caller = self._spot = caller
        self._point = Point(None, 0, 0, 0)
        self._visits: Counter[tuple[CodeType, int]] = Counter()
        self._is_busy = False

    def run(self, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        debugger = sys.gettrace()
        with self._turns.taken_by(self._replica):
            sys.settrace(self._on_entry)
            try:
                return model(*args, **kwargs)
            finally:
                sys.settrace(debugger)
                self._note_writes(Point(None, 0, 1, 0))

    def before_call(self) -> None:
        """Libraries' lines are too many to follow, but they too call into torch between a write and its undoing."""
        self._reach(self._point._replace(calls=self._point.calls + 1))

    def _on_entry(self, frame: FrameType, event: str, argument: object) -> Any:
        return self._on_line if not self._is_busy and _is_followed(frame) else None

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        line = frame.f_code, frame.f_lineno
        self._visits[line] += 1
        self._reach(Point(*line, self._visits[line], 0))
        running = next(filter(_is_followed, stack(frame.f_back)), None) if event == "return" else frame
        self._spot = self._caller if running is None else Spot(running.f_code, -1, running.f_lineno)
        return self._on_line

    def _reach(self, point: Point) -> None:
        if self._is_busy:  # reading a shared object has run the user's code
            return
        self._is_busy = True
        try:
            self._note_writes(point)
            self._turns.reach(self._replica, point)
        finally:
            self._is_busy = False

    def _note_writes(self, point: Point) -> None:
        if self._turns.is_in_order and (changes := self.watcher.changes()):
            self.watcher.writes.append(Write(self._replica, self._spot, changes, self._point, point))
        self._point = point
