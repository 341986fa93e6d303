"""What was split, and what was gathered and why."""

from dataclasses import dataclass

from torch import Tensor

from abreast._frames import Line
from abreast._split.session import Session
from abreast._split.tally import Reason, Why
from abreast._split.tensor import SplitTensor, gathered

_MOST_LINES = 5
_WORTH_A_LINE = 0.01  # of the work


@dataclass(frozen=True)
class Gather:
    """All the gathers of one operator at one line of the user's code."""

    operator: str
    file: str
    line: int
    count: int
    bytes: int
    reason: str


@dataclass(frozen=True)
class _WholeWork:
    operator: str
    line: Line
    share: float
    reason: str


@dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as the report that ends `abreast run`."""

    devices: int
    split_share: float
    gathers: tuple[Gather, ...]
    _whole: tuple[_WholeWork, ...]
    _headline: str

    def __repr__(self) -> str:
        whole = [
            f"{work.line}: {work.operator}, {work.share:.0%} of the work: {work.reason}"
            for work in self._whole
            if work.share >= _WORTH_A_LINE
        ]
        gathers = [
            f"{Line(each.file, each.line)}: {each.operator}, {_size(each.bytes)} in "
            f"{each.count} gather{'s' * (each.count != 1)}: {each.reason}"
            for each in self.gathers
        ]
        headline = self._headline + " Nothing was gathered." * (self.split_share > 0 and not gathers)
        return "\n".join([headline, *_section("Ran whole on every device:", whole), *_section("Gathered:", gathers)])


def _section(title: str, lines: list[str]) -> list[str]:
    if len(lines) > _MOST_LINES:
        lines = [*lines[: _MOST_LINES - 1], f"and {len(lines) - _MOST_LINES + 1} smaller ones"]
    return [title, *(f"  {line}" for line in lines)] if lines else []


def _size(nbytes: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.{unit != 'bytes':d}f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def explain() -> Explanation:
    """What share of the work has been split so far, and what was gathered: where, how much and why.

    Work is counted in the multiply-adds of forward passes. Gathers are listed with the largest first.
    """
    session = Session.current
    if session is None:
        return Explanation(1, 0.0, (), (), "Nothing was split: this program was not started by `abreast run`.")
    tally, devices = session.tally, session.devices
    total = tally.split_work + tally.whole_work.total()
    gathers = tuple(
        Gather(why.operator, line.file, line.number, tally.gathers[line, why], nbytes, why.reason.value)
        for (line, why), nbytes in tally.gathered_bytes.most_common()
    )
    whole = tuple(
        _WholeWork(why.operator, line, work / total, why.reason.value)
        for (line, why), work in tally.whole_work.most_common()
    )
    if tally.split_work:
        # Rounded down, so that 100% means all of it.
        headline = f"{tally.split_work * 1000 // total / 10:g}% of the work was split over {devices.description}."
    elif devices.count == 1:
        headline = "Nothing was split: there was only one device."
    elif total:
        headline = f"Nothing was split: each of {devices.description} did all of the work."
    else:
        headline = "Nothing was split: the script ran no matrix product or convolution in its main thread."
    return Explanation(devices.count, tally.split_work / total if total else 0.0, gathers, whole, headline)


def whole(tensor: Tensor) -> Tensor:
    """A plain copy of a split tensor, through which gradients flow. A plain tensor is returned as it is.

    For code that reads a tensor's memory itself, such as a C++ extension. Every rank must call it.
    """
    return gathered(tensor, Why("abreast.whole", Reason.ASKED)) if isinstance(tensor, SplitTensor) else tensor
