"""Each loop on CPU ranks, where a program runs step by step, and on virtual GPUs, where it is a CUDA graph."""

import pytest
from loops import NOT_REPLAYED, REPLAYED, under_autocast, write_to_a_tensor_that_is_marked_as_static
from seeing import report_on, seen_in
from support import assert_sees, followers_on, leading, replaying

import abreast

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def devices(request):
    with followers_on(request.param, cards=3) as devices:
        yield devices


@pytest.mark.parametrize("loop", REPLAYED, ids=lambda loop: loop.__name__)
def test_it_is_replayed_and_sees_what_it_does_in_plain_pytorch(loop, devices):
    report = report_on(loop, devices)
    assert report.replayed_share > 0.15 and "no CUDA graph" not in str(report), str(report)


@pytest.mark.parametrize("loop", NOT_REPLAYED, ids=lambda loop: loop.__name__)
def test_it_runs_as_written_and_the_report_says_why(loop, devices):
    report = report_on(loop, devices)
    assert report.replayed_share == 0 and NOT_REPLAYED[loop] in str(report), str(report)


def test_a_recording_leaves_no_write_behind_that_dynamo_does_not_list_among_the_inputs(devices):
    report_on(write_to_a_tensor_that_is_marked_as_static, devices)


def test_autocast_and_a_scaler_give_the_ordinary_paths_every_bit(devices):
    with leading(devices=devices):
        expected = seen_in(under_autocast)
    with replaying(devices=devices):
        assert_sees(seen_in(under_autocast), expected, 0)
        assert abreast.explain().replayed_share > 0.5
