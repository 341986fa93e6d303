"""Inputs of a class with a `__torch_function__` are split, and keep their class and what it carries."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, run_script, split, splitting
from torch import nn

import abreast
from abreast._split.tensor import is_split

pytestmark = pytest.mark.usefixtures("float64")


class Tagged(torch.Tensor):
    """Results inherit the tag of the first argument that has one."""

    def __new__(cls, data, tag="none"):
        return data.as_subclass(cls)

    def __init__(self, data, tag="none"):
        self.tag = tag

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, Tagged):
            result.tag = next((each.tag for each in args if hasattr(each, "tag")), "lost")
        return result


class Finer(Tagged):
    pass


class Forgetful(torch.Tensor):
    """As torchvision's are: most results are plain."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        return result.as_subclass(type(args[0])) if func is torch.Tensor.clone else result


def bare(tensor):
    return abreast.whole(tensor).as_subclass(torch.Tensor)


def trained(dress):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(12, 3))
    x, target = dress(torch.randn(7, 2, 5)).requires_grad_(), dress(torch.randn(7, 3))
    output = model(x)
    # A plain loss leaves the subclass's functions on during backward.
    (F.mse_loss(output, target) + (output * target).sum()).as_subclass(torch.Tensor).backward()
    return output, [bare(x.grad), *(weight.grad for weight in model.parameters()), *model.buffers()]


@pytest.mark.parametrize("dress", [lambda x: Tagged(x, "scan"), lambda x: x.as_subclass(Forgetful)])
@pytest.mark.parametrize("parts", [2, 3])
def test_training_is_split_and_exact(dress, parts):
    expected, expected_state = trained(dress)
    with splitting(parts) as session:
        output, state = trained(dress)
        assert {why.operator for _, why in session.tally.gathers} <= {"abreast.whole", "aten.copy_"}
        assert abreast.explain().split_share == 1
    assert is_split(output)
    assert isinstance(output, type(expected))
    assert vars(output) == vars(expected)
    assert [type(each) for each in state] == [type(each) for each in expected_state]
    assert_same([bare(output), state], [bare(expected), expected_state])


def test_whole_copies_have_the_very_class_and_its_attributes():
    x, file = torch.randn(4, 3), io.BytesIO()
    with splitting():
        tagged = Tagged(split(x), "scan")
        assert is_split(tagged)
        assert repr(tagged) == repr(Tagged(x))
        torch.save(tagged, file)
        copies = [abreast.whole(tagged), pickle.loads(pickle.dumps(tagged))]
    assert b"abreast" not in file.getvalue()
    for each in copies:
        assert (type(each), each.tag) == (Tagged, "scan")
        assert_same(bare(each), x)


def test_the_class_of_a_split_tensor_can_be_given_to_a_whole_one():
    with splitting():
        kind = type(Tagged(split(torch.ones(4))))
        made, cast = kind(torch.ones(2), "new"), torch.ones(2).as_subclass(kind)
        assert (type(made), made.tag, type(cast)) == (Tagged, "new", Tagged)
        assert is_split(kind(split(torch.ones(4)), "new"))


def test_the_more_derived_class_decides_as_it_does_for_whole_tensors():
    with splitting():
        total = Tagged(split(torch.ones(4))) + Finer(torch.ones(4))
    assert is_split(total)
    assert isinstance(total, Finer)


def test_writes_reach_the_tensor_that_was_given_the_class():
    with splitting():
        x = split(torch.ones(4, 2))
        tagged = Tagged(x)
        assert tagged.mul_(3) is tagged
        tagged[1] = 0
        assert_same(x.sum(1), torch.tensor([6.0, 0, 6, 6]))


def test_a_batch_of_monai_images_keeps_each_examples_metadata():
    from monai.data import MetaTensor, decollate_batch, list_data_collate
    from monai.losses import DiceLoss
    from monai.networks.nets import UNet

    def run():
        torch.manual_seed(0)
        model = UNet(2, 1, 2, (4, 8), (2,), num_res_units=1)
        scans = [MetaTensor(torch.randn(1, 8, 8), torch.eye(4) * (row + 1), {"name": str(row)}) for row in range(5)]
        output = model(list_data_collate(scans))
        labels = list_data_collate([(scan > 0).long() for scan in scans])
        loss = DiceLoss(to_onehot_y=True, softmax=True)(output, labels)
        loss.backward()
        gathers = abreast.explain().gathers
        examples = [*decollate_batch(output), output[3], *decollate_batch(copy.deepcopy(output.detach()))]
        assert all(isinstance(each, MetaTensor) for each in examples)
        numbers = [[bare(each), each.affine] for each in examples], [weight.grad for weight in model.parameters()]
        return output, gathers, [f"{loss:.6f}", *(each.meta["name"] for each in examples)], numbers

    *_, expected_words, expected = run()
    with splitting():
        output, gathers, words, actual = run()
    assert is_split(output)
    assert (gathers, words) == ((), expected_words)
    assert_same(actual, expected)


@pytest.mark.slow
def test_on_ranks(tmp_path):
    source = """
        import torch
        from monai.data import MetaTensor

        torch.manual_seed(0)
        layer = torch.nn.Conv1d(2, 3, 3).double()
        output = layer(MetaTensor(torch.randn(5, 2, 4).double(), meta={"name": "scan"}))
        output.square().mean().backward()
        print(output.meta["name"], isinstance(output, MetaTensor), f"{layer.weight.grad.norm():.9f}")
    """
    alone, on_ranks = (run_script(tmp_path, source, "-n", count) for count in (1, 2))
    assert on_ranks.stdout == alone.stdout
    assert alone.stdout.startswith("scan True")
    assert "100% of the work was split" in on_ranks.stderr
