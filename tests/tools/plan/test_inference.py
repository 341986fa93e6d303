"""A loop of forwards is traced for a few rounds, and planned at its real length."""

import pytest
from planning import MIB, line_of, planned, program, traced

from abreast._ops.costs.card_models import card_named
from abreast._tools.plan.analysis.replay import Budget, peak_of
from abreast._tools.plan.tracing.trace_runner import with_runner
from abreast._tools.plan.tracing.traced_run import Variant

DECODER = """
batch, rounds, cache = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.out, self.keys, self.parts = nn.Embedding(99, 4096), nn.Linear(4096, 99), None, []
    def forward(self, tokens, past):
        keys = x = self.words(tokens)
        if cache == "list":
            self.parts.append(x)
            keys = torch.cat(self.parts, 1)
        elif (past := past if cache == "returned" else self.keys) is not None:
            keys = torch.cat([past, x], 1)
        self.keys = {"own": keys, "window": keys[:, -90:]}.get(cache)
        return self.out((x @ keys.mT).softmax(-1) @ keys), keys if cache == "returned" else None
model, past = Decoder().cuda(), None
text = new = torch.zeros(batch, 4, dtype=torch.long).cuda()
with torch.no_grad():
    while text.shape[1] < 4 + rounds:
        scores, past = model(text[:, -90:] if cache == "none" else new, past)
        new = scores[:, -1:].argmax(-1)
        text = torch.cat([text, new], 1)
        if (new == 1).all():
            break
"""
PREDICTOR = """
import collections
model = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU()).cuda()
x, kept, total = torch.zeros(256, 1024).cuda(), [], 0
"""


def peaks_with_and_without_skipping(script):
    card = card_named("a10g")
    variants = Variant(script), Variant(script, loop_lines=frozenset(), skips_calls=False)
    skipped, whole = with_runner(card, lambda runner: [runner.first(each) for each in variants])
    assert skipped.forward_loops[0].untraced > 0 == whole.forward_loops[0].untraced
    return [peak_of(run.trace, Budget(card)).allocated for run in (skipped, whole)]


def remedies_of(plan):
    return {each.name: each for each in plan.remedies}


@pytest.mark.parametrize("cache", ["own", "returned", "list", "window", "none"])
def test_peak_of_generating_is_that_of_tracing_every_round(tmp_path, cache):
    ours, whole = peaks_with_and_without_skipping(program(tmp_path, DECODER, 32, 130, cache))
    assert ours == pytest.approx(whole, rel=0.02)


def test_a_cache_that_the_model_extends_in_the_callers_list_goes_on_growing(tmp_path):
    source = """
class Layer(nn.Linear):
    def forward(self, x, cache):
        cache[0] = torch.cat([cache[0], super().forward(x)], 1)
        return cache[0].mean(1, keepdim=True)
layer, x = Layer(1024, 1024).cuda(), torch.zeros(256, 1, 1024).cuda()
cache = [x]
with torch.no_grad():
    for _ in range(130):
        x = layer(x, cache)
"""
    ours, whole = peaks_with_and_without_skipping(program(tmp_path, source))
    assert ours == pytest.approx(whole, rel=0.02)


@pytest.mark.parametrize(
    "loop",
    [
        "for _ in range(200):\n    kept.append(model(x).detach())\ntorch.cat(kept)",
        "for _ in range(200):\n    x = model(x)",
        "kept = collections.deque(maxlen=90)\nfor _ in range(200):\n    kept.append(model(x).detach())",
    ],
    ids=["joined", "graph", "queue"],
)
def test_peak_of_keeping_results_is_that_of_tracing_every_round(tmp_path, loop):
    ours, whole = peaks_with_and_without_skipping(program(tmp_path, PREDICTOR + loop))
    assert ours == pytest.approx(whole, rel=0.03)


