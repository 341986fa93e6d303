"""The models that `step_time.py` times. They have their real depth, and are narrow, since only the host counts."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from workloads import Classifier, LowRank, WithLabels, Workload, bottlenecks


class WithLoss(nn.Module):
    def __init__(self, model: nn.Module, loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, *batch: Tensor) -> Tensor:
        return self.loss(self.model, *batch)


def _denoising(model: nn.Module, images: Tensor, *others: Tensor) -> Tensor:
    return F.mse_loss(model(images, *others).sample.float(), images)


def _tokens() -> tuple[Tensor]:
    return (torch.randint(1000, (8, 256)),)


def _pictures() -> tuple[Tensor, Tensor]:
    return torch.randn(16, 3, 64, 64), torch.randint(1000, (16,))


def resnet50() -> Workload:
    return Workload(bottlenecks(64, (3, 4, 6, 3)), _pictures())


def gpt2() -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    return Workload(WithLabels(GPT2LMHeadModel(GPT2Config(n_embd=128, n_head=2, use_cache=False))), _tokens())


def lora_llama() -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(hidden_size=128, intermediate_size=256, num_attention_heads=2, use_cache=False)
    model = LlamaForCausalLM(config).requires_grad_(False)
    for attention in (layer.self_attn for layer in model.model.layers):
        attention.q_proj, attention.v_proj = LowRank(attention.q_proj, 8), LowRank(attention.v_proj, 8)
    return Workload(WithLabels(model), _tokens())


def unet() -> Workload:
    from diffusers import UNet2DModel

    model = WithLoss(UNet2DModel(block_out_channels=(32, 64, 64, 128)), _denoising)
    return Workload(model, (torch.randn(8, 3, 32, 32), torch.randint(1000, (8,))))


def swin() -> Workload:
    import timm

    model = timm.create_model("swin_tiny_patch4_window7_224", img_size=64, window_size=2, embed_dim=48)
    return Workload(Classifier(model), _pictures())


def efficientnet() -> Workload:
    import timm

    return Workload(Classifier(timm.create_model("efficientnet_b0", drop_rate=0.2, drop_path_rate=0.2)), _pictures())


def bert() -> Workload:
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(hidden_size=128, intermediate_size=256, num_attention_heads=2)
    return Workload(WithLabels(BertForMaskedLM(config)), _tokens())


def t5() -> Workload:
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(d_model=128, d_ff=256, num_heads=2, decoder_start_token_id=0, use_cache=False)
    return Workload(WithLabels(T5ForConditionalGeneration(config)), _tokens())


def dit() -> Workload:
    from diffusers import DiTTransformer2DModel

    model = WithLoss(DiTTransformer2DModel(2, 64, num_layers=12, sample_size=16), _denoising)
    return Workload(model, (torch.randn(8, 4, 16, 16), *torch.randint(1000, (2, 8))))


WORKLOADS = {each.__name__: each for each in (resnet50, gpt2, lora_llama, unet)}
UNTUNED = {each.__name__: each for each in (swin, efficientnet, bert, t5, dit)}  # the first two need timm
