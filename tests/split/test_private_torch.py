"""What abreast relies on in torch's private APIs. After an upgrade of torch, a failure here names the cause."""

import sys
import threading

import torch
from torch import nn

from abreast import _torch
from abreast._torch.backward_calls import calling_thread, on_behalf_of

aten = torch.ops.aten


def test_only_the_chosen_operators_are_intercepted_above_autograd_and_in_backward_too():
    calls = []

    def handler(*args):
        calls.append((_torch.backward_id() >= 0, args[1].requires_grad))
        return _torch.passing_on(aten.mm.default)(*args)

    weight = torch.ones(2, 2, requires_grad=True)
    with _torch.intercepting({aten.mm.default: handler}):
        torch.ones(2, 2).mm(weight).sum().backward()
    weight.mm(weight)
    assert calls == [(False, True), (True, False)]


def test_a_gradient_is_stored_by_a_node_that_knows_its_leaf():
    leaf, events = torch.ones(2, requires_grad=True), []

    def hook(_):
        node = _torch.running_node()
        events.append(type(node) is _torch.AccumulateGrad and node.variable is leaf)
        _torch.at_end_of_backward(lambda: events.append(_torch.running_node()))

    assert not _torch.has_gradient_hooks(leaf)
    leaf.register_post_accumulate_grad_hook(hook)
    assert _torch.has_gradient_hooks(leaf)
    leaf.sum().backward()
    assert events == [True, None]


def test_the_forward_clock_goes_back_during_backward():
    before, during = _torch.forward_clock(), []
    y = torch.ones(2, requires_grad=True) * 2
    y.register_hook(lambda _: during.append(_torch.forward_clock()))
    y.sin().sum().backward()
    assert before <= during[0] < _torch.forward_clock()


def test_composite_operators_are_told_from_those_with_kernels():
    assert _torch.composite_kernel(aten.mm.default) is None
    assert _torch.composite_kernel(aten.square.default)(torch.tensor(3)) == 9


def test_an_operator_that_is_written_in_python_is_not_taken_for_compiled():
    with torch.library._scoped_library("abreast_private", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CompositeImplicitAutograd")
        assert "abreast_private::twice" in _torch.opaque_operators()
        assert _torch.compiled_operator("abreast_private::twice") is None
    assert _torch.compiled_operator("aten::square") is aten.square.default


def test_a_watched_storage_notices_writes_and_not_reads_and_never_moves():
    tensor = torch.ones(4)
    address = tensor.data_ptr()
    _torch.watch_writes([tensor])
    assert _torch.is_unwritten(tensor)
    assert (tensor @ tensor, _torch.is_unwritten(tensor)) == (4, True)
    tensor.data[1:].zero_()
    assert (_torch.is_unwritten(tensor), tensor.data_ptr()) == (False, address)
    _torch.watch_writes([tensor])
    _torch.stop_watching(_torch.plain_storage(tensor))
    assert not _torch.is_unwritten(tensor)
    _torch.watch_writes([borrowed := torch.from_numpy(tensor.numpy())])
    assert not _torch.is_unwritten(borrowed)


def test_inner_handlers_hide_outer_ones_for_a_while():
    def giving(value):
        return _torch.intercepting({aten.mm.default: lambda *args: torch.tensor(value)})

    x = torch.ones(1, 1)
    with giving(2):
        with giving(3):
            assert x.mm(x) == 3
        assert x.mm(x) == 2
    assert x.mm(x) == 1


def test_a_view_knows_its_parameter():
    weight = nn.Parameter(torch.ones(2, 2))
    with torch.no_grad():
        assert _torch.view_base(weight.T) is weight is _torch.view_base(weight)


def test_naming_the_caller_of_backward_costs_its_number_no_reference():
    thread = int("123456789")
    spares = [thread] * 100  # so that a loss of references fails the test, and not the process
    before = sys.getrefcount(thread)
    assert [on_behalf_of(thread, calling_thread) for _ in range(10)] == spares[:10]
    assert sys.getrefcount(thread) >= before
    assert calling_thread() == threading.get_ident()
