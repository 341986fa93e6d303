"""Compares what a loop sees under replay with what it sees in plain PyTorch."""

import warnings

import torch
from support import assert_sees, plain, replaying
from torch.utils._pytree import tree_leaves

import abreast


def seen_in(loop):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        return tree_leaves([plain(each) for each in list(loop())])


def report_on(loop, devices):
    """Assert that the loop is exact and split under replay."""
    expected = seen_in(loop)
    with replaying(devices=devices):
        assert_sees(seen_in(loop), expected)
        report = abreast.explain()
    assert report.split_share > 0.5, str(report)
    return report