def test_cache_holds_the_peak_and_gets_the_remedies_of_inference(tmp_path):
    script = program(tmp_path, DECODER, 96, 400, "own")
    plan = planned(script, "1.5GiB")
    assert not plan.fits and (plan.rounds.count, plan.rounds.cache_bytes_per_round) == (400, 96 * 4096 * 4)
    assert plan.breakdown["cache"] > 0.95 * plan.peak_allocated_bytes
    assert plan.peak_reserved_bytes < 1.6 * plan.peak_allocated_bytes
    assert f"The loop at {line_of(script, '= model(')} runs out" in " ".join(str(plan).split())
    remedies = remedies_of(plan)
    assert remedies["smaller batch"].fits and remedies["smaller batch"].exact
    assert remedies["shorter loop"].fits and remedies["8-bit cache"].helps
    assert not remedies.keys() & {"8-bit state", "fused optimizer", "checkpointing", "chunks", "accumulation"}
    [(_, peak)] = traced(program(tmp_path, DECODER, plan.max_batch, 400, "own"), gpu="1.5GiB")
    assert peak.fits and 60 < plan.max_batch < 96


def test_weights_that_overflow_run_out_at_their_line_and_can_be_quantised(tmp_path):
    source = """
        model = nn.Sequential(*[nn.Linear(8192, 8192) for _ in range(8)])
        model.cuda()
        with torch.no_grad():
            model(torch.ones(1, 8192).cuda())
    """
    script = program(tmp_path, source)
    plan = planned(script, "2GiB")
    assert plan.runs_out_before_model_at == line_of(script, "model.cuda()")
    assert all(remedies_of(plan)[name].fits for name in ("sharding", "bf16", "8-bit weights"))
    assert remedies_of(plan)["--fit"].helps and "host's memory" in remedies_of(plan)["--fit"].note
    assert remedies_of(plan)["8-bit weights"].peak_allocated_bytes == pytest.approx(530 * MIB, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["range(10**7)", "DataLoader(torch.zeros(1).expand(10**7))", "itertools.count()"])
def test_loop_that_keeps_its_graphs_runs_out_at_its_line(tmp_path, loop):
    source = (
        f"from torch.utils.data import DataLoader\nfor _ in {loop}:\n    y = model(x)\n    total = total + y.mean()"
    )
    script = program(tmp_path, PREDICTOR + source)
    plan = planned(script, "2GiB")
    assert not plan.fits and plan.leak.line == line_of(script, "y.mean()") and 1450 < plan.leak.out_of_memory_at < 1540
    assert plan.rounds.is_complete == (plan.rounds.count == 10**7) == ("count" not in loop)
    assert remedies_of(plan)["no_grad"].fits and plan.max_batch is None


def test_long_loop_that_keeps_nothing_fits_and_training_after_it_is_reached(tmp_path):
    source = """
with torch.no_grad():
    for _ in range(10**8):
        model(x)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(2):
    model(x).sum().backward()
    optimizer.step()
"""
    [(run, peak)] = traced(program(tmp_path, PREDICTOR + source))
    assert run.steps == 2 and peak.allocated < 40 * MIB
    assert run.forward_loops[0].traced + run.forward_loops[0].untraced == 10**8


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["new[0].item() == 1", "not (scores > scores.mean()).any()"])
def test_guess_that_would_end_a_loop_at_once_is_not_believed(tmp_path, ending):
    plan = planned(program(tmp_path, DECODER.replace("(new == 1).all()", ending), 96, 400, "own"), "1.5GiB")
    assert not plan.fits and plan.rounds.count == 400


def test_script_that_needs_a_skipped_result_is_traced_with_every_call(tmp_path):
    source = """
        class Counting(nn.Linear):
            calls = 0
            def forward(self, x):
                self.calls += 1
                return super().forward(x)
        model = Counting(4, 4).cuda()
        for _ in range(100):
            model(torch.ones(2, 4).cuda())
        assert model.calls == 100
    """
    [(run, _)] = traced(program(tmp_path, source))
    assert run.survey.has_ended and len(run.call_starts) == 100
