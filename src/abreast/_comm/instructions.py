"""What the lead and its followers say to one another. Nothing here imports torch.

A follower keeps a table of numbered things: its parts, its mirrors, and the routines that it can run. The lead gives
out the numbers. An instruction is a marshalled tuple: the numbers to drop, one of the codes below, and its arguments.
Where all have the extension, its commonest instruction has a shorter form of its own: see `extension/wire.h`.
"""

from typing import NamedTuple

(
    LONG,  # an instruction that did not fit a frame, and came as bytes
    BYTES,  # a piece of such bytes
    DEFINE,  # unpickle a routine
    SETTINGS,  # that kernels read
    RUN,  # a routine, on a row of arguments
    RUN_POOLING,  # one with an all-gather in its middle. Nothing is answered.
    FILL,  # a piece of a CPU tensor, from the frame's payload
    CONNECT_CARDS,  # by a first collective
    BROADCAST,  # a card's tensor, or any while a call is recorded
    SCATTER,  # each follower's own rows of one
    AWAIT,  # the collective that fills this number. Until then it runs beside the operators.
    CHECK,  # that a mirror has this checksum
    FORGIVE,  # the script has been told of an error, and needs no word of earlier ones
    ROLL_CALL,  # this and those below get a reply
    OPEN_CARDS,  # before the first instruction that needs one
    SUM,
    GATHER,
    JOIN_SHARES,
    SHARE_SUM,
    SWAP,
) = range(20)

# In a row, numbers, strings and lists stand for themselves. A tuple starts with one of these.
HELD, MIRROR, INLINE, PICKLED = range(4)

# A reply is a marshalled tuple too, which starts with one of these. The lead unpickles nothing that a follower sends.
ANSWER, LOST, PULSE = range(3)

END = b""  # the last frame's message. Its payload is the job's exit status.
MOST_REPLY_BYTES = 1 << 16  # gloo's threads can take milliseconds to wake, so smaller CPU tensors go with the reply
STALE = (
    "mirror of a tensor of shape {} is stale, since something has written to that tensor through a pointer that it "
    "kept. Please report this to abreast."
)


class Fault(NamedTuple):
    """What went wrong on a follower. It stands in the table for whatever could not be computed."""

    kind: str  # the name of an exception class of Python's or torch's
    text: str


class Pulse(NamedTuple):
    """A follower's signs of life."""

    place: int  # in the stream
    effort: int  # changes while it computes, reads or writes
    is_stopped: bool


class Remote:
    """The lead's hold on what every follower has under one number. They drop it once the lead has let go."""

    __slots__ = ("__weakref__", "number")

    def __init__(self, number: int) -> None:
        self.number = number
