import handwritten
import pytest
from support import followers_on, leading, replaying
from table import IRREGULAR, MOSTLY_SPLIT, losses_with_dropout, measure

pytestmark = pytest.mark.usefixtures("float64")


def check(build, row):
    assert row.weights_differ < 1e-9
    assert row.losses_differ < 1e-6  # some of these models compute their loss in float32
    assert row.split_share > (0.95 if build in MOSTLY_SPLIT else 0.5), row.report


@pytest.mark.parametrize("build", MOSTLY_SPLIT + IRREGULAR, ids=lambda build: build.__name__)
@pytest.mark.parametrize("parts", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_three_steps_through_followers_equal_one_devices_and_are_split(build, parts):
    check(build, measure(build, parts, through=leading))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("build", MOSTLY_SPLIT + IRREGULAR, ids=lambda build: build.__name__)
def test_with_dropout_any_number_of_devices_and_a_resume_give_one_devices_losses(build):
    expected, _ = losses_with_dropout(build, 4)
    with leading(2) as on_two:
        assert losses_with_dropout(build, 4)[0] == pytest.approx(expected, rel=1e-6)
    with leading(3) as on_three:
        assert losses_with_dropout(build, 4)[0] == pytest.approx(expected, rel=1e-6)
        _, checkpoint = losses_with_dropout(build, 2)
    if build is handwritten.lstm:  # it carries a state from step to step, which no checkpoint holds
        expected[2:] = losses_with_dropout(build, 2, checkpoint)[0]
    with leading(2):
        assert losses_with_dropout(build, 2, checkpoint)[0] == pytest.approx(expected[2:], rel=1e-6)
    assert all(each.tally.split_work > each.tally.whole_total for each in (on_two, on_three))


@pytest.mark.slow
@pytest.mark.parametrize("build", MOSTLY_SPLIT + IRREGULAR, ids=lambda build: build.__name__)
def test_parallelize_on_virtual_cards_equals_one_card_and_is_split(build):
    check(build, measure(build, 2, virtual=True))


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def devices(request):
    with followers_on(request.param, cards=2) as devices:
        yield devices


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("build", MOSTLY_SPLIT + IRREGULAR, ids=lambda build: build.__name__)
def test_replayed_steps_give_one_devices_losses(build, devices):
    expected, _ = losses_with_dropout(build, 5)
    with replaying(devices=devices) as session:
        assert losses_with_dropout(build, 5)[0] == pytest.approx(expected, rel=1e-6)
    assert session.tally.split_work and session.tally.replayed_work  # cuDNN's dropout has every card run all rows
