"""What `abreast verify` prints."""

import itertools
import math
import os
import platform
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence

import torch

from abreast import __version__
from abreast._base.frames import printable
from abreast._run.job import Job
from abreast._tools.verify.comparison import Comparison, Excess
from abreast._tools.verify.record import Kind
from abreast._tools.verify.runs import RunFailed
from abreast._tools.verify.self_test import SelfTest
from abreast._tools.verify.speed import advice
from abreast._tools.verify.verification import Failure, Result, Verdict

_WIDTH = 110
_MOST_ROWS = 20
_MOST_EXCESSES = 4
_MORE_THAN_CHANCE = 1.1
_SETTINGS = ("ABREAST_", "NCCL_", "CUDA_VISIBLE_", "PYTORCH_")
_WORDS = {Verdict.SAME: "same", Verdict.DIFFERENT: "DIFFERENT", Verdict.UNKNOWN: "unknown"}


def text_of_failure(failure: Failure) -> str:
    output = f"The script's last output:\n{textwrap.indent(failure.last_output, '  ')}" * bool(failure.last_output)
    return _joined([output, f"Verdict: {_WORDS[failure.verdict]}: {failure.message}"])


def text_of_script(result: Result, job: Job) -> str:
    comparison = result.comparison
    title = f"{_counted(len(comparison.steps), 'step')} in {comparison.precision.name}: {job.description}, against one"
    legend = "Differences are relative to one device's values. Noise is what moving every sum's last bit does there."
    return _joined(
        [
            f"{title} device.\n{legend}",
            _steps(comparison),
            result.many.explanation,
            _kernels(result),
            *_time(result, job),
            *map(_filled, _notes(result)),
            _excesses(comparison) if result.verdict is Verdict.DIFFERENT else "",
            _filled(f"Verdict: {_WORDS[result.verdict]}. {_reason(result, job)}"),
        ]
    )


def text_of_self_test(test: SelfTest, job: Job) -> str:
    sections, summary = [], _machine(job)
    for flags, outcome in test.outcomes.items():
        if isinstance(outcome, Failure):
            sections.append(textwrap.indent(outcome.last_output, "  "))
            summary.append(f"abreast {flags}: {_WORDS[outcome.verdict]}: {outcome.message}")
            continue
        if flags == "run":
            sections += _models(outcome)
        bad = [result for result in outcome if result.verdict is Verdict.DIFFERENT]
        sections += [f"abreast {flags}, {result.one.name}: {_excesses(result.comparison)}" for result in bad]
        summary.append(f"abreast {flags}: {_counts(outcome)}")
    for name, times in test.times.items():
        if isinstance(times, RunFailed):
            sections.append(textwrap.indent(times.last_output, "  "))
            summary.append(f"The timing of {name} failed with status {times.status}.")
    ours, theirs = test.times.get("abreast"), test.times.get("DDP")
    if isinstance(ours, dict) and isinstance(theirs, dict):
        summary += [
            f"A step of a {model} takes {ours[model] * 1e3:,.1f} ms, {ours[model] / theirs[model]:.2f}× DDP's time"
            for model in ours
        ]
    verdict = min(test.verdicts - {Verdict.SAME}, key=lambda each: each.value, default=Verdict.SAME)
    summary.append(f"Verdict: {_WORDS[verdict]}, on {job.description}.")
    return _joined([*sections, "\n".join(["Summary, to paste into a bug report:", *summary])])


def _counts(results: Sequence[Result]) -> str:
    same = sum(result.verdict is Verdict.SAME for result in results)
    others = "".join(f"; {_WORDS[each.verdict]} for {each.one.name}" for each in results if each.verdict.value)
    fitted = ", and it had to fit the largest" * any(result.many.was_fitted for result in results)
    return f"same for {same} of {len(results)} models{fitted}{others}"


