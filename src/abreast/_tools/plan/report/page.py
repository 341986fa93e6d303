"""A plan, as one page that loads nothing and runs no script."""

from __future__ import annotations

import html
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from abreast._base.frames import printable
from abreast._base.words import amount
from abreast._tools.plan.report import sentences
from abreast._tools.plan.report.figures import Share

if TYPE_CHECKING:
    from abreast._tools.plan.report.results import Plan

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 960, 340, 70, 22, 26
_LEAST_SHARE = 0.001  # of the peak, for a module to be listed
_ROWS = 12
_COLOURS = {
    "other": "#999999",
    "weights": "#0072b2",
    "optimizer_state": "#cc79a7",
    "gradients": "#009e73",
    "cache": "#f0e442",
    "activations": "#e69f00",
    "temporaries": "#56b4e9",
}
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif; --faint: #8884 }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { margin: 0 } h2 { margin: 2rem 0 .5rem; font-size: 1.2rem }
.fits { color: light-dark(#0a7040, #5fd39a) } .fails { color: light-dark(#b3261e, #ff8a80) }
.note { border-left: 4px solid #e69f00; padding-left: .7rem }
code { font-size: .88em } .scroll { overflow-x: auto }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(20rem, 100%), 1fr)); gap: 0 3rem }
table { border-collapse: collapse; width: 100%; margin-bottom: 1rem; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .25rem .9rem .25rem 0; white-space: nowrap }
tr { border-bottom: 1px solid var(--faint) } td.long { white-space: normal; min-width: 20rem }
svg { width: 100%; min-width: 40rem } svg text { fill: currentColor; font-size: 13px }
.moment { fill: transparent } .moment:hover { fill: #8887 }
.key { margin-right: 1rem; white-space: nowrap } .key i { display: inline-block; width: .8em; height: .8em }
details details, details .leaf { margin-left: 1.2rem } .leaf { padding-left: 1rem } summary { cursor: pointer }
.held { float: right; font-variant-numeric: tabular-nums } meter { width: 8rem; margin-left: .7rem }
"""


def _text(text: str) -> str:
    return html.escape(printable(text))


def page_of(plan: Plan) -> str:
    parts = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>abreast plan: {_text(plan.command)}</title><style>{_STYLE}</style></head><body>",
        f'<code>{_text(plan.command)}</code><h1 class="{"fits" if plan.fits else "fails"}">',
        f"{_text(sentences.verdict(plan))}</h1><p>{_text(sentences.figures(plan))}<br>{_text(sentences.outlook(plan))}</p>",
        *(f'<p class="note">{_text(note)}</p>' for note in plan.notes),
        "<h2>Memory through the step</h2>",
        *_chart(plan),
        f"<p>{_text(sentences.trouble(plan))} {_text(sentences.extent(plan))}</p>",
        *([_table(sentences.phases(plan))] if len(plan.phases) > 1 else []),
        f"<h2>What is held at the peak</h2><p>{_text(sentences.place_of_peak(plan))}</p>",
        f'<div class="pair">{_table(sentences.shares(plan, "By kind", sentences.kinds(plan)))}',
        f"{_table(sentences.shares(plan, 'By line', sentences.main_lines(plan, _ROWS // 2)))}</div>",
        _table(sentences.tensors(plan, _ROWS)),
        '<h2>By module</h2><div id="modules">',
        *_modules(plan, ""),
        "</div>",
    ]
    if plan.growth is not None:
        parts += ["<h2>How it grows</h2>", _table(sentences.sizes(plan.growth))]
        parts += [f"<p>{_text(term)}</p>" for term in sentences.terms(plan.growth)]
    if helpful := [each for each in plan.remedies if each.helps]:
        ways = [f"<code>{_text(each.apply)}</code><br>{_text(sentences.advice(each))}" for each in helpful]
        parts += [
            "<h2>What would help</h2>",
            _table([sentences.REMEDY_HEADING, *map(sentences.remedy_cells, helpful)], ways),
        ]
    for title, others in sentences.other_remedies(plan).items():
        reasons = (f"<li><b>{_text(each.name)}:</b> {_text(sentences.why_not(each, plan))}</li>" for each in others)
        parts += [f"<h2>{title}</h2><ul>", *reasons, "</ul>"]
    return "\n".join([*parts, "</body></html>\n"])


def _table(table: sentences.Table, ways: list[str] | None = None) -> str:
    """`ways` has the markup of a last column."""
    rows = ["".join(f"<th>{_text(cell)}</th>" for cell in table[0]) + "<th>How</th>" * bool(ways)]
    for at, row in enumerate(table[1:]):
        last = f'<td class="long">{ways[at]}</td>' if ways else ""
        rows.append("".join(f"<td>{_text(cell)}</td>" for cell in row) + last)
    return f'<div class="scroll"><table>{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>'


def _modules(plan: Plan, outer: str) -> Iterator[str]:
    total = plan.peak_allocated_bytes

    def within(name: str) -> list[Share]:
        listed = (each for each in plan.by_module if each.bytes >= _LEAST_SHARE * total)
        return [each for each in listed if each.name.rpartition(".")[0] == name]

    for each in within(outer):
        bar = f'<meter max="{total}" value="{each.bytes}"></meter>'
        label = f'{_text(each.name)}<span class="held">{amount(each.bytes)}{bar}</span>'
        if within(each.name):
            yield f"<details{' open' * (each.bytes > total / 3)}><summary>{label}</summary>"
            yield from _modules(plan, each.name)
            yield "</details>"
        else:
            yield f'<div class="leaf">{label}</div>'


def _chart(plan: Plan) -> Iterator[str]:
    moments, peak = plan.timeline, plan.peak_allocated_bytes
    shows_limit = plan.usable_bytes < 3 * peak  # or the step would be a sliver beneath it
    ceiling = max(peak, plan.usable_bytes * shows_limit)
    width, floor = (_WIDTH - _LEFT) / len(moments), _HEIGHT - _BOTTOM

    def y(nbytes: float) -> float:
        return round(floor - nbytes / ceiling * (floor - _TOP), 1)

    def x(at: float) -> float:
        return round(_LEFT + at * width, 1)

    yield f'<div class="scroll"><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Memory through the step">'
    tick = 1 << max(ceiling // 3, 1).bit_length() - 1
    for nbytes in range(0, ceiling + 1, tick):
        yield f'<path d="M{_LEFT} {y(nbytes)}H{_WIDTH}" stroke="#8884"/>'
        yield f'<text x="{_LEFT - 6}" y="{y(nbytes) + 4}" text-anchor="end">{amount(nbytes)}</text>'
    kinds = list(_COLOURS)
    for depth, kind in reversed(list(enumerate(kinds, 1))):
        tops = (y(sum(each.breakdown[below] for below in kinds[:depth])) for each in moments)
        outline = "".join(f"V{top}H{x(at + 1)}" for at, top in enumerate(tops))
        yield f'<path class="{kind}" d="M{_LEFT} {floor}{outline}V{floor}Z" fill="{_COLOURS[kind]}"/>'
    start = 0
    for phase, stretch in itertools.groupby(each.phase.replace("recomputation", "backward") for each in moments):
        length = len(list(stretch))
        yield f'<path d="M{x(start)} {floor}v8" stroke="currentColor"/>'
        if length * width > 8 * len(phase):
            yield f'<text x="{x(start + length / 2)}" y="{_HEIGHT - 6}" text-anchor="middle">{phase}</text>'
        start += length
    if shows_limit:
        limit = y(plan.usable_bytes)
        yield f'<path d="M{_LEFT} {limit}H{_WIDTH}" stroke="#d55e00" stroke-width="2" stroke-dasharray="6 4"/>'
        yield f'<text x="{_LEFT + 6}" y="{limit - 6}">usable: {amount(plan.usable_bytes)}</text>'
    highest = moments.index(plan.peak)
    middle = min(max(x(highest + 0.5), _LEFT + 190), _WIDTH - 55)
    yield f'<text x="{middle}" y="{y(peak) - 6}" text-anchor="middle">peak: {amount(peak)}</text>'
    for at, each in enumerate(moments):
        tip = _text(f"{amount(sum(each.breakdown.values()))}: {each.operator} at {each.line} {each.module}")
        box = f'x="{x(at)}" y="{_TOP}" width="{width:.1f}" height="{floor - _TOP}"'
        yield f'<rect class="moment" {box}><title>{tip}</title></rect>'
    yield "</svg></div><p>"
    for kind in kinds:
        if any(each.breakdown[kind] for each in moments):
            yield f'<span class="key"><i style="background: {_COLOURS[kind]}"></i> {sentences.kind_name(kind)}</span>'
    yield "<br>Time runs in operators. Rest the pointer on the chart to see one's line and module.</p>"
