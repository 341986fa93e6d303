"""One call, tried with its arguments split in many ways, and compared with the same call on plain tensors."""

import contextlib
import random
import re
import warnings
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from support import split
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from abreast._base.geometry import Cut, is_dense
from abreast._base.patching import patched
from abreast._comm.one_process import OneProcess
from abreast._split import entry
from abreast._split.session import Session
from abreast._split.tally import Reason, Why
from abreast._split.tensor import SplitTensor, values

# As a share of the largest expected value. Half precision rounds each device's term of a sum.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.bfloat16: 4e-2, torch.float16: 5e-3}
HUGE = 500_000  # elements. A call with more takes seconds, and gets a single trial.
CUTS = {
    "2 even": lambda length: Cut.even(length, 2).bounds,
    "3 even": lambda length: Cut.even(length, 3).bounds,
    "2 uneven": lambda length: (0, 1, length),
    "3, one empty": lambda length: (0, (length + 2) // 2 - (length == 2), (length + 2) // 2 - (length == 2), length),
}


class Call(NamedTuple):
    function: Callable
    arguments: tuple  # (args, kwargs)
    orders: int = 0  # of gradients
    has_values: bool = True
    fixed: int = 0  # how many of the last tensors are never split


class Placement(NamedTuple):
    axes: dict  # by the tensor's index among the arguments
    cut: str


class Verdict(NamedTuple):
    placement: Placement
    kind: str  # "split", "whole" or "failing"
    problem: str = ""


def _is_strided(value):
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested


def placements(call, chance, every_cut):
    """Each tensor on each axis, and then all that have an axis of that length, as a batch would."""
    tensors = [leaf for leaf in tree_leaves(call.arguments) if isinstance(leaf, Tensor)]
    tensors = tensors[: len(tensors) - call.fixed]
    shapes = {at: each.shape for at, each in enumerate(tensors) if _is_strided(each) and each.numel()}
    found = [{at: axis} for at, shape in shapes.items() for axis, length in enumerate(shape) if length > 1]
    for ((first, axis),) in [each.items() for each in found if min(each) == min(shapes)]:
        alike = {at: axis for at, shape in shapes.items() if shape[axis : axis + 1] == (shapes[first][axis],)}
        found += [alike] * (len(alike) > 1)
    return [Placement(axes, cut) for axes in found for cut in (CUTS if every_cut else [chance.choice(list(CUTS))])]


def _fresh(tensor):
    if not _is_strided(tensor):
        return tensor.detach().clone()
    keeps_strides = is_dense(tensor.shape, tensor.stride())
    copy = tensor.detach().clone(memory_format=torch.preserve_format if keeps_strides else torch.contiguous_format)
    return copy.requires_grad_(tensor.requires_grad)


def _storage(tensor):
    if type(tensor) is SplitTensor:
        return tensor.split_storage
    return tensor.untyped_storage()._cdata if _is_strided(tensor) else id(tensor)


def _read(value):
    if not isinstance(value, Tensor):
        return value
    return values(value, Why("test", Reason.ASKED)).detach().clone()


def _form(value):
    if not _is_strided(value):
        return type(value) if not isinstance(value, Tensor) else value.layout
    strides = [step for length, step in zip(value.shape, value.stride(), strict=True) if length > 1]
    return value.dtype, value.shape, value.numel() and strides, value.requires_grad


def _gradients(outputs, leaves, nudged, again=False):
    outputs = [each for each in outputs if _is_strided(each) and each.requires_grad]
    if not outputs:
        return []
    # Made like the outputs, these are split as gradients are in training.
    seeds = [torch.empty_like(each, requires_grad=False).copy_(nudged(_ramp(each))) for each in outputs]
    return torch.autograd.grad(outputs, leaves, seeds, retain_graph=True, create_graph=again, allow_unused=True)


def _ramp(like):
    return torch.arange(like.numel(), device=like.device).add(1).sin().view(like.shape).to(like.dtype)


def observe(call, placement=None, nudged=lambda tensor: tensor):
    """What a script could see of the call, stage by stage. A stage that raises is the last."""
    leaves, spec = tree_flatten(call.arguments)
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    roots = [_fresh(nudged(leaves[at])) for at in places]
    inputs = [root.clone() if root.requires_grad else root for root in roots]
    for index, axis in (placement.axes if placement else {}).items():
        inputs[index] = split(roots[index], axis, CUTS[placement.cut](roots[index].shape[axis]))
    for at, tensor in zip(places, inputs, strict=True):
        leaves[at] = tensor
    args, kwargs = tree_unflatten(leaves, spec)
    seen, gathers = {}, 0
    # Where there is no card, `torch.manual_seed` takes longer than most trials.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(0)
    try:
        outputs = tree_leaves(call.function(*args, **kwargs))
        if placement:
            Session.current.devices.roll_call()
        gathers = Session.current.tally.gathers.total() if placement else 0
        seen["form"] = [_form(each) for each in outputs + inputs]
        tensors = [each for each in outputs if isinstance(each, Tensor)]
        seen["aliasing"] = [[(each is x, _storage(each) == _storage(x)) for x in inputs] for each in tensors]
        if call.has_values:
            seen["values"] = [_read(each) for each in outputs + inputs]
        wanted = [root for root in roots if root.requires_grad]
        if call.orders:
            seen["gradients"] = [_read(each) for each in _gradients(outputs, wanted, nudged)]
        if call.orders > 1:  # a gradient that is to be differentiated is often made by other operators
            second = _gradients(_gradients(outputs, wanted, nudged, again=True), wanted, nudged)
            seen["second gradients"] = [_read(each) for each in second]
    except Exception as error:
        seen["error"] = error
    return seen, gathers


def _precision(call):
    dtypes = [leaf.dtype.to_real() for leaf in tree_leaves(call.arguments) if isinstance(leaf, Tensor)]
    return max([TOLERANCES.get(dtype, 0) for dtype in dtypes], default=0)


def _close(actual, expected, tolerance, slack=0):
    if isinstance(expected, Tensor) != isinstance(actual, Tensor):
        # A gradient that is zero may be left out.
        actual, expected = (
            torch.zeros_like(other) if one is None else one for one, other in [(actual, expected), (expected, actual)]
        )
    if isinstance(expected, Tensor):
        if expected.is_nested or expected.layout is not torch.strided:
            actual, expected = (
                each.to_padded_tensor(0) if each.is_nested else each.to_dense() for each in (actual, expected)
            )
        if expected.dtype is torch.complex32:
            actual, expected = map(torch.view_as_real, (actual, expected))
        if actual.shape == expected.shape and actual.dtype == expected.dtype and torch.equal(actual, expected):
            return
        tolerance = max(tolerance, TOLERANCES.get(expected.dtype.to_real(), 0))
        inexact = expected.is_floating_point() or expected.is_complex()
        scale = expected.abs().double().nan_to_num(0, 0).max().item() if inexact and expected.numel() else 0
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=tolerance * max(scale, inexact) + slack, equal_nan=True
        )
    elif isinstance(expected, float | complex):
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    else:
        assert actual == expected, f"{actual} is not {expected}"


