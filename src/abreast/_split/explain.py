"""What runs whole is exact but slow, and would go unnoticed. This reports it, with its line and its reason."""

import html
import math
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from abreast._base.frames import Line
from abreast._comm.devices import Devices
from abreast._split.session import Session
from abreast._split.tally import Pace, Reason, Tally

_MOST_LINES = 5
_MOST_ROWS = 20
_COLUMNS = ("What", "Line", "Operator", "How much", "Why")
_WHOLE_TITLE = "Ran whole on one device"
_NOT_REPLAYED_TITLE = "Not replayed"
_WORTH_ADVICE, _BYTES_WORTH_ADVICE = 0.05, 64 << 20
_WORTH_A_LINE = 0.01  # of the work
_CONSEQUENCES = Reason.WHOLE_BEFORE, Reason.GRADIENT, Reason.INDEX  # not for the script to change where they show
_Row = tuple[str, str, str, str]  # as `_COLUMNS`, but for the first


@dataclass(frozen=True)
class Gather:
    """All the gathers of one operator at one line of the user's code."""

    operator: str
    file: str
    line: int
    count: int
    bytes: int
    reason: str
    within: str = ""  # the library's line, where the user's has only called one


@dataclass(frozen=True)
class _WholeWork:
    operator: str
    line: Line
    share: float
    reason: Reason
    within: str


@dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as the report that ends `abreast run`, and shows in a notebook as a table."""

    devices: int
    split_share: float
    gathers: tuple[Gather, ...]
    _whole: tuple[_WholeWork, ...]
    _headline: str
    training_share: float | None = None  # None where there was no such work
    evaluation_share: float | None = None
    _closing: tuple[str, ...] = ()
    _steps: int = 0  # if it covers a number of steps, whose gathers are then shown for one
    replayed_share: float = 0.0
    _not_replayed: tuple[str, ...] = ()
    _is_full: bool = False  # whether it lists everything, and not only what is largest
    _counted: Tally = field(default_factory=Tally, compare=False)  # all that had been by then

    def __repr__(self) -> str:
        whole, gathers = (["{}: {}, {}: {}".format(*row) for row in rows] for rows in self._rows())
        sections = {_WHOLE_TITLE: whole, "Gathered": gathers, _NOT_REPLAYED_TITLE: list(self._not_replayed)}
        lines = [line for title, rows in sections.items() for line in _section(title, rows, is_full=self._is_full)]
        return "\n".join([self._summary, *lines, *self._closing])

    def _repr_html_(self) -> str:
        rows: list[tuple[str, ...]] = [("Split", "", "", f"{_percent(self.split_share)} of the work", "")]
        whole, gathers = self._rows()
        shown = gathers if self._is_full else gathers[:_MOST_ROWS]
        rows += [(_WHOLE_TITLE, *each) for each in whole] + [("Gathered", *each) for each in shown]
        if left_out := len(gathers) - len(shown):
            rows.append(("Gathered", "", "", f"and {left_out} smaller ones", ""))
        rows += [(_NOT_REPLAYED_TITLE, "", "", "", each) for each in self._not_replayed]
        head, body = _row("th", _COLUMNS), "".join(_row("td", row) for row in rows)
        summary, *closing = (f"<p>{html.escape(text)}</p>" for text in (self._summary, *self._closing))
        return f"{summary}<table><thead>{head}</thead><tbody>{body}</tbody></table>{''.join(closing)}"

    def _rows(self) -> tuple[list[_Row], list[_Row]]:
        """Of what ran whole, and of what was gathered. The first row with each reason says what to do."""
        advised: set[Reason] = set()

        def why(reason: Reason, operator: str, *, is_work: bool) -> str:
            if reason in advised or not (advice := _advice_for(reason, operator, is_work=is_work)):
                return reason.value
            advised.add(reason)
            return f"{reason.value}. {advice}"

        whole = [
            (
                _place(each.line, each.within),
                each.operator,
                f"{each.share:.0%} of the work" if each.share >= _WORTH_A_LINE else "under 1% of the work",
                why(each.reason, each.operator, is_work=True),
            )
            for each in self._whole
            if each.share >= _WORTH_A_LINE or self._is_full
        ]
        gathers = [
            (
                _place(Line(each.file, each.line), each.within),
                each.operator,
                _amount(each, self._steps),
                why(Reason(each.reason), each.operator, is_work=False),
            )
            for each in self.gathers
        ]
        return whole, gathers

    @property
    def _summary(self) -> str:
        training, rest, apart = self.training_share, self.evaluation_share, ""
        if training is not None and rest is not None and abs(training - rest) >= _WORTH_A_LINE:
            apart = f" That is {_percent(training)} of training, and {_percent(rest)} of what had no gradients."
        gathered = " Nothing was gathered." * (self.split_share > 0 and not self.gathers)
        replayed = f" {_percent(self.replayed_share)} of the work was replayed." * (self.replayed_share > 0)
        return self._headline + apart + gathered + replayed


def _row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in cells) + "</tr>"


def _named(line: Line) -> str:
    """A notebook's cell has the name of a temporary file, which would tell its author nothing."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    name_of = getattr(getattr(shell, "compile", None), "format_code_name", None)  # since IPython 8
    cell = name_of and name_of(line.file)
    return f"{cell[1]}:{line.number}" if cell else str(line).rpartition("/site-packages/")[2]


