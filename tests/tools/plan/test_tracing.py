"""A script's first steps run with no data behind their tensors, whatever the script does meanwhile."""

import pytest
import torch
from planning import GIB, MIB, line_of, planned, program, traced

from abreast._base.errors import UsageError
from abreast._ops.costs.layouts import Layout
from abreast._tools.plan.tracing import forward_loops
from abreast._tools.plan.tracing.trace import Kind, Phase

MODEL = """
model = nn.Linear(1024, 1024, bias=False).cuda()
optimizer = torch.optim.Adam(model.parameters())
"""


def held(run, kind):
    end = len(run.trace.operations)
    return sum(each.nbytes for each in run.trace.storages if each.kind is kind and each.dies >= end)


def test_terabytes_are_traced_and_saved_without_memory_or_disk(tmp_path):
    source = """
        import os
        model = nn.Linear(2**19, 2**19, bias=False).cuda()
        torch.save(model.weight[:1].repeat(4096, 1), "rows.pt")
        assert os.stat("rows.pt").st_size > 2**33 > 1000 * 512 * os.stat("rows.pt").st_blocks
        optimizer = torch.optim.SGD(model.parameters())
        while True:
            model(torch.randn(2, 2**19).cuda()).sum().backward()
            optimizer.step()
    """
    [(run, peak)] = traced(program(tmp_path, source))
    assert (held(run, Kind.WEIGHTS), held(run, Kind.GRADIENTS), run.steps) == (2**40, 2**40, 2)
    assert not peak.fits
    assert run.resident_bytes < 4 * GIB


def test_reading_printing_and_saving_stop_nothing_and_change_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.pt").write_text("mine")
    source = """
        import copy, math, tqdm
        from torch.utils.data import DataLoader, TensorDataset
        model = nn.Sequential(nn.LazyLinear(8), nn.Linear(8, 8)).cuda()
        model(torch.ones(1, 4).cuda())
        average = copy.deepcopy(model)
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
        for (x,) in tqdm.tqdm(DataLoader(TensorDataset(torch.randn(999, 4)), 3, num_workers=2, pin_memory=True)):
            out = model(x.cuda())
            loss = out.square().mean()
            assert torch.isfinite(out).all() and not torch.isnan(loss) and loss > 0
            print(out, f"{loss:.2f}", math.log(loss.item()), out.tolist(), out.detach().cpu().numpy().mean())
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            torch.save(model.state_dict(), "model.pt")
            average.load_state_dict(torch.load("model.pt"))
            open("log.txt", "w").write("step")
    """
    [(run, _)] = traced(program(tmp_path, source))
    assert (run.steps, run.inputs.batch) == (2, 3)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model.pt", "train.py"]
    assert (tmp_path / "model.pt").read_text() == "mine"


def test_values_that_depend_on_no_weight_are_real(tmp_path):
    source = """
lengths = torch.tensor([3, 700, 5]).cuda()
x = torch.randn(1000, 1024, device="cuda")
out = model(x[torch.arange(1000, device="cuda") < lengths.max()])
assert out.shape == (700, 1024) and lengths.tolist() == [3, 700, 5]
assert len(out[out[:, 0] > 0]) == 700
"""
    script = program(tmp_path, MODEL + source)
    [(run, _)] = traced(script)
    known = {str(line): is_known for line, is_known in run.selections.items()}
    assert known == {line_of(script, "lengths.max"): True, line_of(script, "out[:, 0]"): False}


def test_long_accumulation_is_cut_short_with_the_optimizers_state_in_place(tmp_path):
    source = """
for step in itertools.count(1):
    model(torch.randn(4, 1024).cuda()).sum().backward()
    if step % 1000 == 0:
        optimizer.step()
"""
    [(run, _)] = traced(program(tmp_path, MODEL + source))
    assert (held(run, Kind.OPTIMIZER_STATE), run.is_accumulating) == (8 * MIB, True)
    assert run.backward_passes < 10


