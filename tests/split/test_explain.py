import inspect
from xml.etree import ElementTree

import pytest
import torch
from support import splitting
from torch import nn

import abreast
from abreast._base.frames import Line
from abreast._split.tally import Reason


def test_a_gather_is_reported_with_its_operator_line_bytes_and_reason():
    layer = nn.Linear(4, 8)
    with splitting():
        for _ in range(3):
            layer(torch.randn(16, 4)).cumsum(0)
            line = inspect.currentframe().f_lineno - 1
        report = abreast.explain()
    (gather,) = report.gathers
    assert (gather.operator, gather.file, gather.line) == ("aten.cumsum", __file__, line)
    assert (gather.count, gather.bytes, report.split_share, report.devices) == (3, 3 * 16 * 8 * 4, 1, 2)
    assert f"test_explain.py:{line}: aten.cumsum, 1.5 KiB in 3 gathers: it needs rows that lie on" in str(report)


def test_the_share_counts_work_and_names_what_ran_whole():
    layer = nn.Linear(4, 8)
    with splitting():
        layer(torch.randn(3, 4))
        layer(torch.randn(1, 4))
        report = abreast.explain()
    assert report.split_share == 0.75
    assert str(report).startswith("75% of the work was split")
    assert "aten.linear, 25% of the work: its input has a single row" in str(report)


def test_it_says_plainly_when_nothing_was_split():
    assert str(abreast.explain()).startswith("Nothing was split: this program was not started by")
    with splitting():
        assert str(abreast.explain()).startswith("Nothing was split over 2 parts in one process: no matrix product")
        torch.ones(4, 4) @ torch.ones(4, 4)
        assert str(abreast.explain()).startswith("Nothing was split over 2 parts in one process: one device")
        assert "no weight has met its inputs" in str(abreast.explain())


def test_the_report_stays_a_few_lines_and_keeps_the_largest():
    layer = nn.Linear(4, 8)
    with splitting():
        for rows in range(2, 22):
            exec(
                compile("\n" * rows + "layer(torch.randn(rows, 4)).flip(0)", "loop.py", "exec"),
                {**globals(), "layer": layer, "rows": rows},
            )
        report = abreast.explain()
    assert len(report.gathers) == 20
    assert str(report).splitlines()[2].startswith("  loop.py:22")
    assert str(report).splitlines()[6:] == ["  and 16 smaller ones"]


def test_a_full_report_leaves_nothing_out():
    layer = nn.Linear(4, 8)
    with splitting():
        for line in range(25):
            exec(compile("\n" * line + "layer(torch.randn(64, 4)).flip(0)", "loop.py", "exec"))
        layer(torch.randn(1, 4))
        short, full = abreast.explain(), abreast.explain(full=True)
    assert "single row" not in str(short) and "under 1% of the work: its input has a single row" in str(full)
    assert str(full).count("aten.flip") == full._repr_html_().count("aten.flip") == 25


def test_a_report_can_cover_only_what_came_after_another():
    layer = nn.Linear(4, 8)
    with splitting():
        layer(torch.randn(4, 4)).flip(0)
        layer(torch.randn(1, 4))
        before = abreast.explain()
        layer(torch.randn(4, 4)).cumsum(0)
        stretch = abreast.explain(since=before)
        with pytest.raises(TypeError, match="earlier result"):
            abreast.explain(since=0)
    assert (before.split_share, stretch.split_share) == (0.8, 1)
    assert [[each.operator for each in report.gathers] for report in (before, stretch)] == [
        ["aten.flip"],
        ["aten.cumsum"],
    ]


def test_finding_shapes_on_the_meta_device_is_no_work():
    with splitting():
        nn.Linear(4, 8, device="meta")(torch.empty(64, 4, device="meta"))
        nn.Linear(4, 8)(torch.randn(2, 4))
        assert abreast.explain().split_share == 1


def test_a_cause_that_is_not_known_gets_the_fact_and_no_advice():
    of_time, of_batch = nn.Linear(64, 64), nn.Linear(2, 2)
    with splitting():
        of_batch(torch.randn(128, 2)) + of_time(torch.randn(1, 64)).sum()
        assert str(abreast.explain()).endswith("of the work: its input has a single row")
        torch.allclose(y := of_batch(torch.randn(128, 2)), y)
        assert "aten.allclose" in str(abreast.explain()) and "abreast.rule" not in str(abreast.explain())


def test_a_file_name_cannot_command_the_terminal():
    assert str(Line("/a\x1b[2J.py", 3)) == "/a\\x1b[2J.py:3"


def test_the_notebook_table_has_a_row_for_each_gather_and_shows_names_as_text():
    with splitting():
        exec(compile("nn.Linear(4, 8)(torch.randn(6, 4)).flip(0)", "/<img src=x>&.py", "exec"))
        table = abreast.explain()._repr_html_()
    rows = [[cell.text for cell in row] for row in ElementTree.fromstring(f"<div>{table}</div>").iter("tr")]
    why = Reason.MIXES_ROWS.value
    assert rows[1:] == [
        ["Split", None, None, "100% of the work", None],
        ["Gathered", "/<img src=x>&.py:1", "aten.flip", "192 bytes in 1 gather", why],
    ]


def test_whole_gives_a_plain_tensor_through_which_gradients_flow():
    layer, x = nn.Linear(4, 2), torch.randn(6, 4)
    with splitting():
        y = abreast.whole(layer(x))
        y.sum().backward()
        assert "abreast.whole() asked for it" in str(abreast.explain())
    assert type(y) is torch.Tensor
    assert layer.bias.grad.tolist() == [6, 6]
    assert abreast.whole(x) is x
