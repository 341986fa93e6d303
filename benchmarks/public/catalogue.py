"""The public scripts, each with its flags and inputs. None is changed, and none is kept in this repository."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from public import inputs

COMMITS = {
    "facebookresearch/detr": "29901c51d7fe8712168b8d0d64351170bc0f83e0",
    "facebookresearch/DiT": "ed81ce2229091fd4ecc9a223645f95cf379d582b",
    "facebookresearch/mae": "efb2a8062c206524e35e47d04501ed4f544c0ae8",
    "huggingface/diffusers": "58eb52c0803ea9af3abec60841c2a093bdf1f951",
    "huggingface/pytorch-image-models": "aa4b5850c1543fa488abf260f18390eda46cf85d",
    "karpathy/nanoGPT": "3adf61e154c3fe3fca428ad6bc3818b27a3b8291",
    "Lightning-AI/pytorch-lightning": "7f0c3436cd3f6ad3753125672024fc415cbcb414",
    "microsoft/Swin-Transformer": "f82860bfb5225915aca09c3227159ee9e1df874d",
    "Project-MONAI/tutorials": "b3c6c998c931d78b61c4d32b37f962a987400f8a",
    "pyg-team/pytorch_geometric": "5c6461b2305ad068a6d61165b3c55852a11aaa41",
    "pytorch/examples": "77f55b912142e11fcfdf5b530231fb9c52f181e8",
    "pytorch/vision": "v0.21.0",
    "vwxyzjn/cleanrl": "fe8d8a03c41a7ef5b523e2e354bd01c363e786bb",
    "willisma/SiT": "947f95bd3a510e9af441d38c1e9f72e0eee873c5",
}


class Ddp(NamedTuple):
    """What turns on a script's own DDP mode on the CPU, beside torchrun's variables."""

    flags: str = ""
    variables: Mapping[str, str] = {}


class Script(NamedTuple):
    title: str
    repository: str | None  # None for a command of an installed package
    command: str  # what follows `python`, in the script's own folder of inputs
    make_inputs: Callable[[Path], object] = lambda folder: None
    batch: int | None = None  # the global one, for `{batch}` in the command
    ddp: Ddp | None = None
    has_ddp_for_cards: bool = False  # a mode that does not run on the CPU
    imports: tuple[str, ...] = ()  # the other files and folders of the repository that it needs
    is_for_torchrun: bool = False  # and for cards. It runs on virtual ones, and is timed on the stand-in.
    old_packages: tuple[str, ...] = ()  # releases that it insists on, which are installed beside it


_TRAINER = (
    "--model_name_or_path model --dataset_name texts --output_dir out --per_device_train_batch_size {batch} "
    "--use_cpu --bf16 false --report_to none"
)
_STABLE_DIFFUSION = "--pretrained_model_name_or_path model --resolution 32 --train_batch_size {batch} --output_dir out"
_ACCELERATE = Ddp(variables={"ACCELERATE_USE_CPU": "true"})
_FABRIC = Ddp(variables={"LT_CLI_USED": "1", "LT_ACCELERATOR": "cpu", "LT_STRATEGY": "ddp", "LT_DEVICES": "2"})
_LATENTS = "--data-path images/train --global-batch-size 4 --num-workers 0 --num-classes 4"

SCRIPTS = {
    # `trl sft` and its like only start these modules in another process.
    "trl-sft": Script(
        "TRL, `sft.py`",
        None,
        f"-m trl.scripts.sft {_TRAINER}",
        lambda folder: inputs.language_model(folder, "text"),
        8,
        Ddp("--ddp_backend gloo"),
    ),
    "trl-dpo": Script(
        "TRL, `dpo.py`",
        None,
        f"-m trl.scripts.dpo {_TRAINER}",
        lambda folder: inputs.language_model(folder, "prompt", "chosen", "rejected"),
        8,
        Ddp("--ddp_backend gloo"),
    ),
    "trl-reward": Script(
        "TRL, `reward.py`",
        None,
        f"-m trl.scripts.reward {_TRAINER}",
        lambda folder: inputs.language_model(folder, "chosen", "rejected"),
        8,
        Ddp("--ddp_backend gloo"),
    ),
    "unconditional": Script(
        "diffusers, `train_unconditional.py`",
        "huggingface/diffusers",
        "examples/unconditional_image_generation/train_unconditional.py --train_data_dir images --resolution 32 "
        "--model_config_name_or_path model --train_batch_size {batch} --use_ema --output_dir out",
        inputs.unconditional_unet,
        8,
        _ACCELERATE,
    ),
    "dreambooth": Script(
        "diffusers, `train_dreambooth.py`",
        "huggingface/diffusers",
        f"examples/dreambooth/train_dreambooth.py {_STABLE_DIFFUSION} --instance_data_dir instance "
        "--instance_prompt 'a photo of sks dog'",
        inputs.stable_diffusion,
        4,
        _ACCELERATE,
    ),
    "text-to-image-lora": Script(
        "diffusers, `train_text_to_image_lora.py`",
        "huggingface/diffusers",
        f"examples/text_to_image/train_text_to_image_lora.py {_STABLE_DIFFUSION} --train_data_dir images",
        inputs.stable_diffusion,
        4,
        _ACCELERATE,
    ),
    "timm": Script(
        "timm, `train.py`",
        "huggingface/pytorch-image-models",
        "train.py --data-dir images --model resnet18 --num-classes 4 --img-size 64 --batch-size 16 --workers 1 "
        "--device cpu --mixup 0.2 --model-ema",
        lambda folder: inputs.classified_images(folder / "images", 512, 64),
        has_ddp_for_cards=True,
    ),
    "lightning-autoencoder": Script(
        "Lightning, `autoencoder.py`",
        "Lightning-AI/pytorch-lightning",
        "examples/pytorch/basics/autoencoder.py --data.batch_size {batch}",
        lambda folder: (inputs.mnist(folder / "examples/Datasets", 60000), inputs.mnist(folder / "data")),
        32,
        Ddp("--trainer.strategy ddp --trainer.devices 2"),
    ),
    "lightning-transformer": Script(
        "Lightning, `transformer.py`",
        "Lightning-AI/pytorch-lightning",
        "examples/pytorch/basics/transformer.py",
        lambda folder: inputs.text(folder / "data/wikitext-2.txt", 8000),
        has_ddp_for_cards=True,
    ),
    "fabric": Script(
        "Lightning, `image_classifier/train_fabric.py`",
        "Lightning-AI/pytorch-lightning",
        "examples/fabric/image_classifier/train_fabric.py --batch-size {batch}",
        lambda folder: inputs.mnist(folder / "Datasets"),
        64,
        _FABRIC,
    ),
    "monai": Script(
        "MONAI, `unet_training_dict.py`", "Project-MONAI/tutorials", "2d_segmentation/torch/unet_training_dict.py"
    ),
    "yolo": Script(
        "Ultralytics, `yolo train`",
        None,
        "yolo train model=yolo11n.yaml data=boxes.yaml imgsz=128 batch=8 nbs=8 device=cpu plots=False project=out",
        inputs.boxes,
        has_ddp_for_cards=True,
    ),
    "pyg-gin": Script(
        "PyG, `mutag_gin.py`",
        "pyg-team/pytorch_geometric",
        "examples/mutag_gin.py",
        lambda folder: inputs.graphs(folder / "data/TU", "MUTAG", 1024, 28),
    ),
    "pyg-diff-pool": Script(
        "PyG, `proteins_diff_pool.py`",
        "pyg-team/pytorch_geometric",
        "examples/proteins_diff_pool.py",
        lambda folder: inputs.graphs(folder / "data/PROTEINS_dense", "PROTEINS", 256, 100),
    ),
    "ppo": Script("CleanRL, `ppo.py`", "vwxyzjn/cleanrl", "cleanrl/ppo.py"),
    "nanogpt": Script(
        "nanoGPT, `train.py`",
        "karpathy/nanoGPT",
        "train.py --device=cpu --compile=False --dtype=float32 --n_layer=2 --n_head=4 --n_embd=64 --block_size=64 "
        "--batch_size=4 --gradient_accumulation_steps=2 --eval_iters=1",
        lambda folder: inputs.tokens(folder / "data/openwebtext"),
        has_ddp_for_cards=True,
        imports=("model.py", "configurator.py"),
    ),
    "mnist": Script(
        "PyTorch, `mnist`", "pytorch/examples", "mnist/main.py", lambda folder: inputs.mnist(folder / "../data")
    ),
    "vae": Script("PyTorch, `vae`", "pytorch/examples", "vae/main.py", lambda folder: inputs.mnist(folder / "../data")),
    "siamese": Script(
        "PyTorch, `siamese_network`",
        "pytorch/examples",
        "siamese_network/main.py --batch-size 16 --lr 0.001",
        lambda folder: inputs.mnist(folder / "../data"),
    ),
    "dcgan": Script(
        "PyTorch, `dcgan`",
        "pytorch/examples",
        "dcgan/main.py --dataset fake --batchSize 16 --ngf 16 --ndf 16 --workers 1",
    ),
    "word-language-model": Script(
        "PyTorch, `word_language_model`",
        "pytorch/examples",
        "word_language_model/main.py --data words",
        lambda folder: [inputs.text(folder / f"words/{part}.txt", 500) for part in ("train", "valid", "test")],
        imports=("word_language_model/data.py", "word_language_model/model.py"),
    ),
    "super-resolution": Script(
        "PyTorch, `super_resolution`",
        "pytorch/examples",
        "super_resolution/main.py --upscale_factor 4 --batchSize 4 --threads 1",
        lambda folder: [inputs.images(folder / "dataset/BSDS300/images" / part, 32, 256) for part in ("train", "test")],
        imports=("super_resolution/data.py", "super_resolution/dataset.py", "super_resolution/model.py"),
    ),
    "imagenet": Script(
        "PyTorch, `imagenet`",
        "pytorch/examples",
        "imagenet/main.py images --batch-size 4 --lr 0.0001 --workers 1",
        lambda folder: inputs.classified_images(folder / "images", 32, 256),
        has_ddp_for_cards=True,
    ),
    "dit": Script(
        "DiT, `train.py`",
        "facebookresearch/DiT",
        f"train.py --model DiT-S/8 {_LATENTS}",
        inputs.latent_images,
        imports=("models.py", "diffusion"),
        is_for_torchrun=True,
    ),
    "sit": Script(
        "SiT, `train.py`",
        "willisma/SiT",
        f"train.py --model SiT-S/8 {_LATENTS}",
        inputs.latent_images,
        imports=("models.py", "download.py", "train_utils.py", "wandb_utils.py", "transport"),
        is_for_torchrun=True,
    ),
    "detr": Script(
        "DETR, `main.py`",
        "facebookresearch/detr",
        "main.py --coco_path coco --backbone resnet18 --enc_layers 2 --dec_layers 2 --dim_feedforward 256 "
        "--batch_size {batch} --num_workers 0",
        inputs.coco,
        4,
        imports=("engine.py", "datasets", "models", "util"),
        is_for_torchrun=True,
    ),
    "mae": Script(
        "MAE, `main_pretrain.py`",
        "facebookresearch/mae",
        "main_pretrain.py --model mae_vit_base_patch16 --data_path images --batch_size {batch} --num_workers 0",
        lambda folder: inputs.classified_images(folder / "images", 4096, 32),
        4,
        imports=("engine_pretrain.py", "models_mae.py", "util"),
        is_for_torchrun=True,
        old_packages=("timm==0.3.2",),
    ),
    "swin": Script(
        "Swin Transformer, `main.py`",
        "microsoft/Swin-Transformer",
        "main.py --cfg configs/swin/swin_tiny_patch4_window7_224.yaml --data-path images --batch-size {batch} "
        "--disable_amp --opts DATA.NUM_WORKERS 0 TRAIN.AUTO_RESUME False AUG.AUTO_AUGMENT none",
        lambda folder: inputs.classified_images(folder / "images", 4096, 32),
        4,
        imports=("config.py", "logger.py", "lr_scheduler.py", "optimizer.py", "utils.py", "configs", "data", "models"),
        is_for_torchrun=True,
        old_packages=("timm==0.4.12",),
    ),
    "torchvision": Script(
        "torchvision, `classification/train.py`",
        "pytorch/vision",
        "references/classification/train.py --data-path images --model efficientnet_b0 --batch-size {batch} "
        "--workers 0 --train-crop-size 64 --lr 0.001 --sync-bn --model-ema --mixup-alpha 0.2",
        lambda folder: inputs.classified_images(folder / "images", 8192, 32, "abcdefgh"),
        8,
        imports=("references/classification",),
        is_for_torchrun=True,
    ),
}
