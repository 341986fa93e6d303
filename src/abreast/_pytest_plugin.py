"""`@pytest.mark.simulate(n)` runs a test, and its function-scoped fixtures, on `n` virtual GPUs."""

from collections.abc import Iterator

import pytest


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "simulate(n=2): run the test on n virtual GPUs (abreast)")


@pytest.fixture(autouse=True)
def _abreast_virtual_gpus(request: pytest.FixtureRequest) -> Iterator[None]:
    marker = request.node.get_closest_marker("simulate")
    if marker is None:
        yield
        return
    from abreast import simulate  # imports torch, which a project's other tests should not wait for

    with simulate(*marker.args, **marker.kwargs):
        yield
