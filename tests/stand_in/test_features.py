"""Each way of using abreast runs to its end on torch's CUDA code, with every rank in step."""

import pytest
from support import ROOT, write_script

from stand_in.running import RUN, assert_ran_in_step, python, run

pytestmark = pytest.mark.stand_in

COUNTED = """
    import json, torch, abreast
    from torch import nn
    from abreast._split import extension
    from stand_in.counts import counting

    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(32)), nn.BatchNorm1d(1024)).cuda()
    weight_bytes, forward, batches = sum(each.nbytes for each in model.parameters()), model, [torch.zeros(8, 1024)] * 5
    {change}
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for x in batches:
        torch.cuda.reset_peak_memory_stats()
        with counting() as counts:
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = forward(x.cuda(non_blocking=True)).float().square().mean()
            loss.backward()
            optimizer.step()
    print(json.dumps(dict(
        broadcast=counts.broadcast_bytes / weight_bytes, peak=torch.cuda.max_memory_allocated() / weight_bytes,
        waits=counts.host_waits, split=abreast.explain().split_share, followed=extension.load().followed(),
        graphs=counts.graph_launches,
    )))
"""


def assert_split_in_step(outcome, ranks):
    assert_ran_in_step(outcome, ranks)
    assert outcome.answer["split"] > 0.99 and outcome.answer["followed"]
    assert outcome.answer["broadcast"] < 0.01


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_demo(tmp_path, ranks):
    source = f"""
        import runpy, sys
        from abreast._split import extension

        sys.argv[1:] = "--steps", "4"
        runpy.run_path({str(ROOT / "examples/diffusion_autoencoder.py")!r}, run_name="__main__")
        print(extension.load().followed())
    """
    outcome = run(tmp_path, source, "-n", ranks)
    assert_ran_in_step(outcome, ranks)
    assert outcome.answer > 1000 and list(tmp_path.rglob("checkpoint.pt"))
    assert float(outcome.errors.rpartition("% of the work was split")[0].rpartition(" ")[2]) > 99


@pytest.mark.parametrize("ranks", [1, 2])
def test_under_fit_a_model_that_is_larger_than_the_card_trains_and_no_host_waits(tmp_path, ranks):
    source = COUNTED.format(change="").replace("range(32)", "range(96)")
    outcome = run(tmp_path, source, "-n", ranks, "--fit", gib=0.25)
    assert outcome.status == 0, outcome.errors
    assert "will wait in the host's memory" in outcome.errors
    assert outcome.answer["peak"] < 0.6 and not outcome.answer["waits"]
    if ranks > 1:
        assert_ran_in_step(outcome, ranks)
        assert outcome.answer["split"] > 0.99


def test_under_shard_each_of_four_cards_holds_under_half_the_state(tmp_path):
    outcome = run(tmp_path, COUNTED.format(change=""), "-n", 4, "--shard", gib=0.5)
    assert_split_in_step(outcome, 4)
    assert outcome.answer["peak"] < 2  # whole weights, gradients and Adam's state would be 4


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_that_the_host_limits_comes_to_be_replayed_by_default(tmp_path, ranks):
    source = """
        import json, torch, abreast
        from stand_in.counts import counting

        model, x = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(32))).cuda(), torch.zeros(8, 64).cuda()
        for _ in range(100_000):
            with counting() as counts:
                model.zero_grad()
                model(x).sum().backward()
            if counts.graph_launches == 2:
                break
        print(json.dumps([counts.graph_launches, abreast.explain().replayed_share > 0]))
    """
    outcome = run(tmp_path, source, "-n", ranks)
    assert outcome.status == 0 and outcome.answer == [2, True], outcome.errors


def test_graphs_give_their_memory_back_once_an_allocation_has_failed_and_replay_goes_on(tmp_path):
    source = """
        import json, torch
        from stand_in.counts import counting

        model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()) for _ in range(8)))
        model, x = model.cuda(), torch.zeros(1 << 16, 64).cuda()

        def launches(rows):
            with counting() as counts:
                model.zero_grad()
                model(rows).sum().backward()
            return counts.graph_launches

        before = [launches(x) for _ in range(4)][-1]
        torch.cuda.empty_cache()
        with_graphs = torch.cuda.memory_reserved()
        try:
            torch.empty(1 << 40, device="cuda")
        except torch.OutOfMemoryError:
            launches(x[:2])
        print(json.dumps([before, with_graphs - torch.cuda.memory_reserved(), [launches(x) for _ in range(4)][-1]]))
    """
    outcome = run(tmp_path, source, "-n", 2, "--replay", "always")
    assert outcome.status == 0, outcome.errors
    before, freed, after = outcome.answer
    assert before == after == 2 and freed > 32 << 20


