import pytest
from scripts import compare, is_same

QUICK = range(6)
WAYS = ["-n 2", "-n 3 --shard", "-n 2 --fit"]


@pytest.mark.parametrize("flags", WAYS)
def test_random_scripts_see_what_they_do_under_plain_python(flags):
    failures, split_share, _ = compare(QUICK, *flags.split())
    assert failures == {} and split_share > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("flags", [*WAYS, "-n 2 --simulate", "-n 3 --one-process", "-n 2 --shard --fit"])
def test_more_random_scripts_do(flags):
    failures, split_share, _ = compare(range(100, 130), *flags.split())
    assert failures == {} and split_share > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["-n 2", "-n 3 --shard", "-n 2 --simulate"])
def test_replayed_ones_do(flags):
    failures, split_share, replayed_share = compare(range(6), *flags.split(), "--replay", "always")
    assert failures == {} and split_share > 0.9 and replayed_share > 0.2


def test_logs_differ_by_a_number_a_word_or_their_length():
    log = ["step", [1.0, float("nan")], None]
    assert is_same(log, log)
    assert not any(is_same(other, log) for other in (["step", [1.0001, 0.0], None], ["Error", *log[1:]], log[:2]))