def _rounding_noise(call, expected):
    """How far each result moves on one device when the arguments' last bits change, as the order of a sum does."""
    chance, noise = torch.Generator().manual_seed(0), Counter()

    def nudged(x):
        if not _is_strided(x) or x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            return x
        steps = torch.randint(-1, 2, x.shape, generator=chance).to(x.device) * torch.finfo(x.dtype).eps
        return (x.detach() * (1 + steps)).to(x.dtype).requires_grad_(x.requires_grad)

    for _ in range(16):
        other, _ = observe(call, nudged=nudged)
        for stage in {"values", "gradients", "second gradients"} & other.keys() & expected.keys():
            for at, (a, b) in enumerate(zip(other[stage], expected[stage], strict=False)):
                if _is_strided(a) and _is_strided(b) and a.is_floating_point() and a.numel() and a.shape == b.shape:
                    moved = (a.double() - b.double()).nan_to_num(0, 0, 0).abs().max().item()
                    noise[stage, at] = max(noise[stage, at], moved)
    return noise


def _as_on_one_device(error):
    return type(error), re.sub(r"^.* failed on follower \d+: ", "", str(error))


def _compare(actual, expected, tolerance, noise):
    for stage, right in expected.items():
        if stage == "error":
            # What plain torch cannot differentiate, it is no fault to differentiate.
            if "form" not in expected:
                assert "error" in actual, f"did not raise {right!r}"
                # A TypeError names the arguments' classes.
                shown = type if isinstance(right, TypeError) else _as_on_one_device
                assert shown(actual["error"]) == shown(right), f"raised {actual['error']!r} in place of {right!r}"
        elif stage not in actual:
            raise AssertionError(f"{stage}: raised {actual['error']!r}")
        elif stage in ("form", "aliasing"):
            assert actual[stage] == right, f"{stage}: {actual[stage]} is not {right}"
        else:
            for at, (mine, theirs) in enumerate(zip(actual[stage] or [None] * len(right), right, strict=False)):
                try:
                    _close(mine, theirs, tolerance, 2 * noise[stage, at])
                except AssertionError as error:
                    raise AssertionError(f"{stage}, tensor {at}: {' '.join(str(error).split())}") from None


@contextlib.contextmanager
def sessions(devices=OneProcess):
    """A function that makes a session of so many parts the current one. Entering one for each trial is too slow."""
    first = Session(devices(2))
    by_count = {2: first, 3: Session(devices(3))}

    def use(count):
        Session.current = by_count[count]

    # Only the trials cut, so that the oracle stays plain.
    with patched(entry, ENTRIES={}), first.active(), warnings.catch_warnings(action="ignore"):
        yield use


def judge(call, use, seed=0, every_cut=False, most=None, again=False):
    chance = random.Random(seed)
    chosen = placements(call, chance, every_cut)
    if not chosen:
        return
    if sum(leaf.numel() for leaf in tree_leaves(call.arguments) if isinstance(leaf, Tensor)) > HUGE:
        most = 1
    (expected, _), tolerance = observe(call), _precision(call)
    for placement in chosen if most is None else chance.sample(chosen, min(most, len(chosen))):
        use(int(placement.cut[0]))
        before = Session.current.tally.gathers.total()
        actual, gathers = observe(call, placement)
        # Python has now made the plans, and the extension applies those that it can.
        repeated = [observe(call, placement)[0]] if again else []
        try:
            for each in repeated:
                _compare(each, actual, 0, Counter())
            try:
                _compare(actual, expected, tolerance, Counter())
            except AssertionError:
                if tolerance <= TOLERANCES[torch.float64]:
                    raise
                _compare(actual, expected, tolerance, _rounding_noise(call, expected))
        except AssertionError as error:
            yield Verdict(placement, "failing", str(error))
        else:
            yield Verdict(placement, "split" if gathers == before and "form" in actual else "whole")
