"""What only matters on cards, shown with stand-ins on the CPU."""

from unittest import mock

import torch
from support import assert_same, split, splitting

from abreast._devices.one_process import OneProcess
from abreast._split import storage, streams
from abreast._split.session import Session
from abreast._split.tensor import is_split


class LeadDiffers(OneProcess):
    def take_leads(self, whole):
        whole.add_(0.5)


def test_a_kernel_that_adds_with_atomics_and_runs_whole_gives_the_leads_result():
    devices, rows = LeadDiffers(2), torch.tensor([0, 0, 1, 1])
    devices.varying_device = "cpu"
    x = torch.ones(2, 3, requires_grad=True)
    with Session(devices).active():
        in_place = torch.zeros(3, 2).T.index_add_(0, rows, torch.ones(4, 3))
        x.index_select(0, rows).sum().backward()
        parts = split(torch.ones(4, 3)).cumsum(1)
    assert_same([in_place, x.grad], [torch.full([2, 3], 2.5)] * 2)
    assert is_split(parts)
    assert_same(parts, torch.ones(4, 3).cumsum(1))


def test_a_gather_or_a_sum_that_is_read_on_another_stream_waits_for_its_own(monkeypatch):
    first, second = mock.Mock(name="first"), mock.Mock(name="second")
    current = first
    for module in (streams, storage):
        monkeypatch.setattr(module, "stream_of", lambda tensor: current)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    with splitting():
        rows = split(torch.ones(4))
        rows.tolist()
        total = rows.sum()
        current = second
        rows.tolist()
        total.item()
    first.wait_stream.assert_not_called()
    assert second.wait_stream.call_args_list == [mock.call(first)] * 2
