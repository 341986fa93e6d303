"""Two runs never agree to the last bit, so a verdict takes several. This makes them, and gives it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from abreast._tools.verify.comparison import Comparison, compare
from abreast._tools.verify.record import KernelTest, Record
from abreast._tools.verify.runs import RunFailed, Runs
from abreast._tools.verify.speed import Speed, speed_of

_SHOVE = 64  # units of the last place


class Verdict(Enum):
    """The values are exit statuses."""

    SAME = 0
    DIFFERENT = 1
    UNKNOWN = 2


@dataclass(frozen=True)
class Result:
    one: Record
    many: Record
    comparison: Comparison
    kernel_tests: Sequence[KernelTest] | None = ()  # None if their run has failed

    @property
    def speed(self) -> Speed | None:
        return speed_of(self.one, self.many)

    @property
    def verdict(self) -> Verdict:
        if not (self.comparison.has_numbers and self.comparison.is_repeatable):
            return Verdict.UNKNOWN
        return Verdict.DIFFERENT if self.comparison.excesses else Verdict.SAME


@dataclass(frozen=True)
class Failure:
    verdict: Verdict
    message: str
    last_output: str = ""


class OneDevice(dict[int, list[Record]]):
    """Its runs, by how far their last bits were moved. Each is made once."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs

    def __missing__(self, nudge: int) -> list[Record]:
        return self.setdefault(nudge, self._runs.run(1, nudge=nudge))


def verify(
    runs: Runs, ranks: int, say: Callable[[str], None], one_device: OneDevice | None = None
) -> list[Result] | Failure:
    """One result for each model that the program names, or else one in all."""
    job, one_device = runs.job(ranks), OneDevice(runs) if one_device is None else one_device
    devices = job.description + " with --shard" * job.shard + " with --fit" * (job.fit is not None)
    verdict, where = Verdict.UNKNOWN, "on one device"
    try:
        if not one_device:
            say("running on one device")
        one = one_device[0]
        if not all(record.readings for record in one):
            return Failure(verdict, "the script ran no backward pass, and called no model, in its main thread.")
        where = "on one device once its last bits were moved"
        if 1 not in one_device:
            say("running on one device with the last bits moved, to measure rounding noise")
        nudged = one_device[1]
        verdict, where = Verdict.DIFFERENT, f"on {devices}, though not on one device"
        say(f"running on {devices}")
        many = runs.run(ranks)
        results = list(map(Result, one, many, map(compare, one, many, nudged)))
        if any(result.verdict is Verdict.DIFFERENT for result in results):
            # A ReLU's input that lies within rounding of zero changes the gradients far more than rounding does,
            # and one nudged run may not have tipped it. Of two that are pushed in opposite ways, one must.
            verdict, where = Verdict.UNKNOWN, "on one device once its last bits were moved"
            say("the difference exceeds that noise: running twice more, to see whether rounding can explain it")
            shoved = zip(one_device[_SHOVE], one_device[-_SHOVE], strict=True)
            results = list(map(Result, one, many, map(compare, one, many, nudged, shoved)))
    except RunFailed as failed:
        ending = f"ended with status {failed.status}" if failed.status else "left by os._exit"
        return Failure(verdict, f"the script {ending} {where}.", failed.last_output)
    if len(results) == 1 and results[0].verdict is Verdict.SAME and many[0].has_unknown_kernels:
        say("testing whether the kernels that ran whole could run on each device's rows")
        return [replace(results[0], kernel_tests=_kernel_tests(runs, ranks))]
    return results


def _kernel_tests(runs: Runs, ranks: int) -> Sequence[KernelTest] | None:
    """In a run of their own, since a kernel may crash on rows that it does not expect."""
    try:
        return runs.run(ranks, tests_kernels=True)[-1].kernel_tests
    except RunFailed:
        return None
