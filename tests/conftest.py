import gc
import os
from pathlib import Path

import pytest
import torch

from abreast._split import extension

os.environ["ABREAST_CHECK_RACES"] = "1"  # on all virtual GPUs, here and in the commands that tests start


def pytest_sessionstart():
    """Every test then meets the same abreast, also one that gives its job another home."""
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    extension.build()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a real CUDA card")


@pytest.fixture(autouse=True, scope="session")
def _one_thread():
    """Tensors here are tiny, and threads only add waiting."""
    torch.set_num_threads(1)


@pytest.fixture
def float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def own_objects_only():
    """A budget covers every tensor in the process, and other tests keep some. Hiding those also makes a count quick."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
