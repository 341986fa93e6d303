"""A busy card, or cards that cannot reach each other, would show as a hang or a crash deep in the first step.

So at the script's first use of a card, each follower opens its own, and one small sum must get through in time.
"""

import marshal
import threading
from time import monotonic
from typing import NoReturn

import torch

from abreast._base.errors import UsageError
from abreast._base.frames import printable
from abreast._base.patching import patched
from abreast._base.words import tell
from abreast._comm import instructions as code
from abreast._comm.card_watch import CardWatch
from abreast._comm.groups import Groups
from abreast._comm.machine_advice import NO_ANSWER, CardFacts, is_missing_card, on_unequal_cards, with_fix
from abreast._comm.stream import Exchange, FollowerLost, Stream

_CHOSEN = "CUDA_VISIBLE_DEVICES"
_STALLS_TO_CONNECT = 4  # NCCL takes a minute to explore a large machine


def start_cards(stream: Stream, groups: Groups, card: torch.device, variables: dict[str, str]) -> bool:
    """`variables` are those that the script has set so far. Returns whether the cards are of one model."""
    identity = str(torch.cuda.get_device_properties(card).uuid) if groups.nccl else None
    seconds = _STALLS_TO_CONNECT * stream.stall_seconds
    try:
        with patched(stream, stall_seconds=seconds):
            replies = [marshal.loads(each) for each in Exchange(stream, code.OPEN_CARDS, identity, variables).wait()]
    except FollowerLost:
        _refuse(stream, stream.cause)
    for device, reply in zip(stream.devices, replies, strict=True):
        if isinstance(reply, str) and _CHOSEN in variables and is_missing_card(reply):
            _refuse(
                stream,
                f"the script sets {_CHOSEN}={variables[_CHOSEN]}, which leaves no card for follower {device}: "
                "remove that line, or give a smaller -n",
            )
        if isinstance(reply, str):
            _refuse(stream, with_fix(f"follower {device} cannot use its card", reply))
    cards = [CardFacts.of(card), *(CardFacts(*each) for each in replies)]
    if (remark := on_unequal_cards(cards)) is not None:
        tell(printable(remark))
    if groups.nccl:
        _connect(stream, groups, card, seconds)
        CardWatch(stream, groups).start()
    return len({each.name for each in cards}) == 1


def _connect(stream: Stream, groups: Groups, card: torch.device, seconds: float) -> None:
    """Nothing can interrupt NCCL while it connects, so that is left to a thread which can be abandoned."""
    outcome: list[Exception | None] = []

    def connect() -> None:
        try:
            groups.connect_cards(card)
            outcome.append(None)
        except Exception as error:
            outcome.append(error)

    deadline, trouble = monotonic() + seconds, "the cards cannot exchange tensors"
    stream.put(code.CONNECT_CARDS)
    threading.Thread(target=connect, name="abreast", daemon=True).start()
    try:
        with patched(stream, stall_seconds=float("inf")):
            stream.wait_until(lambda: bool(outcome) or groups.have_cards_failed() or monotonic() > deadline)
    except FollowerLost:
        _refuse(stream, with_fix(trouble, stream.cause))
    except KeyboardInterrupt:
        stream.give_up("the script was interrupted while the cards connected")
        raise
    if not outcome and groups.have_cards_failed():
        _refuse(stream, f"{trouble}: {NO_ANSWER}")
    if not outcome:
        _refuse(stream, f"the cards' first collective did not end within {seconds:.0f} seconds: {NO_ANSWER}")
    if outcome[0] is not None:
        _refuse(stream, with_fix(trouble, outcome[0]))


def _refuse(stream: Stream, sentence: str) -> NoReturn:
    stream.give_up(sentence)
    raise UsageError(f"{printable(sentence).rstrip('.')}.") from None