def _place(line: Line, within: str) -> str:
    return f"{_named(line)}, in {within}" if within else _named(line)


def _amount(gather: Gather, steps: int) -> str:
    if steps:
        return f"{_size(gather.bytes / steps)} a step"
    return f"{_size(gather.bytes)} in {gather.count} gather{'s' * (gather.count != 1)}"


def _percent(share: float) -> str:
    """Rounded down, so that 100% means all of it."""
    return f"{min(math.floor(share * 1000 + 1e-9), 1000 - (share < 1)) / 10:g}%"


def _section(title: str, lines: list[str], *, is_full: bool) -> list[str]:
    if len(lines) > _MOST_LINES and not is_full:
        lines = [*lines[: _MOST_LINES - 1], f"and {len(lines) - _MOST_LINES + 1} smaller ones"]
    return [f"{title}:", *(f"  {line}" for line in lines)] if lines else []


def _size(nbytes: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.{unit != 'bytes':d}f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def explain(*, since: Explanation | None = None, full: bool = False) -> Explanation:
    """What share of the work has been split so far, and what was gathered: where, how much and why.

    Work is counted in the multiply-adds of products, convolutions and attention, forward and backward.
    Gathers are listed with the largest first. `since` takes an earlier result, and leaves out all that came before
    it. With `full`, every line is shown, and not only the largest.
    """
    if not isinstance(since, Explanation | None):
        raise TypeError(f"`since` takes an earlier result of explain(), and was given a {type(since).__name__}.")
    session = Session.current
    if session is None:
        why_not = "this program was not started by `abreast run`, and no model has been spread over several GPUs"
        return Explanation(1, 0.0, (), (), f"Nothing was split: {why_not}.")
    tally = session.tally if since is None else session.tally.since(since._counted)
    return replace(
        explanation_of(tally, session.devices, has_pace=since is None), _is_full=full, _counted=session.tally.counts()
    )


def explanation_of(tally: Tally, devices: Devices, steps: int = 0, *, has_pace: bool = True) -> Explanation:
    total = tally.split_work + tally.whole_total
    gathers = tuple(
        Gather(
            why.operator,
            line.file,
            line.number,
            tally.gathers[line, why],
            nbytes,
            why.reason.value,
            str(why.within or ""),
        )
        for (line, why), nbytes in tally.gathered_bytes.most_common()
    )
    whole = tuple(
        _WholeWork(why.operator, line, work / total, why.reason, str(why.within or ""))
        for (line, why), work in tally.whole_work.most_common()
    )
    if tally.split_work:
        headline = f"{_percent(tally.split_work / total)} of the work was split over {devices.description}."
    elif devices.count == 1:
        headline = "Nothing was split: there was only one device."
    else:
        done = "one device did all of the work" if total else "no matrix product or convolution has run"
        headline = f"Nothing was split over {devices.description}: {done}."
    training = tally.split_training + tally.whole_training
    parts = (tally.split_training, training), (tally.split_work - tally.split_training, total - training)
    of_training, of_evaluation = (split / each if each else None for split, each in parts)
    share = tally.split_work / total if total else 0.0
    pace = tally.pace() if has_pace else Pace()  # which is that of the whole run
    advice = pace.advice or _advice_for_costliest(tally, total) or pace.last_advice
    closing = tuple(filter(None, [pace.text, advice and f"What would help most: {advice}"]))
    replayed = min(tally.replayed_work / (total or tally.called_work or 1), 1.0)
    not_replayed = tuple(f"{_named(line)}: {name}: {reason}" for name, (line, reason) in tally.not_replayed.items())
    shares = of_training, of_evaluation
    return Explanation(devices.count, share, gathers, whole, headline, *shares, closing, steps, replayed, not_replayed)


def _advice_for(reason: Reason, operator: str, *, is_work: bool) -> str:
    """Work that leaves PyTorch's operators is someone's kernel, and not a value to be read."""
    if reason is Reason.NO_RULE and operator.startswith("aten."):  # whose rules are ours to write
        return ""
    return (Reason.NO_RULE if is_work and reason is Reason.LEAVES_TORCH else reason).advice


def _advice_for_costliest(tally: Tally, total: int) -> str:
    """One cause may show at every layer's line. So this takes the costliest reason, and then its costliest line."""
    for costs, least in ((tally.whole_work, _WORTH_ADVICE * total), (tally.gathered_bytes, _BYTES_WORTH_ADVICE)):
        reasons: Counter[Reason] = Counter()
        for (_, why), cost in costs.items():
            reasons[why.reason] += cost * (why.reason not in _CONSEQUENCES)
        if reasons.total() and costs.total() >= least:
            ((reason, _),) = reasons.most_common(1)
            line, why = next(place for place, _ in costs.most_common() if place[1].reason is reason)
            advice = _advice_for(reason, why.operator, is_work=costs is tally.whole_work)
            return advice and f"{advice} See {_place(line, str(why.within or ''))}."
    return ""