def test_optimizer_that_steps_seldom_is_waited_for(tmp_path):
    source = """
critic = nn.Linear(1024, 1024, bias=False).cuda()
other = torch.optim.Adam(critic.parameters())
for step in itertools.count(1):
    critic(model(torch.randn(4, 1024).cuda())).sum().backward()
    other.step()
    if step % 3 == 0:
        optimizer.step()
"""
    [(run, _)] = traced(program(tmp_path, MODEL + source))
    assert (held(run, Kind.OPTIMIZER_STATE), run.backward_passes) == (16 * MIB, 6)


def test_record_is_enough_to_call_each_operator_again(tmp_path):
    source = """
        model = nn.Sequential(nn.Linear(6, 8, bias=False), nn.ReLU(True), nn.Dropout()).cuda()
        model(torch.randn(5, 7, device="cuda")[:, 1:]).sum().backward()
    """
    [(run, _)] = traced(program(tmp_path, source))
    trace = run.trace
    product, relu, dropout = (each for each in trace.operations if each.phase is Phase.FORWARD and each.site.module)
    assert (product.call.flops, product.offsets, product.call["self"].stride) == (2 * 5 * 6 * 8, (1, 0), (7, 1))
    assert relu.writes == product.makes == dropout.reads
    assert dropout.call.is_random
    assert trace.storages[product.reads[1]].kind is Kind.WEIGHTS
    for call in (each.call for each in trace.operations if each.site.module):
        _, name, overload = call.operator.split(".")
        arguments = {
            key: torch.empty_strided(value.shape, value.stride, dtype=value.dtype) if type(value) is Layout else value
            for key, value in call.arguments.items()
        }
        results = torch.utils._pytree.tree_leaves(getattr(getattr(torch.ops.aten, name), overload)(*arguments.values()))
        assert [(each.dtype, each.shape) for each in results] == [each[:2] for each in call.results]


def test_rank_holds_its_own_rows_and_the_whole_of_what_is_gathered(tmp_path):
    source = """
for _ in range(2):
    out = model(torch.randn(8, 1024, 1024, device="cuda")).tanh()
    (out.flip(0).cumsum(0) if sys.argv[1:] else out).sum().backward()
    optimizer.step()
"""
    (split, _), (gathered, _) = traced(*(program(tmp_path, MODEL + source, *each) for each in ([], ["mix"])), ranks=4)

    def made_by(run, name):
        operations = [each for each in run.trace.operations if each.call.name == name]
        return {run.trace.storages[each.makes[0]].nbytes for each in operations}

    assert made_by(split, "tanh") == made_by(gathered, "tanh") == {8 * MIB}
    assert max(made_by(gathered, "cumsum")) == 32 * MIB


def test_endless_evaluation_before_training_is_not_taken_for_the_whole_run(tmp_path, monkeypatch):
    for limit in ("LONG_LOOP", "_LEAST_BEFORE_BACKWARD", "_MOST_BEFORE_CUT"):
        monkeypatch.setattr(forward_loops, limit, 200)
    source = """
x = torch.ones(1024).cuda()
while True:
    model(x)
"""
    script = program(tmp_path, MODEL + source)
    plan = planned(script)
    assert str(plan).startswith("Probably fits")
    assert f"gave up at {line_of(script, 'model(x)')}, before any backward pass" in plan.unseen


def test_failure_names_the_line_and_the_guess_that_may_have_caused_it(tmp_path):
    source = """
count = int(model(torch.randn(4, 1024).cuda()).argmax())
torch.ones(5).split([count, 2])
"""
    script = program(tmp_path, MODEL + source)
    with pytest.raises(UsageError) as raised:
        traced(script)
    assert f"at {line_of(script, 'split')}" in str(raised.value)
    assert f"{line_of(script, 'argmax')} was given a guess" in str(raised.value)


def test_a_loop_that_generates_ends_at_its_length_though_its_tokens_are_unknown(tmp_path):
    source = """
    model, x = nn.Linear(4, 4).cuda(), torch.ones(2, 4).cuda()
    unfinished, length = torch.ones(2, dtype=torch.long).cuda(), 0
    while unfinished.max() != 0:
        length += 1
        is_done = torch.full((2,), length == 7).cuda() | (model(x).argmax(1) == 3)
        unfinished = unfinished & ~is_done
    model(torch.ones(1000 + length, 4).cuda())
    """
    ((run, _),) = traced(program(tmp_path, source))
    assert (1007, 4) in {each.layout.shape for each in run.trace.storages}
