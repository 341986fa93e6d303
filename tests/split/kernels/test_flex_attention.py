"""`flex_attention`, whose mods are told each example's number in the whole batch."""

import textwrap
from contextlib import ExitStack

import pytest
import torch
from comparing import assert_split_and_same, outcome
from support import assert_same, leading, run_script, split, splitting
from torch._higher_order_ops.flex_attention import flex_attention as operator
from torch.nn.attention import flex_attention as flex

from abreast._base.patching import wrapped
from abreast._replay.compiled.backend import patches
from abreast._split.tensor import is_split

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:flex_attention called without")]


@pytest.fixture(autouse=True)
def _with_backward_on_the_cpu(monkeypatch):
    """Torch refuses it since it has no fused kernel, but computes it there as it does on a card without one."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    torch.manual_seed(0)
    torch.compiler.reset()
    with ExitStack() as stack:
        for patch in patches(None, "auto"):  # as under `abreast run`, though uncompiled it does not use the backend
            stack.enter_context(patch)
        yield


def attend(q, k, v, bias, lengths, *, examples=3):
    def mask(b, h, i, j):
        return (j < lengths[b]) & (j <= i + b)

    def score(value, b, h, i, j):
        return value * (1 + b) + bias[b, j]

    blocks = flex.create_block_mask(mask, examples, None, 4, 4, device="cpu", BLOCK_SIZE=2)
    return flex.flex_attention(q, k, v, score, blocks, enable_gqa=True, return_aux=flex.AuxRequest(lse=True))


def tensors(keys=3):
    sizes = (3, 2, 4, 4), (keys, 1, 4, 4), (keys, 1, 4, 4), (3, 4)
    return [*(torch.randn(size, requires_grad=True) for size in sizes), torch.tensor([4, 2, 3])]


@pytest.mark.parametrize(("session", "keys"), [(splitting, 1), (leading, 3)])
def test_mods_and_block_masks_see_the_whole_batchs_numbers(session, keys):
    assert_split_and_same(session, attend, tensors(keys), {0: ()}, 1e-5)


def test_the_backward_operator_of_a_compiled_graph_is_split_too():
    calls = []

    def noting(stock):
        return lambda op, *args: calls.append(args) or stock(op, *args)

    backward = torch.ops.higher_order.flex_attention_backward
    with wrapped(type(backward), __call__=noting):
        outcome(attend, tensors(), lambda at, each: each)
    args = calls[0]
    with torch.no_grad(), leading() as session:
        actual = backward(*map(split, args[:7]), *args[7:])
        assert all(map(is_split, actual[:3])) and not session.tally.gathers
        assert_same(actual, backward(*args), 1e-5)


@pytest.mark.parametrize("session", [splitting, leading])
def test_mods_that_no_compiler_has_traced(session):
    q, scales = torch.randn(3, 1, 4, 4), torch.tensor([1.0, 2.0, 3.0])
    blocks = flex.create_block_mask(lambda b, h, i, j: j <= i + b, 3, None, 4, 4, device="cpu").as_tuple()

    def run(q):
        return operator(q, q, q, lambda value, b, *_: value * scales[b], blocks, 0.5, {})[0]

    assert_split_and_same(session, run, [q], {0: ()}, 1e-5)


CAPTURING = """
    import torch
    from torch.nn.attention.flex_attention import flex_attention

    torch.manual_seed(0)
    layer, bias = torch.nn.Linear(4, 4), torch.nn.Parameter(torch.randn(3))
    hidden = layer(torch.randn(2, 1, 3, 4))
    (hidden + flex_attention(*[hidden.detach()] * 3, lambda score, b, h, q, k: score + bias[k])).sin().sum().backward()
    print(bias.grad)
"""


def test_what_a_mod_captures_gets_its_gradient_where_compiling_is_off(tmp_path, capsys):
    exec(textwrap.dedent(CAPTURING), {})
    expected = capsys.readouterr().out
    for flags in (["--one-process"], ["--fit", "--memory", "1GiB"]):
        done = run_script(tmp_path, CAPTURING, "-n", 2, *flags)
        assert done.stdout == expected != "None\n" and "of the work was split" in done.stderr, done.stderr
