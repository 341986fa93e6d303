"""The lead's hold on one recording's `Replayer`s: its own, and each follower's."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from abreast import _torch
from abreast._comm.followers import Followers
from abreast._comm.instructions import Remote
from abreast._replay.links import LeadLinks
from abreast._replay.replayer import Replayer, clear_lanes


class Replayers:
    """Hold `ORDER` to use it."""

    def __init__(self, home: torch.device, followers: Followers | None) -> None:
        self.followers = followers
        self.own = Replayer(home, None if followers is None else LeadLinks(followers))
        self._routine = Replayer(home)
        if followers is not None:
            followers.groups.destroy_graphs = clear_lanes

    def tell(self, method: str, own: Sequence[Any] = (), theirs: Sequence[Any] = ()) -> None:
        """Call a method that has no collectives, with the lead's arguments and with the followers'."""
        self.tell_followers(method, *theirs)
        getattr(self.own, method)(*own)

    def tell_followers(self, method: str, *args: Any) -> None:
        if self.followers is not None:
            self.followers.run(self._routine, [method, *args])

    def act(self, action: int, own: Sequence[Any], theirs: Sequence[Any], results: int = 0) -> tuple[Any, list[Remote]]:
        """Run an action on every device. Returns the lead's results, and what stands for the followers'."""
        if (followers := self.followers) is None:
            with _torch.as_kernels_run():
                return self.own.act(action, *own), []
        stream, told = followers.stream, []  # type: ignore[var-annotated]
        try:
            remotes, _ = followers.run(
                self._routine, [action, *theirs], results, then=functools.partial(told.append, 1)
            )
            with _torch.as_kernels_run():
                return self.own.act(action, *own), remotes
        except BaseException:
            if told and stream.is_sound:
                with _torch.as_kernels_run():
                    self.own.take_part(action)
            raise
        finally:
            if told and stream.is_sound and self.own.has_collectives_on_card(action):
                stream.watch_card(stream.started_on_cards)
                stream.started_on_cards += 1

    def roll_call(self) -> None:
        """Raise any error that a follower has met."""
        if self.followers is not None:
            self.followers.roll_call()
