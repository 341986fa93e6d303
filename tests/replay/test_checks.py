"""Faults that are put into a recording on purpose are caught before it is used, and a later difference is an error."""

import pytest
import torch
from loops import Net, batch_norm_and_dropout, train
from seeing import report_on
from support import followers, own_followers, replaying
from torch import nn

from abreast._ops.operators import aten
from abreast._replay import graphs, program, recorder
from abreast._torch import tracing

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.slow]


def in_steps(change):
    """A fault that changes the lead's notes of each half."""

    def put_in(patch):
        stock = recorder.Recorder.finish

        def finish(self, results):
            notes = stock(self, results)
            return notes._replace(steps=change(list(notes.steps)))

        patch.setattr(recorder.Recorder, "finish", finish)

    put_in.__name__ = change.__name__
    return put_in


@in_steps
def writes_in_place_are_lost(steps):
    return [step for step in steps if step.made != [None] or not step.written]


@in_steps
def buffers_are_not_filled(steps):
    return [step for step in steps if step.made or not step.written]


@in_steps
def arguments_are_swapped(steps):
    for step in steps:
        if step.gives_one and len(step.args) == 2 and all(type(each) is program.View for each in step.args):
            step.args = step.args[::-1] if step.args[0].window == step.args[1].window else step.args
    return steps


def offsets_of_views_are_lost(patch):
    stock = program._getter

    def getter(value):
        is_view = type(value) is program.View
        return stock(value._replace(window=value.window._replace(offset=0)) if is_view else value)

    patch.setattr(program, "_getter", getter)


def draws_start_anywhere(patch):
    def drawing(kernel, state, /, *args, **kwargs):
        torch.default_generator.manual_seed(7)
        return kernel(*args, **kwargs), torch.default_generator.get_state()

    patch.setattr(recorder, "drawing_on_cpu", drawing)


@pytest.mark.parametrize(
    "fault",
    [
        *(writes_in_place_are_lost, buffers_are_not_filled, arguments_are_swapped),
        *(offsets_of_views_are_lost, draws_start_anywhere),
    ],
    ids=lambda fault: fault.__name__,
)
def test_a_fault_in_the_recorder_costs_only_time(fault, monkeypatch):
    fault(monkeypatch)
    report = report_on(batch_norm_and_dropout, followers(2))
    assert "Net: its recording does not give the values of its operators" in str(report)


def test_so_does_a_fault_in_dynamos_graph(monkeypatch):
    stock = tracing.as_function

    def with_another_activation(module):
        for node in module.graph.find_nodes(op="call_function", target=torch.tanh):
            node.target = aten.sigmoid
        return stock(module)

    monkeypatch.setattr(tracing, "as_function", with_another_activation)
    report = report_on(batch_norm_and_dropout, followers(2))
    assert "Net: Dynamo's graph does not run the operators that its Python does" in str(report)


def test_a_change_that_no_guard_has_seen_is_an_error_that_names_the_way_out(monkeypatch):
    monkeypatch.setattr(tracing.Trace, "holds_for", lambda *_: True)
    model = Net()
    with replaying(), pytest.raises(RuntimeError, match=r"loops.py:\d+: Net has been replayed.*--replay never"):
        list(train(model, lambda: setattr(model, "gain", 0.5), steps=14))


@pytest.mark.parametrize("look", ["hook", "grad"])
def test_a_second_derivative_that_would_pass_a_watched_output_by_is_an_error(look):
    model, x = Net(forward=lambda net, x: net.body(x)), torch.randn(6, 4, requires_grad=True)
    with replaying():
        for _ in range(2):
            model(x).sum().backward()
        features = model(x)
        (slope,) = torch.autograd.grad(features.sum(), x, create_graph=True)
        loss = slope.square().sum() + features.sum()
        with pytest.raises(RuntimeError, match="a second derivative passes through the output of a replayed call"):
            if look == "hook":
                features.register_hook(torch.neg)
                loss.backward()
            else:
                torch.autograd.grad(loss, features)


def test_a_cuda_graph_that_reads_stale_memory_is_dropped_for_its_program(monkeypatch):
    monkeypatch.setattr(graphs, "_copy", lambda targets, sources: None)
    with own_followers(2, simulate=True) as devices, torch.device("cuda"):
        report = report_on(batch_norm_and_dropout, devices)
    assert report.replayed_share > 0.5 and "with no CUDA graph" in str(report)


@pytest.mark.filterwarnings("ignore")
def test_a_frozen_script_runs_split_as_it_is_written():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).eval(), torch.randn(4, 3, 8, 8)
    frozen, expected = torch.jit.freeze(torch.jit.script(model)), model(x)
    with replaying() as session:
        for _ in range(3):
            torch.testing.assert_close(frozen(x), expected)
    assert session.tally.split_work
