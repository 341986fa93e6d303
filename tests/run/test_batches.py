import pickle

import pytest
import torch
from support import assert_same, leading, run_script
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from abreast._split.batches import handing_over_batches
from abreast._split.tensor import is_split


class Tagged(torch.Tensor):
    pass


def tagged(examples):
    batch = torch.stack([image for (image,) in examples]).as_subclass(Tagged)
    batch.tag = len(examples)
    return {"image": batch}


@pytest.fixture
def session():
    with leading(3) as session, handing_over_batches(session, session.devices):
        yield session


IMAGES, LABELS = torch.arange(16 * 2**16.0).view(16, 1, 256, 256) / 2**20, torch.arange(16)
LAYER = nn.Conv2d(1, 1, 1, bias=False).requires_grad_(False)


def bytes_sent_to_use(session, images):
    before = session.devices.mirrors.sent_bytes
    result = LAYER(images)
    assert is_split(result)
    sent = session.devices.mirrors.sent_bytes - before
    assert_same(result, images * LAYER.weight, 1e-6)
    return sent


def test_a_workers_batch_is_an_ordinary_tensor_and_its_rows_are_not_sent(session):
    for images, labels in DataLoader(TensorDataset(IMAGES, LABELS), 8, num_workers=1):
        assert type(images) is type(labels) is torch.Tensor and not vars(images)
        assert torch.equal(pickle.loads(pickle.dumps(images)), IMAGES[labels])
        assert bytes_sent_to_use(session, images) <= LAYER.weight.nbytes


@pytest.mark.parametrize(
    "write",
    [
        lambda images: images.div_(2),
        lambda images: images.data[-1, 0, -1, -1].zero_(),
        lambda images: images.numpy()[5].fill(3),
        lambda images: images.transpose_(2, 3),
        lambda images: setattr(images, "data", 2 * images),
    ],
)
def test_any_write_to_a_batch_reaches_the_followers(session, write):
    (images,), _ = DataLoader(TensorDataset(IMAGES), 8, num_workers=1)
    before = LAYER(images)
    write(images)
    assert bytes_sent_to_use(session, images) > images.nbytes / 2
    assert_same(before, IMAGES[:8] * LAYER.weight, 1e-6)


@pytest.mark.parametrize("is_written", [False, True])
def test_backward_sends_a_batch_only_if_it_was_written(session, is_written):
    (images,), _ = DataLoader(TensorDataset(IMAGES), 8, num_workers=1)
    loss, before = (layer := nn.Conv2d(1, 1, 1, bias=False))(images).mean(), session.devices.mirrors.sent_bytes
    if is_written:
        images.numpy()[:] += 1
    loss.backward()
    assert (session.devices.mirrors.sent_bytes - before > images.nbytes / 2) is is_written
    assert_same(layer.weight.grad.sum(), images.mean(), 1e-4)


def test_a_subclass_keeps_its_class_and_attributes(session):
    image = next(iter(DataLoader(TensorDataset(IMAGES), 8, num_workers=1, collate_fn=tagged)))["image"]
    assert type(image) is Tagged and image.tag == 8
    assert bytes_sent_to_use(session, image) <= LAYER.weight.nbytes


def test_memory_that_the_script_also_holds_stays_shared(session):
    shared = IMAGES.clone().share_memory_()
    for batch in DataLoader([shared], None, num_workers=1):
        shared.zero_()
        assert not LAYER(batch).any()


def test_each_card_takes_its_own_rows_and_the_script_gets_an_ordinary_tensor(tmp_path):
    source = """
        import torch
        from torch.utils.data import DataLoader
        from abreast._split.session import Session

        images, layer = torch.randn(45, 1 << 15), torch.nn.Linear(1 << 15, 1).cuda()
        layer(images[:2].cuda())
        mirrors = Session.current.devices.mirrors
        before = mirrors.sent_bytes
        for batch, rows in zip(DataLoader(images, 9, num_workers=1, pin_memory=True), images.split(9)):
            moved = batch.cuda(non_blocking=True)
            assert type(batch) is type(moved) is torch.Tensor and moved.is_cuda and torch.equal(moved.cpu(), rows)
            assert torch.allclose(layer(moved).cpu(), rows @ layer.weight.cpu().T + layer.bias.cpu(), atol=1e-4)
        print(mirrors.sent_bytes - before)
        moved = batch.to("cuda", torch.float32).mul_(0)
        assert torch.equal(layer(moved), layer.bias.expand(9, 1))
    """
    done = run_script(tmp_path, source, "--simulate", "-n", 2)
    assert (done.returncode, done.stdout) == (0, "0\n"), done.stderr