def _models(results: Sequence[Result]) -> list[str]:
    rows = [["model", "dtype", "split", "loss", "noise", "gradients", "noise", "speed-up", "verdict"]]
    for result in results:
        figures = []
        for kind in (Kind.LOSS, Kind.GRADIENT):
            own = [row for (_, each), row in result.comparison.rows.items() if each is kind]
            figures += [_figure(max(row.difference for row in own)), _figure(max(row.noise for row in own))]
        gain = f"{result.speed.gain:.2f}×" if result.speed else "-"
        dtype, split = result.comparison.precision.name, _percent(result.many.split_share)
        rows.append([result.one.name, dtype, split, *figures, gain, _WORDS[result.verdict]])
    legend = (
        f"The largest relative difference from one device in {_counted(results[0].one.steps, 'step')}, beside rounding "
        "noise. These models are too small to gain speed: give your own script for that."
    )
    return [_table(rows), _filled(legend)]


def _machine(job: Job) -> list[str]:
    lines = [
        f"abreast {__version__}, torch {torch.__version__}, Python {platform.python_version()}",
        f"{platform.platform()}, {_counted(os.cpu_count() or 1, 'core')}",
        f"{job.description}, over {'NCCL' if job.uses_nccl else 'gloo'}",
    ]
    if job.cards:
        names = Counter(torch.cuda.get_device_name(index) for index in range(len(set(job.cards))))
        lines.append(", ".join(f"{count} × {name}" for name, count in names.items()) + f", CUDA {torch.version.cuda}")
    if job.uses_nccl:
        pairs = list(itertools.combinations(job.cards, 2))
        peers = sum(torch.cuda.can_device_access_peer(*pair) for pair in pairs)
        lines[-1] += (
            f", NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}, peer access for {peers} of {len(pairs)} pairs"
        )
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_SETTINGS)]
    lines += [" ".join(settings)] * bool(settings)
    return lines


def _steps(comparison: Comparison) -> str:
    kinds = [kind for kind in Kind if any(each is kind for _, each in comparison.rows)]
    rows = [["step", *["loss"] * (Kind.LOSS in kinds)]]
    for kind in kinds:
        rows[0] += [f"{kind.value}: difference", "noise"]
    steps, beyond = comparison.steps, {excess.place.step for excess in comparison.excesses}
    stride = math.ceil(len(steps) / _MOST_ROWS)
    for step in sorted({*steps[::stride], steps[-1], min(beyond, default=steps[0])}):
        cells = [str(step)]
        for kind in kinds:
            row = comparison.rows.get((step, kind))
            if kind is Kind.LOSS:
                cells.append("-" if row is None or row.value is None else f"{row.value:.6g}")
            cells += ["-", "-"] if row is None else [_figure(row.difference), _figure(row.noise)]
        rows.append([*cells, *["beyond rounding"] * (step in beyond)])
    return _table(rows)


def _time(result: Result, job: Job) -> list[str]:
    if job.simulate:
        return ["Virtual GPUs compute on the CPU, so the steps were not timed."]
    if (speed := result.speed) is None:
        return ["Too few steps ran to time them."]
    lines = [
        f"Speed-up: {speed.gain:.2f}×. A step takes {speed.one * 1e3:,.1f} ms on one device and "
        f"{speed.many * 1e3:,.1f} ms on {job.description} (mean of {speed.steps})."
    ]
    if speed.gain > _MORE_THAN_CHANCE * job.ranks:
        lines.append("That is more than the devices can give. Was the machine busy? More --steps give steadier times.")
    if not job.cards:
        lines.append("Ranks on the CPU share the cores that one process has to itself, so this says little about GPUs.")
    elif not job.uses_nccl:
        lines.append("The ranks share one card, so this says nothing about several.")
    parts = [f"  {share:4.0%}  {part.value}" for part, share in speed.shares.items()]
    helps = [_filled(line, "  ") for line in advice(speed, result.many, job.ranks, own_cards=job.uses_nccl)]
    sections = {"Where the lead's time went:": parts, "What would help:": helps}
    return ["\n".join(lines), *("\n".join([title, *body]) for title, body in sections.items() if body)]


