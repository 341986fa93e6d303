"""Three ranks see, and leave behind, what plain python does."""

import effects
import pytest
from witness import assert_as_one_process, witness


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    groups = ["REPEATABLE", "UNREPEATABLE"]
    return witness(tmp_path_factory.mktemp("ours"), groups, 3), witness(tmp_path_factory.mktemp("plain"), groups)


@pytest.fixture(scope="module")
def library_runs(tmp_path_factory):
    groups = ["LIBRARIES"]
    return witness(tmp_path_factory.mktemp("ours"), groups, 2), witness(tmp_path_factory.mktemp("plain"), groups)


@pytest.mark.parametrize("name", effects.REPEATABLE)
def test_every_rank_sees_what_one_process_does_and_the_files_are_the_same(runs, name):
    assert len(runs[0].seen) == 3
    assert_as_one_process(*runs, name)


@pytest.mark.parametrize("name", effects.UNREPEATABLE)
def test_what_differs_from_run_to_run_does_not_differ_from_rank_to_rank(runs, name):
    lead, *others = (seen[name] for seen in runs[0].seen)
    assert "error" not in lead, lead["error"]
    assert others == [lead, lead]


def test_unseeded_draws_are_still_random(runs):
    ours, plain = (run.seen[0]["unseeded_draws"] for run in runs)
    assert len(set(map(str, ours + plain))) == 2 * len(ours)


def test_each_name_from_the_clock_makes_one_folder(runs):
    assert len(list((runs[0].folder / "folders_named_by_the_time").iterdir())) == 5


def test_each_example_is_decoded_once_and_each_rank_gets_only_its_rows(runs):
    assert (runs[0].folder / "loaders/count").read_text() == str(4 * 23)
    assert runs[0].seen[0]["rows_of_a_batch"] == [4, 0]


def test_a_resumed_run_goes_on_exactly(runs):
    assert runs[0].seen[0]["resuming_with_the_generators"] is True


def test_each_request_is_sent_once(runs):
    assert runs[0].hits == runs[1].hits == {"/large": 1, "/missing": 1, "/count": 1}


@pytest.mark.slow
@pytest.mark.parametrize("name", effects.LIBRARIES)
def test_libraries_write_and_send_once(library_runs, name):
    assert_as_one_process(*library_runs, name)
    assert library_runs[0].hits == library_runs[1].hits
