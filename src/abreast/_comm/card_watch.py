"""A host that waits for its card cannot keep watch, and the card may be waiting for a follower that will never come.

So a thread of the lead's watches the collectives on cards. If one fails or hangs, it frees the card, and leaves the
cause for the script's next operator to raise.
"""

import threading
from time import sleep

from abreast._comm.capture import Capture
from abreast._comm.crew import STALL_VARIABLE
from abreast._comm.groups import Groups
from abreast._comm.stream import BUSY_STALLS, Stream

_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_FOR_A_CAUSE = 2  # a follower that is dying breaks its links first


class CardWatch(threading.Thread):
    def __init__(self, stream: Stream, groups: Groups) -> None:
        super().__init__(name="abreast", daemon=True)
        self._stream, self._groups = stream, groups
        self._seconds_stuck = 0.0  # counted in looks, so that Ctrl-Z is no stall

    def run(self) -> None:
        stream = self._stream
        while stream.lost is None:
            try:
                cause = self._trouble()
            except RuntimeError:  # the lead's own card has failed, which CUDA will tell the script
                return
            if cause is not None and stream.lost is None:
                stream.found_by_watch = cause
                return stream.free_card()
            sleep(_SECONDS_BETWEEN_LOOKS)

    def _trouble(self) -> str | None:
        stream, waiting = self._stream, self._stream.awaited_on_cards
        if (has_failed := self._groups.have_cards_failed()) and not stream.crew.deaths():
            sleep(_SECONDS_FOR_A_CAUSE)
        if deaths := stream.crew.deaths():
            return deaths[0]
        if has_failed:
            return "a collective failed, and NCCL has printed why. NCCL_DEBUG=WARN makes it say more"
        self._seconds_stuck += _SECONDS_BETWEEN_LOOKS
        with Capture.cannot_begin:
            while waiting and not Capture.is_under_way and waiting[0][1].query():
                waiting.popleft()
                self._seconds_stuck = 0
        if not waiting or Capture.is_under_way:
            self._seconds_stuck = 0
        return self._hang(waiting[0][0]) if self._seconds_stuck > stream.stall_seconds else None

    def _hang(self, collective: int) -> str | None:
        stream, seconds = self._stream, f"{self._seconds_stuck:.0f} seconds"
        patience = f"If that is to be expected, raise {STALL_VARIABLE}"
        for device, pulse in stream.crew.pulses().items():
            if pulse.is_stopped:
                return f"follower {device} has stalled: it has been stopped by a signal for {seconds}. {patience}"
        if self._seconds_stuck <= BUSY_STALLS * stream.stall_seconds:
            return None
        late = [device for device in stream.devices if self._groups.collectives_reached(device) <= collective]
        if late:
            return f"follower {late[0]} has stalled: its card has not come to a collective for {seconds}. {patience}"
        return (
            f"a collective has hung for {seconds} though every follower came to it, so the lead's card or a link "
            f"between the cards is at fault. {patience}"
        )