def _kernels(result: Result) -> str:
    if result.kernel_tests is None:
        return "Some kernels ran whole for want of a rule. The run that was to test them on fewer rows has failed."
    lines = []
    for test in result.kernel_tests:
        finding = test.obstacle or "its rows were independent in the script's first call. To split it, add:"
        lines += [_filled(f"{test.line}: {test.name}: {finding}", "  "), *[f"      {test.rule}"] * bool(test.rule)]
    return "\n".join(["Kernels with no rule:", *lines]) if lines else ""


def _notes(result: Result) -> Iterable[str]:
    one, comparison = result.one, result.comparison
    if any(kind is Kind.OUTPUT for _, kind in comparison.rows):
        yield "The script did not train, so its models' first outputs were compared."
    elif one.has_ended:
        yield f"The script ended by itself after {_counted(one.steps, 'step')}."
    if one.is_compiled:
        yield "torch.compile was off in every run. With it, both one device and the ranks may be faster."
    if result.verdict is Verdict.SAME and (blind := comparison.blind_steps):
        yield f"At {_counted(len(blind), 'step')}, first at step {blind[0]}, the noise is too large to prove anything."


def _excesses(comparison: Comparison) -> str:
    step = comparison.excesses[0].place.step
    first = [excess for excess in comparison.excesses if excess.place.step == step]
    lines = [f"  {_excess(excess)}" for excess in first[:_MOST_EXCESSES]]
    more = [f"  and {len(first) - _MOST_EXCESSES} more"] * (len(first) > _MOST_EXCESSES)
    return "\n".join([f"Beyond rounding, first at step {step}:", *lines, *more])


def _excess(excess: Excess) -> str:
    subject = f"{excess.reading.line}: " * bool(excess.reading.line) + printable(excess.reading.name)
    if math.isinf(excess.difference):
        return f"{subject} is absent, zero, not finite or of another shape in one of the runs"
    return f"{subject} differs by {_figure(excess.difference)}, where the noise is {_figure(excess.noise)}"


def _reason(result: Result, job: Job) -> str:
    if not result.comparison.has_numbers:
        return "On one device every value is NaN, infinite or zero, so there is nothing to compare."
    if result.verdict is Verdict.UNKNOWN:
        return (
            "Two runs on one device already differ too much at the first step. Either the script takes a seed or data "
            "from the clock, a server or racing threads (fix that seed), or its dtype is too coarse (try float32)."
        )
    if result.verdict is Verdict.DIFFERENT:
        return (
            f"Rounding does not explain what {job.description} computed. If the script calls abreast.rule, give that "
            "an `example=`, which tests the rule. Otherwise please report this, with the output of `abreast verify`."
        )
    if not result.many.split_share:
        return "But nothing was split, so this shows only that the script runs."
    first, *later = map(result.comparison.allowance, result.comparison.steps)
    return (
        f"The difference is within rounding, with {_percent(result.many.split_share)} of the work split. Rounding was "
        f"allowed {_figure(first)} at the first step{f', and up to {_figure(max(later))} later' if later else ''}."
    )


def _table(rows: list[list[str]]) -> str:
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in range(max(map(len, rows)))]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def _figure(share: float) -> str:
    return f"{share:.1e}" if share else "0"


def _percent(share: float) -> str:
    return f"{math.floor(share * 100 + 1e-9)}%"


def _counted(count: int, unit: str) -> str:
    return f"{count} {unit}{'s' * (count != 1)}"


def _filled(text: str, indent: str = "") -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=indent, subsequent_indent=indent * 2, break_on_hyphens=False)


def _joined(sections: Iterable[str]) -> str:
    return "\n\n".join("\n".join(map(printable, section.split("\n"))) for section in sections if section)
