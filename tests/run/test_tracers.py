"""TorchScript's tracer, TensorBoard's graph and the ONNX export, given a split batch."""

import copy
import io

import pytest
import torch
from support import assert_same, leading, split
from torch import nn
from torch.utils.data import DataLoader

import abreast
from abreast._split.tensor import is_split

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def traced(model, example, other, folder):
    torch.jit.trace(model, example).save(folder / "model.pt")
    return torch.jit.load(folder / "model.pt")(other), None


def in_tensorboard(model, example, other, folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder) as writer:
        writer.add_graph(model, example)
    nodes = EventAccumulator(str(folder)).Reload().Graph().node
    return None, [(node.op, str(node.attr["_output_shapes"])) for node in nodes if node.op.startswith("aten::")]


def in_onnx(model, example, other, folder):
    import onnx
    from onnx.reference import ReferenceEvaluator

    torch.onnx.export(model, (example,), file := io.BytesIO(), dynamo=False, input_names=["x"], dynamic_axes={"x": [0]})
    exported = onnx.load_from_string(file.getvalue())
    (result,) = ReferenceEvaluator(exported).run(None, {"x": other.numpy()})
    return torch.from_numpy(result), [node.op_type for node in exported.graph.node]


@pytest.mark.parametrize(
    "export", [traced, *(pytest.param(each, marks=pytest.mark.slow) for each in (in_tensorboard, in_onnx))]
)
@pytest.mark.filterwarnings("ignore:No names were found")
def test_an_export_is_that_of_plain_pytorch_before_and_after_training(export, tmp_path):
    torch.manual_seed(0)
    start = nn.Sequential(nn.Conv2d(1, 2, 8, 64), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(32, 3))
    loader, other = DataLoader(torch.randn(8, 1, 256, 256), 4), torch.randn(3, 1, 256, 256)

    def exports(name):
        model, results, were_split = copy.deepcopy(start), [], []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, batch in enumerate(loader):
            batch = split(batch) if name == "split" else batch
            were_split.append(is_split(batch))
            (folder := tmp_path / f"{name} {step}").mkdir()
            results.append(export(model.eval(), batch, other, folder))
            model.train()(batch).square().mean().backward()
            optimizer.step()
        return *zip(*results, strict=True), were_split

    values, graphs, _ = exports("plain")
    with leading():
        our_values, our_graphs, were_split = exports("split")
        assert_same(our_values, values, 1e-5)
        assert our_graphs == graphs and all(were_split) and abreast.explain().training_share > 0.9
