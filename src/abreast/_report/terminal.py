"""A report as a compiler would print it."""

import linecache
import textwrap
import unicodedata

from abreast._frames import Line, printable
from abreast._report.findings import Finding, Report

_WIDTH = 110


def text_of(report: Report) -> str:
    notes = ["\n".join(map(printable, note.splitlines())) for note in report.notes]
    count = len(report.findings)
    verdict = f"{count} finding{'s' * (count > 1)}" if count else "No findings"
    if report.failure:
        failure = "\n".join(map(printable, report.failure.splitlines()))
        ending = f"The check did not finish{f', after {verdict}' * bool(count)}: {failure}"
    else:
        ending = f"{verdict} in {report.checked}."
    return "\n\n".join([*map(_finding, report.findings), *notes, ending])


def _finding(finding: Finding) -> str:
    headline = f"{Line(finding.file, finding.line)}: {printable(finding.message)} [{finding.kind}]"
    paragraphs = [
        textwrap.fill(printable(text), _WIDTH, break_long_words=False, break_on_hyphens=False)
        for text in (finding.why, f"Fix: {finding.fix}")
    ]
    return "\n".join([headline, *_excerpt(finding), *paragraphs])


def _excerpt(finding: Finding) -> list[str]:
    source = linecache.getline(finding.file, finding.line).rstrip()
    if not source:
        return []
    start, end = finding.columns or (len(source) - len(source.lstrip()), None)
    before, through = (_width(source.encode()[:stop].decode(errors="ignore")) for stop in (start, end))
    margin = f"{finding.line:>4} | "
    return ["", margin + _shown(source), " " * (len(margin) + before) + "^" * max(through - before, 1)]


def _shown(source: str) -> str:
    return printable(source.expandtabs(4))


def _width(source: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in _shown(source))
