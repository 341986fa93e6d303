"""CUDA graphs on virtual GPUs are as strict as a card's."""

import pytest
import torch
from support import on_virtual_cards


@pytest.fixture(autouse=True)
def _on_a_card():
    with on_virtual_cards(1):
        yield


def captured(work, pool=None):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool):
        return graph, work()


def test_a_capture_computes_nothing_and_a_replay_overwrites_its_result():
    x = torch.ones(3)
    graph, y = captured(lambda: x.add_(1) * 2)
    assert x.tolist() == [1] * 3 and y.isnan().all()
    for expected in (4, 6):
        graph.replay()
        assert y.tolist() == [expected] * 3


def test_addresses_and_the_hosts_numbers_are_frozen():
    given = {"x": torch.ones(3), "factor": torch.tensor(2.0, device="cpu")}
    graph, y = captured(lambda: given["x"] * given["factor"])
    first, given["x"] = given["x"], torch.zeros(3)
    given["factor"].fill_(5)
    graph.replay()
    assert y.tolist() == [2] * 3
    del first
    with pytest.raises(torch.AcceleratorError, match="illegal memory access"):
        graph.replay()


@pytest.mark.parametrize(
    "work",
    [lambda x: x.sum().item(), torch.Tensor.cpu, torch.nonzero, lambda x: torch.cuda.synchronize()],
    ids=["item", "cpu", "nonzero", "synchronize"],
)
def test_what_makes_the_host_wait_is_refused(work):
    x = torch.ones(3)
    with pytest.raises(RuntimeError, match="capturing"):
        captured(lambda: work(x))


def test_a_capture_needs_a_stream_of_its_own():
    with pytest.raises(RuntimeError, match="non-default stream"):
        torch.cuda.CUDAGraph().capture_begin()


def test_each_replay_draws_what_the_plain_operator_would_next():
    graph, y = captured(lambda: torch.rand(4))
    torch.manual_seed(0)
    expected = [torch.rand(4), torch.rand(4)]
    torch.manual_seed(0)
    for each in expected:
        graph.replay()
        assert torch.equal(y, each)
