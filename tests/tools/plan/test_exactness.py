"""A remedy is called exact only where the trace shows that it is."""

import functools

import pytest
from planning import line_of, planned, program

from abreast._ops.costs.card_models import card_named
from abreast._tools.plan.analysis.exactness import of_recomputing, of_repeating_forward, worst
from abreast._tools.plan.analysis.row_mixing import of_chunking_loss
from abreast._tools.plan.tracing.trace_runner import with_runner
from abreast._tools.plan.tracing.traced_run import Variant
from abreast._tools.plan.tracing.treatments import checkpoint_blocks

SOURCE = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.calls, self.draws = nn.Linear(16, 16), {layer}, 0, torch.Generator("cuda")
        self.register_buffer("level", torch.zeros(16))
    def forward(self, x):
        x = self.first(x)
        {line}
        return self.last(x.tanh()).tanh()
model = nn.Sequential(Block(), Block(), Block()).cuda()
optimizer = torch.optim.SGD(model.parameters())
for _ in range(2):
    x, labels = torch.randn(8, 4096, 16).cuda(), torch.zeros(8, 4096, dtype=torch.long)
    padded = labels.index_put((torch.tensor(0), torch.tensor(0)), torch.tensor(-100))
    y = model(x)
    watched = y.mean().sqrt()
    ({loss}).backward()
    optimizer.step()
"""
PLAIN = {"layer": "nn.LayerNorm(16)", "line": "pass", "loss": "F.mse_loss(y, x) + 0.1 * y.abs().mean()"}
CASES = {  # a change, and whether chunks and checkpointing are exact then
    "plain": ({}, "yes", "yes"),
    "dropout": ({"layer": "nn.Dropout()"}, "yes", "yes"),
    "tokens": ({"loss": "F.cross_entropy(y.flatten(0, 1), labels.cuda().flatten())"}, "yes", "yes"),
    "padded tokens": ({"loss": "F.cross_entropy(y.flatten(0, 1), padded.cuda().flatten())"}, "unknown", "yes"),
    "pairs": ({"loss": "(y.mean(1) @ y.mean(1).T).logsumexp(1).mean()"}, "no", "yes"),
    "root of a mean": ({"loss": "F.mse_loss(y, x).sqrt()"}, "no", "yes"),
    "sum": ({"loss": "y.sum()"}, "unknown", "yes"),
    "centred": ({"line": "x = x - x.mean(0)"}, "no", "yes"),
    "one row": ({"line": "x = x + x[0]"}, "unknown", "yes"),
    "running statistics": ({"layer": "nn.BatchNorm1d(4096)"}, "no", "no"),
    "frozen statistics": ({"layer": "nn.BatchNorm1d(4096).eval()"}, "yes", "yes"),
    "power iteration": ({"layer": "nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16))"}, "no", "no"),
    "replaced buffer": ({"line": "self.level = self.level + 1; x = x * self.level"}, "no", "no"),
    "counter": ({"line": "self.calls += 1; x = x * self.calls"}, "unknown", "unknown"),
    "own generator": ({"line": "x = x * torch.rand(x.shape, device='cuda', generator=self.draws)"}, "yes", "no"),
}


@pytest.mark.parametrize("case", CASES)
def test_chunks_and_checkpointing_are_exact_unless_rows_meet_or_state_changes(tmp_path, case):
    change, *expected = CASES[case]
    script = program(tmp_path, SOURCE.format(**PLAIN | change))
    treatment = functools.partial(checkpoint_blocks, [f"Sequential.{at}" for at in range(3)])

    def judge(runner):
        plain, checkpointed = (runner.first(Variant(script, treatments=each)) for each in ([], [treatment]))
        return worst(of_chunking_loss(plain), of_repeating_forward(plain)), of_recomputing(checkpointed)

    assert [each.answer for each in with_runner(card_named("t4"), judge)] == expected


def test_plan_says_unknown_and_names_the_place(tmp_path):
    script = program(tmp_path, SOURCE.format(**PLAIN | CASES["one row"][0]))
    plan = planned(script)
    chunks = next(each for each in plan.remedies if each.name == "chunks")
    assert (chunks.exact, chunks.exactness) == (False, "unknown") and line_of(script, "x[0]") in chunks.note
    assert any(line.split()[:1] == ["chunks"] and "unknown" in line for line in str(plan).splitlines())
