"""Random data and tiny random models, where and in the form that the public scripts expect, so that none downloads."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
from PIL import Image

_WORDS = [f"w{number}" for number in range(2000)]
_random = np.random.default_rng(0)


def reseed() -> None:
    """A script's inputs must not depend on which others were made before them."""
    import torch

    _random.bit_generator.state = np.random.default_rng(0).bit_generator.state
    torch.manual_seed(0)


def _write(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def _sentence(least: int, most: int) -> str:
    return " ".join(_random.choice(_WORDS, _random.integers(least, most)))


def images(folder: Path, count: int, size: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        coarse = Image.fromarray(_random.integers(256, size=(8, 8, 3), dtype=np.uint8))
        coarse.resize((size, size)).save(folder / f"{number}.jpg")


def classified_images(folder: Path, count: int, size: int, classes: str = "abcd") -> None:
    for name in classes:
        images(folder / "train" / name, count // len(classes), size)
        images(folder / "val" / name, 2, size)


def captioned_images(folder: Path, count: int, size: int) -> None:
    images(folder, count, size)
    rows = [{"file_name": f"{number}.jpg", "text": _sentence(2, 4)} for number in range(count)]
    _write(folder / "metadata.jsonl", "\n".join(map(json.dumps, rows)))


def mnist(folder: Path, count: int = 4096) -> None:
    for part, rows in (("train", count), ("t10k", 256)):
        pixels, labels = (_random.integers(*each, dtype=np.uint8) for each in ((0, 256, rows * 784), (0, 10, rows)))
        _write(folder / f"MNIST/raw/{part}-images-idx3-ubyte", struct.pack(">4i", 2051, rows, 28, 28) + bytes(pixels))
        _write(folder / f"MNIST/raw/{part}-labels-idx1-ubyte", struct.pack(">2i", 2049, rows) + bytes(labels))


def text(path: Path, lines: int) -> None:
    _write(path, "\n".join(_sentence(10, 30) for _ in range(lines)))


def tokens(folder: Path) -> None:
    for part in ("train", "val"):
        _write(folder / f"{part}.bin", _random.integers(50257, size=20000, dtype=np.uint16).tobytes())


def graphs(folder: Path, name: str, count: int, most_nodes: int) -> None:
    """In the TU format. Each is a random tree."""
    owners, edges = [], []
    for graph in range(1, count + 1):
        first, nodes = len(owners) + 1, _random.integers(10, most_nodes)
        owners += [graph] * nodes
        for node in range(first + 1, first + nodes):
            parent = _random.integers(first, node)
            edges += [f"{node}, {parent}", f"{parent}, {node}"]
    columns = {"A": edges, "graph_indicator": owners, "graph_labels": _random.integers(2, size=count)}
    for part, rows in (columns | {"node_labels": _random.integers(7, size=len(owners))}).items():
        _write(folder / name / "raw" / f"{name}_{part}.txt", "".join(f"{row}\n" for row in rows))


def boxes(folder: Path) -> None:
    import matplotlib

    for part, count in (("train", 64), ("val", 8)):
        images(folder / "boxes/images" / part, count, 128)
        for number in range(count):
            rows = [
                [_random.integers(3), *_random.uniform(0.3, 0.7, 2), *_random.uniform(0.2, 0.5, 2)]
                for _ in range(_random.integers(1, 5))
            ]
            _write(folder / f"boxes/labels/{part}/{number}.txt", "\n".join(" ".join(map(str, row)) for row in rows))
    layout = {"path": str(folder / "boxes"), "train": "images/train", "val": "images/val", "names": ["a", "b", "c"]}
    _write(folder / "boxes.yaml", json.dumps(layout))
    (settings := folder / "Ultralytics").mkdir()  # it would download this font
    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), settings / "Arial.ttf")


def _tokenizer(**options: object):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(["<p>", "<e>", "<u>", *_WORDS])}, "<u>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<p>", eos_token="<e>", unk_token="<u>", **options)


def language_model(folder: Path, *columns: str) -> None:
    """With a data set whose columns hold texts of uneven lengths."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=2048, num_key_value_heads=2, pad_token_id=0, eos_token_id=1, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder / "model")
    _tokenizer().save_pretrained(folder / "model")
    rows = [{column: " " + _sentence(32, 128 // len(columns) + 16) for column in columns} for _ in range(256)]
    _write(folder / "texts/train.jsonl", "\n".join(map(json.dumps, rows)))


def stable_diffusion(folder: Path) -> None:
    from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    letters = [letter + end for letter in "abcdefghijklmnopqrstuvwxyz0123456789" for end in ("", "</w>")]
    vocabulary = {word: at for at, word in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    widths = {"block_out_channels": (32, 64), "layers_per_block": 1}
    parts = {
        "tokenizer": CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77),
        "text_encoder": CLIPTextModel(CLIPTextConfig(vocab_size=128, bos_token_id=0, eos_token_id=1, **sizes)),
        "scheduler": DDPMScheduler(),
        "vae": AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **widths
        ),
        "unet": UNet2DConditionModel(
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=32,
            **widths,
        ),
    }
    for name, part in parts.items():
        part.save_pretrained(folder / "model" / name)
    captioned_images(folder / "images", 128, 32)
    images(folder / "instance", 128, 32)


def unconditional_unet(folder: Path) -> None:
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    UNet2DModel(sample_size=32, block_out_channels=(32, 64), layers_per_block=1, **blocks).save_config(folder / "model")
    images(folder / "images", 256, 32)


def latent_images(folder: Path) -> None:
    """With a small autoencoder, in a folder that has the name of the one which the scripts would download."""
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    small = AutoencoderKL(block_out_channels=(8, 8, 16, 16), norm_num_groups=4, **blocks)
    small.save_pretrained(folder / "stabilityai/sd-vae-ft-ema")
    classified_images(folder / "images", 4096, 32)


def coco(folder: Path) -> None:
    """With random weights for a backbone, where torch's hub keeps those that it has downloaded."""
    import torch
    from torchvision.models import ResNet18_Weights, resnet18

    for part, count in (("train", 2048), ("val", 8)):
        images(folder / f"coco/{part}2017", count, 64)
        pictures = [{"id": number, "file_name": f"{number}.jpg", "width": 64, "height": 64} for number in range(count)]
        owners = [number for number in range(count) for _ in range(_random.integers(1, 4))]
        things = [
            {"id": at, "image_id": owner, "category_id": 1 + at % 3, "bbox": _random.uniform(16, 32, 4).tolist()}
            for at, owner in enumerate(owners)
        ]
        annotations = [{**each, "area": each["bbox"][2] * each["bbox"][3], "iscrowd": 0} for each in things]
        content = {"images": pictures, "annotations": annotations, "categories": [{"id": at} for at in (1, 2, 3)]}
        _write(folder / f"coco/annotations/instances_{part}2017.json", json.dumps(content))
    (downloads := folder / "hub/checkpoints").mkdir(parents=True)
    torch.save(resnet18().state_dict(), downloads / Path(ResNet18_Weights.IMAGENET1K_V1.url).name)
