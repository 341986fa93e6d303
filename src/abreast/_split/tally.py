"""A count of the work that was split, and of what was gathered and why."""

import copy
from collections import Counter
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import torch

from abreast import _torch
from abreast._base.frames import Line, library_line, user_line


class Reason(Enum):
    NO_RULE = "abreast has no rule for this operator"
    MIXES_ROWS = "it needs rows that lie on other devices"
    OTHER_CUT = "its arguments are split in different ways"
    VIEW = "it reads a slice or view that cuts across the devices' rows"
    WRITES_WHOLE = "it writes into a whole tensor"
    DRAWS = "only the lead can make one device's random draws, since the devices are unlike"
    ALL_ROWS = "its kernel cannot draw dropout masks for some rows alone, so every device ran all rows"
    MASK = "the lead must know how many rows the mask selects on each device"
    INDEX = "the lead must know which rows the index names"
    OWN_DRAWS = "its kernel draws dropout masks, which would differ from one device's"
    UNDER_FIT = "--fit cannot put off a function that has a rule"
    CAPTURED = "the script's own CUDA graph runs on one card"
    LEAVES_TORCH = "the values leave PyTorch's operators"
    LEAVES_CARD = "what is brought to the CPU is an ordinary tensor"
    NOT_SENT = "its kernel could not be sent to the followers"
    ASKED = "abreast.whole() asked for it"
    GRADIENT = "a parameter's gradient must be whole"

    ONE_ROW = "its input has a single row"
    ON_CPU = "its input is on the CPU, and only work on a GPU is spread"
    NO_WEIGHT = "no weight has met its inputs"
    TRACED = "it was traced, or was part of a vectorised gradient"
    NOT_DENSE = "it has a sparse, nested or quantized tensor"
    SUBCLASS = "it has a tensor subclass that cannot be split"
    UNUSUAL_INPUT = "it has an argument of a kind that cannot be split"
    GATHERED_AT_ONCE = "its result was gathered when it was split"
    WHOLE_BEFORE = "backward gave it only whole tensors"

    @property
    def advice(self) -> str:
        return _ADVICE.get(self, "")

    @property
    def blames_axis(self) -> bool:
        """Whether a cut along another axis might have avoided the gather."""
        return self in (Reason.MIXES_ROWS, Reason.OTHER_CUT, Reason.VIEW)


# Only where the reason leaves no doubt of the cause. A single row, say, may be a batch or a time step.
_ADVICE = {
    Reason.NO_RULE: "If the operator is yours, give it one with abreast.rule.",
    Reason.WRITES_WHOLE: "Use the operator's result, or make the buffer with new_zeros from a split tensor.",
    Reason.DRAWS: "Use cards of one kind.",
    Reason.ALL_ROWS: "Put nn.Dropout between single recurrent layers, and turn off cuDNN's attention.",
    Reason.OWN_DRAWS: "Turn off dropout within attention.",
    Reason.MASK: "Multiply by the mask, or use torch.where, in place of selecting.",
    Reason.INDEX: "Leave it, as only the index is gathered.",
    Reason.UNDER_FIT: "Leave out that flag, and use activation checkpointing.",
    Reason.CAPTURED: "Turn the script's CUDA graphs off.",
    Reason.LEAVES_TORCH: "Reduce them first, or read them less often.",
    Reason.LEAVES_CARD: "Reduce it first, or read it less often.",
    Reason.NOT_SENT: "Define it in a module that they can import.",
    Reason.ASKED: "Ask for smaller tensors, or less often.",
    Reason.GRADIENT: "Leave it, as it stands in for an all-reduce.",
    Reason.ON_CPU: "Move the model and its input to a card.",
    Reason.NO_WEIGHT: "If one of them has a batch, give it to abreast.split.",
    Reason.GATHERED_AT_ONCE: "The gathers say where.",
    Reason.WHOLE_BEFORE: "See to what ran whole, or was gathered, before it.",
}


class Why(NamedTuple):
    operator: str
    reason: Reason
    within: Line | None = None  # the innermost line of a library that the script has called


class Pace(NamedTuple):
    """What is known of a step's time."""

    text: str = ""
    advice: str = ""  # which goes before that of any line
    last_advice: str = ""  # for when no line costs much


class Tally:
    """Work is counted in multiply-adds. Training is what is differentiated, and backward."""

    def __init__(self) -> None:
        self.split_work = self.split_training = self.whole_total = self.whole_training = 0
        self.exchanged_bytes = 0  # of halos and other rows that went from one device to another
        self.whole_work: Counter[tuple[Line, Why]] = Counter()
        self.gathers: Counter[tuple[Line, Why]] = Counter()
        self.gathered_bytes: Counter[tuple[Line, Why]] = Counter()
        self.replayed_work = 0
        self.called_work = 0  # stands in for all work where none is counted, as on one device
        self.first_recordings = 0  # and the traces before them, each of which changes a step's time for good
        self.not_replayed: dict[str, tuple[Line, str]] = {}  # by the module's class: where, and why
        self.pace: Callable[[], Pace] = Pace

    def since(self, earlier: "Tally") -> "Tally":
        """What has been counted after `earlier`."""
        added = copy.copy(self)
        for name in _COUNTS:
            setattr(added, name, getattr(self, name) - getattr(earlier, name))
        return added

    def counts(self) -> "Tally":
        """Return a copy of the counts alone, which holds nothing of the session."""
        copied = Tally()
        copied.add(self)
        return copied

    def add(self, other: "Tally") -> None:
        for name in _COUNTS:
            if amount := getattr(other, name):
                setattr(self, name, getattr(self, name) + amount)

    def go_back_to(self, earlier: "Tally") -> None:
        """Forget what has been counted after `earlier`, which is a copy."""
        vars(self).update({name: getattr(earlier, name) for name in _COUNTS})

    @property
    def work(self) -> int:
        return self.split_work + self.whole_total

    def ran_split(self, work: int) -> None:
        self.split_work += work
        self.split_training += work * _is_training()

    def ran_whole(self, why: Why, work: int) -> None:
        if why.reason is Reason.NO_WEIGHT and _torch.backward_id() >= 0:
            why = why._replace(reason=Reason.WHOLE_BEFORE)
        self.whole_work[user_line(), why._replace(within=library_line())] += work
        self.whole_total += work
        self.whole_training += work * _is_training()

    def applying(self, apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Gradients are off in the `forward` of an autograd Function, where a fused loss does most of a step's work."""
        if not torch.is_grad_enabled():
            return apply(*args, **kwargs)
        split, whole = self.split_work - self.split_training, self.whole_total - self.whole_training
        result = apply(*args, **kwargs)
        self.split_training, self.whole_training = self.split_work - split, self.whole_total - whole
        return result

    def gathered(self, why: Why, nbytes: int) -> None:
        place = user_line(), why._replace(within=library_line())
        self.gathers[place] += 1
        self.gathered_bytes[place] += nbytes


_COUNTS = (
    "split_work",
    "split_training",
    "whole_total",
    "whole_training",
    "exchanged_bytes",
    "replayed_work",
    "called_work",
    "whole_work",
    "gathers",
    "gathered_bytes",
)


def _is_training() -> bool:
    return torch.is_grad_enabled() or _torch.backward_id() >= 0


def least_work(arguments: object) -> int:
    """Of someone else's kernel, which surely reads its tensors."""
    return sum(each.numel() for each in _torch.tree_leaves(arguments) if isinstance(each, torch.Tensor))
