"""torchvision's pooling of boxes gives one device's crops and gradients, and no feature map travels."""

import pytest
import torch
from support import assert_same, followers_on, leading, splitting
from torch import nn

import abreast
from abreast._split.tensor import is_split

pytestmark = [pytest.mark.libraries, pytest.mark.usefixtures("float64")]
IMAGES = {"in order": [0, 0, 1, 2, 4, 4], "shuffled": [4, 0, 3, 0, 1, 2, 4], "all on one device": [0, 0, 0]}


def pooled(name, images):
    import torchvision

    torch.manual_seed(0)
    body, corners = nn.Conv2d(2, 8, 3, padding=1), torch.rand(len(images), 2) * 6
    boxes = torch.cat([torch.tensor(images)[:, None], corners, corners + 5], 1)
    crops = getattr(torchvision.ops, name)(body(torch.randn(5, 2, 12, 12)), boxes, 2)
    return crops, torch.autograd.grad(crops.sin().sum(), body.weight)


@pytest.mark.parametrize("session", [lambda: splitting(3), leading], ids=["parts", "followers"])
@pytest.mark.parametrize("images", IMAGES.values(), ids=IMAGES)
@pytest.mark.parametrize("name", ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"])
def test_boxes_are_pooled_where_their_images_lie(name, images, session):
    expected = pooled(name, images)
    with session():
        actual, report = pooled(name, images), abreast.explain()
        assert is_split(actual[0]) and report.split_share == 1 and not report.gathers
        assert_same(actual, expected)


def test_also_on_virtual_cards():
    with followers_on("cuda", cards=2) as devices:
        expected = pooled("roi_align", IMAGES["shuffled"])
        with leading(devices=devices):
            actual = pooled("roi_align", IMAGES["shuffled"])
            assert not abreast.explain().gathers
            assert_same(actual, expected)
