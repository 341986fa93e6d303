import pytest

import stand_in


@pytest.fixture(autouse=True, scope="session")
def _has_cuda_build():
    """These tests run only when they are asked for, so a skip would hide that nothing was tried."""
    assert stand_in.is_possible(), "the stand-in needs a build of torch for CUDA 13"
