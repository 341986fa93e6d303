"""What a steady step on torch's CUDA code sends, waits for and holds. Plain PyTorch's values are not to be had here."""

from pathlib import Path

import pytest

from stand_in.running import RUN, assert_ran_in_step, python, run

pytestmark = pytest.mark.stand_in
BATCH_NORMS_OF_RESNET_50, MOST_OTHER_COLLECTIVES = 53, 16


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    script = Path(__file__).with_name("steps.py")
    outcome = python(tmp_path_factory.mktemp("steps"), *RUN, "-n", 2, "--replay", "never", script)
    assert_ran_in_step(outcome, 2)
    return outcome


def assert_weights_stay_put(counts, *, has_cudnns_dropout=False):
    assert counts["has_run_all_rows" if has_cudnns_dropout else "is_split"] and not counts["gathers"]
    assert counts["broadcast_bytes"] < counts["weight_bytes"] / 100


@pytest.mark.parametrize("model", ["resnet50", "gpt2", "lora_llama", "unet"])
@pytest.mark.parametrize(("fused", "scaled"), [(True, False), (True, True), (False, True)])
def test_under_a_hundredth_of_the_weights_travel_in_a_step(job, model, fused, scaled):
    counts = job.answer["models"][f"{model} {fused} {scaled}"]
    assert_weights_stay_put(counts)
    pooling = 2 * BATCH_NORMS_OF_RESNET_50 * (model == "resnet50")
    assert pooling < counts["collectives"] <= pooling + MOST_OTHER_COLLECTIVES


@pytest.mark.parametrize("model", ["resnet50", "gpt2"])
def test_a_replayed_step_is_one_graph_each_way_with_every_collective_inside(job, model):
    counts, ordinary = job.answer["replayed_models"][model], job.answer["models"][f"{model} True False"]
    assert_weights_stay_put(counts)
    assert (counts["graph_launches"], counts["host_waits"]) == (2, 1)
    assert counts["collectives"] <= 4 and counts["launches"] < ordinary["launches"] / 10


def test_the_host_waits_for_its_card_only_to_read_the_loss(job):
    assert job.answer["models"]["resnet50 True False"]["host_waits"] == 1


@pytest.mark.parametrize("name", ["small_weights_under_autocast", "weight_norm_with_a_fused_optimizer"])
def test_weights_that_reach_their_layer_changed_stay_put(job, name):
    assert_weights_stay_put(job.answer[name])


@pytest.mark.parametrize("dropout", [0, 0.1])
@pytest.mark.parametrize("under_autocast", [False, True])
def test_cudnns_recurrent_kernels_leave_their_weights_mirrored(job, dropout, under_autocast):
    assert_weights_stay_put(job.answer["recurrent_decoders"][f"{dropout} {under_autocast}"], has_cudnns_dropout=dropout)


def test_they_do_so_on_packed_sequences_too(job):
    assert_weights_stay_put(job.answer["packed_sequences"], has_cudnns_dropout=True)


def test_dropout_in_parts_leaves_the_generator_where_torchs_kernels_do(job):
    answer = job.answer["offsets_after_dropout"]
    assert all(first == second > 0 for first, second in answer["moves"].values()), answer
    assert answer["seekable"].count(True) >= 3


def test_followers_do_not_repeat_warnings(job):
    assert "contiguous chunk" not in job.errors


def test_a_ctc_loss_gathers_nothing(job):
    assert job.answer["ctc"]["is_split"] and not job.answer["ctc"]["gathers"]


def test_no_host_waits_for_another_before_backward_ends(job):
    assert job.answer["with_stopped_followers"] == [True]


def test_batch_norm_is_one_instruction_each_way(job):
    assert job.answer["instructions_of_batch_norm"] == [1, 1]


def test_the_scripts_own_graph_runs_whole_and_its_replay_ends_the_mirrors(job):
    answer = job.answer["own_cuda_graph"]
    assert answer["collectives"] == 0 and answer["is_whole"]
    assert answer["sent_after_replay"] and answer["is_split_again"]
    assert "the script's own CUDA graph runs on one card" in answer["report"]


def test_a_graphed_layer_works_between_split_ones(job):
    assert job.answer["graphed_callable"] == {"replays": 2, "captured": 0}


def test_each_of_two_cards_holds_half_the_activations(job):
    assert 0.5 <= job.answer["peak_of_activations"] < 0.56


def test_the_start_connects_what_large_tensors_need(job):
    start = job.collectives[0][
        : job.collectives[0].index(next(each for each in job.collectives[0] if "broadcast" in each))
    ]
    large = {name for name, *_, nbytes in map(str.split, start) if int(nbytes) >= 1 << 22}
    assert {"all_reduce", "all_gather"} <= large and large & {"all_to_all", "send"}


def test_a_script_for_torchrun_adds_no_collective_and_no_wait_of_its_own(tmp_path):
    source = """
        import json, torch, torch.distributed as dist, abreast
        from torch import nn
        from stand_in.counts import counting

        def step_of(model, after=lambda loss: None):
            for _ in range(4):
                with counting() as counts:
                    model.zero_grad()
                    (loss := model(torch.zeros(8, 64, device="cuda")).square().mean()).backward()
                    after(loss.detach())
            return vars(counts)

        def net():
            return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)).cuda()

        bare = step_of(net())
        dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
        dist.barrier()
        wrapped = nn.parallel.DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(net()), [0])
        print(json.dumps([bare, step_of(wrapped, dist.all_reduce), abreast.explain().split_share]))
    """
    outcome = run(tmp_path, source, "-n", 2)
    assert_ran_in_step(outcome, 2)
    bare, wrapped, split_share = outcome.answer
    assert wrapped == bare and split_share == 1