def test_a_cuda_graph_of_sharded_weights_is_refused_at_its_line(tmp_path):
    source = """
        import torch
        model, x = torch.nn.Linear(1024, 1024).cuda(), torch.zeros(8, 1024).cuda()
        model(x)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            model(x)
    """
    outcome = run(tmp_path, source, "-n", 2, "--shard")
    assert outcome.status == 2 and "train.py:5: a CUDA graph is capturing" in outcome.errors, outcome.errors


@pytest.mark.parametrize("wrap", ["abreast.parallelize(model)", "forward = abreast.DataParallel(model)"])
def test_a_model_that_is_spread_from_plain_python(tmp_path, wrap):
    assert_split_in_step(python(tmp_path, write_script(tmp_path, COUNTED.format(change=wrap)), cards=3), 3)


def test_a_pinned_loaders_rows_reach_each_card_with_no_wait_and_the_lead_sends_none(tmp_path):
    change = "batches = torch.utils.data.DataLoader(torch.zeros(5 * 512, 1024), 512, num_workers=1, pin_memory=True)"
    outcome = run(tmp_path, COUNTED.format(change=change), "-n", 2)
    assert_split_in_step(outcome, 2)
    assert not outcome.answer["waits"]
    rows = 256 * 1024 * 4  # the lead receives them once, since `cuda()` gives an ordinary tensor
    assert [line for line in outcome.collectives[0] if line.endswith(f" {rows}")] == [f"receive 1 {rows}"] * 5


def test_a_compiled_model_under_autocast_keeps_its_weights_mirrored(tmp_path):
    change = (
        "model = nn.Sequential(nn.Linear(1024, 1024), nn.LayerNorm(1024), nn.GELU()).cuda(); weight_bytes = 4 << 20; "
        "forward = torch.compile(lambda x: model(x) + torch.arange(1024, device=x.device))"
    )
    assert_split_in_step(outcome := run(tmp_path, COUNTED.format(change=change), "-n", 2), 2)
    assert outcome.answer["graphs"] == 2, outcome.errors


def test_inductor_may_time_kernels_on_the_card_while_it_compiles(tmp_path):
    change = (
        "from stand_in.timing_pass import time_a_kernel; model = nn.Linear(1024, 1024).cuda(); "
        "forward = torch.compile(model, options={'post_grad_custom_post_pass': time_a_kernel})"
    )
    assert_split_in_step(outcome := run(tmp_path, COUNTED.format(change=change), "-n", 2), 2)
    assert outcome.answer["graphs"] == 2 and "timed a kernel" in outcome.errors, outcome.errors


@pytest.mark.parametrize(("ranks", "size", "precision"), [(1, 512, ""), (2, 1024, "--amp"), (4, 1024, "")])
def test_the_ddpm_fits_an_a10g(tmp_path, ranks, size, precision):
    arguments = ROOT / "examples/ddpm.py", "--size", size, "--steps", 3, *precision.split()
    outcome = python(tmp_path, *RUN, "-n", ranks, "--fit", *arguments, gib=21.5)
    assert outcome.status == 0 and "step 3: loss" in outcome.output, outcome.errors
    assert "It will take" in outcome.errors
    if ranks > 1:
        assert_ran_in_step(outcome, ranks)


def test_a_call_whose_kernel_waits_for_the_card_is_replayed_with_no_graph_and_no_warning(tmp_path):
    source = """
        import torch
        from torch import nn

        class Counts(nn.Linear):
            def forward(self, x):
                return super().forward(x) + torch.histc(self.bias, 4)  # which reads its range back

        model = Counts(4, 4).cuda().requires_grad_(False)
        for _ in range(5):
            model(torch.ones(8, 4, device="cuda"))
    """
    outcome = run(tmp_path, source, "-n", 1, "--replay", "always")
    assert "with no CUDA graph, since it has work for the host" in outcome.errors, outcome.errors
    assert "synchronizing" not in outcome.errors


def test_in_inference_the_extension_takes_attention_and_a_bias_that_is_added_in_place(tmp_path):
    source = """
        import json, torch
        from torch import nn
        from abreast._split import dispatch

        layer, planned, plan_for = nn.Linear(64, 64).cuda(), [], dispatch.plan_for
        with torch.no_grad():
            x = layer(torch.ones(4, 2, 16, 64, device="cuda"))
            for _ in range(3):
                planned.clear()
                dispatch.plan_for = lambda op, *call: planned.append(str(op)) or plan_for(op, *call)
                nn.functional.scaled_dot_product_attention(x, x, x).add_(layer.bias)
        print(json.dumps(planned))
    """
    assert run(tmp_path, source, "-n", 2).answer == []
