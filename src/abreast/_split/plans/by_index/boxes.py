"""Pooling of boxes, each of which names its image. A box is pooled where its image lies, so no feature map travels.

How many boxes a device gets depends on their values. The results are then dealt out evenly, so that plans repeat.
"""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast._base.geometry import Cut
from abreast._comm.foreign_kernels import library_function
from abreast._ops.operators import Call
from abreast._split.plans.by_index.exchange import Lookup, selected
from abreast._split.plans.samples.parts import Local, Parts
from abreast._split.plans.samples.planning import Way
from abreast._split.plans.samples.recut import recut
from abreast._split.tally import Reason
from abreast._split.tensor import is_split, values


class _Boxes(NamedTuple):
    """The boxes, sorted by the device that has their image."""

    own: Parts  # each device's, with images counted from its first
    order: Tensor  # the place that each had before
    cut: Cut


def _pooled(local: Local, call: Call) -> Any:
    images = call.input
    layout = images.split_layout if is_split(images) else None
    if layout is None or layout.session is not local.session or layout.axis != 0 or layout.cut.repeats > 1:
        return NotImplemented
    if (boxes := _by_holder(local, call, layout.cut)) is None:
        return NotImplemented
    tensors, wanted = {"input": local.rows(images), "rois": boxes.own}, range(call.operator.result_count)
    pooled, places = local.call(call, tensors, [{}] * local.count, wanted), boxes.order.argsort()
    results = [selected(local, Lookup(local.split(each, 0, boxes.cut, (4, 3, 2, 1)), 0, [places])) for each in pooled]
    return results[0] if len(results) == 1 else tuple(results)


def _gradient_of_images(local: Local, call: Call) -> Any:
    cut = Cut.even(call.batch_size, local.count)
    if call.batch_size < 2 or (boxes := _by_holder(local, call, cut)) is None:
        return NotImplemented
    tensors = {"rois": boxes.own}
    for name in call.operator.tensor_names:
        if name != "rois":  # the others have a row for each box
            rows = recut(local, call.get(name), 0, Cut.even(len(boxes.order), local.count))
            tensors[name] = local.rows(selected(local, Lookup(rows, 0, [boxes.order]), boxes.cut))
    (gradient,) = local.call(call, tensors, [{"batch_size": cut.rows(device)} for device in range(local.count)])
    return local.split(gradient, 0, cut, (4, 3, 2, 1))


def _by_holder(local: Local, call: Call, images: Cut) -> _Boxes | None:
    """None if there are hardly any boxes, if one names no image, or if the followers cannot load the operator."""
    followers = local.session.devices.followers
    if call.rois.dim() != 2 or len(call.rois) < 2 or call.rois.is_meta:
        return None
    if followers is not None and library_function(followers, call.operator.op, call.rois.device) is None:
        return None
    boxes = values(call.rois, local.why._replace(reason=Reason.INDEX))
    named = boxes[:, 0].cpu().long()
    if named.min() < 0 or named.max() >= images.length:
        return None
    holders = torch.bucketize(named, torch.tensor(images.bounds[1:], device="cpu"), right=True)
    cut, order = Cut((0, *accumulate(holders.bincount(minlength=local.count).tolist()))), holders.argsort(stable=True)
    own = local.one(_own_boxes, boxes[order], list(pairwise(cut.bounds)), images.bounds)
    return _Boxes(own, order, cut)


def _own_boxes(device: int, boxes: Tensor, ranges: Any, first_images: Any) -> list[Tensor]:
    start, stop = ranges[device]
    own = boxes[start:stop].clone()
    own[:, 0] -= first_images[device]
    return [own]


# By name, since the script may never import torchvision.
WAYS: dict[str, Way] = {}
for _name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"):
    WAYS |= {f"torchvision.{_name}": _pooled, f"torchvision._{_name}_backward": _gradient_of_images}
