"""What `nn.SyncBatchNorm` does, for the CPU, which it refuses: one all-reduce each way, around torch's own kernels."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn


def _mean_over_ranks(*tensors: Tensor) -> Tensor:
    """Every rank is taken to have as many rows."""
    stacked = torch.stack(tensors)
    dist.all_reduce(stacked)
    return stacked / dist.get_world_size()


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x: Tensor, weight: Tensor, bias: Tensor, layer: nn.BatchNorm2d) -> Tensor:
        mean, variance = torch.batch_norm_update_stats(x, None, None, 0.0)
        mean, square = _mean_over_ranks(mean, variance + mean * mean)
        variance, count = square - mean * mean, x.numel() // len(mean) * dist.get_world_size()
        layer.running_mean.lerp_(mean, layer.momentum)
        layer.running_var.lerp_(variance * count / (count - 1), layer.momentum)
        ctx.save_for_backward(x, weight, mean, (variance + layer.eps).rsqrt())
        return F.batch_norm(x, mean, variance, weight, bias, eps=layer.eps)

    @staticmethod
    def backward(ctx, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight, mean, inverse_deviation = ctx.saved_tensors
        _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, x, weight, None, None, mean, inverse_deviation, True, 0.0, [False, True, True]
        )
        along, offset = _mean_over_ranks(of_weight, of_bias) / (x.numel() // len(mean))
        scale = weight * inverse_deviation
        slope = -scale * along * inverse_deviation
        scale, slope, shift = (each[:, None, None] for each in (scale, slope, -scale * offset - slope * mean))
        return (x * slope).add_(shift).addcmul_(gradient, scale), of_weight, of_bias, None


class _WholeBatchNorm(nn.BatchNorm2d):
    def forward(self, x: Tensor) -> Tensor:
        self.num_batches_tracked += 1
        return _Normalise.apply(x, self.weight, self.bias, self)


def with_whole_batch_norm(model: nn.Module) -> nn.Module:
    """For training. The model must be on its device already."""
    if next(model.parameters()).is_cuda:
        return nn.SyncBatchNorm.convert_sync_batchnorm(model)
    for module in model.modules():
        if type(module) is nn.BatchNorm2d:
            module.__class__ = _WholeBatchNorm
    return model
