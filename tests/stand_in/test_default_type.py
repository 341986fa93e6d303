"""The rules that virtual GPUs follow under `torch.set_default_tensor_type` are those of torch's own CUDA code."""

import pytest
from support import ROOT

from stand_in.running import python

pytestmark = pytest.mark.stand_in


def test_rules_for_the_default_tensor_type_hold(tmp_path):
    outcome = python(tmp_path, ROOT / "tests/simulator/default_type_rules.py")
    assert outcome.status == 0, outcome.errors
