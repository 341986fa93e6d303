"""What `--fit` chose for a step, and how it says so, or that nothing was enough."""

from dataclasses import dataclass

from abreast._base.errors import UsageError
from abreast._base.words import amount

LINK_BYTES_PER_SECOND = 2e10  # between a card and pinned memory, over PCIe 4


class DoesNotFit(UsageError):
    pass


@dataclass(frozen=True)
class Choice:
    """What `--fit` does to a step."""

    budget_bytes: int
    plain_peak_bytes: int
    peak_bytes: int  # where it does not fit, the least budget in which it would
    fits: bool = True
    chunks: int = 0
    attention_chunks: int = 0
    divided_operators: int = 0
    recomputed_bytes: int = 0
    offloaded_bytes: int = 0
    shards: bool = False
    tiles: int = 0
    extra_flops_share: float = 0
    host_bytes: int = 0  # of weights, gradients and optimizer state that wait there, for all devices
    moved_bytes: int = 0  # of those, between the host and each card in a step
    step_seconds: float = 0  # a plan's estimate, where any are moved

    @property
    def moving_seconds(self) -> float:
        return self.moved_bytes / LINK_BYTES_PER_SECOND

    @property
    def frees_early(self) -> bool:
        return self.peak_bytes <= self.budget_bytes < self.plain_peak_bytes

    @property
    def has_remedies(self) -> bool:
        counts = self.chunks, self.attention_chunks, self.divided_operators, self.recomputed_bytes, self.offloaded_bytes
        return any(counts) or self.shards or self.tiles > 0 or self.host_bytes > 0 or self.frees_early


def remedies(choice: Choice) -> list[str]:
    found = [
        (choice.shards, "weights, gradients and optimizer state are sharded over the ranks"),
        (
            choice.host_bytes,
            f"up to {amount(choice.host_bytes)} of weights and any training state wait in the host's memory, and each "
            f"step copies {amount(choice.moved_bytes)} to a card or from it",
        ),
        (choice.chunks, f"rows run in {choice.chunks} chunks"),
        (choice.tiles, f"an example runs in {choice.tiles} tiles"),
        (choice.attention_chunks, f"attention holds 1/{choice.attention_chunks} of its scores at a time"),
        (choice.divided_operators, "operators with large results or scratch run a few rows at a time"),
        (choice.recomputed_bytes, f"{amount(choice.recomputed_bytes)} of activations are recomputed"),
        (choice.offloaded_bytes, f"{amount(choice.offloaded_bytes)} of activations wait in host memory"),
    ]
    used = [words for is_used, words in found if is_used]
    return used or ["each tensor is freed as soon as it has last been read"] * choice.frees_early


def chosen(choice: Choice, *, has_grown: bool = False, process_bytes: int = 0) -> str:
    budget = amount(choice.budget_bytes)
    budget += f", of which Python and torch take {amount(process_bytes)}" * bool(process_bytes)
    needs = (
        f"the step {'has grown, and ' * has_grown}needs {amount(choice.plain_peak_bytes)}, and the budget is {budget}"
    )
    if not choice.has_remedies:
        return f"{needs}. It fits, and is left alone."
    extra = choice.extra_flops_share
    cost = f"{extra:.0%} more FLOPs" if extra >= 0.005 else "no more FLOPs"
    lines = [f"{needs}. It will take {amount(choice.peak_bytes)}, with the same answer and {cost}:"]
    lines += [f"  - {each}" for each in remedies(choice)]
    if choice.step_seconds:
        lines.append(
            f"A step will take about {choice.step_seconds:.1f} s on a typical card, of which "
            f"{choice.moving_seconds:.1f} s are for those copies, at {LINK_BYTES_PER_SECOND / 1e9:.0f} GB/s."
        )
    return "\n".join(lines)


def outgrown(nbytes: int, line: object) -> str:
    return (
        f"at {line} the script holds {amount(nbytes)} more than when its step was found to fit, so --fit steps in. "
        "If it keeps results that have a graph, add .item() or .detach() there."
    )


def exceeded(peak: int, budget: int) -> str:
    return (
        f"the peak has reached {amount(peak)}, which is over the budget of {amount(budget)}. --fit cannot shrink "
        "what the script keeps, or the results of operators that it cannot divide. `abreast plan` shows which."
    )


def offloaded(lasting_bytes: int, budget: int, host_bytes: int, *, trains: bool) -> str:
    what = "weights, gradients and optimizer state" if trains else "the weights"
    return f"{what} take {amount(lasting_bytes)}, and the budget is {amount(budget)}. {_waiting(host_bytes)}"


def offloaded_while_loading(budget: int) -> str:
    return f"the weights are filling the budget of {amount(budget)}. {_waiting(0)}"


def _waiting(host_bytes: int) -> str:
    least = f", at least {amount(host_bytes)}," * bool(host_bytes)
    return f"What does not fit{least} will wait in the host's memory, with the same answer."


def host_too_small(needed: int, free: int, budget: int) -> str:
    return (
        f"the weights and their training state do not fit the budget of {amount(budget)}, and at least "
        f"{amount(needed)} would have to wait in the host's memory, which has room for {amount(free)}. What would "
        "help: a machine with more memory; more cards, with `abreast run -n N --fit`; bf16; or 8-bit state."
    )


def refusal(choice: Choice, lasting_bytes: int, *, is_cpu: bool, asked: int | None) -> str:
    budget = f"the budget is {amount(choice.budget_bytes)}"
    budget += ", which is all that this process can get" * (asked is not None and choice.budget_bytes < asked)
    text = (
        f"the step does not fit: the smallest peak that --fit can reach is {amount(choice.peak_bytes)}, and {budget}."
    )
    more = "more ranks" if is_cpu else "more cards"
    if lasting_bytes > choice.peak_bytes / 2:
        text += f" Weights, gradients and optimizer state take {amount(lasting_bytes)}. What would help: {more} with"
        return (
            f"{text} `abreast run -n N --fit`, which shards those; fused=True in the optimizer; bf16; or 8-bit state."
        )
    return f"{text} What would help: bf16; {more}, with `abreast run -n N --fit`; or a smaller batch or input."
